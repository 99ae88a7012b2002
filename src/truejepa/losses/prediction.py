"""The JEPA term."""

import torch.nn.functional as F
from pydantic import validate_call
from torch import Tensor

from truejepa.data.windows import Batch
from truejepa.losses.base import LossTerm, Outputs


class PredictionLoss(LossTerm):
    """MSE between predicted and encoded latents."""

    needs_predictions = capturable = True

    @validate_call
    def __init__(self, stop_gradient: bool = False) -> None:
        super().__init__()
        self.stop_gradient = stop_gradient

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        assert outputs.predicted is not None
        return F.mse_loss(
            outputs.predicted, outputs.target.detach() if self.stop_gradient else outputs.target
        )
