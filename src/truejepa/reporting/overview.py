"""The first screen of a report, as rows of text that the terminal and the HTML page both show."""

from typing import NamedTuple

from truejepa.comparison.directions import infer_direction
from truejepa.report import (
    MODEL,
    RANDOM_ENCODER,
    STATE_AXIS,
    SUPERVISED,
    Gate,
    Record,
    Report,
    StateAxis,
    group_by_policy,
)

# The metrics whose direction `infer_direction` cannot infer from the name.
DIRECTIONS = {
    "state_probe_margin": "higher",
    "state_rollout_skill": "higher",
    "state_rollout_advantage": "higher",
    "skill_vs_identity": "lower",
    "goal_energy": "lower",
    "contact_mse_delta": "lower",
    "tactile_mse_delta": "lower",
    "onset_median_steps": "lower",
    "memory_horizon": "higher",
    "blackout_horizon": "higher",
    "context_utilization": "higher",
    "generalization_gap_normalized": "lower",
}


class GateRow(NamedTuple):
    gate: Gate
    record: Record | None
    requirement: str


class AxisRow(NamedTuple):
    name: str
    r2: Record | None
    untrained_r2: float | None
    rollout_skill: float | None
    remark: str


def get_direction(name: str, record: Record) -> str:
    """Which way a metric is better: `higher`, `lower`, or "" for a diagnostic or an unknown direction."""
    if record.role == "diagnostic":
        return ""
    return DIRECTIONS.get(name) or infer_direction(name) or ""


def describe_data(report: Report) -> dict[str, str]:
    """By label. Reports before schema version 5 do not record their inputs."""
    provenance, split = report.provenance, report.provenance.split
    scored_count = len(split.held_out_episodes)
    fields = {
        "Data": provenance.source,
        "Scored on": f"{scored_count:,} of {scored_count + split.fit_episodes:,} episodes, "
        f"held out by {split.by}",
    }
    if provenance.streams:
        streams = ", ".join(f"{name} ({description})" for name, description in provenance.streams.items())
        actions = f"actions of size {provenance.action_dim}" if provenance.action_dim else "no actions"
        fields["Inputs"] = f"{streams}; {actions}"
    if provenance.import_findings:
        fields["Import findings"] = f"{', '.join(provenance.import_findings)}; report.html lists them"
    if exclusions := report.contact_exclusions:
        fields["Contact metrics"] = (
            f"{exclusions.episode_count:,} of {exclusions.scored_count:,} episodes are left out for an "
            f"untrusted reference, such as {next(iter(exclusions.reasons))}; report.html lists them"
        )
    if report.external:
        trained_on = _describe_training_episodes(report.external.training_episodes)
        fields = {"Model": f"{report.external.name} (external)", **fields, "Trained on": trained_on}
    return fields


def _describe_training_episodes(episode_ids: tuple[str, ...] | None) -> str:
    if episode_ids is None:
        return "unknown episodes, which may include the scored ones"
    if not episode_ids:
        return "no episode of this data, as stated by the user"
    return f"{len(episode_ids):,} episodes of this data, as stated by the user; none of them is scored"


def build_gate_rows(report: Report) -> list[GateRow]:
    rows = []
    for gate in report.verdict.gates:
        control, _, metric = gate.name.rpartition("/")
        records = report.controls.get(control, {}) if control else report.metrics
        requirement = f"≥ {gate.threshold:g}" if gate.threshold else "> 0"
        rows.append(GateRow(gate, records.get(metric), requirement))
    return rows


def build_axis_rows(report: Report) -> list[AxisRow]:
    """The gated axes come first, worst first, so that a shortened table keeps those that matter."""
    rows = []
    for axis in report.verdict.state_axes:
        scores = report.breakdowns.get(STATE_AXIS, {}).get(axis.name)
        records = group_by_policy(scores) if scores else {}
        r2 = {name: metrics.get("state_probe_r2") for name, metrics in records.items()}
        skill = scores.metrics.get("state_rollout_skill") if scores else None
        untrained, model = r2.get(RANDOM_ENCODER), r2.get(MODEL)
        row = AxisRow(
            axis.name,
            model,
            untrained.value if untrained else None,
            skill.value if skill else None,
            _describe_axis(axis, r2.get(SUPERVISED)),
        )
        rank = (model.value or 0) if model and axis.role == "gated" else float("inf")
        rows.append((rank, row))
    return [row for _, row in sorted(rows, key=lambda item: item[0])]


def _describe_axis(axis: StateAxis, supervised_r2: Record | None) -> str:
    remarks = []
    if axis.role != "gated":
        remarks.append(f"given by {', '.join(axis.given_by)}" if axis.given_by else axis.role)
    if axis.kind != "linear":
        remarks.append(f"angle, period {axis.period:.4g}" if axis.period else axis.kind)
    if supervised_r2 and supervised_r2.value is not None:
        remarks.append(f"supervised R² {supervised_r2.value:.2f}")
    return "; ".join(remarks)
