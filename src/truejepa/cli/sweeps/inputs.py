"""Hashes of the data and code that a sweep job ran on, which its config names only by path."""

import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from truejepa.data.manifest import MANIFEST_NAME, Manifest
from truejepa.data.sources import is_uri
from truejepa.errors import CheckpointError, DataError
from truejepa.files import JsonFileModel, hash_file, hash_json
from truejepa.models.checkpoint import CHECKPOINT, Checkpoint
from truejepa.recipe import flatten_config, list_targets
from truejepa.report import REPORT_JSON

INPUTS_JSON = "inputs.json"
PACKAGE = "truejepa"
UNKNOWN = "unknown"
"""Equal to no hash: the job was stored by 0.6.0, or its code changed between submission and start."""


class JobInputs(JsonFileModel):
    format_version: Literal[1] = 1
    data: dict[str, str] = Field(description="by directory of shards, and by its manifest file")
    code: dict[str, str] = Field(description="by top-level module or package")

    def list_changed_data(self, current: Self) -> list[str]:
        return _list_changed(self.data, current.data)

    def list_changed_code(self, current: Self) -> list[str]:
        return _list_changed(self.code, current.code)


class InputHasher:
    """Hashes each source and module once, however many jobs name it."""

    def __init__(self) -> None:
        self.data: dict[str, dict[str, str]] = {}
        self.code: dict[str, str] = {}

    def hash_inputs(self, config: Mapping[str, Any]) -> JobInputs:
        """`config` is a job's resolved config. A simulator's URI is covered by the code."""
        sources = {
            str(value) for key, value in flatten_config(config).items() if key.endswith(".source") and value
        }
        initial_run = str(config.get("init_from") or "")
        env_modules = config.get("env_modules") or []
        paths = [
            PACKAGE,
            # A logger changes no result.
            *list_targets({key: value for key, value in config.items() if key != "logger"}),
            *(env_modules if isinstance(env_modules, list) else [env_modules]),
        ]
        modules = {str(path).partition(".")[0] for path in paths}
        self.data |= {source: _hash_source(source) for source in sources - self.data.keys()}
        if initial_run:
            sources.add(initial_run)
            if initial_run not in self.data:
                self.data[initial_run] = _hash_checkpoint(initial_run)
        self.code |= {module: _hash_module(module) for module in modules - self.code.keys()}
        return JobInputs(
            data={key: value for source in sorted(sources) for key, value in self.data[source].items()},
            code={module: self.code[module] for module in sorted(modules)},
        )

    def get_all_inputs(self) -> JobInputs:
        """The union over all configs hashed so far."""
        data = {key: value for hashes in self.data.values() for key, value in hashes.items()}
        return JobInputs(data=data, code=self.code)


def read_stored_inputs(job_directory: Path) -> JobInputs | None:
    """None if the job has neither a checkpoint nor a report, so that nothing of it can be stale."""
    if not any((job_directory / name).exists() for name in (CHECKPOINT, REPORT_JSON)):
        return None
    if (job_directory / INPUTS_JSON).exists():
        return JobInputs.read(job_directory / INPUTS_JSON)
    data = {}
    # A job whose checkpoint is damaged reports that itself when it resumes.
    with suppress(CheckpointError):
        run = Checkpoint(job_directory / CHECKPOINT).run
        data = {str(run.config["data"]["source"]): run.data_sha256}
    return JobInputs(data=data, code={PACKAGE: UNKNOWN})


def _list_changed(stored: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    return [name for name, digest in stored.items() if current.get(name, digest) != digest]


def _hash_source(source: str) -> dict[str, str]:
    """Empty for a source that cannot be read: finished jobs do not need it, and the others report it."""
    if not is_uri(source):
        directory = Path(source).expanduser()
        with suppress(DataError, OSError):
            return {
                source: Manifest.read(directory).hash_content(),
                # The content hash leaves out the spec, which decides results too: rates, thresholds, axes.
                str(Path(source, MANIFEST_NAME)): hash_file(directory / MANIFEST_NAME),
            }
    return {}


def _hash_checkpoint(path: str) -> dict[str, str]:
    """Empty if it cannot be read, which the job reports."""
    with suppress(CheckpointError, DataError, OSError):
        return {path: Checkpoint(path).sha256}
    return {}


def _hash_module(name: str) -> str:
    """All Python files of a top-level package, since a class depends on more than its own module."""
    if name == "__main__":
        # A script has no import spec.
        return hash_file(Path(inspect.getfile(sys.modules[name])))
    spec = find_spec(name)
    files = {name: Path(spec.origin)} if spec and spec.has_location and spec.origin else {}
    for root in map(Path, (spec and spec.submodule_search_locations) or ()):
        files |= {str(path.relative_to(root)): path for path in root.rglob("*.py")}
    # Hidden paths hold editors' copies and virtual environments.
    visible = {key: path for key, path in files.items() if "/." not in f"/{key}" and path.is_file()}
    return hash_json({key: hash_file(path) for key, path in visible.items()})
