from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import build_random_source, stored

from truejepa.data.windows import Windows, WindowShape, sample_for_scaling
from truejepa.models.architecture import Architecture
from truejepa.models.world_model import WorldModel

LENGTHS = [12, 2, 30, 6, 17]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return stored(build_random_source(LENGTHS), tmp_path_factory.mktemp("windows") / "data", shard_bytes=8000)


@given(
    history=st.integers(1, 3),
    horizon=st.integers(0, 3),
    stride=st.integers(1, 3),
    far_gap=st.sampled_from([0, 1, 7]),
    num_frames=st.integers(1, 3),
)
def test_a_batch_equals_windows_cut_one_by_one(shards, history, horizon, stride, far_gap, num_frames):
    shape = WindowShape(
        history=history, horizon=horizon, stride=stride, far_gap=far_gap, num_frames=num_frames
    )
    chosen = np.array([4, 1, 2, 3])
    windows = Windows(shards, chosen, shape, with_state=True)
    batch = windows.gather(np.arange(len(windows)))
    assert len({(e, f[0]) for e, f in zip(batch.episode.tolist(), batch.frame.tolist(), strict=True)}) == len(
        windows
    )
    for row, frames in enumerate(batch.frame.tolist()):
        episode = shards[chosen[batch.episode[row]]]
        near = [frames[0] + stride * step for step in range(history + horizon)]
        assert frames == near + [min(near[-1] + far_gap, episode.frames - 1)] * bool(far_gap)
        np.testing.assert_array_equal(batch.state[row], episode.state[frames])
        clips = [[max(frame - back, 0) for back in reversed(range(num_frames))] for frame in frames]
        for name, stream in episode.streams.items():
            np.testing.assert_array_equal(batch.streams[name][row], stream[clips])
        for gap, action in enumerate(batch.actions[row]):
            np.testing.assert_allclose(
                action, episode.actions[frames[gap] : frames[gap + 1]].mean(0), atol=1e-6
            )


def test_short_episodes_shrink_the_far_gap_or_give_no_window(shards):
    windows = Windows(shards, np.arange(5), WindowShape(horizon=1, far_gap=10), with_state=False)
    assert windows.counts.tolist() == [1, 0, 19, 1, 6]
    batch = windows.gather(np.array([20]))
    assert batch.frame.tolist() == [[0, 1, 5]]
    assert batch.state is None


def test_a_spread_does_not_fall_in_with_episode_length(tmp_path):
    windows = Windows(
        stored(build_random_source([10] * 30), tmp_path / "data"),
        np.arange(30),
        WindowShape(),
        with_state=False,
    )
    batch = windows.gather(windows.spread(30))
    assert batch.episode.tolist() == list(range(30))
    assert len(batch.frame.unique()) > 5
    assert windows.spread(1000).tolist() == list(range(300))


@pytest.mark.parametrize("stride", [1, 3])
def test_the_reward_unit_comes_from_all_training_rewards(tmp_path, stride):
    source = build_random_source([4000] * 4)
    rewards = np.zeros((4, 3999), "f4")
    rewards[1, 1234], rewards[3] = 0.9, 100
    source.items = [replace(e, reward=r) for e, r in zip(source.items, rewards, strict=True)]
    shards = stored(source, tmp_path / "data")
    model = WorldModel(shards.spec, Architecture(patch_size=8, head={"kind": "reward"}))
    model.fit_input_scales(sample_for_scaling(shards, np.arange(3), stride))
    # The one reward of the three training episodes lies in `stride` of their windows.
    assert model.head.unit.item() == pytest.approx(0.9 * (stride / (3 * (4000 - stride))) ** 0.5)
