"""The interface of a layout's reader: it lists episodes, and reads the data of a key in one of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from truejepa.data.importers.media import Picture
from truejepa.data.importers.options import ImportOptions, PixelRange
from truejepa.data.importers.tables import Table
from truejepa.data.importers.times import Timestamps
from truejepa.errors import DataError
from truejepa.files import hash_json
from truejepa.findings import Finding

Name = PurePosixPath
"""An episode's path relative to the root. It gives the id, and by default the group."""


class Part(NamedTuple):
    """One thing to read from every episode."""

    role: str
    """A stream's name, or else the option that asks for it. No stream's name can start with a dash."""
    key: str
    is_image: bool
    pixel_range: PixelRange | None = None


class Reader(ABC):
    """Several threads may read through one reader at once."""

    rate: float | None = None
    """The rate that the layout states, for episodes without timestamps."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.file_names: dict[str, str] = {}
        """By stream, the name of a file that its pattern matches, which files of times may be named after."""
        self.findings: dict[Name | None, list[Finding]] = {}
        self.bgr_episodes: dict[str, set[Name]] = {}
        """By full key, the episodes in which the layout stores it with red and blue swapped."""
        self.upside_down_episodes: set[Name] = set()

    def record_finding(self, kind: str, message: str, name: Name | None = None) -> None:
        """About the episode `name` while it is read, or else about the whole import."""
        self.findings.setdefault(name, []).append(Finding(kind=kind, message=message))

    @abstractmethod
    def apply_defaults(self, options: ImportOptions) -> ImportOptions:
        """Return `options`, completed with this layout's defaults."""

    @abstractmethod
    def is_image(self, key: str) -> bool: ...

    @abstractmethod
    def list_time_keys(self, options: ImportOptions) -> list[str]:
        """The keys that are named like timestamps."""

    def expand_key(self, key: str) -> str:
        """The full name of the array or file that `key` reads from."""
        return key.partition(":")[0]

    @abstractmethod
    def list_episodes(self, parts: Sequence[Part], options: ImportOptions) -> list[Name]:
        """Called once, before anything is read. It also tells the user what `parts` leave out."""

    @abstractmethod
    def iterate_pictures(self, name: Name, part: Part) -> Iterator[Picture]: ...

    @abstractmethod
    def read_times(self, name: Name, part: Part) -> Timestamps | None:
        """The times that the key of `part` holds. For images, those in their file names, if any."""

    @abstractmethod
    def read_table(self, name: Name, part: Part) -> Table: ...

    @abstractmethod
    def get_stamp(self, name: Name, part: Part) -> str:
        """A string that changes when the part's files do."""

    @abstractmethod
    def read_label(self, name: Name, key: str) -> str:
        """The first value of `key`, as text."""

    def get_group(self, name: Name) -> str:
        return "/".join(name.parts[:-1])

    def describe_location(self, name: Name, part: Part) -> str:
        return f"{part.key} of {self.root / name}"


def stamp_files(paths: Iterable[Path]) -> str:
    file_stats = []
    for path in paths:
        if not path.is_file():
            raise DataError(f"{path} is missing. Restore it, or leave out its stream or episode.")
        status = path.stat()
        file_stats.append([str(path.absolute()), status.st_size, status.st_mtime_ns])
    return hash_json(file_stats)


def index_by_name(root: Path, files: Iterable[PurePosixPath]) -> dict[Name, Path]:
    """Files under their names without the suffix."""
    paths: dict[Name, Path] = {}
    for file in files:
        name = file.with_name(PurePosixPath(file.name.removesuffix(".zip")).stem)
        if paths.setdefault(name, root / file) != root / file:
            raise DataError(f"{paths[name]} and {file.name} would give episodes the same id. Rename one.")
    return paths


@contextmanager
def wrap_read_errors(location: object, *errors: type[Exception]) -> Iterator[None]:
    """Libraries seldom say which file they failed on."""
    try:
        yield
    except errors as error:
        cause = f"it lacks {error}" if type(error) is KeyError else str(error).partition("\n")[0]
        raise DataError(
            f"Cannot read {location} ({cause or type(error).__name__}). Repair or replace it."
        ) from error
