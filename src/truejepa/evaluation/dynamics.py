"""The dynamics gate: the fitted probe applied to open-loop rollouts, against an action-blind baseline."""

import time

import torch
from torch import Tensor

from truejepa.data.windows import Batch, Windows
from truejepa.evaluation.base import EvaluationContext, EvaluationResults, FittedProbe, measured, row_name
from truejepa.evaluation.decoded import Rollouts, add_donor_actions
from truejepa.evaluation.verdict import ADVANTAGE, SKILL
from truejepa.metrics import Affine, LinearProbe, StateRolloutSkill
from truejepa.progress import track
from truejepa.report import ACTION_BLIND, LINEAR_DYNAMICS, MODEL, SHUFFLED_ACTIONS, STATE_AXIS, Record

ERROR = "state_rollout_error"
# Sampling error in the baseline would raise the skill by about (targets + 1) / windows.
BASELINE_WINDOWS = 4096
# A diverged rollout gets this standardised error, so that its window is not dropped.
DIVERGED_ERROR = 1e12
UNDEFINED_REASON = "the action-blind baseline has no error"


def evaluate_state_rollouts(
    context: EvaluationContext, results: EvaluationResults, horizon: int, max_windows: int
) -> None:
    """Add `state_rollout_skill`, overall and by axis, and its advantage over shuffled actions."""
    started = time.perf_counter()
    fit_windows, windows = (context.forecasts(part, horizon) for part in (context.fit, context.held_out))
    probe = results.probe
    if probe is None or not probe.mapping.gated_indices or not len(fit_windows) or not len(windows):
        notes = f"Undefined: {_explain_undefined_skill(context, probe, horizon)}."
        results.add(MODEL, SKILL, Record(value=None, notes=notes, role="gate"))
        if probe is not None and probe.mapping.gated_indices:
            results.doubts.append("The episodes are too short for the dynamics gate.")
        return
    mapping, baselines = probe.mapping, _fit_baselines(context, probe, fit_windows)
    predictors = [MODEL, SHUFFLED_ACTIONS] if context.shards.spec.action else [MODEL]
    skills = {name: StateRolloutSkill(len(context.held_out)) for name in predictors}
    axis_skills = {
        (name, column): StateRolloutSkill(len(context.held_out))
        for name in (MODEL, LINEAR_DYNAMICS)
        if name == MODEL or name in baselines
        for column in range(len(mapping.gated_indices))
    }
    batches = add_donor_actions(windows, windows.spread(max_windows), windows.batch_size(windows.shape.near))
    for indices, donors in track(batches, "Probing rollouts", len(batches)):
        rollouts, batch = Rollouts(context.model, windows, indices, donors), windows.gather(indices)
        targets = _compute_future_targets(probe, batch, horizon).to(context.model.device)
        predictions = {name: probe(latents) for name, latents in rollouts.latents.items()}
        for name, inputs in _build_baseline_inputs(
            probe(rollouts.start[:, 0]), rollouts.context, horizon
        ).items():
            predictions[name] = baselines[name](inputs).view_as(targets)
        errors = {}
        for name, predicted in predictions.items():
            by_axis = mapping.compute_standardized_errors(predicted, targets).mean(dim=1).cpu()
            errors[name] = by_axis.nan_to_num(DIVERGED_ERROR).clamp(max=DIVERGED_ERROR)
            results.samples += context.samples(
                row_name(name, ERROR), batch, windows.shape.history - 1, errors[name].mean(dim=1)
            )
        for name, skill in skills.items():
            skill.update(errors[name].mean(dim=1), errors[ACTION_BLIND].mean(dim=1), batch.episode)
        for (name, column), skill in axis_skills.items():
            skill.update(errors[name][:, column], errors[ACTION_BLIND][:, column], batch.episode)

    seconds = time.perf_counter() - started
    notes = f"1 − the state MSE of a probed {horizon}-step rollout over that of an action-blind baseline."
    for name, skill in skills.items():
        results.add(name, SKILL, measured(skill, "gate", seconds, notes, UNDEFINED_REASON))
        results.sums[name, SKILL] = skill
    for (name, column), skill in axis_skills.items():
        record = measured(skill, "supporting", seconds, notes, UNDEFINED_REASON)
        results.add(name, SKILL, record, (STATE_AXIS, mapping.axes[mapping.gated_indices[column]].name))
    notes = f"{SKILL} minus that under shuffled actions"
    if advantage := results.compute_difference(MODEL, SHUFFLED_ACTIONS, SKILL, notes):
        results.add(MODEL, ADVANTAGE, advantage)


def _fit_baselines(context: EvaluationContext, probe: FittedProbe, windows: Windows) -> dict[str, Affine]:
    """Least squares from each of `_build_baseline_inputs` to the future targets `(B, horizon × K)`."""
    model, shape = context.model, windows.shape
    regressions: dict[str, LinearProbe] = {}
    batches, last = windows.batched(BASELINE_WINDOWS), slice(shape.history - 1, shape.history)
    for indices in track(batches, "Fitting the linear baselines", len(batches)):
        batch = windows.gather(indices).to(model.device)
        tokens = model.encoder(
            {name: clips[:, last] for name, clips in batch.streams.items()}, batch.references
        )
        targets = _compute_future_targets(probe, batch, shape.horizon).flatten(1)
        for name, inputs in _build_baseline_inputs(probe(tokens[:, 0]), batch, shape.horizon).items():
            if name not in regressions:
                regressions[name] = LinearProbe(inputs.shape[1], targets.shape[1]).to(model.device)
            regressions[name].update(inputs, targets)
    return {name: regression.compute() for name, regression in regressions.items()}


def _build_baseline_inputs(probed: Tensor, batch: Batch, horizon: int) -> dict[str, Tensor]:
    """The probed last observation `(B, K)` alone, and with the future actions where there are any."""
    if batch.plan is None:
        return {ACTION_BLIND: probed}
    actions = batch.plan[:, -horizon:].flatten(1)
    return {ACTION_BLIND: probed, LINEAR_DYNAMICS: torch.cat([probed, actions], dim=1)}


def _compute_future_targets(probe: FittedProbe, batch: Batch, horizon: int) -> Tensor:
    assert batch.state is not None
    return probe.mapping.compute_targets(batch.state[:, -horizon:])


def _explain_undefined_skill(context: EvaluationContext, probe: FittedProbe | None, horizon: int) -> str:
    if not context.shards.spec.state_axes:
        return "the data has no true state"
    if probe is None:
        return "it needs the probe of the evaluator `latents`"
    if not probe.mapping.gated_indices:
        return "no state axis is gated"
    return (
        f"it needs a fit episode and a held-out episode of {context.stride * horizon + 1} frames. "
        "Lower evaluator.rollout.horizon"
    )
