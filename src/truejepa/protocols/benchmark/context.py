"""How much of its context an agent needs, by masking all but its last observations."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from truejepa.errors import ConfigError
from truejepa.metrics.agent import context_utilization
from truejepa.protocols.benchmark.benchmark_context import BenchmarkContext
from truejepa.protocols.benchmark.study import StudyOfOneTask, Trial, Trials
from truejepa.protocols.benchmark.summary import Summary
from truejepa.report import MODEL, NO_HISTORY

NOTES = {
    "context_utilization": "The product of context_score_ratio and context_length_ratio.",
    "context_used": "The fewest observations that keep 95% of the score with all of them.",
    "context_score_ratio": "The score with that context, over the score with all.",
    "context_length_ratio": "That context over the longest.",
}
UNDEFINED = "Undefined: with its whole context the agent scores no better than the task's random score."


class Context(StudyOfOneTask):
    """The control is trained with no history at all, on as many frames."""

    def check(self, benchmark: BenchmarkContext) -> None:
        shape = benchmark.job(self.task).architecture
        if shape.predictor.history < 2:
            raise ConfigError(
                f"There is no context to mask. Raise model.predictor.history in the recipe of {self.task}."
            )
        if shape.num_frames > 1:
            raise ConfigError(
                f"Stacked frames would show past any mask. Give {self.task} model.num_frames=1."
            )

    def run(self, benchmark: BenchmarkContext) -> Iterator[Trial]:
        session = benchmark.trained(self.task)
        control = benchmark.trained(self.task, self._get_no_history_changes(benchmark), f"-{NO_HISTORY}")
        agents = {
            (MODEL, length): session.build_agent(context=length)
            for length in range(1, session.model.history + 1)
        }
        with benchmark.world(benchmark.live(self.task)) as world:
            for (model_name, length), agent in (agents | {(NO_HISTORY, 1): control.build_agent()}).items():
                outcomes = benchmark.play(world, agent)
                yield Trial.of(model_name, length, {name: outcomes[name] for name in ("return", "steps")})

    def summarise(self, trials: Trials, benchmark: BenchmarkContext, summary: Summary) -> None:
        lengths, score = list(map(int, trials.conditions(MODEL))), benchmark.tasks[self.task].score
        tables = np.stack([score(trials[MODEL, length, "return"]) for length in lengths])
        notes = list(NOTES.values()) if tables[-1].mean() > 0 else [UNDEFINED] * len(NOTES)
        records = summary.derived(lambda means: context_utilization(lengths, means), tables, notes)
        for name, record in zip(NOTES, records, strict=True):
            summary.add(name, record)
        control = score(trials[NO_HISTORY, 1, "return"])
        for model_name, length, table in [
            *zip([MODEL] * len(lengths), lengths, tables, strict=True),
            (NO_HISTORY, 1, control),
        ]:
            summary.add_part("context", length, "score", summary.mean(table, within=(0, 1)), model_name)
            summary.add_part(
                "context", length, "steps", summary.mean(trials[model_name, length, "steps"]), model_name
            )
        for model_name, table in (MODEL, tables[-1]), (NO_HISTORY, control):
            record = summary.mean(table, f"The normalised score on {self.task}, with nothing masked.", (0, 1))
            summary.add("context_score", record, model_name, table)
        summary.test(f"score on {self.task}, less that of {NO_HISTORY}", tables[-1], control)

    def _get_no_history_changes(self, benchmark: BenchmarkContext) -> dict[str, Any]:
        changes: dict[str, Any] = {"model": {"predictor": {"history": 1}}}
        data, without = benchmark.job(self.task).data, benchmark.job(self.task, changes).data
        return changes | {
            "data": {
                "batch_size": math.ceil(data.batch_size * data.frames_per_step / without.frames_per_step)
            }
        }
