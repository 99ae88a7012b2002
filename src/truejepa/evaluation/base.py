"""The inputs and results of evaluators."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, get_args

import numpy as np
from torch import Tensor

from truejepa.data.shards import Shards
from truejepa.data.state_axes import StateMapping
from truejepa.data.windows import Batch, Windows, WindowShape
from truejepa.errors import CheckpointError
from truejepa.frozen_model import FrozenModel
from truejepa.metrics import Affine, EpisodeMetric
from truejepa.models.latent_model import EvaluableModel
from truejepa.progress import track
from truejepa.report import MODEL, ContactExclusions, Record, Role, Sample, SampleLog, Scores

FEW_EPISODES = 10

Part = tuple[str, str]
"""The axis and the level of a breakdown, such as `step` and `3`."""


@dataclass(frozen=True)
class EvaluationContext:
    """A trained model, the weights it started from, and the episodes to evaluate it on."""

    model: EvaluableModel
    untrained: EvaluableModel | None
    """None for a federated baseline, which shares the model's, and for an external model without one."""
    stride: int
    shards: Shards
    fit: np.ndarray
    held_out: np.ndarray
    familiar: np.ndarray
    """Indices of episodes that were not trained on, from groups that were."""
    by_group: bool

    @property
    def rate(self) -> float | None:
        """Model steps per second."""
        rates = [stream.rate for stream in self.shards.spec.streams.values() if stream.rate]
        return rates[0] / self.stride if rates else None

    @property
    def held_out_label(self) -> str:
        return "unseen" if self.by_group else "held out"

    def select_trusted(self, episodes: np.ndarray) -> np.ndarray:
        """Those of `episodes` whose references show bare gel."""
        return episodes[[not self.shards.entries[index].untrusted_references for index in episodes]]

    def windows(
        self, episodes: np.ndarray, history: int = 1, horizon: int = 0, *, short_history: bool = False
    ) -> Windows:
        num_frames = self.model.architecture.num_frames
        shape = WindowShape(history=history, horizon=horizon, stride=self.stride, num_frames=num_frames)
        return Windows(self.shards, episodes, shape, with_state=True, short_history=short_history)

    def forecasts(self, episodes: np.ndarray, horizon: int) -> Windows:
        """Windows that predict the same frames whatever the model's history, so that any two models pair."""
        return self.windows(episodes, self.model.history, horizon, short_history=True)

    def samples(self, metric: str, batch: Batch, position: int, values: Tensor) -> Iterator[Sample]:
        """Rows for held-out windows, named by their episode and their observation at `position`.

        A window whose value is NaN (undefined) has no row.
        """
        episodes, frames = self.held_out[batch.episode.tolist()], batch.frame[:, position].tolist()
        for index, frame, value in zip(episodes, frames, values.tolist(), strict=True):
            entry = self.shards.entries[index]
            if not math.isnan(value):
                yield Sample(metric, f"{entry.id}@{frame}", entry.id, entry.group, value)


@dataclass(frozen=True)
class FittedProbe:
    """Maps tokens `(..., N, D)` to the targets `(..., K)` of `mapping`."""

    mapping: StateMapping
    affine: Affine

    def __call__(self, tokens: Tensor) -> Tensor:
        return self.affine(tokens.mean(dim=-2))


class ResultKey(NamedTuple):
    model_name: str
    """`MODEL`, or the name of a control."""
    metric: str
    part: Part | None = None
    """None for the value over all held-out episodes."""


@dataclass
class EvaluationResults:
    """The results table, which evaluators, federated controls and benchmark studies all write to."""

    records: dict[ResultKey, Record] = field(default_factory=dict)
    samples: SampleLog = field(default_factory=SampleLog)
    exhibits: list[object] = field(default_factory=list)
    """Arrays for the report to draw."""
    doubts: list[str] = field(default_factory=list)
    """Reasons why the data is insufficient for the gate."""
    sums: dict[tuple[str, str], EpisodeMetric] = field(default_factory=dict)
    """By model name and metric name, the sums by episode that paired differences need."""
    probe: FittedProbe | None = None
    """The model's state probe, once `LatentEvaluator` has fitted it."""
    contact_exclusions: ContactExclusions | None = None

    def add(self, model_name: str, metric: str, record: Record, part: Part | None = None) -> None:
        self.records[ResultKey(model_name, metric, part)] = record

    def get_value(self, model_name: str, metric: str) -> float | None:
        record = self.records.get(ResultKey(model_name, metric))
        return record.value if record else None

    def compute_difference(self, first: str, second: str, metric: str, notes: str) -> Record | None:
        """The value of model `first` minus that of `second`, if both have sums by episode."""
        minuend, subtrahend = self.get_value(first, metric), self.get_value(second, metric)
        if (
            minuend is None
            or subtrahend is None
            or not {(first, metric), (second, metric)} <= self.sums.keys()
        ):
            return None
        interval = self.sums[first, metric].compute_margin_interval(self.sums[second, metric])
        notes = f"{notes}, bootstrapped in pairs by episode."
        changes = {"value": minuend - subtrahend, "confidence_interval": interval, "notes": notes}
        return self.records[ResultKey(first, metric)].model_copy(update=changes)

    def build_scores(self) -> Scores:
        return _build_scores([(key, record) for key, record in self.records.items() if key.part is None])

    def build_breakdowns(self) -> dict[str, dict[str, Scores]]:
        rows: dict[str, dict[str, list[tuple[ResultKey, Record]]]] = {}
        for key, record in self.records.items():
            if key.part:
                axis, level = key.part
                rows.setdefault(axis, {}).setdefault(level, []).append((key, record))
        return {
            axis: {level: _build_scores(level_rows) for level, level_rows in levels.items()}
            for axis, levels in rows.items()
        }


def _build_scores(rows: list[tuple[ResultKey, Record]]) -> Scores:
    controls: dict[str, dict[str, Record]] = {}
    for key, record in rows:
        controls.setdefault(key.model_name, {})[key.metric] = record
    metrics = sorted(controls.pop(MODEL, {}).items(), key=lambda item: get_args(Role).index(item[1].role))
    return Scores(metrics=dict(metrics), controls=controls)


class Evaluator(FrozenModel):
    scores_rivals: ClassVar[bool] = False
    """Whether it is also run on each of the other models of a federated run."""

    @abstractmethod
    def evaluate(self, context: EvaluationContext, results: EvaluationResults) -> None:
        """Add records, per-sample rows and exhibits to `results`."""


def row_name(model_name: str, metric: str) -> str:
    return metric if model_name == MODEL else f"{model_name}/{metric}"


def encoded(
    model: EvaluableModel, windows: Windows, limit: int, description: str
) -> Iterator[tuple[Batch, Tensor]]:
    """Up to `limit` windows in batches, with their tokens `(B, T, N, D)`."""
    batches = windows.sample_batches(limit)
    for indices in track(batches, description, len(batches)):
        batch = windows.gather(indices).to(model.device)
        tokens = model.encoder(batch.streams, batch.references)
        if not tokens.isfinite().all():
            raise CheckpointError("The model's latents are non-finite. Train it with a lower optimizer.lr.")
        yield batch, tokens


def measured(metric: EpisodeMetric, role: Role, seconds: float, notes: str, if_undefined: str = "") -> Record:
    value = metric.statistic(metric.get_episode_sums().sum(axis=0))
    is_defined = math.isfinite(value)
    interval = metric.interval() if is_defined else None
    if not is_defined:
        notes = f"Undefined: {if_undefined}."
    elif interval is None:
        notes += " Too few held-out episodes for an interval."
    elif (episodes := len(metric.get_episode_sums())) < FEW_EPISODES:
        notes += f" The interval is based on {episodes} episodes and may be too narrow."
    return Record(
        value=value if is_defined else None,
        confidence_interval=interval,
        sample_size=metric.sample_size(),
        computation_time=seconds,
        notes=notes,
        role=role,
    )
