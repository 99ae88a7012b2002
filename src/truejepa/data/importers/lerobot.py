"""LeRobot data sets. Version 2 has files for each episode, and version 3 lays episodes end to end."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from truejepa.data.importers import media, parquet
from truejepa.data.importers.clocks import ROW_CLOCK
from truejepa.data.importers.keyed import KeyedReader
from truejepa.data.importers.lerobot_spans import VideoSpan, check_spans, decode_span
from truejepa.data.importers.options import ImportOptions, PixelRange
from truejepa.data.importers.reader import Name, Part, stamp_files, wrap_read_errors
from truejepa.data.importers.times import Timestamps
from truejepa.errors import DataError
from truejepa.frozen_model import format_validation_error

# Only plain fields, since `str.format` would also follow attributes.
FIELD = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")


class Feature(BaseModel):
    dtype: str
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def is_depth(self) -> bool:
        """Releases differ in where they put the flag."""
        flags = "is_depth_map", "video.is_depth_map"
        return any(info.get(flag) for info in (self.info, self.video_info) if info for flag in flags)


class Info(BaseModel):
    """`meta/info.json`, as far as it matters here."""

    codebase_version: str
    fps: PositiveFloat
    features: dict[str, Feature]
    data_path: str | None = None
    video_path: str | None = None
    chunks_size: PositiveInt = 1000
    total_episodes: int = 0
    storage_format: str | None = None


class Entry(BaseModel):
    """An episode's record. In version 3 the extra fields say where its rows and frames are."""

    model_config = ConfigDict(extra="allow")
    episode_index: int
    tasks: list[str] | str | None = None


class LeRobot(KeyedReader):
    def __init__(self, root: Path, files: object) -> None:
        super().__init__(root)
        try:
            self._info = Info.model_validate_json((root / "meta/info.json").read_bytes())
            self._check_storage_format()
            self._is_packed = self._get_major_version() == 3
            entries = sorted(map(Entry.model_validate, self._read_records()), key=lambda e: e.episode_index)
        except ValidationError as error:
            raise DataError(
                f"{root / 'meta'} is damaged ({format_validation_error(error)}). Repair or replace it."
            ) from error
        self._entries = {Name(f"episode_{entry.episode_index:06d}"): entry for entry in entries}
        self.names, self.rate = list(self._entries), self._info.fps
        if not entries or len(self.names) < len(entries):
            raise DataError(f"{root / 'meta'} must list each episode once. Repair or replace it.")
        if len(entries) < self._info.total_episodes:
            message = f"meta counts {self._info.total_episodes:,} episodes, but lists {len(entries):,}."
            self.record_finding("missing", message)
        self.auxiliary_keys = {key for key, feature in self._info.features.items() if feature.is_depth}
        self._videos = [key for key, feature in self._info.features.items() if feature.dtype == "video"]
        self._data_files = sorted(root.glob("data/*/[!.]*.parquet"))
        self._get_row_ranges = cache(lambda path: parquet.find_row_ranges(path, "episode_index"))
        keys = parquet.describe_columns(self._get_path(self.names[0]))
        for key in self._videos:
            if any(self._get_path(name, key).is_file() for name in self.names):
                keys[key] = "colour"
            else:
                keys.pop(key, None)
                message = f"meta/info.json declares the video {key}, but no episode has a file for it."
                self.record_finding("missing", message)
        self.keys = keys
        self._has_row_times = self._may_trim = False

    def list_episodes(self, parts: Sequence[Part], options: ImportOptions) -> list[Name]:
        self._has_row_times, self._may_trim = any(part.role == ROW_CLOCK for part in parts), options.trim
        return super().list_episodes(parts, options)

    def check_key(self, key: str) -> None:
        spans_by_path: dict[Path, list[VideoSpan]] = {}
        for name in self.names:
            if span := self._get_span(name, key):
                spans_by_path.setdefault(self._get_path(name, key), []).append(span)
        for path, spans in spans_by_path.items():
            check_spans(path, spans, self._info.fps)

    def read_times(self, name: Name, part: Part) -> Timestamps | None:
        """At 1 Hz, `timestamp` would look like a row index without its unit."""
        stamps = super().read_times(name, part)
        return stamps._replace(unit="s") if stamps and part.key == "timestamp" else stamps

    def get_group(self, name: Name) -> str:
        """LeRobot writes an episode's tasks in no fixed order."""
        tasks = self._entries[name].tasks
        return tasks if isinstance(tasks, str) else min(tasks or (), default="")

    def get_column_names(self, key: str) -> Sequence[str]:
        names = feature.names if (feature := self._info.features.get(key)) else None
        if isinstance(names, dict) and all(isinstance(column, int) for column in names.values()):
            names = sorted(names, key=names.__getitem__)
        elif isinstance(names, dict):
            names = [name for group in names.values() if isinstance(group, list) for name in group]
        return [str(name) for name in names] if isinstance(names, list) else ()

    def iterate_blocks(self, name: Name, key: str) -> Iterator[np.ndarray]:
        path, rows = self._get_rows(name)
        return parquet.iterate_blocks(path, key, rows)

    def iterate_key_pictures(
        self, name: Name, key: str, pixel_range: PixelRange | None
    ) -> Iterator[media.Picture]:
        if key not in self._videos:
            return super().iterate_key_pictures(name, key, pixel_range)
        path, span = self._get_path(name, key), self._get_span(name, key)
        pictures = decode_span(path, span, self._info.fps) if span else media.decode_file(path)
        return pictures if self._has_row_times else self._limit_to_rows(pictures, name, key)

    def get_key_stamp(self, name: Name, key: str) -> str:
        if key not in self._videos:
            return stamp_files([self._get_rows(name)[0]])
        # A recording that --trim has cut must not be reused without that option.
        is_cut = self._may_trim and not self._has_row_times
        paths = self._get_path(name, key), self._get_rows(name)[0]
        return f"{stamp_files(paths)} {self._get_span(name, key)} {is_cut}"

    def _limit_to_rows(
        self, pictures: Iterator[media.Picture], name: Name, key: str
    ) -> Iterator[media.Picture]:
        """Without times for the rows, nothing else shows that frames remain from a discarded take."""
        path, rows = self._get_rows(name)
        row_count = len(rows) if rows else parquet.count_rows(path)
        yield from itertools.islice(pictures, row_count)
        if surplus_count := sum(1 for _ in pictures):
            if not self._may_trim:
                raise DataError(
                    f"{key} of {self.root / name} has {row_count + surplus_count:,} frames for {row_count:,} "
                    "rows. If they start together, give --trim to cut the surplus frames."
                )
            self.record_finding(
                "cut", f"Cut {surplus_count:,} frames of {key} that follow the last row.", name
            )

    def _check_storage_format(self) -> None:
        # Early conversions to Lance do not declare their format.
        is_lance = (self.root / "frames.lance").exists() and not (self.root / "data").exists()
        storage_format = "lance" if is_lance else self._info.storage_format
        if storage_format not in (None, "lerobot"):
            raise DataError(
                f"{self.root} is LeRobot with the storage_format {storage_format}, which is not supported. "
                "Import the data set in Parquet and MP4 from which it was converted."
            )

    def _get_rows(self, name: Name) -> tuple[Path, range | None]:
        """Searches all data files, since LeRobot's converter from version 2 names the wrong one for some
        episodes.
        """
        declared_path, index = self._get_path(name), self._entries[name].episode_index
        if not self._is_packed:
            return declared_path, None
        for path in declared_path, *self._data_files:
            if rows := self._get_row_ranges(path).get(index):
                return path, rows
        raise DataError(
            f"{declared_path} has no rows with episode_index {index}. Repair it, or download it again."
        )

    def _get_major_version(self) -> int:
        if not (match := re.match(r"v?([23])\b", self._info.codebase_version)):
            raise DataError(
                f"{self.root} is LeRobot {self._info.codebase_version}. Convert it to version 2 or 3."
            )
        return int(match[1])

    def _read_records(self) -> Iterator[dict[str, Any]]:
        if self._is_packed:
            for path in sorted(self.root.glob("meta/episodes/*/[!.]*.parquet")):
                yield from parquet.read_records(path, excluded_prefix="stats/")
            return
        path = self.root / "meta/episodes.jsonl"
        with wrap_read_errors(path, OSError, ValueError):
            yield from (json.loads(line) for line in path.read_bytes().splitlines() if line.strip())

    def _get_span(self, name: Name, key: str) -> VideoSpan | None:
        if key not in self._videos or not (rows := self._get_rows(name)[1]):
            return None
        record = dict(self._entries[name])
        with wrap_read_errors(f"the record of {self.root / name}", KeyError, TypeError, ValueError):
            start, stop = (float(record[f"videos/{key}/{edge}_timestamp"]) for edge in ("from", "to"))
        return VideoSpan(start, stop, name, len(rows))

    def _get_path(self, name: Name, key: str | None = None) -> Path:
        entry, is_video = self._entries[name], key in self._videos
        template = (self._info.video_path if is_video else self._info.data_path) or ""
        prefix = f"videos/{key}/" if is_video else "data/"
        fields = {field.removeprefix(prefix): value for field, value in entry}
        fields |= {"video_key": key, "episode_chunk": entry.episode_index // self._info.chunks_size}
        # Some data sets write the episode's number where they mean its chunk's.
        corrected = template.replace("chunk-{episode_index", "chunk-{episode_chunk")
        path = self._format_path(template, fields)
        return path if corrected == template or path.is_file() else self._format_path(corrected, fields)

    def _format_path(self, template: str, fields: dict[str, Any]) -> Path:
        with wrap_read_errors(
            f"the path {template} in {self.root / 'meta'}", KeyError, TypeError, ValueError
        ):
            path = PurePath(FIELD.sub(lambda match: format(fields[match[1]], match[2] or ""), template))
        # Links are not resolved, since the Hugging Face cache consists of them.
        if path.anchor or ".." in path.parts:
            raise DataError(f"{self.root / 'meta'} names {path}, which leads out of the data set. Repair it.")
        return self.root / path
