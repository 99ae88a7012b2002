"""The benchmark as a protocol. Ranks take studies and seeds as they come free, and meet only on disk."""

import time
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment
from pydantic import Field, TypeAdapter, ValidationError

from truejepa import signals
from truejepa.data.sources import preview_source
from truejepa.envs.task import FIRST_TRAINING_SEED
from truejepa.episode import MAX_EPISODES, PlainName
from truejepa.errors import ConfigError
from truejepa.files import hash_json
from truejepa.frozen_model import FrozenModel, format_validation_error
from truejepa.progress import console
from truejepa.protocols.benchmark.benchmark_context import BenchmarkContext, Task
from truejepa.protocols.benchmark.study import Study, StudyResult, Trials
from truejepa.protocols.benchmark.summary import Summary
from truejepa.protocols.central import train_central
from truejepa.protocols.experiment_config import ExperimentConfig
from truejepa.recipe import VARIANT, normalize_config


class VisionAction(FrozenModel):
    """Trains the run's own model as central training does, and then has each study try its recipe."""

    studies: dict[PlainName, Study] = Field(min_length=1)
    seeds: int = Field(default=5, ge=1, le=1000, description="so many, from the run's seed on")
    episodes: int = Field(default=100, ge=1, le=MAX_EPISODES)
    episode_seed: int = Field(default=0, ge=0, lt=FIRST_TRAINING_SEED // 2)

    def __call__(self, job: ExperimentConfig, cluster: ClusterEnvironment) -> Summary | None:
        benchmarks = self.benchmarks(job, job.trainer.get_device(cluster.local_rank()))
        if is_first := cluster.global_rank() == 0:
            with signals.raise_on_signal():
                for name in self.task_names:
                    benchmarks[0].prepare(name)
            alone = job.trainer.model_copy(update={"devices": 1, "num_nodes": 1, "strategy": "auto"})
            train_central(replace(job, trainer=alone), LightningEnvironment(), may_change=("protocol.",))
        # All that is worth keeping is in the sessions that are complete, and in their agents' checkpoints.
        with signals.raise_on_signal():
            for name in self.studies:
                for benchmark in benchmarks:
                    self._get_study_result(name, benchmark, waits=False)
            return self._build_summary(benchmarks) if is_first else None

    @property
    def task_names(self) -> list[str]:
        return list(dict.fromkeys(name for study in self.studies.values() for name in study.task_names))

    def check(self, job: ExperimentConfig) -> None:
        # A sweep checks its jobs on the login node, which may have no GPU.
        benchmark = self.benchmarks(job, torch.device("cpu"))[0]
        if len({type(study) for study in self.studies.values()}) < len(self.studies):
            raise ConfigError(
                "Two studies of one kind would report the same metrics. Give each a run of its own."
            )
        for name in self.task_names:
            if name not in benchmark.tasks:
                raise ConfigError(
                    f"A study names the unknown task {name}. Choose from {', '.join(benchmark.tasks)}."
                )
            benchmark.check(name)
        for study in self.studies.values():
            study.check(benchmark)

    def benchmarks(self, job: ExperimentConfig, device: torch.device) -> list[BenchmarkContext]:
        try:
            tasks = TypeAdapter(dict[PlainName, Task]).validate_python(job.config.get("tasks", {}))
        except ValidationError as error:
            raise ConfigError(f"Bad setting under tasks: {format_validation_error(error)}.") from error
        seeds = range(job.seed, job.seed + self.seeds)
        return [
            BenchmarkContext(job, tasks, seed, self.episodes, self.episode_seed, device) for seed in seeds
        ]

    def _build_summary(self, benchmarks: list[BenchmarkContext]) -> Summary:
        summary = Summary([benchmark.seed for benchmark in benchmarks])
        for name, study in self.studies.items():
            sessions = [
                session
                for benchmark in benchmarks
                if (session := self._get_study_result(name, benchmark, waits=True))
            ]
            summary.seconds = sum(session.seconds for session in sessions)
            summary.episode_prefix = (
                f"{name}_{self.episode_seed}_{_hash_conditions(study, benchmarks[0])[:8]}"
            )
            study.summarise(Trials(sessions), benchmarks[0], summary)
        return summary

    def _get_study_result(self, name: str, benchmark: BenchmarkContext, *, waits: bool) -> StudyResult | None:
        """None if another rank is at it."""
        path, settings = benchmark.directory(name).with_suffix(".json"), self._hash_settings(name, benchmark)
        try:
            lock = FileLock(path.with_suffix(".lock"), blocking=waits).acquire()
        except Timeout:
            return None
        with lock:
            return _read_finished_result(path, settings) or self._run_study(name, benchmark, path, settings)

    def _run_study(self, name: str, benchmark: BenchmarkContext, path: Path, settings: str) -> StudyResult:
        console.print(f"Study {name}, seed {benchmark.seed}")
        started, trials = time.perf_counter(), tuple(self.studies[name].run(benchmark))
        session = StudyResult(settings_sha256=settings, seconds=time.perf_counter() - started, trials=trials)
        session.write(path)
        return session

    def _hash_settings(self, name: str, benchmark: BenchmarkContext) -> str:
        """Of all that a session depends on, so that more seeds or studies add only their own work."""
        study = self.studies[name]
        recipes = [normalize_config(benchmark.job(task).config, VARIANT) for task in study.task_names]
        sources = [preview_source(benchmark.tasks[task].source).identity for task in study.task_names]
        return hash_json([study.model_dump(), recipes, sources, self.episodes, self.episode_seed])


def _hash_conditions(study: Study, benchmark: BenchmarkContext) -> str:
    """In the ids of episodes, so that a comparison never pairs those of different tasks or scales."""
    scales = [
        (benchmark.tasks[name].random_score, benchmark.tasks[name].best_score) for name in study.task_names
    ]
    envs = [benchmark.live(name).uri for name in study.task_names]
    return hash_json([study.model_dump(exclude=study.of_the_method), scales, envs])


def _read_finished_result(path: Path, settings: str) -> StudyResult | None:
    session = StudyResult.read(path) if path.exists() else None
    return session if session and session.settings_sha256 == settings else None
