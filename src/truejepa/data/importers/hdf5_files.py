"""Access to HDF5 files that never follows a link, and loads compression filters on demand."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from truejepa.data.importers import arrays
from truejepa.data.importers.reader import wrap_read_errors
from truejepa.errors import DataError, build_missing_extra_error, build_missing_library_error

try:
    import h5py as h5py
except ModuleNotFoundError as error:
    raise build_missing_library_error(
        "Reading HDF5", "h5py", "pip install --only-binary h5py h5py"
    ) from error


def wrap_errors(path: Path, key: str = "") -> AbstractContextManager[None]:
    location = f"{key} of {path}" if key else path
    return wrap_read_errors(location, OSError, KeyError, RuntimeError, TypeError, ValueError)


def open_file(path: Path, chunk_cache_bytes: int | None = None) -> h5py.File:
    # Network and read-only file systems often cannot lock.
    return h5py.File(path, "r", locking="best-effort", rdcc_nbytes=chunk_cache_bytes)


@contextmanager
def read_file(path: Path, key: str = "") -> Iterator[h5py.File]:
    with wrap_errors(path, key), open_file(path) as file:
        yield file


def walk_datasets(group: h5py.Group, ancestors: Sequence[h5py.Group] = ()) -> Iterator[tuple[str, Any]]:
    """Datasets by their paths, and the attributes of `group` as `@name`. A link gives None."""
    for child in group:
        member = get_member(group, child)
        if not isinstance(member, h5py.Group):
            yield child, member
        elif member not in (*ancestors, group):
            yield from (
                (f"{child}/{key}", array) for key, array in walk_datasets(member, (*ancestors, group))
            )
    if not ancestors:
        yield from ((f"@{key}", np.asarray(value)) for key, value in group.attrs.items())


def get_member(group: h5py.Group, child: str) -> h5py.Group | h5py.Dataset | None:
    """None for links and for data kept in other files, which could point anywhere on the machine."""
    if not isinstance(group.get(child, getlink=True), h5py.HardLink):
        return None
    member = group[child]
    is_stored_here = isinstance(member, h5py.Dataset) and not member.is_virtual and not member.external
    return member if is_stored_here or isinstance(member, h5py.Group) else None


def get_array(group: h5py.Group, key: str) -> Any:
    """The dataset or attribute `key`, ready to be read."""
    contents = dict(walk_datasets(group))
    if key not in contents:
        raise DataError(
            f"{group.file.filename} has no {group.name.rstrip('/')}/{key}, only {', '.join(contents)}. "
            "Add it, or leave out its stream or episode."
        )
    if contents[key] is None:
        raise build_link_error(group, key)
    load_filters(contents[key])
    return contents[key]


def describe_content(array: Any) -> arrays.Content:
    if array is None or not array.shape:
        return "other"
    # Only such an array is read to be classified, so the others need no filter unless they are imported.
    if arrays.may_be_encoded(array):
        load_filters(array)
    return arrays.describe_content(array)


def load_filters(array: Any) -> None:
    if not isinstance(array, h5py.Dataset):
        return
    properties = array.id.get_create_plist()
    if all(h5py.h5z.filter_avail(properties.get_filter(i)[0]) for i in range(properties.get_nfilters())):
        return
    try:
        # Importing it registers its filters with HDF5.
        import_module("hdf5plugin")
    except ImportError as error:
        feature = f"Decompressing {array.name} of {array.file.filename}"
        raise build_missing_extra_error(feature, "blosc") from error


def build_link_error(group: h5py.Group, key: str) -> DataError:
    return DataError(
        f"{key} in {group.file.filename} is a link, and links are not followed. "
        "Import what it leads to, or copy the data into the file."
    )
