"""`manifest.json`: the contents of a shard directory, and their hashes."""

import json
import operator
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Final, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints, ValidationError, model_validator

from truejepa.episode import DataSpec
from truejepa.errors import DataError
from truejepa.files import hash_json
from truejepa.findings import Finding
from truejepa.frames import RAW, Codec
from truejepa.frozen_model import FrozenModel, format_validation_error

MANIFEST_NAME = "manifest.json"
FORMAT_VERSION: Final = 4
MAX_MANIFEST_BYTES = 2**28
MAX_FRAMES = 2**31

Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class EpisodeEntry(FrozenModel):
    id: str
    group: str
    frames: int = Field(ge=1, le=MAX_FRAMES)
    digest: Sha256
    start: int = Field(default=0, ge=0, le=MAX_FRAMES)
    dropouts: tuple[NonNegativeInt, ...] = ()
    terminated: bool = False
    breaks: tuple[PositiveInt, ...] = Field(default=(), exclude_if=operator.not_)
    untrusted_references: tuple[str, ...] = Field(default=(), exclude_if=operator.not_)

    @model_validator(mode="after")
    def _check_frame_indices(self) -> Self:
        if any(frame >= self.frames for frame in self.dropouts + self.breaks):
            raise ValueError("a dropout or a break lies past the last frame")
        return self

    @property
    def valid_frame_ranges(self) -> list[range]:
        """The ranges of consecutive valid frames, from which windows are taken."""
        # Each cut ends one range and starts the next.
        cuts = sorted([*((frame, frame + 1) for frame in self.dropouts), *((b, b) for b in self.breaks)])
        edges = (0, 0), *cuts, (self.frames, 0)
        ranges = [range(max(first, self.start), stop) for (_, first), (stop, _) in pairwise(edges)]
        return [frames for frames in ranges if frames] or [range(0)]


class ShardEntry(FrozenModel):
    # A bare name: a manifest cannot point outside its directory.
    file: str = Field(pattern=r"^shard-\d+\.safetensors$")
    size: PositiveInt
    sha256: Sha256
    episodes: tuple[EpisodeEntry, ...] = Field(min_length=1)


class Manifest(FrozenModel):
    format_version: Literal[1, 2, 3, 4] = FORMAT_VERSION
    spec: DataSpec
    codec: Codec = Field(default=RAW, description="of the image streams")
    findings: tuple[Finding, ...] = ()
    shards: tuple[ShardEntry, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_unique_ids(self) -> Self:
        [(name, count)] = Counter(entry.id for s in self.shards for entry in s.episodes).most_common(1)
        if count > 1:
            raise ValueError(f"{count} episodes have the id {name!r}")
        return self

    @classmethod
    def read(cls, directory: Path) -> Self:
        path = directory / MANIFEST_NAME
        if not path.is_file():
            raise DataError(
                f"{directory} has no {MANIFEST_NAME}, so it is not a directory of shards. "
                "Turn recordings into shards with `truejepa import SRC DEST`."
            )
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise DataError(f"{path} is over the limit of 256 MiB. Import fewer episodes into one directory.")
        try:
            fields = json.loads(path.read_bytes())
            version = fields.get("format_version") if isinstance(fields, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise DataError(f"{path} has format version {version}. Upgrade truejepa to read it.")
            return cls.model_validate(fields)
        except (ValueError, RecursionError) as error:
            cause = format_validation_error(error) if isinstance(error, ValidationError) else error
            raise DataError(f"{path} is damaged ({cause}). {describe_rebuild(directory)}") from error

    def hash_content(self) -> str:
        """Hash the shards and their episodes. The spec is excluded, so that it can gain fields."""

        def describe_episode(entry: EpisodeEntry) -> list[object]:
            # Empty for earlier formats, whose hashes stored runs hold.
            exclusions = *entry.breaks, *entry.untrusted_references
            return [entry.id, entry.group, entry.frames, *exclusions]

        return hash_json([[s.sha256, list(map(describe_episode, s.episodes))] for s in self.shards])

    def write(self, directory: Path) -> None:
        (directory / MANIFEST_NAME).write_text(self.model_dump_json(indent=1), encoding="utf-8")


def describe_rebuild(directory: Path) -> str:
    return f"Restore it from a copy, or delete {directory} and build or import the data again."
