"""The part of audit.py that runs in stable-worldmodel's venv, which also has transformers."""

import copy
import sys
import time
from pathlib import Path

import numpy as np
import torch

import truejepa
from truejepa.data.splits import SplitRule
from truejepa.data.windows import Windows, WindowShape, sample_for_scaling
from truejepa.evaluation.base import Evaluator
from truejepa.evaluation.latents import LatentEvaluator
from truejepa.evaluation.rollout import RolloutEvaluator
from truejepa.models.checkpoint import Checkpoint
from truejepa.progress import track
from truejepa.training.hardware import choose_device, configure_malloc

# The best of the settings that race.py searches.
LEWM_LR, LEWM_SIGREG_WEIGHT, LEWM_BATCH_SIZE = 1e-3, 0.1, 32


def build_evaluators(latent_settings: dict[str, int]) -> list[Evaluator]:
    return [LatentEvaluator(**latent_settings), RolloutEvaluator()]


def evaluate_dinov2(directory: str, source: str, size: int, latent_settings: dict[str, int]) -> None:
    sys.path.append(directory)
    from dinov2_adapter import Dinov2

    configure_malloc()
    torch.manual_seed(0)
    model, control = (Dinov2(size=size, pretrained=flag).to(choose_device("auto")) for flag in (True, False))
    evaluators = build_evaluators(latent_settings)
    truejepa.evaluate_model(
        model, source, Path(directory, "dinov2"), control, trained_on=[], evaluators=evaluators
    )


def evaluate_lewm(directory: str, run_directory: str, steps: int, latent_settings: dict[str, int]) -> float:
    """Train a LeWM with the run's encoder shape on its training episodes. Returns the CPU seconds."""
    sys.path.append(directory)
    from lewm import DEVICE, HISTORY, Learner
    from lewm_adapter import LeWMAdapter

    configure_malloc()
    torch.manual_seed(0)
    checkpoint, rng = Checkpoint(run_directory), np.random.default_rng(0)
    shards, learner = truejepa.load_episodes(checkpoint.run.source), Learner(checkpoint, projectors=False)
    episodes = SplitRule().apply(shards.entries).train
    sample = sample_for_scaling(shards, episodes, stride=1)
    pixel_std, pixel_mean = torch.std_mean(sample.streams["view"] / 255, dim=(0, 1, 2, 4, 5))
    action_std, action_mean = torch.std_mean(sample.actions, dim=(0, 1))
    scales = (values.tolist() for values in (pixel_mean, pixel_std, action_mean, action_std))
    model = LeWMAdapter(learner.model, *scales).to(DEVICE)
    control = copy.deepcopy(model)

    windows = Windows(shards, episodes, WindowShape(history=HISTORY, horizon=1), with_state=False)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        learner.optimizer, LEWM_LR, steps, pct_start=0.1, cycle_momentum=False
    )
    started = time.process_time()
    for _ in track(range(steps), "Training LeWM", steps):
        batch = windows.gather(rng.integers(len(windows), size=LEWM_BATCH_SIZE)).to(DEVICE)
        pixels = (batch.streams["view"][:, :, -1] / 255 - model.pixel_scale[0]) / model.pixel_scale[1]
        actions = (batch.actions - model.action_scale[0]) / model.action_scale[1]
        learner.step(pixels, actions, LEWM_SIGREG_WEIGHT)
        schedule.step()
    seconds = time.process_time() - started

    truejepa.evaluate_model(
        model,
        checkpoint.run.source,
        Path(directory, "lewm"),
        control,
        trained_on=[shards.entries[index].id for index in episodes],
        evaluators=build_evaluators(latent_settings),
    )
    return seconds
