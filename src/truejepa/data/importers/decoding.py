"""Reads the parts of one episode into a `Recording`."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np

from truejepa.data.gel_images import compute_median_frame
from truejepa.data.importers import media, poses
from truejepa.data.importers.clocks import ROW_CLOCK
from truejepa.data.importers.images import ImageConverter, ImageSettings
from truejepa.data.importers.mapping import ACTIONS, KeyMapping
from truejepa.data.importers.options import ALL_STREAMS, get_option_name
from truejepa.data.importers.reader import Name, Part
from truejepa.data.importers.recording import Recording
from truejepa.data.importers.times import Timestamps, convert_to_seconds
from truejepa.errors import DataError
from truejepa.findings import Finding

MAX_REFERENCE_FRAMES = 255


class EpisodeDecoder:
    def __init__(self, mapping: KeyMapping, name: Name, path: Path) -> None:
        self.mapping, self.reader, self.options, self.name = mapping, mapping.reader, mapping.options, name
        self.recording = Recording(path, self.options.codec, self.options.size)

    def write_recording(self) -> Recording:
        recording, parts = self.recording, self.mapping.parts.values()
        with recording.path.open("wb") as file:
            for part in (part for part in parts if part.is_image):
                self._write_stream(part, file)
            for part in (part for part in parts if not part.is_image):
                self._read_table(part)
            for role, part in self.mapping.time_parts.items():
                self._read_time_part(role, part)
            for stream, source in self.mapping.references.items():
                self._read_reference(stream, source)
            recording.findings += self.reader.findings.pop(self.name, [])
            recording.write_fields(file)
        return recording

    def _write_stream(self, part: Part, file: BinaryIO) -> None:
        times: list[float | None] = []

        def iterate_frames() -> Iterator[av.VideoFrame]:
            for frame, time in self.reader.iterate_pictures(self.name, part):
                times.append(time)
                yield frame

        location = self.reader.describe_location(self.name, part)
        self.recording.write_frames(part.role, self._convert_frames(part.role, iterate_frames(), part), file)
        if None in times:
            self._set_times(part.role, self.reader.read_times(self.name, part), location)
        elif self._set_times(part.role, Timestamps(np.array(times), "s"), location):
            self.recording.videos.append(part.role)

    def _convert_frames(
        self, stream: str, frames: Iterable[av.VideoFrame], source: Part | Path
    ) -> Iterator[np.ndarray]:
        settings, location = self.mapping.get_image_settings(stream), str(source)
        if isinstance(source, Part):
            settings = self._apply_layout_conventions(settings, stream, self.reader.expand_key(source.key))
            location = self.reader.describe_location(self.name, source)
        converter = ImageConverter(settings, stream, location)
        yield from converter.convert_pictures(frames)
        self.recording.findings += converter.findings.values()

    def _apply_layout_conventions(self, settings: ImageSettings, stream: str, key: str) -> ImageSettings:
        # This overrides --bgr, which would also swap the episodes that store the same key as RGB.
        if key in self.reader.bgr_episodes and stream not in self.options.rgb:
            settings = settings._replace(is_bgr=self.name in self.reader.bgr_episodes[key])
            if settings.is_bgr:
                message = f"Swapped red and blue in {stream}, which this layout stores as BGR."
                self._record_finding("colour", f"{message} --rgb {stream} prevents that.")
        has_flip_option = stream in self.options.flips or ALL_STREAMS in self.options.flips
        if self.name in self.reader.upside_down_episodes and not has_flip_option:
            settings = settings._replace(flip="vertical")
            message = f"Flipped {stream} vertically, which this layout stores upside down."
            self._record_finding("orientation", f"{message} --flip none prevents that.")
        return settings

    def _read_table(self, part: Part) -> None:
        """Read the table of `part`, with its columns in the first episode's order."""
        table, location = (
            self.reader.read_table(self.name, part),
            self.reader.describe_location(self.name, part),
        )
        is_timed = self._set_times(part.role, table.times, location)
        # If the table would also fit with its blank rows counted, skipping them might shift it in time.
        frame_count = min(map(len, self.recording.spans.values()), default=0)
        row_count = len(table.values) + len(table.blank_lines)
        if (
            table.blank_lines
            and not is_timed
            and row_count in (frame_count - (part.role == ACTIONS), frame_count)
        ):
            raise DataError(
                f"{location}, line {table.blank_lines[0]}: a row of empty cells may stand for a frame. "
                "Fill it in, or delete it if it does not."
            )
        names = self.mapping.columns[part.role]
        if sorted(table.names) != sorted(names):
            raise DataError(
                f"{location} has the columns {', '.join(table.names)}, but the first episode has "
                f"{', '.join(names)}. Give every episode the same columns."
            )
        positions = {column: position for position, column in enumerate(table.names)}
        values = table.values[:, [positions[column] for column in names]]
        if part.role in self.mapping.pose_roles:
            if not values.any():
                self._record_finding("pose", f"{part.key} is all zeros, so it is taken to stand still.")
            values = poses.normalize_poses(values, names, part.key, self.options.rotation, location)
        self.recording.tables[part.role] = values

    def _read_time_part(self, role: str, part: Part) -> None:
        recording, location = self.recording, self.reader.describe_location(self.name, part)
        stamps = self.reader.read_times(self.name, part)
        assert stamps
        if role != ROW_CLOCK:
            row_count = len((recording.spans | recording.tables)[role])
            if len(stamps.values) - row_count not in (0, role == ACTIONS):
                raise DataError(
                    f"{location} has {len(stamps.values)} times for the {row_count} rows of {role}. "
                    f"Repair it, or name its times with --times {get_option_name(role)}=KEY."
                )
        if self._set_times(role, stamps, location) and role in recording.videos:
            recording.videos.remove(role)

    def _set_times(self, role: str, stamps: Timestamps | None, location: str) -> bool:
        if stamps is None or self.options.align == "index":
            return False
        if (times := convert_to_seconds(stamps, self.options.time_unit, location)) is not None:
            self.recording.times[role] = times
        elif len(stamps.values) > 1:
            self._record_finding(
                "pairing", f"The times of {role} count the rows or do not advance, and are not used."
            )
        return times is not None

    def _read_reference(self, stream: str, source: slice | Path | Part) -> None:
        frames: Iterable[np.ndarray]
        if isinstance(source, slice):
            frames = self.recording.get_frames(stream).select_rows(source)
        elif isinstance(source, Path):
            frames = self._convert_frames(
                stream, (picture.frame for picture in media.decode_file(source)), source
            )
        else:
            pictures = (picture.frame for picture in self.reader.iterate_pictures(self.name, source))
            frames = self._convert_frames(stream, pictures, source)
        # An episode that is too short for its range is refused when it is aligned.
        if sample := list(itertools.islice(frames, MAX_REFERENCE_FRAMES)):
            self.recording.references[stream] = compute_median_frame(np.stack(sample))

    def _record_finding(self, kind: str, message: str) -> None:
        self.recording.findings.append(Finding(kind=kind, message=message))
