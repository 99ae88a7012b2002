"""The options of an import."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from truejepa.data.importers.times import TimeUnit
from truejepa.episode import MAX_IMAGE_SIZE, PlainName
from truejepa.errors import ConfigError
from truejepa.frames import Codec
from truejepa.frozen_model import FrozenModel, format_validation_error

Format = Literal["folders", "lerobot", "hdf5", "lance", "zarr", "react-pt", "react-video"]
Fit = Literal["stretch", "crop", "pad"]
Flip = Literal["vertical", "horizontal", "both"]
PixelRange = tuple[float, float]
NO_ACTIONS = "none"
ALL_STREAMS = ""
"""In an option by stream, the name of the value for the streams that have none of their own."""
MAX_RATE = 2000
ROTATION_VECTOR = "rotvec"
# SciPy's notation for Euler angles, in which no axis follows itself.
ROTATION = re.compile(rf"(?!.?(.)\1)({ROTATION_VECTOR}|[xyz]{{3}}|[XYZ]{{3}})(:rad|:deg)?")
# These apply after decoding, so a change keeps the episodes that an interrupted import has decoded.
LATE_OPTIONS = {"rate", "tolerance", "lags", "trim", "thresholds", "angles", "action_bounds", "exportable"}
LATE_OPTIONS |= {"group_depth", "group_by", "group_pattern"}


class ImportOptions(FrozenModel):
    format: Format | None = None
    streams: dict[PlainName, str] = Field(default_factory=dict)
    kinds: dict[str, Literal["camera", "tactile"]] = Field(default_factory=dict)
    size: int = Field(default=64, ge=4, le=MAX_IMAGE_SIZE)
    bgr: tuple[str, ...] = ()
    rgb: tuple[str, ...] = ()
    fits: dict[str, Fit] = Field(default_factory=dict)
    flips: dict[str, Flip | Literal["none"]] = Field(default_factory=dict)
    pixel_ranges: dict[str, PixelRange] = Field(default_factory=dict)
    times: dict[str, str] = Field(default_factory=dict)
    time_unit: TimeUnit | None = None
    align: Literal["time", "start", "index"] = "time"
    tolerance: PositiveFloat | None = Field(default=None, description="in seconds")
    lags: dict[str, int] = Field(default_factory=dict)
    actions: str | None = None
    action_bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    poses: tuple[str, ...] = ()
    rotation: str | None = None
    state: str | None = None
    angles: tuple[str, ...] = ()
    references: dict[str, str] = Field(default_factory=dict)
    thresholds: dict[str, Annotated[float, Field(ge=1, description="on the 0–255 scale")]] = Field(
        default_factory=dict
    )
    group_depth: PositiveInt | None = None
    group_by: str | None = None
    group_pattern: re.Pattern[str] | None = None
    rate: float | None = Field(default=None, gt=0, le=MAX_RATE)
    trim: bool = False
    compress: bool = False
    jpeg_quality: int | None = Field(default=None, ge=1, le=100)
    exportable: bool = False

    @property
    def codec(self) -> Codec:
        if self.jpeg_quality:
            return Codec(name="jpeg", quality=self.jpeg_quality)
        return Codec(name="zstd" if self.compress else "raw")

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if any(low >= high for low, high in self.pixel_ranges.values()):
            raise ValueError("--pixel-range needs LOW below HIGH")
        if sum(map(bool, (self.group_by, self.group_depth, self.group_pattern))) > 1:
            raise ValueError("give either --group-by, --group-depth or --group-pattern")
        if set(self.bgr) & set(self.rgb):
            raise ValueError("give either --bgr or --rgb for a stream")
        if self.rotation and not ROTATION.fullmatch(self.rotation):
            raise ValueError(
                "--rotation is rotvec, or Euler axes such as xyz or ZYX; :deg or :rad may follow"
            )
        if self.times and self.align == "index":
            raise ValueError("--align index ignores --times; give one of them")
        return self

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        try:
            return cls(**options)
        except ValidationError as error:
            raise ConfigError(f"Bad option: {format_validation_error(error)}.") from error


def get_option_name(role: str) -> str:
    """How `--times NAME=KEY` names a part."""
    return role.split()[0].removeprefix("--")
