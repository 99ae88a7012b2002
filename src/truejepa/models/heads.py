"""Heads that score predicted futures for a planner. They mean-pool latents `(..., N, D)`."""

import torch
from torch import Tensor, nn

from truejepa.models.architecture import DistanceHeadConfig, RewardHeadConfig
from truejepa.models.layers import build_mlp, initialize_to_zero


class RewardHead(nn.Module):
    """An action's reward, whether it ends the episode, and the discounted return that follows a latent.

    Rewards and returns are in `unit`, the RMS of the data's rewards, so that no env's scale needs tuning.
    """

    unit: Tensor

    def __init__(self, shape: RewardHeadConfig, width: int, action_dim: int) -> None:
        super().__init__()
        self.discount = shape.discount
        self.of_action = build_mlp(width + action_dim, shape.width, 2)
        self.of_latent = build_mlp(width, shape.width, 1)
        for layers in self.of_action, self.of_latent:
            initialize_to_zero(layers[-1])
        self.register_buffer("unit", torch.ones(()))

    def fit(self, rewards: Tensor) -> None:
        if size := rewards.square().mean().sqrt():
            self.unit.copy_(size)

    def predict_outcome(self, latents: Tensor, actions: Tensor) -> tuple[Tensor, ...]:
        """The reward `(...)` and the termination logit `(...)`, for standardised actions."""
        return self.of_action(torch.cat([latents.mean(dim=-2), actions], dim=-1)).float().unbind(dim=-1)

    def predict_value(self, latents: Tensor) -> Tensor:
        return self.of_latent(latents.mean(dim=-2)).float()[..., 0]

    def compute_returns(self, rewards: Tensor, ends: Tensor, last_value: Tensor) -> Tensor:
        """The discounted return from each step, `(B, T)`. `ends` holds termination probabilities."""
        returns = [last_value]
        for step in reversed(range(rewards.shape[1])):
            returns.append(rewards[:, step] + self.discount * (1 - ends[:, step]) * returns[-1])
        return torch.stack(returns[:0:-1], dim=1)

    def compute_expected_return(self, latents: Tensor, actions: Tensor) -> Tensor:
        """The return `(B,)` of T `actions`, given the T + 1 `latents` before and after them."""
        rewards, ends = self.predict_outcome(latents[:, :-1], actions)
        return self.compute_returns(rewards, ends.sigmoid(), self.predict_value(latents[:, -1]))[:, 0]


class DistanceHead(nn.Module):
    """An embedding in which Euclidean distance equals the action path length between two latents."""

    def __init__(self, shape: DistanceHeadConfig, width: int) -> None:
        super().__init__()
        self.effort = shape.effort
        self.place = build_mlp(width, shape.width, shape.width, shape.dimensions)

    def forward(self, latents: Tensor) -> Tensor:
        return self.place(latents.mean(dim=-2)).float()

    def compute_cost(self, latents: Tensor, actions: Tensor, goal: Tensor) -> Tensor:
        """The cost `(B, K)` of plans `(B, K, T, ...)`: distance to `goal` plus `effort` × path length.

        Without the second term, the cheapest plan is the fastest, which zigzags between the action bounds.
        """
        remaining = (self(latents) - self(goal)[:, None]).norm(dim=-1)
        return (remaining + self.effort * actions.norm(dim=-1).cumsum(dim=-1)).sum(dim=-1)
