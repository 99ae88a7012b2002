"""A picture for each study of a benchmark, drawn from the report's breakdowns alone."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from truejepa.metrics.agent import KEPT_SCORE
from truejepa.metrics.memory import RETAINED, Decay
from truejepa.report import FINE_TUNING, MODEL, SINGLE_TASK, Report, Scores, get_value, group_by_policy
from truejepa.reporting.canvas import GREY, RED, Picture, create_panels, encode_png, get_colour

Levels = Mapping[str, Scores]
INTERVALS = "Bars are 95% intervals over seeds and episodes."


def draw_benchmark(report: Report) -> list[Picture]:
    drawings = {
        "task": _draw_tasks,
        "size": _draw_scaling,
        "sequence": _draw_sequence,
        "memory": _draw_retention,
        "blackout": _draw_blackouts,
        "context": _draw_context,
        "layer": _draw_sparsity,
        "variation": _draw_variations,
    }
    pictures = []
    for axis in (axis for axis in drawings if report.benchmark and axis in report.breakdowns):
        title, caption, figure = drawings[axis](report.breakdowns[axis], report)
        pictures.append(Picture(title, caption, encode_png(figure), shows_data=False))
    return pictures


def _draw_tasks(levels: Levels, report: Report) -> tuple[str, str, Figure]:
    figure = _draw_dots(levels, "score", "normalised score")
    return (
        "Score by task",
        f"0 is a task's reference for random play, and 1 its best score. {INTERVALS}",
        figure,
    )


def _draw_variations(levels: Levels, report: Report) -> tuple[str, str, Figure]:
    caption = f"One agent, under looks and dynamics that it never trained on. {INTERVALS}"
    return "Generalisation", caption, _draw_dots(levels, "return", "return")


def _draw_sparsity(levels: Levels, report: Report) -> tuple[str, str, Figure]:
    caption = f"The control is the same model before training. {INTERVALS}"
    return "Activation sparsity", caption, _draw_dots(levels, "sparsity", "share of activations that are off")


def _draw_context(levels: Levels, report: Report) -> tuple[str, str, Figure]:
    figure, every = create_panels(2, width=4)
    for axes, name, label in zip(
        every, ("score", "steps"), ("normalised score", "steps in an episode"), strict=True
    ):
        _draw_curves(axes, levels, name)
        axes.set(
            xlabel="observations left unmasked", ylabel=label, xticks=list(map(int, levels)), ylim=(0, None)
        )
    every[0].axhline(
        KEPT_SCORE * (list(levels.values())[-1].metrics["score"].value or 0), color=RED, linestyle=":"
    )
    every[0].legend(frameon=False)
    return "Context", f"The dotted line is 95% of the score with nothing masked. {INTERVALS}", figure


def _draw_retention(levels: Levels, report: Report) -> tuple[str, str, Figure]:
    caption = "Success on the first task while later ones are learnt. The model's method is replay."
    figure = _draw_decay(levels, report, "memory", "steps of training on later tasks")
    return "Retention", f"{caption} Dashed lines are the fitted decays. {INTERVALS}", figure


def _draw_blackouts(levels: Levels, report: Report) -> tuple[str, str, Figure]:
    caption = "Success in following a goal in the dark. The dashed line is the fitted decay."
    return (
        "Blackouts",
        f"{caption} {INTERVALS}",
        _draw_decay(levels, report, "blackout", "steps without sight"),
    )


def _draw_sequence(levels: Levels, report: Report) -> tuple[str, str, Figure]:
    figure, every = create_panels(2, width=2.2 + 0.6 * len(levels), height=1.9 + 0.45 * len(levels))
    alone = [scores.controls[SINGLE_TASK][task].value for task, scores in levels.items()]
    for axes, model_name in zip(every, (FINE_TUNING, MODEL), strict=True):
        rows = [
            [group_by_policy(scores)[model_name][task].value for task in levels] for scores in levels.values()
        ]
        matrix = np.array([*rows, alone])
        axes.imshow(matrix, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (row, column), score in np.ndenumerate(matrix):
            axes.text(
                column,
                row,
                f"{score:z.2f}",
                ha="center",
                va="center",
                color="white" if score > 0.6 else "black",
            )
        axes.axhline(len(rows) - 0.5, color="white", linewidth=4)
        axes.set_xticks(range(len(levels)), list(levels), rotation=30, ha="right")
        axes.set_yticks(range(len(matrix)), [*(f"after {task}" for task in levels), "that task alone"])
        axes.set_title("replay" if model_name == MODEL else model_name)
    caption = "The normalised score on each task after each stage. report.json has the intervals."
    return "Continual learning", caption, figure


def _draw_scaling(levels: Levels, report: Report) -> tuple[str, str, Figure]:
    figure, (by_data, predicted) = create_panels(2, width=4.4, height=3.5)
    data, parameters, errors, fitted = (
        np.array([scores.metrics[name].value for scores in levels.values()])
        for name in ("transitions", "parameters", "error", "fitted_error")
    )
    for index, count in enumerate(dict.fromkeys(parameters[:-1])):
        runs = np.flatnonzero(parameters[:-1] == count)
        by_data.loglog(data[runs], errors[runs], "o", color=f"C{index}", label=f"{count:,.0f} parameters")
        by_data.loglog(data[runs], fitted[runs], color=f"C{index}", linewidth=1)
        predicted.loglog(fitted[runs], errors[runs], "o", color=f"C{index}")
    by_data.loglog(
        data[-1], errors[-1], "*", color="black", markersize=11, label=f"{parameters[-1]:,.0f}, left out"
    )
    by_data.loglog(data[-1], fitted[-1], "_", color="black", markersize=14)
    by_data.set(xlabel="transitions", ylabel="squared error of the state probe")
    by_data.set_xticks(np.unique(data), [f"{count:,.0f}" for count in np.unique(data)])
    by_data.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    by_data.legend(frameon=False, fontsize="small")
    predicted.loglog(fitted[-1], errors[-1], "*", color="black", markersize=11)
    predicted.axline((errors.min(),) * 2, (errors.max(),) * 2, color=GREY, linewidth=1)
    predicted.tick_params(which="minor", labelbottom=False)
    predicted.set(xlabel="fitted error", ylabel="measured error")
    return (
        "Scaling",
        "Points are means over seeds, and lines are the fit. The starred run had no part in it.",
        figure,
    )


def _draw_dots(levels: Levels, name: str, label: str) -> Figure:
    figure, (axes,) = create_panels(1, width=7, height=1.1 + 0.32 * len(levels))
    for model_name, (_, values, reach) in _collect_series(levels, name).items():
        axes.errorbar(
            values, range(len(values)), xerr=reach, fmt="o", color=get_colour(model_name), label=model_name
        )
    axes.set_yticks(range(len(levels)), list(levels), parse_math=False)
    axes.set(xlabel=label, ylim=(len(levels) - 0.5, -0.5))
    axes.grid(axis="y", color="#e4e7eb")
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    return figure


def _draw_decay(levels: Levels, report: Report, kind: str, label: str) -> Figure:
    figure, (axes,) = create_panels(1, width=6)
    _draw_curves(axes, levels, "success")
    longest = max(map(int, levels))
    delays = np.append(0, np.geomspace(0.1, max(longest, 1), 200))
    for model_name, records in group_by_policy(report).items():
        fit = [get_value(records, f"{kind}_decay_{field}") for field in Decay._fields]
        if None not in fit:
            axes.plot(
                delays, Decay._make(fit).at(delays), color=get_colour(model_name), linestyle="--", linewidth=1
            )
    axes.axhline(RETAINED, color=RED, linestyle=":")
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    ticks = [delay for delay in map(int, levels) if delay in (0, longest) or delay.bit_count() == 1]
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.set(xlabel=label, ylabel="success", xlim=(-0.2, 1.2 * longest + 0.2), ylim=(0, 1.03))
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    return figure


def _draw_curves(axes: Axes, levels: Levels, name: str) -> None:
    for model_name, (where, values, reach) in _collect_series(levels, name).items():
        axes.errorbar(
            list(map(int, where)),
            values,
            reach,
            marker="o",
            markersize=4,
            linewidth=1,
            color=get_colour(model_name),
            label=model_name,
        )


def _collect_series(levels: Levels, name: str) -> dict[str, tuple[list[str], np.ndarray, np.ndarray]]:
    """Each policy's levels, values, and reach of intervals. The model comes last, to be drawn on top."""
    series = {}
    for model_name in reversed(group_by_policy(next(iter(levels.values())))):
        records = {
            level: found[model_name][name]
            for level, s in levels.items()
            if model_name in (found := group_by_policy(s))
        }
        values = np.array([record.value for record in records.values()])
        ends = np.array([record.confidence_interval or (record.value,) * 2 for record in records.values()])
        series[model_name] = list(records), values, np.abs(ends.T - values)
    return series
