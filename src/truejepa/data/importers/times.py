"""Timestamps as recordings hold them: how they are named, and how their numbers become seconds."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import numpy as np

from truejepa.errors import DataError

TimeUnit = Literal["s", "ms", "us", "ns"]
SECONDS_PER_UNIT: dict[TimeUnit, float] = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
UNIT_PATTERNS: dict[TimeUnit, str] = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "us": "[uµμ]s|usecs?|micros|microseconds?",
    "ns": "ns|nsecs?|nanosecs?|nanos|nanoseconds?",
}
TIME_WORD = re.compile(r"t|ts|(time|timestamp|stamp|datetime)s?|elapsed")
NEUTRAL_WORDS = {"data", "obs", "observation", "observations", "images", "frame", "frames", "unix", "epoch"}
NEUTRAL_WORDS |= {
    "header",
    "field",
    "ros",
    "wall",
    "system",
    "capture",
    "utc",
    "date",
    "csv",
    "tsv",
    "txt",
    "npy",
}
# Unix times from 2001 to 2100, in seconds.
MIN_UNIX_TIME, MAX_UNIX_TIME = 1e9, 4.1e9
# Steps below the first are seconds. Otherwise the unit is the one that gives a period from 0.9 ms to 0.9 s.
MAX_STEP_IN_SECONDS, MAX_PLAUSIBLE_PERIOD = 2, 0.9
ROW_TIMES = ""
"""In `ImportOptions.times`, the name of the times that hold for each row of the whole episode."""


class Timestamps(NamedTuple):
    values: np.ndarray
    unit: TimeUnit | None = None
    """None if the recording does not state it."""


def split_words(name: str) -> list[str]:
    """`obs/camTime_ms` is obs, cam, time and ms."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def find_unit(name: str) -> TimeUnit | None:
    """The unit that a name such as `time_ms` or `t [s]` states."""
    words = split_words(name)
    units = (unit for unit, pattern in UNIT_PATTERNS.items() for w in words if re.fullmatch(pattern, w))
    return next(units, None)


def find_subject_words(name: str) -> set[str] | None:
    """What a name such as `cam_timestamps` gives the times of. None if it is no name of times."""
    words = split_words(name)
    if not any(map(TIME_WORD.fullmatch, words)):
        return None
    return {w for w in words if not TIME_WORD.fullmatch(w) and w not in NEUTRAL_WORDS and not find_unit(w)}


def match_time_keys(candidates: Iterable[str], keys: Mapping[str, str]) -> dict[str, str]:
    """For each name in `keys`, the candidate that is named after its key most specifically.

    A candidate that is named after nothing is returned under `ROW_TIMES`.
    """
    subjects = {key: words for key in candidates if (words := find_subject_words(key)) is not None}
    general_keys = [key for key, words in subjects.items() if not words]
    matches = {ROW_TIMES: min(general_keys, key=len)} if general_keys else {}
    for name, key in keys.items():
        words = {word.removesuffix("s") for word in split_words(key)}
        fitting = [
            c
            for c, subject in subjects.items()
            if subject and {w.removesuffix("s") for w in subject - {"camera"} or subject} <= words
        ]
        if fitting:
            matches[name] = max(fitting, key=lambda candidate: len(subjects[candidate]))
    return matches


def is_unix_time(value: float) -> bool:
    return any(MIN_UNIX_TIME <= value * factor < MAX_UNIX_TIME for factor in SECONDS_PER_UNIT.values())


def is_mostly_increasing(values: np.ndarray) -> bool:
    """A clock may restart now and then, but a measurement falls about as often as it rises."""
    steps = np.diff(values[np.isfinite(values)])
    return bool(10 * np.count_nonzero(steps < 0) <= np.count_nonzero(steps > 0))


def convert_to_seconds(stamps: Timestamps, default_unit: TimeUnit | None, location: str) -> np.ndarray | None:
    """None if the numbers only count the rows, or are too coarse to tell them apart."""
    values = stamps.values.astype(float)
    if not (is_finite := np.isfinite(values)).any() or len(values) < 2:
        return None
    if not is_finite.all():
        raise DataError(
            f"{location}, row {is_finite.argmin()}: the time is missing or not a number. Repair it. "
            "If all parts were recorded in lockstep, --align index ignores the times."
        )
    steps, unit = np.diff(values), stamps.unit or default_unit
    if 2 * np.count_nonzero(steps > 0) <= len(steps):
        return None
    if unit:
        return values * SECONDS_PER_UNIT[unit]
    for factor in SECONDS_PER_UNIT.values():
        if MIN_UNIX_TIME <= np.median(values) * factor < MAX_UNIX_TIME:
            return values * factor
    if (step := np.median(steps[steps > 0])) == 1 and not (values % 1).any():
        return None
    if step < MAX_STEP_IN_SECONDS:
        return values
    factors = (factor for factor in SECONDS_PER_UNIT.values() if step * factor < MAX_PLAUSIBLE_PERIOD)
    return values * next(factors, SECONDS_PER_UNIT["ns"])
