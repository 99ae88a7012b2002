"""Alternates data collection and training, for envs that random actions explore too little."""

import itertools
import statistics
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch.plugins.environments import ClusterEnvironment
from pydantic import Field, PositiveInt

from truejepa import signals
from truejepa.data.shard_writer import write_shards
from truejepa.data.shards import Shards
from truejepa.data.sources import preview_source
from truejepa.envs.play import EpisodeRunner, derive_training_seed, parse_env_uri
from truejepa.episode import MAX_EPISODES, DataSpec, Episode
from truejepa.errors import ConfigError
from truejepa.files import remove_path
from truejepa.frozen_model import FrozenModel
from truejepa.losses.base import Objective
from truejepa.models.architecture import RewardHeadConfig
from truejepa.models.checkpoint import Checkpoint, Run, iterate_by_step
from truejepa.progress import console
from truejepa.protocols.experiment_config import ExperimentConfig, list_inactive_keys
from truejepa.protocols.session import ReplayDataset, TrainingSession
from truejepa.recipe import RECIPE
from truejepa.training.module import ScheduleSegment
from truejepa.training.progress_bar import COLUMNS, print_metrics
from truejepa.training.resume import find_resume_point

COLLECTED = "collected"
RETURN = "collected/return"


class Online(FrozenModel):
    """The first segment trains on the source. Before each further one, the agent adds episodes of its own."""

    rounds: int = Field(default=0, ge=0, le=10_000, description="of collection")
    episodes: PositiveInt = Field(default=20, le=MAX_EPISODES, description="in each round")
    exploration: float = Field(default=0.2, ge=0, le=1, description="the fraction of random actions")

    def __call__(self, job: ExperimentConfig, cluster: ClusterEnvironment) -> None:
        # The last segment's checkpoint holds all state, so a signal can stop the run immediately.
        with signals.raise_on_signal():
            self.train(job, job.trainer.get_device(0), announces=True)

    def check(self, job: ExperimentConfig) -> None:
        if job.ckpt_path:
            raise ConfigError(
                "This protocol resumes in its own directory. Give hydra.run.dir in place of ckpt_path."
            )
        if job.trainer.devices * job.trainer.num_nodes > 1:
            raise ConfigError(
                "protocol=online runs on one device. Set trainer.devices=1, or sweep seeds with -m."
            )
        self.check_collection(job)

    def check_collection(self, job: ExperimentConfig) -> None:
        if not self.rounds:
            return
        spec = preview_source(job.data.source).spec
        if not (spec.env and spec.has_reward and isinstance(job.architecture.head, RewardHeadConfig)):
            raise ConfigError(
                "Collection needs a gym:// source and head=reward. Set those, or set its rounds to 0."
            )
        if job.trainer.max_steps <= self.rounds:
            raise ConfigError(f"Raise trainer.max_steps above the {self.rounds} rounds of collection.")

    def resume_from(self, job: ExperimentConfig, run: Run, objective: Objective) -> Path | None:
        # The planner chooses what is collected.
        keys = (*RECIPE, "planner.") if self.rounds else RECIPE
        return find_resume_point(
            job.checkpoint, None, run, list_inactive_keys(objective), can_extend=False, keys=keys
        )[0]

    def train(
        self, job: ExperimentConfig, device: torch.device, *, announces: bool = False
    ) -> TrainingSession:
        """Train or resume. The result is also saved to `job.checkpoint`."""
        data = job.load_data()
        session, run, total = (
            TrainingSession(job, data, device),
            job.build_run_metadata(data),
            job.trainer.max_steps,
        )
        if start := self.resume_from(job, run, session.objective):
            session.restore(Checkpoint(start))
        if announces:
            job.print_run_summary(data, session.model, session.objective)
            if start:
                console.print(f"Resuming from step {session.steps:,} of {start}.")
        if not start or session.steps < total:
            job.record_config()
        dataset = ReplayDataset.from_episodes(data.shards, data.split.train)
        edges = np.linspace(0, total, self.rounds + 2).astype(int)
        with (
            EpisodeRunner(parse_env_uri(run.spec.env or ""), self.episodes)
            if self.rounds
            else nullcontext() as runner
        ):
            for round_number, (first, last) in enumerate(itertools.pairwise(edges.tolist())):
                is_done, metrics = bool(start) and last <= session.steps, {}
                if round_number and runner:
                    shards = self._collect_episodes(session, runner, round_number, is_done)
                    dataset = dataset.concatenate(
                        ReplayDataset.from_episodes(shards, np.arange(len(shards))), pool=1
                    )
                    seen = run.seen.with_digests(entry.digest for entry in shards.entries)
                    run = run.model_copy(update={"seen": seen})
                    metrics[RETURN] = statistics.fmean(e.reward.sum() for e in shards if e.reward is not None)
                if not is_done:
                    session.fit(dataset, last - first, ScheduleSegment(first, total))
                    _record_metrics(session, metrics | session.validate(), first, announces)
                    session.save(run)
        return session

    def _collect_episodes(
        self, session: TrainingSession, runner: EpisodeRunner, round_number: int, is_done: bool
    ) -> Shards:
        directory = session.job.directory / COLLECTED / f"round_{round_number}"
        if not is_done:
            # Any existing directory is from an interrupted round, or from a run whose checkpoint was deleted.
            remove_path(directory)
            seed, group = (
                derive_training_seed(session.job.seed, round_number),
                session.data.shards.entries[0].group,
            )
            agent = session.build_agent(seed=seed, exploration=self.exploration)
            episodes = runner.record(agent, seed, group, name=directory.name)
            write_shards(_CollectedSource(session.model.spec, self.episodes, episodes), directory)
        return Shards(directory)


@dataclass(frozen=True)
class _CollectedSource:
    spec: DataSpec
    count: int
    episode_iterator: Iterator[Episode]

    def __len__(self) -> int:
        return self.count

    def iterate_episodes(self) -> Iterator[Episode]:
        return self.episode_iterator


def _record_metrics(
    session: TrainingSession, metrics: dict[str, float], first_step: int, announces: bool
) -> None:
    for name, value in metrics.items():
        session.curves.setdefault(name, {})[session.steps] = value
    if logger := session.job.logger:
        for step, values in iterate_by_step(session.curves):
            if step > first_step:
                logger.log_metrics(values, step=step)
        logger.save()
    if announces:
        columns = {RETURN: "collected return {:.4g}", **COLUMNS}
        print_metrics(f"step {session.steps}/{session.job.trainer.max_steps}", metrics, columns)
