"""Selects the reader for the layout of SRC."""

import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from truejepa.data.importers import patterns
from truejepa.data.importers.keyed import KeyedReader
from truejepa.data.importers.options import Format, ImportOptions
from truejepa.data.importers.reader import Reader
from truejepa.data.importers.tables import TABLE_SUFFIXES
from truejepa.errors import ConfigError, DataError, MissingDependencyError
from truejepa.progress import console

HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
# A directory that holds one of these is a single recording file.
STORE_MARKERS: dict[str, Format] = {".zgroup": "zarr", "zarr.json": "zarr", "_versions": "lance"}
REACT_FILE = re.compile(r"(^|/)(videos/[^/]+/episode_[^/]+/[^/]+\.mp4|meta/[^/]+/episode_[^/]+\.parquet)$")


class Layout(NamedTuple):
    reader: str
    """Imported on demand, since each needs a large library of its own."""
    owns: Callable[[PurePosixPath], object]


def _match_suffixes(*suffixes: str) -> Callable[[PurePosixPath], bool]:
    return lambda file: file.name.lower().endswith(suffixes)


LAYOUTS: dict[Format, Layout] = {
    "folders": Layout("folders.Folders", _match_suffixes(*patterns.MEDIA_SUFFIXES, *TABLE_SUFFIXES)),
    "lerobot": Layout("lerobot.LeRobot", lambda file: str(file) == "meta/info.json"),
    "hdf5": Layout("hdf5.open_files", _match_suffixes(".h5", ".hdf5")),
    "lance": Layout("lance_tables.open_tables", _match_suffixes(".lance")),
    "zarr": Layout("zarr_stores.ZarrStores", _match_suffixes(".zarr", ".zarr.zip")),
    "react-pt": Layout("react.ReactTensors", _match_suffixes(".pt")),
    "react-video": Layout("react.ReactVideos", lambda file: REACT_FILE.search(str(file))),
}


def open_reader(src: str, options: ImportOptions) -> Reader:
    path = Path(src)
    if src.startswith("hf://"):
        from truejepa.data.importers.hub import download_data_set

        path = download_data_set(src)
    if not path.exists():
        hint = f" For a Hugging Face data set, write hf://{src}." if re.fullmatch(HUB_ID, src) else ""
        raise DataError(f"No directory or file at {path}. Give the one that holds the recordings.{hint}")
    store_format = next((name for marker, name in STORE_MARKERS.items() if (path / marker).exists()), None)
    ignored_files: list[PurePosixPath] = []
    if store_format or not path.is_dir():
        path = path.resolve() if path.name in ("", "..") else path
        root, files = path.parent, [PurePosixPath(path.name)]
        chosen = options.format or store_format or _detect_file_format(path)
    else:
        root, files = path, patterns.list_files(path)
        if options.format:
            chosen = options.format
        else:
            chosen, ignored_files = _detect_directory_format(root, files, options)
        files = [file for file in files if LAYOUTS[chosen].owns(file)]
    if (not files and chosen != "folders") or (
        root != path and chosen in ("folders", "lerobot", "react-video")
    ):
        raise DataError(f"{path} does not have the {chosen} layout. Correct SRC or --format.")
    console.print(f"Reading {path} as {chosen}.")
    reader = _build_reader(chosen, root, files)
    if ignored_files:
        examples = " and ".join(map(str, ignored_files))
        reader.record_finding(
            "left out", f"Files of other layouts are left out, such as {examples}. See --format."
        )
    return reader


def _build_reader(chosen: Format, root: Path, files: list[PurePosixPath]) -> Reader:
    module, name = LAYOUTS[chosen].reader.split(".")
    return getattr(import_module(f"{__package__}.{module}"), name)(root, files)


def _detect_file_format(path: Path) -> Format:
    for chosen in "hdf5", "lance", "zarr", "react-pt":
        if LAYOUTS[chosen].owns(PurePosixPath(path.name)):
            return chosen
    raise DataError(
        f"{path} is not a .h5, .hdf5, .zarr.zip or .pt file. Give the directory that holds the recordings, "
        "or say what the file is with --format."
    )


def _detect_directory_format(
    root: Path, files: list[PurePosixPath], options: ImportOptions
) -> tuple[Format, list[PurePosixPath]]:
    """Also returns a file of each other layout that could have been chosen."""
    owned = {
        name: layout_files
        for name, layout in LAYOUTS.items()
        if (layout_files := list(filter(layout.owns, files)))
    }
    infos = [f for f in files if f.match("meta/info.json") and b"codebase_version" in (root / f).read_bytes()]
    names_files = any(Path(key).suffix.lower() in patterns.MEDIA_SUFFIXES for key in options.streams.values())
    if PurePosixPath("meta/info.json") in infos and not names_files:
        return "lerobot", []
    media_files = owned.pop("folders", [])
    if any(patterns.has_media(root, media_files, key) for key in options.streams.values()):
        return "folders", []
    if any(file.suffix == ".parquet" for file in owned.get("react-video", [])):
        return "react-video", []
    if infos and not names_files:
        directory = root / infos[0].parents[1]
        raise DataError(
            f"{directory} is a LeRobot data set. Give that directory as SRC, or --format folders."
        )
    candidates = [name for name in owned if name not in ("lerobot", "react-video")]
    # Videos may be previews of the arrays beside them, or the arrays logs and weights beside the videos.
    if media := [file for file in media_files if file.suffix.lower() in patterns.MEDIA_SUFFIXES]:
        owned["folders"] = media
    if len(candidates) > 1 or media:
        candidates = [name for name in candidates if _contains_images(name, root, owned[name][:1])]
    if len(candidates) > 1:
        raise ConfigError(f"{root} holds {' and '.join(candidates)} recordings. Choose with --format.")
    chosen = candidates[0] if candidates else "folders"
    return chosen, [paths[0] for name, paths in owned.items() if name not in (chosen, "react-video")]


def _contains_images(chosen: Format, root: Path, files: list[PurePosixPath]) -> bool:
    try:
        reader = _build_reader(chosen, root, files)
    except MissingDependencyError as error:
        # Returning False would import preview videos in place of the recordings that cannot be opened.
        raise ConfigError(f"{error}\nTo ignore {files[0]}, choose another layout with --format.") from error
    except (DataError, ConfigError):
        return False
    return isinstance(reader, KeyedReader) and "colour" in reader.keys.values()
