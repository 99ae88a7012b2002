"""Zarr replay buffers, as in Diffusion Policy and UMI: `data/KEY` holds all episodes end to end."""

import math
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from truejepa.data.importers import arrays
from truejepa.data.importers.keyed import KeyedReader
from truejepa.data.importers.reader import Name, index_by_name, stamp_files, wrap_read_errors
from truejepa.errors import DataError, build_missing_extra_error
from truejepa.progress import console

try:
    import zarr
except ImportError as error:
    raise build_missing_extra_error("Reading zarr", "zarr") from error

ENDS = "meta/episode_ends"
METADATA = {".zarray", ".zattrs", ".zgroup", "zarr.json"}
ARRAY_METADATA = "/.zarray", "/zarr.json"
# Of the many codecs of `imagecodecs`, only these plain image formats are registered.
IMAGE_CODECS = "jpegxl", "jpeg2k", "jpeg", "png", "webp"
UMI_POSITION = re.compile(r"(data/robot\d+)_eef_pos")


class Store:
    """One directory or zip file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with wrap_read_errors(path, zipfile.BadZipFile, OSError):
            files, array_metadata = _list_files(path)
        if b'"imagecodecs_' in array_metadata:
            _register_image_codecs(path)
        self.stamp = stamp_files([path / file for file in files] if path.is_dir() else [path])
        marked = [f.rpartition("/")[0] for f in files if f.endswith(ARRAY_METADATA)]
        # A zip file may hold the store's directory rather than its contents.
        prefixes = [
            directory.removesuffix(ENDS) for directory in marked if f"/{directory}".endswith(f"/{ENDS}")
        ]
        if len(prefixes) != 1:
            raise DataError(f"{path} must have one {ENDS}, which lists the row at which each episode ends.")
        self._prefix = prefixes[0]
        leaves = [
            directory
            for directory in marked
            if not any(other.startswith(f"{directory}/") for other in marked)
        ]
        chunks = [file for file in files if file.rpartition("/")[2] not in METADATA]
        self.stored_chunks = {
            leaf.removeprefix(self._prefix): sum(chunk.startswith(f"{leaf}/") for chunk in chunks)
            for leaf in leaves
            if leaf.startswith((f"{self._prefix}data/", f"{self._prefix}meta/"))
        }
        self._store = path if path.is_dir() else zarr.storage.ZipStore(path, mode="r")
        with self.wrap_errors(ENDS):
            self.bounds = [0, *np.asarray(self.open_array(ENDS)[:], np.int64).ravel().tolist()]
        if len(self.bounds) < 2 or (np.diff(self.bounds) <= 0).any():
            raise DataError(f"{ENDS} of {path} must rise with each episode. Repair it.")

    def wrap_errors(self, key: str) -> AbstractContextManager[None]:
        # Each codec raises its own error types.
        return wrap_read_errors(f"{key} of {self.path}", Exception)

    def open_array(self, key: str) -> Any:
        if key not in self.stored_chunks:
            raise ValueError(f"it has only {', '.join(self.stored_chunks)}")
        array = zarr.open_array(self._store, path=self._prefix + key, mode="r")
        if "pickle" in str({**array.metadata.to_dict(), "attributes": None}).lower():
            raise ValueError("it is pickled, and unpickling can run any code")
        return array

    def describe_missing_chunks(self, key: str) -> str | None:
        """Zarr does not store a chunk that is all fill value, so a lost one looks the same."""
        with self.wrap_errors(key):
            array = self.open_array(key)
        sides = zip(array.shape, array.shards or array.chunks, strict=True)
        missing_count = (
            math.prod(math.ceil(length / side) for length, side in sides) - self.stored_chunks[key]
        )
        if missing_count <= 0:
            return None
        return (
            f"Chunks of {key} that {self.path.name} lacks: {missing_count:,}. They are read as "
            f"{array.fill_value}. If that is wrong, copy the store again."
        )

    def iterate_rows(self, key: str, episode: int) -> Iterator[np.ndarray]:
        """Arrays under `meta` have a row for each episode."""
        bounds = range(len(self.bounds)) if key.startswith("meta/") else self.bounds
        with self.wrap_errors(key):
            array = self.open_array(key)
            if array.shape[:1] != (bounds[-1],):
                raise ValueError(f"its shape is {array.shape}, where {ENDS} calls for {bounds[-1]} rows")
            for rows in arrays.iterate_row_blocks(array, bounds[episode], bounds[episode + 1]):
                yield np.asarray(array[rows])


class ZarrStores(KeyedReader):
    def __init__(self, root: Path, files: Sequence[PurePosixPath]) -> None:
        super().__init__(root)
        self._stores = stores = {name: Store(path) for name, path in index_by_name(root, files).items()}
        self._locations = {
            name / f"episode_{index:06d}": (store, index)
            for name, store in stores.items()
            for index in range(len(store.bounds) - 1)
        }
        self.names = list(self._locations)
        store_by_key = {key: store for store in stores.values() for key in store.stored_chunks if key != ENDS}
        self.keys = {key: self._describe_content(store, key) for key, store in store_by_key.items()}
        if not self._find_action_key():
            self.pose_keys = list(self._iterate_umi_poses())

    def iterate_blocks(self, name: Name, key: str) -> Iterator[np.ndarray]:
        store, index = self._locations[name]
        return store.iterate_rows(key, index)

    def get_key_stamp(self, name: Name, key: str) -> str:
        return self._locations[name][0].stamp

    def check_key(self, key: str) -> None:
        for store in self._stores.values():
            if message := store.describe_missing_chunks(key):
                self.record_finding("missing", message)

    def _describe_content(self, store: Store, key: str) -> arrays.Content:
        """An array that cannot be read stops only an import that needs it."""
        try:
            with store.wrap_errors(key):
                return arrays.describe_content(store.open_array(key))
        except DataError as error:
            # The cause names an absolute path, so it is printed and not stored.
            console.print(str(error))
            self.record_finding("left out", f"Left out {key} of {store.path.name}, which cannot be read.")
            return "other"

    def _iterate_umi_poses(self) -> Iterator[str]:
        """For each gripper, its pose and its width."""
        for match in filter(None, map(UMI_POSITION.fullmatch, sorted(self.keys))):
            if (rotation_key := f"{match[1]}_eef_rot_axis_angle") in self.keys:
                yield f"{match[0]}+{rotation_key}"
                if (width_key := f"{match[1]}_gripper_width") in self.keys:
                    yield width_key


def _register_image_codecs(path: Path) -> None:
    try:
        import imagecodecs.numcodecs
        import imagecodecs.zarr
    except ImportError as error:
        raise build_missing_extra_error(f"Decoding the images of {path}", "imagecodecs") from error
    # Zarr formats 2 and 3 have separate registries.
    imagecodecs.numcodecs.register_codecs(IMAGE_CODECS, verbose=False)
    imagecodecs.zarr.register_codecs(IMAGE_CODECS, verbose=False)


def _list_files(path: Path) -> tuple[list[str], bytes]:
    """Also returns the concatenated metadata of the arrays."""
    if path.is_dir():
        directories = ((Path(directory).relative_to(path), names) for directory, _, names in os.walk(path))
        files = sorted((directory / name).as_posix() for directory, names in directories for name in names)
        return files, b"".join((path / file).read_bytes() for file in files if file.endswith(ARRAY_METADATA))
    with zipfile.ZipFile(path) as archive:
        files = sorted({name for name in archive.namelist() if not name.endswith("/")})
        return files, b"".join(archive.read(file) for file in files if file.endswith(ARRAY_METADATA))
