"""Reads CSV and similar delimited text, including spreadsheet exports, for imports and comparisons.

The caller chooses the separator and the header from `sample_rows`, since it knows the expected columns.
"""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from truejepa.errors import DataError

SAMPLED_LINE_COUNT = 200
# In order of preference: a file with tabs or semicolons may use commas as decimal marks.
SEPARATORS = "\t;|, "
MISSING = "nan", "-nan", "na", "n/a", "#n/a", "null", "none"
NUMBER = r"^[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|infinity)$"
THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"
# Arrow cannot merge repeated spaces. This separator occurs in no text, so each such row goes to `csv`.
UNIT_SEPARATOR = "\x1f"


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Without surrounding spaces, and without the empty cells at the end of the row."""
    width: int
    """The number of cells, the empty ones included."""


class Columns(NamedTuple):
    cells: list[pa.ChunkedArray]
    lines: np.ndarray
    is_blank: np.ndarray
    """For each row, whether all of `cells` are empty."""


def sample_rows(path: Path) -> dict[str, list[Row]]:
    """The non-blank rows among the first lines, under each separator."""
    with _wrap_read_errors(path), path.open(encoding="utf-8-sig") as file:
        lines = itertools.islice(iter(lambda: file.readline(2**20), ""), SAMPLED_LINE_COUNT)
        # numpy.savetxt writes its header as a comment.
        uncommented = [line.removeprefix("# ") for line in lines]
        return {
            separator: [row for row in _split_lines(uncommented, separator) if row.cells]
            for separator in SEPARATORS
        }


def read_columns(
    path: Path, separator: str, header_line: int, names: Sequence[str], *, allows_short_rows: bool
) -> Columns:
    """The text of every cell below `header_line`. A short row is padded with empty cells, or refused."""
    irregular_rows: list[pyarrow.csv.InvalidRow] = []

    def defer_row(row: pyarrow.csv.InvalidRow) -> str:
        irregular_rows.append(row)
        return "skip"

    keys = [str(index) for index in range(len(names) + (separator == " "))]
    with _wrap_read_errors(path):
        # Arrow skips empty lines without counting them.
        with path.open(encoding="utf-8-sig") as file:
            lines = np.fromiter((number for number, line in enumerate(file, 1) if line != "\n"), int)
        if not (lines := lines[lines > header_line]).size:
            raise DataError(f"{path} has no rows under its header. Add the rows.")
        table = pyarrow.csv.read_csv(
            path,
            # Arrow numbers irregular rows only on one thread.
            pyarrow.csv.ReadOptions(use_threads=False, skip_rows=header_line, column_names=keys),
            pyarrow.csv.ParseOptions(
                delimiter=UNIT_SEPARATOR if separator == " " else separator,
                newlines_in_values=True,
                invalid_row_handler=defer_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        ).select(keys[: len(names)])
        lines = lines[: len(table) + len(irregular_rows)]
        if irregular_rows:
            indices = np.array([row.number for row in irregular_rows]) - header_line - 1
            padded = [
                _pad_row(f"{path}, line {line}", row.text, separator, names, allows_short_rows)
                for line, row in zip(lines[indices], irregular_rows, strict=True)
            ]
            table = pa.concat_tables([table, pa.table(list(zip(*padded, strict=True)), schema=table.schema)])
            table = table.take(np.isin(np.arange(len(lines)), indices).argsort(kind="stable").argsort())
    cells = [pc.utf8_trim_whitespace(column) for column in table.columns]
    is_blank = np.logical_and.reduce([pc.equal(column, "").to_numpy() for column in cells])
    return Columns(cells, lines, is_blank)


def parse_numbers(cells: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray:
    """float64, which is null where a cell is empty or one of `MISSING`, and NaN where it is other text.

    A comma is read as a decimal mark. `check_decimal_marks` refuses the cells where that is ambiguous.
    """
    # Arrow keeps the quotes of a cell that has a space before them.
    cells = pc.replace_substring_regex(cells, '^"(.*)"$', r"\1")
    cells = pc.replace_substring(pc.utf8_lower(cells), "−", "-")
    numbers = pc.if_else(
        pc.match_substring_regex(cells, NUMBER), pc.replace_substring(cells, ",", "."), "nan"
    )
    return pc.if_else(pc.is_in(cells, pa.array(["", *MISSING])), None, numbers.cast(pa.float64()))


def check_decimal_marks(path: Path, columns: Sequence[pa.ChunkedArray], lines: np.ndarray) -> None:
    cells = pa.chunked_array([chunk for column in columns for chunk in column.chunks], pa.string())
    has_comma = pc.match_substring(cells, ",")
    if (index := pc.index(has_comma, True).as_py()) < 0:
        return
    could_group = pc.all(pc.match_substring_regex(cells.filter(has_comma), THOUSANDS)).as_py()
    if could_group or pc.any(pc.match_substring(cells, ".")).as_py():
        raise DataError(
            f"{path}, line {lines[index % len(lines)]}: the comma in {cells[index].as_py()[:60]!r} could "
            "mark decimals or thousands. Save the file with decimal points and no grouping."
        )


def _split_lines(lines: Iterable[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        width = len(cells)
        while cells and not cells[-1].strip():
            cells.pop()
        yield Row(reader.line_num, [cell.strip() for cell in cells], width)


def _pad_row(location: str, text: str, separator: str, names: Sequence[str], allows_short: bool) -> list[str]:
    _, cells, width = next(_split_lines([text], separator))
    if len(cells) > len(names) or (cells and width < len(names) and not allows_short):
        raise DataError(
            f"{location}: {len(cells)} values for the {len(names)} columns {', '.join(names)}. "
            "Give the table a header, and each row a cell for each column."
        )
    return cells + [""] * (len(names) - len(cells))


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (UnicodeDecodeError, csv.Error, pa.ArrowInvalid) as error:
        raise DataError(f"Cannot read {path} ({str(error)[:200]}). Save it as CSV in UTF-8.") from error
