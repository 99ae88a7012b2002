"""A comparison in the terminal, and as JSON, Markdown and a self-contained page."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from truejepa.comparison.schema import COMPARISON_JSON, Comparison, Contrast
from truejepa.files import lock_directory, write_atomically, write_text
from truejepa.reporting.canvas import Media
from truejepa.reporting.comparison_figures import draw_side_by_side, find_shared_rollouts, forest_plot
from truejepa.reporting.pages import render
from truejepa.reporting.terminal import format_number, out

COMPARISON_HTML, COMPARISON_MD, FOREST_PNG = "comparison.html", "comparison.md", "forest.png"
STYLES = {"better": "green", "worse": "red", "undecided": ""}
SEEDS_LISTED = 10
COLUMNS = (
    "metric",
    "baseline",
    "candidate",
    "delta",
    "95% interval",
    "p, Holm",
    "conclusion",
    "window interval",
    "Wilcoxon p",
    "windows",
    "no event",
    "unpaired",
)


def format_cells(contrast: Contrast) -> dict[str, str]:
    arrow = {"lower": " ↓", "higher": " ↑", None: ""}[contrast.direction]
    values = (
        contrast.metric + arrow,
        format_number(contrast.baseline_value),
        format_number(contrast.candidate_value),
        _format_signed(contrast.delta),
        " to ".join(map(_format_signed, contrast.confidence_interval or ())),
        _format_p_value(contrast.p_adjusted),
        contrast.conclusion if contrast.sample_size or contrast.unpaired else "no event",
        " to ".join(map(_format_signed, contrast.window_interval or ())),
        _format_p_value(contrast.wilcoxon_p),
        *(f"{count:,}" for count in (contrast.sample_size, contrast.no_event, contrast.unpaired)),
    )
    return dict(zip(COLUMNS, values, strict=True))


def build_summary_rows(comparison: Comparison) -> list[tuple[str, ...]]:
    """A header, then each side and each control on the primary metric."""
    primary_contrasts = [comparison.get_contrasts(candidate)[0] for candidate in comparison.candidates]
    sides = [
        (comparison.baseline, primary_contrasts[0].baseline_value, primary_contrasts[0].baseline_by_seed)
    ]
    sides += [(c.candidate, c.candidate_value, c.candidate_by_seed) for c in primary_contrasts]
    rows: list[tuple[str, ...]] = [("side", comparison.primary_metric, "by seed", "verdicts")]
    for name, value, by_seed in sides:
        seeds = ", ".join(map(format_number, by_seed[:SEEDS_LISTED])) + ", …" * (len(by_seed) > SEEDS_LISTED)
        verdicts = ", ".join(f"{n} {status}" for status, n in Counter(comparison.verdicts[name]).items())
        rows.append((name, format_number(value), seeds, verdicts))
    return rows + [
        (f"control: {name}", format_number(value), "", "") for name, value in comparison.controls.items()
    ]


def list_remarks(contrasts: Sequence[Contrast]) -> list[str]:
    """Each conclusion's scope, and each group's delta where groups are too few to be the unit."""
    by_reach: dict[str, list[str]] = {}
    for contrast in contrasts:
        by_reach.setdefault(contrast.reach, []).append(contrast.metric)
    first, *others = by_reach
    lines = [
        first,
        *(f"For {', '.join(by_reach[reach])}: {_remove_repeated_opening(first, reach)}" for reach in others),
    ]
    for contrast in contrasts:
        if len(contrast.group_deltas) > 1 and any(contrast.group_deltas.values()):
            deltas = ", ".join(
                f"{name} {_format_signed(delta)}" for name, delta in contrast.group_deltas.items()
            )
            lines.append(f"{contrast.metric} by group: {deltas}.")
    return lines


def write_comparison(comparison: Comparison, directory: Path) -> Media:
    rollouts_by_side, forest = find_shared_rollouts(comparison), forest_plot(comparison)
    pictures, videos = draw_side_by_side(rollouts_by_side)
    shared = {"comparison": comparison, "columns": COLUMNS, "cells": format_cells, "remarks": list_remarks}
    shared["standings"] = build_summary_rows(comparison)
    page = render(
        "comparison.html.jinja",
        **shared,
        forest=forest,
        pictures=pictures,
        videos=videos,
        shown=list(rollouts_by_side),
    )
    with lock_directory(directory, directory / ".comparison.lock"):
        (directory / COMPARISON_JSON).unlink(missing_ok=True)
        with write_atomically(directory / FOREST_PNG) as temporary_path:
            temporary_path.write_bytes(forest.png)
        write_text(directory / COMPARISON_MD, render("comparison.md.jinja", **shared, forest=FOREST_PNG))
        write_text(directory / COMPARISON_HTML, page)
        comparison.write(directory / COMPARISON_JSON)
    return Media(
        [forest, *pictures], videos, all(rollouts.scene.exportable for rollouts in rollouts_by_side.values())
    )


def print_comparison(comparison: Comparison, page: Path | None = None) -> None:
    out.print(f"Baseline: {comparison.baseline}", style="bold", soft_wrap=True)
    out.print(f"Primary metric: {comparison.primary_metric}. Delta = candidate − baseline.\n", soft_wrap=True)
    header, *rows = build_summary_rows(comparison)
    # The per-seed values are on the HTML page only, to leave room for the names.
    table = [([name.replace(",", ",\n  "), value, verdicts], "") for name, value, _, verdicts in rows]
    out.print(_build_table(header[:2] + header[3:], table))
    for candidate in comparison.candidates:
        contrasts, columns = comparison.get_contrasts(candidate), COLUMNS[:1] + COLUMNS[3:7]
        out.print(f"\nCandidate: {candidate}", style="bold", soft_wrap=True)
        out.print(
            _build_table(
                columns,
                [([format_cells(c)[key] for key in columns], STYLES[c.conclusion]) for c in contrasts],
            )
        )
        first = format_cells(contrasts[0])
        out.print(
            f"As if its {first['windows']} windows were independent, {comparison.primary_metric} would have "
            f"the interval {first['window interval'] or 'n/a'} and Wilcoxon p {first['Wilcoxon p']}. "
            f"Windows without an event: {first['no event']}. Unpaired: {first['unpaired']}.",
            style="dim",
            soft_wrap=True,
        )
        for remark in list_remarks(contrasts[:1])[1:]:
            out.print(remark, soft_wrap=True)
    out.print()
    for note in [*comparison.notes, *([f"Page: {page}"] if page else [])]:
        out.print(note, soft_wrap=True)
    decision, *reasons = comparison.recommendation.split("\n")
    out.print(f"\nRecommendation: {decision}", style="bold", soft_wrap=True)
    for reason in reasons:
        out.print(f"- {reason}", soft_wrap=True)


def _build_table(columns: Sequence[str], rows: Sequence[tuple[Sequence[str], str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        table.add_column(column, overflow="fold")
    for row, style in rows:
        table.add_row(*row, style=style)
    return table


def _remove_repeated_opening(previous: str, text: str) -> str:
    """Remove the first sentence of `previous` from the start of `text`."""
    return text.removeprefix(previous.partition(". ")[0] + ". ")


def _format_signed(value: float | None) -> str:
    return "n/a" if value is None else f"{value:+.3g}" if value else "0"


def _format_p_value(value: float | None) -> str:
    return "n/a" if value is None else "<1e-9" if value < 1e-9 else f"{value:.2g}"
