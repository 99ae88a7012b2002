"""Losses, backward pass and update as one function of tensors, to compile and to replay as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from truejepa.cuda_graphs import CudaGraph

LossFunction = Callable[..., tuple[Tensor, dict[str, Tensor]]]

# One process may train many models, as a benchmark does, and each is compiled once.
MAX_COMPILATIONS = 256


class FusedStep:
    def __init__(
        self, trainer: Trainer, compute_losses: LossFunction, *, compiles: bool, captures: bool
    ) -> None:
        self.trainer, self.compiles = trainer, compiles
        self._compute_losses = _compile_losses(compute_losses) if compiles else compute_losses
        self._graph = CudaGraph() if captures else None
        self._learning_rates: list[Tensor] = []

    def __call__(self, *inputs: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """Take one step. Returns the total loss and each term, without gradients."""
        groups, device = self.trainer.optimizers[0].param_groups, self.trainer.strategy.root_device
        self._learning_rates = self._learning_rates or [torch.zeros((), device=device) for _ in groups]
        for rate, group in zip(self._learning_rates, groups, strict=True):
            rate.fill_(group["lr"])
        # Lightning's autocast surrounds this call, and must not reach the backward pass or the update.
        with torch.autocast(device.type, enabled=False):
            total, *terms = self._graph.run(self._run, *inputs) if self._graph else self._run(*inputs)
        return total, dict(zip(self._term_names, terms, strict=True))

    def compute_gradients(self, *inputs: Any) -> Tensor:
        """Returns the total loss followed by each term, as one vector."""
        self.trainer.optimizers[0].zero_grad()
        with self.trainer.precision_plugin.forward_context():
            total, terms = self._compute_losses(*inputs)
        total.backward()
        self._term_names = list(terms)
        return torch.stack([total, *terms.values()]).detach()

    def _run(self, *inputs: Any) -> Tensor:
        losses, optimizer = self.compute_gradients(*inputs), self.trainer.optimizers[0]
        module = self.trainer.lightning_module
        if isinstance(self.trainer.strategy, DDPStrategy):
            _average_over_ranks(
                [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
            )
        module.configure_gradient_clipping(optimizer)
        optimizer.step_with_rates(self._learning_rates)  # type: ignore[attr-defined]
        return losses


def _compile_losses(compute_losses: LossFunction) -> LossFunction:
    # Otherwise timings choose the kernels, and a resumed run may add numbers in another order.
    compiled = torch.compile(compute_losses, fullgraph=True, dynamic=False, options={"deterministic": True})

    def run_compiled(*inputs: Any) -> tuple[Tensor, dict[str, Tensor]]:
        with (
            torch._dynamo.config.patch(recompile_limit=MAX_COMPILATIONS),
            # By default the backward pass is traced under autocast, and float32 regions lose precision.
            torch._functorch.config.patch(backward_pass_autocast="off"),
        ):
            return compiled(*inputs)

    return run_compiled


def _average_over_ranks(gradients: list[Tensor]) -> None:
    flat = torch.cat([gradient.flatten() for gradient in gradients]).div_(dist.get_world_size())
    dist.all_reduce(flat)
    parts = flat.split([gradient.numel() for gradient in gradients])
    torch._foreach_copy_(gradients, [part.view_as(g) for part, g in zip(parts, gradients, strict=True)])
