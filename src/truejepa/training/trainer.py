"""Lightning's Trainer, set up for step-based training on the fast path."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from pydantic import ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from truejepa.errors import ConfigError
from truejepa.frozen_model import FrozenModel
from truejepa.models.checkpoint import CHECKPOINT
from truejepa.models.layers import has_bfloat16
from truejepa.training.checkpoint_callback import ChecksummedCheckpointIO
from truejepa.training.hardware import Accelerator, Precision, choose_device, configure_cuda_kernels
from truejepa.training.step_setup import DataParallelStrategy, StepSetupCallback, Switch
from truejepa.training.trainer_arguments import CENTRAL_ARGUMENTS, check_trainer_arguments

DEFAULT_ARGUMENTS: dict[str, Any] = {
    "num_sanity_val_steps": 0,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
}


class TrainerSettings(FrozenModel):
    """The fields are those that truejepa reads. Any other key goes to Lightning's Trainer as it is."""

    model_config = ConfigDict(extra="allow")

    max_steps: NonNegativeInt
    accelerator: Accelerator = "auto"
    strategy: Literal["auto", "ddp"] = "auto"
    devices: PositiveInt = 1
    num_nodes: PositiveInt = 1
    precision: Literal["auto", Precision, 32] = "auto"
    compile: Switch = "auto"
    cuda_graph: Switch = "auto"
    gradient_clip_val: PositiveFloat | None = None
    val_check_interval: PositiveInt = 250
    log_every_n_steps: PositiveInt = 25
    accumulate_grad_batches: PositiveInt = 1
    fast_dev_run: bool | NonNegativeInt = False

    @model_validator(mode="after")
    def _check_extra_arguments(self) -> Self:
        check_trainer_arguments(self.model_extra or {})
        return self

    def list_central_arguments(self) -> list[str]:
        """The arguments that are set and that only central training supports."""
        changed = self.model_dump(exclude_defaults=True)
        return [f"trainer.{name}" for name in CENTRAL_ARGUMENTS if changed.get(name)]

    @property
    def chosen_precision(self) -> Precision:
        if self.precision == "auto":
            return "bf16-mixed" if has_bfloat16(choose_device(self.accelerator)) else "32-true"
        return "32-true" if self.precision == 32 else self.precision

    def get_device(self, local_rank: int) -> torch.device:
        device = choose_device(self.accelerator)
        if device.type == "cuda" and self.devices > torch.cuda.device_count():
            raise ConfigError(f"Lower trainer.devices: this machine has {torch.cuda.device_count()} GPUs.")
        return torch.device("cuda", local_rank) if device.type == "cuda" else device

    def build(
        self,
        directory: Path,
        callbacks: list[Callback],
        user_callbacks: Sequence[Callback],
        logger: Logger | None,
        cluster: ClusterEnvironment,
    ) -> Trainer:
        """Build the Trainer for a whole run on all ranks."""
        for callback in user_callbacks:
            # Lightning's default follows the logger's version, which changes with every restart.
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = str((directory / CHECKPOINT).parent.resolve())
        step_setup = StepSetupCallback(self.compile, self.cuda_graph, user_callbacks, is_segment=False)
        is_distributed = self.strategy == "ddp" or self.devices * self.num_nodes > 1
        return self._build_trainer(
            strategy=DataParallelStrategy() if is_distributed else "auto",
            devices=self.devices,
            num_nodes=self.num_nodes,
            plugins=[ChecksummedCheckpointIO(), cluster],
            callbacks=[step_setup, *user_callbacks, *callbacks],
            logger=logger or False,
            default_root_dir=directory,
            max_steps=self.max_steps,
            # Lightning counts batches here.
            val_check_interval=self.val_check_interval * self.accumulate_grad_batches,
            check_val_every_n_epoch=None,
            accumulate_grad_batches=self.accumulate_grad_batches,
            fast_dev_run=self.fast_dev_run,
        )

    def build_for_segment(self, steps: int, callbacks: list[Callback], device: torch.device) -> Trainer:
        """Build a single-device Trainer for `steps` steps, or for validation only if `steps` is 0."""
        return self._build_trainer(
            devices=[device.index] if device.type == "cuda" else 1,
            plugins=[LightningEnvironment()],
            callbacks=[StepSetupCallback(self.compile, self.cuda_graph, [], is_segment=True), *callbacks],
            logger=False,
            max_steps=steps,
            **({"limit_val_batches": 0} if steps else {}),
        )

    def validate_module(
        self, module: LightningModule, data: LightningDataModule, device: torch.device
    ) -> dict[str, float]:
        """Validate on one device and return the finite scores."""
        trainer = self.build_for_segment(0, [], device)
        trainer.validate(module, datamodule=data, verbose=False)
        return {name: value.item() for name, value in trainer.callback_metrics.items() if value.isfinite()}

    def _build_trainer(self, **arguments: Any) -> Trainer:
        configure_cuda_kernels()
        extra_arguments = dict(self.model_extra or {})
        extra_plugins = extra_arguments.pop("plugins", None) or []
        arguments["plugins"] += extra_plugins if isinstance(extra_plugins, list) else [extra_plugins]
        try:
            trainer = Trainer(
                **(DEFAULT_ARGUMENTS | extra_arguments | arguments),
                accelerator=self.get_device(0).type,
                precision=self.chosen_precision,
                gradient_clip_val=self.gradient_clip_val,
                log_every_n_steps=self.log_every_n_steps,
                use_distributed_sampler=False,
                # Otherwise Lightning adds a ModelCheckpoint of its own to a trainer that has none.
                enable_checkpointing=any(isinstance(c, Checkpoint) for c in arguments["callbacks"]),
            )
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise ConfigError(f"Bad setting under trainer or callbacks: {error}") from error
        # Lightning has no switch for its handler of TERM, which saves nothing and can hang the ranks.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        # Its ranks would also broadcast that handler's state at every step.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        return trainer
