"""The live simulator."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict
from pydantic import Field

from truejepa.envs import GRASP
from truejepa.envs.grasp.physics import ACTION_SPEC, Pose, move_pose
from truejepa.envs.grasp.scene import Looks, Objects, concatenate_batches
from truejepa.envs.grasp.world import FINGERS, GraspWorld
from truejepa.envs.lockstep import LockstepEnv, SingleEnv

Observation = dict[str, np.ndarray]


class GraspTask(GraspWorld):
    address: ClassVar[str] = "kinematic://grasp"

    max_steps: int = Field(default=400, ge=1, le=100_000)

    def build_env(self, render_mode: str | None = None) -> gymnasium.Env:
        return gymnasium.make(GRASP, render_mode=render_mode, **self.model_dump()).unwrapped


class GraspVectorEnv(LockstepEnv):
    """Each reset brings new objects and new sessions."""

    def __init__(self, num_envs: int, **task: Any) -> None:
        self.task = GraspTask(**task)
        shape = (1, 3, self.task.image_size, self.task.image_size)
        images = Dict({name: Box(0, 1, shape) for name in ("view", *FINGERS)})
        super().__init__(num_envs, images, Box(-1, 1, (ACTION_SPEC.dim,)))

    def start(self, seed: int | None) -> tuple[Observation, dict[str, Any]]:
        rng, envs = self.np_random, range(self.num_envs)
        self._objects = concatenate_batches([Objects.draw(rng) for _ in envs])
        self._looks = concatenate_batches([Looks.draw(rng, self.task.drift) for _ in envs])
        self._pose = concatenate_batches([Pose.draw(rng) for _ in envs])
        self._steps = 0
        references = {f"reference_{k}": _to_floats(v) for k, v in self.task.references(self._looks).items()}
        return self._observe(), references

    def step(self, actions: np.ndarray) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict]:
        self._pose = move_pose(self._pose, self._objects, np.asarray(actions, np.float32))
        self._steps += 1
        observation, never = self._observe(), np.zeros(self.num_envs, bool)
        is_held = self._contact.max(axis=(2, 3)).min(axis=1)
        return (
            observation,
            is_held.astype(np.float32),
            never,
            never | (self._steps >= self.task.max_steps),
            {},
        )

    def state(self) -> np.ndarray:
        return self._pose.state(self._objects)

    def contact(self) -> np.ndarray:
        return self._contact.copy()

    def _observe(self) -> Observation:
        streams, self._contact = self.task.sense(self._pose, self._objects, self._looks, self.np_random)
        return {name: _to_floats(images)[:, None] for name, images in streams.items()}


class GraspEnv(SingleEnv):
    """The reward is 1 while both fingers touch the object."""

    batched = GraspVectorEnv

    def picture(self, observation: Observation) -> np.ndarray:
        return np.concatenate([observation[name][0] for name in ("view", *FINGERS)], axis=-1)

    def contact(self) -> np.ndarray:
        """bool `(2, H, W)`: where the object truly touches the left pad and the right."""
        return self.batch.contact()[0]


def _to_floats(images: np.ndarray) -> np.ndarray:
    return images / np.float32(255)
