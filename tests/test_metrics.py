import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from truejepa import metrics
from truejepa.stats.intervals import compute_bootstrap_interval, compute_jackknife_interval, wilson_interval


def fed(metric, *tensors):
    """Updated in uneven batches."""
    for parts in zip(*(tensor.tensor_split([1, 7]) for tensor in tensors), strict=True):
        metric.update(*parts)
    return metric


def probe_r2(latents, state):
    """Fitted on the first half and scored on the second."""
    (fit, held_out), (fit_state, held_out_state) = latents.chunk(2), state.chunk(2)
    probe = fed(metrics.LinearProbe(latents.shape[1], state.shape[1]), fit, fit_state).compute()
    episode = torch.arange(len(held_out)) % 10
    return fed(metrics.StateProbeR2(10, state.shape[1]), probe(held_out), held_out_state, episode)


@given(seed=st.integers(0, 999), width=st.integers(1, 20), scale=st.sampled_from([1e-3, 1, 1e3]))
def test_the_probe_agrees_with_scikit_learn(seed, width, scale):
    torch.manual_seed(seed)
    latents = torch.randn(200, width)
    state = latents @ torch.randn(width, 3) + torch.randn(200, 3) * torch.tensor([0.1, 1, 5]) + 2
    latents = scale * (latents * torch.logspace(-1, 1, width) + 3)
    x, y = latents.double().numpy(), state.double().numpy()
    theirs = make_pipeline(StandardScaler(), LinearRegression()).fit(x[:100], y[:100])
    assert probe_r2(latents, state).compute().item() == pytest.approx(
        r2_score(y[100:], theirs.predict(x[100:])), abs=1e-8
    )


def test_the_probe_copes_with_dependent_and_constant_features():
    torch.manual_seed(0)
    state = torch.rand(200, 2)
    assert (
        probe_r2(torch.cat([state, 2 * state, torch.full((200, 1), 0.3)], dim=1), state).compute() > 1 - 1e-9
    )
    assert -0.1 < probe_r2(torch.full((200, 4), 0.3), state).compute() <= 0


def test_a_state_that_never_varies_has_no_r2():
    r2 = probe_r2(torch.randn(200, 4), torch.full((200, 2), 0.7))
    assert r2.compute().isnan()
    assert r2.interval() is None


def test_the_vectorized_r2_equals_that_of_each_row():
    generator = torch.Generator().manual_seed(0)
    state, episodes = torch.randn(40, 4, generator=generator), torch.arange(40) % 5
    # The last axis is constant in one episode, where it must be left out of the mean.
    state[episodes == 0, 3] = 1
    metric = metrics.StateProbeR2(5, 4, [slice(0, 2), slice(2, 3), slice(3, 4)])
    metric.update(state + 0.3 * torch.randn(40, 4, generator=generator), state, episodes)
    rows = metric.get_episode_sums()
    assert metric.compute_statistics(rows) == pytest.approx([metric.statistic(row) for row in rows])
    assert np.isfinite(metric.compute_statistics(rows)).all()


def test_the_margin_interval_is_paired():
    torch.manual_seed(0)
    state, noise = torch.rand(400, 2), torch.randn(400, 2)
    better, worse = probe_r2(state + 0.2 * noise, state), probe_r2(state + 0.201 * noise, state)
    assert better.interval()[0] < worse.interval()[1]
    assert better.compute_margin_interval(worse)[0] > 0
    assert better.compute_margin_interval(better) == pytest.approx((0, 0), abs=1e-12)


def test_scale_diagnostics_follow_their_definitions():
    torch.manual_seed(0)
    tokens, episode = torch.randn(90, 5, 6) * torch.rand(5, 6) + torch.randn(5, 6), torch.arange(90) // 3
    x = tokens.double().numpy()
    eigenvalues = PCA().fit(x.mean(axis=1)).explained_variance_
    expected = [
        (metrics.LatentStdMean(6), x.reshape(-1, 6).std(axis=0).mean()),
        (metrics.LatentRms(), np.sqrt(np.mean(x**2))),
        (metrics.LatentStdInput(5, 6), x.std(axis=0).mean()),
        (metrics.LatentStdPooled(6), x.mean(axis=1).std(axis=0).mean()),
        (
            metrics.LatentStdTime(30, 6),
            np.sqrt(x.mean(axis=1).reshape(30, 3, 6).var(axis=1, ddof=1).mean(axis=0)).mean(),
        ),
        (metrics.EffectiveRank(6), np.exp(stats.entropy(eigenvalues))),
        (metrics.EffectiveDim(6), eigenvalues.sum() ** 2 / np.sum(eigenvalues**2)),
    ]
    for metric, value in expected:
        assert fed(metric, tokens, episode).compute().item() == pytest.approx(value, rel=1e-9)
        assert metric.interval()[0] < value < metric.interval()[1]
        assert metric.sample_size() == 90


def test_an_encoder_that_ignores_its_input_fools_only_one_diagnostic():
    tokens, episode = torch.randn(1, 9, 64).expand(40, -1, -1), torch.arange(40)
    assert fed(metrics.LatentStdMean(64), tokens, episode).compute() > 0.8
    assert fed(metrics.LatentStdInput(9, 64), tokens, episode).compute() == 0
    assert fed(metrics.LatentStdPooled(64), tokens, episode).compute() == 0
    assert fed(metrics.EffectiveRank(64), tokens, episode).compute().isnan()


def test_an_encoder_that_only_tells_episodes_apart_has_no_spread_in_time():
    episode = torch.arange(40) // 10
    tokens = torch.randn(4, 1, 8)[episode]
    assert fed(metrics.LatentStdPooled(8), tokens, episode).compute() > 0.3
    assert fed(metrics.LatentStdTime(4, 8), tokens, episode).compute() == 0
    assert fed(metrics.LatentStdTime(40, 8), tokens, torch.arange(40)).compute().isnan()


def test_rank_is_blind_to_scale():
    tokens, episode = torch.randn(300, 1, 8), torch.arange(300)
    full, shrunk = (fed(metrics.EffectiveRank(8), s * tokens, episode).compute().item() for s in (1, 1e-3))
    assert full == pytest.approx(shrunk) == pytest.approx(8, abs=0.3)


def test_skill_is_a_ratio_of_means():
    last_seen, episode = torch.zeros(10, 1, 1, 4), torch.arange(10)
    target = torch.arange(10.0).view(10, 1, 1, 1).expand(10, 3, 1, 4)
    skill = fed(metrics.SkillVsIdentity(10), target + 2, target, last_seen, episode)
    assert skill.compute().item() == pytest.approx(4 / 28.5)
    assert fed(metrics.SkillVsIdentity(10), target + 2, target, target[:, :1], episode).compute().isnan()


def test_a_perfect_success_rate_keeps_an_interval():
    rate = fed(metrics.SuccessRate(100), torch.ones(100), torch.arange(100))
    assert rate.compute() == 1
    assert rate.interval() == pytest.approx((100 / (100 + 1.959964**2), 1))
    assert wilson_interval(0, 0) is None


def test_the_bootstrap_agrees_with_scipy():
    values = np.random.default_rng(1).exponential(size=80)
    sums = np.stack([np.ones(80), values], axis=1)
    ours = compute_bootstrap_interval(sums, lambda totals: totals[:, 1] / totals[:, 0])
    theirs = stats.bootstrap((values,), np.mean, method="percentile", rng=2).confidence_interval
    assert ours == pytest.approx(tuple(theirs), abs=0.02)


def test_the_jackknife_of_a_mean_is_the_t_interval():
    values = np.random.default_rng(1).normal(size=12)
    ours = compute_jackknife_interval(np.stack([np.ones(12), values], axis=1), lambda sums: sums[1] / sums[0])
    assert ours == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


def test_intervals_count_episodes_and_not_windows():
    values = torch.randn(6, generator=torch.Generator().manual_seed(0))
    few, many = (
        fed(metrics.EpisodeMean(6), values.repeat(copies), torch.arange(6).repeat(copies)).interval()
        for copies in (2, 200)
    )
    assert few == pytest.approx(many)
    assert fed(metrics.EpisodeMean(6), values.repeat(9), torch.zeros(54, dtype=int)).interval() is None
