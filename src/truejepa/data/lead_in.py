"""The first moments of a tactile stream, which usually show bare gel among dark and stale frames."""

from itertools import groupby

import numpy as np

from truejepa.data.gel_images import compute_roughness, is_still
from truejepa.frames import Frames

SEARCHED_SECONDS = 1.2
# A GelSight Mini's, for recordings that state none.
SENSOR_RATE = 25
REFERENCE_FRAMES = 5
# Below this fraction of the bright frames' brightness, the LEDs or the exposure have not settled.
DARK_BRIGHTNESS_RATIO = 0.85
# A segment counts as contact-free up to this multiple of the lowest roughness.
MAX_ROUGHNESS_RATIO = 1.1


def read_lead_in(frames: Frames, rate: float | None) -> np.ndarray:
    return frames[: max(1, min(round(SEARCHED_SECONDS * (rate or SENSOR_RATE)), len(frames) // 2))]


def find_untouched_frames(lead_in: np.ndarray) -> slice:
    """The frames of `lead_in` `(n, 3, H, W)` that best show the gel without contact.

    Dark frames are skipped. Contact adds coloured edges, so a contact-free gel is smoothest. A camera may
    first replay stale frames of an earlier recording, so the longest of the smoothest segments is chosen.
    """
    segments: list[list[int]] = []
    for frame in np.flatnonzero(_is_lit(lead_in)).tolist():
        if segments and segments[-1][-1] == frame - 1 and is_still(lead_in[frame], lead_in[segments[-1][0]]):
            segments[-1].append(frame)
        else:
            segments.append([frame])
    if len(segments) > 1:
        means = (lead_in[frames[:REFERENCE_FRAMES]].mean(axis=0, dtype=np.float32) for frames in segments)
        roughness = np.array(list(map(compute_roughness, means)))
        segments = [segments[i] for i in np.flatnonzero(roughness <= MAX_ROUGHNESS_RATIO * roughness.min())]
    frames = max(segments, key=len)[:REFERENCE_FRAMES]
    return slice(frames[0], frames[-1] + 1)


def find_settled_frame(lead_in: np.ndarray, reference: np.ndarray) -> int:
    """The start of the longest segment that matches an external `reference`, or the first bright frame."""
    is_no_contact = [is_still(frame, reference) for frame in lead_in]
    runs = [
        list(frames)
        for no_contact, frames in groupby(range(len(lead_in)), is_no_contact.__getitem__)
        if no_contact
    ]
    return max(runs, key=len)[0] if runs else int(_is_lit(lead_in).argmax())


def _is_lit(frames: np.ndarray) -> np.ndarray:
    brightness = frames.sum(axis=(1, 2, 3), dtype=np.uint32)
    return brightness >= DARK_BRIGHTNESS_RATIO * np.quantile(brightness, 0.75)
