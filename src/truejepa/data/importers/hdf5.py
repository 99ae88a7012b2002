"""HDF5: an episode in each file, as in ALOHA, or many in numbered groups, as in robomimic and LIBERO."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from truejepa.data.importers import arrays, hdf5_files, packed_hdf5
from truejepa.data.importers.hdf5_files import h5py
from truejepa.data.importers.keyed import KeyedReader
from truejepa.data.importers.reader import Name, index_by_name, stamp_files
from truejepa.errors import DataError
from truejepa.progress import track

EPISODE_GROUP = re.compile(r"(?:demo|episode|ep|traj|trajectory|trial)?[_-]?(\d+)", re.IGNORECASE)
# LIBERO's writer stores this attribute on `data`. The value `opengl` puts the bottom row of pixels first.
LIBERO_ATTRIBUTE = "macros_image_convention"
# It stores each observation beside the action that led to it, and the simulator's state before that action.
LIBERO_EARLY_KEYS = "actions", "states"


def open_files(root: Path, files: Sequence[PurePosixPath]) -> KeyedReader:
    with hdf5_files.read_file(root / files[0]) as file:
        is_packed = packed_hdf5.find_episodes(file) is not None
    return packed_hdf5.open_files(root, files) if is_packed else Hdf5(root, files)


class Hdf5(KeyedReader):
    def __init__(self, root: Path, files: Sequence[PurePosixPath]) -> None:
        super().__init__(root)
        self._locations: dict[Name, tuple[Path, str]] = {}
        self._libero_episodes: set[Name] = set()
        self.keys = {}
        for name, path in track(index_by_name(root, files).items(), "Listing episodes", len(files)):
            with hdf5_files.read_file(path) as file:
                if packed_hdf5.find_episodes(file) is not None:
                    raise DataError(
                        f"{path} holds episodes end to end, unlike the HDF5 files before it. "
                        "Import it separately."
                    )
                self._add_episodes(name, path, file)
        self.names = list(self._locations)

    def iterate_blocks(self, name: Name, key: str) -> Iterator[np.ndarray]:
        path, group = self._locations[name]
        with hdf5_files.read_file(path, key) as file:
            array = hdf5_files.get_array(file[group], key)
            yield from (np.asarray(array[rows]) for rows in arrays.iterate_row_blocks(array))

    def get_key_stamp(self, name: Name, key: str) -> str:
        return stamp_files([self._locations[name][0]])

    def get_valid_rows(self, name: Name, key: str, role: str) -> slice:
        return slice(1 if name in self._libero_episodes and key in LIBERO_EARLY_KEYS else 0, None)

    def check_key(self, key: str) -> None:
        if self._libero_episodes and key in LIBERO_EARLY_KEYS:
            message = f"LIBERO records frame i after action i, so it is paired with row i + 1 of {key}."
            self.record_finding("pairing", message)

    def _add_episodes(self, file_name: Name, path: Path, file: h5py.File) -> None:
        data = hdf5_files.get_member(file, "data")
        parent = data if isinstance(data, h5py.Group) else file
        convention = parent.attrs.get(LIBERO_ATTRIBUTE)
        # Mobile ALOHA passes RGB arrays to OpenCV's JPEG encoder, which expects BGR.
        is_compressed = np.array_equal(file.attrs.get("compress"), True)
        for group in self._list_episode_groups(parent, path) or ["/"]:
            name = file_name / PurePosixPath(group).name
            self._locations[name] = path, group
            if convention is not None:
                self._libero_episodes.add(name)
            if convention in ("opengl", b"opengl"):
                self.upside_down_episodes.add(name)
            for key, array in hdf5_files.walk_datasets(file[group]):
                if key not in self.keys:
                    self.keys[key] = hdf5_files.describe_content(array)
                if is_compressed and array is not None and array.shape and arrays.may_be_encoded(array):
                    self.bgr_episodes.setdefault(key, set()).add(name)

    def _list_episode_groups(self, parent: h5py.Group, path: Path) -> list[str]:
        numbered = []
        for child in parent:
            if match := EPISODE_GROUP.fullmatch(child):
                if (member := hdf5_files.get_member(parent, child)) is None:
                    raise hdf5_files.build_link_error(parent, child)
                if isinstance(member, h5py.Group):
                    numbered.append((int(match[1]), f"{parent.name.rstrip('/')}/{child}"))
        groups = [group for _, group in sorted(numbered)]
        others = sorted(set(parent) - {PurePosixPath(group).name for group in groups})
        if groups and others:
            file = path.relative_to(self.root)
            self.record_finding(
                "left out", f"Left out of {file}, as not named like episodes: {', '.join(others)}."
            )
        return groups
