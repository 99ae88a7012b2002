import random

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

import truejepa
from truejepa.data.simulated.swipe_dot import SwipeDotSource
from truejepa.envs.swipe_dot import SwipeDotVectorEnv, SwipeDotWorld
from truejepa.errors import ConfigError

SOURCE = "synthetic-dynamic://swipe-dot"


def test_the_default_uri_gives_the_published_episodes():
    episodes = truejepa.load_episodes(f"{SOURCE}?seed=0&n_episodes=8&steps=64&image_size=48")
    assert len(episodes) == 8
    assert episodes[0].streams["view"].shape == (65, 3, 48, 48)
    np.testing.assert_allclose(episodes[0].state[0], [0.5958732, 0.3388507], atol=1e-7)
    np.testing.assert_allclose(episodes[0].actions[0], [-0.0074868, 0.5364436], atol=1e-7)
    np.testing.assert_allclose(episodes[-1].state[-1], [0.8181202, 0.0709268], atol=1e-7)
    assert not episodes.spec.exportable
    assert episodes.directory == truejepa.load_episodes(SOURCE).directory


def test_states_follow_the_actions():
    for episode in truejepa.load_episodes(f"{SOURCE}?step_scale=0.3&image_size=8"):
        expected = np.clip(episode.state[:-1] + 0.3 * episode.actions, 0, 1)
        np.testing.assert_allclose(episode.state[1:], expected, atol=1e-6)


@pytest.mark.parametrize("distractors", [0, 3])
def test_the_renderer_matches_the_formula(distractors):
    position, size, sigma = np.array([0.3, 0.8]), 20, 0.1
    x, y = np.meshgrid(np.linspace(0, 1, size), np.linspace(0, 1, size))

    def dot(centre):
        return np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / (2 * sigma**2))

    b = dot(position)
    d = np.max([0 * b, *map(dot, np.random.default_rng(5).uniform(size=(distractors, 2)))], axis=0)
    m = np.maximum(b, d)
    world = SwipeDotWorld(image_size=size, sigma=sigma, distractors=distractors)
    image = world.render(position[None], np.random.default_rng(5))[0]
    np.testing.assert_allclose(image, [m, 0.35 + 0.65 * b - 0.35 * d * (1 - b), 1 - 0.55 * m], atol=1e-6)


def test_distractors_change_pixels_and_nothing_else():
    plain, cluttered = (truejepa.load_episodes(f"{SOURCE}?distractors={count}")[-1] for count in (0, 3))
    np.testing.assert_array_equal(plain.state, cluttered.state)
    np.testing.assert_array_equal(plain.actions, cluttered.actions)
    extra = cluttered.streams["view"][:, 0].astype(int) - plain.streams["view"][:, 0]
    assert extra.max(axis=(1, 2)).min() > 100
    assert len({frame.argmax() for frame in extra}) > 50


def test_generating_leaves_global_random_state_alone():
    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = state()
    list(SwipeDotSource(distractors=2).iterate_episodes())
    assert state() == before


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ("episodes=3", "'episodes'"),
        ("seed=1&seed=2", "'seed' is repeated"),
        ("steps=0", "steps"),
        ("seed=", "seed"),
        ("sigma=nan", "sigma"),
        ("n_episodes=2.5", "n_episodes"),
        ("distractors=-1", "distractors"),
        ("n_episodes=200000&steps=1000", "128 GiB"),
    ],
)
def test_a_bad_key_is_named(query, named):
    with pytest.raises(ConfigError, match=named):
        truejepa.load_episodes(f"{SOURCE}?{query}")


def test_an_unknown_address_gets_the_known_one():
    with pytest.raises(ConfigError, match=f"Use {SOURCE}"):
        truejepa.load_episodes("synthetic://swipe-dot")


@given(seed=st.integers(0, 2**32 - 1), sigma=st.floats(0.001, 1), distractors=st.integers(0, 64))
def test_a_uri_round_trips(seed, sigma, distractors):
    source = SwipeDotSource(seed=seed, sigma=sigma, distractors=distractors)
    assert SwipeDotSource.from_uri(source.uri) == source


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("query", ["", "?distractors=3&anywhere=true"])
def test_the_env_passes_the_gymnasium_checker(query):
    env = truejepa.make_env(f"kinematic://swipe-dot{query}")
    check_env(env)
    assert env.reset(seed=0)[0].shape == (1, 3, 48, 48)


def test_success_is_judged_on_true_state():
    env = truejepa.make_env("kinematic://swipe-dot")
    env.reset(seed=3)
    assert ((env.state() >= 0.12) & (env.state() <= 0.42)).all()
    while np.linalg.norm(env.state() - 0.82) >= 0.08:
        assert not env.succeeded()
        _, reward, terminated, truncated, _ = env.step((0.82 - env.state()) / 0.12)
    assert (env.succeeded(), reward, terminated, truncated) == (True, 1, True, False)


def test_an_idle_episode_is_truncated():
    env = truejepa.make_env("kinematic://swipe-dot?max_steps=3")
    env.reset(seed=0)
    assert [env.step(np.zeros(2))[3] for _ in range(3)] == [False, False, True]


def test_a_batch_of_envs_shows_what_the_data_would():
    env = gymnasium.make_vec(truejepa.envs.SWIPE_DOT, num_envs=5, anywhere=True)
    observation, info = env.reset(seed=0)
    assert isinstance(env, SwipeDotVectorEnv)
    with pytest.raises(ConfigError, match="start together"):
        env.reset(options={"reset_mask": np.arange(5) > 0})
    rng = np.random.default_rng()
    np.testing.assert_array_equal(observation[:, 0], SwipeDotSource().render(env.state(), rng))
    np.testing.assert_array_equal(info["goal_observation"][:, 0], SwipeDotSource().render(env.goals, rng))
