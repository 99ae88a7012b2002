"""The distance head's term."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, validate_call
from torch import Tensor

from truejepa.data.windows import Batch
from truejepa.errors import ConfigError
from truejepa.losses.base import LossTerm, Outputs
from truejepa.losses.collectives import concatenate_over_ranks
from truejepa.models.heads import DistanceHead
from truejepa.models.world_model import WorldModel

# In standardised actions. The repulsion decays beyond it, or disconnected regions would diverge.
REPULSION_RANGE = 30


class DistanceLoss(LossTerm):
    """Maximize pairwise distances, subject to each step being no longer than its action's norm.

    The embedding distance between two latents then equals the shortest path of steps between them. It needs
    no reward, goal or true state, and does not train the encoder.
    """

    trains_head = capturable = True

    @validate_call
    def __init__(self, stiffness: PositiveFloat = 4) -> None:
        super().__init__()
        self.stiffness = stiffness

    def setup(self, model: WorldModel) -> None:
        if not isinstance(model.head, DistanceHead):
            raise ConfigError("loss.distance trains a distance head. Add head=distance.")
        # A bound method, so that the head is not registered as a submodule.
        self.embed = model.head.forward

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        assert outputs.actions is not None
        steps, embeddings = outputs.target.shape[1], self.embed(outputs.pooled[:, :, None].detach())
        lengths = embeddings[:, : steps + 1].diff(dim=1).norm(dim=-1)
        excess_length = F.relu(lengths - outputs.actions[:, :steps].norm(dim=-1))
        ends = concatenate_over_ranks(torch.stack([embeddings[:, 0], embeddings[:, -1]], dim=1))
        distances = (ends[:, None, 0] - ends[None, :, 1]).norm(dim=-1)
        return (
            self.stiffness * excess_length.square().mean()
            + REPULSION_RANGE * (-distances / REPULSION_RANGE).exp().mean()
        )
