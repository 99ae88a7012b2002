"""Arrays with a row for each frame, as files store them: which are images, and how to read them in blocks."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import av
import numpy as np

from truejepa.data.importers import media
from truejepa.data.importers.images import scale_pixels
from truejepa.data.importers.options import PixelRange
from truejepa.errors import DataError

Content = Literal["colour", "grey", "still", "other"]
"""`still` is a single image rather than one for each frame."""

BLOCK_BYTES = 2**24
# Smaller grids are taxels or matrices.
MIN_SIDE = 8
MAX_VECTOR = 4096
ENCODED_ROW_BYTES = 2**18


def describe_content(array: Any) -> Content:
    """Classify any object with a shape, a dtype and rows. At most one row is read."""
    shape = tuple(array.shape or ())
    if not shape or not shape[0]:
        return "other"
    if may_be_encoded(array):
        return "colour" if media.detect_image_codec(_to_bytes(array[:1][0])) else "other"
    if _count_channels(shape, array.dtype) == 3 and array.dtype == np.uint8:
        return "still"
    channels = _count_channels(shape[1:], array.dtype)
    return "colour" if channels > 1 else "grey" if channels else "other"


def iterate_row_blocks(array: Any, first: int = 0, stop: int | None = None) -> Iterator[Any]:
    """Indices that cover the rows a few megabytes at a time, without unpacking a stored chunk twice."""
    if not array.shape:
        yield ()
        return
    stop = array.shape[0] if stop is None else stop
    item_bytes = ENCODED_ROW_BYTES if array.dtype.kind == "O" else array.dtype.itemsize
    stored = (getattr(array, "chunks", None) or [1])[0]
    step = stored * max(1, BLOCK_BYTES // max(1, stored * item_bytes * math.prod(array.shape[1:])))
    for start in range(first - first % step, stop, step):
        yield slice(max(start, first), min(start + step, stop))


def decode_images(
    blocks: Iterable[np.ndarray], location: str, pixel_range: PixelRange | None = None
) -> Iterator[av.VideoFrame]:
    """Every row as an image, whether CHW or HWC, bytes or floats, raw or encoded."""
    max_value = 0.0
    for block in blocks:
        if may_be_encoded(block):
            yield from (media.decode_image(_to_bytes(row), location) for row in block)
            continue
        if not _count_channels(block.shape[1:], block.dtype):
            raise DataError(f"{location} has rows of shape {block.shape[1:]}, which are not images.")
        if block.dtype.kind == "f" and not np.isfinite(block).all():
            raise DataError(f"{location} holds NaN or infinity. Repair it, or remove the episode.")
        if block.dtype != np.uint8 and pixel_range:
            block = scale_pixels(block, pixel_range)
        elif block.dtype != np.uint8:
            # The first non-zero block sets the scale, so that all frames of an episode share it.
            if not max_value and block.any():
                max_value = 1 if block.dtype.kind == "f" and block.max() <= 1.001 else 255
            block = _to_uint8(block, max_value or 1, location)
        for row in block:
            image = row[..., None] if row.ndim == 2 else row if row.shape[2] <= 4 else row.transpose(1, 2, 0)
            rgb = np.broadcast_to(image[..., :3], (*image.shape[:2], 3))
            yield av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")


def read_numbers(blocks: Iterable[np.ndarray], location: str) -> np.ndarray:
    """`(rows, n)`."""
    rows = []
    for block in blocks:
        if block.dtype.kind not in "biuf" or not block.ndim or not 0 < block[0].size <= MAX_VECTOR:
            raise DataError(
                f"{location} holds {block.dtype} with rows of shape {block.shape[1:]}. Name a key that has "
                f"an 8-bit image or up to {MAX_VECTOR:,} numbers for each frame."
            )
        rows.append(block.reshape(len(block), -1))
    if not rows:
        raise DataError(f"{location} is empty. Remove the episode, or name another key.")
    return np.concatenate(rows)


def find_row_ranges(column: np.ndarray, key: str, location: object) -> dict[int, range]:
    """The rows at which a column of integers has each of its values. They must be consecutive."""
    values, firsts, counts = np.unique(column, return_index=True, return_counts=True)
    if np.count_nonzero(np.diff(column)) >= max(len(values), 1):
        raise DataError(f"{location} has rows of one {key} that lie apart. Repair it, or download it again.")
    return dict(zip(map(int, values), map(range, firsts, firsts + counts), strict=True))


def may_be_encoded(array: Any) -> bool:
    return array.dtype.kind in "OSV" or (array.dtype == np.uint8 and len(array.shape) == 2)


def _count_channels(shape: tuple[int, ...], dtype: np.dtype) -> int:
    """The channel count of an image of this shape, or 0 if it is not an image."""
    sides = [length for length in shape if length >= MIN_SIDE]
    if len(sides) != 2 or dtype.kind not in "iuf":
        return 0
    if len(shape) == 2:
        return int(dtype == np.uint8)
    return next((n for n in (shape[-1], shape[0]) if len(shape) == 3 and n in (1, 3, 4)), 0)


def _to_bytes(row: Any) -> bytes:
    return row.tobytes() if isinstance(row, np.ndarray | np.void) else row if isinstance(row, bytes) else b""


def _to_uint8(block: np.ndarray, max_value: float, location: str) -> np.ndarray:
    levels = np.rint(block * np.float32(255 / max_value))
    if levels.min() < 0 or levels.max() > 255 or (max_value == 255 and (levels != block).any()):
        raise DataError(
            f"{location} has pixels from {block.min():.4g} to {block.max():.4g}. Give their range with "
            "--pixel-range. If it is no image, choose the streams with --stream."
        )
    return levels.astype(np.uint8)
