"""Rollouts as video: a row for each stream, with truth, prediction, error and masks side by side."""

import numpy as np
from matplotlib import colormaps

from truejepa.data.gel_images import compute_colour_distance
from truejepa.evaluation.films import Frame, PredictedVideo
from truejepa.progress import track
from truejepa.reporting.canvas import Video, encode_mp4, tile_images

COLUMNS = "truth", "prediction", "error", "masks"
MAX_DISPLAYED_ERROR = 96
ERROR_COLOURS = colormaps["inferno"](np.arange(256), bytes=True)[:, :3]
# Neither, missed, false and both.
MASK_COLOURS = np.array([[20, 22, 26], [60, 140, 255], [255, 80, 60], [240, 240, 240]], np.uint8)


def encode(rollout: PredictedVideo) -> Video:
    spec, episode = rollout.context.shards.spec, rollout.context.shards[rollout.episode]
    steps = rollout.steps // rollout.horizon * rollout.horizon
    references = {
        n: image for n, image in episode.references.items() if n not in episode.untrusted_references
    }
    frames = (
        render_panel(f, references, spec.thresholds)
        for f in track(rollout.iterate_frames(), "Rendering a rollout", steps)
    )
    loops = "one open loop" if rollout.horizon == steps else f"open loops of {rollout.horizon} steps"
    length = f"{steps / rollout.rate:.3g} s" if rollout.context.rate else f"{steps} steps"
    remark = "; no masks where the reference is untrusted" * bool(episode.untrusted_references)
    return Video(
        f"{episode.id} ({episode.group}): {length} in {loops}{remark}",
        spec.images,
        encode_mp4(frames, rollout.rate),
    )


def render_panel(frame: Frame, references: dict[str, np.ndarray], thresholds: dict[str, float]) -> np.ndarray:
    """uint8 `(H, W, 3)`."""
    rows = []
    for name, (true, predicted) in frame.items():
        error = compute_colour_distance(predicted, true) * 255 / MAX_DISPLAYED_ERROR
        tiles = [
            true.transpose(1, 2, 0),
            predicted.transpose(1, 2, 0),
            ERROR_COLOURS[error.clip(max=255).astype(int)],
        ]
        if name in references:
            masks = [
                compute_colour_distance(image, references[name]) > thresholds[name]
                for image in (true, predicted)
            ]
            tiles.append(MASK_COLOURS[masks[0] + 2 * masks[1]])
        rows.append(tiles)
    return tile_images(rows, len(COLUMNS))
