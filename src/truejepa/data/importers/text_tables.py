"""Finds the header and the data columns of a text table that has a row for each frame."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from truejepa.data.importers.tables import Table, find_column_indices
from truejepa.data.importers.times import Timestamps, find_subject_words, find_unit, is_mostly_increasing
from truejepa.delimited_text import (
    MISSING,
    NUMBER,
    Row,
    check_decimal_marks,
    parse_numbers,
    read_columns,
    sample_rows,
)
from truejepa.errors import DataError

MAX_TEXT_BYTES = 2**28
# Columns that only count, time or annotate the rows.
BOOKKEEPING = re.compile(
    r"|unnamed: \d+|.*header\.seq|"
    r"(t|time|timestamp|date|datetime|frame|step|index|idx|episode|note|remark|comment)s?"
    r"([ _](id|idx|index|no|num|number|stamp|s|sec|ms|us|ns)| ?[(\[].*)?"
)
# ROS splits a time into `secs` and `nsecs`, or `sec` and `nanosec`.
NANOSECONDS = re.compile(r"(?<![a-z])n(?:ano)?(secs?)$")
TIME_OF_DAY = r"(?:(?P<hours>\d+):)?(?P<minutes>\d+):(?P<seconds>\d+(?:\.\d+)?)"
UNIT = re.compile(
    r"|-|%|°|\[.*\]|\(.*\)|(u|px|deg|rad|hz|[kcmµun]?[smgnv]|nm|k?pa)(/s(\^?2|²)?)?", re.IGNORECASE
)


class _Cells(NamedTuple):
    """The rows that are not blank."""

    names: list[str]
    units: list[str]
    texts: list[pa.ChunkedArray]
    values: np.ndarray
    lines: np.ndarray
    blank_lines: tuple[int, ...]


def read_text_table(path: Path, requested: Sequence[str]) -> Table:
    names, _, cells, values, lines, blank_lines = table = _read_cells(path)
    time_indices, times = _find_time_columns(table)
    data_columns = [
        name
        for index, name in enumerate(names)
        if not _is_bookkeeping(name, values[:, index], is_time=index in time_indices)
    ]
    if not requested and not data_columns:
        raise DataError(
            f"{path} has only counters and times. Name the columns to read, as in {path.name}:dx,dy."
        )
    indices = list(find_column_indices(path, names, requested or data_columns).values())
    if (invalid := np.argwhere(~np.isfinite(values[:, indices]))).size:
        row, index = invalid[0, 0], indices[invalid[0, 1]]
        raise DataError(
            f"{path}, line {lines[row]}: {cells[index][row].as_py()[:60]!r} in column {names[index]!r} "
            f"is not a finite number. Repair it, or name the columns to read, as in {path.name}:dx,dy."
        )
    check_decimal_marks(path, [cells[index] for index in indices], lines)
    for index in time_indices:
        if np.isfinite(values[:, index]).any():
            check_decimal_marks(path, [cells[index]], lines)
    return Table(tuple(names[index] for index in indices), values[:, indices], blank_lines, times)


def read_text_times(path: Path, column: str) -> Timestamps:
    table = _read_cells(path)
    if column or len(table.names) == 1:
        [index] = find_column_indices(path, table.names, [column or table.names[0]]).values()
        times = _parse_times(table, index)
    elif found := _find_time_columns(table)[1]:
        times = found
    else:
        raise DataError(
            f"{path} has no time column for all parts. Name that of each, as in "
            f"--times NAME={path.name}:{table.names[0]}."
        )
    return times._replace(unit=times.unit or find_unit(path.stem))


def _read_cells(path: Path) -> _Cells:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise DataError(f"{path} is over the limit of 256 MiB for text. Save it with numpy.save.")
    separator, sample = max(
        sample_rows(path).items(), key=lambda item: sum(len(_find_numeric_cells(row)) for row in item[1])
    )
    names, units, header_line = _find_header(path, sample)
    cells, all_lines, is_blank = read_columns(path, separator, header_line, names, allows_short_rows=True)
    cells, lines = [column.filter(pa.array(~is_blank)) for column in cells], all_lines[~is_blank]
    values = np.stack([parse_numbers(column).to_numpy() for column in cells], axis=1)
    blank_lines = all_lines[is_blank & (all_lines < lines.max(initial=0))].tolist()
    return _Cells(names, units, cells, values, lines, tuple(blank_lines))


def _find_time_columns(table: _Cells) -> tuple[list[int], Timestamps | None]:
    """The columns that are named like times, and the times that tell most rows apart."""
    candidates = {
        index: _parse_times(table, index)
        for index, name in enumerate(table.names)
        if find_subject_words(name) == set()
    }
    # Only `t` may well be a measurement, such as a temperature.
    candidates = {
        index: times
        for index, times in candidates.items()
        if table.names[index] != "t" or is_mostly_increasing(times.values)
    }
    indices = set(candidates)
    for index, name in enumerate(table.names):
        whole_name = NANOSECONDS.sub(r"\1", name)
        if whole_name != name and whole_name in table.names:
            indices |= {index, whole_index := table.names.index(whole_name)}
            seconds = table.values[:, whole_index] + 1e-9 * table.values[:, index]
            candidates.pop(whole_index, None)
            candidates[index] = Timestamps(seconds, "s")

    def rank_column(index: int) -> tuple[bool, int]:
        """A ROS header holds the time of capture, and other columns the time of arrival."""
        step_count = int(np.count_nonzero(np.diff(candidates[index].values) > 0))
        return "header" in table.names[index] and 2 * step_count >= len(table.lines), step_count

    return sorted(indices), candidates[max(candidates, key=rank_column)] if candidates else None


def _parse_times(table: _Cells, index: int) -> Timestamps:
    """Numbers, ISO 8601 dates with times, or else times of day after a date in any spelling."""
    if np.isfinite(table.values[:, index]).any():
        unit = find_unit(" ".join([table.names[index], *table.units[index : index + 1]]))
        return Timestamps(table.values[:, index], unit)
    texts = pc.replace_substring(table.texts[index], ",", ".")
    # Some loggers put a colon before the milliseconds.
    texts = pc.replace_substring_regex(texts, r"(:\d\d:\d\d):(\d{3})$", r"\1.\2")
    for zone in None, "UTC":
        with suppress(pa.ArrowInvalid):
            return Timestamps(texts.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy(), "ns")
    fields = pc.extract_regex(texts, TIME_OF_DAY).flatten()
    hours, minutes, seconds = (parse_numbers(field).to_numpy() for field in fields)
    seconds = 3600 * np.nan_to_num(hours) + 60 * minutes + seconds
    # The hours wrap at noon on a 12-hour clock, and a spreadsheet may show none.
    return Timestamps(np.unwrap(seconds, period=12 * 3600 if np.isfinite(hours).any() else 3600), "s")


def _find_numeric_cells(row: Row) -> tuple[int, ...]:
    cells = (cell.lower().replace("−", "-") for cell in row.cells)
    return tuple(index for index, cell in enumerate(cells) if cell in MISSING or re.match(NUMBER, cell))


def _find_header(path: Path, rows: list[Row]) -> tuple[list[str], list[str], int]:
    """The column names, their units if any, and the last line above the data, which is 0 if there is none.

    The header is the last line of words above the first typical row, apart from a line of units. Every row
    below it is data, so a damaged first row is never taken for a title.
    """
    patterns = [_find_numeric_cells(row) for row in rows]
    if not any(patterns):
        raise DataError(f"{path} holds no numbers. Give a table with a row for each frame.")
    [(typical, _)] = Counter(filter(None, patterns)).most_common(1)
    first = patterns.index(typical)
    if above := [rows[index] for index in range(first) if not patterns[index]]:
        has_units = len(above) > 1 and all(map(UNIT.fullmatch, above[-1].cells))
        names = [cell.lower() for cell in above[-2 if has_units else -1].cells]
        return names, above[-1].cells * has_units, above[-1].line
    numbered = [str(index) for index in range(len(rows[first].cells))]
    # pandas names unnamed columns 0, 1, 2 and so on. Above fractional values, that line is a header.
    is_numbered = rows[0].cells in (numbered, ["", *numbered[:-1]])
    if is_numbered and any(not cell.lstrip("-").isdigit() for row in rows[1:] for cell in row.cells):
        return rows[0].cells, [], rows[0].line
    return numbered, [], 0


def _is_bookkeeping(name: str, column: np.ndarray, *, is_time: bool) -> bool:
    """Counters never decrease, which distinguishes a row's `index` from the index finger."""
    return is_time or bool(BOOKKEEPING.fullmatch(name) and (np.diff(column[~np.isnan(column)]) >= 0).all())
