"""`logger=wandb`: one W&B run for each job, from its first step to its report."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from truejepa import signals
from truejepa.models.checkpoint import Curves, iterate_by_step
from truejepa.redaction import PathRedactor
from truejepa.reporting.tracking import RUN_ID, STEP, Destination

if TYPE_CHECKING:
    from wandb import Run


class WandbTracker(Logger):
    """Lightning's WandbLogger never ends its run, and keeps no id from one start to the next."""

    def __init__(self, save_dir: str, name: str, recipe: str, job_type: str, **destination: Any) -> None:
        self.directory, self.run_name, self.recipe = Path(save_dir), str(name), recipe
        self.job_type = job_type
        self.destination = Destination(**destination)
        self.started: Run | None = None

    @property
    def name(self) -> str:
        return self.destination.project

    @property
    def version(self) -> str:
        return self.run_name

    @property
    def run(self) -> "Run":
        """Starts on first use, so a job that is rejected does not touch its directory's existing W&B run."""
        self.started = self.started or self.destination.start(self.directory, self.run_name, self.job_type)
        return self.started

    @rank_zero_only
    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        params = PathRedactor(params).redact(params)
        self.run.config.update({**params, "recipe": self.recipe}, allow_val_change=True)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # W&B's own step must increase, and a job that resumes after a crash repeats some of ours.
        with _ignore_errors_on_stop():
            self.run.log({**metrics, STEP: step})

    def log_earlier_curves(self, curves: Curves) -> None:
        """Log the curves of a model that was trained under another logger."""
        if not (self.directory / RUN_ID).exists():
            for step, values in iterate_by_step(curves):
                self.log_metrics(values, step)


@contextmanager
def finish_on_exit(logger: Logger | None) -> Iterator[None]:
    """A W&B run ends with its job, as failed unless the job is done."""
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        if isinstance(logger, WandbTracker) and logger.started:
            import wandb

            with _ignore_errors_on_stop():
                # This would wait for the helper process, which a stop may have ended.
                if not signals.get_pending_signal():
                    logger.started.finish(exit_code)
                wandb.teardown(exit_code)


@contextmanager
def _ignore_errors_on_stop() -> Iterator[None]:
    """Slurm's TERM ends W&B's helper process too, which must not keep a job from saving."""
    try:
        yield
    except Exception:
        if not signals.get_pending_signal():
            raise
