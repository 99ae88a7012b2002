"""Memory horizons: the records that they share, and the study of steps without sight."""

from collections.abc import Iterator, Sequence

import numpy as np
from pydantic import Field, NonNegativeInt

from truejepa.envs.swipe_dot import SwipeDotTask
from truejepa.errors import ConfigError
from truejepa.metrics.memory import RETAINED, fit_decay, memory_horizon
from truejepa.protocols.benchmark.benchmark_context import BenchmarkContext
from truejepa.protocols.benchmark.study import StudyOfOneTask, Trial, Trials
from truejepa.protocols.benchmark.summary import Summary
from truejepa.report import MODEL, NEVER_REACHED, RANDOM_ACTIONS

NO_DECAY = "Undefined: success does not decay within the delays that were tried, or falls at the first."


def add_horizon(
    summary: Summary, kind: str, unit: str, delays: Sequence[int], success: np.ndarray, model_name: str
) -> None:
    """`success` is `(delays, seeds, episodes)`."""
    means = success.mean(axis=(1, 2))
    horizon, decay = memory_horizon(delays, means), fit_decay(delays, means)
    if np.isnan(horizon.delay):
        meaning = f"Undefined: success is {means[0]:.3g} with no delay, where it must start above {RETAINED}."
    else:
        meaning = f"The most {unit} tried before success first drops to {RETAINED} or below."
        meaning += "" if horizon.is_reached else f" {NEVER_REACHED}"
    notes = {
        "horizon": meaning,
        "decay_start": "S₀ of the fit S∞ + (S₀ − S∞)·exp(−T/τ).",
        "decay_floor": "S∞ of that fit.",
        "decay_tau": f"τ of that fit, in {unit}.",
    }
    if np.isnan(decay.tau):
        notes |= dict.fromkeys(list(notes)[1:], NO_DECAY)
    records = summary.derived(
        lambda rates: (memory_horizon(delays, rates).delay, *fit_decay(delays, rates)),
        success,
        list(notes.values()),
    )
    for name, record in zip(notes, records, strict=True):
        summary.add(f"{kind}_{name}", record, model_name)
    for delay, table in zip(delays, success, strict=True):
        summary.add_part(kind, delay, "success", summary.rate(table), model_name)


class Blackout(StudyOfOneTask):
    """The agent follows a wandering goal in the dark, by its own predictions."""

    steps: tuple[NonNegativeInt, ...] = Field(min_length=1)

    @property
    def delays(self) -> list[int]:
        return sorted({0, *self.steps})

    def check(self, benchmark: BenchmarkContext) -> None:
        if not isinstance(task := benchmark.live(self.task), SwipeDotTask):
            raise ConfigError(f"Only swipe-dot has blackouts. Choose another task than {self.task}.")
        task.changed(blackout=self.delays[-1])

    def run(self, benchmark: BenchmarkContext) -> Iterator[Trial]:
        session = benchmark.trained(self.task)
        for delay in self.delays:
            with benchmark.world(benchmark.live(self.task).changed(blackout=delay)) as world:
                for model_name, policy in (MODEL, session.build_agent()), (RANDOM_ACTIONS, None):
                    yield Trial.of(model_name, delay, {"success": benchmark.play(world, policy)["success"]})

    def summarise(self, trials: Trials, benchmark: BenchmarkContext, summary: Summary) -> None:
        success = np.stack([trials[MODEL, delay, "success"] for delay in self.delays])
        add_horizon(summary, "blackout", "steps without sight", self.delays, success, MODEL)
        for delay in self.delays:
            record = summary.rate(trials[RANDOM_ACTIONS, delay, "success"])
            summary.add_part("blackout", delay, "success", record, RANDOM_ACTIONS)
        random = trials[RANDOM_ACTIONS, self.delays[-1], "success"]
        summary.test(
            f"success after {self.delays[-1]} steps without sight, less that of random actions",
            success[-1],
            random,
        )
