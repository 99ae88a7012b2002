"""Pictures of a comparison: the forest plot, and each recipe's rollouts beside the others'."""

import math
import textwrap
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from truejepa.comparison.schema import Comparison
from truejepa.report import ROLLOUTS, SAMPLES_CSV
from truejepa.reporting.canvas import (
    GAP,
    GREEN,
    GREY,
    RED,
    TILE,
    Picture,
    Video,
    create_panels,
    draw_paths,
    encode_mp4,
    encode_png,
    tile_images,
)
from truejepa.rollouts import StoredRollouts
from truejepa.stats.sampling import select_evenly

COLOURS = {"better": GREEN, "worse": RED, "undecided": "#4a505a"}
METRICS_DRAWN, CANDIDATES_DRAWN, SIDES_SHOWN, STEPS_SHOWN = 12, 40, 8, 8
PANELS_ACROSS = 3


def forest_plot(comparison: Comparison) -> Picture:
    candidates = comparison.candidates[:CANDIDATES_DRAWN]
    measured = {contrast.metric for contrast in comparison.comparisons if contrast.delta}
    metrics = [name for name in comparison.metrics if name in measured or name == comparison.primary_metric]
    metrics, labels = metrics[:METRICS_DRAWN], format_labels(candidates)
    columns, lines = min(len(metrics), PANELS_ACROSS), max(label.count("\n") + 1 for label in labels)
    rows, height = math.ceil(len(metrics) / columns), 0.75 + len(candidates) * max(0.3, 0.16 * lines)
    figure = Figure(figsize=(3 + 2.8 * columns, rows * height))
    figure.subplots_adjust(hspace=0.85 / (height - 0.75), wspace=0.12, top=0.98, bottom=0.02)
    for index, metric in enumerate(metrics):
        axes = figure.add_subplot(rows, columns, index + 1)
        contrasts = [c for c in comparison.comparisons if c.metric == metric][:CANDIDATES_DRAWN]
        for row, contrast in enumerate(contrasts):
            colour = COLOURS[contrast.conclusion]
            if contrast.window_interval:
                axes.plot(contrast.window_interval, [row] * 2, color=GREY, linewidth=8, alpha=0.4)
            if contrast.confidence_interval:
                axes.plot(contrast.confidence_interval, [row] * 2, color=colour, linewidth=1.5)
            if contrast.delta is not None:
                face = "white" if contrast.conclusion == "undecided" else colour
                axes.plot(contrast.delta, row, marker="o", color=colour, markerfacecolor=face, markersize=5)
        for line in axes.lines:
            line.set_solid_capstyle("butt")
        axes.axvline(0, color="black", linewidth=0.6, zorder=0)
        is_primary, direction = metric == comparison.primary_metric, contrasts[0].direction
        title = f"{metric[:30]}{' (primary)' * is_primary}"
        axes.set_title(title, fontsize=10, fontweight="bold" if is_primary else None, parse_math=False)
        axes.set_xlabel(
            {"lower": "← better", "higher": "better →", None: ""}[direction], fontsize=8, labelpad=1
        )
        tick_labels = labels if index % columns == 0 else [""] * len(labels)
        axes.set_yticks(range(len(labels)), tick_labels, parse_math=False)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.tick_params(labelsize=8, left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    caption = (
        "Candidate minus baseline. The line is the 95% interval over episodes or groups, and seeds. The grey "
        "band treats windows as independent. Green is better and red worse, after Holm's correction."
    )
    return Picture("Forest plot", caption, encode_png(figure), shows_data=False)


def find_shared_rollouts(comparison: Comparison) -> dict[str, StoredRollouts]:
    """Each side's first run's rollouts, if their scene is the baseline's. No seed is selected by result."""
    first_files = {name: Path(files[0]) for name, files in list(comparison.sides.items())[:SIDES_SHOWN]}
    paths = {name: file.with_name(ROLLOUTS) for name, file in first_files.items() if file.name == SAMPLES_CSV}
    rollouts_by_side = {name: StoredRollouts.read(path) for name, path in paths.items() if path.exists()}
    if not (baseline := rollouts_by_side.get(comparison.baseline)):
        return {}
    shared_keys = [name for name in baseline.arrays if name == "goals" or name.startswith("truth/")]
    matching = {
        name: rollouts
        for name, rollouts in rollouts_by_side.items()
        if rollouts.scene == baseline.scene
        and all(np.array_equal(rollouts.arrays[key], baseline.arrays[key]) for key in shared_keys)
    }
    return matching if len(matching) > 1 else {}


def draw_side_by_side(rollouts_by_side: dict[str, StoredRollouts]) -> tuple[list[Picture], list[Video]]:
    if not rollouts_by_side:
        return [], []
    first = next(iter(rollouts_by_side.values()))
    pictures = [_draw_paths(rollouts_by_side)] if "paths" in first.arrays else []
    if not (scene := first.scene).streams:
        return pictures, []
    clips = {
        stream: [
            first.arrays[f"truth/{stream}"],
            *(r.arrays[f"predicted/{stream}"] for r in rollouts_by_side.values()),
        ]
        for stream in scene.streams
    }
    frames = (
        tile_images([[clip[step] for clip in row] for row in clips.values()], 1 + len(rollouts_by_side))
        for step in range(len(clips[scene.streams[0]][0]))
    )
    title = f"{scene.episode}, in open loops of {scene.horizon} steps"
    stream = max(scene.streams, key=lambda name: name.startswith("tactile"))
    strip = _draw_strip(
        stream, dict(zip(["truth", *rollouts_by_side], clips[stream], strict=True)), scene.horizon
    )
    return [strip, *pictures], [Video(title, list(scene.streams), encode_mp4(frames, scene.rate))]


def _draw_strip(stream: str, clips: dict[str, np.ndarray], horizon: int) -> Picture:
    truth = next(iter(clips.values())).astype(np.float32)
    length = min(horizon, len(truth))
    starts = range(0, len(truth) - length + 1, length)
    start = max(starts, key=lambda first: truth[first : first + length].std(axis=0).mean())
    ahead = np.array(select_evenly(length, STEPS_SHOWN))
    figure = Figure(figsize=(1.1 * len(ahead), 1.1 * len(clips)))
    axes = figure.add_axes((0, 0, 1, 1), frame_on=False)
    axes.imshow(tile_images([list(clip[start + ahead]) for clip in clips.values()], len(ahead)))
    centres = TILE / 2 + (TILE + GAP) * np.arange(max(len(ahead), len(clips)))
    axes.set_xticks(centres[: len(ahead)], [f"+{step + 1}" for step in ahead])
    axes.set_yticks(centres[: len(clips)], format_labels(clips), parse_math=False)
    axes.tick_params(labelsize=8, length=0, labeltop=True, labelbottom=False)
    caption = f"{stream}, by steps ahead, in the open loop where the truth changes most."
    return Picture("One rollout, frame by frame", caption, encode_png(figure))


def _draw_paths(rollouts_by_side: dict[str, StoredRollouts]) -> Picture:
    figure, panels = create_panels(len(rollouts_by_side), width=3.4, height=3.6)
    for axes, label, rollouts in zip(
        panels, format_labels(rollouts_by_side), rollouts_by_side.values(), strict=True
    ):
        draw_paths(axes, rollouts.arrays["paths"], rollouts.arrays["goals"], rollouts.scene.tolerance)
        axes.set_title(label, fontsize=9, parse_math=False)
    caption = "The same starts and goals for each side's first run. Blue reached its goal and red did not."
    return Picture("Planned paths", caption, encode_png(figure))


def format_labels(names: Collection[str]) -> list[str]:
    """One line for each setting. A long label keeps its end, so the settings that all share come first."""
    counts = Counter(setting for name in names for setting in set(name.split(",")))
    labels = []
    for name in names:
        settings = sorted(name.split(","), key=lambda setting: counts[setting] < len(names))
        lines = [line for setting in settings for line in textwrap.wrap(setting[-150:], 48)]
        labels.append("\n".join(lines[-4:]))
    return labels
