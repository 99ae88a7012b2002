"""Columns of Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from truejepa.data.importers import arrays
from truejepa.data.importers.reader import wrap_read_errors
from truejepa.errors import DataError

IMAGE_ROWS, OTHER_ROWS = 32, 4096


def describe_columns(path: Path) -> dict[str, arrays.Content]:
    with _open_file(path) as file:
        return {field.name: "colour" if is_image_type(field.type) else "other" for field in file.schema_arrow}


def read_records(path: Path, excluded_prefix: str) -> list[dict[str, Any]]:
    """Every row, without the columns whose names start with `excluded_prefix`."""
    with _open_file(path) as file:
        return file.read(
            [name for name in file.schema_arrow.names if not name.startswith(excluded_prefix)]
        ).to_pylist()


def count_rows(path: Path) -> int:
    with _open_file(path) as file:
        return file.metadata.num_rows


def find_row_ranges(path: Path, key: str) -> dict[int, range]:
    with _open_file(path) as file:
        return arrays.find_row_ranges(file.read([key], use_threads=False)[key].to_numpy(), key, path)


def iterate_blocks(path: Path, key: str, rows: range | None = None) -> Iterator[np.ndarray]:
    """One column, a few rows at a time."""
    with _open_file(path, f"{key} of ") as file:
        if key not in (names := file.schema_arrow.names):
            raise DataError(f"{path} has no column {key}, only {', '.join(names)}. Repair or replace it.")
        is_image = is_image_type(file.schema_arrow.field(key).type)
        rows = rows or range(file.metadata.num_rows)
        edges = np.cumsum([0, *(file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))])
        groups = np.flatnonzero((edges[:-1] < rows.stop) & (edges[1:] > rows.start)).tolist()
        first = int(edges[groups[0]]) if groups else 0
        for batch in file.iter_batches(
            IMAGE_ROWS if is_image else OTHER_ROWS, groups, [key], use_threads=False
        ):
            if first >= rows.stop:
                return
            if len(cells := batch[key][max(rows.start - first, 0) : rows.stop - first]):
                yield convert_column(cells)
            first += len(batch)


def is_image_type(column: pa.DataType) -> bool:
    if pa.types.is_struct(column):
        return "bytes" in [field.name for field in column]
    return pa.types.is_binary(column) or pa.types.is_large_binary(column)


def convert_column(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Images are given as their encoded bytes."""
    cells = column.to_pylist()
    if is_image_type(column.type):
        return np.array([cell.get("bytes") if isinstance(cell, dict) else cell for cell in cells], object)
    # A null becomes NaN, so that it is reported with its row.
    shape = next((np.shape(cell) for cell in cells if cell is not None), ())
    values = np.array([np.full(shape, np.nan) if cell is None else cell for cell in cells])
    return values.astype(float) if values.dtype.kind == "O" else values


@contextmanager
def _open_file(path: Path, prefix: str = "") -> Iterator[pq.ParquetFile]:
    # Arrow would try a relative path that it cannot find as a URI.
    with (
        wrap_read_errors(f"{prefix}{path}", pa.ArrowException, OSError, KeyError, TypeError, ValueError),
        pq.ParquetFile(path.absolute(), buffer_size=2**20, pre_buffer=False) as file,
    ):
        yield file
