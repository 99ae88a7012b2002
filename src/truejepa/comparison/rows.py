"""Reads per-sample rows from a CSV file, written by a run or by another program."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from truejepa.delimited_text import Row, check_decimal_marks, parse_numbers, read_columns, sample_rows
from truejepa.errors import DataError

REQUIRED, OPTIONAL = ("metric", "sample_id", "episode", "value"), ("group", "seed")
MAX_BYTES = 2**31
# Only a model that has diverged scores more, and the variances would overflow.
MAX_ABS_VALUE = 1e50


def read_rows(path: Path) -> pa.Table:
    """Every column of `REQUIRED` and `OPTIONAL`, as text, but for `value`, which is null where undefined."""
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is over the limit of 2 GiB. Split it into a file for each seed.")
    separator, header_line, names = _find_header(path)
    cells, lines, _ = read_columns(path, separator, header_line, names, allows_short_rows=False)
    table = pa.table({name: cells[names.index(name)] for name in (*REQUIRED, *OPTIONAL) if name in names})
    table = table.set_column(0, "metric", pc.utf8_lower(table["metric"]))
    is_blank = pc.equal(pc.binary_join_element_wise(*(table[name] for name in REQUIRED), ""), "")
    # Files that were joined with `cat` repeat their header.
    is_data = pc.invert(pc.or_(is_blank, pc.equal(table["metric"], "metric")))
    table, lines = table.filter(is_data), lines[is_data.to_numpy()]
    if not len(table):
        raise DataError(f"{path} has no rows under its header. Give a row for each window and metric.")
    for name in set(table.column_names) - {"value"}:
        is_empty = pc.equal(table[name], "").to_numpy()
        if is_empty.any() and (name in REQUIRED or not is_empty.all()):
            raise DataError(f"{path}, line {lines[is_empty.argmax()]} has no {name}. Fill in every row.")
    columns = {name: table[name] for name in table.column_names}
    columns["value"], absent = _parse_values(path, table["value"], lines), pa.repeat("", len(table))
    return pa.table({name: columns.get(name, absent) for name in (*REQUIRED, *OPTIONAL)})


def _find_header(path: Path) -> tuple[str, int, list[str]]:
    """The separator, line and names that match the known columns best. Any title is above that line."""
    candidates = [
        (
            separator,
            row.line,
            [_normalize_column_name(cell) for cell in row.cells] + [""] * (row.width - len(row.cells)),
        )
        for separator, rows in sample_rows(path).items()
        for row in rows or [Row(0, [], 0)]
    ]
    # In a tie, the whitespace is padding around the other separator.
    separator, line, names = max(
        candidates, key=lambda candidate: (len({*REQUIRED} & {*candidate[2]}), not candidate[0].isspace())
    )
    if missing := [name for name in REQUIRED if name not in names]:
        why = " Windows of one episode are not separate evidence; if yours are, repeat sample_id as episode."
        raise DataError(
            f"{path} has no column {', '.join(missing)}. Give it the header "
            f"metric,sample_id,episode,group,seed,value, of which group and seed are optional."
            + (why if missing == ["episode"] else "")
        )
    if duplicates := [name for name in (*REQUIRED, *OPTIONAL) if names.count(name) > 1]:
        raise DataError(f"{path} has two columns named {duplicates[0]}. Remove one.")
    return separator, line, names


def _normalize_column_name(cell: str) -> str:
    """`Sample ID` is `sample_id`, and `episode_id` is `episode`."""
    name = re.sub(r"[\W_]", "", cell.lower()).removesuffix("id").removesuffix("name")
    return "sample_id" if name == "sample" else name


def _parse_values(path: Path, cells: pa.ChunkedArray, lines: np.ndarray) -> pa.ChunkedArray:
    check_decimal_marks(path, [cells], lines)
    lowercase = pc.utf8_lower(cells)
    for word, number in ("true", "1"), ("false", "0"):
        cells = pc.if_else(pc.equal(lowercase, word), number, cells)
    values = parse_numbers(cells)
    if (index := pc.index(pc.less(pc.abs(values), MAX_ABS_VALUE), False).as_py()) >= 0:
        raise DataError(
            f"{path}, line {lines[index]}: the value {cells[index].as_py()[:60]!r} is no finite number under "
            f"{MAX_ABS_VALUE}. Repair it, or leave it empty if the metric is undefined there."
        )
    return values
