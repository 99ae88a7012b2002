"""`TrainingSession`, through which every protocol builds, fits, saves and restores a model."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning import Callback
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import ClusterEnvironment

from truejepa.data.datamodule import EpisodeDataModule
from truejepa.data.shards import Shards
from truejepa.data.windows import Batch, sample_for_scaling
from truejepa.losses.base import Objective
from truejepa.models.checkpoint import Checkpoint, Curves, Run, build_run_record, save_checkpoint_file
from truejepa.models.world_model import WorldModel
from truejepa.planning.agent import Agent
from truejepa.protocols.experiment_config import ExperimentConfig
from truejepa.report import Training
from truejepa.training.checkpoint_callback import CheckpointCallback, discard_results
from truejepa.training.hardware import get_device_name
from truejepa.training.metrics_callback import MetricsCallback
from truejepa.training.module import ScheduleSegment, WorldModelModule
from truejepa.training.progress_bar import TrainingProgressBar


@dataclass(frozen=True)
class ReplayDataset:
    """Episodes to train on, in pools. A batch draws from each pool equally often."""

    shards: Shards
    episodes: np.ndarray
    pools: np.ndarray

    @classmethod
    def from_episodes(cls, shards: Shards, episodes: np.ndarray) -> Self:
        return cls(shards, episodes, np.zeros(len(episodes), int))

    def concatenate(self, other: Self, pool: int) -> Self:
        return type(self)(
            self.shards.concatenate(other.shards),
            np.concatenate([self.episodes, len(self.shards) + other.episodes]),
            np.concatenate([self.pools, np.full(len(other.episodes), pool)]),
        )


class TrainingSession:
    """A model and its objective. The input statistics are those of `sample`, or of the training episodes."""

    def __init__(
        self,
        job: ExperimentConfig,
        data: EpisodeDataModule,
        device: torch.device,
        sample: Batch | None = None,
    ) -> None:
        self.job, self.data, self.device = job, data, device
        if sample is None:
            sample = sample_for_scaling(data.shards, data.split.train, job.data.window.stride)
        torch.manual_seed(job.seed)
        self.model = WorldModel(data.shards.spec, job.architecture)
        self.model.fit_input_scales(sample)
        self.objective = Objective(self.model, job.terms)
        # The untrained control for the verdict.
        self.initial_weights = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self.curves: Curves = {}
        self.steps, self.seconds = 0, 0.0

    def fit_run(self, run: Run, cluster: ClusterEnvironment, start: Path | None, start_step: int) -> None:
        """One fit on all ranks, which saves at each validation. It resumes from the checkpoint `start`."""
        job = self.job
        metrics_callback = MetricsCallback(job.trainer.log_every_n_steps, self.objective.weights)
        checkpoint_callback = CheckpointCallback(
            job.directory, run, self.initial_weights, metrics_callback, job.frames_per_step
        )
        callbacks = [
            metrics_callback,
            TrainingProgressBar(metrics_callback),
            *([] if job.trainer.fast_dev_run else [checkpoint_callback]),
        ]
        if cluster.global_rank() == 0 and not job.trainer.fast_dev_run:
            # Not earlier, so that a setting which the trainer refuses leaves the stored config as it is.
            callbacks.append(LambdaCallback(on_fit_start=lambda *_: job.record_config()))
        trainer = job.trainer.build(
            job.directory, callbacks, list(job.callbacks.values()), job.logger, cluster
        )
        trainer.fit(self.build_module(), datamodule=self.data, ckpt_path=start)
        self.steps = trainer.global_step
        if start_step == trainer.max_steps:
            # No step was taken, so no validation has saved.
            checkpoint_callback.save(trainer)

    def fit_segment(
        self,
        module: WorldModelModule,
        data: EpisodeDataModule,
        step_count: int,
        logging_interval: int,
        callbacks: Sequence[Callback] = (),
    ) -> MetricsCallback:
        """One of many short fits, on one device and with a new optimizer. It neither validates nor saves."""
        metrics_callback = MetricsCallback(logging_interval, module.objective.weights)
        self.job.trainer.build_for_segment(step_count, [metrics_callback, *callbacks], self.device).fit(
            module, datamodule=data
        )
        return metrics_callback

    def fit(
        self,
        dataset: ReplayDataset,
        steps: int,
        segment: ScheduleSegment | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """Extends the curves. Without a `segment` of a longer schedule, the learning rate makes one cycle."""
        if not steps:
            return
        pools, interval = dataset.pools if dataset.pools.any() else None, self.job.trainer.log_every_n_steps
        subset = self.data.create_subset(dataset.episodes, self.job.seed, self.steps, dataset.shards, pools)
        metrics_callback = self.fit_segment(self.build_module(segment), subset, steps, interval, callbacks)
        for name, curve in metrics_callback.curves.items():
            self.curves.setdefault(name, {}).update({self.steps + step: v for step, v in curve.items()})
        self.steps, self.seconds = self.steps + steps, self.seconds + metrics_callback.seconds

    def validate(self) -> dict[str, float]:
        return self.job.trainer.validate_module(self.build_module(), self.data, self.device)

    def build_module(
        self,
        segment: ScheduleSegment | None = None,
        *,
        objective: Objective | None = None,
        seed: int | None = None,
        lr_factor: float = 1,
    ) -> WorldModelModule:
        job = self.job
        return WorldModelModule(
            self.model,
            objective or self.objective,
            job.data.window,
            job.optimizer.scale_learning_rates(lr_factor),
            job.augmentation,
            job.seed if seed is None else seed,
            segment,
            job.target_encoder,
        )

    def build_agent(self, **options: Any) -> Agent:
        options = {"stride": self.job.data.window.stride, "seed": self.job.seed} | options
        return Agent(self.model.to(self.device), self.job.planner, **options)

    def clone(self) -> Self:
        clone = copy.copy(self)
        clone.model, clone.objective, clone.curves = copy.deepcopy((self.model, self.objective, self.curves))
        return clone

    def get_state(self) -> dict[str, torch.Tensor]:
        """A copy of the LightningModule's state, on the CPU."""
        return {
            name: tensor.to("cpu", copy=True) for name, tensor in self.build_module().state_dict().items()
        }

    def save(
        self,
        run: Run,
        *,
        frame_count: int | None = None,
        world_size: int = 1,
        optimizer_states: Sequence[Any] = (),
        protocol_state: Mapping[str, Any] | None = None,
    ) -> None:
        """A checkpoint between segments, in the layout of Lightning's own."""
        training = Training(
            steps=self.steps,
            frames=self.steps * self.job.frames_per_step if frame_count is None else frame_count,
            seconds=self.seconds,
            precision=self.job.trainer.chosen_precision,
            device=get_device_name(self.device),
            ranks=world_size,
        )
        record = build_run_record(run, training, self.curves, self.initial_weights) | dict(
            protocol_state or {}
        )
        contents = {
            "state_dict": self.get_state(),
            "optimizer_states": [*optimizer_states],
            "truejepa": record,
        }
        discard_results(self.job.directory)
        save_checkpoint_file(contents, self.job.checkpoint)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.build_module().load_state_dict(checkpoint.contents["state_dict"])
        self.curves = checkpoint.curves
        self.steps, self.seconds = checkpoint.training.steps, checkpoint.training.seconds
