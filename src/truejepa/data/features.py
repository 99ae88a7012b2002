"""A cache on disk of a frozen encoder's features, so that each frame is encoded once for all runs."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from truejepa.data.shards import Shards
from truejepa.files import get_cache_directory, hash_json, write_atomically
from truejepa.progress import console, track

# Part of every cache key. Raise it when the layout or the preprocessing changes.
FORMAT_VERSION = 1
TOKENS_PER_BATCH = 2**12
MAX_FREE_SPACE_FRACTION = 0.5
DTYPE = np.dtype("<f4")


class FrameEncoder(NamedTuple):
    sha256: str
    """The hash of everything that determines the features: weights, configuration and preprocessing."""
    feature_shape: tuple[int, int]
    """`(tokens, width)` of one image."""
    encode_images: Callable[[Tensor], Tensor]
    """Images `(n, 3, H, W)` as stored, to float32 features `(n, tokens, width)`."""


def get_feature_key(stream: str) -> str:
    """The key in `Batch.streams` of a stream's cached features `(B, T, F, tokens, width)`."""
    return f"features/{stream}"


class FeatureCache:
    """The features of every image in `episodes`, as one raw array `(frames, streams, tokens, width)`."""

    def __init__(
        self, shards: Shards, episodes: np.ndarray, encoder: FrameEncoder, device: torch.device
    ) -> None:
        self.shards, self.episodes, self.streams = shards, np.unique(episodes), sorted(shards.spec.images)
        is_cached = np.isin(np.arange(len(shards)), episodes).repeat(shards.lengths)
        self._cache_rows = np.cumsum(is_cached) - 1
        self.shape = int(is_cached.sum()), len(self.streams), *encoder.feature_shape
        self.byte_count = math.prod(self.shape) * DTYPE.itemsize
        # Devices round differently, and a run must not depend on which of them filled the cache.
        key = [FORMAT_VERSION, shards.sha256, self.streams, self.episodes.tolist(), encoder.sha256]
        self.path = get_cache_directory() / "features" / f"{hash_json([*key, device.type])[:32]}.f32"
        self._array: np.ndarray | None = None
        self._resident: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A spawned loader process maps the file itself. Pickling the array would copy all of it."""
        return vars(self) | {"_array": None, "_resident": None}

    @property
    def values_per_frame(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def is_resident(self) -> bool:
        return self._resident is not None

    def build_file(self, encoder: FrameEncoder, device: torch.device) -> bool:
        """Compute the features unless they are stored. False if the disk has too little space for them."""
        if self._is_stored():
            return True
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Of several ranks or jobs that need the same features, one computes them while the others wait.
        with FileLock(self.path.with_suffix(".lock")):
            if self._is_stored():
                return True
            size, free_bytes = f"{self.byte_count / 1e6:,.1f} MB", shutil.disk_usage(self.path.parent).free
            if self.byte_count > MAX_FREE_SPACE_FRACTION * free_bytes:
                console.print(
                    f"Warning: the frozen features need {size}, and {self.path.parent} has "
                    f"{free_bytes / 1e6:,.1f} MB free, so every step computes them again. Set TRUEJEPA_CACHE "
                    "to a larger disk, or lower model.encoder.image_size.",
                    style="yellow",
                )
                return False
            console.print(f"Computing the frozen features of {self.shape[0]:,} frames ({size}): {self.path}")
            with write_atomically(self.path) as temporary_path:
                self._write_features(temporary_path, encoder, device)
        return True

    def copy_to_device(self, device: torch.device) -> None:
        if self._resident is None:
            array, resident = self._map_file(), torch.empty(self.shape, device=device)
            for start in range(0, len(array), row_count := self._get_batch_size()):
                resident[start : start + row_count] = torch.tensor(array[start : start + row_count])
            self._resident = resident

    def read_features(self, rows: np.ndarray, *, from_device: bool) -> dict[str, Tensor]:
        """By feature key, the features at `rows` of the shards."""
        cache_rows = self._cache_rows[rows]
        if from_device and self._resident is not None:
            features = self._resident[
                torch.from_numpy(cache_rows).to(self._resident.device, non_blocking=True)
            ]
        else:
            features = torch.from_numpy(self._map_file()[cache_rows])
        return dict(zip(map(get_feature_key, self.streams), features.unbind(dim=-3), strict=True))

    def _is_stored(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.byte_count

    def _get_batch_size(self) -> int:
        return max(1, TOKENS_PER_BATCH // self.shape[2])

    def _map_file(self) -> np.ndarray:
        if self._array is None:
            self._array = np.asarray(np.memmap(self.path, DTYPE, "r", shape=self.shape))
        return self._array

    @torch.no_grad()
    def _write_features(self, path: Path, encoder: FrameEncoder, device: torch.device) -> None:
        batch_size, lengths = self._get_batch_size(), self.shards.lengths
        batches = [
            (index, start) for index in self.episodes for start in range(0, lengths[index], batch_size)
        ]
        with path.open("wb") as file:
            for index, start in track(batches, "Computing frozen features, in batches", len(batches)):
                streams = self.shards[int(index)].streams
                images = (torch.tensor(streams[name][start : start + batch_size]) for name in self.streams)
                features = torch.stack([encoder.encode_images(part.to(device)) for part in images], dim=1)
                file.write(features.cpu().numpy().astype(DTYPE, copy=False).tobytes())
