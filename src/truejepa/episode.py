"""The episode format and its spec, shared by simulated and recorded data."""

import hashlib
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, StringConstraints, model_validator

from truejepa.errors import ConfigError, DataError
from truejepa.findings import Finding
from truejepa.frames import Frames, iterate_blocks
from truejepa.frozen_model import FrozenModel

MAX_IMAGE_SIZE = 1024
MAX_EPISODES = 200_000
"""The limit for a simulated source and for closed-loop evaluation."""
EXCERPT_SEARCH_FRAMES = 32
"""The number of frames searched for an excerpt, which bounds the search in static footage."""

StreamKind = Literal["camera", "tactile", "vector"]
PlainName = Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$", max_length=64)]
"""Valid as a config key and as a directory name."""


class StreamSpec(FrozenModel):
    """Images are uint8 `(3, H, W)` in RGB order; vectors are float32 `(n,)`."""

    kind: StreamKind
    shape: tuple[PositiveInt, ...]
    rate: float | None = Field(default=None, gt=0, description="frames per second, if known")
    threshold: float | None = Field(default=None, gt=0, description="tactile energy that counts as contact")

    @property
    def is_image(self) -> bool:
        return self.kind != "vector"

    def format_shape(self) -> str:
        return "×".join(map(str, self.shape))

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if len(self.shape) != (3 if self.is_image else 1) or (self.is_image and self.shape[0] != 3):
            raise ValueError(f"a {self.kind} stream cannot have shape {self.shape}")
        return self


class ActionSpec(FrozenModel):
    dim: PositiveInt
    axes: tuple[str, ...] | None = None
    embodiment: str | None = None
    units: tuple[str, ...] | None = None
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    discrete: bool = Field(default=False, description="one of `dim` choices, stored one-hot")


class Column(FrozenModel):
    """How one array of an episode is stored: a row for each frame, or one for the episode."""

    dtype: Literal["uint8", "float32"]
    shape: tuple[int, ...]
    per_episode: bool = False


class DataSpec(FrozenModel):
    """What every episode of a source holds. Models take their sizes from it."""

    streams: dict[PlainName, StreamSpec] = Field(min_length=1)
    action: ActionSpec | None = None
    state_axes: tuple[str, ...] = Field(default=(), description="names of the true state's axes")
    # Omitted when empty, so that data without declared angles is stored as it always was.
    state_angles: tuple[str, ...] = Field(
        default=(), exclude_if=operator.not_, description="the state axes that were declared periodic"
    )
    has_reward: bool = False
    has_contact: bool = Field(default=False, description="whether true contact is known")
    env: str | None = Field(default=None, description="URI of the live env behind the data")
    exportable: bool = Field(default=False, description="whether raw data may leave the machine")

    @property
    def images(self) -> list[str]:
        return sorted(name for name, stream in self.streams.items() if stream.is_image)

    @property
    def vectors(self) -> list[str]:
        return sorted(name for name, stream in self.streams.items() if not stream.is_image)

    @property
    def tactile(self) -> list[str]:
        return sorted(name for name, stream in self.streams.items() if stream.kind == "tactile")

    @property
    def thresholds(self) -> dict[str, float]:
        """The contact threshold of each calibrated tactile stream. Each also has a reference per episode."""
        return {name: value for name in self.tactile if (value := self.streams[name].threshold)}

    @property
    def values_per_frame(self) -> int:
        return sum(math.prod(stream.shape) for stream in self.streams.values())

    def get_columns(self) -> dict[str, Column]:
        columns = {
            get_stream_key(name): Column(dtype="uint8" if stream.is_image else "float32", shape=stream.shape)
            for name, stream in self.streams.items()
        }
        if self.action:
            columns["actions"] = Column(dtype="float32", shape=(self.action.dim,))
        if self.state_axes:
            columns["state"] = Column(dtype="float32", shape=(len(self.state_axes),))
        if self.has_reward:
            columns["reward"] = Column(dtype="float32", shape=())
        if self.has_contact:
            columns["contact"] = Column(dtype="float32", shape=(len(self.tactile),))
        for name in self.thresholds:
            columns[get_reference_key(name)] = Column(
                dtype="uint8", shape=self.streams[name].shape, per_episode=True
            )
        return columns

    def iterate_differences(self, other: Self) -> Iterator[tuple[str, str, str]]:
        """Yield `(property, own value, other value)` for each mismatch with the inputs of `other`."""
        other_properties = other._describe_interface()
        for name, value in self._describe_interface().items():
            if other_properties.get(name, value) != value:
                yield name, value, other_properties[name]

    def _describe_interface(self) -> dict[str, str]:
        """Each input property as text. Unspecified properties are omitted."""
        streams = sorted(self.streams.items())
        properties = {
            "streams": ", ".join(f"{name} {stream.format_shape()}" for name, stream in streams),
            "action size": str(self.action.dim if self.action else 0),
            "kind of action": "discrete" if self.action and self.action.discrete else "continuous",
            "actions": ", ".join(self.action.axes or ()) if self.action else "",
            "rate": ", ".join(f"{stream.rate:.0f} Hz" for _, stream in streams if stream.rate),
        }
        return {key: value for key, value in properties.items() if value}


def find_state_column(state_axes: Sequence[str], axis: str | int, setting: str) -> int:
    """The index of `axis`, which is a name or an index. `setting` names its origin in the error."""
    for candidates in state_axes, [str(index) for index in range(len(state_axes))]:
        if str(axis) in candidates:
            return candidates.index(str(axis))
    raise ConfigError(
        f"{setting} names {axis!r}, which is not a state axis. Give one of {', '.join(state_axes)}, "
        f"or an index from 0 to {len(state_axes) - 1}."
    )


def get_stream_key(name: str) -> str:
    return f"streams/{name}"


def get_reference_key(name: str) -> str:
    return f"references/{name}"


@dataclass(frozen=True)
class Episode:
    """T steps: streams and true state have T + 1 rows, actions and reward have T."""

    id: str
    group: str
    streams: Mapping[str, Frames]
    actions: np.ndarray | None = None
    state: np.ndarray | None = None
    reward: np.ndarray | None = None
    contact: np.ndarray | None = None
    """The fraction of each pad in contact, `(T + 1, tactile streams)`, sorted by stream name."""
    references: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Each tactile stream without contact, as uint8 `(3, H, W)`."""
    start: int = 0
    """The first frame that a window may include. References may be computed from frames up to it."""
    dropouts: tuple[int, ...] = ()
    """Indices of frames in which a tactile sensor dropped out. No window spans one."""
    terminated: bool = False
    """Whether the task itself ended with the last frame, so that no reward could follow."""
    breaks: tuple[int, ...] = ()
    """Indices of frames that do not follow the one before, as after a gap in time. No window spans one."""
    untrusted_references: tuple[str, ...] = ()
    """The tactile streams whose reference may show contact, so that their contact masks are unknown."""
    findings: tuple[Finding, ...] = ()
    """What an import found. They are stored in the manifest, and not read back with the episode."""

    @property
    def frames(self) -> int:
        return len(next(iter(self.streams.values())))

    def list_findings(self) -> list[Finding]:
        """`findings`, each with this episode's id."""
        return [finding.model_copy(update={"episodes": (self.id,)}) for finding in self.findings]

    def compute_digest(self) -> str:
        """Hash the streams without the id, so that a renamed copy of a training episode is detected."""
        digest = hashlib.sha256()
        for _, values in sorted(self.streams.items()):
            for block in iterate_blocks(values):
                digest.update(block.data)
        return digest.hexdigest()

    def hash_excerpts(self, sample_count: int | None = None) -> set[str]:
        """Hash each run of three consecutive distinct frames. The hashes are invariant to lag, trim and BGR.

        With `sample_count`, return only one hash from each of that many evenly spaced positions.
        """
        # Vector streams may be low-cardinality or frame counters, which would match across episodes.
        images = [values for values in self.streams.values() if values.ndim == 4]
        hashes: set[str] = set()
        for frames in images or self.streams.values():
            if sample_count is None:
                hashes.update(_hash_excerpts(frames))
                continue
            for position in range(1, sample_count + 1):
                first = max(0, position * len(frames) // (sample_count + 1) - 1)
                hashes.update(
                    itertools.islice(_hash_excerpts(frames[first : first + EXCERPT_SEARCH_FRAMES]), 1)
                )
        return hashes

    def get_columns(self, spec: DataSpec) -> dict[str, Frames]:
        """The arrays as stored, checked against `spec`. Per-step arrays end with a row of zeros."""
        per_frame = {get_stream_key(name): values for name, values in self.streams.items()}
        per_step = {"actions": self.actions, "reward": self.reward}
        per_episode = {get_reference_key(name): image[None] for name, image in self.references.items()}
        parts = {**per_frame, "state": self.state, "contact": self.contact, **per_step, **per_episode}
        arrays = {key: values for key, values in parts.items() if values is not None}
        expected = spec.get_columns()
        if arrays.keys() != expected.keys():
            raise DataError(f"Episode {self.id} has columns {sorted(arrays)}, expected {sorted(expected)}.")
        for key, values in arrays.items():
            shape = (1 if key in per_episode else self.frames - (key in per_step), *expected[key].shape)
            if (values.shape, values.dtype.name) != (shape, expected[key].dtype):
                raise DataError(
                    f"Episode {self.id}: {key} is {values.dtype} {values.shape}, expected "
                    f"{expected[key].dtype} {shape}. Make it match the other episodes."
                )
            if values.dtype.kind == "f" and not np.isfinite(values[:]).all():
                remedy = f"Repair the env of {spec.env}." if spec.env else "Repair or remove it."
                raise DataError(f"Episode {self.id}: {key} holds NaN or infinity. {remedy}")
            if key in per_step:
                arrays[key] = np.concatenate([values, np.zeros((1, *shape[1:]), values.dtype)])
        return arrays


def _hash_excerpts(frames: Iterable[np.ndarray]) -> Iterator[str]:
    """An image is hashed by its green channel."""
    contents = ((frame[1] if frame.ndim == 3 else frame).tobytes() for frame in frames)
    changes = (digest for digest, _ in itertools.groupby(hashlib.sha256(c).digest() for c in contents))
    for (first, second), (_, third) in itertools.pairwise(itertools.pairwise(changes)):
        if first != third:
            yield hashlib.sha256(first + second + third).hexdigest()[:16]
