"""Whether one side's mean differs from another's, when both episodes and training seeds are random effects.

A unit is an episode or a group of episodes. Every seed of either side is scored on the same units.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from truejepa.stats.intervals import Interval

ALPHA, POWER = 0.05, 0.8
# A study that needs more than this many times the seeds or units available is not worth planning.
MAX_GROWTH = 100
# Two pairs would leave one degree of freedom.
MIN_SEEDS_PAIRED = 3


class SeedVariance(NamedTuple):
    """One side's sources of variance. The mean squares are those of a table of seeds by units."""

    seeds: float
    between: float
    """The variance of a seed's overall mean, with infinitely many units."""
    residual: float
    """The variance of one seed on one unit, beyond the seed's and the unit's own effects."""
    degrees: float


@dataclass(frozen=True)
class Difference:
    """Candidate minus baseline, with the variance components of that estimate."""

    delta: float
    units: float
    between_units: float
    """The variance of the difference from unit to unit, with infinitely many seeds."""
    unit_degrees: float
    spreads: tuple[SeedVariance, ...]
    """One for each side, or one of the differences of paired seeds. None with one seed a side."""
    seeds_paired: bool = False

    @property
    def variance(self) -> float:
        of_seeds = sum((s.between + s.residual / self.units) / s.seeds for s in self.spreads)
        return self.between_units / self.units + of_seeds

    @property
    def degrees(self) -> float:
        """Satterthwaite's degrees of freedom, from the mean squares of units, seeds and residuals."""
        residuals = [s.residual / (s.seeds * self.units) for s in self.spreads]
        denominator = (self.between_units / self.units + sum(residuals)) ** 2 / self.unit_degrees
        for spread, residual in zip(self.spreads, residuals, strict=True):
            denominator += (spread.between / spread.seeds + residual) ** 2 / spread.degrees
            denominator += residual**2 / (spread.degrees * self.unit_degrees)
        degrees = max(1, self.variance**2 / denominator) if denominator else self.unit_degrees
        # A few pairs that happen to agree would otherwise borrow the units' degrees, and conclude too often.
        return min(degrees, 2 * self.spreads[0].seeds - 3) if self.seeds_paired else degrees

    @property
    def is_constant(self) -> bool:
        """Differences that vary only by rounding, as those of successes may, leave only the sign test."""
        return self.variance**0.5 <= 1e-9 * abs(self.delta)

    @property
    def p_value(self) -> float:
        if self.is_constant:
            return 2 ** (1 - self.units) if self.delta else 1
        return float(2 * stats.t.sf(abs(self.delta) / self.variance**0.5, self.degrees))

    @property
    def interval(self) -> Interval:
        half_width = float(stats.t.isf(ALPHA / 2, self.degrees)) * self.variance**0.5
        return self.delta - half_width, self.delta + half_width

    def compute_detectable_effect(self, alpha: float) -> float:
        """The smallest true difference that a test at `alpha` finds with `POWER`."""
        margin = stats.t.isf(alpha / 2, self.degrees) + stats.t.ppf(POWER, self.degrees)
        return float(margin * self.variance**0.5)

    def scale_sample_size(self, seeds: float = 1, units: float = 1) -> "Difference":
        """The same study, with its seed count multiplied by `seeds` and its unit count by `units`."""
        spreads = (
            s._replace(seeds=s.seeds * seeds, degrees=(s.degrees + 1) * seeds - 1) for s in self.spreads
        )
        unit_degrees = (self.unit_degrees + 1) * units - 1
        return replace(self, units=self.units * units, unit_degrees=unit_degrees, spreads=tuple(spreads))

    def compute_growth_factor(self, alpha: float, *, seeds: bool, units: bool) -> float | None:
        """By what factor the seeds, the units or both must grow to find a true difference of `delta`."""

        def compute_excess_effect(factor: float) -> float:
            larger = self.scale_sample_size(factor if seeds else 1, factor if units else 1)
            return larger.compute_detectable_effect(alpha) - abs(self.delta)

        return _find_root_above_one(compute_excess_effect) if self.delta and not self.is_constant else None


def compute_crossed_difference(
    baseline: np.ndarray, candidate: np.ndarray, unit: np.ndarray, *, same_seeds: bool = False
) -> Difference | None:
    """Each side is `(seeds, windows)`, and `unit` numbers each window's unit from 0. None for one unit.

    With `same_seeds`, equal rows share their initial weights and batches, so that variance cancels.
    """
    sizes = np.bincount(unit)
    if (units := len(sizes)) < 2:
        return None
    # Taking the baseline's mean off each window changes no variance, and keeps equal sides exactly equal.
    baseline_means = baseline.mean(axis=0)
    tables = [_compute_pseudo_values(side - baseline_means, unit, sizes) for side in (baseline, candidate)]
    paired = same_seeds and len(baseline) >= MIN_SEEDS_PAIRED
    spreads = [
        _compute_seed_variance(t) for t in ([tables[1] - tables[0]] if paired else tables) if len(t) > 1
    ]
    residual = sum(spread.residual / spread.seeds for spread in spreads)
    if len(spreads) == 1 and not paired:
        # A single seed is assumed to have the other side's seed variance. One estimate serves both.
        spreads = [spreads[0]._replace(seeds=1 / (1 + 1 / spreads[0].seeds))]
        residual = spreads[0].residual / spreads[0].seeds
    elif spreads and len(baseline) != len(candidate):
        # Welch's test is anti-conservative if the fewer seeds happen to agree, so their variance is at least
        # the pooled one.
        few, many = sorted(spreads)
        pooled = np.average([few.between, many.between], weights=[few.degrees, many.degrees])
        spreads = [few._replace(between=max(few.between, float(pooled))), many]
    by_unit = tables[1].mean(axis=0) - tables[0].mean(axis=0)
    return Difference(
        delta=float((candidate.mean(axis=0) - baseline_means).mean()),
        units=units,
        between_units=max(0, float(by_unit.var(ddof=1)) - residual),
        # The effective number of units is lower if their sizes differ.
        unit_degrees=max(1, float(sizes.sum() ** 2 / (sizes**2).sum()) - 1),
        spreads=tuple(spreads),
        seeds_paired=paired,
    )


def holm(p_values: np.ndarray) -> np.ndarray:
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)


def wilcoxon_p(deltas: np.ndarray) -> float:
    if not deltas.any():
        return 1
    if len(deltas) > 13:
        return float(stats.wilcoxon(deltas).pvalue)
    # With ties SciPy tries each pattern of signs in turn, which takes a second.
    deltas = deltas[deltas != 0]
    ranks = stats.rankdata(np.abs(deltas))
    sums = (np.arange(2 ** len(ranks))[:, None] >> np.arange(len(ranks)) & 1) @ ranks
    return min(1, 2 * float(np.mean(sums <= min(ranks[deltas > 0].sum(), ranks[deltas < 0].sum()))))


def _compute_pseudo_values(values: np.ndarray, unit: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`(seeds, units)`. Jackknife pseudo-values of the window mean. For equal units, the unit means."""
    sums = np.stack([np.bincount(unit, row) for row in values])
    total, windows = sums.sum(axis=1, keepdims=True), sizes.sum()
    return len(sizes) * total / windows - (len(sizes) - 1) * (total - sums) / (windows - sizes)


def _compute_seed_variance(table: np.ndarray) -> SeedVariance:
    seeds, units = table.shape
    by_seed = table.mean(axis=1, keepdims=True)
    residuals = table - by_seed - table.mean(axis=0) + table.mean()
    residual = float((residuals**2).sum()) / ((seeds - 1) * (units - 1))
    return SeedVariance(seeds, max(0, float(by_seed.var(ddof=1)) - residual / units), residual, seeds - 1)


def _find_root_above_one(decreasing_function: Callable[[float], float]) -> float | None:
    if decreasing_function(1) <= 0:
        return 1
    return (
        None
        if decreasing_function(MAX_GROWTH) > 0
        else float(optimize.brentq(decreasing_function, 1, MAX_GROWTH, rtol=1e-3))
    )
