"""Muon for weight matrices and AdamW for the rest, as the one optimiser that Lightning steps."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

from truejepa.cuda_graphs import map_concurrently

MOMENTUM = 0.9
# Five iterations of this odd polynomial take every singular value in (0, 1] close to 1.
NEWTON_SCHULZ_STEPS, COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)


class MuonAdamW(AdamW):
    """Groups marked `muon` use Nesterov momentum, orthogonalized by Newton–Schulz iteration.

    PyTorch's own Muon takes no convolutions and works on one matrix at a time, always in bfloat16.
    """

    in_bfloat16 = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if group.get("muon"):
                    self._step_matrices(group["params"], group["lr"], group["weight_decay"])
        super().step()
        return loss

    def step_with_rates(self, learning_rates: Sequence[Tensor]) -> None:
        """A step that can be captured, with each group's rate read from a tensor.

        The groups keep their float rates, so a checkpoint does not depend on how its steps were run.
        """
        groups = self.param_groups
        is_capturing = learning_rates[0].is_cuda and torch.cuda.is_current_stream_capturing()
        self.param_groups = [
            group | {"lr": rate, "capturable": is_capturing}
            for group, rate in zip(groups, learning_rates, strict=True)
        ]
        try:
            self.step()
        finally:
            self.param_groups = groups

    def _step_matrices(self, parameters: list[Tensor], lr: float | Tensor, weight_decay: float) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for weight in parameters:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        if not (weights := [weight for members in by_shape.values() for weight in members]):
            return
        for weight in weights:
            if not self.state[weight]:
                # AdamW looks for a step in every state that it loads.
                self.state[weight].update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        gradients: Any = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        directions = iter(torch._foreach_lerp(gradients, momenta, MOMENTUM))

        def compute_updates(stacked: Tensor) -> Tensor:
            matrices = orthogonalize_matrices(stacked.flatten(2), self.in_bfloat16)
            rate = lr * max(1, matrices.shape[1] / matrices.shape[2]) ** 0.5
            return (matrices * rate).contiguous().view_as(stacked)

        stacks = [torch.stack([next(directions) for _ in members]) for members in by_shape.values()]
        updates = [update for stacked in map_concurrently(compute_updates, stacks) for update in stacked]
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_sub_(weights, updates)
        for weight in weights:
            # AdamW skips a parameter that has no gradient.
            weight.grad = None


def orthogonalize_matrices(matrices: Tensor, in_bfloat16: bool) -> Tensor:
    """Roughly U·Vᵀ for each U·S·Vᵀ of `(n, rows, columns)`, by Newton–Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-20)
    x = x.bfloat16() if in_bfloat16 else x
    x = x.mT if is_tall else x
    linear, cubic, quintic = COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return (x.mT if is_tall else x).float()
