"""Reads a directory of shards, each a memory-mapped file of concatenated whole episodes."""

import copy
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self, overload

import numpy as np

from truejepa.data.calibration import CalibratedSource
from truejepa.data.manifest import Manifest, ShardEntry
from truejepa.data.shard_files import map_columns
from truejepa.data.verification import verify_shards
from truejepa.episode import Episode, get_reference_key, get_stream_key
from truejepa.errors import DataError
from truejepa.findings import merge_findings
from truejepa.frames import Frames, FrameSequence, count_block_rows


class Shards(Sequence[Episode]):
    """A directory of shards, verified on opening. Episodes are read-only views of the files."""

    def __init__(self, directory: Path, *, rehashes: bool = False) -> None:
        """With `rehashes`, every file is hashed even if it has not changed since it was last verified."""
        self.directory = directory.absolute()
        self.manifest = Manifest.read(directory)
        self.spec = self.manifest.spec
        self.sha256 = self.manifest.hash_content()
        self._build_index([(self.directory, self.manifest, shard) for shard in self.manifest.shards])
        self._columns = self.spec.get_columns()
        verify_shards(self.directory, self.manifest, rehashes=rehashes)
        self._estimated: dict[str, np.ndarray] = {}
        if len(self.spec.thresholds) < len(self.spec.tactile):
            self._calibrate()

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        entry = self.entries[index]
        shard, first = _locate_rows(self.first_rows[index], self._shard_first_rows)
        span = slice(first, first + entry.frames)
        rows: dict[str, Any] = {
            key: values.select_rows(span) if isinstance(values, FrameSequence) else values[span]
            for key, values in self._map_shard(int(shard)).items()
        }
        position = np.array([range(len(self))[index]])
        return Episode(
            id=entry.id,
            group=entry.group,
            streams={name: rows[get_stream_key(name)] for name in self.spec.streams},
            actions=rows["actions"][:-1] if self.spec.action else None,
            state=rows.get("state"),
            reward=rows["reward"][:-1] if self.spec.has_reward else None,
            contact=rows.get("contact"),
            references={
                name: self.gather(get_reference_key(name), position)[0] for name in self.spec.thresholds
            },
            start=entry.start,
            dropouts=entry.dropouts,
            terminated=entry.terminated,
            breaks=entry.breaks,
            untrusted_references=entry.untrusted_references,
        )

    def gather(self, key: str, rows: np.ndarray) -> np.ndarray:
        """A column's values at episodes `(B,)`, or at the rows `(B, ...)` of windows, each in one episode."""
        if key in self._estimated:
            return self._estimated[key][rows]
        column = self._columns[key]
        firsts = self._shard_first_episodes if column.per_episode else self._shard_first_rows
        shards, local_rows = _locate_rows(rows.reshape(len(rows), math.prod(rows.shape[1:])), firsts)
        count = len(self) if column.per_episode else self.first_rows[-1] + self.lengths[-1]
        assert (shards == shards[:, :1]).all()
        assert ((rows >= 0) & (rows < count)).all()
        values = np.empty(local_rows.shape + column.shape, column.dtype)
        for shard in np.unique(shards[:, 0]).tolist():
            _copy_windows(
                self._map_shard(shard)[key], local_rows, np.flatnonzero(shards[:, 0] == shard), values
            )
        return values.reshape(rows.shape + column.shape)

    def iterate_column(self, key: str) -> Iterator[Frames]:
        """All of a column's rows in order, as one read-only array for each shard."""
        if key in self._estimated:
            yield self._estimated[key]
        else:
            yield from (self._map_shard(index)[key] for index in range(len(self._files)))

    def concatenate(self, other: Self) -> Self:
        """Append `other`, for sampling training windows.

        The result keeps this directory, manifest and hash.
        """
        required = {key: column for key, column in self._columns.items() if key != "state"}
        if not required.items() <= other.spec.get_columns().items() or self._estimated:
            raise DataError(
                f"Cannot concatenate {self.directory} and {other.directory}: their columns differ. "
                "Build both with the same options."
            )
        combined = copy.copy(self)
        combined._build_index(self._files + other._files)
        return combined

    def _build_index(self, files: list[tuple[Path, Manifest, ShardEntry]]) -> None:
        self._files = files
        self.entries = [entry for *_, shard in files for entry in shard.episodes]
        self.lengths = np.array([entry.frames for entry in self.entries])
        self.terminated = np.array([entry.terminated for entry in self.entries])
        # Rows are numbered through all shards, one for each frame.
        self.first_rows = np.cumsum(self.lengths) - self.lengths
        shard_episodes = np.array([len(shard.episodes) for *_, shard in files])
        self._shard_first_episodes = np.cumsum(shard_episodes) - shard_episodes
        self._shard_first_rows = self.first_rows[self._shard_first_episodes]

    def _calibrate(self) -> None:
        """Format 1 has no references or thresholds, so they are estimated as an import would."""
        calibrated, findings = CalibratedSource(self, self.spec), []
        for name in self.spec.tactile:
            self._estimated[get_reference_key(name)] = np.empty(
                (len(self), *self.spec.streams[name].shape), "u1"
            )
        for index, episode in enumerate(calibrated.iterate_episodes()):
            self.entries[index] = self.entries[index].model_copy(
                update={key: getattr(episode, key) for key in ("start", "dropouts", "untrusted_references")}
            )
            findings += episode.list_findings()
            for name, reference in episode.references.items():
                self._estimated[get_reference_key(name)][index] = reference
        self.spec = calibrated.spec
        self.manifest = self.manifest.model_copy(update={"findings": merge_findings(findings)})

    def _map_shard(self, index: int) -> dict[str, Frames]:
        return map_columns(*self._files[index])


def _copy_windows(column: Frames, rows: np.ndarray, windows: np.ndarray, out: np.ndarray) -> None:
    """`out[windows] = column[rows[windows]]`, without a large temporary array."""
    if isinstance(column, np.ndarray) and column.ndim > 2:
        for window in windows.tolist():
            # In its default mode, `take` would copy everything twice.
            column.take(rows[window], axis=0, out=out[window], mode="clip")
        return
    step = max(1, count_block_rows(column) // rows.shape[1])
    for first in range(0, len(windows), step):
        block = windows[first : first + step]
        block_rows = rows[block]
        out[block] = column[block_rows]


def _locate_rows(rows: Any, first_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's shard index and its offset within that shard."""
    shards = np.searchsorted(first_rows, rows, side="right") - 1
    return shards, rows - first_rows[shards]
