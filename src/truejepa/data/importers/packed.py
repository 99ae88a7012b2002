"""stable-worldmodel's layout, in HDF5 or Lance: each array holds the rows of all episodes end to end."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from truejepa.data.importers.arrays import Content
from truejepa.data.importers.keyed import KeyedReader
from truejepa.data.importers.mapping import ACTIONS
from truejepa.data.importers.reader import Name, index_by_name
from truejepa.data.importers.times import is_mostly_increasing
from truejepa.errors import DataError
from truejepa.progress import track

GOAL = re.compile(r"(?<![a-z])(goal|target)", re.IGNORECASE)
# The library logs how long each frame took to render.
RENDER_DURATION_KEY = "render_time"


class PackedFile(ABC):
    stamp: str
    episodes: dict[int, range]
    """By episode index, its rows."""
    keys: dict[str, Content]
    row_counts: dict[str, int]
    """Of the keys that have a row for each frame."""

    @abstractmethod
    def iterate_blocks(self, key: str, episode_index: int) -> Iterator[np.ndarray]:
        """Takes time in proportion to the episode's length, not to the file's."""


class PackedReader(KeyedReader):
    def __init__(
        self, root: Path, files: Sequence[PurePosixPath], open_file: Callable[[Path], PackedFile]
    ) -> None:
        super().__init__(root)
        paths = track(index_by_name(root, files).items(), "Listing episodes", len(files))
        self._files = {name: open_file(path) for name, path in paths}
        self._locations: dict[Name, tuple[PackedFile, int]] = {}
        self.keys = {}
        for name, file in self._files.items():
            indices = [index for index, rows in file.episodes.items() if len(rows) > 1]
            self._locations |= {name / f"episode_{index:06d}": (file, index) for index in indices}
            self.keys = file.keys | self.keys
            self.auxiliary_keys |= file.keys.keys() - file.row_counts.keys()
            # A user could not move such an episode out of the file.
            if short_count := len(file.episodes) - len(indices):
                message = f"Left out {short_count:,} episodes of {name} that have fewer than two frames."
                self.record_finding("left out", message)
        self.names = list(self._locations)
        if not self.names:
            raise DataError(f"{root / files[0]} has no episode of two or more frames. Record it again.")
        self.auxiliary_keys |= {RENDER_DURATION_KEY, *filter(GOAL.search, self.keys)}
        if "pixels" in self.keys:
            # An environment that observes images would give the same camera twice.
            self.auxiliary_keys.add("observation")

    def iterate_blocks(self, name: Name, key: str) -> Iterator[np.ndarray]:
        file, episode_index = self._locations[name]
        if key not in file.keys:
            raise DataError(
                f"{self.root / name.parent} has no {key}, only {', '.join(file.keys)}. "
                "Leave out that stream or that file."
            )
        return file.iterate_blocks(key, episode_index)

    def get_key_stamp(self, name: Name, key: str) -> str:
        return self._locations[name][0].stamp

    def get_valid_rows(self, name: Name, key: str, role: str) -> slice:
        """The last row of actions is NaN, or the action that preceded the first frame."""
        return slice(-1 if role == ACTIONS else None)

    def check_key(self, key: str) -> None:
        for name, file in self._files.items():
            unused_count = file.row_counts.get(key, 0) - sum(map(len, file.episodes.values()))
            if unused_count > 0:
                message = f"Left out {unused_count:,} rows of {key} in {name} that belong to no episode."
                self.record_finding("left out", message)

    def is_clock(self, values: np.ndarray) -> bool:
        """The library stores whatever an environment reports, so a name alone shows little."""
        return bool(np.isfinite(values).all()) and is_mostly_increasing(values)
