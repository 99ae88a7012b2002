"""A sweep over the sizes of model and data, the law that fits it, and a larger run that tests the law."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from truejepa import metrics
from truejepa.data.sources import preview_source
from truejepa.data.state_axes import build_state_mapping
from truejepa.data.windows import Windows, sample_for_scaling
from truejepa.errors import ConfigError
from truejepa.evaluation.base import encoded
from truejepa.evaluation.latents import fit_probe
from truejepa.frozen_model import FrozenModel
from truejepa.metrics.scaling import ScalingLaw, fit_scaling_law
from truejepa.progress import track
from truejepa.protocols.benchmark.benchmark_context import BenchmarkContext
from truejepa.protocols.benchmark.study import StudyOfOneTask, Trial, Trials
from truejepa.protocols.benchmark.summary import Summary
from truejepa.protocols.session import ReplayDataset, TrainingSession
from truejepa.report import MODEL, Record
from truejepa.stats.intervals import compute_percentile_interval

PROBE_WINDOWS, WINDOWS_PER_EPISODE = 4096, 16
FLOPS_PER_PARAMETER = 6
"""Per token, for the forward and backward pass."""
NOTES_BY_FIELD = {
    "floor": "E of the fit E + A/D^α + B/N^β to the held-out squared error of the state probe.",
    "data_coefficient": "A of that fit.",
    "data_exponent": "α of that fit. D is the transitions trained on.",
    "model_coefficient": "B of that fit.",
    "model_exponent": "β of that fit. N is the encoder's parameters.",
}


class Size(FrozenModel):
    width: PositiveInt
    episodes: PositiveInt

    def __str__(self) -> str:
        return f"width {self.width}, {self.episodes} episodes"


class Scaling(StudyOfOneTask):
    """The probe is fitted on the same episodes for every run, so only the encoder's own data varies."""

    widths: tuple[PositiveInt, ...] = Field(min_length=1)
    episodes: tuple[PositiveInt, ...] = Field(min_length=1)
    left_out: Size
    epochs: PositiveFloat = Field(default=1, description="windows drawn for each transition")

    @property
    def grid(self) -> list[Size]:
        pairs = itertools.product(sorted(set(self.widths)), sorted(set(self.episodes)))
        return [Size(width=width, episodes=episodes) for width, episodes in pairs]

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        if len(self.grid) <= len(ScalingLaw._fields) or self.left_out in self.grid:
            raise ValueError(
                "the grid of widths and episodes needs 6 points or more, and left_out must not be one"
            )
        return self

    def check(self, benchmark: BenchmarkContext) -> None:
        source = preview_source(benchmark.tasks[self.task].source)
        if not source.spec.state_axes:
            raise ConfigError(
                f"Scaling is scored on true state, which {self.task} lacks. Choose another task."
            )
        split, max_episodes = (
            benchmark.build_task_config(self.task).data.split,
            max(*self.episodes, self.left_out.episodes),
        )
        if max_episodes > (available := int(source.episodes * (1 - split.held_out - split.validation))):
            raise ConfigError(
                f"Scaling asks for {max_episodes} episodes, and {self.task} trains on {available}. "
                "Give it more."
            )
        for width in {*self.widths, self.left_out.width}:
            benchmark.check(self.task, _get_width_changes(width))

    def run(self, benchmark: BenchmarkContext) -> Iterator[Trial]:
        data, sizes = benchmark.build_task_config(self.task).load_data(), [*self.grid, self.left_out]
        for size in track(sizes, "Sizes trained", len(sizes)):
            job, episodes = (
                benchmark.build_task_config(self.task, _get_width_changes(size.width)),
                data.split.train[: size.episodes],
            )
            session = TrainingSession(
                job, data, benchmark.device, sample_for_scaling(data.shards, episodes, job.data.window.stride)
            )
            transitions = (data.shards.lengths[episodes] - 1).sum()
            session.fit(
                ReplayDataset.from_episodes(data.shards, episodes),
                math.ceil(self.epochs * transitions / job.data.batch_size),
            )
            encoder = session.model.encoder
            parameters = sum(parameter.numel() for parameter in encoder.parameters())
            flops = (
                FLOPS_PER_PARAMETER
                * parameters
                * encoder.num_tokens
                * session.steps
                * job.data.frames_per_step
            )
            statistics = {"transitions": transitions, "parameters": parameters, "flops": flops}
            yield Trial.from_values(
                MODEL, size, {"error": _compute_probe_errors(session, benchmark), **statistics}
            )

    def summarise(self, trials: Trials, benchmark: BenchmarkContext, summary: Summary) -> None:
        sizes = [*self.grid, self.left_out]
        tables = np.stack([trials[MODEL, size, "error"] for size in sizes])
        data, parameters, flops = (
            np.array([trials.get_first_seed(MODEL, size, name) for size in sizes], float)
            for name in ("transitions", "parameters", "flops")
        )
        fit = fit_scaling_law(data[:-1], parameters[:-1], tables[:-1].mean(axis=2))
        laws = [fit.law, *fit.resampled]

        def record(by_law: np.ndarray, notes: str = "", unknown: str | None = None) -> Record:
            """`by_law` holds a value under the fitted law, then under each resampled one."""
            if unknown:
                by_law, notes = by_law * np.nan, f"Undefined: the grid cannot identify it, since {unknown}."
            return summary.record(
                by_law[0], compute_percentile_interval(by_law[1:]), tables[:-1, :, 0].size, notes
            )

        for name, by_law in zip(ScalingLaw._fields, np.array(laws).T, strict=True):
            summary.add(f"scaling_{name}", record(by_law, NOTES_BY_FIELD[name], fit.unidentified.get(name)))
        fitted = np.array([law.predict(data, parameters) for law in laws]).T
        for index, size in enumerate(sizes):
            remark = "Left out of the fit." * (size == self.left_out)
            summary.add_part("size", size, "transitions", Record(value=data[index]))
            summary.add_part("size", size, "parameters", Record(value=parameters[index]))
            summary.add_part(
                "size", size, "error", summary.build_mean_record(tables[index], remark, (0, math.inf))
            )
            summary.add_part("size", size, "fitted_error", record(fitted[index], remark))
        measured = tables[-1].mean()
        notes = (
            f"Predicted over measured, minus 1, at {self.left_out}: {fitted[-1, 0]:.3g} and {measured:.3g}."
        )
        summary.add("scaling_prediction_error", record(fitted[-1] / measured - 1, notes))

        product = data[-1] * parameters[-1]
        budget = f"the left-out run's {flops[-1]:.2g} FLOP, at a cost of {flops[-1] / product:.0f}·N·D"
        unknown = fit.unidentified.get("data_exponent") or fit.unidentified.get("model_exponent")
        with np.errstate(all="ignore"):
            splits = np.array([law.compute_optimal_allocation(product) for law in laws]).T
        for name, by_law in zip(("transitions", "parameters"), splits, strict=True):
            notes = f"The {name} of least error by the fit, for {budget}."
            summary.add(f"scaling_optimal_{name}", record(by_law, notes, unknown))


def _get_width_changes(width: int) -> dict[str, Any]:
    return {"model": {"latent_dim": width}}


@torch.inference_mode()
def _compute_probe_errors(session: TrainingSession, benchmark: BenchmarkContext) -> np.ndarray:
    """For each held-out episode."""
    model, data = session.model.to(benchmark.device), session.data
    episodes = data.split.held_out[: benchmark.episodes]
    mapping = build_state_mapping(data.shards, data.probe.episodes, episodes, data.probe.shape.num_frames)
    probe = fit_probe(model, data.probe, PROBE_WINDOWS, mapping)
    windows = Windows(data.shards, episodes, data.probe.shape, with_state=True)
    errors = metrics.EpisodeMean(len(episodes)).to(benchmark.device)
    for batch, tokens in encoded(
        model, windows, WINDOWS_PER_EPISODE * len(episodes), "Encoding held-out frames"
    ):
        assert batch.state is not None
        targets = mapping.compute_targets(batch.state[:, 0])
        errors.update(mapping.compute_probe_errors(probe(tokens[:, 0]), targets), batch.episode)
    counts, sums = errors.get_episode_sums().T
    return sums / counts
