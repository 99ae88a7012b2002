"""One model learns tasks in turn, by fine-tuning and with replay, beside a model for each task alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import numpy as np
from lightning import Callback, LightningModule, Trainer
from pydantic import Field, PositiveInt

from truejepa.data.sources import preview_source
from truejepa.envs.play import EpisodeRunner
from truejepa.errors import ConfigError
from truejepa.metrics.agent import backward_transfer, forward_transfer
from truejepa.progress import track
from truejepa.protocols.benchmark.benchmark_context import BenchmarkContext
from truejepa.protocols.benchmark.memory import add_horizon
from truejepa.protocols.benchmark.study import Study, Trial, Trials
from truejepa.protocols.benchmark.summary import Summary
from truejepa.protocols.session import ReplayDataset, TrainingSession
from truejepa.report import FINE_TUNING, MODEL, SINGLE_TASK

METHODS = MODEL, FINE_TUNING
DELAY = "delay "


class Continual(Study):
    """The model's method is replay. No method is told which task it is in, so the frames must tell."""

    of_the_method: ClassVar[set[str]] = {"kept", "delays"}

    tasks: tuple[str, ...]
    kept: float = Field(
        default=0.1, gt=0, le=1, description="the share of a task's episodes that replay keeps"
    )
    delays: tuple[PositiveInt, ...] = Field(default=(), description="when else to play the first task again")

    @property
    def task_names(self) -> Sequence[str]:
        return self.tasks

    def check(self, benchmark: BenchmarkContext) -> None:
        if len(set(self.tasks)) < max(2, len(self.tasks)):
            raise ConfigError("Give the continual study two tasks or more, each under a name of its own.")
        first = benchmark.tasks[self.tasks[0]]
        for name, task in ((name, benchmark.tasks[name]) for name in self.tasks):
            if task.recipe != first.recipe:
                raise ConfigError(
                    f"One model learns the sequence. Give {name} the recipe of {self.tasks[0]}."
                )
            if task.collection.rounds:
                raise ConfigError(f"All methods learn from the same episodes. Give {name} no collection.")
            ours, theirs = preview_source(first.source).spec, preview_source(task.source).spec
            bounds = [str(spec.action and (spec.action.low, spec.action.high)) for spec in (ours, theirs)]
            for what, mine, other in [*ours.differences(theirs), ("action bounds", *bounds)]:
                if mine != other:
                    raise ConfigError(
                        f"{self.tasks[0]} has the {what} {mine}, but {name} has {other}. "
                        "Choose tasks that agree."
                    )

    def run(self, benchmark: BenchmarkContext) -> Iterator[Trial]:
        alone = [benchmark.trained(name) for name in self.tasks]
        datasets = [ReplayDataset.of(session.data.shards, session.data.split.train) for session in alone]
        with ExitStack() as stack:
            worlds = [stack.enter_context(benchmark.world(benchmark.live(name))) for name in self.tasks]
            # Every method begins with the model of the first task alone.
            opening = [_play_episodes(benchmark, world, alone[0]) for world in worlds]
            yield Trial.of(SINGLE_TASK, self.tasks[0], opening[0])
            for name, session, world in list(zip(self.tasks, alone, worlds, strict=True))[1:]:
                yield Trial.of(SINGLE_TASK, name, _play_episodes(benchmark, world, session))
            for model_name in METHODS:
                yield from (
                    Trial.of(model_name, (0, task), outcomes) for task, outcomes in enumerate(opening)
                )
                yield Trial.of(model_name, f"{DELAY}0", opening[0])
                yield from self._train_sequence(model_name, alone[0].clone(), datasets, worlds, benchmark)

    def _train_sequence(
        self,
        model_name: str,
        session: TrainingSession,
        datasets: list[ReplayDataset],
        worlds: list[EpisodeRunner],
        benchmark: BenchmarkContext,
    ) -> Iterator[Trial]:
        steps, retention = session.job.trainer.max_steps, dict[int, dict[str, Any]]()

        def look_back(step: int) -> None:
            if (delay := session.steps - steps + step) in self.delays and step < steps:
                retention[delay] = _play_episodes(benchmark, worlds[0], session)

        for stage in track(range(1, len(datasets)), "Tasks learnt", len(datasets) - 1):
            dataset = datasets[stage]
            for earlier in range(stage if model_name == MODEL else 0):
                episodes = datasets[earlier].episodes
                kept = ReplayDataset.of(
                    datasets[earlier].shards, episodes[: math.ceil(self.kept * len(episodes))]
                )
                dataset = dataset.beside(kept, pool=1 + earlier)
            session.fit(dataset, steps, callbacks=[_AfterEachStep(look_back)])
            row = [_play_episodes(benchmark, world, session) for world in worlds]
            retention[stage * steps] = row[0]
            yield from (Trial.of(model_name, (stage, task), outcomes) for task, outcomes in enumerate(row))
        yield from (
            Trial.of(model_name, f"{DELAY}{delay}", outcomes) for delay, outcomes in retention.items()
        )

    def summarise(self, trials: Trials, benchmark: BenchmarkContext, summary: Summary) -> None:
        scales, count = [benchmark.tasks[name].score for name in self.tasks], len(self.tasks)
        alone = np.stack(
            [
                scale(trials[SINGLE_TASK, name, "return"])
                for name, scale in zip(self.tasks, scales, strict=True)
            ]
        )
        for name, table in zip(self.tasks, alone, strict=True):
            summary.add_part("sequence", name, name, summary.mean(table), SINGLE_TASK)
        backward = {}
        for model_name in METHODS:
            scores = np.array(
                [
                    [scales[j](trials[model_name, (i, j), "return"]) for j in range(count)]
                    for i in range(count)
                ]
            )
            for i, j in np.ndindex(count, count):
                summary.add_part(
                    "sequence", self.tasks[i], self.tasks[j], summary.mean(scores[i, j]), model_name
                )
            forward, backward[model_name] = forward_transfer(scores, alone), backward_transfer(scores)
            method = (
                f"With replay of {self.kept:.0%} of earlier episodes"
                if model_name == MODEL
                else "With no replay"
            )
            for name, table, meaning in [
                ("forward_transfer", forward, "the score just after a task, less that of learning it alone"),
                ("backward_transfer", backward[model_name], "the final score, less that just after the task"),
                ("final_score", scores[-1].mean(axis=0), "the mean score on all tasks in the end"),
            ]:
                summary.add(name, summary.mean(table, f"{method}: {meaning}."), model_name, table)
            summary.test(f"forward_transfer of {'replay' if model_name == MODEL else model_name}", forward)
            delays = sorted(
                int(c.removeprefix(DELAY)) for c in trials.conditions(model_name) if c.startswith(DELAY)
            )
            success = np.stack(
                [
                    scales[0](trials[model_name, f"{DELAY}{delay}", "return"])
                    >= benchmark.tasks[self.tasks[0]].success
                    for delay in delays
                ]
            )
            add_horizon(
                summary,
                "memory",
                f"steps of training after {self.tasks[0]}",
                delays,
                success.astype(float),
                model_name,
            )
        summary.test(f"backward_transfer of replay, less that of {FINE_TUNING}", *backward.values())


def _play_episodes(
    benchmark: BenchmarkContext, world: EpisodeRunner, session: TrainingSession
) -> dict[str, Any]:
    return {"return": benchmark.play(world, session.build_agent())["return"]}


class _AfterEachStep(Callback):
    def __init__(self, act: Callable[[int], None]) -> None:
        self.act = act

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self.act(trainer.global_step)
