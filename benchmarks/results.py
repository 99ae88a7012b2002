"""`make results`: each swipe-dot experiment as shipped, on seeds that no tuning has used."""

import base64
import re
import tempfile
from pathlib import Path

from common import ROOT, print_table, run

from truejepa.models.checkpoint import CHECKPOINT
from truejepa.report import Report
from truejepa.reporting.terminal import format_number

SEEDS = range(1, 6)
FRESH_DATA = "synthetic-dynamic://swipe-dot?seed=1&n_episodes=512&distractors=3"


def values(report: Report, *names: str) -> list[str]:
    """A name may start with that of a control, as in `samples.csv`."""
    records = report.metrics | {
        f"{model_name}/{name}": r for model_name, some in report.controls.items() for name, r in some.items()
    }
    return [format_number(records[name].value) for name in names]


def outcome(report: Report) -> str:
    return report.verdict.status + ", collapse warning" * bool(report.verdict.warnings)


def swipe_dot(experiment: str, scratch: Path) -> None:
    rows = []
    for seed in SEEDS:
        report, cost = run(
            "train.py", scratch / f"{experiment}{seed}", f"experiment={experiment}", f"seed={seed}"
        )
        scores = values(
            report,
            "state_probe_r2",
            "random_encoder/state_probe_r2",
            "state_probe_margin",
            "state_rollout_skill",
            "success_rate",
            "random_actions/success_rate",
        )
        rows.append([seed, *scores, outcome(report), f"{cost.seconds:.0f}"])
    header = ["Seed", "R²", "Untrained", "Margin", "Rollout skill", "MPC success", "Random actions"]
    header += ["Verdict", "Seconds"]
    print_table(f"experiment={experiment}, {report.training.frames:,} frames", header, rows)


def save_readme_picture(directory: Path) -> None:
    page = (directory / "report.html").read_text(encoding="utf-8")
    [encoded] = re.findall('alt="Probed against true state" src="data:image/png;base64,([^"]*)', page)
    (ROOT / "docs/probe.png").write_bytes(base64.b64decode(encoded))


def fresh_data_and_planners(scratch: Path) -> None:
    rows = []
    for seed in SEEDS:
        given, row = f"ckpt_path={scratch / f'swipe_dot_clutter{seed}' / CHECKPOINT}", []
        for planner in "cem", "icem", "mppi":
            overrides = (
                given,
                f"data.source={FRESH_DATA}",
                f"planner={planner}",
                "evaluator.closed_loop.seed=1",
            )
            report, _ = run("eval.py", scratch / f"{planner}{seed}", *overrides)
            row += values(report, "success_rate")
        rows.append([seed, *values(report, "state_probe_r2"), *row])
    print_table(
        "The cluttered models on other data and other goals", ["Seed", "R²", "CEM", "iCEM", "MPPI"], rows
    )


def degenerate(scratch: Path) -> None:
    recipes = {
        "Prediction alone": [
            "loss.sigreg_loss_weight=0",
            "loss.inverse_dynamics_loss_weight=0",
            "trainer.max_steps=500",
        ],
        "Untrained": ["trainer.max_steps=0"],
    }
    names, rows = (
        [
            "state_probe_r2",
            "state_rollout_skill",
            "latent_std_mean",
            "latent_std_pooled",
            "effective_rank",
            "success_rate",
        ],
        [],
    )
    for index, (recipe, overrides) in enumerate(recipes.items()):
        for seed in SEEDS:
            report, _ = run("train.py", scratch / f"degenerate{index}{seed}", f"seed={seed}", *overrides)
            rows.append([recipe, seed, *values(report, *names), outcome(report)])
    print_table(
        "Encoders that must not pass", ["Encoder", "Seed", *(f"`{name}`" for name in names), "Verdict"], rows
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        swipe_dot("swipe_dot_clutter", Path(directory))
        save_readme_picture(Path(directory) / "swipe_dot_clutter1")
        fresh_data_and_planners(Path(directory))
        swipe_dot("swipe_dot", Path(directory))
        degenerate(Path(directory))
