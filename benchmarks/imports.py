"""`truejepa import` on every layout: its speed, and its memory as an episode grows tenfold."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import ROOT, TRUEJEPA, Cost, print_table, timed

sys.path.append(str(ROOT / "tests"))
from test_import_layouts import IMAGES, WRITERS, take

H264 = {"codec": "libx264", "pixel_format": "yuv420p"}
EPISODE_COUNT, FRAME_COUNT = 32, 50


def measure_import(
    layout: str, episode_count: int, frame_count: int, recorded_size: int, *options: str
) -> Cost:
    """Every episode shows a coarse texture that drifts."""
    episode = take(frames=frame_count, size=recorded_size // 16)
    for name in IMAGES:
        texture = episode[name][0].repeat(16, axis=0).repeat(16, axis=1)
        episode[name] = np.stack([np.roll(texture, shift, axis=1) for shift in range(frame_count)])
    with tempfile.TemporaryDirectory() as scratch:
        src = Path(scratch, "src")
        layout_options = WRITERS[layout](src, [episode] * episode_count, H264)
        return timed(TRUEJEPA, "import", src, Path(scratch, "shards"), *layout_options, *options)


def print_layouts() -> None:
    rows = []
    for layout in WRITERS:
        cost = measure_import(layout, EPISODE_COUNT, FRAME_COUNT, 192)
        rows.append(
            [layout, f"{EPISODE_COUNT * FRAME_COUNT / cost.seconds:,.0f}", f"{cost.peak_gigabytes:.2f}"]
        )
    title = f"{EPISODE_COUNT} episodes of {FRAME_COUNT} frames with two images of 192×192, start-up included"
    print_table(title, ["Layout", "Frames/s", "Peak GB"], rows)


def print_lengths() -> None:
    """Enlarging small images gives the most stored pixels for the least decoding."""
    rows = [
        [
            f"{frame_count:,}",
            f"{measure_import('folders', 1, frame_count, 32, '--size=256').peak_gigabytes:.2f}",
        ]
        for frame_count in (300, 3000)
    ]
    print_table("One episode, with two images of 256 px in each frame", ["Frames", "Peak GB"], rows)


if __name__ == "__main__":
    print_layouts()
    print_lengths()
