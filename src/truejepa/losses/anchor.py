"""The anchor: public frames must keep the latents that the shared model gives them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from truejepa.data.windows import Batch
from truejepa.losses.base import LossTerm, Outputs
from truejepa.models.world_model import WorldModel


class AnchorLoss(LossTerm):
    """MSE between the tokens of a few `landmarks`, resampled at each step, and their `targets`."""

    capturable = True

    def __init__(self, landmarks: Batch, targets: Tensor, per_step: int) -> None:
        super().__init__()
        self.landmarks, self.targets, self.per_step = landmarks, targets, per_step

    def setup(self, model: WorldModel) -> None:
        # A bound method, so that the encoder is not registered as a submodule.
        self.encode = model.encoder.forward

    def sample_noise(self, seed: int, device: torch.device) -> tuple[Batch, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        chosen = torch.randperm(len(self.targets), generator=generator)[: self.per_step]
        return self.landmarks.take(chosen).to(device), self.targets[chosen].to(device, non_blocking=True)

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        landmarks, targets = outputs.noise
        return F.mse_loss(self.encode(landmarks.streams, landmarks.references).float(), targets)
