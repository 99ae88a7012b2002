"""The Lightning DataModule for episodes."""

import copy
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from pydantic import Field, NonNegativeInt, PositiveInt
from torch.utils.data import DataLoader, Dataset

from truejepa.data.device_loading import BatchUploader, ResidentLoader, fits_on_gpu
from truejepa.data.features import FeatureCache
from truejepa.data.shards import Shards
from truejepa.data.sources import load_episodes
from truejepa.data.splits import SplitRule
from truejepa.data.state_axes import StateMapping, build_state_mapping
from truejepa.data.windows import Batch, Windows, WindowShape
from truejepa.errors import ConfigError, DataError
from truejepa.frozen_model import FrozenModel
from truejepa.signals import ignore_signals_in_worker

# Workers gather and pin batches while the GPU computes. On a CPU they would compete for cores.
GPU_LOADER_WORKERS = 2


class DataSettings(FrozenModel):
    source: str = Field(min_length=1)
    batch_size: PositiveInt
    window: WindowShape
    split: SplitRule = SplitRule()
    balance_groups: bool = False
    validation_windows: PositiveInt = 256
    device_resident: bool = True
    num_workers: NonNegativeInt | None = None
    recompute_features: bool = False

    @property
    def frames_per_step(self) -> int:
        observations = len(self.window.offsets) - self.window.horizon + self.window.steps_read
        return self.batch_size * observations * self.window.num_frames


class EpisodeDataModule(LightningDataModule):
    """Windows over any set of streams. The batch of a step depends on the seed and the step alone.

    So a resumed run gets the same batches as an uninterrupted one, and ranks split one global batch.
    """

    trainer: Trainer
    first_step = 0
    pools: np.ndarray | None = None
    """A label for each training episode. Windows are then drawn equally often from each label."""
    _uploader: BatchUploader | None = None

    def __init__(self, settings: DataSettings, seed: int, probe_windows: int) -> None:
        super().__init__()
        if settings.window.horizon < 1:
            raise ConfigError("Training needs a step to predict. Set data.window.horizon to 1 or more.")
        self.settings, self.seed, self.probe_windows = settings, seed, probe_windows
        self.shards = load_episodes(settings.source)
        self.split = settings.split.apply(self.shards.entries)
        near = settings.window.model_copy(update={"far_gap": 0})
        single = WindowShape(num_frames=near.num_frames)
        self.train = Windows(self.shards, self.split.train, settings.window, with_state=False)
        self.validation = Windows(self.shards, self.split.validation, near, with_state=True)
        self.probe = Windows(self.shards, self.split.train, single, with_state=True)
        for purpose, windows in ("training", self.train), ("validation", self.validation):
            if not len(windows):
                raise DataError(
                    f"No {purpose} episode has the {windows.shape.min_frames} frames that a window needs"
                    f"{' after its reference' * bool(self.shards.spec.tactile)}. "
                    "Lower data.window.stride, data.window.horizon or model.predictor.history."
                )
        # By the encoder's hash, and shared with every subset. None where the disk was too small.
        self._feature_caches: dict[str, FeatureCache | None] = {}
        self.state_mapping: StateMapping | None = None
        if self.shards.spec.state_axes:
            self.state_mapping = build_state_mapping(
                self.shards, self.split.train, self.split.validation, near.num_frames
            )

    def create_subset(
        self,
        episodes: np.ndarray,
        seed: int,
        first_step: int,
        shards: Shards | None = None,
        pools: np.ndarray | None = None,
    ) -> Self:
        """A copy that trains only on `episodes` of `shards` (default: its own), starting at `first_step`."""
        subset = copy.copy(self)
        subset.train = Windows(shards or self.shards, episodes, self.settings.window, with_state=False)
        subset.seed, subset.first_step, subset.pools = seed, first_step, pools
        return subset

    def list_short_episodes(self) -> list[str]:
        """The training episodes that hold no window."""
        return [self.shards.entries[index].id for index in self.train.episodes[self.train.counts == 0]]

    def train_dataloader(self) -> Iterable[Batch]:
        # With gradient accumulation, each batch of a step is a draw of its own.
        first_step = (self.first_step + self.trainer.global_step) * self.trainer.accumulate_grad_batches
        pools = self.pools
        if pools is None and self.settings.balance_groups:
            pools = np.array([self.train.shards.entries[index].group for index in self.train.episodes])
        draws = _StepSampler(self.train, self.settings.batch_size, pools, self.seed, first_step)
        device, windows = self.trainer.strategy.root_device, self._attach_features(self.train)
        if self._uses_device_loading and fits_on_gpu(windows.shards, device, windows.features):
            return ResidentLoader(windows, draws, self._rank_slice, device)
        if (workers := self.settings.num_workers) is None:
            workers = GPU_LOADER_WORKERS if self._is_on_gpu else 0
        return self._build_loader(windows, draws, workers)

    def val_dataloader(self) -> dict[str, DataLoader]:
        parts = {"probe": (self.probe, self.probe_windows)} if self.shards.spec.state_axes else {}
        parts["validation"] = self.validation, self.settings.validation_windows
        return {
            name: self._build_loader(
                self._attach_features(windows), [(batch,) for batch in windows.sample_batches(limit)]
            )
            for name, (windows, limit) in parts.items()
        }

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        if batch.episode.device.type == device.type:
            return batch
        if not self._uses_device_loading:
            return batch.to(device)
        self._uploader = self._uploader or BatchUploader(device)
        return self._uploader.upload(batch)

    @property
    def _rank_slice(self) -> slice:
        return slice(self.trainer.global_rank, None, self.trainer.world_size)

    @property
    def _uses_device_loading(self) -> bool:
        return self.settings.device_resident and self._is_on_gpu

    @property
    def _is_on_gpu(self) -> bool:
        return self.trainer.strategy.root_device.type == "cuda"

    def _attach_features(self, windows: Windows) -> Windows:
        """`windows`, with a frozen encoder's cached features if they equal what a step would compute."""
        trainer: Any = self.trainer
        module, device = trainer.lightning_module, trainer.strategy.root_device
        if self.settings.recompute_features or trainer.fast_dev_run or module.augmentation.is_enabled:
            return windows
        # Episodes that were collected during the run differ in each fit, so caching them would not pay.
        if windows.shards is not self.shards or not (encoder := module.model.encoder.get_frame_encoder()):
            return windows
        episodes = np.concatenate([self.split.train, self.split.validation])
        if not np.isin(windows.episodes, episodes).all():
            return windows
        if encoder.sha256 not in self._feature_caches:
            cache = FeatureCache(self.shards, episodes, encoder, device)
            self._feature_caches[encoder.sha256] = cache if cache.build_file(encoder, device) else None
        windows = copy.copy(windows)
        windows.features = self._feature_caches[encoder.sha256]
        return windows

    def _build_loader(self, windows: Windows, batches: Iterable[tuple], num_workers: int = 0) -> DataLoader:
        return DataLoader(
            _RankSliceDataset(windows, self._rank_slice),
            batch_size=None,
            sampler=batches,
            num_workers=num_workers,
            pin_memory=self._is_on_gpu,
            worker_init_fn=ignore_signals_in_worker,
            # Workers of a fork server would watch that server, and outlive a trainer that is killed.
            multiprocessing_context="fork" if num_workers and sys.platform == "linux" else None,
        )


class _StepSampler:
    """The windows of each step from `first_step` on, drawn with replacement, and what to read of each."""

    def __init__(
        self, windows: Windows, size: int, pools: np.ndarray | None, seed: int, first_step: int
    ) -> None:
        self.shape, self.count, self.size = windows.shape, len(windows), size
        self.seed, self.first_step = seed, first_step
        self.cumulative: np.ndarray | None = None
        if pools is not None:
            window_pools = np.unique(pools, return_inverse=True)[1].repeat(windows.counts)
            self.cumulative = np.cumsum(1 / np.bincount(window_pools)[window_pools])

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for step in itertools.count(self.first_step):
            rng = np.random.default_rng([self.seed, step])
            if self.cumulative is None:
                windows = rng.integers(self.count, size=self.size)
            else:
                windows = self.cumulative.searchsorted(rng.uniform(0, self.cumulative[-1], self.size))
            yield windows, self.shape.draw_observations(rng, self.size)


class _RankSliceDataset(Dataset):
    """One rank's slice of a global batch. It is never padded, so in validation it may be empty."""

    def __init__(self, windows: Windows, rank_slice: slice) -> None:
        self.windows, self.rank_slice = windows, rank_slice

    def __getitem__(self, index: Any) -> Batch:
        return self.windows.gather(*(part[self.rank_slice] for part in index))
