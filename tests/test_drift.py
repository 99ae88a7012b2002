import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag
from scipy.stats import ortho_group

from truejepa.metrics import frame_drift_deg
from truejepa.metrics.drift import compute_max_frame_drift_deg

WIDTH = 32


def latents(rank, seed=0):
    """With unequal variances, in a random basis."""
    rng = np.random.default_rng(seed)
    basis = ortho_group.rvs(WIDTH, random_state=rng)
    return rng.normal(size=(200, rank)) * rng.uniform(0.2, 3, rank) @ basis[:rank]


def turn(*degrees, seed=1):
    """By each angle in a plane of its own. One angle holds for all planes."""
    angles = np.radians(np.broadcast_to(degrees, WIDTH // 2))
    planes = block_diag(*([[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]] for a in angles))
    basis = np.eye(WIDTH) if seed is None else ortho_group.rvs(WIDTH, random_state=seed)
    return basis.T @ planes @ basis


@given(st.sampled_from([1, 2, 5, WIDTH]), st.floats(0, 179), st.integers(0, 1000))
def test_a_known_turn_reads_the_same_at_any_rank(rank, degrees, seed):
    first = latents(rank, seed)
    second = first @ turn(degrees, seed=seed + 1)
    assert frame_drift_deg(first, second) == pytest.approx(degrees, abs=1e-6)
    assert frame_drift_deg(second + 7, 0.1 * first - 3) == pytest.approx(degrees, abs=1e-6)


@pytest.mark.parametrize("rank", [2, WIDTH])
def test_identical_latents_read_0(rank):
    same = latents(rank).astype(np.float32)
    assert frame_drift_deg(same, same) == pytest.approx(0, abs=1e-4)


def test_planes_count_by_their_variance():
    first = np.zeros((4, WIDTH))
    first[:, :4] = [[3, 0, 0, 0], [-3, 0, 0, 0], [0, 0, 1, 0], [0, 0, -1, 0]]
    second = first @ turn(10, 90, *[170] * 14, seed=None)
    expected = np.arccos((9 * np.cos(np.radians(10)) + np.cos(np.radians(90))) / 10)
    assert frame_drift_deg(first, second) == pytest.approx(np.degrees(expected))


def test_the_largest_pair_counts_in_any_order():
    turned = [latents(3) @ turn(degrees) for degrees in (0, 25, -15, 5)]
    assert compute_max_frame_drift_deg(turned) == pytest.approx(40)
    unrelated = [latents(rank, seed=rank) for rank in (2, 9, WIDTH)]
    assert compute_max_frame_drift_deg(unrelated) == compute_max_frame_drift_deg(unrelated[::-1])


def test_a_collapsed_encoder_has_no_drift_to_read():
    constant = np.full((200, WIDTH), 0.1)
    assert np.isnan(frame_drift_deg(constant, constant))
    assert np.isnan(compute_max_frame_drift_deg([latents(3), latents(3), constant]))
