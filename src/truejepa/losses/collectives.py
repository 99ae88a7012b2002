"""Collectives for a loss of the global batch, with the gradient that one rank alone would compute."""

import torch
import torch.distributed as dist
from torch import Tensor


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def sum_over_ranks(local: Tensor) -> Tensor:
    if not dist.is_initialized():
        return local
    total = local.detach().clone()
    dist.all_reduce(total)
    return _attach_gradient(total, local)


def concatenate_over_ranks(local: Tensor) -> Tensor:
    if not dist.is_initialized():
        return local
    parts = [torch.empty_like(local) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, local.detach())
    parts[dist.get_rank()] = _attach_gradient(local.detach(), local)
    return torch.cat(parts)


def _attach_gradient(value: Tensor, local: Tensor) -> Tensor:
    # Gradients are averaged over ranks, where a loss of the global batch needs their sum.
    return value + dist.get_world_size() * (local - local.detach())
