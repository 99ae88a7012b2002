"""Finding episodes in a tree of files, from one pattern for each part of an episode."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from truejepa.data.importers.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from truejepa.errors import DataError

MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES
DEPTH = re.compile(r"(?<![a-z])depth(map|s)?(?![a-z])", re.IGNORECASE)
MODALITY = re.compile(rf"{DEPTH.pattern}|(?<![a-z])(rgb|bgr|colou?r)(?![a-z])", re.IGNORECASE)

Matches = dict[PurePosixPath, dict[str, list[Path]]]
"""The files of one pattern: by the directory that it starts in, then by what its wildcards matched."""


def list_files(root: Path) -> list[PurePosixPath]:
    """Everything under `root`, hidden files and directories aside. A zarr or Lance directory is one file."""
    files, visited = [], set()
    for directory, subdirectories, names in os.walk(root, followlinks=True, onerror=_raise_error):
        real = Path(directory).resolve()
        subdirectories[:] = (
            [] if real in visited else sorted(n for n in subdirectories if not n.startswith("."))
        )
        if real not in visited:
            relative = PurePosixPath(Path(directory).relative_to(root))
            stores = [name for name in subdirectories if name.lower().endswith((".zarr", ".lance"))]
            subdirectories[:] = [name for name in subdirectories if name not in stores]
            files += [relative / name for name in sorted(names + stores) if not name.startswith(".")]
        visited.add(real)
    return files


def find_depth_sidecars(files: list[PurePosixPath]) -> list[PurePosixPath]:
    """The videos and images that are named as the depth of a colour file beside them."""

    def strip_modality(file: PurePosixPath) -> str:
        return re.sub(r"[\W_]+", "", MODALITY.sub("", str(file.with_suffix(""))))

    media = [file for file in files if file.suffix.lower() in MEDIA_SUFFIXES]
    depth = {file for file in media if DEPTH.search("/".join(file.parts[-2:]))}
    if not depth or len(depth) == len(media):
        return []
    colour_names = {strip_modality(file) for file in media if file not in depth}
    return [
        file
        for file in sorted(depth)
        if strip_modality(file) in colour_names or any(map(DEPTH.fullmatch, (file.stem, file.parent.name)))
    ]


def has_media(root: Path, files: list[PurePosixPath], pattern: str) -> bool:
    with suppress(DataError):
        return bool(_match_pattern(root, files, pattern, MEDIA_SUFFIXES))
    return False


def infer_default_pattern(root: Path, files: list[PurePosixPath]) -> str:
    """The pattern of the only stream, where the files leave no doubt that there is only one."""
    videos = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    if not videos and not images:
        raise DataError(f"No videos or images under {root}. Give the directory that holds the recordings.")
    if videos and images:
        raise DataError(
            f"{root} has videos and images. Say which to read, as in --stream 'view=*{videos[0].suffix}'."
        )
    repeated = [name for name, count in Counter(file.name for file in videos).items() if count > 1]
    if len(repeated) > 1:
        raise DataError(
            f"{repeated[0]} and {repeated[1]} recur in several directories, "
            "so they may be streams or episodes. "
            f"For streams, give --stream NAME={repeated[0]} and so on. "
            f"For episodes, give --stream 'view=*{videos[0].suffix}'."
        )
    return "*"


def find_episodes(
    root: Path, files: list[PurePosixPath], patterns: Mapping[str, tuple[str, set[str]]]
) -> dict[PurePosixPath, dict[str, list[Path]]]:
    """The files of each part of each episode, given each part's pattern and possible suffixes.

    An episode is a directory. But where one pattern finds several videos in a directory, each video is an
    episode, and the parts pair up by what their wildcards matched.
    """
    matches = {part: _match_pattern(root, files, *pattern) for part, pattern in patterns.items()}
    by_file = any(
        len(paths_by_match) > 1 and paths[0].suffix.lower() in VIDEO_SUFFIXES
        for directories in matches.values()
        for paths_by_match in directories.values()
        for paths in paths_by_match.values()
    )
    episodes: dict[PurePosixPath, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for part, directories in matches.items():
        for directory, paths_by_match in directories.items():
            for wildcard_text, paths in paths_by_match.items():
                episodes[directory / wildcard_text if by_file else directory][part] += paths
    for name, parts in episodes.items():
        for part, (pattern, _) in patterns.items():
            if part not in parts:
                raise DataError(
                    f"Episode {root / name} has no file for {part} ({pattern}). "
                    "Add it, correct the pattern, or move the episode out of the directory."
                )
            if len(parts[part]) > 1 and any(p.suffix.lower() not in IMAGE_SUFFIXES for p in parts[part]):
                raise DataError(
                    f"{pattern} matches both {parts[part][0]} and {parts[part][1].name} for {part}. "
                    "Give a narrower pattern."
                )
    return dict(sorted(episodes.items()))


def _match_pattern(root: Path, files: list[PurePosixPath], pattern: str, suffixes: set[str]) -> Matches:
    """`*` and `?` match within a name, ignoring case. A pattern may also name a directory of images."""
    parts = PurePosixPath(pattern).parts
    wildcards = re.sub(r"(\\\*)+", "([^/]*)", re.escape("/".join(parts))).replace(r"\?", "([^/])")
    expression = re.compile(wildcards, re.IGNORECASE)
    matches: Matches = defaultdict(lambda: defaultdict(list))
    for file in files:
        if file.suffix.lower() in suffixes and (
            match := expression.fullmatch("/".join(file.parts[-len(parts) :]))
        ):
            wildcard_text = "_".join(match.groups()).removesuffix(file.suffix)
            matches[file.parents[len(parts) - 1]][wildcard_text].append(root / file)
    if matches:
        return matches
    if suffixes & IMAGE_SUFFIXES and any(
        expression.fullmatch("/".join(f.parent.parts[-len(parts) :])) for f in files
    ):
        return _match_pattern(root, files, f"{pattern}/*", IMAGE_SUFFIXES)
    if (suffix := PurePosixPath(pattern).suffix.lower())[1:].isalnum() and suffix not in suffixes:
        raise DataError(f"Cannot read {suffix} files here. Convert them to {', '.join(sorted(suffixes))}.")
    examples = ", ".join(list(dict.fromkeys(file.name for file in files))[:5]) or "none"
    raise DataError(
        f"No file under {root} matches {pattern}. Correct the pattern; files there include: {examples}."
    )


def _raise_error(error: OSError) -> None:
    raise error
