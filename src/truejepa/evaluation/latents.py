"""The state probe and the scale diagnostics, for the model and for its own untrained weights."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveInt

from truejepa import metrics
from truejepa.data.state_axes import StateMapping, build_state_mapping
from truejepa.data.windows import Windows
from truejepa.evaluation.base import (
    EvaluationContext,
    EvaluationResults,
    Evaluator,
    FittedProbe,
    encoded,
    measured,
    row_name,
)
from truejepa.evaluation.verdict import NO_GATED_AXIS, NO_STATE, R2
from truejepa.models.latent_model import EvaluableModel
from truejepa.report import MODEL, RANDOM_ENCODER, STATE_AXIS, THRESHOLDS, Record, Role

POINTS_DRAWN = 2000


@dataclass(frozen=True)
class ProbedStates:
    """Held-out targets `(n, K)` of `mapping`, and each encoder's probed estimate of them."""

    mapping: StateMapping
    true: np.ndarray
    probed: dict[str, np.ndarray]


class LatentEvaluator(Evaluator):
    scores_rivals = True

    max_windows: PositiveInt = 8192
    fit_windows_per_dim: PositiveInt = 64
    state_axes: Annotated[tuple[str | int, ...], Field(min_length=1)] | None = None
    """The axes that the gates read, by name or index. None selects all."""

    def evaluate(self, context: EvaluationContext, results: EvaluationResults) -> None:
        mapping = None
        if context.shards.spec.state_axes:
            num_frames = context.model.architecture.num_frames
            mapping = build_state_mapping(
                context.shards, context.fit, context.held_out, num_frames, self.state_axes
            )
        models = {MODEL: context.model} | ({RANDOM_ENCODER: context.untrained} if context.untrained else {})
        points = {
            model_name: self._measure(model_name, model, mapping, context, results)
            for model_name, model in models.items()
        }
        if mapping and (ours := points[MODEL]) is not None:
            results.doubts += self._list_warnings(context)
            probed = {model_name: theirs[1] for model_name, theirs in points.items() if theirs is not None}
            results.exhibits.append(ProbedStates(mapping, ours[0], probed))

    def _list_warnings(self, context: EvaluationContext) -> Iterator[str]:
        """On a few clips, noise in the probe alone can carry an untrained encoder over the margin."""
        width, scored = context.model.architecture.latent_dim, min(len(context.held_out), self.max_windows)
        fitted = min(len(context.windows(context.fit)), self.fit_windows_per_dim * width)
        if fitted < (needed := THRESHOLDS.min_fit_windows_per_dim * width):
            yield f"The probe is unreliable: it was fitted on {fitted:,} frames, and a pass needs {needed:,}."
        if scored < THRESHOLDS.min_held_out_episodes:
            yield f"Held-out episodes: {scored}, where a pass needs {THRESHOLDS.min_held_out_episodes}."

    def _measure(
        self,
        model_name: str,
        model: EvaluableModel,
        mapping: StateMapping | None,
        context: EvaluationContext,
        results: EvaluationResults,
    ) -> np.ndarray | None:
        """Returns a sample of the true and the probed targets, as `(2, n, K)`."""
        started, episode_count = time.perf_counter(), len(context.held_out)
        probe = None
        if mapping:
            limit = self.fit_windows_per_dim * model.architecture.latent_dim
            probe = fit_probe(model, context.windows(context.fit), limit, mapping)
            r2 = mapping.build_r2_metric(episode_count).to(model.device)
        diagnostics = _build_diagnostics(model, episode_count)
        windows, pairs = context.windows(context.held_out), []
        for batch, tokens in encoded(model, windows, self.max_windows, "Encoding held-out frames"):
            for metric, _, _ in diagnostics.values():
                metric.update(tokens[:, 0], batch.episode)
            if probe and batch.state is not None:
                probed, targets = probe(tokens[:, 0]), probe.mapping.compute_targets(batch.state[:, 0])
                r2.update(probed, targets, batch.episode)
                errors = probe.mapping.compute_probe_errors(probed, targets)
                results.samples += context.samples(
                    row_name(model_name, "state_probe_error"), batch, 0, errors
                )
                pairs.append(torch.stack([targets, probed]).cpu())
        seconds = time.perf_counter() - started

        for name, (metric, role, notes) in diagnostics.items():
            results.add(
                model_name,
                name,
                measured(metric, role, seconds, notes, "the latents it compares do not vary"),
            )
        if not probe:
            results.add(model_name, R2, Record(value=None, notes=NO_STATE, role="gate"))
            return None
        notes = "Held-out R² of a linear probe from pooled latents to true state."
        record = Record(value=None, notes=NO_GATED_AXIS, role="gate")
        if probe.mapping.gated_indices:
            record = measured(r2, "gate", seconds, notes, "the true state is constant")
        results.add(model_name, R2, record)
        results.sums[model_name, R2] = r2
        for index, axis in enumerate(probe.mapping.axes):
            if axis.role != "constant":
                axis_role: Role = "gate" if axis.role == "gated" else "supporting"
                axis_r2 = r2.select_axis(probe.mapping.target_slices[index])
                record = measured(axis_r2, axis_role, seconds, notes, "the axis is constant")
                results.add(model_name, R2, record, (STATE_AXIS, axis.name))
        if model_name == MODEL:
            results.probe = probe
        points = torch.cat(pairs, dim=1).numpy()
        return points[:, :: points.shape[1] // POINTS_DRAWN + 1]


def fit_probe(model: EvaluableModel, windows: Windows, limit: int, mapping: StateMapping) -> FittedProbe:
    probe = metrics.LinearProbe(model.architecture.latent_dim, mapping.target_dim).to(model.device)
    for batch, tokens in encoded(model, windows, limit, "Fitting the probe"):
        assert batch.state is not None
        probe.update(tokens[:, 0].mean(dim=1), mapping.compute_targets(batch.state[:, 0]))
    return FittedProbe(mapping, probe.compute())


def _build_diagnostics(
    model: EvaluableModel, episodes: int
) -> dict[str, tuple[metrics.EpisodeMetric, Role, str]]:
    width, num_tokens = model.architecture.latent_dim, model.encoder.num_tokens
    with model.device:
        return {
            "latent_std_mean": (
                metrics.LatentStdMean(width),
                "diagnostic",
                "Std over windows and tokens. Token positions alone can keep it high.",
            ),
            "latent_rms": (metrics.LatentRms(), "diagnostic", "Root mean square, shared offset included."),
            "latent_std_input": (
                metrics.LatentStdInput(num_tokens, width),
                "diagnostic",
                "Std across inputs at each token position. It is 0 if the input is ignored.",
            ),
            "latent_std_pooled": (
                metrics.LatentStdPooled(width),
                "diagnostic",
                "Std across inputs of the pooled latents. It triggers the collapse warning.",
            ),
            "latent_std_time": (
                metrics.LatentStdTime(episodes, width),
                "diagnostic",
                "Std of the pooled latents within episodes. It is 0 if the encoder only tells them apart.",
            ),
            "effective_rank": (
                metrics.EffectiveRank(width),
                "supporting",
                "Exponential of the entropy of the pooled latents' spectrum. Blind to scale.",
            ),
            "effective_dim": (
                metrics.EffectiveDim(width),
                "supporting",
                "Participation ratio of the pooled latents' spectrum. Blind to scale.",
            ),
        }
