"""Directories of videos or numbered images, with tables of actions and state beside them."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from truejepa.data.importers import media, patterns, tables
from truejepa.data.importers.image_series import ImageSeries, order_images
from truejepa.data.importers.options import ImportOptions
from truejepa.data.importers.reader import Name, Part, Reader, stamp_files
from truejepa.data.importers.tables import TABLE_SUFFIXES, Table
from truejepa.data.importers.times import Timestamps, find_subject_words
from truejepa.errors import ConfigError
from truejepa.progress import console


class Folders(Reader):
    """Here a key is a file pattern."""

    def __init__(self, root: Path, files: Sequence[PurePosixPath]) -> None:
        super().__init__(root)
        self._files = list(files)

    def apply_defaults(self, options: ImportOptions) -> ImportOptions:
        if not any("depth" in key.lower() for key in options.streams.values()):
            self._leave_out_depth()
        streams = options.streams or {"view": patterns.infer_default_pattern(self.root, self._files)}
        return options.model_copy(update={"streams": streams})

    def is_image(self, key: str) -> bool:
        return Path(key.partition(":")[0]).suffix.lower() not in TABLE_SUFFIXES

    def list_time_keys(self, options: ImportOptions) -> list[str]:
        """The patterns, such as `timestamps.txt` or `*_times.npy`, of any episode's files of times."""
        files = [
            f
            for f in self._files
            if f.suffix.lower() in TABLE_SUFFIXES and find_subject_words(f.name) is not None
        ]
        if not files:
            return []
        parts = [Part(name, key, self.is_image(key)) for name, key in options.streams.items()]
        names = self._find_episodes(parts)
        self.file_names = {role: paths[0].name for role, paths in next(iter(names.values())).items()}
        keys = {file.name for file in files if file.parent in names}
        # Where each video is an episode, its files start with its name.
        for file in files:
            prefixes = (file.name[:length] for length in range(len(file.stem) - 1, 0, -1))
            if prefix := next((prefix for prefix in prefixes if file.parent / prefix in names), None):
                keys.add(f"*{file.name.removeprefix(prefix)}")
        return sorted({key.lower(): key for key in sorted(keys)}.values())

    def list_episodes(self, parts: Sequence[Part], options: ImportOptions) -> list[Name]:
        episodes = self._find_episodes(parts)
        self._series = {
            name: {role: order_images(paths, options.time_unit) for role, paths in episode.items()}
            for name, episode in episodes.items()
        }
        used = {path for episode in episodes.values() for paths in episode.values() for path in paths}
        recordings = [file for file in self._files if file.suffix.lower() in patterns.MEDIA_SUFFIXES]
        if unused := [file for file in recordings if self.root / file not in used]:
            console.print(f"Videos or images that match no pattern: {len(unused):,}, such as {unused[0]}.")
        return list(episodes)

    def iterate_pictures(self, name: Name, part: Part) -> Iterator[media.Picture]:
        return (picture for path in self._get_series(name, part).paths for picture in media.decode_file(path))

    def read_times(self, name: Name, part: Part) -> Timestamps | None:
        series = self._get_series(name, part)
        return (
            series.times if part.is_image else tables.read_times(series.paths[0], part.key.partition(":")[2])
        )

    def read_table(self, name: Name, part: Part) -> Table:
        columns = part.key.partition(":")[2]
        return tables.read_table(self._get_series(name, part).paths[0], columns.split(",") if columns else [])

    def get_stamp(self, name: Name, part: Part) -> str:
        return stamp_files(self._get_series(name, part).paths)

    def read_label(self, name: Name, key: str) -> str:
        raise ConfigError(
            "Directories of videos or images have no keys to group by. Use --group-depth or --group-pattern."
        )

    def describe_location(self, name: Name, part: Part) -> str:
        return str(self._get_series(name, part).paths[0])

    def _get_series(self, name: Name, part: Part) -> ImageSeries:
        return self._series[name][part.role]

    def _find_episodes(self, parts: Sequence[Part]) -> dict[Name, dict[str, list[Path]]]:
        requested = {
            part.role: (part.key, patterns.MEDIA_SUFFIXES)
            if part.is_image
            else (self.expand_key(part.key), TABLE_SUFFIXES)
            for part in parts
        }
        return patterns.find_episodes(self.root, self._files, requested)

    def _leave_out_depth(self) -> None:
        if sidecars := patterns.find_depth_sidecars(self._files):
            excluded = set(sidecars)
            self._files = [file for file in self._files if file not in excluded]
            kind = "videos" if sidecars[0].suffix.lower() in media.VIDEO_SUFFIXES else "images"
            self.record_finding(
                "left out", f"Left out {len(sidecars):,} depth {kind}, such as {sidecars[0]}."
            )
