"""Swipe-dot episodes under random actions."""

from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from truejepa.data.simulated.limits import check_size, list_render_chunks
from truejepa.envs import wall
from truejepa.envs.lockstep import to_uint8
from truejepa.envs.swipe_dot import ACTION_SPEC, SwipeDotTask, SwipeDotWorld
from truejepa.episode import MAX_EPISODES, DataSpec, Episode, StreamSpec

STEPS_PER_CHUNK = 2**18


class SwipeDotSource(SwipeDotWorld):
    address: ClassVar[str] = "synthetic-dynamic://swipe-dot"

    seed: int = Field(default=0, ge=0, lt=2**32)
    n_episodes: int = Field(default=8, ge=1, le=MAX_EPISODES)
    steps: int = Field(default=64, ge=1, le=100_000)

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        check_size(self.n_episodes, self.steps, 3 * self.image_size**2)
        return self

    @property
    def spec(self) -> DataSpec:
        live = SwipeDotTask(**self.model_dump(include=set(SwipeDotWorld.model_fields)))
        view = StreamSpec(kind="camera", shape=(3, self.image_size, self.image_size))
        return DataSpec(streams={"view": view}, action=ACTION_SPEC, state_axes=("x", "y"), env=live.uri)

    def __len__(self) -> int:
        return self.n_episodes

    def iterate_episodes(self) -> Iterator[Episode]:
        # Three private generators: distractors change neither starts nor actions.
        starts = np.random.default_rng(self.seed).uniform(0.15, 0.85, (self.n_episodes, 2))
        action_rng = torch.Generator().manual_seed(self.seed)
        clutter_rng = np.random.default_rng([self.seed, 1])
        if self.wall:
            starts = wall.move_outside(starts)
        for index, (actions, state) in enumerate(self._generate_walks(starts, action_rng)):
            view = [
                to_uint8(self.render(state[frames], clutter_rng))
                for frames in list_render_chunks(len(state), self.image_size)
            ]
            yield Episode(f"episode_{index:06d}", "swipe-dot", {"view": np.concatenate(view)}, actions, state)

    def _generate_walks(
        self, starts: np.ndarray, rng: torch.Generator
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each episode's actions and states. Episodes are batched, since a step is mostly overhead."""
        for chunk_starts in np.array_split(
            starts, min(len(starts), len(starts) * self.steps // STEPS_PER_CHUNK + 1)
        ):
            actions = np.stack(
                [torch.empty(self.steps, 2).uniform_(-1, 1, generator=rng) for _ in chunk_starts]
            )
            states = np.empty((len(chunk_starts), self.steps + 1, 2), np.float32)
            states[:, 0] = chunk_starts
            for step in range(self.steps):
                states[:, step + 1], _ = self.move(
                    states[:, step], actions[:, step], states[:, max(0, step - 1)]
                )
            yield from zip(actions, states, strict=True)
