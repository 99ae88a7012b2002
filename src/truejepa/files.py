"""Hashing, atomic writes and directory locks."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout
from pydantic import ValidationError

from truejepa.errors import DataError, TrueJepaError
from truejepa.frozen_model import FrozenModel, format_validation_error


class JsonFileModel(FrozenModel):
    """A model that is stored as one JSON file."""

    @classmethod
    def read(cls, path: str | Path) -> Self:
        try:
            return cls.model_validate_json(Path(path).read_bytes())
        except ValidationError as error:
            raise DataError(
                f"{path} is damaged, or from a newer truejepa ({format_validation_error(error)}). "
                "Restore it, or upgrade."
            ) from error

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n")


def get_cache_directory() -> Path:
    return Path(os.environ.get("TRUEJEPA_CACHE") or "~/.cache/truejepa").expanduser()


def read_document(path: Path) -> Any:
    """A JSON or YAML file that a run wrote, as plain data."""
    try:
        return (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_text(encoding="utf-8"))
    except (ValueError, yaml.YAMLError) as error:
        raise DataError(f"{path} cannot be parsed. Restore it, or evaluate the run again.") from error


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, for a file or a directory, that replaces `path` on success.

    Its name is fixed, so the next attempt removes what a killed process left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{path.name}")
    remove_path(temporary_path)
    try:
        yield temporary_path
        for written in temporary_path.iterdir() if temporary_path.is_dir() else [temporary_path]:
            with written.open("rb") as file:
                os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        # A failed write has no filename. If errno is None, setting one would hide the message.
        if error.errno and not error.filename:
            error.filename = str(path)
        raise
    finally:
        remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@contextmanager
def lock_directory(directory: Path, lock_file: Path | None = None) -> Iterator[None]:
    """Raise `TrueJepaError` if another process holds the lock on `directory`."""
    lock = FileLock(lock_file or directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise TrueJepaError(
            f"Another job is writing {directory}. Wait for it, or choose another directory."
        ) from None
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
