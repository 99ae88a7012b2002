"""`make touch-results [RECORDINGS=DIRECTORY]`: the tactile world model, on seeds that no tuning has used.

Runs are kept under outputs/touch-results, and a finished one is not repeated. Name parts to run only those.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from common import ROOT, print_table, run
from PIL import Image
from results import outcome, values

import truejepa
from truejepa.data.simulated.grasp import GraspSource
from truejepa.models.checkpoint import CHECKPOINT
from truejepa.report import REPORT_JSON, Report
from truejepa.reporting.terminal import format_interval, format_number, list_touch_metrics

OUTPUT_DIRECTORY = ROOT / "outputs/touch-results"
CONTROLS = "persistence", "no_contact", "shuffled_actions"
SHORT = "trainer.max_steps=2000", "evaluator=[contact]"
SOURCE = "data.source=synthetic-tactile://grasp?n_episodes=4000&steps=24"
HARDER = {
    "at drift 2": [f"{SOURCE}&sessions=32&drift=2"],
    "from 8 sessions": [f"{SOURCE}&sessions=16", "data.split.held_out=0.5"],
}
REMEDIES = {
    "reference subtraction": ["model.subtract_reference=false"],
    "white balance": ["model.white_balance=false"],
    "photometric augmentation": ["augmentation.gain=0", "augmentation.tint=0"],
    "pose augmentation": ["augmentation.shift=0", "augmentation.roll=0", "augmentation.zoom=0"],
    "balanced sampling": ["data.balance_groups=false"],
}


def trained(name: str, *overrides: str) -> tuple[Report, str]:
    """The report, and the cost of the whole command."""
    directory = OUTPUT_DIRECTORY / name
    if not (directory / "cost.json").exists():
        (directory / "cost.json").write_text(json.dumps(run("train.py", directory, *overrides)[1]))
    seconds, gigabytes, *_ = json.loads((directory / "cost.json").read_text())
    return Report.read(directory / REPORT_JSON), f"{seconds:.0f} s, {gigabytes:.1f} GB"


def with_interval(report: Report, name: str) -> str:
    record = report.metrics[name]
    return format_number(record.value) + f" ({format_interval(record)})" * bool(record.confidence_interval)


def print_scores(title: str, report: Report) -> None:
    rows = []
    for name in list_touch_metrics(report):
        theirs = (report.controls[control].get(name) for control in CONTROLS)
        rows.append(
            [f"`{name}`", with_interval(report, name), *(format_number(r.value) if r else "" for r in theirs)]
        )
    print_table(title, ["Metric", "Model", *(f"`{control}`" for control in CONTROLS)], rows)


def simulator() -> None:
    report, cost = trained("tactile", "experiment=tactile", "seed=1")
    r2, control = values(report, "state_probe_r2", "random_encoder/state_probe_r2")
    print_scores(f"experiment=tactile: {cost}; R² {r2} against {control}; {outcome(report)}", report)
    rows = [[f"`{gate.name}`", gate.result, format_number(gate.value)] for gate in report.verdict.gates]
    print_table("Gates", ["Gate", "Result", "Value"], rows)


def pictures() -> None:
    """For the docs. The rollouts are of the first held-out episodes, from three steps before contact."""
    run = OUTPUT_DIRECTORY / "tactile"
    provenance, model = Report.read(run / REPORT_JSON).provenance, truejepa.load_model(run / CHECKPOINT)
    held_out, columns = set(provenance.split.held_out_episodes[:3]), []
    for episode in (
        episode for episode in truejepa.load_episodes(provenance.source) if episode.id in held_out
    ):
        first = int((episode.contact[:, 0] > 0.01).argmax()) - 3
        clips = {
            name: torch.tensor(frames[None, first : first + 9]) for name, frames in episode.streams.items()
        }
        seen = {name: clip[:, :1] for name, clip in clips.items()}
        references = {name: torch.tensor(image[None]) for name, image in episode.references.items()}
        actions = torch.tensor(episode.actions[None, first : first + 8])
        decoded = model.decode(model.rollout(model.encode(seen, references), actions, 8), seen, references)
        true = [seen["view"][0, 0], *clips["tactile_left"][0]]
        blank = torch.full_like(true[0], 255)
        predicted = [blank, blank, *(255 * decoded["tactile_left"][0]).byte()]
        columns += [
            np.concatenate(true, axis=2),
            np.concatenate(predicted, axis=2),
            np.full((3, 6, 480), 255),
        ]
    _save(np.concatenate(columns[:-1], axis=1), "rollout.png", zoom=2)
    rows = []
    for markers in False, True:
        episodes = GraspSource(
            n_episodes=7, steps=24, image_size=128, drift=0, markers=markers
        ).iterate_episodes()
        pressed = [
            {name: frames[e.contact[:, 0].argmax()] for name, frames in e.streams.items()} for e in episodes
        ]
        names = ["tactile_left"] if markers else ["view", "tactile_left"]
        rows += [np.concatenate([frame[name] for frame in pressed], axis=2) for name in names]
    _save(np.concatenate(rows, axis=1), "grasp.png", zoom=1)


def _save(image: np.ndarray, name: str, zoom: int) -> None:
    pixels = image.astype(np.uint8).transpose(1, 2, 0).repeat(zoom, axis=0).repeat(zoom, axis=1)
    Image.fromarray(pixels).save(ROOT / "docs" / name, optimize=True)


def remedies() -> None:
    every_switch = [switch for switches in REMEDIES.values() for switch in switches]
    variants = {"All": [], "None": every_switch} | {f"No {name}": off for name, off in REMEDIES.items()}
    for name, harder in HARDER.items():
        variants |= {f"All {name}": harder, f"None {name}": [*harder, *every_switch]}

    def row(variant: str) -> list[str]:
        overrides = "experiment=tactile", "seed=2", *SHORT, *variants[variant]
        report, _ = trained(variant.lower().replace(" ", "_"), *overrides)
        seen = format_number(report.breakdowns["drift"]["seen"].metrics["contact_mse"].value)
        unseen, *masks = values(report, "contact_mse", "mask_iou", "false_contact_rate")
        return [variant, seen, unseen, with_interval(report, "contact_mse_drift"), *masks]

    # Runs of one thread each use the cores best.
    with patch.dict(os.environ, OMP_NUM_THREADS="1"), ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = list(pool.map(row, variants))
    header = ["Remedies", "Contact MSE, seen", "Unseen", "Unseen over seen", "IoU, unseen", "False contact"]
    print_table(f"Remedies for drift, with {SHORT[0]}", header, rows)


def recordings() -> None:
    rows = []
    runs = {str(seed): [f"seed={seed}"] for seed in (1, 2, 3)} | {
        "Untrained": ["seed=1", "trainer.max_steps=0"]
    }
    for seed, overrides in runs.items() if "RECORDINGS" in os.environ else ():
        source = f"data.source={Path(os.environ['RECORDINGS'])}"
        report, _ = trained(f"recordings{seed}", "experiment=recordings", source, *overrides)
        errors = values(report, "contact_mse", "persistence/contact_mse")
        others = values(
            report, "mask_iou", "persistence/mask_iou", "onset_recall", "latent_std_time", "skill_vs_identity"
        )
        rows.append([seed, *errors, with_interval(report, "contact_mse_delta"), *others])
    if rows:
        header = ["Seed", "Contact MSE", "Persistence", "Paired difference", "IoU", "Persistence"]
        header += ["Onset recall", "Std in time", "Skill"]
        print_table(
            f"experiment=recordings, holding out {report.provenance.split.held_out_groups}", header, rows
        )


if __name__ == "__main__":
    for part in simulator, pictures, remedies, recordings:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
