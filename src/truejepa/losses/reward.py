"""The reward head's term."""

import torch
import torch.nn.functional as F
from torch import Tensor

from truejepa.data.windows import Batch
from truejepa.errors import ConfigError
from truejepa.losses.base import LossTerm, Outputs
from truejepa.models.heads import RewardHead
from truejepa.models.world_model import WorldModel


class RewardLoss(LossTerm):
    """Squared errors of the reward and the value, and the cross-entropy of the episode's end.

    The value's target is the window's discounted rewards and then the head's own value of its last
    observation. The head learns on predicted latents too, since those are what it reads in a plan.
    """

    needs_predictions = trains_head = capturable = True

    def setup(self, model: WorldModel) -> None:
        if not isinstance(model.head, RewardHead):
            raise ConfigError("loss.reward trains a reward head. Add head=reward.")
        # In a tuple, so that the head is not registered as a submodule.
        self._head = (model.head,)

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        assert outputs.predicted is not None
        assert outputs.actions is not None
        assert batch.reward is not None
        [head], steps = self._head, outputs.target.shape[1]
        observed = outputs.pooled[:, : steps + 1, None]
        predicted = torch.cat([observed[:, :1], outputs.predicted.mean(dim=2, keepdim=True)], dim=1)
        rewards, ends = batch.reward[:, :steps] / head.unit, batch.terminal[:, 1 : steps + 1].float()
        latents, actions = (
            torch.stack([observed, predicted]),
            outputs.actions[:, :steps].expand(2, -1, -1, -1),
        )
        predicted_rewards, end_logits = head.predict_outcome(latents[:, :, :-1], actions)
        returns = head.compute_returns(rewards, ends, head.predict_value(observed[:, -1]).detach())
        return (
            (predicted_rewards - rewards).square().mean()
            # A discounted sum of independent rewards varies that much more than one of them.
            + (head.predict_value(latents[:, :, :-1]) - returns).square().mean() * (1 - head.discount**2)
            + F.binary_cross_entropy_with_logits(end_logits, ends.expand_as(end_logits))
        )
