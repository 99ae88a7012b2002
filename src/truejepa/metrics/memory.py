"""The memory horizon and decay of the success rate, over increasing delays that start at 0."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize

MIN_RETAINED_SUCCESS = 0.95
# A curve with a smaller range does not identify its time constant.
SMALLEST_DECAY = 0.05
# A time constant beyond this factor outside the range of delays is not identified either.
MAX_EXTRAPOLATION_FACTOR = 5


class Horizon(NamedTuple):
    delay: float
    """The longest before success first drops to 0.95 or below. NaN if it is there from the start."""
    is_reached: bool
    """False if success never drops, so that the true horizon is `delay` or longer."""


def memory_horizon(delays: ArrayLike, success: ArrayLike) -> Horizon:
    is_lost = np.asarray(success).round(12) <= MIN_RETAINED_SUCCESS
    retained_delays = np.asarray(delays, float)[: is_lost.argmax() if is_lost.any() else None]
    return Horizon(retained_delays[-1] if len(retained_delays) else np.nan, bool(is_lost.any()))


class Decay(NamedTuple):
    """`floor + (start − floor)·exp(−delay / tau)`. All are NaN if the delays do not identify them."""

    start: float
    floor: float
    tau: float

    def predict(self, delays: np.ndarray) -> np.ndarray:
        return self.floor + (self.start - self.floor) * np.exp(-delays / self.tau)


def fit_decay(delays: ArrayLike, success: ArrayLike) -> Decay:
    """By least squares, with both levels in [0, 1]."""
    times, rates, unknown = np.asarray(delays, float), np.clip(success, 0.0, 1.0), Decay(*[np.nan] * 3)
    if len(times) < 4 or np.ptp(rates) < SMALLEST_DECAY:
        return unknown
    shortest, longest = (
        np.log(times[1] / MAX_EXTRAPOLATION_FACTOR),
        np.log(times[-1] * MAX_EXTRAPOLATION_FACTOR),
    )

    def compute_residuals(guess: np.ndarray) -> np.ndarray:
        return Decay(guess[0], guess[1], np.exp(guess[2])).predict(times) - rates

    halfway = times[1:][np.abs(rates[1:] - (rates[0] + rates[-1]) / 2).argmin()]
    guess = rates[0], rates[-1], np.log(halfway)
    start, floor, log_tau = optimize.least_squares(
        compute_residuals, guess, bounds=([0, 0, shortest], [1, 1, longest])
    ).x
    is_inside = shortest + 0.01 < log_tau < longest - 0.01
    return (
        Decay(start.round(9), floor.round(9), np.exp(log_tau))
        if is_inside and start - floor >= SMALLEST_DECAY
        else unknown
    )
