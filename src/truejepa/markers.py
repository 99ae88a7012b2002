"""The dark dots that are printed on some gels. Every function takes NumPy arrays or tensors, on 0–255."""

from typing import Any

# Markers are narrower than this fraction of the pad's width.
MAX_MARKER_WIDTH = 0.1
# In a narrower image, a marker is under two pixels wide and cannot be told from noise.
MIN_IMAGE_WIDTH = 20
# On a gel with markers, at least `MIN_MARKER_AREA` of the pad is this fraction darker than its surroundings.
MIN_MARKER_CONTRAST, MIN_MARKER_AREA = 0.15, 0.03


def fill_markers(images: Any) -> Any:
    """The morphological closing of `images` `(..., H, W)`, which is independent of the markers' positions."""
    radius = max(1, int(MAX_MARKER_WIDTH * images.shape[-1] + 1) // 2)
    return 255 - _dilate_in_place(255 - _dilate_in_place(images + 0, radius), radius)


def detect_markers(references: Any) -> Any:
    """Whether each of the float `references` `(B, 3, H, W)` shows a gel with markers."""
    brightness = references.mean(1)
    height, width = brightness.shape[1:]
    pixel_counts = (brightness < (1 - MIN_MARKER_CONTRAST) * fill_markers(brightness)).sum((1, 2))
    return (pixel_counts > MIN_MARKER_AREA * height * width) & (width >= MIN_IMAGE_WIDTH)


def _dilate_in_place(images: Any, radius: int) -> Any:
    """A square maximum filter. Doubling the shift takes time logarithmic in `radius`."""
    for view in images, images.swapaxes(-1, -2):
        covered = 0
        while shift := min(covered + 1, radius - covered):
            view[..., shift:] = view[..., shift:].clip(min=view[..., :-shift])
            view[..., :-shift] = view[..., :-shift].clip(min=view[..., shift:])
            covered += shift
    return images
