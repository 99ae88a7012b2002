"""What all pictures and videos share."""

import io
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from truejepa.report import MODEL

BLUE, GREY, RED, GREEN, YELLOW = "#1f6fb2", "#8a8f98", "#c8372d", "#1a7f37", "#c9a227"
DPI = 110
TILE, GAP = 128, 4


class Picture(NamedTuple):
    title: str
    caption: str
    png: bytes
    shows_data: bool = True
    """Frames, actions, states or latents. Such a picture leaves the machine only for an exportable source."""


class Video(NamedTuple):
    title: str
    streams: list[str]
    mp4: bytes


class Media(NamedTuple):
    pictures: list[Picture]
    videos: list[Video]
    exportable: bool
    """Whether the source of what they show may leave the machine."""


def get_colour(model_name: str) -> str:
    return BLUE if model_name == MODEL else GREY


def encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI, bbox_inches="tight")
    return buffer.getvalue()


def create_panels(count: int, width: float, height: float = 2.9) -> tuple[Figure, list[Axes]]:
    rows = 1 if count <= 4 else 2
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    every = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in every:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, every


def draw_paths(axes: Axes, paths: np.ndarray, goals: np.ndarray, tolerance: float) -> None:
    """From squares to discs, in blue where the goal was reached."""
    for path, goal in zip(paths, goals, strict=False):
        colour = BLUE if np.linalg.norm(path[-1] - goal) < tolerance else RED
        axes.plot(*path.T, color=colour, linewidth=1, marker=".", markersize=3, alpha=0.8)
        axes.plot(*path[0], color=colour, marker="s", markersize=5)
        axes.add_patch(Circle(goal, tolerance, color=colour, alpha=0.2, linewidth=0))
    axes.set(xlim=(-0.03, 1.03), ylim=(1.03, -0.03), aspect="equal")


def tile_images(rows: list[list[np.ndarray]], columns: int) -> np.ndarray:
    """Images `(H, W, 3)` of any size as one, on white. A row may be short of `columns`."""
    grid = np.full((len(rows), TILE + GAP, columns, TILE + GAP, 3), 255, np.uint8)
    for row, images in enumerate(rows):
        for column, image in enumerate(images):
            down, across = (np.arange(TILE) * side // TILE for side in image.shape[:2])
            grid[row, :TILE, column, :TILE] = image[down][:, across]
    return grid.reshape(len(rows) * (TILE + GAP), -1, 3)


def encode_mp4(frames: Iterable[np.ndarray], rate: float) -> bytes:
    # Imported here so that training and evaluation without videos do not need PyAV.
    import av

    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        video = container.add_stream("h264", Fraction(rate).limit_denominator(1001), {"crf": "24"})
        for index, frame in enumerate(frames):
            if not index:
                video.codec_context.height, video.codec_context.width = frame.shape[:2]
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(video.encode())
    return buffer.getvalue()
