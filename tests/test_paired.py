from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from truejepa.stats.intervals import window_interval
from truejepa.stats.paired import Difference, SeedVariance, compute_crossed_difference, holm, wilcoxon_p

SIX = np.arange(6).repeat(20)


def study(rng, seeds, unit=SIX, delta=0.0, unit_effect=0.7, seed_effect=0.5):
    """Both sides share each window's difficulty. The window noise is 1."""
    difficulty = 3 * rng.normal(size=len(unit))
    baseline, candidate = (
        difficulty + seed_effect * rng.normal(size=(count, 1)) + rng.normal(size=(count, len(unit)))
        for count in seeds
    )
    return baseline, candidate + delta + unit_effect * rng.normal(size=unit.max() + 1)[unit]


def found(seeds, unit=SIX, trials=1500, same_seeds=False, **effects):
    rng = np.random.default_rng(0)
    return np.mean(
        [
            compute_crossed_difference(
                *study(rng, seeds, unit, **effects), unit, same_seeds=same_seeds
            ).p_value
            < 0.05
            for _ in range(trials)
        ]
    )


@pytest.mark.parametrize("seeds", [(3, 3), (5, 5), (2, 6), (1, 5)])
def test_no_difference_is_rarely_taken_for_one(seeds):
    assert found(seeds) <= 0.06
    assert found(seeds, seed_effect=3) <= 0.06


@pytest.mark.parametrize("sizes", [(5, 10, 20, 20, 40, 80), (4, 4, 4, 4, 100)])
def test_units_of_unequal_size_do_not_raise_false_conclusions(sizes):
    assert found((3, 3), np.arange(len(sizes)).repeat(sizes), seed_effect=0.1) <= 0.06


def test_a_real_difference_is_usually_found():
    assert found((5, 5), delta=1.5) >= 0.8
    assert found((5, 5), delta=1.5, same_seeds=True) >= 0.8


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("seed_effect", [0.5, 1.5])
def test_pairing_seeds_that_share_nothing_stays_honest(seeds, seed_effect):
    assert found((seeds, seeds), trials=3000, same_seeds=True, seed_effect=seed_effect) <= 0.06


def test_luck_that_equal_seeds_share_cancels():
    rng = np.random.default_rng(0)
    sides = np.array(study(rng, (4, 4), delta=1, unit_effect=0.1, seed_effect=0.1)) + rng.normal(0, 5, (4, 1))
    assert compute_crossed_difference(*sides, SIX, same_seeds=True).p_value < 0.01
    assert compute_crossed_difference(*sides, SIX).p_value > 0.5
    by_seed = [np.repeat(side.mean(axis=1, keepdims=True), 120, axis=1) for side in sides]
    theirs = stats.ttest_rel(*sides.mean(axis=2))
    assert compute_crossed_difference(*by_seed, SIX, same_seeds=True).p_value == pytest.approx(theirs.pvalue)


def test_with_one_seed_a_side_it_is_the_paired_t_test_over_episodes():
    baseline, candidate = study(np.random.default_rng(1), (1, 1))
    ours = compute_crossed_difference(baseline, candidate, SIX)
    theirs = stats.ttest_rel(*(side.reshape(6, 20).mean(axis=1) for side in (candidate, baseline)))
    assert (ours.p_value, *ours.interval) == pytest.approx((theirs.pvalue, *theirs.confidence_interval()))


def test_where_only_seeds_differ_it_is_welchs_test():
    baseline, candidate = np.array([1.0, 2.5, 2.0, 0.5]), np.array([3.0, 4.0, 7.0, 5.5])
    ours = compute_crossed_difference(
        *(np.repeat(side[:, None], 120, axis=1) for side in (baseline, candidate)), SIX
    )
    theirs = stats.ttest_ind(candidate, baseline, equal_var=False)
    assert (ours.p_value, *ours.interval) == pytest.approx((theirs.pvalue, *theirs.confidence_interval()))


@given(st.integers(0, 10_000), st.integers(1, 4), st.integers(1, 4))
def test_swapping_sides_or_changing_units_changes_no_p_value(seed, ours, theirs):
    unit = np.arange(4).repeat([3, 9, 1, 5])
    baseline, candidate = study(np.random.default_rng(seed), (ours, theirs), unit)
    forward = compute_crossed_difference(baseline, candidate, unit)
    backward = compute_crossed_difference(1000 * candidate + 7, 1000 * baseline + 7, unit)
    assert forward.delta == pytest.approx(candidate.mean() - baseline.mean())
    assert (backward.delta, backward.p_value) == pytest.approx((-1000 * forward.delta, forward.p_value))
    assert (forward.interval[0] * forward.interval[1] > 0) == (forward.p_value < 0.05)


def test_values_that_never_vary_get_only_the_sign_test():
    for episodes, p_value in (3, 0.25), (8, 2 / 2**8):
        unit, failures = np.arange(episodes), np.zeros((2, episodes))
        assert compute_crossed_difference(failures, failures + 1, unit).p_value == p_value
        assert (
            compute_crossed_difference(failures + unit / 10, failures + unit / 10 + 0.1, unit).p_value
            == p_value
        )
        assert compute_crossed_difference(failures, failures, unit).p_value == 1
    assert compute_crossed_difference(np.zeros((2, 5)), np.ones((2, 5)), np.zeros(5, int)) is None


def test_the_detectable_effect_is_found_four_times_in_five():
    side = SeedVariance(seeds=5, between=0.5**2, residual=1 / 20, degrees=4)
    truth = Difference(delta=0, units=6, between_units=0.7**2, unit_degrees=5, spreads=(side, side))
    assert found((5, 5), delta=truth.compute_detectable_effect(0.05)) == pytest.approx(0.8, abs=0.04)


def test_the_advised_number_of_seeds_settles_it():
    unit, effects = np.arange(30).repeat(4), {"unit_effect": 0.1, "seed_effect": 1}
    rng = np.random.default_rng(3)
    pilots = [compute_crossed_difference(*study(rng, (5, 5), unit, **effects), unit) for _ in range(60)]
    factors = [
        replace(p, delta=1).compute_growth_factor(0.05, seeds=True, units=False) or 100 for p in pilots
    ]
    seeds = round(5 * np.median(factors))
    assert found((seeds, seeds), unit, trials=600, delta=1, **effects) == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize("deltas", [[3], [1, -1, 2, 2, 0, 5, -3], [0.5, 1.5, -0.2, 4, 2.2, 0.7], [1, -1]])
def test_wilcoxons_test_of_few_windows_agrees_with_scipy(deltas):
    assert wilcoxon_p(np.array(deltas)) == pytest.approx(stats.wilcoxon(deltas).pvalue)


def test_holm_against_a_worked_example():
    assert holm(np.array([0.04, 0.01, 0.03, 0.005, 0.9])) == pytest.approx([0.09, 0.04, 0.09, 0.025, 0.9])


@pytest.mark.parametrize("count", [8, 120, 1500])
@pytest.mark.parametrize("shape", ["normal", "lognormal", "standard_cauchy"])
def test_the_bootstrap_agrees_with_scipy(count, shape):
    values = getattr(np.random.default_rng(count), shape)(size=count)
    theirs = stats.bootstrap([values], np.mean, n_resamples=20_000, batch=1000, method="percentile", rng=0)
    # Scipy's own figures wander with its draws, so ours are placed among its resampled means.
    places = [np.mean(theirs.bootstrap_distribution <= bound) for bound in window_interval(values)]
    assert places == pytest.approx([0.025, 0.975], abs=0.004)


def test_the_bootstrap_of_a_million_values_is_the_normal_interval():
    values = np.random.default_rng(0).normal(5, 2, 10**6)
    half = 1.959964 * values.std() / 1000
    assert np.subtract(window_interval(values), values.mean()) == pytest.approx([-half, half], rel=2e-3)
