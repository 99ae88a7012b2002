"""Tables of numbers with a row for each frame: `.npy`, or text as people and spreadsheets save it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from truejepa.data.importers.times import Timestamps, find_unit
from truejepa.errors import DataError

TABLE_SUFFIXES = {".csv", ".npy", ".tsv", ".txt"}


class Table(NamedTuple):
    names: tuple[str, ...]
    """In lower case. Columns without a header are numbered from 0."""
    values: np.ndarray
    blank_lines: tuple[int, ...] = ()
    """Rows of empty cells among the data. They are left out, but may stand for missing values."""
    times: Timestamps | None = None
    """From a time column, whether or not it is among `names`."""


def read_times(path: Path, column: str) -> Timestamps:
    """The named column, or else the table's time column or its only column."""
    if path.suffix.lower() == ".npy":
        return select_times(path, _read_array(path), column, path.stem)
    from truejepa.data.importers.text_tables import read_text_times

    return read_text_times(path, column)


def select_times(location: object, array: np.ndarray, column: str, name: str) -> Timestamps:
    """`name` may state the unit."""
    names = [str(index) for index in range(array.shape[1])]
    if not column and len(names) > 1:
        raise DataError(
            f"{location} has {len(names)} columns. Name the one with the times, as in --times KEY:0."
        )
    [index] = find_column_indices(location, names, [column or "0"]).values()
    return Timestamps(array[:, index], find_unit(name))


def read_table(path: Path, columns: Sequence[str] = ()) -> Table:
    """The named columns in that order, or all but the bookkeeping ones, as float64."""
    if path.suffix.lower() == ".npy":
        return select_columns(path, _read_array(path), columns)
    # Imported here so that `truejepa --help` does not load Arrow.
    from truejepa.data.importers.text_tables import read_text_table

    return read_text_table(path, columns)


def select_columns(
    location: object, array: np.ndarray, columns: Sequence[str], header: Sequence[str] = ()
) -> Table:
    """Columns of `(rows, n)` by name or number, or all. A header counts only if it names each column once."""
    names, numbers = [name.lower() for name in header], [str(index) for index in range(array.shape[1])]
    if not len(set(names)) == len(names) == len(numbers):
        names = numbers
    columns = [dict(zip(numbers, names, strict=True)).get(column.strip(), column) for column in columns]
    chosen = (
        find_column_indices(location, names, columns)
        if columns
        else {name: i for i, name in enumerate(names)}
    )
    table = Table(tuple(chosen), array[:, list(chosen.values())].astype(float))
    if (bad := np.flatnonzero(~np.isfinite(table.values).all(axis=1))).size:
        raise DataError(f"{location}, row {bad[0]}: a value is NaN, infinite or missing. Repair it.")
    return table


def _read_array(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise DataError(f"Cannot read {path} ({error}). Save a plain array with numpy.save.") from error
    if array.ndim not in (1, 2) or array.dtype.kind not in "biuf" or not array.size:
        raise DataError(f"{path} holds {array.dtype} {array.shape}. Save numbers, a row for each frame.")
    return np.asarray(array).reshape(len(array), -1)


def find_column_indices(location: object, names: list[str], requested: Sequence[str]) -> dict[str, int]:
    requested = [name.strip().lower() for name in requested]
    for name in requested:
        if names.count(name) != 1:
            raise DataError(
                f"{location} has {names.count(name)} columns named {name!r} among {', '.join(names)}. "
                "Name columns that it has once."
            )
    return {name: names.index(name) for name in requested}
