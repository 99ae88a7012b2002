"""95% intervals. Each is None where the data cannot give one.

A statistic here is a function of sums. `sums` has a row for each independent unit, usually an
episode, since windows of one episode are correlated.
"""

from collections.abc import Callable

import numpy as np
from scipy import stats

Interval = tuple[float, float]
Statistic = Callable[[np.ndarray], float]
Statistics = Callable[[np.ndarray], np.ndarray]
"""A statistic of each row of totals `(resamples, columns)`."""

RESAMPLES = 2000
# Fewer, since each may need a curve fitted.
CROSSED_RESAMPLES = 500


def compute_bootstrap_interval(sums: np.ndarray, statistics: Statistics) -> Interval | None:
    """The percentile bootstrap over units. The draws are fixed, so equal data gives equal intervals."""
    if len(sums) < 2:
        return None
    with np.errstate(divide="ignore", invalid="ignore"):
        return compute_percentile_interval(statistics(_resample_totals(sums, np.random.default_rng(0))))


def compute_jackknife_interval(sums: np.ndarray, statistic: Statistic) -> Interval | None:
    """A t interval from leaving out one unit at a time, for statistics too costly to bootstrap."""
    units = len(sums)
    if units < 2:
        return None
    total = sums.sum(axis=0)
    values = np.array([statistic(total - row) for row in sums])
    if not np.isfinite(values).all():
        return None
    half_width = stats.t.ppf(0.975, units - 1) * np.sqrt((units - 1) * values.var())
    value = statistic(total)
    return float(value - half_width), float(value + half_width)


def window_interval(values: np.ndarray) -> Interval | None:
    """The percentile bootstrap of a mean of independent values, in the limit of infinitely many resamples.

    A resample's sum is distributed as the values' histogram convolved with itself once for each value.
    That is one Fourier transform, where a million values would take minutes to resample.
    """
    count, mean = len(values), float(values.mean())
    if count < 2:
        return None
    if not np.ptp(values):
        return mean, mean
    # The grid spans 8 standard deviations of the sum to either side, in steps far finer than the values'.
    size = 2 ** max(13, round(np.log2(512 * count**0.5)))
    step = 16 * values.std() * count**0.5 / size
    cell, excess = np.divmod((values - mean) / step, 1)
    # Each value is shared between two neighbouring cells, which keeps the mean exact.
    cells = np.concatenate([cell, cell + 1]).astype(int) % size
    histogram = np.bincount(cells, np.concatenate([1 - excess, excess]), size) / count
    sums = np.fft.fftshift(np.fft.irfft(np.fft.rfft(histogram) ** count))
    low, high = mean + (sums.clip(min=0).cumsum().searchsorted([0.025, 0.975]) - size // 2) * step / count
    return float(low), float(high)


def wilson_interval(successes: int, trials: int) -> Interval | None:
    """For a rate. Unlike a bootstrap it keeps its width when every trial succeeds."""
    if trials == 0:
        return None
    low, high = stats.binomtest(successes, trials).proportion_ci(method="wilson")
    return float(low), float(high)


def compute_ratio_interval(numerator: np.ndarray, denominator: np.ndarray) -> Interval | None:
    """For a ratio of two means. Each argument has one `(count, sum)` row per unit."""
    if min(len(numerator), len(denominator)) < 2:
        return None
    rng = np.random.default_rng(0)
    totals = (_resample_totals(sums, rng) for sums in (numerator, denominator))
    numerator_means, denominator_means = (total[:, 1] / total[:, 0] for total in totals)
    return (
        compute_percentile_interval(numerator_means / denominator_means) if denominator_means.all() else None
    )


def resample_crossed_means(tables: np.ndarray) -> np.ndarray:
    """Means `(resamples, n)` of `tables` `(n, seeds, episodes)`, over seeds and episodes resampled."""
    rng = np.random.default_rng(0)
    seeds, episodes = (rng.multinomial(n, np.full(n, 1 / n), CROSSED_RESAMPLES) / n for n in tables.shape[1:])
    return np.einsum("nse,rs,re->rn", tables, seeds, episodes, optimize=True)


def _resample_totals(sums: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Totals `(RESAMPLES, columns)`, a block of draws at a time to bound memory."""
    units, block = len(sums), RESAMPLES // 20
    # Each resample of a block counts its draws in a range of its own.
    blocks = (rng.integers(units, size=(block, units)) + units * np.arange(block)[:, None] for _ in range(20))
    counts = (np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape) for draws in blocks)
    return np.vstack([block_counts @ sums for block_counts in counts])


def compute_percentile_interval(values: np.ndarray) -> Interval | None:
    if not np.isfinite(values).all():
        return None
    low, high = np.quantile(values, [0.025, 0.975])
    return float(low), float(high)
