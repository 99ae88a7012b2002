"""The order of numbered image files, and the times that their names may hold."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from truejepa.data.importers.times import Timestamps, TimeUnit, find_unit, is_unix_time
from truejepa.errors import DataError

NUMBER = re.compile(r"(\d+(?:\.\d+)?)")
DATE_TIME = re.compile(r"(?<!\d)(20\d\d)" + r"\D?(\d\d)" * 5 + r"\D?(\d{3}|\d{6}|\d{9})(?!\d)")
SECONDS_AND_FRACTION = re.compile(r"(?<![\d.])(\d{10})[_-](\d{6}|\d{9})(?!\d)")
# Uneven whole numbers are times only if they are this far apart. Smaller steps are subsampled frames.
MIN_TIME_STEP = 5


class ImageSeries(NamedTuple):
    paths: list[Path]
    times: Timestamps | None = None


def order_images(paths: Sequence[Path], time_unit: TimeUnit | None) -> ImageSeries:
    """Sorted by the time in their names, or else by the first number in which their names differ."""
    if len(paths) == 1:
        return ImageSeries(list(paths))
    pieces = [NUMBER.split(path.stem.lower()) for path in paths]
    for path, piece in zip(paths, pieces, strict=True):
        if piece[::2] != pieces[0][::2]:
            raise _build_series_error(paths[0], path)
    numbers = np.array([piece[1::2] for piece in pieces], dtype=np.longdouble)
    varying = np.flatnonzero((numbers != numbers[0]).any(axis=0)).tolist()
    if times := _parse_clock_times(paths):
        counter = times.values
    else:
        counter = numbers[:, varying[0]] if varying else np.zeros(len(paths))
    order = np.argsort(counter)
    ordered, steps = [paths[index] for index in order], np.diff(counter[order])
    if (repeats := np.flatnonzero(steps == 0)).size:
        raise _build_series_error(ordered[repeats[0]], ordered[repeats[0] + 1])
    # A name may hold a counter and then a time.
    for column in [] if times else reversed(varying):
        unit = find_unit(re.split(r"[^a-z]", pieces[0][2 * column + 2])[0])
        if unit or _holds_times(numbers[order, column], time_unit):
            times = Timestamps(numbers[:, column], unit)
            break
    if times:
        return ImageSeries(ordered, times._replace(values=times.values[order].astype(float)))
    median_step = np.sort(steps)[(len(steps) - 1) // 2]
    if not (steps % median_step).any() and (gaps := np.flatnonzero(steps > median_step)).size:
        raise DataError(
            f"Frames are missing between {ordered[gaps[0]]} and {ordered[gaps[0] + 1].name}. "
            "Restore them, or split the episode there. If the numbers are times, give --time-unit."
        )
    return ImageSeries(ordered)


def _holds_times(values: np.ndarray, time_unit: TimeUnit | None) -> bool:
    """A counter moves by whole multiples of its usual step, and times seldom do."""
    steps = np.diff(values)
    if (step := np.sort(steps)[(len(steps) - 1) // 2]) <= 0 or 10 * np.count_nonzero(steps < 0) > len(steps):
        return False
    if is_unix_time(float(values[0])):
        return True
    # `take1.001` is a name and a counter, whose last digit rises by one.
    if (values % 1).any():
        return not any(np.allclose(steps, 10.0**-digit_count, atol=0) for digit_count in range(2, 8))
    return bool(step > 1 if time_unit else step >= MIN_TIME_STEP and (steps % step).any())


def _parse_clock_times(paths: Sequence[Path]) -> Timestamps | None:
    """Times that span several numbers, as in `2026-03-01_12-30-01-250` or `1772368201_250000000`."""
    for pattern in DATE_TIME, SECONDS_AND_FRACTION:
        matches = [match.groups() for path in paths if (match := pattern.search(path.stem))]
        if len(matches) < len(paths):
            continue
        with suppress(ValueError):
            times = np.array([_count_seconds(fields[:-1]) + float(f"0.{fields[-1]}") for fields in matches])
            # A start time followed by a frame counter looks the same, but rises in steps of one.
            if np.median(np.diff(np.sort(times))) > 1.5 * 10 ** -min(len(matches[0][-1]), 4):
                return Timestamps(times, "s")
    return None


def _count_seconds(fields: Sequence[str]) -> float:
    if len(fields) == 1:
        return float(fields[0])
    year, month, day, hour, minute, second = map(int, fields)
    return datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()


def _build_series_error(first: Path, second: Path) -> DataError:
    return DataError(
        f"{first} and {second.name} are not frames of one numbered series. "
        "Give each series its own pattern, such as --stream 'view=frame_*.png'."
    )
