"""A sweep on Slurm, through submitit: one job array for each size of job."""

import os
import pickle
import re
import shutil
import subprocess
import time
from collections import Counter
from typing import Any
from unittest.mock import patch

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from truejepa import signals
from truejepa.cli.config import to_container
from truejepa.cli.sweeps.job import SweepJob
from truejepa.cli.sweeps.launcher import SweepLauncher
from truejepa.cli.sweeps.slurm_task import SlurmTask
from truejepa.errors import ConfigError
from truejepa.progress import console

ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
MAX_POLL_INTERVAL = 30
NO_RESPONSE_MESSAGE = "squeue does not answer, and is asked again"
JOB_VARIABLE = re.compile(r"SLURM_(?!CONF).*|SRUN_.*|MASTER_(ADDR|PORT)|(LOCAL_|NODE_)?(RANK|WORLD_SIZE)")
GPU_KEYS = "gpus_per_node", "gpus_per_task", "gres"


class SlurmLauncher(SweepLauncher):
    def __init__(self, **_: Any) -> None:
        """The settings are read from each job's own config, since they follow its trainer."""

    def run(self, jobs: list[SweepJob]) -> None:
        requests = {job: self._build_request(job) for job in jobs}
        if not shutil.which("sbatch"):
            raise ConfigError("sbatch is not on this machine. Run on a login node, or drop hydra/launcher.")
        with signals.defer_signals():
            queue = _read_queue(check=True) or {}
            live = {name for name, state in queue.items() if state not in ENDED}
            unqueued = [job for job in jobs if self._get_slurm_job(job) not in live]
            for job in set(jobs) - set(unqueued):
                if (status := job.status) and status.settings_sha256 != job.settings_sha256:
                    raise ConfigError(
                        f"Job {job.number} is in the queue with other settings. Wait for it, or stop it with "
                        f"`scancel {self._get_slurm_job(job)}`."
                    )
            if len(unqueued) < len(jobs):
                console.print(f"{len(jobs) - len(unqueued)} are in the queue already.")
            for request in {repr(requests[job]): requests[job] for job in unqueued}.values():
                self._submit([job for job in unqueued if requests[job] == request], dict(request))
            try:
                with signals.raise_on_signal():
                    self._wait(jobs)
            except signals.Stopped as stop:
                arrays = " ".join(dict.fromkeys(self._get_slurm_job(job).partition("_")[0] for job in jobs))
                detail = f". The jobs stay in the queue; `scancel {arrays}` stops them"
                raise signals.Stopped(stop.number, detail) from None

    def _get_slurm_job(self, job: SweepJob) -> str:
        return self.sweep_index.entries[job.number].slurm_job or ""

    def _build_request(self, job: SweepJob) -> dict[str, Any]:
        parameters, trainer = (
            to_container(job.config.hydra.launcher, resolve=True),
            self.resolved[job.number].trainer,
        )
        # Evaluation is one process.
        devices, nodes = (trainer.devices, trainer.num_nodes) if self.command.name == "train" else (1, 1)
        if (parameters["tasks_per_node"], parameters["nodes"]) != (devices, nodes):
            raise ConfigError(
                f"Slurm would start {parameters['tasks_per_node']} tasks on each of "
                f"{parameters['nodes']} nodes, "
                f"for a job of {devices} on each of {nodes}. Set trainer.devices and trainer.num_nodes, "
                "which hydra.launcher.tasks_per_node and hydra.launcher.nodes follow. Nothing was submitted."
            )
        if not parameters["use_srun"] and devices * nodes > 1:
            raise ConfigError(
                f"hydra.launcher.use_srun=false starts one task, but the job has {devices * nodes} ranks. "
                "Remove that setting."
            )
        if parameters["gpus_per_task"] and devices > 1:
            raise ConfigError("Ranks must see all of their node's GPUs. Use hydra.launcher.gpus_per_node.")
        if trainer.accelerator in ("cuda", "gpu") and not any(parameters[key] for key in GPU_KEYS):
            parameters["gpus_per_node"] = devices
        # A warning that came sooner would leave a short job no time, and submitit would not count it.
        parameters["signal_delay_s"] = min(parameters["signal_delay_s"], parameters["timeout_min"] * 10)
        parameters["additional_parameters"] = {"requeue": True} | parameters["additional_parameters"]
        return parameters

    def _submit(self, jobs: list[SweepJob], parameters: dict[str, Any]) -> None:
        executor = submitit.AutoExecutor(
            parameters.pop("submitit_folder"),
            "slurm",
            slurm_max_num_timeout=parameters.pop("max_num_timeout"),
            slurm_python=parameters.pop("python"),
        )
        # One failed rank ends its job. The first rank evaluates long after the others have exited.
        srun = ["--kill-on-bad-exit=1", "--wait=0"]
        if parameters["cpus_per_task"]:
            srun.append(f"--cpus-per-task={parameters['cpus_per_task']}")
        srun += parameters.pop("srun_args") or []
        set_parameters = {
            key: value for key, value in parameters.items() if value is not None and key != "_target_"
        }
        executor.update_parameters(
            slurm_srun_args=srun, **{f"slurm_{key}": v for key, v in set_parameters.items()}
        )
        for job in jobs:
            job.record("queued")
        try:
            with patch.dict(os.environ, _build_submission_environment(), clear=True), executor.batch():
                submitted = [executor.submit(SlurmTask(pickle.dumps(job))) for job in jobs]
        except (FailedJobError, FailedSubmissionError) as error:
            raise ConfigError(f"Slurm refused the jobs. Change hydra.launcher.\n{error}") from error
        for job, slurm_job in zip(jobs, submitted, strict=True):
            self.sweep_index.record_submission(job.number, slurm_job.job_id)
            console.print(f"Job {job.number} is Slurm's {slurm_job.job_id}: {self.describe_job(job)}")
        self.sweep_index.save()
        gpus = (
            ""
            if any(parameters[key] for key in GPU_KEYS)
            else ", and no GPU without trainer.accelerator=cuda"
        )
        console.print(f"Each has {parameters['nodes']} × {parameters['tasks_per_node']} tasks{gpus}.")
        console.print(f"Their logs: {submitted[0].paths.folder.parent}")

    def _wait(self, jobs: list[SweepJob]) -> None:
        """submitit would ask sacct, which some clusters lack, and wait for ever on a cancelled job."""
        waiting, poll_interval, previous_line = list(jobs), 1.0, ""
        while waiting:
            time.sleep(poll_interval)
            poll_interval = min(poll_interval * 1.05, MAX_POLL_INTERVAL)
            line = NO_RESPONSE_MESSAGE
            if (queue := _read_queue(check=False)) is not None:
                states = {job: queue.get(self._get_slurm_job(job), "COMPLETED") for job in waiting}
                waiting = [job for job in waiting if states[job] not in ENDED]
                for job in states.keys() - waiting:
                    self._record_exit(job, queue.get(self._get_slurm_job(job), "gone"))
                counts = Counter(states[job].lower() for job in waiting)
                counts += Counter(ended=len(jobs) - len(waiting))
                line = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
            if line != previous_line:
                console.print(f"Slurm: {line}")
                previous_line = line

    def _record_exit(self, job: SweepJob, state: str) -> None:
        status = job.status
        assert status
        if status.state in ("queued", "stopped"):
            is_stop = state in ("CANCELLED", "PREEMPTED", "TIMEOUT") or status.state == "stopped"
            message = f"Slurm's job {self._get_slurm_job(job)} is {state}. {status.message}"
            job.record("stopped" if is_stop else "failed", message.strip())


def _read_queue(*, check: bool) -> dict[str, str] | None:
    """The state of each of the user's jobs. None if the controller is too busy to answer."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--states=all", "--format=%i %T"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode and check:
        raise ConfigError(f"Slurm does not answer: {result.stderr.strip()}. Try again when it does.")
    return None if result.returncode else dict(line.split() for line in result.stdout.splitlines())


def _build_submission_environment() -> dict[str, str]:
    """A sweep launched from within a job must not pass that job's tasks and nodes on to its own.

    submitit's `clean_env` would also drop SLURM_CONF and the user's SBATCH_ settings.
    """
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    return {name: value for name, value in os.environ.items() if not JOB_VARIABLE.fullmatch(name)}
