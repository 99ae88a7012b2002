"""Inverse dynamics: latents must keep whatever the actions change."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt, validate_call
from torch import Tensor

from truejepa.data.windows import Batch
from truejepa.errors import ConfigError
from truejepa.losses.base import LossTerm, Outputs
from truejepa.models.layers import build_mlp
from truejepa.models.world_model import WorldModel


class InverseDynamicsLoss(LossTerm):
    """MSE of the mean action between each observation and the next, recovered from `[z, z' − z]`.

    With `optional`, the term is disabled on data without actions.
    """

    capturable = True

    @validate_call
    def __init__(self, hidden_dim: PositiveInt = 256, optional: bool = False) -> None:
        super().__init__()
        self.hidden_dim, self.optional = hidden_dim, optional

    def applies_to(self, model: WorldModel) -> bool:
        return not model.encoder.is_frozen and (bool(model.action_dim) or not self.optional)

    def setup(self, model: WorldModel) -> None:
        if not model.action_dim:
            raise ConfigError(
                "This data has no actions, and without inverse dynamics this recipe would collapse. "
                "Use experiment=recordings, or import the data with --actions."
            )
        self.head = build_mlp(2 * model.architecture.latent_dim, self.hidden_dim, model.action_dim)

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        assert outputs.actions is not None
        recovered = self.head(torch.cat([outputs.pooled[:, :-1], outputs.pooled.diff(dim=1)], dim=-1))
        # The mean of n independent actions shrinks as 1/√n. Undoing that weighs all gaps alike.
        steps_per_gap = batch.frame.diff(dim=1) / batch.frame[:, :2].diff(dim=1) * batch.step[:, 1:2]
        return F.mse_loss(recovered.float(), outputs.actions * steps_per_gap.sqrt().unsqueeze(-1))
