"""The benchmark's formulas, against cases worked out by hand and against SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import nn

from truejepa.metrics import agent
from truejepa.metrics.memory import fit_decay, memory_horizon
from truejepa.metrics.scaling import ScalingLaw, fit_scaling_law
from truejepa.metrics.sparsity import activation_sparsity, count_zero_activations
from truejepa.protocols.benchmark.summary import Summary

LAW = ScalingLaw(floor=0.02, data_coefficient=8, data_exponent=0.5, model_coefficient=1.5, model_exponent=0.3)
DATA, PARAMETERS = (
    axis.ravel() for axis in np.meshgrid(np.geomspace(1e2, 1e6, 5), np.geomspace(1e2, 1e7, 5))
)


@pytest.mark.parametrize(
    ("scores", "is_3d", "expected"),
    [
        ([0.2, 0.4, 0.9], [True, True, False], 0.25 * 0.3 + 0.75 * 0.9),
        ([0.2, 0.6], [False, False], 0.4),
        ([0.2, 0.6], [True, True], 0.4),
        ([-3, 7], [True, False], 0.75),
    ],
)
def test_performance_score(scores, is_3d, expected):
    assert agent.performance_score(scores, is_3d, alpha=0.25) == pytest.approx(expected)


def test_scores_are_scaled_by_their_references():
    assert agent.normalize_score([-1200, -700, -200, -1700], -1200, -200).tolist() == [0, 0.5, 1, -0.5]


def test_spl():
    success, shortest, taken = zip(
        (1, 2, 2), (1, 2, 8), (0, 2, 2), (1, 2, 1.9), (1, 0, 0), (1, 0, 5), (0, 0, 0), strict=True
    )
    assert agent.spl(success, shortest, taken).tolist() == [1, 0.25, 0, 1, 1, 1, 0]


def test_transfer():
    scores = np.array([[0.9, 0.1, 0.0], [0.6, 0.8, 0.2], [0.3, 0.7, 0.5]])
    assert agent.forward_transfer(scores, np.array([0.1, 0.6, 0.9])) == pytest.approx((0.2 - 0.4) / 2)
    assert agent.backward_transfer(scores) == pytest.approx((-0.6 - 0.1) / 2)
    assert math.isnan(agent.backward_transfer(scores[:1, :1]))
    assert math.isnan(agent.forward_transfer(scores[:1, :1], scores[0]))


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.2, 0.77, 0.79, 0.8], (0.9625 * 0.25, 2, 0.9625, 0.25)),
        ([0.76, 0.8, 0.8, 0.8], (0.95 / 8, 1, 0.95, 1 / 8)),
        ([0, 0, 0.1, 0.5], (1, 8, 1, 1)),
        ([0.6, 0.2, 0.2, 0.5], (1.2 / 8, 1, 1.2, 1 / 8)),
        ([0.3, 0.2, 0.1, 0], [math.nan] * 4),
        ([-0.3, -0.2, -0.1, -0.1], [math.nan] * 4),
    ],
)
def test_context_utilization(scores, expected):
    assert agent.context_utilization([1, 2, 4, 8], scores) == pytest.approx(expected, nan_ok=True)


def test_generalization_gap():
    assert agent.generalization_gap(200, 150) == (50, 0.25)
    assert agent.generalization_gap(-200, -300) == (100, 0.5)
    assert agent.generalization_gap(0, -1) == pytest.approx((1, math.nan), nan_ok=True)


@pytest.mark.parametrize(
    ("success", "expected"),
    [
        ([1, 0.96, 0.95, 0.2], (10, True)),
        ([1, 0.9, 1, 1], (0, True)),
        ([1, 1, 0.99, 0.96], (40, False)),
        ([np.mean([1] * 19 + [0]), 1, 1, 1], (math.nan, True)),
    ],
)
def test_memory_horizon(success, expected):
    assert memory_horizon([0, 10, 20, 40], success) == pytest.approx(expected, nan_ok=True)


def test_the_decay_is_scipys_fit():
    def curve(delay, start, floor, tau):
        return floor + (start - floor) * np.exp(-delay / tau)

    delays = np.array([0, 1, 2, 4, 8, 16, 32, 64])
    assert fit_decay(delays, curve(delays, 0.98, 0.2, 11)) == pytest.approx((0.98, 0.2, 11), rel=1e-4)
    noisy = curve(delays, 0.9, 0.2, 11) + np.random.default_rng(0).normal(0, 0.03, 8)
    assert fit_decay(delays, noisy) == pytest.approx(
        optimize.curve_fit(curve, delays, noisy, [1, 0, 9])[0], rel=1e-3
    )


@pytest.mark.parametrize(
    "success", [[1, 1, 0.99, 1, 1], [1, 0, 0, 0, 0], [0.1, 0.2, 0.4, 0.6, 0.7], [1, 0.5, 0.2]]
)
def test_a_curve_that_shows_no_time_constant_gets_none(success):
    assert np.isnan(fit_decay(range(len(success)), success)).all()


def test_sparsity_counts_exact_zeros_after_relu_and_small_values_after_gelu():
    network = nn.ModuleDict({"relu": nn.ReLU(), "gelu": nn.GELU(), "unused": nn.ReLU()})
    with count_zero_activations(network) as counts:
        network.relu(torch.tensor([[-1, 0, 1e-9, 2.0]]))
        network.relu(torch.ones(1, 4))
        # x·Φ(x) is −0.004, −0.159, 0.005 and 0.841.
        network.gelu(torch.tensor([[-3, -1], [0.01, 1]]))
    network.relu(torch.zeros(9, 4))
    assert {name: (c.width, c.sparsity) for name, c in counts.items()} == {
        "relu": (4, 0.25),
        "gelu": (2, 0.5),
    }
    assert activation_sparsity([0.25, 0.5], [4, 2]) == pytest.approx(1 / 3)


def test_the_scaling_fit_recovers_a_planted_law_past_a_diverged_run():
    errors = LAW.predict(DATA, PARAMETERS)[:, None] * np.random.default_rng(0).lognormal(0, 0.01, (25, 3))
    errors[7, 0] *= 100
    fit = fit_scaling_law(DATA, PARAMETERS, errors)
    assert fit.law == pytest.approx(LAW, rel=0.1)
    assert (fit.law.data_exponent, fit.law.model_exponent) == pytest.approx((0.5, 0.3), abs=0.01)
    assert fit.law.predict(1e7, 1e8) == pytest.approx(0.02 + 8 / 1e7**0.5 + 1.5 / 1e8**0.3, rel=0.05)
    low, high = np.quantile(fit.resampled, [0.025, 0.975], axis=0)
    assert ((low < LAW) & (high > LAW)).all()
    assert not fit.unidentified


@pytest.mark.parametrize(
    ("law", "rows", "unknown"),
    [
        (LAW._replace(model_coefficient=0), slice(None), {"model_coefficient", "model_exponent"}),
        (LAW._replace(floor=0), slice(None), {"floor"}),
        (LAW, slice(10), {"model_coefficient", "model_exponent"}),
    ],
)
def test_the_scaling_fit_says_what_its_grid_cannot_tell(law, rows, unknown, monkeypatch):
    monkeypatch.setattr("truejepa.metrics.scaling.RESAMPLES", 20)
    errors = law.predict(DATA, PARAMETERS)[:, None] * np.random.default_rng(0).lognormal(0, 0.01, (25, 2))
    fit = fit_scaling_law(DATA[rows], PARAMETERS[rows], errors[rows])
    assert unknown <= fit.unidentified.keys() <= unknown | {"floor"}


def test_the_best_split_is_the_least_error_at_that_compute():
    search = optimize.minimize_scalar(lambda log_n: LAW.predict(1e9 / np.exp(log_n), np.exp(log_n)), (1, 20))
    assert LAW.compute_optimal_allocation(1e9) == pytest.approx(
        (1e9 / np.exp(search.x), np.exp(search.x)), rel=1e-4
    )


def test_with_one_seed_an_interval_is_students_and_a_rate_keeps_a_width():
    summary, values = Summary([0]), np.random.default_rng(0).normal(size=(1, 30))
    assert summary.build_mean_record(values).confidence_interval == pytest.approx(
        stats.ttest_1samp(values[0], 0).confidence_interval()
    )
    assert summary.build_rate_record(np.ones((5, 100))).confidence_interval == pytest.approx(
        (100 / (100 + 1.96**2), 1), abs=1e-4
    )


def test_intervals_cover_when_seeds_and_episodes_both_vary():
    rng, summary = np.random.default_rng(0), Summary(range(5))
    tables = rng.normal(0, 0.5, (300, 5, 1)) + rng.normal(size=(300, 1, 40)) + rng.normal(size=(300, 5, 40))
    covered = [
        low < 0 < high
        for low, high in (summary.build_mean_record(table).confidence_interval for table in tables)
    ]
    assert 0.92 < np.mean(covered) < 0.99
