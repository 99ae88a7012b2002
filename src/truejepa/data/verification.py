"""Checks shards against their manifest, and records which files have passed, so that each is hashed once."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from truejepa.data.manifest import Manifest, ShardEntry, describe_rebuild
from truejepa.data.shard_files import map_columns
from truejepa.errors import DataError
from truejepa.files import get_cache_directory, hash_file, hash_json, write_text
from truejepa.progress import track

SECOND_NS = 10**9
# A file that changes within one tick of the file system's clock keeps its timestamps.
TICK_NS, COARSE_TICK_NS = SECOND_NS // 50, 2 * SECOND_NS


def verify_shards(directory: Path, manifest: Manifest, *, rehashes: bool) -> None:
    """Raise `DataError` for a shard that is missing, altered or unlike the manifest's description."""
    record_path = _get_record_path(directory)
    verified_stamps: set[str] = set()
    with ExitStack() as stack:
        # Without a usable cache, every file is hashed.
        with suppress(OSError, ValueError, TypeError):
            record_path.parent.mkdir(parents=True, exist_ok=True)
            # Of several ranks or jobs, one hashes the files while the others wait.
            stack.enter_context(FileLock(record_path.with_suffix(".lock")))
            verified_stamps = set() if rehashes else set(json.loads(record_path.read_bytes()))
        stamps = [_stamp_shard(directory, shard) for shard in manifest.shards]
        changed = [
            s for s, stamp in zip(manifest.shards, stamps, strict=True) if stamp not in verified_stamps
        ]
        if changed:
            # If a hash differs, no earlier record may vouch for that file again.
            with suppress(OSError):
                record_path.unlink()
            with ThreadPoolExecutor() as pool:
                checks = pool.map(lambda shard: _check_hash(directory, shard), changed)
                list(track(checks, "Checking hashes", len(changed)))
            _write_record(record_path, stamps)
    for shard in manifest.shards:
        _check_columns(directory, manifest, shard)


def record_verified(directory: Path, manifest: Manifest) -> None:
    """For files that were hashed as they were written."""
    _write_record(_get_record_path(directory), [_stamp_shard(directory, shard) for shard in manifest.shards])


def _get_record_path(directory: Path) -> Path:
    return get_cache_directory() / "verified" / f"{hash_json(str(directory.resolve()))[:32]}.json"


def _write_record(path: Path, stamps: list[str | None]) -> None:
    with suppress(OSError):
        write_text(path, json.dumps(list(filter(None, stamps))))


def _stamp_shard(directory: Path, shard: ShardEntry) -> str | None:
    """A string that changes with any write to the file, or None if the file is too new to be sure of that.

    Unlike the modification time, the change time cannot be set back.
    """
    if not (path := directory / shard.file).is_file():
        raise _build_corruption_error(directory, shard, "is missing")
    status = path.stat()
    if status.st_size < shard.size:
        fault = f"is truncated ({status.st_size:,} of {shard.size:,} bytes)"
        raise _build_corruption_error(directory, shard, fault)
    if time.time_ns() - status.st_ctime_ns < (TICK_NS if status.st_ctime_ns % SECOND_NS else COARSE_TICK_NS):
        return None
    return f"{shard.sha256} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _check_hash(directory: Path, shard: ShardEntry) -> None:
    if hash_file(directory / shard.file) != shard.sha256:
        fault = "was altered (its SHA-256 hash differs from the manifest's)"
        raise _build_corruption_error(directory, shard, fault)


def _check_columns(directory: Path, manifest: Manifest, shard: ShardEntry) -> None:
    frame_count = sum(entry.frames for entry in shard.episodes)
    expected = {
        key: (column.dtype, (len(shard.episodes) if column.per_episode else frame_count, *column.shape))
        for key, column in manifest.spec.get_columns().items()
    }
    with suppress(KeyError, ValueError):
        columns = map_columns(directory, manifest, shard)
        if {key: (array.dtype.name, array.shape) for key, array in columns.items()} == expected:
            return
    raise _build_corruption_error(directory, shard, "does not hold the arrays that the manifest describes")


def _build_corruption_error(directory: Path, shard: ShardEntry, fault: str) -> DataError:
    return DataError(f"Shard {directory / shard.file} {fault}. {describe_rebuild(directory)}")
