"""Resolves `data.source` to shards."""

from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from truejepa.data.manifest import Manifest
from truejepa.data.shard_writer import write_shards
from truejepa.data.shards import Shards
from truejepa.envs.uri import parse_uri
from truejepa.episode import DataSpec
from truejepa.errors import DataError, TrueJepaError
from truejepa.files import get_cache_directory, hash_json
from truejepa.progress import console

# Part of every cache key. Raise it when the shards of a simulator change.
CACHE_VERSION = 3


def is_uri(source: str | Path) -> bool:
    return "://" in str(source)


def load_episodes(source: str | Path, *, rehashes: bool = False) -> Shards:
    """Load a directory of shards, or a simulator URI, whose shards are built once and cached."""
    if is_uri(source):
        return Shards(_get_cached_shards(str(source)), rehashes=rehashes)
    directory = Path(source).expanduser()
    if not directory.is_dir():
        raise DataError(
            f"No directory at {directory}. Give a directory made by `truejepa import`, or a source URI."
        )
    return Shards(directory, rehashes=rehashes)


def find_episodes(source: str | None) -> Shards | None:
    """As `load_episodes`, but None if `source` is None or cannot be loaded on this machine."""
    try:
        return None if source is None else load_episodes(source)
    except TrueJepaError:
        return None


class Preview(NamedTuple):
    spec: DataSpec
    episodes: int
    identity: str


def preview_source(source: str) -> Preview:
    """What a source holds, without building it."""
    if is_uri(source):
        return Preview((simulated := build_simulator(source)).spec, len(simulated), simulated.identity)
    manifest = Manifest.read(Path(source).expanduser())
    return Preview(
        manifest.spec, sum(len(shard.episodes) for shard in manifest.shards), manifest.hash_content()
    )


def resolve_source_name(source: str) -> str:
    """Return a URI unchanged and a path as absolute, so that it is valid in any working directory."""
    return source if is_uri(source) else str(Path(source).expanduser().resolve())


def build_simulator(uri: str) -> Any:
    # The simulators need PyTorch and SciPy, which reading a directory should not wait for.
    from truejepa.data.simulated.grasp import GraspSource
    from truejepa.data.simulated.gym import GymSource
    from truejepa.data.simulated.sites import SwipeDotSitesSource
    from truejepa.data.simulated.swipe_dot import SwipeDotSource

    return parse_uri(uri, SwipeDotSource, SwipeDotSitesSource, GraspSource, GymSource)


def _get_cached_shards(uri: str) -> Path:
    source = build_simulator(uri)
    cache = get_cache_directory()
    directory = cache / hash_json([source.identity, CACHE_VERSION])[:16]
    if not directory.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Of several jobs that need the same source, one builds it while the others wait.
        with FileLock(directory.with_suffix(".lock")):
            if not directory.exists():
                console.print(f"Building {len(source):,} episodes in {directory}")
                write_shards(source, directory)
    return directory
