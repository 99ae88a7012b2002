"""Episodes of a Gymnasium env under random actions."""

from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import Self

from pydantic import Field, model_validator

from truejepa.data.simulated.limits import check_size
from truejepa.envs.pixels import GymTask, PixelEnv
from truejepa.envs.play import EpisodeRunner, derive_training_seed
from truejepa.episode import MAX_EPISODES, DataSpec, Episode


class GymSource(GymTask):
    seed: int = Field(default=0, ge=0, lt=2**32)
    n_episodes: int = Field(default=100, ge=1, le=MAX_EPISODES)

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        check_size(self.n_episodes, self.max_steps, 3 * self.image_size**2)
        return self

    @property
    def task(self) -> GymTask:
        return GymTask(**self.model_dump(include=set(GymTask.model_fields)))

    @property
    def spec(self) -> DataSpec:
        return self._spec_and_fingerprint[0]

    @property
    def identity(self) -> str:
        return f"{self.uri} {self._spec_and_fingerprint[1]}"

    def __len__(self) -> int:
        return self.n_episodes

    def iterate_episodes(self) -> Iterator[Episode]:
        with EpisodeRunner(self.task, self.n_episodes) as runner:
            yield from runner.record(
                runner.build_random_policy(self.seed), derive_training_seed(self.seed), self.id
            )

    @cached_property
    def _spec_and_fingerprint(self) -> tuple[DataSpec, str]:
        with closing(PixelEnv(self.task)) as env:
            return env.data_spec, env.compute_fingerprint()
