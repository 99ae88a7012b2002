"""Progress of training: a line after each validation, and a bar between them."""

from collections.abc import Generator, Mapping
from typing import Any

from lightning import Callback, LightningModule, Trainer

from truejepa.progress import console, track
from truejepa.training.metrics_callback import MetricsCallback

COLUMNS = {
    "loss/total": "loss {:.4f}",
    "val/state_probe_r2": "R² {:.4f}",
    "val/latent_std_pooled": "latent std {:.3f}",
    "val/skill_vs_identity": "skill {:.3f}",
    "val/contact_mse": "contact MSE {:.1f}",
    "val/mask_iou": "IoU {:.3f}",
}


def print_metrics(label: str, metrics: Mapping[str, float], columns: Mapping[str, str]) -> None:
    shown = [text.format(metrics[name]) for name, text in columns.items() if name in metrics]
    console.print("  ".join([label, *shown]))


class TrainingProgressBar(Callback):
    def __init__(self, metrics_callback: MetricsCallback) -> None:
        self.metrics_callback = metrics_callback
        self._steps: Generator[int] | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero:
            steps = range(trainer.global_step, trainer.max_steps)
            self._steps = track(steps, "Training steps", len(steps))

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._steps and batch_idx % trainer.accumulate_grad_batches == 0:
            next(self._steps)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero and not trainer.sanity_checking:
            step, curves = trainer.global_step, self.metrics_callback.curves
            metrics = {name: curve[step] for name, curve in curves.items() if step in curve}
            print_metrics(f"step {step:>{len(str(trainer.max_steps))}}/{trainer.max_steps}", metrics, COLUMNS)

    def on_train_end(self, *_: Any) -> None:
        if self._steps:
            self._steps.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
