"""Scores the other methods of a federated run as the model itself is scored, and selects its controls."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from truejepa.evaluation.base import EvaluationContext, EvaluationResults, Evaluator, row_name
from truejepa.models.checkpoint import Checkpoint, hash_weights
from truejepa.progress import track
from truejepa.report import (
    CENTRAL,
    CONFIGURED_NOISE,
    LOCAL_ONLY,
    MODEL,
    NAIVE_FEDAVG,
    NOT_PRIVATE,
    STATE_AXIS,
    Federation,
    Record,
    format_local_run_name,
)


def score_other_methods(
    checkpoint: Checkpoint,
    context: EvaluationContext,
    evaluators: Sequence[Evaluator],
    results: EvaluationResults,
) -> dict[str, str]:
    """Add each method under the axis `method`, and up to four as controls. Return their weights' hashes."""
    if not (federation := checkpoint.federation):
        return {}
    by_method, hashes = {}, {}
    for name in track(checkpoint.rivals, "Scoring the other methods", len(checkpoint.rivals)):
        model = checkpoint.rival(name).to(context.model.device)
        hashes[name], by_method[name] = hash_weights(model), EvaluationResults()
        method_context = replace(context, model=model, untrained=None, familiar=context.familiar[:0])
        for evaluator in (evaluator for evaluator in evaluators if evaluator.scores_rivals):
            evaluator.evaluate(method_context, by_method[name])
        _add_drift(federation, name, by_method[name])
        for (model_name, metric, part), record in by_method[name].records.items():
            if model_name == MODEL and not part:
                results.add(MODEL, metric, record, ("method", name))
    _add_drift(federation, MODEL, results)
    for control, (name, remark) in _select_controls(federation, by_method).items():
        _add_as_control(by_method[name], control, remark, results)
        hashes[control] = hashes[name]
    if (round_count := len(federation.rounds)) < federation.planned_rounds:
        results.doubts.append(
            f"The run is unfinished: it has {round_count} of {federation.planned_rounds} rounds."
        )
    return hashes


def _add_as_control(method: EvaluationResults, control: str, remark: str, results: EvaluationResults) -> None:
    for (model_name, metric, part), record in method.records.items():
        if model_name == MODEL and not part:
            results.add(
                control, metric, record.model_copy(update={"notes": f"{record.notes} {remark}".strip()})
            )
        elif model_name == MODEL and part and part[0] == STATE_AXIS:
            results.add(control, metric, record, part)
    own_rows = (row for row in method.samples if "/" not in row.metric)
    results.samples += (row._replace(metric=row_name(control, row.metric)) for row in own_rows)
    results.sums |= {(control, metric): sums for (name, metric), sums in method.sums.items() if name == MODEL}
    if excess := results.compute_difference(
        control, MODEL, "contact_mse", "Its contact_mse less the model's"
    ):
        results.add(control, "contact_mse_excess", excess)


def compute_ranking_score(r2: float | None, contact_mse: float | None) -> float:
    """What ranks the models that participants train alone: R², or without true state their touch."""
    return r2 if r2 is not None else -np.inf if contact_mse is None else -contact_mse


def _select_controls(
    federation: Federation, by_method: Mapping[str, EvaluationResults]
) -> dict[str, tuple[str, str]]:
    """For each control that the run has, the model that stands for it and a remark."""
    found = {NAIVE_FEDAVG: (NAIVE_FEDAVG, "")}
    # Ranked on the held-out episodes, which can only make the best harder to beat.
    merits = {
        name: compute_ranking_score(
            by_method[name].get_value(MODEL, "state_probe_r2"),
            by_method[name].get_value(MODEL, "contact_mse"),
        )
        for name in map(format_local_run_name, range(len(federation.participants)))
        if name in by_method
    }
    if max(merits.values(), default=-np.inf) > -np.inf:
        best = max(merits, key=merits.__getitem__)
        found[LOCAL_ONLY] = best, f"It is {best}, the best of {len(merits)}."
    found[CENTRAL] = CENTRAL, "A ceiling, which the model need not beat."
    if noised := federation.noise_run_to_judge():
        found[CONFIGURED_NOISE] = noised, f"It is {noised}. {NOT_PRIVATE}"
    return {control: chosen for control, chosen in found.items() if chosen[0] in by_method}


def _add_drift(federation: Federation, method: str, results: EvaluationResults) -> None:
    if not federation.series(method, "bytes_sent"):
        return
    by_round, last = federation.series(method, "frame_drift_deg"), len(federation.rounds)
    notes = "Undefined: a participant's latents do not vary over the public probe."
    if last in by_round:
        notes = (
            "The largest rotation between two participants' latents on the public probe, before the last "
            f"averaging. Over all rounds it was {max(by_round.values()):.1f} at most."
        )
    record = Record(
        value=by_round.get(last), sample_size=federation.landmarks, notes=notes, role="diagnostic"
    )
    results.add(MODEL, "frame_drift_deg", record)
