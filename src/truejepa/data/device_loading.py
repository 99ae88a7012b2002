"""Two ways to feed a GPU: from frames that stay in its memory, or by uploads that overlap its work."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only_

from truejepa.data.features import FeatureCache
from truejepa.data.shards import Shards
from truejepa.data.windows import Batch, Windows
from truejepa.episode import get_reference_key, get_stream_key
from truejepa.frames import iterate_blocks
from truejepa.progress import track

# A fraction of the GPU's free memory. The rest is left for activations and other jobs.
MAX_RESIDENT_FRACTION = 0.25
MAX_STEPS_PER_GATHER, MAX_VALUES_PER_GATHER = 32, 2**27
MAX_BATCHES_IN_FLIGHT = 3


class ResidentFrames:
    """The streams and references of all shards on one device, in their stored types."""

    def __init__(self, shards: Shards, device: torch.device) -> None:
        self.device, self._columns = device, {}
        for key, (shape, dtype) in _describe_columns(shards).items():
            column = self._columns[key] = torch.empty(shape, dtype=dtype, device=device)
            first_row, arrays = 0, shards.iterate_column(key)
            for array in track(arrays, f"Copying {key} to the device", len(shards.manifest.shards)):
                for block in iterate_blocks(array):
                    column[first_row : first_row + len(block)] = torch.tensor(block)
                    first_row += len(block)

    def read(self, key: str, rows: np.ndarray) -> Tensor:
        return self._columns[key][torch.from_numpy(rows).to(self.device, non_blocking=True)]


# The segments of a federated or online run share one copy.
_loaded_frames: WeakKeyDictionary[Shards, ResidentFrames] = WeakKeyDictionary()


def load_resident_frames(shards: Shards, device: torch.device) -> ResidentFrames:
    if shards not in _loaded_frames or _loaded_frames[shards].device != device:
        _loaded_frames[shards] = ResidentFrames(shards, device)
    return _loaded_frames[shards]


def fits_on_gpu(shards: Shards, device: torch.device, features: FeatureCache | None = None) -> bool:
    columns = {} if shards in _loaded_frames else _describe_columns(shards)
    byte_count = sum(math.prod(shape) * dtype.itemsize for shape, dtype in columns.values())
    if features and not features.is_resident:
        byte_count += features.byte_count
    return not byte_count or byte_count <= MAX_RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]


class ResidentLoader:
    """Gathers the batches of several steps at once, so that a single step costs the host only slicing."""

    def __init__(
        self,
        windows: Windows,
        draws: Iterable[tuple[np.ndarray, ...]],
        rank_slice: slice,
        device: torch.device,
    ) -> None:
        self.windows, self.draws, self.rank_slice = windows, draws, rank_slice
        self.frames = load_resident_frames(windows.shards, device)
        if windows.features:
            windows.features.copy_to_device(device)

    def __iter__(self) -> Iterator[Batch]:
        windows, draws = self.windows, ([part[self.rank_slice] for part in draw] for draw in self.draws)
        first_draw = next(draws)
        batch_size, observation_count = first_draw[1].shape
        frame_count = batch_size * observation_count * windows.shape.num_frames
        feature_count = windows.features.values_per_frame if windows.features else 0
        values_per_frame = windows.shards.spec.values_per_frame + feature_count
        step_count = MAX_VALUES_PER_GATHER // (frame_count * values_per_frame)
        step_count = min(max(step_count, 1), MAX_STEPS_PER_GATHER)
        for chunk in itertools.batched(itertools.chain([first_draw], draws), step_count):
            indices, observations = map(np.concatenate, zip(*chunk, strict=True))
            gathered = windows.gather(indices, observations, self.frames.read).to(self.frames.device)
            for first in range(0, len(indices), batch_size):
                yield gathered.take(slice(first, first + batch_size))


class BatchUploader:
    """Copies pinned batches on a stream of its own, while the GPU works on earlier steps."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._step_events: deque[torch.cuda.Event] = deque()

    def upload(self, batch: Batch) -> Batch:
        compute_stream = torch.cuda.current_stream(self._device)
        # The host runs ahead of the GPU, and every batch that it has queued holds memory.
        self._step_events.append(compute_stream.record_event())
        if len(self._step_events) > MAX_BATCHES_IN_FLIGHT:
            self._step_events.popleft().synchronize()
        with torch.cuda.stream(self._stream):
            batch = batch.to(self._device)
        compute_stream.wait_stream(self._stream)
        return tree_map_only_(Tensor, lambda tensor: tensor.record_stream(compute_stream), batch)


def _describe_columns(shards: Shards) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    spec, columns = shards.spec, shards.spec.get_columns()
    row_counts = {get_stream_key(name): int(shards.lengths.sum()) for name in spec.streams}
    row_counts |= {get_reference_key(name): len(shards) for name in spec.tactile}
    return {
        key: ((row_count, *columns[key].shape), getattr(torch, columns[key].dtype))
        for key, row_count in row_counts.items()
    }
