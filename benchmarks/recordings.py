"""`make recordings-results`: `experiment=recordings` on the PushT demonstrations in $TRUEJEPA_TEST_DATA.

The arguments are seeds, by default 4 and 5, which no tuning has used. Runs are kept under
outputs/recordings-results, and a finished one is not repeated.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from common import ROOT, TRUEJEPA, print_table, run, timed
from matplotlib.figure import Figure
from results import outcome, values

import truejepa
from truejepa.report import REPORT_JSON, STATE_AXIS, Report
from truejepa.reporting.terminal import format_interval, format_number

OUTPUT_DIRECTORY = ROOT / "outputs/recordings-results"
SHARDS = OUTPUT_DIRECTORY / "shards"
AXIS_NAMES = "Pusher x", "Pusher y", "Block x", "Block y", "Angle"
PLOTTED_EPISODES, PLOTTED_FRAMES = 2, 5


def train_seed(seed: str) -> tuple[Report, float]:
    """The report, and the CPU minutes (user and system) of the whole command, evaluation included."""
    directory = OUTPUT_DIRECTORY / seed
    minutes_path = directory / "cpu_minutes.txt"
    if not minutes_path.exists():
        start = get_child_cpu_seconds()
        run("train.py", directory, "experiment=recordings", f"data.source={SHARDS}", f"seed={seed}")
        minutes_path.write_text(str((get_child_cpu_seconds() - start) / 60))
    return Report.read(directory / REPORT_JSON), float(minutes_path.read_text())


def get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def print_results(runs: dict[str, tuple[Report, float]]) -> None:
    axis_rows, gate_rows = [], []
    for seed, (report, minutes) in runs.items():
        axes = report.breakdowns[STATE_AXIS].values()
        axis_rows.append([seed, *(format_number(axis.metrics["state_probe_r2"].value) for axis in axes)])
        skill = report.metrics["state_rollout_skill"]
        gate_rows.append(
            [
                seed,
                *values(report, "state_probe_r2", "random_encoder/state_probe_r2"),
                f"{format_number(skill.value)} ({format_interval(skill)})",
                *values(report, "shuffled_actions/state_rollout_skill", "latent_std_pooled"),
                outcome(report),
                f"{minutes:.1f}",
            ]
        )
    print_table("Held-out R² by axis", ["Seed", *AXIS_NAMES], axis_rows)
    header = ["Seed", "R²", "Untrained", "Rollout skill", "Shuffled actions", "Latent std", "Verdict"]
    print_table("Gates", [*header, "CPU minutes"], gate_rows)


def plot_keypoints(directory: Path) -> None:
    """A row for each of the first held-out episodes, and a colour for each keypoint."""
    model, shards = truejepa.load_model(directory), truejepa.load_episodes(SHARDS)
    held_out = Report.read(directory / REPORT_JSON).provenance.split.held_out_episodes
    indices = [index for index, entry in enumerate(shards.entries) if entry.id in held_out]
    figure = Figure(figsize=(2 * PLOTTED_FRAMES, 2 * PLOTTED_EPISODES), layout="constrained")
    for index, row in zip(indices, figure.subplots(PLOTTED_EPISODES, PLOTTED_FRAMES), strict=False):
        frames = shards[index].streams["view"]
        frames = torch.tensor(frames[np.linspace(0, len(frames) - 1, PLOTTED_FRAMES, dtype=int)])
        keypoints = model.encoder.read_keypoints(model.encode({"view": frames[None]})[0, :, 0])["view"]
        for axes, frame, points in zip(row, frames, keypoints, strict=True):
            axes.imshow(frame.permute(1, 2, 0), extent=(-1, 1, 1, -1))
            axes.scatter(*points.T, c=range(len(points)), cmap="tab20", s=16, edgecolors="black", lw=0.4)
            axes.set_axis_off()
    figure.savefig(OUTPUT_DIRECTORY / "keypoints.png")


def main() -> None:
    if "TRUEJEPA_TEST_DATA" not in os.environ:
        sys.exit("Set TRUEJEPA_TEST_DATA to a directory that holds pusht_demos. See docs/results.md.")
    if not SHARDS.exists():
        source = Path(os.environ["TRUEJEPA_TEST_DATA"]) / "pusht_demos"
        timed(TRUEJEPA, "import", source, SHARDS, "--state", "data/state")
    seeds = sys.argv[1:] or ["4", "5"]
    print_results({seed: train_seed(seed) for seed in seeds})
    plot_keypoints(OUTPUT_DIRECTORY / seeds[0])


if __name__ == "__main__":
    main()
