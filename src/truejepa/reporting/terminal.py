"""Summaries for the terminal."""

import math
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from truejepa.data.shards import Shards
from truejepa.findings import summarize_findings
from truejepa.frames import RAW
from truejepa.report import NEVER_REACHED, REPORT_HTML, RIVALS, Benchmark, Record, Report, Test, get_value
from truejepa.reporting.overview import build_axis_rows, build_gate_rows, describe_data, get_direction

if TYPE_CHECKING:
    from truejepa.reporting.federation import MethodTable

STATUS_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
GROUPS_LISTED, AXES_LISTED, FINDINGS_LISTED = 50, 8, 10
TABLE_STYLE: dict[str, Any] = {"box": box.SIMPLE_HEAD, "pad_edge": False, "padding": 0}
TOUCH_METRICS = ("contact_", "mask_", "false_contact_", "onset_", "tactile_mse", "lpips_")

out = Console(markup=False, emoji=False, highlight=False)


def format_number(value: float | None) -> str:
    """Four significant digits, or five where an R² has nothing else to show."""
    if value is None:
        return "n/a"
    return f"{value:.5f}" if 0.99 < value < 1 else f"{value:.4g}"


def format_interval(record: Record | Test) -> str:
    return " to ".join(map(format_number, record.confidence_interval or ()))


def get_controls(report: Report, metric: str) -> dict[str, Record]:
    """Federated baselines are excluded, since the table of methods shows them."""
    controls = {name: records for name, records in report.controls.items() if name not in RIVALS}
    return {
        name: records[metric] for name, records in controls.items() if get_value(records, metric) is not None
    }


def list_touch_metrics(report: Report) -> list[str]:
    return [name for name in report.metrics if name.startswith(TOUCH_METRICS)]


def _format_metric_name(name: str, record: Record) -> str:
    """Append a direction arrow. A column of words would not fit 80 characters beside the touch controls."""
    return name + {"higher": " ↑", "lower": " ↓", "": ""}[get_direction(name, record)]


def print_report(report: Report) -> None:
    # An import prints through this module too, and should not wait for Matplotlib.
    from truejepa.reporting.federation import build_method_table

    _print_overview(report)
    out.print("↑ marks a metric where higher is better, and ↓ one where lower is.")
    touch, benchmark_metrics = (
        list_touch_metrics(report),
        report.benchmark.metrics if report.benchmark else (),
    )
    table = Table("metric", "model", "95% interval", "control", **TABLE_STYLE)
    role, gate_names = None, {gate.name for gate in report.verdict.gates}
    for name, record in report.metrics.items():
        if name in touch or name in benchmark_metrics or name in gate_names:
            continue
        if record.role != role:
            table.add_section()
        role = record.role
        controls = "\n".join(
            f"{format_number(r.value)} {control}" for control, r in get_controls(report, name).items()
        )
        table.add_row(
            _format_metric_name(name, record), format_number(record.value), format_interval(record), controls
        )
    out.print(table)
    if (return_record := report.metrics.get("return")) and return_record.value is None:
        out.print(f"return: {return_record.notes}\n", soft_wrap=True)
    if touch:
        out.print(_build_touch_table(report, touch))
        # Where the first metric is undefined, its reason applies to the onset error too.
        for name in touch[0], "onset_error_ms":
            if name in touch and report.metrics[name].value is None:
                out.print(f"{name}: {report.metrics[name].notes}\n", soft_wrap=True)
                break
    if methods := build_method_table(report, with_each_participant=False):
        out.print(_build_method_table(methods))
    if report.benchmark:
        _print_benchmark(report, report.benchmark)
    # The tables can scroll the overview out of a short terminal.
    out.print(f"Result: {report.verdict.status}", style=STATUS_STYLES[report.verdict.status])


def _print_overview(report: Report) -> None:
    verdict = report.verdict
    out.print(f"\nVerdict: {verdict.status} (scope: {verdict.scope})", style=STATUS_STYLES[verdict.status])
    for reason in verdict.reasons:
        out.print(reason, soft_wrap=True)
    for warning in verdict.warnings:
        out.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    out.print()
    for label, text in describe_data(report).items():
        out.print(f"{label}: {text}", soft_wrap=True)
    if gate_rows := build_gate_rows(report):
        table = Table("gate (higher is better)", "result", "value", "needs", "95% interval", **TABLE_STYLE)
        table.columns[0].no_wrap = True
        for gate, record, requirement in gate_rows:
            result = Text(gate.result, style=STATUS_STYLES.get(gate.result, STATUS_STYLES["fail"]))
            table.add_row(
                gate.name,
                result,
                format_number(gate.value),
                requirement,
                format_interval(record) if record else "",
            )
        out.print(table)
    if axis_rows := build_axis_rows(report):
        table = Table("state axis", "R²", "untrained", "rollout skill", "", **TABLE_STYLE)
        for row in axis_rows[:AXES_LISTED]:
            values = row.r2.value if row.r2 else None, row.untrained_r2, row.rollout_skill
            table.add_row(
                row.name, *("" if value is None else format_number(value) for value in values), row.remark
            )
        out.print(table)
        if len(axis_rows) > AXES_LISTED:
            out.print(f"{REPORT_HTML} lists {len(axis_rows) - AXES_LISTED} more axes.")


def _print_benchmark(report: Report, benchmark: Benchmark) -> None:
    table = Table("benchmark", "recipe", "95% interval", "control", **TABLE_STYLE)
    table.columns[0].no_wrap = True
    for name in benchmark.metrics:
        record = report.metrics[name]
        controls = "\n".join(
            f"{format_number(r.value)} {control}" for control, r in get_controls(report, name).items()
        )
        table.add_row(
            _format_metric_name(name, record),
            format_number(record.value) + "+" * (NEVER_REACHED in record.notes),
            format_interval(record),
            controls,
        )
    out.print(table)
    for test in benchmark.tests:
        conclusion = "undecided" if test.conclusion == "undecided" else f"{test.conclusion} 0"
        out.print(
            f"{test.subject}: {format_number(test.delta)}, {conclusion} (p = {test.p_adjusted:.2g})",
            soft_wrap=True,
        )
    out.print(f"\n{benchmark.standing}", style="yellow" if benchmark.shortfalls else "", soft_wrap=True)


def _build_touch_table(report: Report, names: list[str]) -> Table:
    """A column for each control, since these metrics share them."""
    controls = list(dict.fromkeys(control for name in names for control in get_controls(report, name)))
    headers = (
        "touch",
        "model",
        "95% interval",
        *(control.replace("_", "\n") for control in controls),
    )
    table = Table(*headers, **TABLE_STYLE)
    table.columns[0].no_wrap = True
    for name in names:
        record, control_records = report.metrics[name], get_controls(report, name)
        values = (
            format_number(control_records[control].value) if control in control_records else ""
            for control in controls
        )
        table.add_row(
            _format_metric_name(name, record), format_number(record.value), format_interval(record), *values
        )
    return table


def _build_method_table(methods: "MethodTable") -> Table:
    headers = [name.replace("_", "\n") for name in methods.columns]
    table = Table("method", *headers, "MB\nsent", "", **TABLE_STYLE)
    for row in methods.rows:
        values = [*(get_value(row.records, name) for name in methods.columns), row.megabytes]
        table.add_row(
            row.name, *("" if value is None else format_number(value) for value in values), row.remark
        )
    return table


def _describe_angle(shards: Shards, axis: str) -> str:
    """Describe the range of a declared angle, which reveals a wrong index or unit."""
    if axis not in shards.spec.state_angles:
        return ""
    columns = [states[:, shards.spec.state_axes.index(axis)] for states in shards.iterate_column("state")]
    return f" (angle, from {min(map(np.min, columns)):.4g} to {max(map(np.max, columns)):.4g})"


def print_shards(shards: Shards) -> None:
    spec, files = shards.spec, shards.manifest.shards
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    table.add_row("directory", str(shards.directory))
    lengths = shards.lengths
    table.add_row(
        "episodes",
        f"{len(shards):,}, of {lengths.min():,} to {lengths.max():,} frames ({lengths.sum():,} in all)",
    )
    for name, stream in spec.streams.items():
        rate = f" at {stream.rate:.4g} Hz" if stream.rate else ""
        contact = f", contact threshold {stream.threshold:g}" if stream.threshold else ""
        table.add_row("stream", f"{name}: {stream.kind}, {stream.format_shape()}{rate}{contact}")
    action = spec.action
    table.add_row("actions", ", ".join(action.axes or [f"{action.dim}, unnamed"]) if action else "none")
    if action and action.low and action.high:
        table.add_row("bounds", ", ".join(map("{:g} to {:g}".format, action.low, action.high)))
    axes = [name + _describe_angle(shards, name) for name in spec.state_axes]
    table.add_row("true state", ", ".join(axes) or "none")
    table.add_row("exportable", "yes" if spec.exportable else "no")
    size = sum(file.size for file in files) / 1e6
    table.add_row("shards", f"{len(files):,} ({size:,.1f} MB); every SHA-256 hash matches the manifest")
    if (codec := shards.manifest.codec) != RAW:
        raw_size = lengths.sum() * sum(math.prod(spec.streams[name].shape) for name in spec.images) / 1e6
        loss = f"quality {codec.quality}" if codec.quality else "lossless"
        table.add_row("compression", f"{codec.name}, {loss}; the raw images take {raw_size:,.1f} MB")
    table.add_row("data hash", shards.sha256)
    groups = Counter(entry.group for entry in shards.entries)
    listed = [f"{name} ({count:,})" for name, count in groups.most_common(GROUPS_LISTED)]
    table.add_row("groups", f"{len(groups):,}: {', '.join(listed)}{', …' * (len(groups) > GROUPS_LISTED)}")
    for kind, lines in summarize_findings(shards.manifest.findings, FINDINGS_LISTED).items():
        table.add_row(kind, "\n".join(lines))
    out.print(table)
