"""From measurements to pass, fail or inconclusive. Only ground truth can pass a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from truejepa.report import (
    CONFIGURED_NOISE,
    LINEAR_DYNAMICS,
    LOCAL_ONLY,
    MIN_ROLLOUT_SKILL,
    MODEL,
    NAIVE_FEDAVG,
    NOT_PRIVATE,
    RANDOM_ENCODER,
    SUPERVISED,
    THRESHOLDS,
    Gate,
    GateResult,
    Record,
    Scope,
    Scores,
    StateAxis,
    Status,
    Verdict,
    get_value,
    group_by_policy,
)

R2, WORST_AXIS_R2, MARGIN = "state_probe_r2", "worst_axis_r2", "state_probe_margin"
SKILL, ADVANTAGE = "state_rollout_skill", "state_rollout_advantage"
SCALE_DIAGNOSTICS = "latent_std_mean", "latent_rms", "latent_std_input", "latent_std_pooled"
REQUIRED_DIAGNOSTICS = {
    "encoder": SCALE_DIAGNOSTICS,
    "single_site": SCALE_DIAGNOSTICS,
    "full": (*SCALE_DIAGNOSTICS, "frame_drift_deg"),
}
REQUIRED_CONTROLS = {
    "encoder": (RANDOM_ENCODER,),
    "single_site": (RANDOM_ENCODER,),
    "full": (RANDOM_ENCODER, NAIVE_FEDAVG, LOCAL_ONLY),
}
CONTROL_DESCRIPTIONS = {
    RANDOM_ENCODER: "the same encoder untrained",
    NAIVE_FEDAVG: "naive FedAvg",
    LOCAL_ONLY: "the best participant alone",
}
WORST_FIRST: tuple[Status, ...] = "fail", "inconclusive", "pass"
MAX_AXES_NAMED = 8
# A review is needed where linear regression on the actions has this skill and the model under half of it.
MIN_LINEAR_SKILL = 0.5
# A review is needed where the latents' std within episodes is under this fraction of their overall std.
MIN_WITHIN_EPISODE_FRACTION = 0.05
NO_STATE = "The data has no true state, so no ground-truth gate exists for it."
NO_GATED_AXIS = "No state axis is left for the gate to read."
THIN_DATA = "The evidence is too thin for a pass or a fail, whatever the gates show."
NO_NOISE_RUN = (
    "The gate needs a run whose noise outweighs each of its clipped updates, which this report lacks. "
    "Add a level of 1.1 or more to protocol.noise.levels."
)
NO_PREDICTOR = "The model has no rollout method, so the verdict covers its encoder alone."
NO_CONTROL = "To measure the margin, give the same architecture with untrained weights as `control`."
UNKNOWN_TRAINING_DATA = (
    "The training episodes are unknown, so the model may have been trained on the scored ones. List them in "
    "`trained_on`, or give `trained_on=[]` if it has seen no episode of this data."
)

Records = Mapping[str, Record]


@dataclass(frozen=True)
class Measurements:
    """Everything that a verdict depends on."""

    scores: Scores
    has_state: bool
    has_actions: bool
    axes: Sequence[StateAxis] = ()
    """Empty if the state was not probed."""
    axis_scores: Mapping[str, Scores] = field(default_factory=dict)
    """`breakdowns.state_axis`."""
    doubts: Sequence[str] = ()
    """Ways in which the evidence is too thin. Any of them makes the verdict inconclusive."""
    scope: Scope = "single_site"
    has_noise: bool = False
    is_training_data_known: bool = True
    """If not, a pass is withheld. A fail stands, since training on the scored episodes only helps a model."""

    @property
    def judged_models(self) -> list[str]:
        has_noise_run = self.scope == "full" and CONFIGURED_NOISE in self.scores.controls
        return [MODEL, CONFIGURED_NOISE] if has_noise_run else [MODEL]

    def get_axis_r2(self, model_name: str) -> dict[str, float]:
        """The defined R² values of the gated axes, by axis name."""
        values = {
            axis.name: get_value(group_by_policy(self.axis_scores[axis.name]).get(model_name, {}), R2)
            for axis in self.axes
            if axis.role == "gated" and axis.name in self.axis_scores
        }
        return {name: value for name, value in values.items() if value is not None}

    def is_axis_readable(self, name: str) -> bool:
        """Whether the model, a control or the supervised network reaches `min_r2` on the axis."""
        values = (get_value(records, R2) for records in group_by_policy(self.axis_scores[name]).values())
        return any(value is not None and value >= THRESHOLDS.min_r2 for value in values)


class _GateOutcome(NamedTuple):
    gate: Gate
    reason: str = ""


class _ModelOutcome(NamedTuple):
    status: Status
    gates: list[Gate]
    reasons: list[str]


def compute_verdict(measurements: Measurements) -> Verdict:
    """A pure function of `measurements`. A gate that was not measured is never passed."""
    axes, models = measurements.axes, group_by_policy(measurements.scores)
    gates: list[Gate] = []
    status: Status
    if not measurements.has_state:
        status, reasons = "inconclusive", [NO_STATE]
    elif axes and not any(axis.role == "gated" for axis in axes):
        status, reasons = "inconclusive", [NO_GATED_AXIS]
    else:
        status, gates, reasons = _judge_model(measurements, MODEL)
        if CONFIGURED_NOISE in measurements.judged_models:
            noised = _judge_model(measurements, CONFIGURED_NOISE)
            status = min(status, noised.status, key=WORST_FIRST.index)
            gates += [g.model_copy(update={"name": f"{CONFIGURED_NOISE}/{g.name}"}) for g in noised.gates]
            reasons.append(f"Under configured noise: {noised.status}. {' '.join(noised.reasons)}")
        elif measurements.scope == "full":
            gates.append(Gate(name=f"{CONFIGURED_NOISE}/{R2}", result="missing", threshold=THRESHOLDS.min_r2))
            status, reasons = "fail", [*reasons, NO_NOISE_RUN]
    reasons += _describe_excluded_axes(axes)
    if measurements.scope == "encoder":
        reasons.append(NO_PREDICTOR)
    if measurements.doubts and status != "inconclusive":
        status, reasons = "inconclusive", [THIN_DATA, *reasons]
    warnings = [
        warning if name == MODEL else f"Under configured noise: {warning}"
        for name in measurements.judged_models
        if (warning := _get_collapse_warning(models[name]))
    ]
    if not measurements.is_training_data_known:
        warnings.append(UNKNOWN_TRAINING_DATA)
    return Verdict(
        status=status,
        scope=measurements.scope,
        reasons=(*reasons, *measurements.doubts, *[NOT_PRIVATE] * measurements.has_noise),
        warnings=tuple(warnings),
        thresholds=THRESHOLDS,
        gates=tuple(gates),
        state_axes=tuple(axes),
    )


def find_axes_to_check(measurements: Measurements) -> list[str]:
    """The axes that would cause a fail although nothing has shown that the inputs contain them."""
    if compute_verdict(measurements).status != "fail":
        return []
    return [name for name in measurements.get_axis_r2(MODEL) if not measurements.is_axis_readable(name)]


def _judge_model(measurements: Measurements, model_name: str) -> _ModelOutcome:
    records, axis_r2 = group_by_policy(measurements.scores)[model_name], measurements.get_axis_r2(model_name)
    required_controls = REQUIRED_CONTROLS[measurements.scope]
    control_r2 = {
        name: get_value(measurements.scores.controls.get(name, {}), R2) for name in required_controls
    }
    outcomes = [_check_r2(records), _check_axes(axis_r2), _check_margin(records, control_r2)]
    if measurements.scope != "encoder":
        outcomes.append(_check_skill(records))
        if measurements.has_actions:
            outcomes.append(_check_advantage(records))
    gates = [outcome.gate for outcome in outcomes]
    reasons = [outcome.reason for outcome in outcomes if outcome.reason]

    if model_name == MODEL and any(gate.name == SKILL and gate.result == "pass" for gate in gates):
        reasons += _describe_unpredicted_axes(measurements.axis_scores)

    low_axes = [name for name, value in axis_r2.items() if value < THRESHOLDS.min_r2]
    supervised_r2 = measurements.get_axis_r2(SUPERVISED)
    unreadable = [
        name for name in low_axes if name in supervised_r2 and not measurements.is_axis_readable(name)
    ]
    if unreadable:
        described = _format_axes({name: supervised_r2[name] for name in unreadable})
        reasons.insert(
            0 if unreadable == low_axes else len(reasons),
            f"Even a supervised network cannot read {described} from the inputs, so they may not show that "
            "state. To judge the model without it, list the other axes in evaluator.latents.state_axes.",
        )
    if unreadable and unreadable == low_axes:
        # Every gate averages over the unreadable axes, so no failure can be attributed to the model.
        gates = [g.model_copy(update={"result": "inconclusive"}) if g.result == "fail" else g for g in gates]

    missing = [gate.name for gate in gates if gate.result == "missing"]
    missing += [name for name in REQUIRED_DIAGNOSTICS[measurements.scope] if get_value(records, name) is None]
    missing += [name for name, value in control_r2.items() if value is None]
    if missing:
        explanations = [f"{name}: {records[name].notes}" for name in missing if name in records]
        if not {R2, SKILL}.intersection(missing) <= records.keys():
            explanations.append("Evaluate with both of the evaluators `latents` and `rollout`.")
        elif RANDOM_ENCODER not in measurements.scores.controls:
            explanations.append(NO_CONTROL)
        summary = f"The gate needs {', '.join(missing)}, which this report lacks."
        return _ModelOutcome("fail", gates, [" ".join([summary, *explanations]), *reasons])
    status = next(status for status in WORST_FIRST if any(gate.result == status for gate in gates))
    if status == "pass" and _get_collapse_warning(records):
        reasons.append("The gates are met under a collapse warning, so a person must review the model.")
        status = "inconclusive"
    if status == "pass" and model_name == MODEL and (triggers := list(_find_review_triggers(measurements))):
        status, reasons = "inconclusive", [*triggers, *reasons]
    return _ModelOutcome(status, gates, reasons)


def _find_review_triggers(measurements: Measurements) -> Iterable[str]:
    """Reasons to doubt a model that meets every gate. They can withhold a pass, but never cause a fail."""
    if not measurements.is_training_data_known:
        yield "The gates are met, but a pass needs episodes that the model is known not to have seen."
    within, overall = (
        get_value(measurements.scores.metrics, f"latent_std_{name}") for name in ("time", "pooled")
    )
    if within is not None and overall is not None and within < MIN_WITHIN_EPISODE_FRACTION * overall:
        yield "The gates are met, but the latents barely vary within an episode. They may only identify it."
    weak_axes = []
    for name, scores in measurements.axis_scores.items():
        skill, linear = (
            get_value(group_by_policy(scores).get(model_name, {}), SKILL)
            for model_name in (MODEL, LINEAR_DYNAMICS)
        )
        if skill is not None and linear is not None and linear >= MIN_LINEAR_SKILL and skill < linear / 2:
            weak_axes.append(f"{name} ({skill:.2f} against {linear:.2f})")
    if weak_axes:
        yield (
            "The gates are met, but the rollout has under half the skill of a linear regression on the "
            f"actions: {_join_names(weak_axes)}. Check the predictor, and the timing of the actions."
        )


def _compare_with_threshold(name: str, value: float | None, threshold: float) -> Gate:
    result: GateResult = "missing" if value is None else "pass" if value >= threshold else "fail"
    return Gate(name=name, result=result, value=value, threshold=threshold)


def _check_r2(records: Records) -> _GateOutcome:
    gate = _compare_with_threshold(R2, get_value(records, R2), THRESHOLDS.min_r2)
    if gate.result != "fail":
        return _GateOutcome(gate)
    return _GateOutcome(gate, f"Held-out R² is {gate.value:.4f}, under the floor of {gate.threshold}.")


def _check_axes(axis_r2: Mapping[str, float]) -> _GateOutcome:
    gate = _compare_with_threshold(WORST_AXIS_R2, min(axis_r2.values(), default=None), THRESHOLDS.min_r2)
    if gate.result != "fail":
        return _GateOutcome(gate)
    low_axes = {name: value for name, value in axis_r2.items() if value < gate.threshold}
    return _GateOutcome(gate, f"These gated axes are under {gate.threshold}: {_format_axes(low_axes)}.")


def _check_margin(records: Records, control_r2: Mapping[str, float | None]) -> _GateOutcome:
    r2, controls = get_value(records, R2), {name: v for name, v in control_r2.items() if v is not None}
    if r2 is None or len(controls) < len(control_r2):
        return _GateOutcome(_compare_with_threshold(MARGIN, None, THRESHOLDS.min_margin))
    strongest = max(controls.values())
    gate = _compare_with_threshold(MARGIN, r2 - strongest, THRESHOLDS.min_margin)
    inconclusive = gate.model_copy(update={"result": "inconclusive"})
    against = ", ".join(f"{value:.4f} for {CONTROL_DESCRIPTIONS[name]}" for name, value in controls.items())
    summary = f"Held-out R² is {r2:.4f}, against {against}."
    is_significant = r2 > strongest and _is_interval_positive(records.get(MARGIN))
    if gate.result == "pass" and is_significant:
        return _GateOutcome(gate, summary)
    if gate.result == "pass":
        return _GateOutcome(
            inconclusive, f"{summary} The margin has no interval above 0, so it may be chance."
        )
    if strongest > THRESHOLDS.saturated_control_r2 and is_significant:
        return _GateOutcome(
            inconclusive,
            f"{summary} The model is reliably better, but a control above {THRESHOLDS.saturated_control_r2} "
            f"leaves no room for a margin of {gate.threshold}. Judge it on harder data.",
        )
    return _GateOutcome(
        gate, f"{summary} The margin of {gate.value:.4f} is under the required {gate.threshold}."
    )


def _check_skill(records: Records) -> _GateOutcome:
    gate = _compare_with_threshold(SKILL, get_value(records, SKILL), MIN_ROLLOUT_SKILL)
    if gate.result == "fail":
        return _GateOutcome(
            gate,
            f"The dynamics gate is not met: {SKILL} is {gate.value:.4f}, under {gate.threshold}.",
        )
    if gate.result == "pass" and not _is_interval_positive(records[SKILL]):
        return _GateOutcome(
            gate.model_copy(update={"result": "inconclusive"}),
            f"{SKILL} is {gate.value:.4f}, but has no interval above 0, so it may be chance.",
        )
    return _GateOutcome(gate)


def _check_advantage(records: Records) -> _GateOutcome:
    gate = _compare_with_threshold(ADVANTAGE, get_value(records, ADVANTAGE), 0)
    if gate.result == "missing" or (gate.result == "pass" and _is_interval_positive(records[ADVANTAGE])):
        return _GateOutcome(gate)
    return _GateOutcome(
        gate.model_copy(update={"result": "fail"}),
        f"The dynamics gate is not met: {ADVANTAGE} is {gate.value:.4f} and has no interval above 0, so the "
        "true actions predict no better than shuffled ones.",
    )


def _is_interval_positive(record: Record | None) -> bool:
    return record is not None and record.confidence_interval is not None and record.confidence_interval[0] > 0


def _get_collapse_warning(records: Records) -> str | None:
    spread = get_value(records, "latent_std_pooled")
    if spread is None or spread >= THRESHOLDS.collapse_std:
        return None
    return (
        f"Possible collapse: the pooled latents' std across inputs is {spread:.3g}, under "
        f"{THRESHOLDS.collapse_std}. A healthy rank or a small loss does not clear this."
    )


def _describe_unpredicted_axes(axis_scores: Mapping[str, Scores]) -> Iterable[str]:
    """The gate averages over axes, since no model has skill on an axis that is static or moves at random."""
    skills = {name: get_value(scores.metrics, SKILL) for name, scores in axis_scores.items()}
    if names := [name for name, skill in skills.items() if skill is not None and skill < MIN_ROLLOUT_SKILL]:
        yield (
            f"State axes with a rollout skill under {MIN_ROLLOUT_SKILL}: {_join_names(names)}. "
            "Only the mean over axes is gated."
        )


def _describe_excluded_axes(axes: Sequence[StateAxis]) -> Iterable[str]:
    streams = sorted({name for axis in axes for name in axis.given_by})
    subject = (
        f"stream {streams[0]} contains" if len(streams) == 1 else f"streams {', '.join(streams)} contain"
    )
    for role, template in [
        ("given", "The input {subject} the state {names}, which the gate therefore does not read."),
        ("deselected", "evaluator.latents.state_axes leaves {names} out of the gate."),
        ("constant", "The gate does not read {names}: constant in the fit or held-out episodes."),
    ]:
        if names := [axis.name for axis in axes if axis.role == role]:
            yield template.format(subject=subject, names=_join_names(names))


def _format_axes(r2_by_axis: Mapping[str, float]) -> str:
    return _join_names([f"{name} (R² {value:.3f})" for name, value in r2_by_axis.items()])


def _join_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_AXES_NAMED
    return ", ".join(names[:MAX_AXES_NAMED]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
