"""Resolves the options of an import against a reader: which parts to read, and the spec that they give."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from truejepa.data.importers import poses
from truejepa.data.importers.clocks import ROW_CLOCK
from truejepa.data.importers.images import ImageSettings
from truejepa.data.importers.options import (
    ALL_STREAMS,
    LATE_OPTIONS,
    NO_ACTIONS,
    ImportOptions,
    get_option_name,
)
from truejepa.data.importers.reader import Name, Part, Reader, stamp_files
from truejepa.data.importers.times import ROW_TIMES, match_time_keys
from truejepa.episode import ActionSpec, DataSpec, StreamKind, StreamSpec, find_state_column
from truejepa.errors import ConfigError
from truejepa.files import hash_json
from truejepa.progress import console

ACTIONS, STATE, POSES, REFERENCE = "--actions", "--state", "--poses", "--reference"
FRAME_RANGE = re.compile(r"(\d+):(\d+)")


class KeyMapping:
    """The first episode fixes the spec, and the others must agree with it."""

    def __init__(self, reader: Reader, options: ImportOptions) -> None:
        self.reader = reader
        self.options = options = reader.apply_defaults(options)
        self._kinds = {name: self._get_kind(name, key) for name, key in options.streams.items()}
        self._check_names()
        self.pose_roles = [f"{POSES} {key}" for key in dict.fromkeys(options.poses)]
        actions = None if options.actions == NO_ACTIONS else options.actions
        tables = {ACTIONS: actions, STATE: options.state} | {f"{POSES} {key}": key for key in options.poses}
        parts = [
            Part(name, key, self._kinds[name] != "vector", self.get_image_settings(name).pixel_range)
            for name, key in options.streams.items()
        ]
        parts += [Part(role, key, False) for role, key in tables.items() if key]
        self.parts = {part.role: part for part in parts}
        self.time_parts = self._find_time_parts()
        self.references = {
            name: self._get_reference_source(name, text) for name, text in options.references.items()
        }
        reference_parts = [part for part in self.references.values() if isinstance(part, Part)]
        self._all_parts = [*parts, *self.time_parts.values(), *reference_parts]
        for line in self._format_choices():
            console.print(f"  {line}")
        self.names = reader.list_episodes(self._all_parts, options)
        self.columns = {
            part.role: reader.read_table(self.names[0], part).names for part in parts if not part.is_image
        }
        self.spec = self._build_spec()

    def compute_fingerprint(self, name: Name) -> str:
        """Hash all inputs and options that the episode's `Recording` depends on."""
        shared = [path for path in self.references.values() if isinstance(path, Path)]
        stamps = [self.reader.get_stamp(name, part) for part in self._all_parts]
        options = self.options.model_dump(mode="json", exclude=LATE_OPTIONS)
        return hash_json([options, self.columns, str(name), stamps, stamp_files(shared)])

    def identify_episode(self, name: Name) -> tuple[str, str]:
        """The episode's id and group."""
        options, top = self.options, self.reader.root.resolve().name
        episode_id = str(name) if name.parts else top
        if options.group_by:
            group = self.reader.read_label(name, options.group_by)
        elif options.group_pattern:
            group = _match_group(options.group_pattern, episode_id)
        else:
            group = (
                "/".join(name.parts[: options.group_depth])
                if options.group_depth
                else self.reader.get_group(name)
            )
        return episode_id, group or top

    def get_image_settings(self, stream: str) -> ImageSettings:
        options = self.options
        flip = options.flips.get(stream, options.flips.get(ALL_STREAMS))
        return ImageSettings(
            options.size,
            fit=options.fits.get(stream, options.fits.get(ALL_STREAMS, "stretch")),
            flip=None if flip == "none" else flip,
            is_bgr=stream in options.bgr,
            pixel_range=options.pixel_ranges.get(stream, options.pixel_ranges.get(ALL_STREAMS)),
        )

    def _get_kind(self, name: str, key: str) -> StreamKind:
        if not self.reader.is_image(key):
            return "vector"
        return self.options.kinds.get(name, "tactile" if name.lower().startswith("tactile") else "camera")

    def _check_names(self) -> None:
        options = self.options
        images = [name for name, kind in self._kinds.items() if kind != "vector"]
        tactile = [name for name, kind in self._kinds.items() if kind == "tactile"]
        _check_among("--kind", options.kinds, "stream", self._kinds)
        _check_among("--lag", options.lags, "stream", self._kinds)
        by_image = {
            "--bgr": options.bgr,
            "--rgb": options.rgb,
            "--fit": options.fits,
            "--flip": options.flips,
        }
        for option, names in (by_image | {"--pixel-range": options.pixel_ranges}).items():
            _check_among(option, filter(None, names), "stream of images", images)
        _check_among(REFERENCE, options.references, "tactile stream", tactile)
        _check_among("--threshold", options.thresholds, "tactile stream", tactile)
        if options.angles and not options.state:
            raise ConfigError("--angle names an axis of the true state. Give --state too.")

    def _find_time_parts(self) -> dict[str, Part]:
        """By role, the part that holds its times."""
        if self.options.align == "index":
            return {}
        names = {role: get_option_name(role) for role in self.parts}
        _check_among(ROW_CLOCK, filter(None, self.options.times), "part", dict.fromkeys(names.values()))
        named_keys = set(map(self.reader.expand_key, self.options.times.values()))
        candidates = [key for key in self.reader.list_time_keys(self.options) if key not in named_keys]
        full_keys = {
            role: f"{self.reader.expand_key(part.key)} {self.reader.file_names.get(role, '')}"
            for role, part in self.parts.items()
        }
        keys = match_time_keys(candidates, full_keys)
        if ROW_TIMES in self.options.times:
            keys = {ROW_TIMES: self.options.times[ROW_TIMES]}
        keys |= {role: self.options.times[name] for role, name in names.items() if name in self.options.times}
        if unused := [key for key in candidates if key not in keys.values()]:
            message = f"Not used as timestamps: {', '.join(unused)}. To use them, give --times NAME=KEY."
            self.reader.record_finding("pairing", message)
        return {
            role or ROW_CLOCK: Part(f"{ROW_CLOCK} {role}".strip(), key, False) for role, key in keys.items()
        }

    def _get_reference_source(self, stream: str, text: str) -> slice | Path | Part:
        if match := FRAME_RANGE.fullmatch(text):
            if int(match[1]) >= int(match[2]):
                raise ConfigError(f"{REFERENCE} {stream}={text} has no frames. 12:17 means frames 12 to 16.")
            return slice(int(match[1]), int(match[2]))
        if (path := Path(text).expanduser()).is_file():
            return path
        if not self.reader.is_image(text):
            raise ConfigError(f"{REFERENCE} {stream}={text} names no image. Give one, or frames such as 0:5.")
        return Part(f"{REFERENCE} {stream}", text, True, self.parts[stream].pixel_range)

    def _format_choices(self) -> Iterator[str]:
        for role, part in self.parts.items():
            if role not in self._kinds:
                yield role if role in self.pose_roles else f"{role} {part.key}"
                continue
            notes: list[str] = [self._kinds[role], *["BGR"] * (role in self.options.bgr)]
            if lag := self.options.lags.get(role):
                notes.append(f"lag {lag}")
            if isinstance(path := self.references.get(role), Path):
                notes.append(f"with {path.absolute()} as the reference of every episode")
            yield f"--stream {role}={part.key} ({', '.join(notes)})"
        for role, part in self.time_parts.items():
            yield f"{ROW_CLOCK} {part.key if role == ROW_CLOCK else f'{get_option_name(role)}={part.key}'}"

    def _build_spec(self) -> DataSpec:
        """Without the rate, which depends on all episodes."""
        options, columns = self.options, self.columns
        streams = {
            name: StreamSpec(
                kind=kind,
                shape=(len(columns[name]),) if kind == "vector" else (3, options.size, options.size),
            )
            for name, kind in self._kinds.items()
        }
        state_axes = columns.get(STATE, ())
        angle_columns = {find_state_column(state_axes, axis, "--angle") for axis in options.angles}
        return DataSpec(
            streams=streams,
            action=self._build_action_spec(),
            state_axes=state_axes,
            state_angles=tuple(state_axes[column] for column in sorted(angle_columns)),
            exportable=options.exportable,
        )

    def _build_action_spec(self) -> ActionSpec | None:
        axes = [
            f"{axis}{number if len(self.pose_roles) > 1 else ''}"
            for number, role in enumerate(self.pose_roles, start=1)
            for axis in poses.get_axis_names(
                len(self.columns[role]), self.reader.describe_location(self.names[0], self.parts[role])
            )
        ] + list(self.columns.get(ACTIONS, ()))
        if self.options.rotation and all(len(self.columns[role]) != 6 for role in self.pose_roles):
            raise ConfigError("--rotation describes a pose of 6 columns. Give one with --poses.")
        low = high = None
        if bounds := self.options.action_bounds:
            if not axes or any(len(values) not in (1, len(axes)) for values in bounds):
                raise ConfigError(
                    f"The actions have {len(axes)} axes. "
                    "Give --action-bounds one value a side, or one for each axis."
                )
            low, high = (tuple(np.broadcast_to(values, len(axes)).tolist()) for values in bounds)
            if not np.less(low, high).all():
                raise ConfigError("--action-bounds needs LOW below HIGH on every axis.")
        axis_names = None if "".join(axes).isdigit() else tuple(axes)
        return ActionSpec(dim=len(axes), axes=axis_names, low=low, high=high) if axes else None


def _match_group(pattern: re.Pattern[str], episode_id: str) -> str:
    match = pattern.search(episode_id)
    if not match or not (group := match[1 if pattern.groups else 0]):
        raise ConfigError(
            f"--group-pattern {pattern.pattern} finds no group in the episode {episode_id}. "
            "Correct it; '(.+)_\\d+$' puts apple_0 in the group apple."
        )
    return group


def _check_among(option: str, names: Iterable[str], description: str, known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        remedy = f"Choose from {', '.join(known)}" if known else "Make one with --stream or --kind"
        raise ConfigError(f"{option} names {unknown[0]}, which is not a {description}. {remedy}.")
