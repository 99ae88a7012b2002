"""Decoded pictures to the stored form: upright, square, 8-bit RGB."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import Interpolation, VideoReformatter

from truejepa.data.importers.options import Fit, Flip, PixelRange
from truejepa.errors import DataError
from truejepa.findings import Finding

# Averaging over areas does not alias, and exact arithmetic gives the same bytes on any processor.
RESIZE = (
    Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.BITEXACT | Interpolation.FULL_CHR_H_INT
)
# Sensors store up to 14 bits in 16-bit files. A larger value shows that all 16 are used.
MAX_SENSOR_VALUE = 2**14 - 1
FLIP_AXES = {None: (), "vertical": (0,), "horizontal": (1,), "both": (0, 1)}
FIT_VERBS = {"stretch": "stretched", "crop": "cropped at the centre", "pad": "padded with black"}


class ImageSettings(NamedTuple):
    size: int
    fit: Fit = "stretch"
    flip: Flip | None = None
    is_bgr: bool = False
    pixel_range: PixelRange | None = None


class ImageConverter:
    """Converts the pictures of one stream of one episode. Only one is held at full size."""

    def __init__(self, settings: ImageSettings, stream: str, location: str) -> None:
        self.settings, self.stream, self.location = settings, stream, location
        self.findings: dict[tuple[int, int], Finding] = {}
        self._reformatter = VideoReformatter()
        self._max_deep_value: int | None = None

    def convert_pictures(self, pictures: Iterable[av.VideoFrame]) -> Iterator[np.ndarray]:
        """uint8 `(3, size, size)` for each."""
        for picture in pictures:
            image = _orient_image(self._resize_picture(self._reduce_bit_depth(picture)), picture)
            image = np.flip(image, FLIP_AXES[self.settings.flip])
            yield np.ascontiguousarray(image.transpose(2, 0, 1)[:: -1 if self.settings.is_bgr else 1])
        if self._max_deep_value is not None and self._max_deep_value <= MAX_SENSOR_VALUE:
            high = 2 ** max(8, self._max_deep_value.bit_length()) - 1
            raise DataError(
                f"{self.location} has a bit depth of 16, but no value above {self._max_deep_value:,}, so it "
                f"would be nearly black. Give their range, as in --pixel-range {self.stream}=0:{high}."
            )

    def _reduce_bit_depth(self, picture: av.VideoFrame) -> av.VideoFrame:
        """YUV and formats of 9 to 14 bits declare their range, but a 16-bit file may use any part of it."""
        pixel_format, pixel_range = picture.format, self.settings.pixel_range
        bit_depth, is_grey = pixel_format.components[0].bits, pixel_format.name.startswith(("gray", "ya"))
        if bit_depth <= 8 or not (is_grey or (bit_depth == 16 and pixel_format.is_rgb)):
            return picture
        if is_grey and not pixel_range:
            raise DataError(
                f"{self.location} is depth or deep grey, which 8 bits would flatten. Scale it to 8 bits, "
                f"or give the range to keep with --pixel-range {self.stream}=LOW:HIGH."
            )
        if not pixel_range and (self._max_deep_value or 0) > MAX_SENSOR_VALUE:
            return picture
        # The conversion scales a lower bit depth up to 16.
        values = picture.to_ndarray(format="rgb48le").astype(np.uint16) >> max(0, 16 - bit_depth)
        if pixel_range:
            return av.VideoFrame.from_ndarray(scale_pixels(values, pixel_range), "rgb24")
        self._max_deep_value = max(self._max_deep_value or 0, int(values.max()))
        return picture

    def _resize_picture(self, picture: av.VideoFrame) -> np.ndarray:
        size, fit, sides = self.settings.size, self.settings.fit, (picture.height, picture.width)
        scale = size / (min(sides) if fit == "crop" else max(sides))
        height, width = (size if fit == "stretch" else max(1, round(side * scale)) for side in sides)
        image = self._reformatter.reformat(
            picture, width, height, "rgb24", interpolation=RESIZE, threads=1
        ).to_ndarray()
        if picture.height != picture.width and sides not in self.findings:
            remedy = " --fit crop or --fit pad keeps the aspect ratio." * (fit == "stretch")
            change = f"{FIT_VERBS[fit]} from {picture.width}×{picture.height} to a square"
            message = f"{self.stream} was {change}.{remedy}"
            self.findings[sides] = Finding(kind="aspect", message=message)
        top, left = (abs(side - size) // 2 for side in (height, width))
        if fit == "pad":
            return np.pad(image, ((top, size - height - top), (left, size - width - left), (0, 0)))
        return image[top : top + size, left : left + size]


def scale_pixels(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """uint8. Values outside `pixel_range` are clipped."""
    low, high = pixel_range
    return np.rint(((values.astype(np.float32) - low) * (255 / (high - low))).clip(0, 255)).astype(np.uint8)


def _orient_image(image: np.ndarray, picture: av.VideoFrame) -> np.ndarray:
    """Apply the display matrix: a video's rotation and mirroring, or an image's EXIF orientation."""
    # `picture.side_data` would keep every full-size frame in a reference cycle.
    if not (matrix := SideDataContainer(picture).get("DISPLAYMATRIX")):  # type: ignore[call-arg]
        return image
    # The stored pixel (x, y) is shown at (a·x + c·y, b·x + d·y).
    (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(b) > abs(a):
        image, a, d = image.swapaxes(0, 1), c, b
    return image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
