"""HDF5 files whose arrays hold all episodes end to end, as stable-worldmodel writes them."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from truejepa.data.importers import arrays, hdf5_files
from truejepa.data.importers.hdf5_files import h5py
from truejepa.data.importers.packed import PackedFile, PackedReader
from truejepa.data.importers.reader import stamp_files
from truejepa.errors import DataError

LENGTHS, OFFSETS = "ep_len", "ep_offset"
EPISODE_COLUMNS = "episode_idx", "ep_idx", "episode_index"
# A chunk can span many episodes, and is decompressed once only if its dataset stays open.
MAX_OPEN_ARRAYS, CHUNK_CACHE_BYTES = 8, 2**25


def open_files(root: Path, files: Sequence[PurePosixPath]) -> PackedReader:
    open_array = lru_cache(MAX_OPEN_ARRAYS)(_open_array)
    return PackedReader(root, files, partial(PackedHdf5, open_array=open_array))


def find_episodes(file: h5py.File) -> dict[int, range] | None:
    """By episode index, its rows. None if the file does not mark several episodes in flat arrays."""
    lengths, offsets = (_read_integers(file, key) for key in (LENGTHS, OFFSETS))
    if lengths is not None and (offsets is not None or len(lengths) > 1):
        return _build_row_ranges(lengths, lengths.cumsum() - lengths if offsets is None else offsets, file)
    for key in EPISODE_COLUMNS:
        if (indices := _read_integers(file, key)) is not None and np.diff(indices).any():
            return arrays.find_row_ranges(indices, key, file.filename)
    return None


class PackedHdf5(PackedFile):
    def __init__(self, path: Path, open_array: Callable[[Path, str], Any]) -> None:
        self._path, self._open_array, self.stamp = path, open_array, stamp_files([path])
        with hdf5_files.read_file(path) as file:
            if (episodes := find_episodes(file)) is None:
                raise DataError(
                    f"{path} has no {LENGTHS}, unlike the HDF5 files before it. Import it separately."
                )
            contents = {
                k: array for k, array in hdf5_files.walk_datasets(file) if k not in (LENGTHS, OFFSETS)
            }
            self.keys = {key: hdf5_files.describe_content(array) for key, array in contents.items()}
            lengths = {
                key: len(array)
                for key, array in contents.items()
                if isinstance(array, h5py.Dataset) and array.shape and self.keys[key] != "still"
            }
        self.episodes = episodes
        self._stop_row = max((rows.stop for rows in episodes.values()), default=0)
        self.row_counts = {key: count for key, count in lengths.items() if count != len(episodes)}
        self._episode_keys = lengths.keys() - self.row_counts.keys()
        self._positions = {episode_index: position for position, episode_index in enumerate(episodes)}

    def iterate_blocks(self, key: str, episode_index: int) -> Iterator[np.ndarray]:
        """A key without a row for each frame has one for each episode, or a single value for all."""
        stop: int | None
        if key in self._episode_keys:
            first, stop = self._positions[episode_index], self._positions[episode_index] + 1
        elif key in self.row_counts:
            first, stop = self.episodes[episode_index].start, self.episodes[episode_index].stop
            if self.row_counts[key] < self._stop_row:
                raise DataError(
                    f"{key} of {self._path} has {self.row_counts[key]:,} rows, but the episodes need "
                    f"{self._stop_row:,}. Repair it, or choose other keys with --stream and --actions."
                )
        else:
            first, stop = 0, None
        with hdf5_files.wrap_errors(self._path, key):
            array = self._open_array(self._path, key)
            yield from (np.asarray(array[rows]) for rows in arrays.iterate_row_blocks(array, first, stop))


def _open_array(path: Path, key: str) -> Any:
    """The file closes when its last array is released."""
    return hdf5_files.get_array(hdf5_files.open_file(path, CHUNK_CACHE_BYTES), key)


def _read_integers(file: h5py.File, key: str) -> np.ndarray | None:
    array = hdf5_files.get_member(file, key)
    if not isinstance(array, h5py.Dataset) or not array.shape or array.size != len(array):
        return None
    hdf5_files.load_filters(array)
    return np.asarray(array, np.int64).ravel() if array.dtype.kind in "iuf" else None


def _build_row_ranges(lengths: np.ndarray, offsets: np.ndarray, file: h5py.File) -> dict[int, range]:
    if len(lengths) == len(offsets) and (lengths >= 0).all():
        order = np.lexsort((lengths, offsets))
        if (offsets[order] >= np.append(0, (offsets + lengths)[order])[:-1]).all():
            return dict(enumerate(map(range, offsets, offsets + lengths)))
    raise DataError(
        f"{LENGTHS} and {OFFSETS} of {file.filename} must give each episode rows of its own. Repair them."
    )
