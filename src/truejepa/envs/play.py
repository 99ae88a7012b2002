"""Episodes of any policy in any live env, played in batches."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from truejepa.envs.lockstep import to_uint8
from truejepa.envs.pixels import GymTask
from truejepa.envs.swipe_dot import SwipeDotTask
from truejepa.envs.task import FIRST_TRAINING_SEED, LiveTask, Outcomes
from truejepa.envs.uri import parse_uri
from truejepa.episode import MAX_EPISODES, Episode
from truejepa.errors import ConfigError
from truejepa.progress import track
from truejepa.stats.sampling import derive_seed

LIVE_TASKS = SwipeDotTask, GymTask
Policy = Callable[[np.ndarray, dict[str, Any]], Any]
"""Observations, float32 `(B, 1, 3, H, W)`, and an `info` to actions: whole numbers `(B,)` or floats `(B, A)`.

`info` has `step`, which is 0 when a new batch of episodes begins; `running` `(B,)`, which is False for
those that have ended; and `goal_observation` or `native`, the env's own observations, where it has them.
"""


def parse_env_uri(uri: str) -> LiveTask:
    if not isinstance(uri, str):
        raise ConfigError("Name the env by its URI, such as gym://CartPole-v1.")
    return parse_uri(uri, *LIVE_TASKS)


def is_live_task(uri: str) -> bool:
    return any(kind.matches_address(uri.partition("?")[0]) for kind in LIVE_TASKS)


def derive_training_seed(*entropy: int) -> int:
    return FIRST_TRAINING_SEED + derive_seed(*entropy) % (FIRST_TRAINING_SEED // 2)


@dataclass(frozen=True)
class _Step:
    observations: np.ndarray
    info: dict[str, Any]
    state: Any
    actions: Any = None
    rewards: Any = None
    running: Any = None
    """Which episodes took these actions."""
    terminated: Any = None


class EpisodeRunner(AbstractContextManager):
    """A live env that stays open, since some take longer to start than to play."""

    def __init__(self, task: LiveTask, episodes: int) -> None:
        if not 1 <= episodes <= MAX_EPISODES:
            raise ConfigError(f"Play from 1 to {MAX_EPISODES:,} episodes, not {episodes:,}.")
        self.task, self.episodes = task, episodes
        batches = math.ceil(episodes / task.largest_batch)
        self.env = task.build_vector_env(math.ceil(episodes / batches))

    def __exit__(self, *_: object) -> None:
        self.env.close()

    def random_policy(self, seed: int) -> Policy:
        space = copy.deepcopy(self.env.action_space)
        space.seed(seed)
        return lambda *_: space.sample()

    def play(
        self, policy: Policy, seed: int, *, with_states: bool = False, ending: Policy | None = None
    ) -> Outcomes:
        """`with_states` adds the first batch's `states` `(B, steps + 1, S)`.

        `ending` is shown the last observations as a policy would be, and what it returns is an outcome.
        """
        seed, batches, states = self.task.derive_episode_seed(seed), [], []
        for first in track(self._firsts, "Playing batches of episodes", len(self._firsts)):
            returns, steps = np.zeros((2, self.env.num_envs))
            for step in self._iterate_steps(policy, seed + first):
                if step.running is not None:
                    returns, steps = returns + step.rewards * step.running, steps + step.running
                if with_states and not first:
                    states.append(step.state)
            last = {"ending": ending(step.observations, step.info)} if ending else {}
            batches.append({"return": returns, "steps": steps, **self.env.outcomes(), **last})
        outcomes = {name: np.concatenate([b[name] for b in batches])[: self.episodes] for name in batches[0]}
        return outcomes | ({"states": np.stack(states, axis=1)} if with_states else {})

    def record(self, policy: Policy, seed: int, group: str, name: str = "episode") -> Iterator[Episode]:
        """Episodes to train on. Discrete actions are stored one-hot."""
        space = self.env.single_action_space
        for first in self._firsts:
            frames: list[list[np.ndarray]] = [[] for _ in range(self.env.num_envs)]
            steps = []
            for step in self._iterate_steps(policy, seed + first):
                for index in range(len(frames)) if step.running is None else np.flatnonzero(step.running):
                    frames[index].append(to_uint8(step.observations[index, 0]))
                steps.append((step.state, step.actions, step.rewards, step.terminated))
            states, actions, rewards, terminated = zip(*steps, strict=True)
            taken, earned = np.stack(actions[1:], axis=1), np.stack(rewards[1:], axis=1).astype(np.float32)
            taken = (np.eye(space.n)[taken] if isinstance(space, Discrete) else taken).astype(np.float32)
            for index, seen in enumerate(frames[: self.episodes - first]):
                yield Episode(
                    id=f"{name}_{first + index:06d}",
                    group=group,
                    streams={"view": np.stack(seen)},
                    actions=taken[index, : len(seen) - 1],
                    state=None if states[0] is None else np.stack([s[index] for s in states[: len(seen)]]),
                    reward=earned[index, : len(seen) - 1],
                    terminated=bool(terminated[len(seen) - 1][index]),
                )

    @property
    def _firsts(self) -> range:
        return range(0, self.episodes, self.env.num_envs)

    def _iterate_steps(self, policy: Policy, seed: int) -> Iterator[_Step]:
        observations, info = self.env.reset(seed=seed)
        running, count = np.ones(self.env.num_envs, bool), 0
        yield _Step(observations, info, self.env.state())
        while running.any():
            actions = self._check_actions(
                policy(observations, info | {"step": count, "running": running.copy()})
            )
            observations, rewards, terminated, truncated, news = self.env.step(actions)
            info = info | news
            yield _Step(observations, info, self.env.state(), actions, rewards, running, terminated)
            running, count = running & ~(terminated | truncated), count + 1

    def _check_actions(self, given: Any) -> np.ndarray:
        actions, space = np.asarray(given), self.env.single_action_space
        shape = self.env.action_space.shape
        if isinstance(space, Discrete):
            expected = f"whole numbers from 0 to {space.n - 1}"
            is_valid = actions.dtype.kind in "iub" and ((actions >= 0) & (actions < space.n)).all()
        else:
            expected, is_valid = "finite numbers", actions.dtype.kind in "iuf" and np.isfinite(actions).all()
        if actions.shape != shape or not is_valid:
            raise ConfigError(
                f"The policy returned {actions.dtype} {actions.shape}, "
                f"{np.array2string(actions.ravel(), threshold=6)}. "
                f"Make it return {expected} of shape {shape}, a row for each episode of the batch."
            )
        return actions.astype(int) if isinstance(space, Discrete) else actions
