"""Aligns the windows of all sides by `sample_id`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from truejepa.comparison.directions import CONTACT_METRICS
from truejepa.comparison.rows import read_rows
from truejepa.comparison.sides import Side
from truejepa.errors import DataError
from truejepa.progress import track


class Pairs(NamedTuple):
    """One metric on the windows that every seed of two sides has a value for."""

    baseline: np.ndarray
    """`(seeds, windows)`."""
    candidate: np.ndarray
    episode: np.ndarray
    group: np.ndarray
    unpaired: int
    """Windows with a value in some runs only."""
    no_event: int
    """Windows that were scored, but where the metric is undefined in every run."""
    same_seeds: bool = False


class _Rows(NamedTuple):
    """One metric on one side. Windows and seeds are numbered."""

    window: np.ndarray
    seed: np.ndarray
    value: np.ndarray


class Samples:
    """Every row of every side. Sides are numbered from 0, the baseline."""

    def __init__(self, sides: Sequence[Side]) -> None:
        self.sides = sides
        files = [(index, member.samples) for index, side in enumerate(sides) for member in side.members]
        tables = [read_rows(path) for _, path in track(files, "Reading samples", len(files))]
        table, sizes = pa.concat_tables(tables), [len(table) for table in tables]
        file = np.repeat(np.arange(len(files)), sizes)
        side = np.array([index for index, _ in files])[file]
        self._paths, self._file = [path for _, path in files], file

        metric, metrics = _encode_column(table["metric"], file)
        window, self._ids = _encode_column(table["sample_id"], file)
        self._group, self.group_names = self._label_windows(table, "group", window)
        self._episode, _ = self._label_windows(table, "episode", window)

        seed, seed_names = _encode_column(table["seed"], file)
        if "" in (names := seed_names.to_pylist()):
            seed = np.where(seed == names.index(""), len(names) + file, seed)
        self._seed_sets = [np.flatnonzero(np.bincount(seed[side == index])) for index in range(len(sides))]
        self.seeds = [len(seed_set) for seed_set in self._seed_sets]
        for index, seed_set in enumerate(self._seed_sets):
            seed[side == index] = seed_set.searchsorted(seed[side == index])

        value, cell = table["value"].to_numpy(), side * len(metrics) + metric
        order = np.argsort(cell, kind="stable")
        self._rows: dict[tuple[int, str], _Rows] = {}
        for rows in np.split(order, np.flatnonzero(np.diff(cell[order])) + 1):
            key = int(side[rows[0]]), metrics[metric[rows[0]]].as_py()
            self._rows[key] = _Rows(window[rows], seed[rows], value[rows])
            self._refuse_repeats(key[1], self._rows[key], rows)

    def list_metrics(self, side: int) -> list[str]:
        return [metric for index, metric in self._rows if index == side]

    def holds_only_misses(self, side: int, metric: str) -> bool:
        """Whether `metric` is an onset error of which every value is the penalty for a miss."""
        control, separator, name = metric.rpartition("/")
        recalls = self._select_rows(side, f"{control}{separator}onset_recall").value
        return name == "onset_error_ms" and bool((recalls == 0).any()) and not (recalls > 0).any()

    def build_pairs(self, metric: str, candidate: int) -> Pairs:
        rows_by_side = [(self._select_rows(side, metric), self.seeds[side]) for side in (0, candidate)]
        family = CONTACT_METRICS if metric in CONTACT_METRICS else (metric,)
        windows = np.unique(
            np.concatenate(
                [self._select_rows(side, name).window for side in (0, candidate) for name in family]
            )
        )
        positions_by_side = [windows.searchsorted(rows.window) for rows, _ in rows_by_side]
        runs = sum(
            np.bincount(position, ~np.isnan(rows.value), len(windows))
            for position, (rows, _) in zip(positions_by_side, rows_by_side, strict=True)
        )
        is_paired = np.equal(runs, sum(seeds for _, seeds in rows_by_side))
        column, tables = is_paired.cumsum() - 1, []
        for position, (rows, seeds) in zip(positions_by_side, rows_by_side, strict=True):
            table, is_kept = np.empty((seeds, is_paired.sum())), is_paired[position]
            table[rows.seed[is_kept], column[position[is_kept]]] = rows.value[is_kept]
            tables.append(table)
        paired, no_event = windows[is_paired], int(np.equal(runs, 0).sum())
        group = self._group[paired]
        episode = group * (self._episode.max() + 1) + self._episode[paired]
        unpaired = len(windows) - len(paired) - no_event
        same_seeds = np.array_equal(self._seed_sets[0], self._seed_sets[candidate])
        return Pairs(tables[0], tables[1], episode, group, unpaired, no_event, same_seeds)

    def _select_rows(self, side: int, metric: str) -> _Rows:
        return self._rows.get((side, metric)) or _Rows(np.empty(0, int), np.empty(0, int), np.empty(0))

    def _label_windows(self, table: pa.Table, column: str, window: np.ndarray) -> tuple[np.ndarray, pa.Array]:
        """Each window's episode or group. Files that name one must agree."""
        label, names = _encode_column(table[column], self._file)
        is_named = pc.not_equal(table[column], "").to_numpy()
        if column == "group":
            label = _normalize_groups(label, window, np.where(is_named, self._file, -1))
        window_labels = np.full(len(self._ids), label[np.argmin(is_named)])
        window_labels[window[is_named]] = label[is_named]
        if (clashes := np.flatnonzero(is_named & (window_labels[window] != label))).size:
            row = clashes[0]
            raise DataError(
                f"Sample {self._ids[window[row]]} is of {column} {names[label[row]]} in "
                f"{self._paths[self._file[row]]}, but of {names[window_labels[window[row]]]} in a later row "
                "or file. Compare scores of the same data, and give each window one sample_id of its own."
            )
        return window_labels, names

    def _refuse_repeats(self, metric: str, rows: _Rows, positions: np.ndarray) -> None:
        keys = rows.seed * len(self._ids) + rows.window
        ordered = np.sort(keys)
        if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
            row = np.flatnonzero(keys == repeated[0])[1]
            raise DataError(
                f"{self._paths[self._file[positions[row]]]}: sample {self._ids[rows.window[row]]} has a "
                f"second value of {metric} for the same seed. Give each training run its own number as seed."
            )


def _normalize_groups(group: np.ndarray, window: np.ndarray, file: np.ndarray) -> np.ndarray:
    """Groups are often dates, which a spreadsheet rewrites. They take the names of the first file with any.

    A new name stands for an old one only if the two mark the same windows.
    """
    is_first = file == file[np.argmax(file >= 0)]
    first_groups, count = np.full(window.max() + 1, -1), group.max() + 1
    first_groups[window[is_first]] = group[is_first]
    renamed = group.copy()
    is_new = (file >= 0) & ~np.isin(group, group[is_first])
    for rows in (is_new & (file == number) for number in np.unique(file[is_new])):
        shared = rows & (first_groups[window] >= 0)
        new, old = np.divmod(np.unique(group[shared] * count + first_groups[window[shared]]), count)
        if len(set(new)) == len(set(old)) == len(new):
            spelling = np.arange(count)
            spelling[new] = old
            renamed[rows] = spelling[group[rows]]
    return renamed


def _encode_column(column: pa.ChunkedArray, file: np.ndarray) -> tuple[np.ndarray, pa.Array]:
    """Each row's number, and the names by number, as first spelt.

    A leading apostrophe is a spreadsheet escape. Case counts only if one file has names differing by it.
    """
    encoded = column.cast(pa.large_string()).combine_chunks().dictionary_encode()
    spelling, names = encoded.indices.to_numpy(), pc.utf8_ltrim(encoded.dictionary, "'")
    exact, folded = (key.dictionary_encode().indices.to_numpy() for key in (names, pc.utf8_lower(names)))
    if folded.max() < exact.max():
        in_files = [np.unique(file * len(names) + number[spelling]).size for number in (exact, folded)]
        exact = folded if in_files[0] == in_files[1] else exact
    return exact.astype(np.int64)[spelling], names.take(np.unique(exact, return_index=True)[1])
