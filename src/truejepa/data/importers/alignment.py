"""Chooses, for each stored frame, the row of every part that was recorded nearest to it in time."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from truejepa.data.importers.clocks import ROW_CLOCK
from truejepa.data.importers.tracks import (
    CATCH_UP_COUNT,
    GAP_PERIODS,
    RATE_TOLERANCE,
    Track,
    Tracks,
    format_rate,
    is_same_rate,
)
from truejepa.findings import Finding

# A track keeps a steady rate if each run of this many steps takes as long as that rate predicts.
STEADY_STEP_COUNT = 16
MAX_LISTED_GAPS = 5
EPSILON = 1e-6


class Alignment(NamedTuple):
    rows: dict[str, np.ndarray]
    """By role, the recorded row of each stored frame."""
    breaks: np.ndarray
    """The stored frames that follow a gap or a restart of the clock."""
    findings: list[Finding]


class _Frames(NamedTuple):
    """The stored frames of one segment."""

    times: np.ndarray
    rows: dict[str, np.ndarray]
    follows_gap: np.ndarray


def choose_rate(periods: Sequence[float]) -> float:
    """The lowest rate of any episode, at which no frame is repeated. Nearly equal rates are pooled."""
    max_period = max(periods)
    slowest = sorted(period for period in periods if is_same_rate(period, max_period))
    return float(f"{1 / slowest[len(slowest) // 2]:.4g}")


def align_segments(segments: Sequence[Tracks], period: float, tolerance: float | None) -> Alignment:
    """Any two rows of a stored frame are at most `tolerance` seconds apart, by default one period."""
    tolerance = tolerance or max(period, *(track.period for track in segments[0].values()))
    parts = [_align_segment(tracks, period, tolerance) for tracks in segments]
    rows = {role: np.concatenate([part.rows[role] for part in parts]) for role in segments[0]}
    breaks = np.flatnonzero(np.concatenate([part.follows_gap for part in parts]))[1:]
    findings = [*_describe_breaks(parts), *_describe_resampling(segments, rows, period)]
    return Alignment(rows, breaks, findings)


def average_actions(actions: np.ndarray, rows: np.ndarray, breaks: np.ndarray) -> np.ndarray:
    """For each step, the mean of the recorded actions from its frame's row up to the next frame's."""
    firsts = rows[:-1].clip(max=len(actions) - 1)
    counts = (rows[1:].clip(max=len(actions)) - firsts).clip(min=1)
    counts[breaks - 1] = 1
    sums = np.cumulative_sum(actions, axis=0, include_initial=True)
    means = (sums[firsts + counts] - sums[firsts]) / counts[:, None]
    # A single action is copied, since a difference of sums rounds.
    return np.where(counts[:, None] == 1, actions[firsts], means)


def _align_segment(tracks: Tracks, period: float, tolerance: float) -> _Frames:
    # How far from a frame's time a row may lie. A row that is further off stands in for a dropped one.
    scale = max(1, tolerance / max(period, *(track.period for track in tracks.values())))
    limits = {role: scale * max(GAP_PERIODS * t.period, period) / 2 + EPSILON for role, t in tracks.items()}
    anchor = min(
        tracks, key=lambda role: (not is_same_rate(tracks[role].period, period), not tracks[role].is_image)
    )
    first = max(track.seconds[0] - max(track.period, period) / 2 for track in tracks.values())
    last = min(track.seconds[-1] + max(track.period, period) / 2 for track in tracks.values())
    overlap_start = max(track.seconds[0] for track in tracks.values())
    runs = list(_iterate_frame_times(tracks[anchor], period, limits[anchor], overlap_start))
    times = np.concatenate(runs)
    # Consecutive frames have consecutive numbers.
    numbers = np.arange(len(times)) + np.arange(len(runs)).repeat([len(run) for run in runs])
    rows = {role: _find_rows(track, times, period) for role, track in tracks.items()}
    offsets = np.stack([track.seconds[rows[role]] - times for role, track in tracks.items()])
    is_near = abs(offsets) <= np.array(list(limits.values()))[:, None]
    is_kept = (is_near | [_is_between_samples(track, times) for track in tracks.values()]).all(axis=0)
    is_kept &= (
        (np.ptp(offsets, axis=0) <= tolerance + EPSILON)
        & (first - EPSILON <= times)
        & (times <= last + EPSILON)
    )
    return _Frames(
        times[is_kept] - tracks[anchor].seconds[0],
        {role: track.first_row + rows[role][is_kept] for role, track in tracks.items()},
        np.diff(numbers[is_kept], prepend=-2) > 1,
    )


def _iterate_frame_times(anchor: Track, period: float, limit: float, start: float) -> Iterator[np.ndarray]:
    """The times of the stored frames, for each run of `anchor` between gaps of more than twice `limit`.

    A track that is steady at the stored rate gives its own times, so that jitter drops and repeats no frame.
    """
    is_own_rate = is_same_rate(anchor.period, period) and _is_steady(anchor)
    follows_gap, steps = np.r_[False, anchor.find_gaps()], np.diff(anchor.seconds, prepend=0)
    for rows in np.split(np.arange(len(steps)), np.flatnonzero(follows_gap & (steps > 2 * limit))):
        run = anchor.seconds[rows]
        if is_own_rate:
            counts = np.where(follows_gap[rows[1:]], np.rint(steps[rows[1:]] / anchor.period), 1)
            numbers = 1 + np.cumulative_sum(counts, include_initial=True)
            yield np.interp(np.arange(1, numbers[-1] + 1), numbers, run)
        else:
            first = max(run[0], start)
            yield first + period * np.arange((run[-1] + anchor.period / 2 - first) // period + 1)


def _is_steady(track: Track) -> bool:
    steps = np.diff(track.seconds) / track.period
    drift = np.cumulative_sum(steps[~track.find_gaps()] - 1, include_initial=True)
    if len(drift) >= STEADY_STEP_COUNT + CATCH_UP_COUNT:
        # A late sample is no change of rate.
        drift = sliding_window_view(drift, CATCH_UP_COUNT).min(axis=1)
    changes = drift[STEADY_STEP_COUNT:] - drift[:-STEADY_STEP_COUNT]
    return bool((abs(changes) <= RATE_TOLERANCE * STEADY_STEP_COUNT + GAP_PERIODS / 2).all())


def _is_between_samples(track: Track, times: np.ndarray) -> np.ndarray:
    """Whether each time lies between two rows with no gap between them."""
    return ~np.r_[True, track.find_gaps(), True][track.seconds.searchsorted(times, side="right")]


def _find_rows(track: Track, times: np.ndarray, period: float) -> np.ndarray:
    row_times = track.seconds
    # An action that is repeated holds from when it was issued, and not before.
    if track.is_actions and track.period > period and not is_same_rate(track.period, period):
        return (row_times.searchsorted(times + period / 2) - 1).clip(min=0)
    # Rows that share a timestamp keep their own frames.
    if np.array_equal(row_times, times):
        return np.arange(len(times))
    return np.searchsorted((row_times[:-1] + row_times[1:]) / 2 + EPSILON, times)


def _describe_breaks(parts: Sequence[_Frames]) -> Iterator[Finding]:
    firsts = itertools.accumulate((len(part.times) for part in parts), initial=0)
    gaps, restarts = [], []
    for first, part in zip(firsts, parts, strict=False):
        restarts += [f"frame {first}"] * bool(first and len(part.times))
        for index in np.flatnonzero(part.follows_gap)[1:].tolist():
            before, after = 1000 * part.times[index - 1 : index + 1]
            gaps.append(f"frame {first + index} (from {before:,.0f} to {after:,.0f} ms)")
    for kind, subject, locations in (
        ("gap", "A gap in time", gaps),
        ("restart", "A restart of the clock", restarts),
    ):
        if locations:
            omitted = f", and {len(locations) - MAX_LISTED_GAPS:,} more" * (len(locations) > MAX_LISTED_GAPS)
            yield Finding(
                kind=kind, message=f"{subject} precedes {', '.join(locations[:MAX_LISTED_GAPS])}{omitted}."
            )


def _describe_resampling(
    segments: Sequence[Tracks], rows: Mapping[str, np.ndarray], period: float
) -> Iterator[Finding]:
    for role, track in segments[0].items():
        if role == ROW_CLOCK or not len(rows[role]):
            continue
        if not is_same_rate(track.period, period):
            repeats = ", which repeats rows" * bool(track.period > period)
            message = (
                f"{role} was resampled from {format_rate(track.period)} to {format_rate(period)}{repeats}."
            )
            yield Finding(kind="resampling", message=message)
        elif not all(_is_steady(segment[role]) for segment in segments):
            yield Finding(
                kind="resampling",
                message=f"{role} varies in rate, and was resampled to {format_rate(period)}.",
            )
        elif abs(track.period / period - 1) > RATE_TOLERANCE / 2:
            message = f"{role} runs at {format_rate(track.period)}, which counts as {format_rate(period)}."
            yield Finding(kind="resampling", message=message)
        # Resampling alone leaves out less than one stored period at each end.
        cut_count = int(rows[role][0] + max(0, track.row_count - 1 - rows[role][-1]))
        if cut_count >= (1 if is_same_rate(track.period, period) else 2 * period / track.period):
            unit = ("frame" if track.is_image else "row") + "s" * (cut_count > 1)
            message = f"Cut {cut_count:,} {unit} of {role} outside the time that all parts cover."
            yield Finding(kind="cut", message=message)
