"""One job of a sweep, as it is passed to another process."""

import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from hydra._internal.callbacks import Callbacks
from hydra.core.utils import run_job, setup_globals
from hydra.types import HydraContext
from hydra.utils import execution_whitelist
from omegaconf import DictConfig

from truejepa.cli.command import USER_ERRORS, Command, get_result_file
from truejepa.cli.config import get_base_whitelist
from truejepa.cli.failure import exit_with_error, format_error
from truejepa.cli.sweeps.inputs import INPUTS_JSON, UNKNOWN, InputHasher, JobInputs, read_stored_inputs
from truejepa.errors import DataError
from truejepa.report import STATUS_JSON, JobState, JobStatus
from truejepa.signals import Stopped
from truejepa.training.distributed import is_first_rank


@dataclass(frozen=True, eq=False)
class SweepJob:
    number: int
    command: Command
    config: DictConfig
    """With its `hydra` node, and unresolved."""
    directory: Path
    overrides: tuple[str, ...]
    settings_sha256: str
    settings: dict[str, Any]
    """Resolved, and without the `hydra` node."""
    inputs: JobInputs
    """At the time of submission."""

    @property
    def status(self) -> JobStatus | None:
        path = self.directory / STATUS_JSON
        return JobStatus.read(path) if path.exists() else None

    @property
    def is_finished(self) -> bool:
        status = self.status
        is_current = status and (status.state, status.settings_sha256) == ("finished", self.settings_sha256)
        if not is_current or not (self.directory / get_result_file(self.settings)).exists():
            return False
        stored = read_stored_inputs(self.directory)
        return stored is not None and not stored.list_changed_code(self.inputs)

    def record(self, state: JobState, message: str = "") -> None:
        """Write the status. If several ranks fail, the first failure is kept, since it is the cause."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory / ".status.lock"):
            if state in ("queued", "refused") or not (status := self.status) or status.state != "failed":
                fields = {"overrides": self.overrides, "settings_sha256": self.settings_sha256}
                JobStatus(state=state, message=message, **fields).write(self.directory / STATUS_JSON)

    def run(self) -> None:
        """Exits with 1 on failure. Hydra would return the exception as the job's result and exit with 0."""
        setup_globals()
        no_loader: Any = None
        whitelist = get_base_whitelist()
        with execution_whitelist(whitelist):
            context = HydraContext(no_loader, Callbacks(self.config), whitelist)
        if is_first_rank():
            # A job that Slurm requeues starts with the status of its last attempt.
            self.record("queued")
        try:
            if is_first_rank():
                self._record_inputs()
            ended = run_job(
                self.command.execute_job, self.config, "hydra.sweep.dir", "hydra.sweep.subdir", context
            )
            _ = ended.return_value
        except Stopped as stop:
            if is_first_rank():
                self.record("stopped", str(stop))
            raise
        except USER_ERRORS as error:
            self.record("failed", format_error(error))
            exit_with_error(error)
        except Exception:
            self.record("failed", traceback.format_exc())
            traceback.print_exc()
            sys.exit(1)
        if is_first_rank():
            self.record("finished")

    def _record_inputs(self) -> None:
        """Data and code may have changed while the job waited in the local queue or in Slurm's."""
        current = InputHasher().hash_inputs(self.settings)
        if changed := self.inputs.list_changed_data(current):
            raise DataError(
                f"The data at {changed[0]} has changed since this job was submitted. "
                "Restore it, or give a new hydra.sweep.dir."
            )
        code = current.code | dict.fromkeys(self.inputs.list_changed_code(current), UNKNOWN)
        JobInputs(data=current.data, code=code).write(self.directory / INPUTS_JSON)
