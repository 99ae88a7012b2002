"""Images that are stored one by one, raw or compressed, and decoded only when they are indexed.

A lossless frame may be stored as its difference from a key frame, which removes a static background.
"""

import io
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol, Self

import numpy as np
from pydantic import Field

from truejepa.errors import DataError
from truejepa.frozen_model import FrozenModel

# A block fits a core's cache, and amortizes the cost of a call.
BLOCK_BYTES = 2**20
FRAMES_PER_KEY_FRAME = 32
# A difference is slower to read, so it must be at most this fraction of the plain frame's size.
MAX_DIFFERENCE_FRACTION = 0.75
ZSTD_LEVEL = 6


class Codec(FrozenModel):
    name: Literal["raw", "zstd", "jpeg"] = "raw"
    quality: int | None = Field(default=None, ge=1, le=100, description="of JPEG")

    def encode_frame(self, frame: np.ndarray) -> bytes:
        if self.name == "jpeg":
            from PIL import Image

            buffer = io.BytesIO()
            # Tactile images carry their signal in colour, so the chroma keeps its resolution.
            Image.fromarray(frame.transpose(1, 2, 0)).save(
                buffer, "JPEG", quality=self.quality, subsampling=0
            )
            return buffer.getvalue()
        return (
            _build_zstd().compress(frame.tobytes(), asbytes=True) if self.name == "zstd" else frame.tobytes()
        )

    def decode_frames(self, buffer: "ByteSource", spans: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """uint8 `(n, *shape)` from the byte ranges `spans` `(n, 2)`."""
        if self.name == "jpeg":
            from PIL import Image

            files = (io.BytesIO(buffer[start:stop]) for start, stop in spans.tolist())
            images = np.stack([np.asarray(Image.open(file, formats=["JPEG"])) for file in files])
            return images.transpose(0, 3, 1, 2).reshape(-1, *shape)
        content = b"".join(_iterate_spans(buffer, spans))
        if self.name == "zstd":
            # Concatenated zstd frames decompress in one call, which releases the GIL.
            content = _build_zstd().decompress(content, len(spans) * math.prod(shape))
        return np.frombuffer(content, np.uint8).reshape(len(spans), *shape)


RAW = Codec()


class ByteSource(Protocol):
    def __getitem__(self, span: slice, /) -> Any: ...


@dataclass(frozen=True)
class FileBytes:
    """Reads instead of mapping, since mapped pages count towards a process's resident memory."""

    path: Path

    def __getitem__(self, span: slice) -> bytes:
        with self.path.open("rb") as file:
            file.seek(span.start)
            return file.read(span.stop - span.start)


@dataclass(frozen=True, eq=False)
class FrameSequence:
    """Like a read-only uint8 array `(T, 3, H, W)`. Indexing decodes the selected frames alone."""

    buffer: ByteSource
    spans: np.ndarray
    """`(T, 2, 2)`: the byte range of each frame, and that of its key frame, which is empty if it has none."""
    frame_shape: tuple[int, ...]
    codec: Codec
    dtype = np.dtype(np.uint8)
    ndim = 4

    @classmethod
    def from_array(cls, frames: Iterable[np.ndarray], frame_shape: tuple[int, ...], codec: Codec) -> Self:
        file = io.BytesIO()
        spans = write_frames(frames, codec, file)
        return cls(file.getvalue(), spans, frame_shape, codec)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.frame_shape

    def __len__(self) -> int:
        return len(self.spans)

    def __iter__(self) -> Iterator[np.ndarray]:
        return itertools.chain.from_iterable(iterate_blocks(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        rows, *rest = index if isinstance(index, tuple) else (index,)
        if rows is None or rows is Ellipsis or not all(isinstance(part, int | slice) for part in rest):
            return self[:][index]
        spans = self.spans[rows]
        return self._decode_spans(spans.reshape(-1, 2, 2)).reshape(*spans.shape[:-2], *self.frame_shape)[
            (slice(None),) * (spans.ndim - 2) + tuple(rest)
        ]

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        return replace(self, spans=self.spans[rows])

    def pack_bytes(self) -> tuple[np.ndarray, int, Iterator[bytes]]:
        """The spans after packing, the packed size, and the bytes that these frames need, each once."""
        is_used = self.spans[..., 1] > self.spans[..., 0]
        used = self.spans[is_used]
        _, first_indices, inverse = np.unique(used[:, 0], return_index=True, return_inverse=True)
        unique, spans = used[first_indices], np.zeros_like(self.spans)
        edges = np.cumulative_sum(unique[:, 1] - unique[:, 0], include_initial=True)
        spans[is_used] = edges[inverse[:, None] + [0, 1]]
        step = count_block_rows(self)
        blocks = (unique[first : first + step] for first in range(0, len(unique), step))
        return spans, int(edges[-1]), (part for b in blocks for part in _iterate_spans(self.buffer, b))

    def _decode_spans(self, spans: np.ndarray) -> np.ndarray:
        if not len(spans):
            return np.empty((0, *self.frame_shape), np.uint8)
        try:
            frames = self.codec.decode_frames(self.buffer, spans[:, 0], self.frame_shape)
            if not (key_spans := spans[:, 1]).any():
                return frames
            frames = np.require(frames, requirements="W")
            for rows in _split_runs(key_spans[1:, 1] != key_spans[:-1, 1]):
                if key_spans[rows.start, 1]:
                    frames[rows] += self.codec.decode_frames(
                        self.buffer, key_spans[rows][:1], self.frame_shape
                    )
            return frames
        except (OSError, ValueError) as error:
            raise DataError(f"A stored frame is damaged ({error}). Import the data again.") from error


Frames = np.ndarray | FrameSequence


def write_frames(frames: Iterable[np.ndarray], codec: Codec, file: BinaryIO) -> np.ndarray:
    """Append `frames` to `file`, and return their `FrameSequence.spans`."""

    def append_bytes(content: bytes) -> tuple[int, int]:
        start = file.tell()
        return start, start + file.write(content)

    spans = [np.empty((0, 2, 2), np.int64)]
    for group in itertools.batched(frames, FRAMES_PER_KEY_FRAME):
        if codec.name == "zstd" and (key := _choose_key_frame(group, codec)) is not None:
            key_span = append_bytes(codec.encode_frame(key))
            rows = [
                (key_span, (0, 0))
                if frame is key
                else (append_bytes(codec.encode_frame(frame - key)), key_span)
                for frame in group
            ]
        else:
            rows = [(append_bytes(codec.encode_frame(frame)), (0, 0)) for frame in group]
        spans.append(np.array(rows, np.int64))
    return np.concatenate(spans)


def count_block_rows(array: Frames) -> int:
    return max(1, BLOCK_BYTES // (math.prod(array.shape[1:]) * array.dtype.itemsize))


def iterate_blocks(array: Frames) -> Iterator[np.ndarray]:
    """Contiguous blocks of rows, so that memory does not depend on the length of `array`."""
    step = count_block_rows(array)
    return (np.ascontiguousarray(array[first : first + step]) for first in range(0, len(array), step))


def _choose_key_frame(group: tuple[np.ndarray, ...], codec: Codec) -> np.ndarray | None:
    key, sample = group[len(group) // 2], group[len(group) // 8]
    sizes = [len(codec.encode_frame(frame)) for frame in (sample - key, sample)]
    return key if sample is not key and sizes[0] <= MAX_DIFFERENCE_FRACTION * sizes[1] else None


def _split_runs(is_boundary: np.ndarray) -> Iterator[slice]:
    """`is_boundary[i]` says whether row i + 1 starts a new run."""
    edges = 0, *(is_boundary.nonzero()[0] + 1).tolist(), len(is_boundary) + 1
    return itertools.starmap(slice, itertools.pairwise(edges))


def _iterate_spans(buffer: ByteSource, spans: np.ndarray) -> Iterator[Any]:
    """The bytes of `spans`, with one read for each run of adjacent ones."""
    starts, stops = spans.T.tolist()
    return (
        buffer[starts[run.start] : stops[run.stop - 1]] for run in _split_runs(spans[1:, 0] != spans[:-1, 1])
    )


def _build_zstd() -> Any:
    # Arrow has zstd on every supported Python, and raw shards should not wait for its import.
    import pyarrow as pa

    return pa.Codec("zstd", ZSTD_LEVEL)
