"""`make benchmark-results`: the full protocol on every suite.

The run is kept under outputs/vision_action, so a second call goes on where the first stopped.
"""

import base64
import os
import re

from common import ROOT, print_table, run

from truejepa.report import RANDOM_ACTIONS, REPORT_HTML, Record, Report
from truejepa.reporting.terminal import format_interval, format_number, get_controls

OUTPUT_DIRECTORY = ROOT / "outputs/vision_action/suites"
PICTURES = {
    "Score by task": "score",
    "Scaling": "scaling",
    "Continual learning": "continual",
    "Retention": "retention",
    "Blackouts": "blackouts",
    "Paths on wall": "wall",
}


def shown(record: Record) -> str:
    return format_number(record.value) + (
        f" ({format_interval(record)})" if record.confidence_interval else ""
    )


def tables(report: Report) -> None:
    assert report.benchmark
    rows = []
    for metric in report.benchmark.metrics:
        controls = "; ".join(
            f"`{model_name}` {shown(r)}" for model_name, r in get_controls(report, metric).items()
        )
        rows.append([f"`{metric}`", shown(report.metrics[metric]), controls])
    print_table(report.benchmark.standing, ["Metric", "Recipe", "Controls"], rows)
    rows = [
        [t.subject, f"{format_number(t.delta)} ({format_interval(t)})", f"{t.p_adjusted:.1g}"]
        for t in report.benchmark.tests
    ]
    print_table("Tests", ["Difference", "Mean", "Adjusted p"], rows)
    if tasks := report.breakdowns.get("task"):
        rows = [
            [
                f"`{task}`",
                *map(shown, (s.metrics["return"], s.controls[RANDOM_ACTIONS]["return"], s.metrics["score"])),
            ]
            for task, s in tasks.items()
        ]
        print_table("By task", ["Task", "Return", "Random actions", "Score"], rows)
    if variations := report.breakdowns.get("variation"):
        print_table(
            "By variation",
            list(variations),
            [[format_number(s.metrics["return"].value) for s in variations.values()]],
        )


def save_pictures() -> None:
    page = (OUTPUT_DIRECTORY / REPORT_HTML).read_text(encoding="utf-8")
    for title, file in PICTURES.items():
        [encoded] = re.findall(f'alt="{title}" src="data:image/png;base64,([^"]*)', page)
        (ROOT / f"docs/benchmark-{file}.png").write_bytes(base64.b64decode(encoded))


if __name__ == "__main__":
    # Sums round differently under another number of threads.
    os.environ["OMP_NUM_THREADS"] = "1"
    overrides = "experiment=vision_action_suites", "trainer.devices=2", "trainer.accelerator=cpu"
    tables(run("train.py", OUTPUT_DIRECTORY, *overrides)[0])
    save_pictures()
