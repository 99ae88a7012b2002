"""Gymnasium envs as sources and as worlds, and agents that seek reward in them."""

import sys

import gymnasium
import numpy as np
import pytest
import torch
import toy_envs
from gymnasium.wrappers import ClipReward
from support import CHECKPOINT, read_report

import truejepa
from truejepa.data.sources import preview_source
from truejepa.data.windows import Windows, WindowShape
from truejepa.errors import ConfigError
from truejepa.models.architecture import RewardHeadConfig
from truejepa.models.checkpoint import Checkpoint, hash_weights
from truejepa.models.heads import RewardHead
from truejepa.protocols.session import TrainingSession
from truejepa.signals import Stopped

CORRIDOR = "gym://Corridor-v0?image_size=20"
ONLINE = [
    "experiment=gym",
    f"data.source={CORRIDOR}&n_episodes=40",
    "model.patch_size=10",
    "data.window.horizon=1",
    "protocol.rounds=2",
    "protocol.episodes=4",
    "evaluator=[closed_loop]",
]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_stored_episodes_replay_in_the_env_itself():
    episodes = truejepa.load_episodes(f"{CORRIDOR}&n_episodes=25&env.sees=cell")
    assert (episodes.spec.action.discrete, episodes.spec.state_axes) == (True, ("observation_0",))
    assert {episode.terminated for episode in episodes} == {True, False}
    env = toy_envs.Corridor(sees="cell")
    for episode in episodes:
        env.cell = int(episode.state[0, 0])
        for step, action in enumerate(episode.actions):
            np.testing.assert_array_equal(episode.streams["view"][step], env.render().transpose(2, 0, 1))
            cell, reward, terminated, *_ = env.step(action.argmax() - 1)
            assert (cell, reward) == (episode.state[step + 1], episode.reward[step])
        assert terminated == episode.terminated
        assert terminated or episode.frames == 13


def test_windows_sum_rewards_and_mark_only_true_ends():
    shards = truejepa.load_episodes(f"{CORRIDOR}&n_episodes=25")
    windows = Windows(shards, np.arange(25), WindowShape(horizon=1, stride=2), with_state=False)
    batch = windows.gather(np.arange(len(windows)))
    assert not batch.terminal[:, 0].any()
    assert batch.terminal[:, 1].any()
    assert batch.reward[:, 0].tolist() == [9 if ends else -2 for ends in batch.terminal[:, 1]]


@pytest.mark.parametrize(
    ("query", "brightest"),
    [
        ("env.sees=picture", [255, 128, 0]),
        ("env.sees=grey", [128] * 3),
        ("env.sees=planes", [255, 128, 0]),
        ("env.sees=both", [255, 128, 0]),
        ("env.sees=both&pixels=depth", [128] * 3),
        ("env.sees=grey&pixels=render", [255, 128, 0]),
    ],
)
def test_pixels_are_found(query, brightest):
    observation, _ = truejepa.make_env(f"{CORRIDOR}&{query}").reset(seed=0)
    assert (255 * observation.max(axis=(0, 2, 3))).round().tolist() == brightest


def test_a_wrapper_in_the_registration_is_part_of_the_source(monkeypatch):
    before, clipped = preview_source(CORRIDOR).identity, ClipReward.wrapper_spec(min_reward=0, max_reward=1)
    monkeypatch.setattr(gymnasium.spec("Corridor-v0"), "additional_wrappers", (clipped,))
    assert preview_source(CORRIDOR).identity != before


def test_an_end_on_the_last_step_is_still_an_end():
    env = truejepa.make_env(f"{CORRIDOR}&env.max_episode_steps=1", render_mode="rgb_array")
    env.reset(seed=0)
    env.unwrapped.cell = toy_envs.CELLS - 1
    assert env.render_mode == "rgb_array"
    assert env.step(2)[2:4] == (True, True)


def test_an_env_that_changes_is_not_read_from_the_cache(monkeypatch):
    before = preview_source(CORRIDOR).identity
    monkeypatch.setattr(toy_envs.gymnasium.spec("Corridor-v0"), "kwargs", {"prize": 3})
    assert preview_source(CORRIDOR).identity != before


@pytest.mark.parametrize(
    ("query", "right", "scale"),
    [("", [2], 1), ("&env.actions=box", [[9.0]], 1), ("&repeat=3&reward_scale=0.5", [2], 0.5)],
)
def test_any_callable_is_scored(query, right, scale):
    starts = []

    def policy(observations, info):
        starts.extend(cell[0] for cell in info["native"] if info["step"] == 0)
        return right * len(observations)

    scores = truejepa.score_policy(policy, f"{CORRIDOR}&env.sees=cell{query}", episodes=45)
    ours, random = scores.metrics["return"], scores.controls["random_actions"]["return"]
    assert (ours.value, ours.sample_size) == (pytest.approx(scale * (10 - 4 + np.mean(starts))), 45)
    assert random.confidence_interval[1] < ours.confidence_interval[0]


@pytest.mark.parametrize("actions", [[0], [0, 3], [0.0, 1.0], None])
def test_a_policy_that_returns_no_actions_is_told_what_to_return(actions):
    with pytest.raises(ConfigError, match=r"whole numbers from 0 to 2 of shape \(2,\)"):
        truejepa.score_policy(lambda *_: actions, CORRIDOR, episodes=2)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gym://Blind-v0", "has no pixels"),
        (f"{CORRIDOR}&env.actions=buttons", "action space MultiBinary(2)"),
        (f"{CORRIDOR}&env.actions=unbounded", "bounded Box"),
        (f"{CORRIDOR}&pixels=screen", "Choose from auto, render"),
        (f"{CORRIDOR}&env.colour=red", "unexpected keyword argument 'colour'"),
        ("gym://VizdoomBasic-v1?env.vizdoom_path=program", "may name a file or a command"),
        (f"{CORRIDOR}&env.sees=../elsewhere", "may name a file or a command"),
        (f"{CORRIDOR}&env.sees=nothing", "KeyError('nothing')"),
        ("gym://Corridoor-v0", "env_modules"),
        ("gym://antigravity:Corridor-v0", "A URI imports nothing"),
        ("gym://VizdoomBasic-v1", "pip install '.[vizdoom]'"),
        ("gym://MiniGrid-Empty-5x5-v0", "pip install '.[gymnasium]'"),
        ("synthetic-dynamic://swipe-dot", "needs a gym:// source"),
    ],
)
def test_an_env_that_cannot_be_used_is_refused_before_training(
    cli, run_expecting_error, tmp_path, monkeypatch, source, message
):
    for module in "vizdoom.gymnasium_wrapper", "minigrid":
        monkeypatch.setitem(sys.modules, module, None)
    assert message in run_expecting_error(
        cli.train, tmp_path / "run", "experiment=gym", f"data.source={source}"
    )
    assert not list(tmp_path.glob("run/*"))


def test_episodes_that_train_have_other_seeds_than_any_that_are_scored(
    cli, run_expecting_error, tmp_path, monkeypatch
):
    seeds, reset = [], toy_envs.Corridor.reset
    monkeypatch.setenv("TRUEJEPA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        toy_envs.Corridor,
        "reset",
        lambda env, seed=None, options=None: seeds.append(seed) or reset(env, seed=seed),
    )
    cli.train(tmp_path, *ONLINE)
    trained_on, scored = seeds[:48], seeds[48:]
    assert scored == [0, 1, 2, 3, 4] * 2
    assert len(set(trained_on)) == 48
    assert 2**30 <= min(trained_on) <= max(trained_on) < 2**31
    seeds.clear()
    for seed in 0, 1, 2:
        truejepa.score_policy(lambda pictures, _: np.zeros(len(pictures), int), CORRIDOR, 5, seed)
    assert len(set(seeds)) == 15
    assert max(seeds) < 2**30
    collected = f"ckpt_path={tmp_path}", f"data.source={tmp_path}/collected/round_2"
    assert "No episode is left to score" in run_expecting_error(cli.eval, tmp_path / "eval", *collected)


def test_new_episodes_of_a_discrete_env_are_scored_though_they_repeat_old_frames(cli, tmp_path):
    run = cli.train(tmp_path / "run", *ONLINE, "protocol.rounds=0")
    other, met = f"{CORRIDOR}&n_episodes=40&seed=1", set(Checkpoint(run).run.seen.digests)
    again = cli.eval(tmp_path / "eval", f"ckpt_path={run}", f"data.source={other}", "evaluator=[]")
    new = [entry.id for entry in truejepa.load_episodes(other).entries if entry.digest not in met]
    assert list(read_report(again).provenance.split.held_out_episodes) == new


def test_episodes_that_are_all_alike_are_refused_before_training(cli, run_expecting_error, tmp_path):
    short = f"data.source={CORRIDOR}&max_steps=1"
    assert "repeats footage that trains" in run_expecting_error(cli.train, tmp_path, *ONLINE, short)
    assert not (tmp_path / CHECKPOINT).exists()


def test_an_agent_learns_to_leave_the_corridor(cli, tmp_path):
    run = cli.train(tmp_path, *ONLINE, "trainer.max_steps=150", "evaluator.closed_loop.episodes=20")
    # It takes from 1 to 4 steps before the last.
    assert read_report(run).metrics["return"].value > 6.5
    assert list(Checkpoint(run).curves["collected/return"]) == [100, 150]
    again = cli.eval(tmp_path / "again", f"ckpt_path={run}", "evaluator.closed_loop.episodes=20")
    assert read_report(again).metrics["return"].value == read_report(run).metrics["return"].value
    assert "samples=32" in read_report(again).provenance.evaluators[2]
    assert (
        truejepa.score_policy(truejepa.Agent(truejepa.load_model(run)), CORRIDOR, 5).metrics["return"].value
        >= 6
    )


def test_a_stopped_online_run_ends_with_the_same_weights(cli, run_expecting_error, tmp_path, monkeypatch):
    whole, fit = cli.train(tmp_path / "whole", *ONLINE), TrainingSession.fit

    def stopping(session, *arguments):
        if session.steps == 8:
            raise Stopped(2)
        fit(session, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingSession, "fit", stopping)
        assert "Stopped" in run_expecting_error(cli.train, tmp_path / "cut", *ONLINE)
    assert Checkpoint(tmp_path / "cut").training.steps == 8
    assert "planner.samples was 32" in run_expecting_error(
        cli.train, tmp_path / "cut", *ONLINE, "planner.samples=8"
    )
    resumed = cli.train(tmp_path / "cut", *ONLINE)
    assert hash_weights(truejepa.load_model(resumed / CHECKPOINT)) == hash_weights(truejepa.load_model(whole))


def test_returns_are_discounted_up_to_an_end():
    head, rewards = RewardHead(RewardHeadConfig(discount=0.5), 4, 2), torch.tensor([[1.0, 2, 4]] * 2)
    returns = head.returns(rewards, torch.tensor([[0.0, 0, 0], [0, 1, 0]]), torch.tensor([16.0, 16]))
    assert returns.tolist() == [[5, 8, 12], [2, 2, 12]]


@pytest.mark.parametrize(
    ("source", "actions", "state"),
    [
        ("CartPole-v1?", 2, 4),
        ("Pendulum-v1?", 1, 3),
        ("MiniGrid-Empty-5x5-v0?", 7, 0),
        ("VizdoomBasic-v1?env.frame_skip=100&", 4, 0),
    ],
)
def test_the_real_suites_give_the_same_episodes_twice(source, actions, state, monkeypatch, tmp_path):
    built = []
    for cache in "first", "second":
        monkeypatch.setenv("TRUEJEPA_CACHE", str(tmp_path / cache))
        built.append(truejepa.load_episodes(f"gym://{source}n_episodes=2&max_steps=4"))
    assert built[0].sha256 == built[1].sha256
    assert (built[0].spec.action.dim, len(built[0].spec.state_axes)) == (actions, state)
    assert all(frame.std() > 5 for episode in built[0] for frame in episode.streams["view"])
