"""The performance score: an agent for each task of two suites, beside random play."""

from collections.abc import Iterator, Sequence

import numpy as np
from pydantic import Field

from truejepa.metrics.agent import performance_score, suite_weights
from truejepa.protocols.benchmark.benchmark_context import BenchmarkContext
from truejepa.protocols.benchmark.study import Study, Trial, Trials
from truejepa.protocols.benchmark.summary import Summary
from truejepa.report import MODEL, RANDOM_ACTIONS


class Score(Study):
    tasks: tuple[str, ...] = Field(min_length=1)
    alpha: float = Field(default=0.5, ge=0, le=1, description="the weight of the 3D suite")

    @property
    def task_names(self) -> Sequence[str]:
        return list(dict.fromkeys(self.tasks))

    def run(self, benchmark: BenchmarkContext) -> Iterator[Trial]:
        for name in self.task_names:
            agent = benchmark.trained(name).build_agent()
            with benchmark.world(benchmark.live(name)) as world:
                for model_name, policy in (MODEL, agent), (RANDOM_ACTIONS, None):
                    yield Trial.of(model_name, name, {"return": benchmark.play(world, policy)["return"]})

    def summarise(self, trials: Trials, benchmark: BenchmarkContext, summary: Summary) -> None:
        tasks = {name: benchmark.tasks[name] for name in self.task_names}
        is_3d = [task.suite == "3d" for task in tasks.values()]
        weights = suite_weights(is_3d, self.alpha)
        notes = f"Over {', '.join(tasks)}, each scaled by its reference scores. α = {weights @ is_3d:g}"
        notes += "." if any(is_3d) else ", since no task is of the 3D suite."
        for model_name in MODEL, RANDOM_ACTIONS:
            scores = np.stack(
                [task.score(trials[model_name, name, "return"]) for name, task in tasks.items()]
            )
            for (name, task), table in zip(tasks.items(), scores, strict=True):
                scale = f"0 is a return of {task.random_score:g}, and 1 of {task.best_score:g}."
                summary.add_part(
                    "task", name, "return", summary.mean(trials[model_name, name, "return"]), model_name
                )
                summary.add_part("task", name, "score", summary.mean(table, scale, within=(0, 1)), model_name)
            # Only a task's mean is clipped, so the episodes give the spread and the formula the centre.
            table = np.tensordot(weights, scores, axes=1)
            table += performance_score(scores.mean(axis=(1, 2)), is_3d, self.alpha) - table.mean()
            summary.add("performance_score", summary.mean(table, notes, within=(0, 1)), model_name, table)
        for name in tasks:
            returns = trials[MODEL, name, "return"], trials[RANDOM_ACTIONS, name, "return"]
            summary.test(f"return on {name}, less that of random actions", *returns)
