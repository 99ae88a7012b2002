"""Lance tables as stable-worldmodel writes them: a row for each frame, with images as JPEG."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath

import numpy as np
import pyarrow as pa

from truejepa.data.importers import arrays, parquet
from truejepa.data.importers.packed import PackedFile, PackedReader
from truejepa.data.importers.reader import stamp_files, wrap_read_errors
from truejepa.errors import DataError, build_missing_extra_error

try:
    import lance
except ImportError as error:
    raise build_missing_extra_error("Reading Lance", "lance") from error

EPISODE_COLUMN, STEP_COLUMN = "episode_idx", "step_idx"
IMAGE_ROWS, OTHER_ROWS = 128, 4096


def open_tables(root: Path, files: Sequence[PurePosixPath]) -> PackedReader:
    return PackedReader(root, files, LanceTable)


class LanceTable(PackedFile):
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._wrap_errors():
            dataset = lance.dataset(path.absolute())
            self._check_layout(dataset)
            self._fragments = dataset.get_fragments()
            self._edges = np.cumsum([0, *(fragment.count_rows() for fragment in self._fragments)])
            self.episodes = self._find_episodes(dataset)
            self.keys = {field.name: self._describe_column(field) for field in dataset.schema}
        self.row_counts = dict.fromkeys(self.keys, int(self._edges[-1]))
        # Deleting rows changes the version, but no data file.
        self.stamp = f"{dataset.version} {stamp_files(sorted(path.glob('data/*.lance')))}"

    def iterate_blocks(self, key: str, episode_index: int) -> Iterator[np.ndarray]:
        with self._wrap_errors(f"{key} of "):
            block_size = OTHER_ROWS if self.keys[key] == "other" else IMAGE_ROWS
            yield from self._iterate_rows(key, self.episodes[episode_index], block_size)

    def _iterate_rows(self, key: str, rows: range, block_size: int) -> Iterator[np.ndarray]:
        """Reads from the fragments directly, since a table can have one for each episode."""
        first = rows.start
        while first < rows.stop:
            index = int(self._edges.searchsorted(first, side="right")) - 1
            offset, fragment_stop = self._edges[index : index + 2].tolist()
            stop = min(first + block_size, rows.stop, fragment_stop)
            table = self._fragments[index].take(list(range(first - offset, stop - offset)), columns=[key])
            yield parquet.convert_column(table[key])
            first = stop

    def _check_layout(self, dataset: lance.LanceDataset) -> None:
        if EPISODE_COLUMN not in dataset.schema.names:
            raise DataError(
                f"{self._path} has no column {EPISODE_COLUMN}, so its episodes are unknown. Only the Lance "
                "layout of stable-worldmodel is read. For LeRobot, import the data set in Parquet and MP4."
            )
        # Base paths can name any directory or remote store.
        if dataset.base_paths():
            raise DataError(
                f"{self._path} keeps data in other locations, which are not read. "
                "Copy it into one directory with lance.write_dataset."
            )

    def _find_episodes(self, dataset: lance.LanceDataset) -> dict[int, range]:
        table = dataset.to_table([c for c in (EPISODE_COLUMN, STEP_COLUMN) if c in dataset.schema.names])
        episode_indices = table[EPISODE_COLUMN].to_numpy()
        episodes = arrays.find_row_ranges(episode_indices, EPISODE_COLUMN, self._path)
        if STEP_COLUMN in table.column_names:
            is_jump = (np.diff(table[STEP_COLUMN].to_numpy()) != 1) & (np.diff(episode_indices) == 0)
            if is_jump.any():
                raise DataError(
                    f"{self._path}, row {is_jump.argmax() + 1}: {STEP_COLUMN} does not advance by 1 within "
                    f"episode {episode_indices[is_jump.argmax()]}. Restore its rows, or delete the episode."
                )
        return episodes

    def _describe_column(self, field: pa.Field) -> arrays.Content:
        if not parquet.is_image_type(field.type) or not self.episodes:
            return "other"
        return arrays.describe_content(next(self._iterate_rows(field.name, range(1), 1)))

    def _wrap_errors(self, prefix: str = "") -> AbstractContextManager[None]:
        errors = pa.ArrowException, OSError, KeyError, RuntimeError, TypeError, ValueError
        return wrap_read_errors(f"{prefix}{self._path}", *errors)
