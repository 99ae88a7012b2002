from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad

from truejepa.data.simulated.swipe_dot import SwipeDotSource
from truejepa.errors import ConfigError
from truejepa.losses.base import LossTerm, Objective, Outputs
from truejepa.losses.inverse_dynamics import InverseDynamicsLoss
from truejepa.losses.prediction import PredictionLoss
from truejepa.losses.sigreg import (
    SIGReg,
    compute_epps_pulley,
    sum_phasors_by_recurrence,
    sum_phasors_directly,
)
from truejepa.models.architecture import Architecture
from truejepa.models.world_model import WorldModel


def direct_statistic(projections):
    t = torch.linspace(0, 3, 17, dtype=torch.float64)
    normal = torch.exp(-(t**2) / 2)
    phi = torch.exp(1j * projections.double()[..., None] * t).mean(dim=0)
    error = (phi.real - normal) ** 2 + phi.imag**2
    return len(projections) * 2 * torch.trapezoid(error * normal, t).mean()


def outputs(pooled=None, predicted=None, target=None, actions=None, noise=None):
    return Outputs(torch.zeros(1) if pooled is None else pooled, predicted, target, actions, 0, noise=noise)


def compute_sigreg(latents, directions=64, seed=0):
    term = SIGReg(directions)
    term.setup(SimpleNamespace(architecture=Architecture(latent_dim=latents.shape[-1])))
    return term(outputs(latents, noise=term.sample_noise(seed, latents.device)), None)


def model(**spec):
    return WorldModel(SwipeDotSource().spec.model_copy(update=spec), Architecture(latent_dim=8, depth=1))


@given(
    rows=st.integers(1, 200), columns=st.integers(1, 40), scale=st.floats(0.01, 30), shift=st.floats(-3, 3)
)
def test_fast_sigreg_equals_the_direct_formula_in_value_and_gradient(rows, columns, scale, shift):
    noise = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))
    projections = (scale * noise + shift).requires_grad_()
    fast, direct = compute_epps_pulley(projections.T), direct_statistic(projections)
    assert fast.item() == pytest.approx(direct.item(), rel=1e-4)
    ours, theirs = (torch.autograd.grad(3 * value, projections)[0] for value in (fast, direct))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item() + 1e-5)


def test_the_cpu_and_gpu_forms_of_sigreg_agree_in_value_and_gradient():
    torch.manual_seed(0)
    projections, weights = torch.randn(5, 9, dtype=torch.float64, requires_grad=True), torch.randn(16, 5, 2)
    sums = [function(projections) for function in (sum_phasors_by_recurrence, sum_phasors_directly)]
    torch.testing.assert_close(*sums)
    torch.testing.assert_close(*(torch.autograd.grad((weights * s).sum(), projections) for s in sums))


def test_a_subclass_is_not_capturable_unless_it_says_so():
    class Annealed(PredictionLoss):
        pass

    terms = {"prediction": (1, PredictionLoss()), "annealed": (1, Annealed())}
    assert Objective(model(), terms).eager_terms == ["annealed"]


def test_sigreg_of_a_collapsed_batch_matches_the_integral():
    integral, _ = quad(lambda t: (1 - np.exp(-(t**2) / 2)) ** 2 * np.exp(-(t**2) / 2), -3, 3)
    assert compute_epps_pulley(torch.zeros(3, 50)).item() == pytest.approx(50 * integral, rel=2e-3)


def test_sigreg_of_a_standard_normal_is_its_known_mean():
    latents = torch.randn(100, 5, 512, generator=torch.Generator().manual_seed(9))
    expected = np.sqrt(2 * np.pi) * (1 - 1 / np.sqrt(3))
    assert compute_sigreg(latents, 2048).item() == pytest.approx(expected, rel=0.1)


def test_sigreg_directions_follow_the_seed_and_stay_in_float32():
    latents = torch.randn(8, 3, 16)
    first, second = (compute_sigreg(latents, seed=seed) for seed in (1, 2))
    with torch.autocast("cpu", torch.bfloat16):
        assert compute_sigreg(latents, seed=1) == first != second


@pytest.mark.parametrize("stop_gradient", [False, True])
def test_prediction_loss(stop_gradient):
    predicted, target = torch.full((2, 3), 3.0, requires_grad=True), torch.ones(2, 3, requires_grad=True)
    loss = PredictionLoss(stop_gradient)(outputs(predicted=predicted, target=target), None)
    loss.backward()
    assert loss == 4
    assert (target.grad is None) == stop_gradient


def test_inverse_dynamics_is_zero_for_a_head_that_reads_the_actions():
    term = InverseDynamicsLoss()
    term.head = lambda pair: pair[..., 2:]
    # Gaps of 1 and 9 frames. The target of the long one is 3 times its mean action.
    actions, batch = (
        torch.randn(5, 2, 2),
        SimpleNamespace(frame=torch.tensor([[4, 5, 14]] * 5), step=torch.tensor([[0, 1, 2]] * 5)),
    )
    pooled = torch.stack([0 * actions[:, 0], actions[:, 0], actions[:, 0] + 3 * actions[:, 1]], dim=1)
    assert term(outputs(pooled, actions=actions), batch).item() == pytest.approx(0, abs=1e-10)
    assert term(outputs(pooled, actions=actions + 1), batch).item() == pytest.approx((1 + 9) / 2)


def test_inverse_dynamics_without_actions_is_refused_or_left_out():
    with pytest.raises(ConfigError, match="experiment=recordings"):
        Objective(model(action=None), {"inverse": (1, InverseDynamicsLoss())})
    terms = {"inverse": (1, InverseDynamicsLoss(optional=True)), "sigreg": (1, SIGReg())}
    assert list(Objective(model(action=None), terms).terms) == ["sigreg"]
    assert list(Objective(model(), terms).terms) == ["inverse", "sigreg"]


def test_terms_are_weighted_and_weight_zero_is_never_run():
    terms = {"a": (0.5, PredictionLoss()), "b": (2, PredictionLoss()), "off": (0, LossTerm())}
    total, values = Objective(model(), terms)(
        outputs(predicted=torch.tensor(2.0), target=torch.tensor(0.0)), None, {"a": None, "b": None}
    )
    assert (total, values) == (10, {"a": 4, "b": 4})
