"""Saving and resuming."""

from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from truejepa import signals
from truejepa.models.checkpoint import (
    CHECKPOINT,
    Run,
    build_run_record,
    load_checkpoint_file,
    save_checkpoint_file,
)
from truejepa.report import RESULTS, Training
from truejepa.training.hardware import get_device_name
from truejepa.training.metrics_callback import MetricsCallback, is_step_complete


class ChecksummedCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save_checkpoint_file(checkpoint, Path(path))

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        return load_checkpoint_file(Path(path))


def discard_results(directory: Path) -> None:
    """Delete the report of a resumed run, since its checkpoint is about to be replaced."""
    for name in RESULTS:
        (directory / name).unlink(missing_ok=True)


class CheckpointCallback(Checkpoint):
    """Saves after each validation and on a stop signal, with all that evaluation needs besides the data.

    Lightning runs a `Checkpoint` after all other callbacks, so their state is saved as this step left it.
    """

    def __init__(
        self,
        directory: Path,
        run: Run,
        initial_weights: dict[str, torch.Tensor],
        metrics_callback: MetricsCallback,
        frames_per_step: int,
    ) -> None:
        self.directory, self.run, self.initial_weights = directory, run, initial_weights
        self.metrics_callback, self.frames_per_step = metrics_callback, frames_per_step
        self._stop_signal, self._is_saving = 0, False

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Ranks synchronize on the CPU, since a GPU collective would wait for all queued kernels.
        self._cpu_group: Any = dist.new_group(backend="gloo") if trainer.world_size > 1 else None

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not is_step_complete(trainer, batch_idx):
            return
        if trainer.global_step == trainer.max_steps:
            # This makes Lightning validate the last step, wherever in the interval it falls.
            trainer.should_stop = True
            return
        # Every rank must stop after the same step, whichever of them the signal has reached.
        self._stop_signal = signals.get_pending_signal()
        if self._cpu_group:
            stop_signal = torch.tensor(self._stop_signal)
            dist.all_reduce(stop_signal, dist.ReduceOp.MAX, self._cpu_group)
            self._stop_signal = int(stop_signal)
        if self._stop_signal:
            self.metrics_callback.suspend(trainer, module)
            self.save(trainer)
            # A validation that is due runs first, since a resumed run would skip it.
            batch_count = trainer.global_step * trainer.accumulate_grad_batches
            if batch_count % cast(int, trainer.val_check_interval):
                self._stop(trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self.save(trainer)
        if self._stop_signal:
            self._stop(trainer)

    def save(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            discard_results(self.directory)
        self._is_saving = True
        trainer.save_checkpoint(self.directory / CHECKPOINT, weights_only=False)
        self._is_saving = False

    def _stop(self, trainer: Trainer) -> None:
        raise signals.Stopped(self._stop_signal, f" at step {trainer.global_step}, which is saved")

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        has_stopped_early = trainer.should_stop and trainer.global_step < trainer.max_steps
        training = Training(
            steps=trainer.global_step,
            frames=trainer.global_step * self.frames_per_step,
            seconds=self.metrics_callback.seconds,
            precision=str(trainer.precision),
            device=get_device_name(trainer.strategy.root_device),
            ranks=trainer.world_size,
            selection=("early_stop" if has_stopped_early else None) if self._is_saving else "callback",
        )
        checkpoint["truejepa"] = build_run_record(
            self.run, training, self.metrics_callback.curves, self.initial_weights
        )

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        record = checkpoint["truejepa"]
        self.metrics_callback.curves, self.metrics_callback.seconds = (
            record["curves"],
            record["training"]["seconds"],
        )
        self.initial_weights = record["initial_weights"]
        own_directory = (self.directory / CHECKPOINT).parent.resolve()
        is_own = Path(trainer.ckpt_path or "").parent.resolve() == own_directory
        for callback in (*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks):
            if not (state := checkpoint["callbacks"].get(callback.state_key)):
                continue
            if isinstance(callback, EarlyStopping):
                # Lightning would restore the stored setting over the configured one.
                state["patience"] = callback.patience
            elif isinstance(callback, ModelCheckpoint) and is_own and callback.dirpath == str(own_directory):
                _relocate_checkpoints(state, own_directory)


def _relocate_checkpoints(state: dict[str, Any], directory: Path) -> None:
    """If a run has moved, ModelCheckpoint would forget its best score and overwrite that file."""

    def relocate_path(path: str) -> str:
        return path and str(directory / Path(path).relative_to(state["dirpath"]))

    state |= {key: relocate_path(state[key]) for key in ("best_model_path", "kth_best_model_path")}
    state["best_k_models"] = {relocate_path(path): score for path, score in state["best_k_models"].items()}
    state["dirpath"] = str(directory)
