"""Records learning curves and training time, and stops on a non-finite loss."""

import math
import time
from collections.abc import Mapping
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from truejepa.errors import TrainingError
from truejepa.models.checkpoint import Curves


class MetricsCallback(Callback):
    """Losses add up on the device and are read once per logging interval, so a step never waits for them."""

    def __init__(self, interval: int, weights: Mapping[str, float]) -> None:
        self.interval, self.weights = interval, weights
        self.curves: Curves = {}
        self.seconds = 0.0
        self._pending: list[dict[str, torch.Tensor]] = []
        self._started: float | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._pending = [
            {name: loss.to(module.device) for name, loss in step.items()} for step in self._pending
        ]
        self._started = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._started = self._started or time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning has divided the loss by the number of batches that a step accumulates.
        total, batch_count = outputs["loss"].detach(), trainer.accumulate_grad_batches
        self._pending.append(
            {**outputs["terms"], "total": total if batch_count == 1 else batch_count * total}
        )
        if is_step_complete(trainer, batch_idx) and trainer.global_step % self.interval == 0:
            self._read_losses(trainer)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._pause(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        scores = {
            name: value.item() for name, value in trainer.callback_metrics.items() if name.startswith("val/")
        }
        if not math.isfinite(scores["val/latent_std_pooled"]):
            raise _build_divergence_error("The latents", trainer)
        self._record(trainer, {name: value for name, value in scores.items() if math.isfinite(value)})
        for logger in trainer.loggers:
            logger.save()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._pause(trainer, module)

    def suspend(self, trainer: Trainer, module: LightningModule) -> None:
        """Prepare a save between logging steps.

        Pending losses are checkpointed, so the curves are continuous.
        """
        self._pending = [
            {name: trainer.strategy.reduce(loss.clone()) for name, loss in step.items()}
            for step in self._pending
        ]
        self._stop_clock(trainer, module)

    @property
    def state_key(self) -> str:
        """The key of this callback's state in stored checkpoints."""
        return "Journal"

    def state_dict(self) -> dict[str, Any]:
        return {"pending": self._pending} if self._pending else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._pending = state_dict["pending"]

    def _pause(self, trainer: Trainer, module: LightningModule) -> None:
        self._read_losses(trainer)
        self._stop_clock(trainer, module)

    def _stop_clock(self, trainer: Trainer, module: LightningModule) -> None:
        """Runs before every checkpoint save, so that a diverged model is never saved."""
        if self._started is not None:
            self.seconds += time.perf_counter() - self._started
        self._started = None
        if not torch.stack([parameter.isfinite().all() for parameter in module.parameters()]).all():
            raise _build_divergence_error("The weights", trainer)

    def _read_losses(self, trainer: Trainer) -> None:
        if not self._pending:
            return
        names = list(self._pending[0])
        means = torch.stack([torch.stack([step[name] for step in self._pending]).mean() for name in names])
        self._pending.clear()
        # All ranks read the same means, so they all stop together.
        losses = dict(zip(names, trainer.strategy.reduce(means).tolist(), strict=True))
        for name, value in losses.items():
            if not math.isfinite(value):
                raise _build_divergence_error(f"The {name} loss", trainer)
        total = losses["total"] or 1
        fractions = {f"share/{name}": weight * losses[name] / total for name, weight in self.weights.items()}
        self._record(trainer, {f"loss/{name}": value for name, value in losses.items()} | fractions)

    def _record(self, trainer: Trainer, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.curves.setdefault(name, {})[trainer.global_step] = value
        for logger in trainer.loggers:
            logger.log_metrics(values, step=trainer.global_step)


def is_step_complete(trainer: Trainer, batch_idx: int) -> bool:
    """False after a batch whose gradient is only accumulated."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0


def _build_divergence_error(subject: str, trainer: Trainer) -> TrainingError:
    return TrainingError(
        f"{subject} became non-finite by step {trainer.global_step}. Training has stopped, and no checkpoint "
        "was overwritten. Lower optimizer.lr or the loss weights, and start a new run."
    )
