"""Video fingerprints that identify the same footage after lossy encoding, resizing and trimming.

A fingerprint is a random projection of each downscaled frame. Two clips are copies if, at some temporal
offset, they look alike and their frame differences correlate. Appearance alone would match any two clips
of a static camera. Locality-sensitive hashing of short segments proposes the offsets to test.
"""

import base64
import hashlib
import math
import zlib
from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from truejepa.episode import Episode
from truejepa.frames import Frames

# Checkpoints store fingerprints, so these two constants are part of the checkpoint format.
GRID_SIZE = 16
FEATURE_COUNT = 32
PIXELS_PER_CHUNK = 2**18

SEGMENT_LENGTH = 8
SEGMENT_STRIDE = 4
TABLE_COUNT = 8
# These limits bound the work per query frame, whatever the size of the index.
MAX_BUCKET_SIZE = 4
MAX_CANDIDATES = 8

CLIPPED_FRAME_COUNT = 4
"""The largest frame differences of a clip are all scaled to the smallest among this many."""
MAX_APPEARANCE_ERROR = 12
"""Root mean square, in grey levels of the downscaled frames."""
MIN_CORRELATION = 0.65
MIN_EVIDENCE = 3.5
"""Fisher's z of the correlation, times the square root of the effective number of changing frames."""
MAX_CORRELATION = 0.9
"""Caps the evidence per frame, because a few identical frames also occur by chance in a grid world."""


def compute_fingerprints(episode: Episode) -> list[np.ndarray]:
    """Return int16 `(T, FEATURE_COUNT)` for each image stream."""
    return [compute_fingerprint(frames) for frames in episode.streams.values() if frames.ndim == 4]


def compute_fingerprint(frames: Frames) -> np.ndarray:
    """Fingerprint uint8 `(T, 3, H, W)` from the green channel, which is the same in RGB and BGR order."""
    height, width = frames.shape[2:]
    pooling, projection = _build_frame_projection(height, width)
    features = np.empty((len(frames), FEATURE_COUNT), np.int16)
    chunk_size = max(1, PIXELS_PER_CHUNK // (height * width))
    for start in range(0, len(frames), chunk_size):
        green = frames[start : start + chunk_size, 1].astype(np.float32)
        pooled = green.reshape(-1, width) @ pooling
        features[start : start + chunk_size] = np.rint(pooled.reshape(len(green), -1) @ projection)
    return features


def encode_fingerprint(fingerprint: np.ndarray) -> str:
    differences = fingerprint.astype("<i2")
    differences[1:] -= fingerprint[:-1]
    return base64.b64encode(zlib.compress(differences.tobytes(), level=1)).decode()


def decode_fingerprint(encoded: str) -> np.ndarray:
    differences = np.frombuffer(zlib.decompress(base64.b64decode(encoded)), "<i2")
    return differences.reshape(-1, FEATURE_COUNT).cumsum(axis=0, dtype=np.int16)


class FingerprintIndex:
    """Finds copies of a fixed set of clips. Memory and query time are linear in the number of frames."""

    def __init__(self, fingerprints: Iterable[np.ndarray]) -> None:
        self._fingerprints = list(fingerprints)
        segment_count = sum(map(len, self._fingerprints)) // SEGMENT_STRIDE
        # Four buckets per segment keep the rate of chance collisions constant as the data grows.
        self._key_bits = max(12, segment_count.bit_length() + 2)
        keys, locations = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for clip_index, fingerprint in enumerate(self._fingerprints):
            clip_keys, starts = self._hash_segments(fingerprint, SEGMENT_STRIDE)
            keys.append(clip_keys)
            locations.append((clip_index << 32) + starts)
        all_keys = np.concatenate(keys)
        order = all_keys.argsort(kind="stable")
        self._keys, self._locations = all_keys[order], np.concatenate(locations)[order]

    def contains_copy(self, query: np.ndarray) -> bool:
        """Whether the fingerprint `query` overlaps one in the index."""
        return any(
            _is_same_footage(self._fingerprints[clip_index][max(offset, 0) :], query[max(-offset, 0) :])
            for clip_index, offset in self._find_candidates(query)
        )

    def _find_candidates(self, query: np.ndarray) -> list[tuple[int, int]]:
        """Return the clips with most hash collisions, each with its frame index at the query's frame 0."""
        if not len(self._keys):
            return []
        keys, starts = self._hash_segments(query, 1)
        slots = self._keys.searchsorted(keys)[:, None] + np.arange(MAX_BUCKET_SIZE)
        is_hit = (self._keys.take(slots, mode="clip") == keys[:, None]) & (slots < len(self._keys))
        # Adding len(query) keeps the offset in the low 32 bits non-negative.
        votes = self._locations[slots[is_hit]] + len(query) - starts[is_hit.nonzero()[0]]
        alignments, counts = np.unique(votes, return_counts=True)
        best = np.argsort(-counts, kind="stable")[:MAX_CANDIDATES]
        pairs = (divmod(alignment, 2**32) for alignment in alignments[best].tolist())
        return [(clip_index, offset - len(query)) for clip_index, offset in pairs]

    def _hash_segments(self, fingerprint: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray]:
        """Return one SimHash key per table for each segment with motion, and the segments' first frames."""
        if len(fingerprint) <= SEGMENT_LENGTH:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        motion = _compute_motion(fingerprint).ravel()
        segments = sliding_window_view(motion, SEGMENT_LENGTH * FEATURE_COUNT)[:: stride * FEATURE_COUNT]
        moving = np.flatnonzero(segments.any(axis=1))
        hyperplanes = _build_sign_matrix(SEGMENT_LENGTH * FEATURE_COUNT, TABLE_COUNT * self._key_bits)
        bits = (segments[moving] @ hyperplanes > 0).reshape(len(moving), TABLE_COUNT, self._key_bits)
        keys = bits @ (1 << np.arange(self._key_bits)) * TABLE_COUNT + np.arange(TABLE_COUNT)
        return keys.ravel(), (moving * stride).repeat(TABLE_COUNT)


def _is_same_footage(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare two fingerprints that start at the same instant, up to the end of the shorter one."""
    first, second = first[: len(second)], second[: len(first)]
    if len(first) <= SEGMENT_LENGTH:
        return False
    appearance_error = math.sqrt(np.square(first.astype(np.float32) - second).mean()) / GRID_SIZE
    if appearance_error > MAX_APPEARANCE_ERROR:
        return False
    first, second = _compute_motion(first), _compute_motion(second)
    first_energy, second_energy = np.square(first).sum(axis=1), np.square(second).sum(axis=1)
    weights = np.sqrt(first_energy * second_energy)
    if not weights.any():
        return False
    correlation = float(np.vdot(first, second)) / math.sqrt(first_energy.sum() * second_energy.sum())
    if correlation < MIN_CORRELATION:
        return False
    effective_frames = weights.sum() ** 2 / np.square(weights).sum()
    return math.atanh(min(correlation, MAX_CORRELATION)) * math.sqrt(effective_frames) >= MIN_EVIDENCE


def _compute_motion(fingerprint: np.ndarray) -> np.ndarray:
    """Return frame differences with compressed norms, so that a single flash cannot dominate."""
    differences = np.diff(fingerprint.astype(np.float32), axis=0)
    norms = np.linalg.norm(differences, axis=1).clip(min=1)
    limit = np.sort(norms)[-CLIPPED_FRAME_COUNT:][0]
    return differences * (np.sqrt(norms.clip(max=limit)) / norms)[:, None]


@cache
def _build_frame_projection(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix that pools columns, and the one that pools rows and projects the grid."""
    signs = _build_sign_matrix(GRID_SIZE**2, FEATURE_COUNT).reshape(GRID_SIZE, -1)
    return _build_pooling(width), (_build_pooling(height) @ signs).reshape(-1, FEATURE_COUNT)


def _build_pooling(size: int) -> np.ndarray:
    """Return `(size, GRID_SIZE)`: the fraction of each grid cell that each pixel covers."""
    return (
        np.eye(size, dtype=np.float32).repeat(GRID_SIZE, axis=1).reshape(size, GRID_SIZE, size).mean(axis=2)
    )


@cache
def _build_sign_matrix(row_count: int, column_count: int) -> np.ndarray:
    """Return ±1 with zero column sums. SHAKE, unlike NumPy's generators, is the same in every version."""
    stream = hashlib.shake_128(b"truejepa fingerprint").digest(4 * row_count * column_count)
    order = np.frombuffer(stream, "<u4").reshape(row_count, column_count).argsort(axis=0, kind="stable")
    return np.where(order % 2, 1, -1).astype(np.float32)
