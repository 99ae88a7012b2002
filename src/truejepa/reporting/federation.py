"""A federated run's methods side by side: as a table, round by round, and against the noise."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from truejepa.report import (
    CENTRAL,
    CONFIGURED_NOISE,
    LOCAL_ONLY,
    MODEL,
    NAIVE_FEDAVG,
    NOT_PRIVATE,
    RANDOM_ENCODER,
    Federation,
    Record,
    Report,
    format_local_run_name,
    get_value,
)
from truejepa.reporting.canvas import BLUE, GREEN, GREY, RED, YELLOW, Picture, create_panels, encode_png

COLOURS = {MODEL: BLUE, NAIVE_FEDAVG: RED, LOCAL_ONLY: YELLOW, CENTRAL: GREEN, RANDOM_ENCODER: GREY}
SCORES = "state_probe_r2", "contact_mse"
COLUMNS = *SCORES, "contact_mse_excess", "latent_std_pooled", "frame_drift_deg"
BY_ROUND = (
    "val/state_probe_r2",
    "val/contact_mse",
    "frame_drift_deg",
    "bytes_sent",
    "update_norm",
    "val/latent_std_mean",
    "val/latent_rms",
    "val/latent_std_input",
    "val/latent_std_pooled",
)


class MethodRow(NamedTuple):
    name: str
    records: dict[str, Record]
    megabytes: float | None
    remark: str


class MethodTable(NamedTuple):
    columns: list[str]
    rows: list[MethodRow]


def build_method_table(report: Report, *, with_each_participant: bool) -> MethodTable | None:
    if not (federation := report.federation):
        return None
    baselines = {name: scores.metrics for name, scores in report.breakdowns.get("method", {}).items()}
    if gated_run := federation.select_noise_control():
        baselines[gated_run] = report.controls[CONFIGURED_NOISE]
    records_by_method = {MODEL: report.metrics} | {name: baselines[name] for name in federation.noise_levels}
    controls = NAIVE_FEDAVG, LOCAL_ONLY, RANDOM_ENCODER, CENTRAL
    records_by_method |= {name: report.controls[name] for name in controls if name in report.controls}
    remarks = {LOCAL_ONLY: f"best of {len(federation.participants)} alone", CENTRAL: "all data pooled"}
    for name, rate in federation.rates.items():
        remarks[name] = ", ".join(filter(None, [remarks.get(name), f"at {rate:g} × the rate"]))
    for name in federation.noise_levels:
        ratio = federation.compute_min_noise_ratio(name)
        remarks[name] = f"noise ≥ {ratio:.3g} × update" + ", in the verdict" * (name == gated_run)
    for index, site in enumerate(federation.participants if with_each_participant else ()):
        if (name := format_local_run_name(index)) in baselines:
            records_by_method[name], remarks[name] = (
                baselines[name],
                f"{site.windows:,} windows of {', '.join(site.groups)}",
            )
    rows = [
        MethodRow(
            name,
            records,
            sum(federation.get_series(name, "bytes_sent").values()) / 1e6 or None,
            remarks.get(name, ""),
        )
        for name, records in records_by_method.items()
    ]
    return MethodTable(
        [name for name in COLUMNS if any(get_value(row.records, name) is not None for row in rows)], rows
    )


def draw_federation(report: Report) -> list[Picture]:
    if not (federation := report.federation):
        return []
    score = next((name for name in SCORES if get_value(report.metrics, name) is not None), None)
    against_noise = (
        [_draw_noise_levels(report, federation, score)] if score and federation.noise_levels else []
    )
    return [_draw_rounds(federation), *against_noise]


def _draw_rounds(federation: Federation) -> Picture:
    names = [name for name in BY_ROUND if federation.get_series(MODEL, name)]
    figure, panels = create_panels(len(names), width=2.9)
    for axes, name in zip(panels, names, strict=True):
        for method in federation.rounds[0].methods:
            series = federation.get_series(method, name)
            values = np.array(list(series.values()))
            values = {"val/state_probe_r2": 1 - values, "bytes_sent": values.cumsum() / 1e6}.get(name, values)
            is_noised = method in federation.noise_levels
            fading = 1 + list(federation.noise_levels).index(method) if is_noised else 0
            axes.plot(
                list(series),
                values,
                color=COLOURS.get(method, BLUE),
                alpha=0.75**fading,
                zorder=2 + (method == MODEL),
                linestyle="--" if is_noised else "-",
                marker="o" if len(series) == 1 else "." * (len(series) < 20),
                label=method if axes is panels[0] else None,
            )
        titles = {"val/state_probe_r2": "1 − state_probe_r2", "bytes_sent": "megabytes sent so far"}
        axes.set(title=titles.get(name, name.removeprefix("val/")), xlabel="round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=5, min_n_ticks=1))
        axes.set(
            **{"yscale": "log"} if name == "val/state_probe_r2" else {"ylim": (0, 1.08 * axes.dataLim.y1)}
        )
    _add_legend(figure, federation)
    caption = (
        "Scores are on validation episodes; the participants' own models are scored at the end only. "
        "Drift is on the public probe, before averaging. Bytes are the total sent by participants."
    )
    return Picture("Round by round", caption, encode_png(figure), shows_data=False)


def _draw_noise_levels(report: Report, federation: Federation, score: str) -> Picture:
    figure, (axes,) = create_panels(1, width=8, height=4)
    baselines = report.breakdowns["method"]
    records = {0.0: report.metrics[score]}
    records |= {level: baselines[name].metrics[score] for name, level in federation.noise_levels.items()}
    points = [(level, r.value, *(r.confidence_interval or [r.value] * 2)) for level, r in records.items()]
    levels, values, low, high = np.array(points, float).T
    axes.plot(levels, values, color=BLUE, marker="o", label=MODEL)
    axes.fill_between(levels, low, high, color=BLUE, alpha=0.15, linewidth=0)
    for name, colour in COLOURS.items():
        if (value := get_value(report.controls.get(name, {}), score)) is not None:
            axes.axhline(value, color=colour, linestyle=":", label=name)
    axes.set(xlabel="norm of the noise over the clipping bound", ylabel=score)
    _add_legend(figure, federation)
    caption = (
        "Held-out scores with 95% intervals. The run at 0 is not clipped, and the controls have no noise."
    )
    return Picture("Configured noise", caption, encode_png(figure), shows_data=False)


def _add_legend(figure: Figure, federation: Federation) -> None:
    """The warning is part of the figure, which may be shared without its page."""
    warning = NOT_PRIVATE if federation.noise_levels else None
    figure.legend(frameon=False, loc="outside lower left", ncols=5, title=warning, alignment="left")
