"""A contact sheet of a source's episodes."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from truejepa.data.shards import Shards

COLUMNS = 12
INCHES = 0.75
LABEL_INCHES, TITLE_INCHES = 2.5, 0.25


def contact_sheet(shards: Shards, limit: int = 8, among: Iterable[int] | None = None) -> Figure:
    """Frames from first to last, for each stream of up to `limit` episodes, taken round-robin by group.

    A tactile stream's reference precedes its frames.
    """
    by_group: dict[str, list[int]] = {}
    for index in range(len(shards)) if among is None else among:
        by_group.setdefault(shards.entries[index].group, []).append(index)
    interleaved = [
        members[position]
        for position in range(limit)
        for members in by_group.values()
        if position < len(members)
    ]
    rows = [(shards[index], name) for index in interleaved[:limit] for name in shards.spec.streams]
    has_references = any(episode.references for episode, _ in rows)
    widths = [1, COLUMNS] if has_references else [COLUMNS]
    height = len(rows) * INCHES * 1.05 + has_references * TITLE_INCHES
    figure = Figure(figsize=(LABEL_INCHES + sum(widths) * INCHES, height))
    margins = {"left": LABEL_INCHES / figure.get_figwidth(), "right": 0.995, "bottom": 0.005}
    grid = {**margins, "top": 0.995 - has_references * TITLE_INCHES / height, "hspace": 0.05, "wspace": 0.02}
    panels = figure.subplots(len(rows), len(widths), squeeze=False, width_ratios=widths, gridspec_kw=grid)
    for row, (episode, name) in zip(panels, rows, strict=True):
        stream = episode.streams[name]
        if stream.ndim == 2:
            row[-1].plot(stream, linewidth=0.8)
        else:
            _draw_frames(row[-1], stream[np.linspace(0, len(stream) - 1, COLUMNS).round().astype(int)])
        if name in episode.references:
            _draw_frames(row[0], episode.references[name][None])
        elif has_references:
            row[0].set_frame_on(False)
        for axes in row:
            axes.set(xticks=[], yticks=[])
        label = f"{episode.id[-36:]}\n{name}, {len(stream)} frames"
        label += "\nuntrusted reference" * (name in episode.untrusted_references)
        row[0].set_ylabel(label, rotation=0, ha="right", va="center", fontsize=8, parse_math=False)
    if has_references:
        panels[0, 0].set_title("reference", fontsize=8)
    return figure


def _draw_frames(axes: Axes, frames: np.ndarray) -> None:
    axes.imshow(np.concatenate(list(frames), axis=-1).transpose(1, 2, 0), interpolation="nearest")
