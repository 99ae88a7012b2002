"""From tables of seeds by episodes to the records, tests and rows of a report."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from truejepa.evaluation.base import EvaluationResults, row_name
from truejepa.evaluation.suite import Evaluation
from truejepa.files import hash_json
from truejepa.report import MIN_EPISODES, MIN_SEEDS, MODEL, RANDOM_ACTIONS, Benchmark, Record, Sample, Test
from truejepa.stats.intervals import Interval, crossed_bootstrap, percentiles, wilson_interval
from truejepa.stats.paired import ALPHA, Difference, compute_crossed_difference, holm


@dataclass
class Summary:
    seeds: Sequence[int]
    results: EvaluationResults = field(default_factory=EvaluationResults)
    rows: list[tuple[int, Sample]] = field(default_factory=list)
    """Each with its training seed."""
    seconds: float = 0
    """Of the study at hand, over all seeds, training included."""
    episode_prefix: str = ""
    _episodes: set[int] = field(default_factory=set)
    _differences: dict[str, Difference] = field(default_factory=dict)

    def mean(self, table: np.ndarray, notes: str = "", within: Interval = (-math.inf, math.inf)) -> Record:
        """With a t interval that takes both seeds and episodes as chance draws."""
        spread = self._difference(np.zeros_like(table), table)
        value = np.clip(table.mean().round(12), *within)
        interval = tuple(np.clip(spread.interval, *within)) if spread else None
        if within == (0, 1) and value in within and not np.ptp(table):
            interval = wilson_interval(int(value) * table.shape[1], table.shape[1])
        return self.record(value, interval, table.size, notes)

    def rate(self, table: np.ndarray, notes: str = "") -> Record:
        """Its interval also spans Wilson's for one seed's episodes, which keeps a width when all succeed."""
        record, episodes = self.mean(table, notes, within=(0, 1)), table.shape[1]
        ends = (
            *(record.confidence_interval or ()),
            *(wilson_interval(round(table.mean() * episodes), episodes) or ()),
        )
        return record.model_copy(update={"confidence_interval": (min(ends), max(ends))})

    def derived(
        self, statistic: Callable[[np.ndarray], Sequence[float]], tables: np.ndarray, notes: Sequence[str]
    ) -> list[Record]:
        """A record for each figure that `statistic` makes of the means of `tables` `(n, seeds, episodes)`."""
        self._episodes.add(tables.shape[2])
        figures = statistic(tables.mean(axis=(1, 2)))
        resampled = np.array([statistic(means) for means in crossed_bootstrap(tables)], float).T
        records = []
        for value, draws, note in zip(figures, resampled, notes, strict=True):
            known = draws[np.isfinite(draws)]
            # With more than a tail's worth of them undefined, the rest would flatter.
            is_steady = len(known) >= (1 - ALPHA / 2) * len(draws)
            if math.isfinite(value) and not is_steady:
                note += f" No interval: it is undefined in {1 - len(known) / len(draws):.0%} of resamples."
            interval = percentiles(known) if is_steady and tables.shape[2] > 1 else None
            records.append(self.record(value, interval, tables[0].size, note))
        return records

    def record(self, value: float, interval: Interval | None, sample_size: int, notes: str) -> Record:
        """A `value` of NaN is undefined, and `notes` then says why."""
        is_defined = math.isfinite(value)
        return Record(
            value=value if is_defined else None,
            confidence_interval=interval if is_defined else None,
            sample_size=sample_size,
            computation_time=self.seconds,
            notes=notes,
        )

    def add(
        self, name: str, record: Record, model_name: str = MODEL, table: np.ndarray | None = None
    ) -> None:
        """A `table` whose mean is the metric is kept row by row, for `truejepa compare`."""
        self.results.add(model_name, name, record)
        # To a comparison, random actions that differ between seeds would mean that the tasks differ.
        if table is None or model_name == RANDOM_ACTIONS:
            return
        for seed, values in zip(self.seeds, table.tolist(), strict=True):
            for index, value in enumerate(values):
                episode = f"{self.episode_prefix}_{index:04d}"
                self.rows.append(
                    (seed, Sample(row_name(model_name, name), episode, episode, "benchmark", value))
                )

    def add_part(self, axis: str, level: object, name: str, record: Record, model_name: str = MODEL) -> None:
        self.results.add(model_name, name, record, (axis, str(level)))

    def test(self, subject: str, first: np.ndarray, second: np.ndarray | None = None) -> None:
        """Whether the first table's mean differs from the second's, or from 0."""
        if difference := self._difference(np.zeros_like(first) if second is None else second, first):
            self._differences[subject] = difference

    def added_to(self, evaluation: Evaluation, config: dict[str, Any]) -> Evaluation:
        report, ours, shortfalls = evaluation.report, self.results.build_scores(), self._shortfalls()
        caveat = f" Below the protocol: {'; '.join(shortfalls)}." if shortfalls else ""
        metrics = {name: r.model_copy(update={"notes": r.notes + caveat}) for name, r in ours.metrics.items()}
        both = {
            model_name: {k: v for k, v in report.controls.get(model_name, {}).items() if k not in metrics}
            | ours.controls.get(model_name, {})
            for model_name in report.controls | ours.controls
        }
        benchmark = Benchmark(
            seeds=tuple(self.seeds), shortfalls=shortfalls, metrics=tuple(metrics), tests=self._tests()
        )
        changes = {
            "metrics": report.metrics | metrics,
            "controls": both,
            "breakdowns": report.breakdowns | self.results.build_breakdowns(),
        }
        provenance = report.provenance.model_copy(update={"config_sha256": hash_json(config)})
        evaluation.results.exhibits += self.results.exhibits
        report = report.model_copy(update=changes | {"benchmark": benchmark, "provenance": provenance})
        return replace(evaluation, report=report, episode_rows=self.rows)

    def _difference(self, baseline: np.ndarray, candidate: np.ndarray) -> Difference | None:
        self._episodes.add(candidate.shape[1])
        return compute_crossed_difference(baseline, candidate, np.arange(candidate.shape[1]), same_seeds=True)

    def _shortfalls(self) -> tuple[str, ...]:
        counts = {"seeds": (len(self.seeds), MIN_SEEDS), "episodes": (min(self._episodes), MIN_EPISODES)}
        return tuple(f"{has} of {needs} {what}" for what, (has, needs) in counts.items() if has < needs)

    def _tests(self) -> tuple[Test, ...]:
        adjusted = holm(np.array([difference.p_value for difference in self._differences.values()]))
        return tuple(
            Test(
                subject=subject,
                delta=found.delta,
                confidence_interval=found.interval,
                p_value=found.p_value,
                p_adjusted=p_adjusted,
                conclusion="undecided" if p_adjusted >= ALPHA else "above" if found.delta > 0 else "below",
            )
            for (subject, found), p_adjusted in zip(self._differences.items(), adjusted, strict=True)
        )
