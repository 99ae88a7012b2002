"""A sweep on this machine."""

import multiprocessing
import os
import sys
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import numpy as np
import torch

from truejepa import signals
from truejepa.cli.sweeps.job import SweepJob
from truejepa.cli.sweeps.launcher import SweepLauncher
from truejepa.errors import ConfigError
from truejepa.progress import console

OUTPUT_LOG = "output.log"
# The system frameworks that PyTorch loads on macOS are not safe to use after a fork.
CONTEXT = (
    multiprocessing.get_context("forkserver")
    if sys.platform == "linux"
    else multiprocessing.get_context("spawn")
)


class LocalLauncher(SweepLauncher):
    def __init__(self, parallel: int) -> None:
        self.parallel = parallel

    def run(self, jobs: list[SweepJob]) -> None:
        if not isinstance(self.parallel, int) or self.parallel < 1:
            raise ConfigError(f"Make hydra.launcher.parallel a positive integer, not {self.parallel!r}.")
        gpus_by_slot, waiting = self._assign_gpus(jobs), list(jobs)
        multiprocessing.set_forkserver_preload(["truejepa.cli.sweeps.forkserver"])
        running: dict[int, tuple[SweepJob, BaseProcess]] = {}

        def terminate_jobs() -> None:
            for _, process in running.values():
                process.terminate()

        with signals.defer_signals(then=terminate_jobs):
            while running or (waiting and not signals.get_pending_signal()):
                while waiting and len(running) < self.parallel and not signals.get_pending_signal():
                    slot, job = min({*range(self.parallel)} - running.keys()), waiting.pop(0)
                    position = f"{len(jobs) - len(waiting)} of {len(jobs)}"
                    console.print(f"\nJob {job.number}, {position}: {self.describe_job(job)}")
                    job.record("queued")
                    arguments = job, self.parallel, gpus_by_slot[slot] if gpus_by_slot else None
                    process = CONTEXT.Process(target=_run_worker, args=arguments)
                    with signals.block_signals_in_children():
                        process.start()
                        running[slot] = job, process
                wait([process.sentinel for _, process in running.values()], timeout=1)
                for slot in [slot for slot, (_, process) in running.items() if not process.is_alive()]:
                    self._record_exit(*running.pop(slot))
            if signals.get_pending_signal():
                raise signals.Stopped(signals.get_pending_signal())

    def _record_exit(self, job: SweepJob, process: BaseProcess) -> None:
        if (status := job.status) and status.state == "queued":
            job.record(
                "failed", f"Its process ended with code {process.exitcode}. -9 is often a lack of memory."
            )
        if self.parallel > 1 and (status := job.status):
            console.print(f"Job {job.number} {status.state}. It wrote {job.directory / OUTPUT_LOG}")

    def _assign_gpus(self, jobs: list[SweepJob]) -> list[str]:
        """Jobs that run together get GPUs of their own where there are enough, and otherwise share them."""
        if self.parallel == 1 or not (count := torch.cuda.device_count()):
            return []
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        gpus_per_job = min(count, max((self.resolved[job.number].trainer.devices for job in jobs), default=1))
        return [
            ",".join(gpus[(slot * gpus_per_job + i) % count] for i in range(gpus_per_job))
            for slot in range(self.parallel)
        ]


def _run_worker(job: SweepJob, parallel: int, gpus: str | None) -> None:
    # A fork copies the server's generator state, which would give every job the same unseeded draws.
    np.random.seed()
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    if parallel > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // parallel))
        with (job.directory / OUTPUT_LOG).open("a") as log:
            for stream in sys.stdout, sys.stderr:
                os.dup2(log.fileno(), stream.fileno())
    with signals.defer_signals():
        try:
            job.run()
        except signals.Stopped as stop:
            console.print(f"Job {job.number} stopped{stop.detail}.")
            sys.exit(1)
