"""`make verdict-results`: deliberately broken and sound models and data sets, through the real evaluation.

A few small models are trained for each seed. Most faults are then injected into one of them, so that the
fault is the only difference from a model that passes.
"""

import argparse
import contextlib
import io
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import create_scratch_directory, print_table
from torch import Tensor
from verdict_data import STEP_COUNT, write_dataset

from truejepa.cli import train
from truejepa.data.shards import Shards
from truejepa.evaluation.latents import LatentEvaluator
from truejepa.evaluation.rollout import RolloutEvaluator
from truejepa.evaluation.suite import evaluate
from truejepa.models.checkpoint import Checkpoint
from truejepa.models.world_model import WorldModel
from truejepa.progress import track
from truejepa.report import REPORT_JSON, Report, get_value

# Chosen on seed 100.
RECIPE = (
    "data.batch_size=32",
    "model.latent_dim=32",
    "model.depth=1",
    "model.patch_size=8",
    "optimizer.lr=3e-3",
    "trainer.max_steps=600",
    "trainer.val_check_interval=600",
    "trainer.precision=32-true",
    "trainer.accelerator=cpu",
    "evaluator=[]",
)
GATE_LABELS = {
    "state_probe_r2": "R²",
    "worst_axis_r2": "worst axis",
    "state_probe_margin": "margin",
    "state_rollout_skill": "skill",
    "state_rollout_advantage": "advantage",
}
Fault = Callable[[WorldModel, Shards], None]


def transform_actions(transform: Callable[[Tensor], Tensor]) -> Fault:
    """The predictor receives `transform` of the standardised actions."""

    def inject(model: WorldModel, shards: Shards) -> None:
        model.standardize_actions.register_forward_hook(lambda module, inputs, actions: transform(actions))

    return inject


def shrink_predictions(model: WorldModel, shards: Shards) -> None:
    """Each predicted latent moves 30% of the way to the mean latent."""
    frames = torch.from_numpy(np.stack([episode.streams["view"][-1] for episode in shards]))
    mean = model.encode({"view": frames[None]}).mean(dim=(0, 1, 2))
    model.predictor.register_forward_hook(lambda module, inputs, latents: latents.lerp(mean, 0.3))


def amplify_predictions(model: WorldModel, shards: Shards) -> None:
    """The rollout overflows float32."""
    model.predictor.register_forward_hook(lambda module, inputs, latents: 1e20 * latents)


def shrink_latents(model: WorldModel, shards: Shards) -> None:
    """The latents are a hundredth of their size, and the predictor is adapted to that."""
    model.encoder.register_forward_hook(lambda module, inputs, tokens: tokens / 100)
    model.predictor.register_forward_pre_hook(lambda module, inputs: (100 * inputs[0], *inputs[1:]))
    model.predictor.register_forward_hook(lambda module, inputs, latents: latents / 100)


def mask_columns(first_column: int) -> Fault:
    """The encoder sees the mean image from `first_column` on."""

    def inject(model: WorldModel, shards: Shards) -> None:
        model.encoder.by_stream["view"].standardize.register_forward_hook(
            lambda module, inputs, images: images * (torch.arange(images.shape[-1]) < first_column)
        )

    return inject


def substitute_frames(select: Callable[[int, int], tuple[int, int]]) -> Fault:
    """For frame t of episode e, the encoder sees the frame at `select(e, t)` instead."""

    def inject(model: WorldModel, shards: Shards) -> None:
        frames = np.stack([episode.streams["view"] for episode in shards])
        substitutes = {frames[i].tobytes(): frames[select(*i)] for i in np.ndindex(frames.shape[:2])}

        def substitute(module: torch.nn.Module, inputs: tuple) -> tuple:
            clips = inputs[0]["view"]
            images = np.stack([substitutes[image.tobytes()] for image in clips.flatten(0, 2).numpy()])
            return {"view": torch.from_numpy(images).view_as(clips)}, *inputs[1:]

        model.encoder.register_forward_pre_hook(substitute)

    return inject


def select_middle_frame(episode: int, frame: int) -> tuple[int, int]:
    return episode, STEP_COUNT // 2


def read_episode_identity(model: WorldModel, shards: Shards) -> None:
    """The latent is constant within an episode, so the predictor that fits it predicts no change."""
    substitute_frames(select_middle_frame)(model, shards)
    model.predictor.change.register_forward_hook(lambda module, inputs, change: torch.zeros_like(change))


@dataclass(frozen=True)
class Case:
    description: str
    is_sound: bool
    training_data: str = "dot"
    overrides: tuple[str, ...] = ()
    evaluation_data: str | None = None
    """Defaults to `training_data`."""
    fault: Fault | None = None
    state_axes: tuple[str, ...] | None = None


NO_INVERSE_DYNAMICS = "loss.inverse_dynamics_loss_weight=0"
CASES = {
    "dot": Case("A dot among distractors", True),
    "two_dots": Case("Two dots", True, "two_dots"),
    "scripted_dot": Case("Episodes that follow one script", True, evaluation_data="scripted_dot"),
    "angle": Case("An angle that wraps", True, "dial"),
    "quaternion": Case("A quaternion of random sign", True, "dial", evaluation_data="quaternion_dial"),
    "partial_state": Case("One of two axes is also an input", True, "partial_state_in_input"),
    "no_actions": Case(
        "No actions, nonlinear motion", True, "vortex", (NO_INVERSE_DYNAMICS, "loss.sigreg_loss_weight=0.003")
    ),
    "easy_data": Case("Data that an untrained encoder reads", True, "plain_dot"),
    "hidden_target": Case("A target that is not drawn", True, evaluation_data="hidden_target"),
    "deselected_target": Case(
        "The same, with the target deselected", True, evaluation_data="hidden_target", state_axes=("x", "y")
    ),
    "idle_joints": Case("A constant axis and a noise axis", True, evaluation_data="idle_joints"),
    "untrained": Case("No training", False, overrides=("trainer.max_steps=0",)),
    "untrained_predictor": Case("No prediction loss", False, overrides=("loss.prediction_loss_weight=0",)),
    "prediction_alone": Case(
        "Prediction loss alone", False, overrides=(NO_INVERSE_DYNAMICS, "loss.sigreg_loss_weight=0")
    ),
    "ignores_actions": Case("Predictor ignores actions", False, fault=transform_actions(torch.zeros_like)),
    "swaps_actions": Case("Predictor swaps x and y", False, fault=transform_actions(lambda a: a.flip(-1))),
    "overshoots": Case("Predictor triples each action", False, fault=transform_actions(lambda a: 3 * a)),
    "shrinks": Case("Predictor shrinks towards the mean", False, fault=shrink_predictions),
    "diverges": Case("Predictor diverges", False, fault=amplify_predictions),
    "moves_one_dot": Case(
        "Predictor moves only one of two dots",
        False,
        "two_dots",
        fault=transform_actions(lambda actions: actions * torch.tensor([1, 1, 0, 0])),
    ),
    "ignores_input": Case("Encoder ignores its input", False, fault=mask_columns(0)),
    "easiest_object": Case("Encoder sees only the easier dot", False, "two_dots", fault=mask_columns(16)),
    "tiny_latents": Case("Encoder's latents have shrunk", False, fault=shrink_latents),
    "episode_identity": Case("Encoder reads only the episode", False, fault=read_episode_identity),
    "episode_identity_graft": Case(
        "The same, under a sound model's predictor", False, fault=substitute_frames(select_middle_frame)
    ),
    "time": Case(
        "Encoder reads only the time",
        False,
        evaluation_data="scripted_dot",
        fault=substitute_frames(lambda _, t: (0, t)),
    ),
    "shuffled_labels": Case("State from other episodes", False, evaluation_data="shuffled_labels"),
    "shuffled_actions": Case("Actions from other episodes", False, evaluation_data="shuffled_actions"),
    "late_actions": Case("Actions logged one step late", False, "late_actions"),
    "state_in_input": Case(
        "Noise images, state as an input", False, "state_in_input", ("trainer.max_steps=100",)
    ),
    "rescaled_state_in_input": Case(
        "The same, renamed and rescaled", False, "rescaled_state_in_input", ("trainer.max_steps=100",)
    ),
}


def train_once(case: Case, seed: int, directory: Path) -> Path:
    """The run directory of the case's model. Cases with the same data and overrides share it."""
    run_directory = (
        directory / "runs" / "_".join([case.training_data, *case.overrides, str(seed)]).replace("=", "_")
    )
    if not (run_directory / REPORT_JSON).exists():
        source = write_dataset(case.training_data, seed, directory)
        overrides = [f"data.source={source}", f"seed={seed}", f"hydra.run.dir={run_directory}"]
        # In this process, since the imports of a new one take as long as the training.
        arguments = ["train.py", *RECIPE, *case.overrides, *overrides]
        with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(io.StringIO()):
            train.main()
    return run_directory


def evaluate_case(case: Case, seed: int, directory: Path) -> Report:
    checkpoint = Checkpoint(train_once(case, seed, directory))
    source, model = (
        write_dataset(case.evaluation_data or case.training_data, seed, directory),
        checkpoint.build_model(),
    )
    if case.fault:
        case.fault(model, Shards(source))
    evaluators = [LatentEvaluator(state_axes=case.state_axes), RolloutEvaluator()]
    with mock.patch.object(checkpoint, "build_model", return_value=model):
        return evaluate(checkpoint, evaluators, torch.device("cpu"), str(source)).report


def format_range(values: Sequence[float | None]) -> str:
    defined = [value for value in values if value is not None]
    ends = (
        (f"{end:z.2f}" if abs(end) < 1000 else f"{end:.0e}" for end in (min(defined), max(defined)))
        if defined
        else ()
    )
    return " to ".join(dict.fromkeys(ends)).replace("-", "−")


def format_row(case: Case, reports: Sequence[Report]) -> list[str]:
    """The last cell lists the gates that no seed passed."""
    statuses = Counter(report.verdict.status for report in reports)
    unmet = Counter(gate.name for report in reports for gate in report.verdict.gates if gate.result != "pass")
    causes = [label for name, label in GATE_LABELS.items() if unmet[name] == len(reports)]
    causes += ["collapse warning"] * all(report.verdict.warnings for report in reports)
    causes += ["no gated axis"] * all(not report.verdict.gates for report in reports)
    return [
        case.description,
        ", ".join(f"{count} {status}" for status, count in statuses.most_common()),
        *(
            format_range([get_value(report.metrics, name) for report in reports])
            for name in ("state_probe_r2", "state_rollout_skill")
        ),
        ", ".join(causes),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 6))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--output-directory", type=Path, help="keeps the data, runs and reports")
    arguments = parser.parse_args()
    reports: dict[str, list[Report]] = {name: [] for name in arguments.cases}
    jobs = [(seed, name) for seed in arguments.seeds for name in arguments.cases]
    with create_scratch_directory() as scratch_directory:
        directory = arguments.output_directory or scratch_directory
        for seed, name in track(jobs, "Evaluating cases", len(jobs)):
            reports[name].append(evaluate_case(CASES[name], seed, directory))
            reports[name][-1].write(directory / "reports" / f"{name}_{seed}.json")
    header = ["Case", "Verdicts", "R²", "Rollout skill", "Not met on any seed"]
    for title, is_sound in ("Sound: none may fail", True), ("Broken: none may pass", False):
        names = [name for name in reports if CASES[name].is_sound == is_sound]
        print_table(title, header, [format_row(CASES[name], reports[name]) for name in names])


if __name__ == "__main__":
    main()
