"""`ExperimentConfig`: the input of every protocol, and the setup steps that protocols share."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from lightning import Callback
from lightning.pytorch.loggers import Logger

from truejepa.data.copies import find_copies, index_footage
from truejepa.data.datamodule import DataSettings, EpisodeDataModule
from truejepa.data.sources import is_uri, resolve_source_name
from truejepa.episode import Episode
from truejepa.errors import ConfigError, DataError
from truejepa.files import write_text
from truejepa.losses.base import LossTerm, Objective
from truejepa.models.architecture import Architecture, RewardHeadConfig
from truejepa.models.checkpoint import CHECKPOINT, Checkpoint, Run
from truejepa.models.world_model import WorldModel
from truejepa.planning.planners import Planner
from truejepa.progress import console, track
from truejepa.protocols.fine_tuning import get_inherited_footage
from truejepa.report import CONFIG_YAML, THRESHOLDS
from truejepa.training.augmentation import Augmentation
from truejepa.training.optimizer import OptimizerSettings
from truejepa.training.targets import TargetEncoder
from truejepa.training.trainer import TrainerSettings
from truejepa.training.trainer_arguments import check_callbacks

WEIGHT_SUFFIX = "_loss_weight"
MAX_EPISODES_LISTED = 20


@dataclass(frozen=True)
class ExperimentConfig:
    """One run's settings, checked and instantiated."""

    directory: Path
    seed: int
    data: DataSettings
    architecture: Architecture
    terms: Mapping[str, tuple[float, LossTerm]]
    optimizer: OptimizerSettings
    augmentation: Augmentation
    planner: Planner
    trainer: TrainerSettings
    logger: Logger | None
    ckpt_path: Path | None
    config: dict[str, Any]
    """All of the above as plain data, for the record."""
    rebuild: Callable[[Sequence[Mapping[str, Any]], Path], "ExperimentConfig"]
    """Builds the job in another directory, without a logger, after applying config changes in order."""
    override_keys: Sequence[str] = ()
    """The keys that the user set."""
    callbacks: Mapping[str, Callback] = field(default_factory=dict)
    target_encoder: TargetEncoder | None = None
    init_from: Path | None = None

    def __post_init__(self) -> None:
        check_callbacks(self.callbacks)
        window, shape = self.data.window, self.architecture
        if (window.history, window.num_frames) != (shape.predictor.history, shape.num_frames):
            raise ConfigError("Set model.predictor.history and model.num_frames; data.window follows them.")
        if shape.head and window.steps_read < window.horizon:
            raise ConfigError(f"A {shape.head.kind} head learns from every step. Set data.window.targets=0.")
        if isinstance(shape.head, RewardHeadConfig) and window.far_gap:
            raise ConfigError(
                "A far observation would keep each episode's last rewards from the reward head. "
                "Set data.window.far_gap=0, as experiment=gym does."
            )

    @property
    def checkpoint(self) -> Path:
        return self.directory / CHECKPOINT

    @property
    def frames_per_step(self) -> int:
        return self.data.frames_per_step * self.trainer.accumulate_grad_batches

    def list_central_settings(self) -> list[str]:
        """The keys that are set and that only central training supports."""
        values = {
            "callbacks": self.callbacks,
            "init_from": self.init_from,
            "model/target": self.target_encoder,
        }
        return [key for key, value in values.items() if value] + self.trainer.list_central_arguments()

    def load_data(self) -> EpisodeDataModule:
        probe_windows = THRESHOLDS.min_fit_windows_per_dim * self.architecture.latent_dim
        return EpisodeDataModule(self.data, self.seed, probe_windows)

    def build_run_metadata(
        self,
        data: EpisodeDataModule,
        extra_episodes: Sequence[Episode] = (),
        earlier: Checkpoint | None = None,
    ) -> Run:
        """Build the `Run`. `earlier` provided the initial weights, so its seen episodes count as seen."""
        shards, split, spec, config = data.shards, data.split, data.shards.spec, self.config
        may_hold_copies = not is_uri(self.data.source) or earlier is not None
        seen_indices = [*split.train, *split.validation]
        seen_episodes = itertools.chain((shards[index] for index in seen_indices), extra_episodes)
        episodes = track(seen_episodes, "Fingerprinting episodes", len(seen_indices) + len(extra_episodes))
        seen = index_footage(split.seen, episodes, is_recorded=may_hold_copies)
        if earlier:
            seen = seen.merge(get_inherited_footage(earlier, shards), shards.entries)
            # The weights and the fingerprints carry the earlier data with them.
            spec = spec.model_copy(update={"exportable": spec.exportable and earlier.run.spec.exportable})
            config = config | {"init_from_sha256": earlier.sha256}
        # Only recordings are cut into clips that may overlap. A simulator samples each episode independently.
        if may_hold_copies:
            seen = seen.with_digests(copy.digest for copy in find_copies(seen, shards, split.held_out))
        if all(seen.mark_seen(shards.entries)[split.held_out]):
            raise DataError(
                f"Every held-out episode of {self.data.source} repeats footage that trains"
                f"{' or that the run of init_from has seen' * bool(earlier)}, so none could be scored. "
                "Give data whose episodes differ, or keep clips that overlap in one group."
            )
        return Run(
            spec=spec,
            architecture=self.architecture,
            stride=self.data.window.stride,
            seed=self.seed,
            source=resolve_source_name(self.data.source),
            data_sha256=shards.sha256,
            seen=seen,
            config=config,
        )

    def print_run_summary(self, data: EpisodeDataModule, model: WorldModel, objective: Objective) -> None:
        split, size = data.split, sum(parameter.numel() for parameter in model.parameters())
        console.print(
            f"Run directory: {self.directory}\n"
            f"Episodes: {len(split.train):,} train, {len(split.validation):,} validate, "
            f"{len(split.held_out):,} are held out, by {split.seen.by}.\n"
            f"Model: {size:,} parameters, {model.encoder.num_tokens} tokens, "
            f"{self.trainer.chosen_precision}. Losses: {', '.join(objective.weights)}."
        )
        if short := data.list_short_episodes():
            listed = ", ".join(short[:MAX_EPISODES_LISTED])
            suffix = (
                f" and {len(short) - MAX_EPISODES_LISTED:,} more" if len(short) > MAX_EPISODES_LISTED else ""
            )
            console.print(f"Too short for a training window, and so unused: {listed}{suffix}")
        if model.head and data.shards.spec.has_reward and not any(np.any(e.reward) for e in data.shards):
            console.print(
                "Warning: the data has no reward to learn from. Give it more episodes.", style="yellow"
            )
        for key in (key for key in self.override_keys if key.startswith(list_inactive_keys(objective))):
            console.print(
                f"Warning: {key} has no effect on this model and data. The terms on pixels need a decoder, "
                "those on contact need touch too, as experiment=tactile has, and SIGReg and inverse dynamics "
                "need an encoder that is not frozen.",
                style="yellow",
            )

    def record_config(self) -> None:
        """Call on rank 0, once the directory is known to belong to this run."""
        write_text(self.directory / CONFIG_YAML, yaml.safe_dump(self.config, sort_keys=False))
        if self.logger:
            self.logger.log_hyperparams(self.config)


def list_inactive_keys(objective: Objective) -> tuple[str, ...]:
    """The config key prefixes of the loss terms that do not apply to this model."""
    return tuple(f"loss.{name}{suffix}" for name in objective.idle for suffix in (".", WEIGHT_SUFFIX))
