"""Which of Lightning's Trainer arguments and callbacks a run can take, and why it refuses the others."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch import callbacks as lightning_callbacks

from truejepa.errors import ConfigError

NO_EPOCHS = "a batch is drawn by its step number, so training has no epochs"
REFUSED_ARGUMENTS = {
    "max_epochs": f"{NO_EPOCHS}. Set trainer.max_steps",
    "min_epochs": f"{NO_EPOCHS}. Set trainer.max_steps",
    "limit_train_batches": f"{NO_EPOCHS}. Set trainer.max_steps",
    "check_val_every_n_epoch": f"{NO_EPOCHS}. Set trainer.val_check_interval",
    "reload_dataloaders_every_n_epochs": f"{NO_EPOCHS}. Remove it",
    "overfit_batches": f"{NO_EPOCHS} in which to repeat batches. Give a data.source of a few episodes",
    "min_steps": "a checkpoint does not hold a deferred stop, so a resumed run would differ. Remove it",
    "use_distributed_sampler": "ranks already share one global batch, without padding. Remove it",
    "enable_checkpointing": "resuming and evaluation need checkpoints/last.ckpt. Remove it",
    "barebones": "it turns off the checkpoints and the validation metrics. Remove it",
    "model_registry": "it replaces the checkpoints that resuming needs. Use `truejepa export`",
    "logger": "the logger is a config group. Set logger=",
    "callbacks": "the callbacks are a config group. Set callbacks=",
    "default_root_dir": "Hydra chooses the run's directory. Set hydra.run.dir",
}
# Their effect lasts for one fit, or they change the step count, and other protocols make many fits.
CENTRAL_ARGUMENTS = "fast_dev_run", "max_time", "accumulate_grad_batches"
# They only observe, so it does not matter to them that a replayed step runs no hooks of its own.
PASSIVE_CALLBACKS = (
    lightning_callbacks.DeviceStatsMonitor,
    lightning_callbacks.EarlyStopping,
    lightning_callbacks.LearningRateMonitor,
    lightning_callbacks.ModelCheckpoint,
    lightning_callbacks.ModelSummary,
    lightning_callbacks.ProgressBar,
    lightning_callbacks.Timer,
)
EPOCH_CALLBACKS = (
    lightning_callbacks.BatchSizeFinder,
    lightning_callbacks.GradientAccumulationScheduler,
    lightning_callbacks.LearningRateFinder,
    lightning_callbacks.StochasticWeightAveraging,
)


def check_trainer_arguments(arguments: Mapping[str, Any]) -> None:
    known_names = inspect.signature(Trainer).parameters
    for name in arguments:
        if name in REFUSED_ARGUMENTS:
            raise ConfigError(f"trainer.{name} is not supported: {REFUSED_ARGUMENTS[name]}.")
        if name not in known_names:
            matches = difflib.get_close_matches(name, known_names, n=1)
            remedy = (
                f"Did you mean trainer.{matches[0]}?"
                if matches
                else "Give an argument of Lightning's Trainer."
            )
            raise ConfigError(f"Unknown setting trainer.{name}. {remedy}")
    if arguments.get("limit_val_batches", 1) == 0:
        raise ConfigError(
            "trainer.limit_val_batches=0 would also skip every checkpoint. Set it to 1 or more."
        )


def check_callbacks(callbacks: Mapping[str, Any]) -> None:
    for name, callback in callbacks.items():
        if not isinstance(callback, Callback):
            raise ConfigError(f"callbacks.{name} is not a Lightning callback. Give it the `_target_` of one.")
        if isinstance(callback, EPOCH_CALLBACKS):
            raise ConfigError(
                f"callbacks.{name} works by epochs or reruns the loop, which breaks exact resume. Remove it."
            )
        if isinstance(callback, lightning_callbacks.ModelCheckpoint):
            if callback.save_weights_only:
                raise ConfigError(
                    f"eval.py needs a whole checkpoint. Remove callbacks.{name}.save_weights_only."
                )
            if callback.save_last or callback.filename == "last":
                raise ConfigError(
                    f"Every run saves last.ckpt itself. Remove that file from callbacks.{name}."
                )


def check_monitors(callbacks: Iterable[Callback], metric_names: Iterable[str]) -> None:
    """Lightning would report a wrong name only at the first validation."""
    for callback in callbacks:
        monitor = getattr(callback, "monitor", None)
        if isinstance(monitor, str) and monitor.startswith(("val/", "loss/")) and monitor not in metric_names:
            raise ConfigError(
                f"{type(callback).__name__} monitors {monitor}, which validation does not give on this data. "
                f"Set its monitor to one of {', '.join(metric_names)}, with the matching mode."
            )
