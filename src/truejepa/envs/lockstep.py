"""Many episodes in lockstep, and one at a time from such a batch."""

from abc import abstractmethod
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from truejepa.errors import ConfigError


class LockstepEnv(VectorEnv):
    """All episodes start together. One that has ended keeps its state until the next reset."""

    def __init__(self, num_envs: int, observations: gymnasium.Space, actions: gymnasium.Space) -> None:
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space, self.single_action_space = observations, actions
        self.observation_space = batch_space(observations, num_envs)
        self.action_space = batch_space(actions, num_envs)

    @abstractmethod
    def start(self, seed: int | None) -> tuple[Any, dict[str, Any]]:
        """The first observations, and their `info`."""

    @abstractmethod
    def state(self) -> np.ndarray | None:
        """The true state `(B, S)`, or None if the env has none."""

    def get_outcomes(self) -> dict[str, np.ndarray]:
        """What the env itself reports of each episode so far, such as `success`."""
        return {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if not np.all((options or {}).get("reset_mask", True)):
            raise ConfigError('These episodes start together. Give make_vec vectorization_mode="sync".')
        super().reset(seed=seed)
        return self.start(seed)


class SingleEnv(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012 (Gymnasium's convention)
    batched: ClassVar[type]

    def __init__(self, render_mode: str | None = None, **task: Any) -> None:
        self.render_mode = render_mode
        self.batch = self.batched(1, **task)
        self.observation_space = self.batch.single_observation_space
        self.action_space = self.batch.single_action_space

    @abstractmethod
    def to_image(self, observation: Any) -> np.ndarray:
        """An observation as one image `(3, H, W)` in [0, 1]."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.batch.np_random = self.np_random
        return self._unbatch(*self.batch.reset())

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, reward, terminated, truncated, infos = self.batch.step(np.asarray(action)[None])
        observation, info = self._unbatch(observations, infos)
        return observation, reward.item(), terminated.item(), truncated.item(), info

    def render(self) -> Any:
        return to_uint8(self.to_image(self._observation)).transpose(1, 2, 0) if self.render_mode else None

    def state(self) -> np.ndarray:
        return self.batch.state()[0]

    def _unbatch(self, observations: Any, infos: dict[str, np.ndarray]) -> tuple[Any, dict[str, Any]]:
        [self._observation] = iterate(self.batch.observation_space, observations)
        return self._observation, {key: values[0] for key, values in infos.items()}


def to_uint8(images: np.ndarray) -> np.ndarray:
    return np.rint(images * 255).astype(np.uint8)
