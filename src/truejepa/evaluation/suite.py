"""From a model and its data to a report. Training, `eval.py` and `evaluate_model` share this path."""

import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version

import numpy as np
import torch

from truejepa.evaluation.base import EvaluationContext, EvaluationResults, Evaluator
from truejepa.evaluation.dataset import EvaluationData, load_evaluation_data
from truejepa.evaluation.latents import LatentEvaluator
from truejepa.evaluation.rollout import RolloutEvaluator
from truejepa.evaluation.supervised import run_supervised_check
from truejepa.evaluation.verdict import REQUIRED_CONTROLS, Measurements, compute_verdict, find_axes_to_check
from truejepa.findings import summarize_findings
from truejepa.models.checkpoint import Checkpoint, Curves, hash_weights
from truejepa.models.latent_model import EvaluableModel
from truejepa.report import (
    CONFIGURED_NOISE,
    MODEL,
    RANDOM_ENCODER,
    STATE_AXIS,
    ExternalSummary,
    Federation,
    Provenance,
    Report,
    Sample,
    Scope,
    SplitSummary,
    Training,
)
from truejepa.training.hardware import get_device_name

PACKAGES = ("truejepa", "torch", "lightning", "torchmetrics", "numpy")
MAX_FINDINGS_PER_KIND = 20
GATE_EVALUATORS: dict[str, type[Evaluator]] = {"latents": LatentEvaluator, "rollout": RolloutEvaluator}

ControlScorer = Callable[[EvaluationContext, Sequence[Evaluator], EvaluationResults], Mapping[str, str]]
"""Adds the results of a protocol's own controls, and returns the hashes of their weights by name."""


@dataclass(frozen=True)
class EvaluationInput:
    """A model, its control, its data, and what the report records of their origin."""

    model: EvaluableModel
    untrained: EvaluableModel | None
    data: EvaluationData
    stride: int
    seed: int
    model_sha256: str
    controls_sha256: Mapping[str, str]
    config_sha256: str
    training: Training | None = None
    curves: Curves = field(default_factory=dict)
    federation: Federation | None = None
    score_controls: ControlScorer | None = None
    external: ExternalSummary | None = None

    @property
    def scope(self) -> Scope:
        return "full" if self.federation else "single_site" if self.model.history else "encoder"


@dataclass(frozen=True)
class Evaluation:
    report: Report
    context: EvaluationContext
    results: EvaluationResults
    curves: Curves
    exportable: bool
    """True only if the training data is exportable too, since a decoder can reproduce it."""
    episode_rows: Sequence[tuple[int, Sample]] = ()
    """A benchmark's per-episode rows, each with its training seed."""


def evaluate(
    checkpoint: Checkpoint,
    evaluators: Sequence[Evaluator],
    device: torch.device,
    source: str | None = None,
    score_controls: ControlScorer | None = None,
) -> Evaluation:
    """Evaluate a checkpoint on the held-out part of its own data, or on the unseen episodes of `source`."""
    # This may restore the mean images that a bundle omits, so it precedes building the models.
    data = load_evaluation_data(checkpoint, source)
    model, untrained = checkpoint.build_model().to(device), checkpoint.build_untrained_model().to(device)
    inputs = EvaluationInput(
        model=model,
        untrained=untrained,
        data=data,
        stride=checkpoint.run.stride,
        seed=checkpoint.run.seed,
        model_sha256=checkpoint.sha256,
        controls_sha256={RANDOM_ENCODER: hash_weights(untrained)},
        config_sha256=checkpoint.config_sha256,
        training=checkpoint.training,
        curves=checkpoint.curves,
        federation=checkpoint.federation,
        score_controls=score_controls,
    )
    return run_evaluation(inputs, evaluators)


def run_evaluation(inputs: EvaluationInput, evaluators: Sequence[Evaluator]) -> Evaluation:
    """Run `evaluators` and compute the verdict. Every report is produced here."""
    model, (source, shards, seen, doubts) = inputs.model, inputs.data
    fit, held_out = seen.split_for_evaluation(shards.entries, needs_fit=bool(shards.spec.state_axes))
    familiar = np.flatnonzero(np.isin([entry.digest for entry in shards.entries], seen.familiar))
    by_group = seen.by == "group"
    context = EvaluationContext(
        model, inputs.untrained, inputs.stride, shards, fit, held_out, familiar, by_group
    )
    results, hashes = EvaluationResults(doubts=list(doubts)), dict(inputs.controls_sha256)
    # The dynamics gate reads the probe that `LatentEvaluator` fits.
    evaluators = sorted(evaluators, key=lambda evaluator: not isinstance(evaluator, LatentEvaluator))
    with torch.inference_mode():
        for evaluator in evaluators:
            evaluator.evaluate(context, results)
        if inputs.score_controls:
            hashes |= inputs.score_controls(context, evaluators, results)
    _add_margins(results, REQUIRED_CONTROLS[inputs.scope])
    if axis_names := find_axes_to_check(_collect_measurements(inputs, results)):
        run_supervised_check(context, results, axis_names)
    measurements = _collect_measurements(inputs, results)

    scored = [shards.entries[index] for index in held_out]
    provenance = Provenance(
        checkpoint_sha256=inputs.model_sha256,
        controls_sha256=hashes,
        data_sha256=shards.sha256,
        config_sha256=inputs.config_sha256,
        contact_thresholds=shards.spec.thresholds,
        import_findings=summarize_findings(shards.manifest.findings, MAX_FINDINGS_PER_KIND),
        source=source,
        streams={
            name: f"{stream.kind} {stream.format_shape()}" for name, stream in shards.spec.streams.items()
        },
        action_dim=model.action_dim,
        seed=inputs.seed,
        split=SplitSummary(
            by=seen.by,
            fit_episodes=len(fit),
            held_out_episodes=tuple(entry.id for entry in scored),
            held_out_groups=tuple(sorted({entry.group for entry in scored})),
        ),
        evaluators=tuple(map(repr, evaluators)),
        versions={"python": platform.python_version(), **{name: version(name) for name in PACKAGES}},
        device=get_device_name(model.device),
    )
    report = Report(
        metrics=measurements.scores.metrics,
        controls=measurements.scores.controls,
        breakdowns=results.build_breakdowns(),
        verdict=compute_verdict(measurements),
        training=inputs.training,
        provenance=provenance,
        federation=inputs.federation,
        external=inputs.external,
        contact_exclusions=results.contact_exclusions,
    )
    return Evaluation(
        report, context, results, inputs.curves, shards.spec.exportable and model.spec.exportable
    )


def _add_margins(results: EvaluationResults, required_controls: Sequence[str]) -> None:
    """The R² of the model, and of its noise run if it has one, over that of the strongest control."""
    metric = "state_probe_r2"
    r2 = {name: value for name in required_controls if (value := results.get_value(name, metric)) is not None}
    if not r2:
        return
    strongest = max(r2, key=r2.__getitem__)
    notes = f"{metric} minus that of {strongest}" + ", the strongest required control" * (
        len(required_controls) > 1
    )
    for model_name in MODEL, CONFIGURED_NOISE:
        if margin := results.compute_difference(model_name, strongest, metric, notes):
            results.add(model_name, "state_probe_margin", margin)


def _collect_measurements(inputs: EvaluationInput, results: EvaluationResults) -> Measurements:
    spec = inputs.data.shards.spec
    return Measurements(
        scores=results.build_scores(),
        has_state=bool(spec.state_axes),
        has_actions=spec.action is not None,
        axes=results.probe.mapping.axes if results.probe else (),
        axis_scores=results.build_breakdowns().get(STATE_AXIS, {}),
        doubts=results.doubts,
        scope=inputs.scope,
        has_noise=bool(inputs.federation and inputs.federation.noise_levels),
        is_training_data_known=not inputs.external or inputs.external.training_episodes is not None,
    )
