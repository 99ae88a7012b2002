"""Encoders of the prediction targets, other than the encoder that is being trained."""

import copy
from typing import Annotated

import torch
from pydantic import Field, validate_call
from torch import Tensor, nn

from truejepa.data.windows import Batch


class TargetEncoder(nn.Module):
    """Its state is part of the training state, and no part of the exported model."""

    def setup(self, encoder: nn.Module) -> None:
        """Called once, with the encoder as training starts from it."""

    def forward(self, batch: Batch) -> Tensor:
        """Tokens `(B, T, N, D)`, as a function of tensors alone."""
        raise NotImplementedError

    def update(self, encoder: nn.Module) -> None:
        """Called after each optimizer step."""


class EmaTarget(TargetEncoder):
    """An exponential moving average of the encoder, through which no gradient flows, as in V-JEPA."""

    @validate_call
    def __init__(self, decay: Annotated[float, Field(ge=0, le=1)] = 0.99) -> None:
        super().__init__()
        self.decay = decay

    def setup(self, encoder: nn.Module) -> None:
        self.encoder = copy.deepcopy(encoder).requires_grad_(False)

    def forward(self, batch: Batch) -> Tensor:
        return self.encoder(batch.streams, batch.references)

    @torch.no_grad()
    def update(self, encoder: nn.Module) -> None:
        torch._foreach_lerp_(list(self.encoder.parameters()), list(encoder.parameters()), 1 - self.decay)
