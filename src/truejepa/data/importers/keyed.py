"""The base of readers for layouts with named arrays or columns: key lookup and defaults."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from truejepa.data.importers import arrays
from truejepa.data.importers.media import Picture
from truejepa.data.importers.options import ImportOptions, PixelRange
from truejepa.data.importers.reader import Name, Part, Reader
from truejepa.data.importers.tables import Table, select_columns, select_times
from truejepa.data.importers.times import Timestamps, find_subject_words
from truejepa.errors import ConfigError, DataError
from truejepa.progress import console

TOUCH = re.compile(r"tactile|gelsight|digit(?!al)", re.IGNORECASE)
# Depth maps are not images to train on, and robomimic repeats every image under next_obs.
NO_DEFAULT_STREAM = re.compile(r"depth|^next_obs/|^meta/", re.IGNORECASE)
ACTION_KEYS = "action", "actions", "data/action", "data/actions"
GENERIC_KEY_WORDS = {"data", "obs", "observation", "observations", "images"}


class KeyedReader(Reader):
    """A subclass sets `names`, and `keys` to those of any episode, so that unused keys are reported."""

    names: list[Name]
    keys: dict[str, arrays.Content]
    pose_keys: Sequence[str] = ()
    """The poses whose steps are the default actions."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.auxiliary_keys: set[str] = set()
        """These become streams or timestamps only if an option names them."""

    @abstractmethod
    def iterate_blocks(self, name: Name, key: str) -> Iterator[np.ndarray]:
        """The rows of `key`, in blocks."""

    @abstractmethod
    def get_key_stamp(self, name: Name, key: str) -> str: ...

    def get_column_names(self, key: str) -> Sequence[str]:
        return ()

    def get_valid_rows(self, name: Name, key: str, role: str) -> slice:
        """The rows of the numbers in `key` that belong to the episode's frames, from the first on."""
        return slice(None)

    def check_key(self, key: str) -> None:
        """Called once for each key that is imported, to raise its faults or record them as findings."""

    def is_clock(self, values: np.ndarray) -> bool:
        """Whether the first episode's values of a key that is named like times can be times."""
        return True

    def iterate_key_pictures(self, name: Name, key: str, pixel_range: PixelRange | None) -> Iterator[Picture]:
        blocks = self.iterate_blocks(name, key)
        if self.keys[key] == "still":
            blocks = iter([np.concatenate(list(blocks))[None]])
        return map(Picture, arrays.decode_images(blocks, f"{key} of {self.root / name}", pixel_range))

    def apply_defaults(self, options: ImportOptions) -> ImportOptions:
        streams = options.streams or self._get_default_streams()
        images = {name: self._get_full_key(key) for name, key in streams.items() if self.is_image(key)}
        chosen: dict[str, Any] = {
            "streams": streams,
            "kinds": {name: "tactile" for name, key in images.items() if TOUCH.search(key)} | options.kinds,
        }
        if not options.actions and not options.poses:
            if self.pose_keys:
                chosen["poses"] = tuple(self.pose_keys)
                message = f"The actions are the steps of {', then of '.join(self.pose_keys)}."
                self.record_finding("actions", f"{message} --actions or --poses chooses others.")
            else:
                chosen["actions"] = self._find_action_key()
        return ImportOptions.from_options(**{**dict(options), **chosen})

    def is_image(self, key: str) -> bool:
        return self.keys[self._parse_terms(key)[0][0]] != "other"

    def list_episodes(self, parts: Sequence[Part], options: ImportOptions) -> list[Name]:
        used = {key for part in parts for key, _ in self._parse_terms(part.key)}
        if options.group_by:
            used.add(self._get_full_key(options.group_by))
        if unused := [key for key in self.keys if key not in used]:
            console.print(f"Left out: {', '.join(unused)}.")
        for key in sorted(used):
            self.check_key(key)
        return self.names

    def list_time_keys(self, options: ImportOptions) -> list[str]:
        keys = (key for key in self.keys if key not in self.auxiliary_keys)
        return [key for key in keys if find_subject_words(key) is not None and self._holds_times(key)]

    def expand_key(self, key: str) -> str:
        return self._parse_terms(key)[0][0]

    def iterate_pictures(self, name: Name, part: Part) -> Iterator[Picture]:
        return self.iterate_key_pictures(name, self._get_full_key(part.key), part.pixel_range)

    def read_times(self, name: Name, part: Part) -> Timestamps | None:
        if part.is_image:
            return None
        key, columns = self._parse_terms(part.key)[0]
        location = f"{key} of {self.root / name}"
        values = arrays.read_numbers(self.iterate_blocks(name, key), location)
        return select_times(location, values, ",".join(columns), key)

    def read_table(self, name: Name, part: Part) -> Table:
        tables = {}
        for key, columns in self._parse_terms(part.key):
            location = f"{key} of {self.root / name}"
            if self.keys[key] != "other":
                raise ConfigError(f"{key} holds images, where {part.role} needs numbers. Name another key.")
            values = arrays.read_numbers(self.iterate_blocks(name, key), location)
            values = values[self.get_valid_rows(name, key, part.role)]
            tables[key] = select_columns(location, values, columns, self.get_column_names(key))
        if len(tables) == 1:
            return tables[key]
        if len({len(table.values) for table in tables.values()}) > 1:
            raise DataError(
                f"The arrays in {self.describe_location(name, part)} differ in length. Repair them."
            )
        return Table(
            tuple(f"{key}.{column}" for key, table in tables.items() for column in table.names),
            np.hstack([table.values for table in tables.values()]),
        )

    def get_stamp(self, name: Name, part: Part) -> str:
        return " ".join(self.get_key_stamp(name, key) for key, _ in self._parse_terms(part.key))

    def read_label(self, name: Name, key: str) -> str:
        key = self._get_full_key(key)
        block = np.atleast_1d(next(self.iterate_blocks(name, key), np.empty(0)))
        if self.keys[key] != "other" or not len(block) or np.size(block[0]) != 1:
            raise DataError(f"{key} of {self.root / name} is not one word or number. Group by another key.")
        value = np.ravel(block[0])[0]
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

    def _find_action_key(self) -> str | None:
        return next((key for key in ACTION_KEYS if key in self.keys), None)

    def _holds_times(self, key: str) -> bool:
        """Whether the first episode has a number for each of several rows, unlike a date or a duration."""
        with suppress(DataError):
            if self.keys[key] == "other":
                values = arrays.read_numbers(self.iterate_blocks(self.names[0], key), key)
                return len(values) > 1 and values.shape[1] == 1 and self.is_clock(values[:, 0].astype(float))
        return False

    def _parse_terms(self, text: str) -> list[tuple[str, list[str]]]:
        """`A+B:0,1` is all of A concatenated with two columns of B."""
        if text in self.keys:
            return [(text, [])]
        terms = [term.partition(":") for term in text.split("+")]
        keys = [self._get_full_key(key) for key, _, _ in terms]
        if len(set(keys)) < len(keys):
            raise ConfigError(f"{text} names a key twice. List its columns once, as in KEY:0,2.")
        return [
            (key, columns.split(",") if columns else [])
            for key, (*_, columns) in zip(keys, terms, strict=True)
        ]

    def _get_full_key(self, key: str) -> str:
        """Resolve `key`, which may be a suffix of exactly one full key."""
        key = key.strip("/")
        matches = [key] if key in self.keys else [k for k in self.keys if k.endswith((f"/{key}", f".{key}"))]
        if len(matches) != 1:
            fault = "several keys that end in" if matches else "no key"
            raise ConfigError(
                f"The episodes have {fault} {key}. Choose from {', '.join(matches or self.keys)}."
            )
        return matches[0]

    def _get_default_streams(self) -> dict[str, str]:
        images = [key for key, content in self.keys.items() if content in ("colour", "grey")]
        keys = [
            key
            for key in images
            if self.keys[key] == "colour"
            and key not in self.auxiliary_keys
            and not NO_DEFAULT_STREAM.search(key)
        ]
        if others := [key for key in images if key not in keys]:
            message = f"Left out the images in {', '.join(others)}. To import them, give --stream."
            self.record_finding("left out", message)
        if not keys:
            raise DataError(
                f"Found no colour images in the episodes. Choose streams with --stream "
                f"NAME=KEY from {', '.join(self.keys) or 'its keys, of which there are none'}."
            )
        cameras = [key for key in keys if not TOUCH.search(key)]
        streams = {"view" if [key] == cameras else _to_stream_name(key): key for key in keys}
        if len(streams) < len(keys):
            raise ConfigError(f"Cannot name the streams {', '.join(keys)} apart. Give --stream NAME=KEY.")
        return streams


def _to_stream_name(key: str) -> str:
    words = re.findall(r"\w[\w-]*", key)
    return "_".join([word for word in words if word not in GENERIC_KEY_WORDS] or words)[-64:]
