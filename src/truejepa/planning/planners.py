"""Sampling planners, batched over episodes. Plans are `(B, T, A)`, with actions scaled to [−1, 1]."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from truejepa.frozen_model import FrozenModel

Cost = Callable[[Tensor], Tensor]
"""Candidate plans `(B, K, T, A)` to their costs `(B, K)`."""


class Planner(FrozenModel):
    horizon: PositiveInt = 4
    samples: PositiveInt = 64
    iterations: PositiveInt = 3
    initial_std: PositiveFloat = 0.7
    bfloat16: bool = Field(default=False, description="for the costs, if the device supports it")
    cuda_graph: bool = Field(default=True, description="on a GPU, replays `plan` of a shipped planner")

    @abstractmethod
    def plan(self, cost: Cost, guess: Tensor, generator: torch.Generator) -> Tensor:
        """Improve on `guess`."""

    def noise(self, mean: Tensor, generator: torch.Generator) -> Tensor:
        shape = (len(mean), self.samples, *mean.shape[1:])
        return torch.randn(shape, generator=generator, device=mean.device)

    def sample(self, mean: Tensor, std: Tensor | float, generator: torch.Generator) -> Tensor:
        return (mean.unsqueeze(1) + std * self.noise(mean, generator)).clamp(-1, 1)


class CEM(Planner):
    """The cross-entropy method: refit a Gaussian to the lowest-cost plans, and return its mean."""

    elites: int = Field(default=8, ge=2)

    @model_validator(mode="after")
    def _check_sample_count(self) -> Self:
        if self.elites > self.samples:
            raise ValueError("elites must not exceed samples")
        return self

    def plan(self, cost: Cost, guess: Tensor, generator: torch.Generator) -> Tensor:
        mean, std = guess, torch.full_like(guess, self.initial_std)
        for _ in range(self.iterations):
            std, mean = torch.std_mean(
                self.select_elites(cost, self.sample(mean, std[:, None], generator)), dim=1
            )
        return mean

    def select_elites(self, cost: Cost, plans: Tensor) -> Tensor:
        order = cost(plans).topk(self.elites, dim=1, largest=False).indices
        return plans.take_along_dim(order[..., None, None], dim=1)


class ICEM(CEM):
    """CEM with noise that is smooth in time, elites carried between iterations, and momentum.

    It returns the lowest-cost plan that it evaluated.
    """

    noise_exponent: float = Field(default=2, ge=0)
    kept_elites: PositiveInt = 3
    momentum: float = Field(default=0.1, ge=0, lt=1)

    def plan(self, cost: Cost, guess: Tensor, generator: torch.Generator) -> Tensor:
        mean, std, elites = guess, torch.full_like(guess, self.initial_std), guess[:, None]
        for _ in range(self.iterations):
            sampled = self.sample(mean, std[:, None], generator)
            elites = self.select_elites(
                cost, torch.cat([sampled, mean[:, None], elites[:, : self.kept_elites]], dim=1)
            )
            mean = elites.mean(dim=1).lerp(mean, self.momentum)
            std = elites.std(dim=1).lerp(std, self.momentum)
        return elites[:, 0]

    def noise(self, mean: Tensor, generator: torch.Generator) -> Tensor:
        """Unit variance, with power falling as frequency to the power of −`noise_exponent`."""
        steps = mean.shape[1]
        frequencies = torch.fft.fftfreq(steps, device=mean.device).abs().clamp(min=1 / steps)
        gain = frequencies ** (-self.noise_exponent / 2)
        gain = gain / gain.square().mean().sqrt()
        return torch.fft.ifft(
            torch.fft.fft(super().noise(mean, generator), dim=2) * gain[:, None], dim=2
        ).real


class MPPI(Planner):
    """Average all plans, weighted by the exponential of their negative cost.

    Costs are measured in their own standard deviations, so the temperature suits any latent scale.
    """

    temperature: PositiveFloat = 0.1

    def plan(self, cost: Cost, guess: Tensor, generator: torch.Generator) -> Tensor:
        mean = guess
        for _ in range(self.iterations):
            plans = self.sample(mean, self.initial_std, generator)
            costs = cost(plans)
            spread = costs.std(dim=1, keepdim=True, correction=0).clamp(min=1e-12)
            weights = torch.softmax(-costs / (self.temperature * spread), dim=1)
            mean = (weights[..., None, None] * plans).sum(dim=1)
        return mean
