"""Decodes videos and images through PyAV."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
from av.container import InputContainer

from truejepa.data.importers.tracks import ROUNDING_SECONDS
from truejepa.errors import DataError

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
IMAGE_CODECS = {b"\xff\xd8\xff": "mjpeg", b"\x89PNG": "png"}
JPEG_END = b"\xff\xd9"

Span = tuple[float, float]
"""Start and end, in seconds."""
# Key frames are indexed by when they are decoded, which can be a few frames before they are shown.
SEEK_MARGIN = 0.25

# Before version 19, PyAV refuses a file whose title or author is not UTF-8, unless told otherwise.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}


class Picture(NamedTuple):
    frame: av.VideoFrame
    time: float | None = None
    """In seconds, if it comes from a video."""


def read_duration(path: Path) -> float:
    with _open_container(path) as container:
        return (container.duration or 0) / av.time_base


def detect_image_codec(encoded: bytes) -> str | None:
    return next((codec for start, codec in IMAGE_CODECS.items() if encoded.startswith(start)), None)


def decode_image(encoded: bytes, location: str) -> av.VideoFrame:
    if not (codec := detect_image_codec(encoded)):
        raise _build_decode_error(location, "a frame is neither JPEG nor PNG")
    if codec == "mjpeg" and JPEG_END not in encoded:
        raise _build_decode_error(location, "a frame is truncated")
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(codec, "r"))
    decoder.options, decoder.thread_count = {"err_detect": "explode"}, 1
    try:
        [frame] = decoder.decode(av.Packet(encoded))
    except (av.FFmpegError, ValueError) as error:
        raise _build_decode_error(location, "a frame is damaged") from error
    return frame


@contextmanager
def _open_container(path: Path) -> Iterator[InputContainer]:
    # A playlist with a video's suffix must not reach the network, nor may a % in a name be read as a pattern.
    options = {"protocol_whitelist": "file", "pattern_type": "none"}
    try:
        with av.open(f"file:{path.absolute()}", options=options, **LENIENT_TAGS) as container:
            if not container.streams.video:
                raise _build_decode_error(path, "it holds no pictures")
            yield container
    except av.FFmpegError as error:
        raise _build_decode_error(path, error.strerror) from error


def decode_file(path: Path, span: Span | None = None) -> Iterator[Picture]:
    """Yield every frame or raise. By default, a decoder conceals damage and silently stops early."""
    is_video = path.suffix.lower() not in IMAGE_SUFFIXES
    with _open_container(path) as container:
        video = container.streams.video[0]
        # The TIFF decoder would take any tag that it does not know, such as the resolution, for damage.
        video.codec_context.options = {} if video.codec_context.name == "tiff" else {"err_detect": "explode"}
        video.codec_context.thread_count = 1
        packets, frames, seconds, clock = 0, 0, 0.0, _VideoClock(container)
        if span and span[0] > SEEK_MARGIN:
            container.seek(int((span[0] - SEEK_MARGIN) * av.time_base))
        for packet in container.demux():
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                seconds = max(seconds, float((timestamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not video:
                continue
            packets += bool(packet.size)
            clock.add_packet(packet)
            for frame in video.decode(packet):
                if span:
                    if frame.time is None:
                        raise _build_decode_error(path, f"frame {frames} has no timestamp")
                    if frame.time < span[0]:
                        continue
                    if frame.time >= span[1]:
                        return
                if packet.is_corrupt or frame.is_corrupt:
                    raise _build_decode_error(path, f"frame {frames} is damaged")
                frames += 1
                yield Picture(frame, clock.compute_time(frame) if is_video else None)
        if not frames:
            raise _build_decode_error(path, "it holds no frames")
        # Some formats declare how many frames they hold, and others only how long they last.
        rate = float(video.average_rate or 0)
        declared = video.frames or (container.duration or 0) / av.time_base * rate - 2
        if packets < declared and round(seconds * rate) < declared:
            raise _build_decode_error(path, f"it is truncated after {frames} frames")


class _VideoClock:
    """A frame's time of capture, without the offsets and the rounding that containers add."""

    def __init__(self, container: InputContainer) -> None:
        video = container.streams.video[0]
        self._format, self._rate = container.format.name, float(video.guessed_rate or 0)
        self._tick = float(video.time_base or 0)
        self._frame_count = 0
        self._origin: float | None = None
        self._starts_at_zero: bool | None = None
        self._decode_times: deque[float] = deque()

    def add_packet(self, packet: av.Packet) -> None:
        if packet.size and self._starts_at_zero is None:
            # The first frame is then late only by the reordering of B-frames, or by MPEG's preload.
            self._starts_at_zero = packet.dts == 0 or self._format == "mpegts"
        if packet.size and packet.dts is not None and self._format == "avi":
            self._decode_times.append(packet.dts * self._tick)

    def compute_time(self, frame: av.VideoFrame) -> float | None:
        self._frame_count += 1
        # An MPEG program stream has a constant rate, and stores the times of only some frames.
        if self._format == "mpeg" and self._rate:
            return (self._frame_count - 1) / self._rate
        # AVI stores only the order of decoding, in which the times are those of the frames as shown.
        if (time := self._decode_times.popleft() if self._decode_times else frame.time) is None:
            return None
        if self._origin is None:
            self._origin = time if self._starts_at_zero else 0
        time -= self._origin
        nominal = round(time * self._rate) / self._rate if self._rate else time
        return nominal if abs(nominal - time) <= min(self._tick, ROUNDING_SECONDS) else time


def _build_decode_error(path: Path | str, reason: str | None) -> DataError:
    return DataError(
        f"Cannot decode {path}: {reason}. Replace the file, or move its episode out of the directory."
    )
