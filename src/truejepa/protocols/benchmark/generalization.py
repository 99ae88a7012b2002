"""What an agent loses under looks and dynamics that it never trained on."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from truejepa.errors import ConfigError
from truejepa.metrics.agent import generalization_gap
from truejepa.protocols.benchmark.benchmark_context import BenchmarkContext
from truejepa.protocols.benchmark.study import StudyOfOneTask, Trial, Trials
from truejepa.protocols.benchmark.summary import Summary
from truejepa.report import MODEL

AS_TRAINED = "as trained"


class Generalization(StudyOfOneTask):
    variations: tuple[str, ...] = Field(min_length=1, description="keys of the env's URI, such as hue=30")

    def check(self, benchmark: BenchmarkContext) -> None:
        trained = benchmark.live(self.task)
        for query in self.variations:
            if (varied := trained.varied(query)) == trained or varied.image_size != trained.image_size:
                raise ConfigError(f"The variation {query} must change {self.task}, but not its image size.")
            varied.build_vector_env(1).close()

    def run(self, benchmark: BenchmarkContext) -> Iterator[Trial]:
        session, trained = benchmark.trained(self.task), benchmark.live(self.task)
        tasks = {AS_TRAINED: trained} | {query: trained.varied(query) for query in self.variations}
        for condition, task in tasks.items():
            with benchmark.world(task) as world:
                yield Trial.of(
                    MODEL, condition, {"return": benchmark.play(world, session.build_agent())["return"]}
                )

    def summarise(self, trials: Trials, benchmark: BenchmarkContext, summary: Summary) -> None:
        returns = {condition: trials[MODEL, condition, "return"] for condition in trials.conditions(MODEL)}
        for condition, table in returns.items():
            summary.add_part("variation", condition, "return", summary.mean(table))
        train = returns.pop(AS_TRAINED)
        unseen = np.mean(list(returns.values()), axis=0)
        notes = f"The return on {self.task} as trained, less its mean under {', '.join(returns)}."
        summary.add("generalization_gap", summary.mean(train - unseen, notes), table=train - unseen)
        summary.test("generalization_gap", train, unseen)
        low, high = summary.mean(train).confidence_interval or (train.mean(),) * 2
        if low <= 0 <= high:
            record = summary.record(
                np.nan, None, train.size, "Undefined: the return as trained cannot be told from 0."
            )
        else:
            notes = "That gap over the size of the return as trained."
            [record] = summary.derived(
                lambda means: generalization_gap(*means)[1:], np.stack([train, unseen]), [notes]
            )
        summary.add("generalization_gap_normalized", record)
