"""Predictors: latents `(B, T, N, D)` and actions `(B, T, A)` to the latent that follows each.

Both predict a change, and start out predicting none. Without actions, A is 0.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truejepa.models.architecture import MlpPredictorConfig, TransformerPredictorConfig
from truejepa.models.layers import Transformer, build_mlp, build_position_embedding, initialize_to_zero


class MlpPredictor(nn.Module):
    """Inputs: a latent and its action, plus the latent difference and action of each earlier step."""

    def __init__(self, shape: MlpPredictorConfig, width: int, action_dim: int) -> None:
        super().__init__()
        self.history = shape.history
        self.change = build_mlp(
            shape.history * (width + action_dim), *[shape.expansion * width] * shape.depth, width
        )
        initialize_to_zero(self.change[-1])

    def forward(self, latents: Tensor, actions: Tensor, last_only: bool = False) -> Tensor:
        current = slice(-1 if last_only else None, None)
        inputs = [latents[:, current], actions[:, current, None]]
        if self.history > 1:
            # Masked steps and steps before the first have a zero difference and a zero action.
            past = torch.cat([latents.diff(dim=1), actions[:, :-1, None]], dim=-1)
            past = F.pad(past, (0, 0, 0, 0, self.history - 1, 0))
            inputs.append(past.unfold(1, self.history - 1, 1)[:, current].mT.flatten(-2))
        return latents[:, current] + self.change(torch.cat(inputs, dim=-1))


class TransformerPredictor(nn.Module):
    """Each token sees all tokens and actions of its own step and of earlier ones."""

    def __init__(
        self, shape: TransformerPredictorConfig, width: int, action_dim: int, num_heads: int, num_tokens: int
    ) -> None:
        super().__init__()
        self.embed = nn.Linear(width + action_dim, width)
        self.step_positions = build_position_embedding(shape.history, 1, width)
        self.token_positions = build_position_embedding(1 if shape.pooled else num_tokens, width)
        self.transformer = Transformer(width, shape.depth, num_heads)
        self.change = nn.Linear(width, width)
        initialize_to_zero(self.change)

    def forward(self, latents: Tensor, actions: Tensor, last_only: bool = False) -> Tensor:
        _, steps, num_tokens, _ = latents.shape
        tokens = self.embed(torch.cat([latents, actions.unsqueeze(2).expand(-1, -1, num_tokens, -1)], dim=-1))
        tokens = tokens + (self.step_positions[:steps] + self.token_positions).to(tokens.dtype)
        step = torch.arange(steps * num_tokens, device=latents.device) // num_tokens
        tokens = self.transformer(tokens.flatten(1, 2), mask=step[:, None] >= step)
        return (latents + self.change(tokens).view_as(latents))[:, -1 if last_only else 0 :]
