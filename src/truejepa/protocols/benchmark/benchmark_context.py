"""The tasks of a benchmark, and the agents and worlds that its studies share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from filelock import FileLock
from pydantic import Field, model_validator

from truejepa.data.sources import preview_source
from truejepa.envs.play import EpisodeRunner, Policy, derive_training_seed, parse_env_uri
from truejepa.envs.task import LiveTask, Outcomes
from truejepa.errors import ConfigError, TrueJepaError
from truejepa.frozen_model import FrozenModel
from truejepa.losses.base import Objective
from truejepa.metrics.agent import normalized_score
from truejepa.models.world_model import WorldModel
from truejepa.planning.agent import get_planning_error
from truejepa.protocols.experiment_config import ExperimentConfig
from truejepa.protocols.online import Online
from truejepa.protocols.session import TrainingSession
from truejepa.report import STUDIES


class Task(FrozenModel):
    source: str
    random_score: float = Field(description="the return that counts as 0")
    best_score: float = Field(description="the return that counts as 1")
    success: float = Field(default=0.95, description="the score from which an episode is a success")
    suite: Literal["gymnasium", "3d"] = "gymnasium"
    recipe: dict[str, Any] = Field(default_factory=dict, description="changes to the run's config")
    collection: Online = Online()

    @model_validator(mode="after")
    def _check_score_range(self) -> Self:
        if self.best_score <= self.random_score:
            raise ValueError("best_score must be above random_score")
        return self

    def score(self, returns: Any) -> Any:
        return normalized_score(returns, self.random_score, self.best_score)


@dataclass(frozen=True)
class BenchmarkContext:
    """For one training seed. Every agent of every seed meets the same episodes."""

    base: ExperimentConfig
    tasks: Mapping[str, Task]
    seed: int
    episodes: int
    episode_seed: int
    device: torch.device

    def job(self, name: str, changes: Mapping[str, Any] | None = None, variant: str = "") -> ExperimentConfig:
        """A task's recipe, with further `changes` that make it a `variant`."""
        task = self.tasks[name]
        own = {"seed": self.seed, "data": {"source": task.source}}
        job = self.base.rebuilt([task.recipe, changes or {}, own], self.directory("agents", name + variant))
        config = {key: value for key, value in job.config.items() if key != "tasks"}
        online = {"_target_": f"{Online.__module__}.{Online.__name__}", **task.collection.model_dump()}
        return replace(job, config=config | {"protocol": online})

    def directory(self, *names: str) -> Path:
        return self.base.directory.joinpath(STUDIES, *names, f"seed_{self.seed}")

    def trained(
        self, name: str, changes: Mapping[str, Any] | None = None, variant: str = ""
    ) -> TrainingSession:
        """The first study that asks trains it, and later ones find its checkpoint."""
        job = self.job(name, changes, variant)
        with FileLock(job.directory.with_suffix(".lock")):
            return self.tasks[name].collection.train(job, self.device)

    def live(self, name: str) -> LiveTask:
        if (uri := preview_source(self.tasks[name].source).spec.env) is None:
            raise ConfigError("Its data has no live env. Give a swipe-dot or gym:// source.")
        return parse_env_uri(uri).as_reported()

    def world(self, task: LiveTask) -> EpisodeRunner:
        return EpisodeRunner(task, self.episodes)

    def play(self, world: EpisodeRunner, policy: Policy | None, **options: Any) -> Outcomes:
        """None plays at random."""
        # Under the episodes' own seed, random actions would repeat the env's draws, and so follow its goal.
        policy = policy or world.random_policy(derive_training_seed(self.seed))
        return world.play(policy, self.episode_seed, **options)

    def check(self, name: str, changes: Mapping[str, Any] | None = None) -> None:
        """All that could refuse a task's settings later on, without building its data."""
        with _wrap_task_errors(name):
            job = self.job(name, changes)
            self.live(name)
            self.tasks[name].collection.check_collection(job)
            if reason := get_planning_error(_build_meta_model(job)[0]):
                raise ConfigError(f"{reason} A task takes its head from `- /head@{name}.recipe: reward`.")

    def prepare(self, name: str) -> None:
        """Build a task's data, and refuse it if it cannot be split, or if its agents had other settings."""
        job = self.job(name)
        with _wrap_task_errors(name):
            run = job.describe(job.load_data())
        with _wrap_task_errors(
            name, f" Or delete its agents: {job.directory.parent} and any {name}-* beside it."
        ):
            self.tasks[name].collection.resume_from(job, run, _build_meta_model(job)[1])


def _build_meta_model(job: ExperimentConfig) -> tuple[WorldModel, Objective]:
    spec = preview_source(job.data.source).spec
    with torch.device("meta"):
        model = WorldModel(spec, job.architecture)
        return model, Objective(model, job.terms)


@contextmanager
def _wrap_task_errors(task: str, more: str = "") -> Iterator[None]:
    try:
        yield
    except TrueJepaError as error:
        raise type(error)(f"Task {task}: {error}{more}") from error
