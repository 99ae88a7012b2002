"""The verdict as a pure function of the measurements. test_gates.py has trained models."""

from dataclasses import replace

import pytest

from truejepa.evaluation.verdict import SCALE_DIAGNOSTICS, Measurements, compute_verdict, find_axes_to_check
from truejepa.report import Record, Scores, StateAxis

R2 = "state_probe_r2"


def build_record(value, is_significant=True):
    return Record(value=value, confidence_interval=(value / 2 if is_significant else -1, 9))


def build_metrics(r2, control, spread=0.5, skill=0.8, advantage=1.0, insignificant=""):
    values = {
        "state_probe_margin": r2 - control,
        "state_rollout_skill": skill,
        "state_rollout_advantage": advantage,
    }
    return (
        {name: Record(value=spread) for name in SCALE_DIAGNOSTICS}
        | {name: build_record(value, name != insignificant) for name, value in values.items()}
        | {R2: Record(value=r2)}
    )


def build_scores(model, **controls):
    return Scores(
        metrics={R2: Record(value=model)},
        controls={name: {R2: Record(value=value)} for name, value in controls.items()},
    )


def build_measurements(r2=0.99, control=0.1, axis_scores=None, **options):
    axis_scores = axis_scores or {"x": build_scores(r2)}
    return Measurements(
        scores=Scores(
            metrics=build_metrics(r2, control, **options),
            controls={"random_encoder": {R2: Record(value=control)}},
        ),
        has_state=True,
        has_actions=True,
        axes=[StateAxis(name=name, columns=(index,)) for index, name in enumerate(axis_scores)],
        axis_scores=axis_scores,
    )


def get_unmet_gates(verdict):
    return {gate.name: gate.result for gate in verdict.gates if gate.result != "pass"}


def remove_evidence(measurements, name):
    scores = measurements.scores
    (scores.controls if name in scores.controls else scores.metrics).pop(name)
    return measurements


@pytest.mark.parametrize(
    ("case", "status", "unmet_gates"),
    [
        ({"r2": 0.99, "control": 0.6}, "pass", ""),
        ({"r2": 0.5, "control": 0.4, "skill": 0.1}, "pass", ""),
        ({"insignificant": "state_probe_margin"}, "inconclusive", "state_probe_margin"),
        ({"r2": 0.49, "control": 0.0}, "fail", "state_probe_r2 worst_axis_r2"),
        ({"r2": 0.94, "control": 0.9}, "fail", "state_probe_margin"),
        ({"r2": 0.999, "control": 0.98}, "inconclusive", "state_probe_margin"),
        ({"control": 0.98, "insignificant": "state_probe_margin"}, "fail", "state_probe_margin"),
        ({"r2": 0.97, "control": 0.98}, "fail", "state_probe_margin"),
        ({"spread": 0.049}, "inconclusive", ""),
        ({"r2": 0.61, "control": 0.6, "spread": 0.01}, "fail", "state_probe_margin"),
        ({"skill": 0.099}, "fail", "state_rollout_skill"),
        ({"control": 0.98, "skill": 0.0}, "fail", "state_probe_margin state_rollout_skill"),
        ({"insignificant": "state_rollout_skill"}, "inconclusive", "state_rollout_skill"),
        ({"advantage": 0.0}, "fail", "state_rollout_advantage"),
        ({"insignificant": "state_rollout_advantage"}, "fail", "state_rollout_advantage"),
    ],
)
def test_the_rules(case, status, unmet_gates):
    verdict = compute_verdict(build_measurements(**case))
    assert (verdict.status, list(get_unmet_gates(verdict))) == (status, unmet_gates.split())
    assert bool(verdict.warnings) == ("spread" in case)


def test_each_gate_is_stored_with_its_value_and_threshold():
    gates = compute_verdict(build_measurements(r2=0.75, control=0.25)).gates
    assert [(gate.name, gate.value, gate.threshold) for gate in gates] == [
        ("state_probe_r2", 0.75, 0.5),
        ("worst_axis_r2", 0.75, 0.5),
        ("state_probe_margin", 0.5, 0.05),
        ("state_rollout_skill", 0.8, 0.1),
        ("state_rollout_advantage", 1.0, 0),
    ]


@pytest.mark.parametrize(
    "absent", [*SCALE_DIAGNOSTICS, R2, "random_encoder", "state_rollout_skill", "state_rollout_advantage"]
)
def test_nothing_passes_with_evidence_missing(absent):
    verdict = compute_verdict(remove_evidence(build_measurements(), absent))
    assert verdict.status == "fail"
    assert absent in verdict.reasons[0]


def test_data_without_actions_needs_skill_but_no_advantage():
    for skill, status in (0.3, "pass"), (0.0, "fail"):
        measurements = remove_evidence(build_measurements(skill=skill), "state_rollout_advantage")
        assert compute_verdict(replace(measurements, has_actions=False)).status == status


def test_the_encoder_scope_has_no_dynamics_gate():
    verdict = compute_verdict(replace(build_measurements(skill=-1), scope="encoder"))
    assert (verdict.status, verdict.scope, len(verdict.gates)) == ("pass", "encoder", 3)


@pytest.mark.parametrize(
    ("controls", "status", "axes_to_check"),
    [
        ({}, "fail", ["angle"]),
        ({"supervised": 0.9}, "fail", []),
        ({"supervised": 0.1}, "inconclusive", []),
        ({"random_encoder": 0.6}, "fail", []),
        ({"random_encoder": 0.6, "supervised": 0.1}, "fail", []),
    ],
)
def test_a_low_axis_fails_unless_nothing_can_read_it(controls, status, axes_to_check):
    axis_scores = {"x": build_scores(0.99), "angle": build_scores(0.3, **controls)}
    measurements = build_measurements(r2=0.645, axis_scores=axis_scores)
    verdict = compute_verdict(measurements)
    assert (verdict.status, get_unmet_gates(verdict)) == (status, {"worst_axis_r2": status})
    assert "angle (R² 0.300)" in " ".join(verdict.reasons)
    assert ("evaluator.latents.state_axes" in verdict.reasons[0]) == (status == "inconclusive")
    assert find_axes_to_check(measurements) == axes_to_check


def test_an_unreadable_axis_does_not_excuse_a_readable_one():
    axis_scores = {"x": build_scores(0.3, supervised=0.9), "target": build_scores(0.0, supervised=0.0)}
    assert compute_verdict(build_measurements(r2=0.15, axis_scores=axis_scores)).status == "fail"


def build_federated(r2=0.99, fedavg=0.9, local=0.6, noised=0.98, noised_axis=0.98, **noised_options):
    strongest, drift = max(fedavg, local), {"frame_drift_deg": Record(value=20)}
    scores = build_scores(r2, random_encoder=0.1, naive_fedavg=fedavg, local_only=local, central=0.999)
    scores.metrics.update(build_metrics(r2, strongest) | drift)
    scores.controls["configured_noise"] = build_metrics(noised, strongest, **noised_options) | drift
    measurements = build_measurements(axis_scores={"x": build_scores(r2, configured_noise=noised_axis)})
    return replace(measurements, scores=scores, scope="full", has_noise=True)


@pytest.mark.parametrize(
    ("case", "status"),
    [
        ({}, "pass"),
        ({"fedavg": 0.945}, "fail"),
        ({"local": 0.945}, "fail"),
        ({"noised": 0.94}, "fail"),
        ({"r2": 0.94, "noised": 0.99}, "fail"),
        ({"spread": 0.01}, "inconclusive"),
        ({"skill": 0.05}, "fail"),
        ({"noised_axis": 0.4}, "fail"),
        ({"fedavg": 0.97}, "inconclusive"),
        ({"fedavg": 0.97, "noised": 0.96}, "fail"),
        ({"fedavg": 0.995}, "fail"),
    ],
)
def test_the_full_scope_needs_every_gate_with_and_without_noise(case, status):
    verdict = compute_verdict(build_federated(**case))
    assert (verdict.status, verdict.scope, len(verdict.gates)) == (status, "full", 10)
    assert "not differential privacy" in verdict.reasons[-1]


@pytest.mark.parametrize(
    "absent",
    ["frame_drift_deg", "random_encoder", "naive_fedavg", "local_only", "configured_noise", "central"],
)
def test_the_full_scope_needs_all_its_evidence_but_the_ceiling(absent):
    assert (compute_verdict(remove_evidence(build_federated(), absent)).status == "pass") == (
        absent == "central"
    )


@pytest.mark.parametrize("r2", [0.9, 0.3])
def test_thin_data_makes_a_pass_and_a_fail_inconclusive(r2):
    measurements = replace(build_measurements(r2), doubts=["Too few."])
    verdict = compute_verdict(measurements)
    assert (verdict.status, verdict.reasons[-1]) == ("inconclusive", "Too few.")
    assert find_axes_to_check(measurements) == []


def test_without_true_state_there_is_no_gate():
    verdict = compute_verdict(replace(build_measurements(spread=0.01), has_state=False, axes=()))
    assert (verdict.status, verdict.gates) == ("inconclusive", ())
    assert "no ground-truth gate" in verdict.reasons[0]
    assert verdict.warnings
