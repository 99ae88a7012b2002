"""How a fit runs its steps: eagerly, compiled, as a CUDA graph, or both."""

import time
from collections.abc import Sequence
from typing import Any, Literal

import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from truejepa.data.datamodule import DataSettings
from truejepa.errors import ConfigError
from truejepa.models.world_model import WorldModel
from truejepa.progress import console
from truejepa.training.fused_step import FusedStep
from truejepa.training.module import WorldModelModule
from truejepa.training.trainer_arguments import PASSIVE_CALLBACKS, check_monitors

Switch = bool | Literal["auto"]

# What compilation costs, and what it saves on top of a CUDA graph. Rounded from docs/speed.md.
COMPILATION_SECONDS = 60
SECONDS_SAVED_PER_STEP, SECONDS_SAVED_PER_ACTIVATION = 4e-4, 6e-11


class StepSetupCallback(Callback):
    """Chooses the step's implementation, and warms it up before the training clock starts."""

    def __init__(
        self, compile: Switch, cuda_graph: Switch, user_callbacks: Sequence[Callback], *, is_segment: bool
    ) -> None:
        """A segment is one of many short fits in a run. It is warmed up only to compile."""
        self.is_segment, self.user_callbacks = is_segment, user_callbacks
        self.compile, self.cuda_graph = compile, cuda_graph

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        assert isinstance(module, WorldModelModule)
        if stage != "fit":
            return
        is_cuda = trainer.strategy.root_device.type == "cuda"
        if self.cuda_graph is True and not is_cuda:
            raise ConfigError("trainer.cuda_graph=true needs a CUDA device. Set trainer.cuda_graph=auto.")
        # "auto" selects only what has run on a GPU: one rank, and no compilation of segments or of a part.
        is_single_gpu, eager_reason = (
            is_cuda and trainer.world_size == 1,
            self._find_eager_reason(trainer, module),
        )
        captures = is_single_gpu if self.cuda_graph == "auto" else self.cuda_graph
        compiles = self.compile is True
        if self.compile == "auto" and is_single_gpu and not self.is_segment and not eager_reason:
            compiles = is_worth_compiling(module.model, trainer.datamodule.settings, trainer.max_steps)  # type: ignore[attr-defined]
        self._needs_warm_up = compiles or not self.is_segment
        if not (compiles or captures):
            return
        if not eager_reason:
            module.fused_step = FusedStep(
                trainer, module.compute_losses, compiles=compiles, captures=captures
            )
            return
        if compiles:
            module.compile_encoder()
        if trainer.is_global_zero and not module.step:
            console.print(f"The step runs eagerly, which is slower, because {eager_reason}.")

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, WorldModelModule)
        check_monitors(self.user_callbacks, [f"val/{name}" for name in module.scores])

    def _find_eager_reason(self, trainer: Trainer, module: WorldModelModule) -> str | None:
        if terms := module.objective.eager_terms:
            return (
                f"loss.{terms[0]} is not capturable. "
                "If its forward is a function of tensors alone, set `capturable = True` in its class"
            )
        for callback in self.user_callbacks:
            if not isinstance(callback, PASSIVE_CALLBACKS) and not getattr(callback, "capturable", False):
                return (
                    f"{type(callback).__name__} may act within a step. If it only observes between steps, "
                    "set `capturable = True` in its class"
                )
        settings = {
            "trainer.accumulate_grad_batches": trainer.accumulate_grad_batches > 1,
            "trainer.detect_anomaly": trainer._detect_anomaly,
            "optimizer.algorithm": module.optimizer_settings.algorithm is not None,
        }
        return next((f"{key} is set" for key, is_set in settings.items() if is_set), None)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """One forward and backward pass that changes no weight.

        Compilation happens in it. DDP also rebuilds its gradient buckets after its first pass, which alters
        the order of their sums: without this, the first step after a resume would round differently.
        """
        assert isinstance(module, WorldModelModule)
        if not self._needs_warm_up:
            return
        loader: Any = trainer.train_dataloader
        batch, started = next(iter(loader)).to(module.device), time.perf_counter()
        if module.fused_step:
            is_announced = module.fused_step.compiles and trainer.is_global_zero and not self.is_segment
            if is_announced:
                console.print("Compiling the training step, which can take minutes.")
            module.fused_step.compute_gradients(batch, module.sample_noise(batch, 0))
            if is_announced:
                console.print(f"Compiled in {time.perf_counter() - started:.1f} s.")
        else:
            outputs: Any = trainer.strategy.training_step(batch, 0)
            outputs["loss"].backward()
        module.zero_grad()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Frees the graph's memory. NCCL also cannot shut down while a graph holds its collectives."""
        assert isinstance(module, WorldModelModule)
        module.fused_step = None


def is_worth_compiling(model: WorldModel, data: DataSettings, step_count: int) -> bool:
    """Estimated from sizes and not from a timing, so that a resumed run makes the same choice."""
    architecture = model.architecture
    token_count = data.frames_per_step // architecture.num_frames * model.encoder.num_tokens
    activation_count = token_count * architecture.latent_dim * architecture.depth
    seconds_saved = step_count * (SECONDS_SAVED_PER_STEP + SECONDS_SAVED_PER_ACTIVATION * activation_count)
    return seconds_saved > COMPILATION_SECONDS


class DataParallelStrategy(DDPStrategy):
    """DDP for the eager step. A fused step averages its own gradients, so its module is not wrapped."""

    def configure_ddp(self) -> None:
        module = self.lightning_module
        assert isinstance(module, WorldModelModule)
        if module.fused_step:
            for tensor in module.state_dict().values():
                dist.broadcast(tensor, src=0)
            return
        # Lightning would build this on a side stream, and every backward pass would then cross streams.
        # Buffers are constants here, so there is no need to send them at each step.
        self.model = DistributedDataParallel(
            module, self.determine_ddp_device_ids(), broadcast_buffers=False, gradient_as_bucket_view=True
        )
