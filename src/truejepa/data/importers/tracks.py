"""The times of one part's rows: their period, and where samples are missing."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

# In periods: a gap is a step longer than the first, which delays all later samples by more than the second.
GAP_PERIODS, GAP_DELAY_PERIODS = 1.5, 0.6
# A sample that arrives late is followed by one on time within this many.
CATCH_UP_COUNT = 4
# Rates within this fraction of each other count as one rate.
RATE_TOLERANCE = 0.05
# Containers round times to as much as a millisecond.
ROUNDING_SECONDS = 1e-3


@dataclass(frozen=True, eq=False)
class Track:
    """The rows of one part of an episode: a stream, or a table of actions, poses or state."""

    row_count: int
    times: np.ndarray | None = None
    """In seconds. Actions may have one more, for the frame that the last action leads to."""
    period: float = np.inf
    is_image: bool = False
    is_video: bool = False
    """Whether the times are a container's, which a recorder may have generated from a nominal rate."""
    is_actions: bool = False
    first_row: int = 0

    @property
    def seconds(self) -> np.ndarray:
        assert self.times is not None
        return self.times

    def with_times(self, times: np.ndarray) -> Self:
        return replace(self, times=times, period=estimate_period(times))

    def shift_times(self, seconds: float) -> Self:
        return replace(self, times=self.seconds + seconds)

    def remove_lag(self, lag: int) -> Self:
        """Row i + `lag` gets the time of row i. Across a gap, only a shift in time can do that."""
        if not lag or self.find_gaps().any():
            return self.shift_times(-lag * self.period)
        rows = np.arange(len(self.seconds)) - lag
        nearest_rows = rows.clip(0, len(rows) - 1)
        return replace(self, times=self.seconds[nearest_rows] + (rows - nearest_rows) * self.period)

    def find_gaps(self) -> np.ndarray:
        return find_gaps(self.seconds, self.period)

    @property
    def is_nominal(self) -> bool:
        """Whether the times count periods from 0, which shows nothing of when the rows were recorded."""
        nominal = self.period * np.arange(len(self.seconds))
        return bool(abs(self.seconds - nominal).max() <= min(ROUNDING_SECONDS, self.period / 4))


Tracks = dict[str, Track]


def estimate_period(times: np.ndarray) -> float:
    """The mean step, without gaps and restarts."""
    steps = np.diff(times)
    if not (steps > 0).any():
        return np.inf
    typical = float(np.median(steps[steps > 0]))
    # Samples that arrive in bursts have a median step far below their period.
    if len(spans := times[4:] - times[:-4]) >= 10 and (spans > 0).any():
        typical = max(typical, float(np.quantile(spans[spans > 0], 0.1)) / 4)
    is_regular = (steps > -typical / 2) & ~find_gaps(times, typical)
    return max(float(steps[is_regular].mean()), typical / 2)


def find_gaps(times: np.ndarray, period: float) -> np.ndarray:
    """For each step, whether a sample is missing. A late sample makes a long step, but no lasting delay."""
    steps = np.diff(times) / period
    if (long_steps := np.flatnonzero(steps > GAP_PERIODS + 1e-6)).size:
        # A restart counts as a regular step, so that it does not look like catching up.
        delays = np.cumulative_sum(np.where(steps > -0.5, steps - 1, 0), include_initial=True)
        following = delays.take(long_steps[:, None] + 1 + np.arange(CATCH_UP_COUNT), mode="clip")
        long_steps = long_steps[following.min(axis=1) - delays[long_steps] > GAP_DELAY_PERIODS]
    is_gap = np.zeros(len(steps), bool)
    is_gap[long_steps] = True
    return is_gap


def is_same_rate(first_period: float, second_period: float) -> bool:
    return max(first_period, second_period) <= (1 + RATE_TOLERANCE) * min(first_period, second_period)


def format_rate(period: float) -> str:
    return f"{float(f'{1 / period:.3g}'):,g} Hz"
