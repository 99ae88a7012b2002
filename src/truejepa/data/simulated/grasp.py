"""Grasp episodes under an open-loop script, from recording sessions of unequal size."""

import itertools
from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from truejepa.data.simulated.limits import check_size, list_render_chunks
from truejepa.envs.grasp.env import GraspTask
from truejepa.envs.grasp.physics import ACTION_SPEC, RATE, STATE_AXES, Pose, move_pose
from truejepa.envs.grasp.scene import Objects, concatenate_batches, select_from_batch
from truejepa.envs.grasp.world import FINGERS, GraspWorld
from truejepa.episode import MAX_EPISODES, DataSpec, Episode, StreamSpec

# About what an import would calibrate for this sensor without markers.
THRESHOLD = 16.0
# Session numbers are offset by the seed, so that sessions of different seeds never share a group.
MAX_SESSIONS = 1000
LONG_STEPS = 40 * RATE
STEPS_IN_LOCKSTEP = 2**13
GOLDEN_RATIO = (1 + 5**0.5) / 2


class GraspSource(GraspWorld):
    address: ClassVar[str] = "synthetic-tactile://grasp"

    seed: int = Field(default=0, ge=0, lt=2**32)
    n_episodes: int = Field(default=8, ge=1, le=MAX_EPISODES)
    steps: int = Field(default=64, ge=1, le=100_000)
    sessions: int = Field(default=4, ge=1, le=MAX_SESSIONS)
    long_episodes: int = Field(default=0, ge=0, le=1000, description="the first episodes, of 40 s each")

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        check_size(self.n_episodes, self.steps, 9 * self.image_size**2)
        check_size(self.long_episodes, LONG_STEPS * bool(self.long_episodes), 9 * self.image_size**2)
        return self

    @property
    def spec(self) -> DataSpec:
        shape = (3, self.image_size, self.image_size)
        pad = StreamSpec(kind="tactile", shape=shape, rate=RATE, threshold=THRESHOLD)
        return DataSpec(
            streams={
                "view": StreamSpec(kind="camera", shape=shape, rate=RATE),
                **dict.fromkeys(FINGERS, pad),
            },
            action=ACTION_SPEC,
            state_axes=STATE_AXES,
            has_contact=True,
            env=GraspTask(**self.model_dump(include=set(GraspWorld.model_fields))).uri,
        )

    def __len__(self) -> int:
        return self.n_episodes

    def iterate_episodes(self) -> Iterator[Episode]:
        for steps, run in itertools.groupby(range(self.n_episodes), key=self._get_step_count):
            indices, size = list(run), max(1, STEPS_IN_LOCKSTEP // steps)
            for first in range(0, len(indices), size):
                yield from self._simulate_episodes(indices[first : first + size], steps)

    def _get_step_count(self, index: int) -> int:
        return LONG_STEPS if index < self.long_episodes else self.steps

    def _get_session_index(self, index: int) -> int:
        """Each session gets one of the first episodes. The rest are spread about 1:3 from first to last."""
        if index < self.sessions:
            return index
        return int(self.sessions * (np.sqrt(1 + 8 * (index * GOLDEN_RATIO % 1)) - 1) / 2)

    def _simulate_episodes(self, indices: list[int], steps: int) -> Iterator[Episode]:
        # A generator for each episode, so that none depends on how many others there are.
        rngs = [np.random.default_rng([self.seed, 1, index]) for index in indices]
        objects = concatenate_batches([Objects.draw(rng) for rng in rngs])
        poses = [concatenate_batches([Pose.draw(rng) for rng in rngs])]
        actions = np.stack([generate_scripted_actions(steps, rng) for rng in rngs])
        for action in actions.swapaxes(0, 1):
            poses.append(move_pose(poses[-1], objects, action))
        paths = Pose(*(np.stack(field, axis=1) for field in zip(*poses, strict=True)))
        for row, (index, rng) in enumerate(zip(indices, rngs, strict=True)):
            session, path, grasped_object = (
                self._get_session_index(index),
                select_from_batch(paths, row),
                select_from_batch(objects, [row]),
            )
            appearance = self.sample_appearance(self.seed, session)
            chunks = list_render_chunks(steps + 1, self.image_size)
            sensed = [
                self.render_sensors(select_from_batch(path, frames), grasped_object, appearance, rng)
                for frames in chunks
            ]
            yield Episode(
                id=f"episode_{index:06d}",
                group=f"session_{MAX_SESSIONS * self.seed + session:02d}",
                streams={
                    name: np.concatenate([s.streams[name] for s in sensed]) for name in sensed[0].streams
                },
                actions=actions[row],
                state=path.state(grasped_object),
                contact=np.concatenate([s.contact.mean(axis=(2, 3), dtype=np.float32) for s in sensed]),
                references={name: images[0] for name, images in self.render_references(appearance).items()},
            )


def generate_scripted_actions(steps: int, rng: np.random.Generator) -> np.ndarray:
    """Repeat move, close, slide and release. The script is open-loop, so its timing leaks no contact."""
    phases: list[np.ndarray] = []
    scripted = 0
    while scripted < steps:
        for (shortest, longest), action in [
            ((1, 5), (rng.uniform(-0.5, 0.5), rng.uniform(-1, 1), 0)),
            ((5, 10), (0, rng.uniform(-0.2, 0.2), -rng.uniform(0.6, 1))),
            ((2, 7), (rng.uniform(-0.3, 0.3), rng.uniform(-1, 1), -rng.uniform(0, 0.3))),
            ((3, 7), (0, 0, rng.uniform(0.6, 1))),
        ]:
            phases.append(np.repeat([action], rng.integers(shortest, longest + 1), axis=0))
            scripted += len(phases[-1])
    return np.clip(np.concatenate(phases)[:steps] + rng.normal(0, 0.1, (steps, 3)), -1, 1).astype(np.float32)
