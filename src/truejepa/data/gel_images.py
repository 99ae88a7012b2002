"""Measurements of tactile images that tell bare gel from an imprint, without a reference.

The thresholds were tuned on GelSight Mini recordings and on the grasp simulator.
"""

from functools import cache, cached_property

import numpy as np

from truejepa.markers import detect_markers, fill_markers

# Two frames count as equal if all but `MAX_CHANGED_AREA` of their pixels are within this colour distance.
STILL_ENERGY, MAX_CHANGED_AREA = 15, 0.005
# Contact leaves at least this fraction of a pad unchanged, with rare exceptions.
MIN_SAME_GEL_AREA = 0.75
# A sensor that is off has a mean brightness below this, on the 0–255 scale.
BLACK_BRIGHTNESS = 8
# Larger images are reduced to about this width.
ANALYSIS_WIDTH = 64
THUMBNAIL_WIDTH = 8
# Up to this count, a bubble sort of whole frames is far faster than NumPy's sort of each pixel.
MAX_BUBBLE_SORTED_FRAMES = 8

# The lamps' glow is a polynomial of this degree in each axis.
GLOW_DEGREE = 5
# The fraction of a side that may show the sensor's housing.
BORDER_FRACTION = 0.03
# As fractions of a side. The coarse blur removes traces of markers, and the fine one keeps thin edges.
COARSE_BLUR, FINE_BLUR = 0.04, 0.016
# The peak relief of real bare gel was at most about 0.03 and 0.075.
MAX_COARSE_RELIEF, MAX_FINE_RELIEF = 0.055, 0.1
# Two reliefs of one gel differ by an imprint if their difference peaks above this.
MIN_IMPRINT_RELIEF = 0.015
# How far a ratio of relief energies may be from the ideal value of 1.
SHARE_TOLERANCE = 0.5


class GelImage:
    """One uint8 image `(3, H, W)` of a tactile sensor. Measurements are computed on first use."""

    def __init__(self, image: np.ndarray) -> None:
        self.pixels = _reduce_image(image)
        self.brightness = int(self.pixels.sum(dtype=np.uint32)) / self.pixels.size

    @property
    def is_black(self) -> bool:
        return self.brightness < BLACK_BRIGHTNESS

    @cached_property
    def filled(self) -> np.ndarray:
        return fill_markers(self.pixels)

    @property
    def thumbnail(self) -> np.ndarray:
        rows, columns = (
            (2 * np.arange(THUMBNAIL_WIDTH) + 1) * side // (2 * THUMBNAIL_WIDTH)
            for side in self.pixels.shape[1:]
        )
        return self.filled[:, rows[:, None], columns]

    @cached_property
    def relief(self) -> np.ndarray:
        return self._compute_relief(COARSE_BLUR)

    @cached_property
    def relief_energy(self) -> float:
        return float(np.square(self.relief).sum())

    @cached_property
    def imprint_score(self) -> float:
        """The peak relief as a fraction of its limit for bare gel, at the scale where that is larger."""
        fine_relief = self._compute_relief(FINE_BLUR)
        return max(
            _compute_peak(self.relief) / MAX_COARSE_RELIEF, _compute_peak(fine_relief) / MAX_FINE_RELIEF
        )

    @property
    def looks_bare(self) -> bool:
        return not self.is_black and self.imprint_score <= 1

    def matches(self, other: "GelImage") -> bool:
        return is_still(self.pixels, other.pixels)

    @cached_property
    def has_markers(self) -> bool:
        return bool(detect_markers(self.pixels[None].astype(np.float32))[0])

    def shows_same_gel(self, other: "GelImage") -> bool:
        """Whether both show one gel in one lighting, whether or not it is pressed."""
        return self.compute_matching_area(other) > MIN_SAME_GEL_AREA and self.has_markers == other.has_markers

    def has_same_relief(self, other: "GelImage") -> bool:
        """Unlike `matches`, it holds across sessions whose colours differ."""
        return _compute_peak(self.relief - other.relief) < MIN_IMPRINT_RELIEF

    def compute_imprint_share(self, other: "GelImage") -> float:
        """Which image holds the imprint that they differ by: 1 for this one, −1 for `other`, 0 for both.

        An imprint is uncorrelated with the gel's own relief, so their energies add. A share above 1 means
        that this image deepens an imprint of `other`.
        """
        if self.has_same_relief(other):
            return 0
        return (self.relief_energy - other.relief_energy) / float(np.square(self.relief - other.relief).sum())

    def is_pressed_relative_to(self, other: "GelImage") -> bool:
        return self.compute_imprint_share(other) > 1 - SHARE_TOLERANCE

    def adds_new_imprint_to(self, other: "GelImage") -> bool:
        """Whether this image keeps the relief of `other` as it is, and has an imprint besides."""
        overlap = float(np.vdot(self.relief, other.relief))
        return (
            abs(self.compute_imprint_share(other) - 1) < SHARE_TOLERANCE
            and abs(overlap - other.relief_energy) <= SHARE_TOLERANCE * other.relief_energy
        )

    def compute_matching_area(self, other: "GelImage", max_distance: float = STILL_ENERGY) -> float:
        distance = compute_colour_distance(self.pixels, other.pixels)
        return np.count_nonzero(distance <= max_distance) / distance.size

    def _compute_relief(self, blur: float) -> np.ndarray:
        """The colour that neither markers nor the lamps' smooth glow explain, relative to brightness."""
        gel = self.filled.astype(np.float32)
        grey = (gel[0] + gel[1] + gel[2]) / 3
        colour = (gel - grey) / max(float(grey.mean()), BLACK_BRIGHTNESS)
        (row_blur, row_glow), (column_blur, column_glow) = (_build_filters(n, blur) for n in gel.shape[1:])
        return row_blur @ colour @ column_blur.T - row_glow @ colour @ column_glow.T


def compute_colour_distance(frame: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Each pixel's RGB distance, for images `(..., 3, H, W)`."""
    difference = np.subtract(frame, reference, dtype=np.float32)
    return np.sqrt(np.square(difference, out=difference).sum(axis=-3))


def is_still(frame: np.ndarray, other: np.ndarray) -> bool:
    distance = compute_colour_distance(frame, other)
    return bool(np.count_nonzero(distance > STILL_ENERGY) < MAX_CHANGED_AREA * distance.size)


def compute_median_frame(frames: np.ndarray) -> np.ndarray:
    """Of two middle values it takes the larger."""
    if len(frames) > MAX_BUBBLE_SORTED_FRAMES:
        return np.sort(frames, axis=0)[len(frames) // 2]
    rows = list(frames)
    for stop in range(len(rows) - 1, len(rows) // 2 - 1, -1):
        for i in range(stop):
            rows[i], rows[i + 1] = np.minimum(rows[i], rows[i + 1]), np.maximum(rows[i], rows[i + 1])
    # A view would keep all of `frames` in memory.
    return rows[len(rows) // 2].copy()


def compute_roughness(frame: np.ndarray) -> float:
    """How fast colour changes across the gel, relative to its brightness, once dark markers are filled in."""
    gel = fill_markers(frame)
    colour = (gel - gel.mean(axis=0)) / max(frame.mean(), 1)
    return float(np.sqrt(sum(np.square(np.diff(colour, axis=axis)).mean() for axis in (1, 2))))


def _compute_peak(relief: np.ndarray) -> float:
    return float(np.sqrt(np.square(relief).sum(axis=0).max()))


def _reduce_image(image: np.ndarray) -> np.ndarray:
    if (factor := min(image.shape[1:]) // ANALYSIS_WIDTH) < 2:
        return image
    height, width = (side // factor for side in image.shape[1:])
    blocks = image[:, : height * factor, : width * factor].reshape(3, height, factor, width, factor)
    return (blocks.sum(axis=2, dtype=np.uint32).sum(axis=3) // factor**2).astype(np.uint8)


@cache
def _build_filters(length: int, blur_fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Matrices that crop one axis and blur it: as it is, and after fitting the glow to it."""
    # Data without touch should not wait for SciPy.
    from scipy.ndimage import gaussian_filter1d

    border = round(BORDER_FRACTION * length)
    crop = np.eye(length)[border : length - border]
    basis, _ = np.linalg.qr(np.polynomial.legendre.legvander(np.linspace(-1, 1, len(crop)), GLOW_DEGREE))
    blur = gaussian_filter1d(np.eye(len(crop)), max(blur_fraction * length, 1), axis=0)
    return (blur @ crop).astype(np.float32), (blur @ basis @ basis.T @ crop).astype(np.float32)
