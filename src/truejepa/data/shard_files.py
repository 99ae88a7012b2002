"""One shard: a safetensors file with an array for each column.

A compressed stream has two: its bytes, and under `get_spans_key` the byte ranges of its frames.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from truejepa.data.manifest import Manifest, ShardEntry
from truejepa.episode import get_stream_key
from truejepa.frames import RAW, Frames, FrameSequence

# In the order in which the safetensors library stores them, which keeps every array aligned.
DTYPES: dict[str, np.dtype] = {"I64": np.dtype("<i8"), "F32": np.dtype("<f4"), "U8": np.dtype("u1")}
# Each map holds a file descriptor, and a process commonly gets 1,024 of those.
MAX_OPEN_SHARDS = 512


class StreamedArray(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    blocks: Iterable[Any]
    """Contiguous buffers that hold the array's bytes in order."""


def get_spans_key(key: str) -> str:
    return f"spans/{key}"


def write_arrays(path: Path, arrays: Mapping[str, StreamedArray]) -> str:
    """Write what `safetensors.numpy.save` would, without holding it in memory. Returns the SHA-256 hash."""
    header, size = {}, 0
    for name, dtype in DTYPES.items():
        for key in sorted(key for key, array in arrays.items() if array.dtype == dtype):
            start, size = size, size + dtype.itemsize * math.prod(arrays[key].shape)
            header[key] = {"dtype": name, "shape": arrays[key].shape, "data_offsets": [start, size]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    digest = hashlib.sha256()
    with path.open("wb") as file:
        blocks = (block for key in header for block in arrays[key].blocks)
        for block in itertools.chain([len(text).to_bytes(8, "little"), text], blocks):
            file.write(block)
            digest.update(block)
    return digest.hexdigest()


def map_columns(directory: Path, manifest: Manifest, shard: ShardEntry) -> dict[str, Frames]:
    """Each column as a read-only array, or as a `FrameSequence` if it is compressed."""
    arrays = _map_arrays(directory, shard.file, shard.sha256)
    columns: dict[str, Frames] = dict(arrays)
    for name in manifest.spec.images if manifest.codec != RAW else ():
        key, shape = get_stream_key(name), manifest.spec.streams[name].shape
        spans = np.asarray(columns.pop(get_spans_key(key)))
        columns[key] = FrameSequence(arrays[key].data, spans, shape, manifest.codec)
    return columns


@lru_cache(MAX_OPEN_SHARDS)
def _map_arrays(directory: Path, file: str, sha256: str) -> dict[str, np.ndarray]:
    """`sha256` invalidates the cache if the file changes.

    The library's own readers copy the data or map it writable, and both count as private memory.
    """
    raw = np.asarray(np.memmap(directory / file, mode="r"))
    header_end = 8 + int(raw[:8].view("<u8")[0])
    return {
        key: raw[header_end:][slice(*array["data_offsets"])]
        .view(DTYPES[array["dtype"]])
        .reshape(array["shape"])
        for key, array in json.loads(raw[8:header_end].tobytes()).items()
    }
