"""Central training: one model on all the training episodes of one source."""

from contextlib import nullcontext

from lightning.pytorch.plugins.environments import ClusterEnvironment

from truejepa import signals
from truejepa.errors import ConfigError
from truejepa.models.checkpoint import Checkpoint
from truejepa.progress import console
from truejepa.protocols.experiment_config import ExperimentConfig, list_inactive_keys
from truejepa.protocols.fine_tuning import load_initial_weights
from truejepa.protocols.session import TrainingSession
from truejepa.training.resume import find_resume_point, has_stopped_early


def train_central(
    job: ExperimentConfig, cluster: ClusterEnvironment, may_change: tuple[str, ...] = ()
) -> None:
    """Train, or resume, and save the result to `job.checkpoint`."""
    if (size := job.data.batch_size) % (world_size := cluster.world_size()):
        raise ConfigError(
            f"data.batch_size={size} is global, so make it a multiple of the {world_size} ranks."
        )
    source_checkpoint = Checkpoint(job.init_from) if job.init_from else None
    # A rank that exited now would block the others, so several ranks stop together after a step.
    with signals.raise_on_signal() if world_size == 1 else nullcontext():
        data = job.load_data()
    session = TrainingSession(job, data, job.trainer.get_device(cluster.local_rank()))
    run, is_first = job.build_run_metadata(data, earlier=source_checkpoint), cluster.global_rank() == 0
    if source_checkpoint:
        load_initial_weights(source_checkpoint, session.model, session.objective)
    start, start_step, max_steps = None, 0, job.trainer.max_steps
    if saves := not job.trainer.fast_dev_run:
        ignored_keys = *list_inactive_keys(session.objective), *may_change
        start, start_step = find_resume_point(job.checkpoint, job.ckpt_path, run, ignored_keys)
    if is_first:
        job.print_run_summary(data, session.model, session.objective)
        if start:
            console.print(f"Resuming from step {start_step:,} of {start}.")
    if start == job.checkpoint and (start_step == max_steps or has_stopped_early(job.checkpoint, run)):
        return
    session.fit_run(run, cluster, start, start_step)
    if is_first and saves and session.steps < max_steps:
        console.print(f"Stopped early, at step {session.steps:,} of {max_steps:,}.")
