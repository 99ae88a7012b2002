"""The table of docs/evaluate-any-model.md: DINOv2 and LeWM through that page's adapters, beside a run.

It needs `make .venv-peer/installed`. An optional argument names a directory that keeps the reports.
"""

import re
import sys
from pathlib import Path

import peer
from common import ROOT, create_scratch_directory, print_table, run

from truejepa.comparison.analysis import compare
from truejepa.comparison.sides import find_sides
from truejepa.report import RANDOM_ENCODER, REPORT_JSON, Report, get_value

SOURCE = "synthetic-dynamic://swipe-dot?n_episodes=256&distractors=3&image_size=32"
# Fewer frames than by default, since DINOv2 is slow on a CPU. A pass needs 8 per latent dimension.
LATENT_SETTINGS = {"max_windows": 512, "fit_windows_per_dim": 8}
RUN_STEPS, LEWM_STEPS, DINOV2_SIZE = 500, 500, 42
# LeWM gets the same encoder shape.
RUN_OVERRIDES = "model.latent_dim=64", "model.depth=2", "model.patch_size=8", "optimizer.lr=3e-3"


def write_adapters(directory: Path) -> None:
    """Save the page's own code, so that what is measured is what a reader copies."""
    page = (ROOT / "docs/evaluate-any-model.md").read_text(encoding="utf-8")
    for name, code in re.findall(r"`(\w+\.py)`:\n\n```python\n(.*?)```", page, re.DOTALL):
        (directory / name).write_text(code, encoding="utf-8")


def build_row(label: str, directory: Path, baseline_directory: Path) -> list[str]:
    report = Report.read(directory / REPORT_JSON)
    values = [
        get_value(report.metrics, "state_probe_r2"),
        get_value(report.controls[RANDOM_ENCODER], "state_probe_r2"),
        get_value(report.metrics, "state_rollout_skill"),
    ]
    difference = ""
    if directory != baseline_directory:
        contrast = compare(find_sides([baseline_directory, directory]), "state_probe_error").comparisons[0]
        low, high = contrast.confidence_interval
        difference = f"{contrast.delta:+.4f} ({low:+.4f} to {high:+.4f}), {contrast.unpaired} unpaired"
    unmet_gates = [f"`{gate.name}`" for gate in report.verdict.gates if gate.result != "pass"]
    return [
        label,
        *("" if value is None else f"{value:.3f}" for value in values),
        f"`{report.verdict.status}` (`{report.verdict.scope}`)",
        ", ".join(unmet_gates),
        difference,
    ]


def main() -> None:
    with create_scratch_directory() as scratch:
        directory = Path(sys.argv[1]).absolute() if sys.argv[1:] else scratch
        baseline = directory / "truejepa"
        overrides = [f"evaluator.latents.{key}={value}" for key, value in LATENT_SETTINGS.items()]
        overrides += [
            f"data.source={SOURCE}",
            f"trainer.max_steps={RUN_STEPS}",
            "evaluator=[latents,rollout]",
        ]
        run("train.py", baseline, *RUN_OVERRIDES, *overrides)
        write_adapters(directory)
        peer.call("audit_models.evaluate_dinov2", directory, SOURCE, DINOV2_SIZE, LATENT_SETTINGS)
        seconds = peer.call("audit_models.evaluate_lewm", directory, baseline, LEWM_STEPS, LATENT_SETTINGS)
        labels = {
            "truejepa": f"truejepa, {RUN_STEPS:,} steps",
            "dinov2": f"DINOv2-small at {DINOV2_SIZE} pixels",
            "lewm": f"LeWM, {LEWM_STEPS:,} steps in {seconds:.0f} CPU seconds",
        }
        header = "Model", "R²", "Untrained", "Rollout skill", "Verdict (scope)", "Gates not met"
        rows = [build_row(label, directory / name, baseline) for name, label in labels.items()]
        print_table(SOURCE, [*header, "`state_probe_error` minus truejepa's (95% interval)"], rows)


if __name__ == "__main__":
    main()
