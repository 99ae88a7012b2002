"""Windows of observations cut from episodes, a whole batch at a time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.utils._pytree import tree_map_only

from truejepa.data.features import FeatureCache
from truejepa.data.shards import Shards
from truejepa.episode import get_reference_key, get_stream_key
from truejepa.frozen_model import FrozenModel

VALUES_PER_BATCH = 2**21
# How much data the input scales are estimated from.
SCALE_SAMPLE_VALUES = 2**24

FrameReader = Callable[[str, np.ndarray], Tensor]
"""Reads the given rows of a stream's or a reference's column, from wherever the frames are stored."""


class WindowShape(FrozenModel):
    """`history + horizon` observations, `stride` frames apart, and then perhaps one far observation."""

    history: PositiveInt = 1
    horizon: NonNegativeInt = 0
    stride: PositiveInt = 1
    far_gap: NonNegativeInt = 0
    num_frames: PositiveInt = 1
    targets: NonNegativeInt = Field(
        default=0, description="of the horizon's steps, how many to read; 0 is all"
    )

    @property
    def near(self) -> int:
        return self.history + self.horizon

    @property
    def offsets(self) -> np.ndarray:
        near = self.stride * np.arange(self.near)
        return np.append(near, near[-1] + self.far_gap) if self.far_gap else near

    @property
    def steps_read(self) -> int:
        return min(self.targets or self.horizon, self.horizon)

    def draw_observations(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Which observations `(count, T)` training reads: all but some of the horizon's."""
        keys = np.zeros((count, len(self.offsets)))
        keys[:, self.history : self.near] = 1 + rng.random((count, self.horizon))
        return np.sort(keys.argsort(axis=1)[:, : keys.shape[1] - self.horizon + self.steps_read], axis=1)

    @property
    def min_frames(self) -> int:
        """The shortest usable episode. The far gap shrinks to fit, down to one frame."""
        return self.stride * (self.near - 1) + 1 + bool(self.far_gap)


def compute_clip_indices(frames: Tensor, num_frames: int) -> Tensor:
    """The frame indices `(..., F)` of each observation. Negative indices are clamped to frame 0."""
    return (frames[..., None] + torch.arange(1 - num_frames, 1)).clamp(min=0)


class Batch(NamedTuple):
    streams: dict[str, Tensor]
    """`(B, T, F, ...)` as stored: each observation is its own frame and the F − 1 before it.

    With a frozen encoder it may also hold cached features, under the keys of `get_feature_key`.
    """
    actions: Tensor | None
    """`(B, T − 1, A)`: the mean action from each observation to the next."""
    state: Tensor | None
    """`(B, T, S)`. Never present in a training batch."""
    episode: Tensor
    """`(B,)`: an index into the list of episodes that the windows were taken from."""
    frame: Tensor
    """`(B, T)`: each observation's frame index in its episode."""
    step: Tensor
    """`(B, T)`: each observation's index in its window. A batch may hold only part of a window."""
    plan: Tensor | None
    """The mean action at every step of the window. For whole windows it equals `actions`."""
    references: dict[str, Tensor]
    """`(B, 3, H, W)` for each tactile stream."""
    reward: Tensor | None
    """`(B, T − 1)`: the sum from each observation to the next."""
    terminal: Tensor
    """`(B, T)`: whether the task ended with an observation."""
    has_trusted_references: Tensor | None = None
    """`(B,)`: whether the references show bare gel, so that contact masks are known. None without touch."""

    def to(self, device: torch.device | str) -> "Batch":
        # A copy back to the host must be complete before anything reads it.
        is_upload = torch.device(device).type != "cpu"
        return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=is_upload), self)

    def take(self, windows: Tensor | slice) -> "Batch":
        return tree_map_only(Tensor, lambda tensor: tensor[windows], self)

    def get_clips(self, names: Iterable[str], observation: int) -> dict[str, Tensor]:
        return {name: self.streams[name][:, observation] for name in names}

    def get_frames(self, names: Iterable[str], observations: int | slice) -> dict[str, Tensor]:
        """Each observation's own frame, without those before it."""
        return {name: self.streams[name][:, observations, -1] for name in names}


class Windows:
    """Every window of one shape in some episodes, numbered from 0.

    With `short_history`, a history may begin before its valid range and is padded with the first frame.
    """

    features: FeatureCache | None = None

    def __init__(
        self,
        shards: Shards,
        episodes: np.ndarray,
        shape: WindowShape,
        *,
        with_state: bool,
        short_history: bool = False,
    ) -> None:
        self.shards, self.episodes, self.shape = shards, episodes, shape
        self._with_state = with_state and bool(shards.spec.state_axes)
        self._offsets = shape.offsets
        self._is_trusted = np.array([not shards.entries[i].untrusted_references for i in episodes], bool)
        self._history_padding = self._offsets[shape.history - 1] * short_history
        frame_ranges = [
            (position, frame_range.start, len(frame_range))
            for position, index in enumerate(episodes)
            for frame_range in shards.entries[index].valid_frame_ranges
        ]
        self._episode_indices, self._starts, self._lengths = np.array(frame_ranges, int).reshape(-1, 3).T
        padded_lengths = self._history_padding + self._lengths
        counts = np.where(
            padded_lengths >= shape.min_frames, np.maximum(padded_lengths - self._offsets[-1], 1), 0
        )
        self._ends = np.cumsum(counts)
        self._firsts = self._ends - counts
        self.counts = np.bincount(self._episode_indices, counts, len(episodes)).astype(int)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def find_longest_range_start(self) -> int:
        """The index of the first window in the longest valid frame range."""
        return int(self._firsts[self._lengths.argmax()])

    def sample_stratified_indices(self, limit: int) -> np.ndarray:
        """Return all window indices, or one from each of `limit` equal strata.

        The index within a stratum is random, since a fixed stride can alias with the episode length and
        select only first frames.
        """
        edges = np.linspace(0, len(self), min(limit, len(self)) + 1).astype(int)
        return np.random.default_rng(0).integers(edges[:-1], edges[1:])

    def get_batch_size(self, observations: int) -> int:
        """The evaluation batch size that keeps a batch within `VALUES_PER_BATCH`."""
        return max(
            1, VALUES_PER_BATCH // (observations * self.shape.num_frames * self.shards.spec.values_per_frame)
        )

    def sample_batches(self, limit: int) -> list[np.ndarray]:
        """`sample_stratified_indices(limit)`, in batches for evaluation."""
        size = self.get_batch_size(len(self._offsets))
        windows = self.sample_stratified_indices(limit)
        return [windows[first : first + size] for first in range(0, len(windows), size)]

    def gather(
        self,
        windows: np.ndarray,
        observations: np.ndarray | None = None,
        read_frames: FrameReader | None = None,
    ) -> Batch:
        """Whole windows, or only the `observations` `(T,)` or `(B, T)` of each."""
        from_device, read_frames = read_frames is not None, read_frames or self._read
        range_index = np.searchsorted(self._ends, windows, side="right")
        episode, start, first = (
            self._episode_indices[range_index],
            self._starts[range_index, None],
            windows - self._firsts[range_index],
        )
        expected = first[:, None] - self._history_padding + self._offsets
        all_frames = start + expected.clip(0, self._lengths[range_index, None] - 1)
        chosen = np.arange(len(self._offsets)) if observations is None else observations
        step = np.broadcast_to(chosen, (len(windows), chosen.shape[-1])).copy()
        frame = np.take_along_axis(all_frames, step, axis=1)
        source, spec = self.episodes[episode], self.shards.spec
        first_row = self.shards.first_rows[source, None]
        within = compute_clip_indices(torch.from_numpy(frame - start), self.shape.num_frames)
        clips = (first_row + start)[..., None] + within.numpy()
        actions = self._compute_mean_actions(first_row + frame)
        features = self.features.read_features(clips, from_device=from_device) if self.features else {}
        return Batch(
            streams={name: read_frames(get_stream_key(name), clips) for name in spec.streams} | features,
            actions=actions,
            state=self._read("state", first_row + frame) if self._with_state else None,
            episode=torch.from_numpy(episode),
            frame=torch.from_numpy(frame),
            step=torch.from_numpy(step),
            plan=actions
            if np.array_equal(frame, all_frames)
            else self._compute_mean_actions(first_row + all_frames),
            references={name: read_frames(get_reference_key(name), source) for name in spec.tactile},
            reward=self._sum_between_rows("reward", first_row + frame).float() if spec.has_reward else None,
            terminal=torch.from_numpy(
                self.shards.terminated[source, None] & (frame + 1 == self.shards.lengths[source, None])
            ),
            has_trusted_references=torch.from_numpy(self._is_trusted[episode]) if spec.tactile else None,
        )

    def _read(self, key: str, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.shards.gather(key, rows))

    def _compute_mean_actions(self, rows: np.ndarray) -> Tensor | None:
        if not self.shards.spec.action:
            return None
        return (
            self._sum_between_rows("actions", rows) / torch.from_numpy(np.diff(rows).clip(min=1)[..., None])
        ).float()

    def _sum_between_rows(self, key: str, rows: np.ndarray) -> Tensor:
        """Sum the per-step column `key` between consecutive `rows` `(B, T)`."""
        all_rows = np.minimum(rows[:, :1] + np.arange(self._offsets[-1] + 1), rows[:, -1:])
        values = self.shards.gather(key, all_rows)
        before = values.cumsum(axis=1, dtype=np.float64) - values
        return torch.from_numpy(np.diff(before[np.arange(len(rows))[:, None], rows - rows[:, :1]], axis=1))


def sample_for_scaling(shards: Shards, episodes: np.ndarray, stride: int) -> Batch:
    """Frames and actions to standardise a model's inputs by, and the rewards of all `episodes`.

    A sample of sparse rewards may hold none, or a few that misstate their size.
    """
    count = SCALE_SAMPLE_VALUES // shards.spec.values_per_frame
    windows = Windows(shards, episodes, WindowShape(horizon=1, stride=stride), with_state=False)
    sample = windows.gather(windows.sample_stratified_indices(min(max(count, 32), 4096)))
    if not shards.spec.has_reward:
        return sample
    totals = (
        np.cumulative_sum(np.asarray(shards[index].reward, np.float64), include_initial=True)
        for index in episodes
    )
    rewards = np.concatenate([total[stride:] - total[:-stride] for total in totals])
    return sample._replace(reward=torch.from_numpy(rewards).float()[:, None])
