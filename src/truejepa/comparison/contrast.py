"""One candidate against the baseline on one metric."""

import math

import numpy as np
import pyarrow as pa

from truejepa.comparison.pairing import Pairs
from truejepa.comparison.schema import Contrast, RequiredSamples
from truejepa.stats.intervals import window_interval
from truejepa.stats.paired import ALPHA, Difference, compute_crossed_difference, wilcoxon_p

MIN_GROUPS = 5


def compute_contrast(
    blank: Contrast,
    pairs: Pairs,
    group_names: pa.Array,
    alpha: float,
    is_primary: bool,
    split_by_episode: bool = False,
) -> Contrast:
    """All but the conclusion, which depends on the other contrasts. `alpha` is the level to plan for."""
    if not blank.sample_size:
        return blank.model_copy(update={"reach": "No window has a value on both sides."})
    deltas = pairs.candidate.mean(axis=0) - pairs.baseline.mean(axis=0)
    groups, group = np.unique(pairs.group, return_inverse=True)
    by_group = len(groups) >= MIN_GROUPS
    unit = group if by_group else np.unique(pairs.episode, return_inverse=True)[1]
    means = np.bincount(group, deltas) / np.bincount(group)
    names = [] if by_group else [name for number in groups if (name := group_names[number].as_py())]
    contrast = blank.model_copy(
        update={
            "delta": float(deltas.mean()),
            "baseline_value": float(pairs.baseline.mean()),
            "candidate_value": float(pairs.candidate.mean()),
            "baseline_by_seed": tuple(pairs.baseline.mean(axis=1).tolist()),
            "candidate_by_seed": tuple(pairs.candidate.mean(axis=1).tolist()),
            "wilcoxon_p": wilcoxon_p(deltas),
            "window_interval": window_interval(deltas),
            "unit": "group" if by_group else "episode",
            "units": int(unit.max()) + 1,
            "group_deltas": dict(zip(names, means.tolist(), strict=True)) if len(names) == len(means) else {},
        }
    )
    if not (
        difference := compute_crossed_difference(
            pairs.baseline, pairs.candidate, unit, same_seeds=pairs.same_seeds
        )
    ):
        return contrast.model_copy(update={"reach": "One episode is no evidence of how others would go."})
    # A zero-width interval would claim more than the sign test supports.
    is_unsure = difference.is_constant and difference.delta and difference.p_value >= ALPHA
    return contrast.model_copy(
        update={
            "confidence_interval": None if is_unsure else difference.interval,
            "p_value": difference.p_value,
            "detectable_effect": None
            if difference.is_constant
            else difference.compute_detectable_effect(alpha),
            "needs": _compute_required_samples(contrast, difference, alpha) if is_primary else None,
            "reach": _describe_scope(contrast, difference.seeds_paired, split_by_episode),
        }
    )


def _compute_required_samples(contrast: Contrast, difference: Difference, alpha: float) -> RequiredSamples:
    def scale_count(count: int, factor: float | None) -> int | None:
        if factor is None:
            return None
        increment = max(1, math.ceil(count * (factor - 1)))
        # Round up to two significant digits, since the estimate from a few seeds is imprecise.
        step = 10 ** max(0, len(str(increment)) - 2)
        return count + math.ceil(increment / step) * step

    # Both sides grow by one factor, so the larger tells how many seeds are enough for each.
    seeds = max(contrast.seeds)
    joint_factor = (
        difference.compute_growth_factor(alpha, seeds=True, units=True) if difference.spreads else None
    )
    return RequiredSamples(
        seeds=scale_count(seeds, difference.compute_growth_factor(alpha, seeds=True, units=False))
        if difference.spreads
        else None,
        units=scale_count(contrast.units, difference.compute_growth_factor(alpha, seeds=False, units=True)),
        both=joint_factor and (scale_count(seeds, joint_factor), scale_count(contrast.units, joint_factor)),
    )


def _describe_scope(contrast: Contrast, seeds_paired: bool, split_by_episode: bool) -> str:
    baseline_count, candidate_count = contrast.seeds
    if baseline_count == candidate_count == 1:
        about = "two checkpoints, not two recipes: there is one seed a side"
    elif 1 in contrast.seeds:
        about = f"the recipes, if the side with one seed varies as the {max(contrast.seeds)} of the other do"
    else:
        about = f"the recipes, from {baseline_count} " + (
            "paired seeds" if seeds_paired else f"and {candidate_count} seeds"
        )
    where = f"new {contrast.unit}s like these {contrast.units:,}"
    if contrast.unit == "group" and split_by_episode:
        where = f"groups like these {contrast.units:,} once trained on, since the runs were split by episode"
    # Not by name, since this sentence may go to W&B.
    if groups := len(contrast.group_deltas):
        where += f", within their {groups} groups only" if groups > 1 else ", within their one group only"
    return f"The comparison is about {about}. It holds for {where}."
