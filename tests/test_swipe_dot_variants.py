import numpy as np
import pytest
from scipy.sparse.csgraph import dijkstra

import truejepa
from truejepa.envs import wall
from truejepa.envs.play import EpisodeRunner, parse_env_uri
from truejepa.envs.swipe_dot import SwipeDotWorld
from truejepa.errors import ConfigError

ENV, DATA = "kinematic://swipe-dot?image_size=16", "synthetic-dynamic://swipe-dot?image_size=16"


def is_in_wall(points):
    x, y = np.moveaxis(points, -1, 0)
    return (abs(x - 0.5) < 1 / 32 - 1e-7) & (abs(y - 17 / 64) > 7 / 64 + 1e-7)


def test_shortest_paths_are_those_of_a_search_over_a_grid():
    grid = np.stack(np.meshgrid(*[np.arange(0, 65, 2) / 64] * 2), axis=-1).reshape(-1, 2)
    grid = grid[~is_in_wall(grid)]
    gaps = np.linalg.norm(grid[:, None] - grid, axis=-1)
    first, second = np.nonzero(gaps < 0.17)
    along = grid[first, None] + np.linspace(0, 1, 21)[:, None] * (grid[second] - grid[first])[:, None]
    edges = np.zeros_like(gaps)
    edges[first, second] = gaps[first, second] * ~is_in_wall(along).any(axis=1)
    starts, goals = np.random.default_rng(0).integers(len(grid), size=(2, 60))
    searched = dijkstra(edges, indices=starts)[np.arange(60), goals]
    np.testing.assert_allclose(wall.compute_shortest_paths(grid[starts], grid[goals]), searched, rtol=0.01)


@pytest.mark.parametrize(
    ("start", "action", "end", "covered"),
    [
        ((0.4, 0.8), (1, 0), (30 / 64, 0.8), 30 / 64 - 0.4),
        ((34 / 64 + 0.03, 0.6), (-0.3, 0.4), (34 / 64, 0.68), 0.05 + 0.04),
        ((30 / 64, 0.5), (0, -1), (30 / 64, 0.3), 0.2),
        ((0.4, 0.25), (1, 0), (0.6, 0.25), 0.2),
        ((0.5, 0.3), (0, 1), (0.5, 24 / 64), 24 / 64 - 0.3),
    ],
)
def test_the_dot_stops_at_the_wall_and_slides_along_it(start, action, end, covered):
    position = np.array([start], np.float32)
    moved = SwipeDotWorld(wall=True, step_scale=0.2).move(position, np.array([action], np.float32), position)
    assert [*moved[0][0], moved[1][0]] == pytest.approx([*end, covered], abs=1e-6)


def test_no_path_beats_the_shortest_and_rooms_differ():
    with EpisodeRunner(
        parse_env_uri(f"{ENV}&wall=true&anywhere=true&step_scale=0.6&tolerance=0.2"), 1000
    ) as world:
        played = world.play(world.build_random_policy(0), seed=0, with_states=True)
    states, arrived = played["states"], played["success"] > 0
    assert ((states[:, 0, 0] < 0.5) != (played["goal"][:, 0] < 0.5)).all()
    assert not is_in_wall(states).any()
    assert arrived.sum() > 100
    assert (played["path_length"] >= played["shortest_path"] - 1e-6)[arrived].all()


def test_stored_episodes_follow_the_stated_dynamics():
    episode = truejepa.load_episodes(f"{DATA}&inertia=0.5&turn=90&step_scale=0.01&steps=8")[0]
    moves, (x, y) = np.diff(episode.state, axis=0), episode.actions.T
    carried = 0.5 * np.vstack([[0, 0], moves[:-1]])
    np.testing.assert_allclose(moves, 0.01 * np.stack([-y, x], axis=1) + carried, atol=1e-6)


def test_a_third_of_a_turn_of_hue_swaps_the_colours():
    plain, turned = (
        truejepa.load_episodes(f"{DATA}&hue={hue}&steps=2")[0].streams["view"] for hue in (0, 120)
    )
    np.testing.assert_array_equal(turned, np.roll(plain, 1, axis=1))


def test_under_inertia_passing_through_the_goal_is_no_success():
    env = truejepa.make_env(f"{ENV}&inertia=0.01&step_scale=1")
    env.reset(seed=0)
    assert not env.step(0.82 - env.state())[2]
    assert env.step(np.zeros(2))[2]


def test_a_blackout_hides_the_dot_but_not_the_goal():
    env = truejepa.make_env(f"{ENV}&blackout=3&anywhere=true&tolerance=0.001")
    observation, info = env.reset(seed=0)
    seen = []
    for _ in range(4):
        seen.append((observation.any(), info["goal_observation"].any()))
        observation, reward, terminated, truncated, info = env.step((env.batch.goals[0] - env.state()) / 0.12)
        assert (reward, terminated, truncated) == (len(seen) == 4, len(seen) == 4, False)
    assert seen == [(True, True)] + [(False, True)] * 3


@pytest.mark.parametrize("query", ["inertia=1", "wall=true&tolerance=0.5", "blackout=-1", "hue=400"])
def test_impossible_variants_are_refused(query):
    with pytest.raises(ConfigError, match="Bad value"):
        truejepa.make_env(f"{ENV}&{query}")
