"""Where each episode lies in the videos that LeRobot 3 shares between episodes."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from truejepa.data.importers import media
from truejepa.data.importers.reader import Name
from truejepa.errors import DataError

REMEDY = "Correct the record in meta/episodes, or download the data set again."


class VideoSpan(NamedTuple):
    """`start` and `stop` are the record's `from_timestamp` and `to_timestamp`, in seconds."""

    start: float
    stop: float
    name: Name
    row_count: int

    def describe_record(self) -> str:
        return f"{self.name} (from_timestamp {self.start:g} s, to_timestamp {self.stop:g} s)"

    def count_surplus_frames(self, rate: float) -> int:
        return round((self.stop - self.start) * rate) - self.row_count


def check_spans(path: Path, spans: Iterable[VideoSpan], rate: float) -> None:
    """Raise `DataError` if the spans of the video `path` might give an episode the wrong frames."""
    duration, margin, spans = media.read_duration(path), 0.5 / rate, sorted(spans)
    for span in spans:
        # Some muxers do not count the last frame in the duration.
        if not -margin < span.start < span.stop <= duration + 3 * margin:
            raise DataError(
                f"{span.describe_record()} is not within {path}, whose duration is {duration:g} s. {REMEDY}"
            )
    previous = VideoSpan(0, 0, Name(), 0)
    for span in spans:
        if span.start < previous.stop - margin:
            raise DataError(
                f"{span.describe_record()} overlaps {previous.describe_record()} in {path}. {REMEDY}"
            )
        # --trim cuts at the end, which is right only if the previous span confirms the start.
        surplus = span.count_surplus_frames(rate)
        may_have_moved = surplus < 0 < previous.count_surplus_frames(rate)
        if may_have_moved or (surplus and span.start > previous.stop + margin):
            raise DataError(
                f"{span.describe_record()} spans {span.row_count + surplus:,} frames of {path}, "
                f"but has {span.row_count:,} rows. {REMEDY}"
            )
        previous = span


def decode_span(path: Path, span: VideoSpan, rate: float) -> Iterator[media.Picture]:
    """Times count from the start of `span`, rounded to a frame, so all videos of an episode agree."""
    origin: float | None = None
    # Both bounds are half a frame early, so that rounding cannot move a frame.
    for frame, time in media.decode_file(path, (span.start - 0.5 / rate, span.stop - 0.5 / rate)):
        assert time is not None
        assert frame.time is not None
        if origin is None:
            origin = time - round((frame.time - span.start) * rate) / rate
        yield media.Picture(frame, time - origin)
