"""One episode as it was recorded: decoded and resized, but not yet aligned in time."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from truejepa.errors import DataError
from truejepa.findings import Finding
from truejepa.frames import Codec, FileBytes, FrameSequence, write_frames

ARRAY_FIELDS = "spans", "tables", "times", "references"


@dataclass
class Recording:
    """Its dictionaries are by role. Its file holds the frames, then the other fields, then their size."""

    path: Path
    codec: Codec
    size: int
    spans: dict[str, np.ndarray] = field(default_factory=dict)
    tables: dict[str, np.ndarray] = field(default_factory=dict)
    times: dict[str, np.ndarray] = field(default_factory=dict)
    references: dict[str, np.ndarray] = field(default_factory=dict)
    videos: list[str] = field(default_factory=list)
    """The roles whose times are a container's."""
    findings: list[Finding] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path, codec: Codec, size: int) -> Self:
        recording = cls(path, codec, size)
        try:
            with path.open("rb") as file:
                end = file.seek(-8, 2)
                file.seek(start := end - int.from_bytes(file.read(), "little"))
                arrays = load(file.read(end - start))
            metadata = json.loads(arrays.pop("metadata").tobytes())
        except (SafetensorError, OSError, ValueError, OverflowError) as error:
            raise DataError(f"{path} is damaged ({error}). Delete it, and run the import again.") from error
        for name in ARRAY_FIELDS:
            getattr(recording, name).update({role: arrays[f"{name}/{role}"] for role in metadata[name]})
        recording.videos, recording.findings = (
            metadata["videos"],
            [Finding(**f) for f in metadata["findings"]],
        )
        return recording

    def get_frames(self, role: str) -> FrameSequence:
        return FrameSequence(FileBytes(self.path), self.spans[role], (3, self.size, self.size), self.codec)

    def write_frames(self, role: str, frames: Iterable[np.ndarray], file: BinaryIO) -> None:
        self.spans[role] = write_frames(frames, self.codec, file)
        file.flush()

    def write_fields(self, file: BinaryIO) -> None:
        arrays = {
            f"{name}/{role}": np.ascontiguousarray(values)
            for name in ARRAY_FIELDS
            for role, values in getattr(self, name).items()
        }
        metadata = {name: list(getattr(self, name)) for name in ARRAY_FIELDS}
        metadata |= {"videos": self.videos, "findings": [finding.model_dump() for finding in self.findings]}
        content = save(arrays | {"metadata": np.frombuffer(json.dumps(metadata).encode(), np.uint8)})
        file.writelines([content, len(content).to_bytes(8, "little")])
