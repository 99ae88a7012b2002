"""The base of both launchers: skips finished jobs, runs the rest, and reports the outcome."""

import copy
import sys
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.errors import CompactHydraException
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from truejepa.cli.command import USER_ERRORS, Command, read_optimized_metric
from truejepa.cli.config import resolve_config, to_container
from truejepa.cli.failure import exit_with_error, report_errors
from truejepa.cli.sweeps.decision import compare_sweep
from truejepa.cli.sweeps.inputs import InputHasher
from truejepa.cli.sweeps.job import SweepJob
from truejepa.cli.sweeps.staleness import check_stored_jobs
from truejepa.cli.sweeps.sweep_index import SweepIndex, build_entry, hash_settings
from truejepa.comparison.sides import list_run_directories
from truejepa.errors import ConfigError
from truejepa.files import lock_directory
from truejepa.progress import console
from truejepa.report import REPORT_JSON
from truejepa.signals import Stopped

MAX_JOBS = 10_000


class SweepLauncher(Launcher):
    @abstractmethod
    def run(self, jobs: list[SweepJob]) -> None:
        """Run `jobs` until each has ended and has recorded its status."""

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self.context, self.config = hydra_context, config
        self.command: Command = replace(task_function)
        task_function.after_sweep = self.finish_sweep
        self.directory = Path(config.hydra.sweep.dir).expanduser().absolute()
        self.is_grid = config.hydra.sweeper._target_.endswith(".BasicSweeper")
        self.jobs: dict[int, SweepJob] = {}
        self.resolved: dict[int, DictConfig] = {}
        self.failures: dict[int, str] = {}
        self.hasher = InputHasher()
        with report_errors():
            self.sweep_index = SweepIndex(self.directory)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        with report_errors(), lock_directory(self.directory, self.directory / ".sweep.lock"):
            if len(job_overrides) > MAX_JOBS:
                raise ConfigError(
                    f"{len(job_overrides):,} jobs are over the limit of {MAX_JOBS:,}. Sweep fewer values."
                )
            configs = [self._compose_config(overrides) for overrides in job_overrides]
            config_errors = [self._find_config_error(config) for config in configs]
            numbers = self.sweep_index.assign_numbers(
                [
                    build_entry(to_container(_remove_hydra_node(c)), is_valid=not r)
                    for c, r in zip(configs, config_errors, strict=True)
                ]
            )
            new = []
            for number, config, config_error in zip(numbers, configs, config_errors, strict=True):
                if number not in self.jobs:
                    new.append(self._register_job(number, config, config_error))
            if shared := [
                f for f, n in Counter(job.directory for job in self.jobs.values()).items() if n > 1
            ]:
                raise ConfigError(f"Several jobs would write {shared[0]}. Change hydra.sweep.subdir.")
            valid_jobs = [job for job in new if job.number not in self.failures]
            if valid_jobs:
                self._check_stored_jobs(valid_jobs)
            self.sweep_index.save()
            # A checkpoint may have changed since it was evaluated, and only training is expensive.
            pending_jobs = [job for job in valid_jobs if not job.is_finished or self.command.name == "eval"]
            report_count = sum((job.directory / REPORT_JSON).exists() for job in pending_jobs)
            console.print(
                f"Sweep directory: {self.directory}\n"
                f"Jobs: {len(pending_jobs)} to run, {len(valid_jobs) - len(pending_jobs)} finished before."
                + (f" {report_count} have a report, which a new evaluation replaces." if report_count else "")
            )
            try:
                self.run(pending_jobs)
            except Stopped as stop:
                remaining_count = sum(not job.is_finished for job in pending_jobs)
                exit_with_error(f"{stop} Jobs left: {remaining_count}. {self._describe_resume_command()}")
            return [self._build_job_return(self.jobs[number]) for number in numbers]

    def finish_sweep(self) -> None:
        console.print(
            f"\n{len(self.jobs) - len(self.failures)} of {len(self.jobs)} jobs finished in {self.directory}"
        )
        finished = [number for number in self.jobs if number not in self.failures]
        try:
            if self.is_grid and finished:
                with report_errors():
                    self._warn_of_code_changes(finished)
                    compare_sweep(self.sweep_index, self.resolved[finished[0]], self._get_defaults)
        finally:
            for number, reason in sorted(self.failures.items()):
                console.print(f"Job {number} ({self.describe_job(self.jobs[number])}) {reason}")
        if self.failures:
            console.print(f"Remove the causes. {self._describe_resume_command()}")
            sys.exit(1)

    def describe_job(self, job: SweepJob) -> str:
        varied = [o for o in job.overrides if any(o not in other.overrides for other in self.jobs.values())]
        return " ".join(varied) or " ".join(job.overrides[-2:])

    def _check_stored_jobs(self, new: list[SweepJob]) -> None:
        """Includes jobs that this command does not name, since the comparison covers the whole directory."""
        job_directories = {job.directory for job in self.jobs.values()}
        # Earlier batches were checked before they ran, and an evaluation replaces all that it stored.
        skipped = (
            job_directories - {job.directory for job in new}
            if self.command.name == "train"
            else job_directories
        )
        check_stored_jobs(
            [directory for directory in list_run_directories(self.directory) if directory not in skipped],
            self.hasher.get_all_inputs(),
            allow_code_change=all(job.settings["allow_code_change"] is True for job in new),
        )

    def _warn_of_code_changes(self, numbers: list[int]) -> None:
        if changed := [str(number) for number in numbers if not self.jobs[number].is_finished]:
            console.print(
                f"Warning: the code changed during this sweep, before starting jobs {', '.join(changed)}. "
                "If that affects results, run it again in a new hydra.sweep.dir.",
                style="yellow",
            )

    def _compose_config(self, overrides: Sequence[str]) -> DictConfig:
        return self.context.config_loader.load_sweep_config(self.config, list(overrides))

    def _get_defaults(self, overrides: Sequence[str]) -> dict[str, Any]:
        return (
            to_container(_remove_hydra_node(self._compose_config(overrides)))
            if self.command.name == "train"
            else {}
        )

    def _configure_job(self, number: int, config: DictConfig) -> Path:
        """Configure `config` as job `number`, as Hydra would within the job. Return its directory."""
        with open_dict(config):
            config.hydra.job.id, config.hydra.job.num = str(number), number
            config.hydra.sweep.dir = str(self.directory)
            HydraConfig.instance().set_config(copy.deepcopy(config))
            directory = self.directory / str(config.hydra.sweep.subdir)
            config.hydra.runtime.output_dir = str(directory)
        HydraConfig.instance().set_config(copy.deepcopy(config))
        return directory

    def _find_config_error(self, config: DictConfig) -> str | None:
        """A job with bad settings fails here, and not after hours in a queue."""
        directory, settings = self._configure_job(0, config), _remove_hydra_node(config)
        try:
            resolve_config(settings)
            self.command.check(settings, directory)
        except USER_ERRORS as error:
            return str(error)
        return None

    def _register_job(self, number: int, config: DictConfig, config_error: str | None) -> SweepJob:
        directory, settings = self._configure_job(number, config), _remove_hydra_node(config)
        if not config_error:
            resolve_config(settings)
        overrides = tuple(filter_overrides(config.hydra.overrides.task))
        values = to_container(settings)
        inputs = self.hasher.hash_inputs({} if config_error else values)
        job = SweepJob(
            number, self.command, config, directory, overrides, hash_settings(values), values, inputs
        )
        self.jobs[number], self.resolved[number] = job, settings
        if config_error:
            job.record("refused", config_error)
            self.failures[number] = f"refused: {config_error}"
        return job

    def _build_job_return(self, job: SweepJob) -> JobReturn:
        result = JobReturn(list(job.overrides), self.resolved[job.number], job.config, str(job.directory))
        result.status, status = JobStatus.COMPLETED, job.status
        assert status
        if status.state != "finished":
            self.failures[job.number] = f"{status.state}: {status.message.strip()}"
        else:
            try:
                result.return_value = read_optimized_metric(self.resolved[job.number], job.directory)
            except USER_ERRORS as error:
                self.failures[job.number] = f"failed: {error}"
        # A grid sweeper would stop at the first reported failure. Other sweepers need the failure.
        if job.number in self.failures and not self.is_grid:
            result.status = JobStatus.FAILED
            result.return_value = CompactHydraException(f"Job {job.number} {self.failures[job.number]}")
        return result

    def _describe_resume_command(self) -> str:
        return f"To resume, repeat the command with hydra.sweep.dir={self.directory}"


def _remove_hydra_node(config: DictConfig) -> DictConfig:
    result_config = copy.deepcopy(config)
    with open_dict(result_config):
        del result_config["hydra"]
    return result_config
