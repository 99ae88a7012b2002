"""React's releases: a dictionary of tensors for each episode, or videos with a Parquet file."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from truejepa.data.importers import arrays, media, parquet
from truejepa.data.importers.keyed import KeyedReader
from truejepa.data.importers.options import PixelRange
from truejepa.data.importers.reader import Name, index_by_name, stamp_files, wrap_read_errors
from truejepa.errors import DataError
from truejepa.progress import track

POSE_KEYS = "sensor_left_pose", "sensor_right_pose"
BGR_KEYS = "view_left", "view_middle", "view_right"
RATE = 30.0
"""The nominal rate. It applies only without the `timestamp` or `timestamps` that the releases have."""


class React(KeyedReader):
    def get_group(self, name: Name) -> str:
        """The date."""
        return name.parent.name

    def _detect_react_conventions(self) -> None:
        """React's conventions apply only if its pose keys are present: other data may use this layout too."""
        self.pose_keys = [key for key in POSE_KEYS if key in self.keys]
        self.rate = RATE if self.pose_keys else None


class ReactTensors(React):
    """`DATE/episode_NNN.pt`."""

    def __init__(self, root: Path, files: Sequence[PurePosixPath]) -> None:
        super().__init__(root)
        self._paths = index_by_name(root, files)
        self.names = list(self._paths)
        self.keys = {
            key: arrays.describe_content(array)
            for path in track(self._paths.values(), "Listing episodes", len(files))
            for key, array in _load_tensors(path).items()
        }
        self._detect_react_conventions()
        if self.pose_keys:
            self.bgr_episodes = {key: set(self.names) for key in BGR_KEYS}

    def iterate_blocks(self, name: Name, key: str) -> Iterator[np.ndarray]:
        path = self._paths[name]
        if key not in (contents := _load_tensors(path)):
            raise DataError(
                f"{path} has no {key}, only {', '.join(contents)}. "
                "Add it, or leave out its stream or episode."
            )
        for rows in arrays.iterate_row_blocks(contents[key]):
            # A fresh map for each block, so that the pages already read do not stay resident.
            yield np.asarray(_load_tensors(path)[key][rows])

    def get_key_stamp(self, name: Name, key: str) -> str:
        return stamp_files([self._paths[name]])


class ReactVideos(React):
    """`videos/DATE/episode_NNN/STREAM.mp4` and `meta/DATE/episode_NNN.parquet`, for one task or several."""

    def __init__(self, root: Path, files: Sequence[PurePosixPath]) -> None:
        super().__init__(root)
        videos = [file for file in files if file.suffix == ".mp4"]
        tables = [file for file in files if file.suffix == ".parquet"]
        self.names = sorted(
            {file.parents[3].joinpath(*file.parts[-3:-1]) for file in videos}
            | {file.parents[2] / file.parent.name / file.stem for file in tables}
        )
        self._videos = sorted({file.stem for file in videos})
        self.keys = parquet.describe_columns(self._get_path(self.names[0])) | dict.fromkeys(
            self._videos, "colour"
        )
        self._detect_react_conventions()

    def iterate_blocks(self, name: Name, key: str) -> Iterator[np.ndarray]:
        return parquet.iterate_blocks(self._get_path(name, key), key)

    def iterate_key_pictures(
        self, name: Name, key: str, pixel_range: PixelRange | None
    ) -> Iterator[media.Picture]:
        return media.decode_file(self._get_path(name, key))

    def get_key_stamp(self, name: Name, key: str) -> str:
        return stamp_files([self._get_path(name, key)])

    def _get_path(self, name: Name, key: str | None = None) -> Path:
        task, (date, episode) = self.root / name.parents[1], name.parts[-2:]
        if key in self._videos:
            return task / "videos" / date / episode / f"{key}.mp4"
        return task / "meta" / date / f"{episode}.parquet"


def _load_tensors(path: Path) -> dict[str, np.ndarray]:
    """The file's tensors, mapped and not yet read, with its strings and numbers. Nesting gives `a/b`."""
    # The video release should not wait for PyTorch.
    import torch

    def flatten_contents(contents: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, np.ndarray]]:
        for key, value in contents.items():
            if isinstance(value, Mapping):
                yield from flatten_contents(value, f"{prefix}{key}/")
            elif isinstance(value, torch.Tensor):
                tensor = value.float() if value.dtype == torch.bfloat16 else value
                yield f"{prefix}{key}", tensor.numpy(force=True)
            elif isinstance(value, str | int | float):
                yield f"{prefix}{key}", np.asarray(value)

    with wrap_read_errors(path, RuntimeError, OSError, EOFError, TypeError, ValueError):
        try:
            contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            raise DataError(
                f"{path} holds more than tensors and plain values, and unpickling it could run any code. "
                "Save it again as a dictionary of tensors."
            ) from error
        if not isinstance(contents, Mapping):
            raise DataError(f"{path} holds no dictionary. Save each episode as a dictionary of tensors.")
        return dict(flatten_contents(contents, ""))
