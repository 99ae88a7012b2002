"""Starting the ranks of one job.

Lightning's own launcher starts ranks by running the command again, which in a sweep would run the
whole sweep again. Here each job starts its ranks as fresh processes and waits for them.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from truejepa import signals
from truejepa.errors import ConfigError, TrainingError, TrueJepaError

Work = Callable[..., None]


class _LocalEnvironment(LightningEnvironment):
    """Ranks that were started here, and that share this machine's cores."""

    def __init__(self, rank: int, world_size: int) -> None:
        super().__init__()
        self.set_global_rank(rank)
        self.set_world_size(world_size)


def is_first_rank() -> bool:
    launcher = _detect_external_launcher()
    return launcher is None or launcher.global_rank() == 0


def launch_ranks(work: Work, arguments: tuple[Any, ...], devices: int, num_nodes: int) -> None:
    """Call `work(cluster, *arguments)` on every rank."""
    if launcher := _detect_external_launcher():
        if launcher.world_size() != devices * num_nodes:
            raise ConfigError(
                f"{launcher.world_size()} processes were launched, but trainer.devices × trainer.num_nodes "
                f"is {devices * num_nodes}. Make them equal."
            )
        work(launcher, *arguments)
    elif num_nodes > 1:
        raise ConfigError(
            "Start a job on several nodes with -m hydra/launcher=slurm, or with srun or torchrun, "
            "one task for each device."
        )
    elif devices == 1:
        work(_LocalEnvironment(0, 1), *arguments)
    else:
        _spawn_ranks(work, arguments, devices)


@contextmanager
def manage_process_group(cluster: ClusterEnvironment) -> Iterator[None]:
    """Scope the process group. On exit it is destroyed and the thread count is restored."""
    threads = torch.get_num_threads()
    if isinstance(cluster, _LocalEnvironment) and cluster.world_size() > 1:
        torch.set_num_threads(max(1, threads // cluster.world_size()))
    if cluster.world_size() > 1:
        # Without this, Lightning would divide all of the machine's cores, whatever else runs on it.
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
    if dist.is_initialized():
        dist.destroy_process_group()


def _detect_external_launcher() -> ClusterEnvironment | None:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    # Only tasks of srun have a step id. A batch script is one process, whatever it has been allotted.
    if "SLURM_STEP_ID" in os.environ and SLURMEnvironment.detect() and int(os.environ["SLURM_NTASKS"]) > 1:
        # Lightning requires this variable, which a plain `srun -n` does not set.
        tasks_per_node = int(os.environ["SLURM_NTASKS"]) // int(os.environ["SLURM_STEP_NUM_NODES"])
        os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(tasks_per_node))
        return SLURMEnvironment(auto_requeue=False)
    return None


def _spawn_ranks(work: Work, arguments: tuple[Any, ...], world_size: int) -> None:
    errors = mp.get_context("spawn").SimpleQueue()
    shared = work, arguments, world_size, find_free_network_port(), torch.get_num_threads(), errors
    with signals.block_signals_in_children():
        process_context = mp.spawn(_run_rank, shared, world_size, join=False)

    def forward_signal() -> None:
        # Signalling one rank is enough, since all ranks stop if any has a pending signal.
        with suppress(ProcessLookupError):
            os.kill(process_context.pids()[0], signal.SIGTERM)

    try:
        with signals.defer_signals(then=forward_signal):
            if signals.get_pending_signal():
                forward_signal()
            # When a rank fails, the grace period lets rank 0 close its logs.
            while not process_context.join(grace_period=5):
                pass
    except (mp.ProcessExitedException, mp.ProcessRaisedException) as failure:
        # When one rank stops, the others fail too. The first one's own message is the cause.
        error = TrainingError(f"A rank failed: {failure}") if errors.empty() else errors.get()
        if isinstance(error, signals.Stopped):
            error.number = signals.get_pending_signal() or error.number
        raise error from None


def _run_rank(
    rank: int,
    work: Work,
    arguments: tuple[Any, ...],
    world_size: int,
    port: int,
    threads: int,
    errors: SimpleQueue,
) -> None:
    os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(threads)
    # Loader workers would inherit "spawn", and each would spend seconds on imports.
    mp.set_start_method(None, force=True)
    with signals.defer_signals():
        try:
            work(_LocalEnvironment(rank, world_size), *arguments)
        except (TrueJepaError, OSError, signals.Stopped) as error:
            # After a stop, rank 0 still closes its logs. A non-zero exit of another rank would terminate it.
            reports_error = rank == 0 or not isinstance(error, signals.Stopped)
            if reports_error:
                errors.put(error)
            # Exit immediately: an orderly exit would wait for ranks that are waiting for this one.
            os._exit(1 if reports_error else 0)
