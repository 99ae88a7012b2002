"""Whether a rollout beats a baseline: holding the last latent, or predicting the state without actions."""

import numpy as np
from torch import Tensor

from truejepa.metrics.base import EpisodeMetric
from truejepa.metrics.probe import ROUNDING


def latent_distance(first: Tensor, second: Tensor) -> Tensor:
    """The MSE `(B, T)` between latents `(B, T, N, D)`."""
    return (first - second).square().mean(dim=(2, 3))


class SkillVsIdentity(EpisodeMetric):
    """Rollout MSE over the MSE of holding the last seen latent. Undefined if the latents never move."""

    higher_is_better = False

    def __init__(self, episodes: int) -> None:
        super().__init__(episodes, width=3)

    def update(self, predicted: Tensor, target: Tensor, last_seen: Tensor, episode: Tensor) -> None:
        """Latents `(B, T, N, D)` twice and `(B, 1, N, D)`."""
        errors = (latent_distance(estimate, target).mean(dim=1) for estimate in (predicted, last_seen))
        self.accumulate(episode, *errors, target.flatten(1).square().mean(dim=1))

    def from_means(self, means: np.ndarray) -> float:
        rollout, identity, square = means
        return rollout / identity if identity > ROUNDING * square else np.nan


class StateRolloutSkill(EpisodeMetric):
    """1 − a rollout's mean error over a baseline's. Undefined if the baseline has no error."""

    higher_is_better = True

    def __init__(self, episodes: int) -> None:
        super().__init__(episodes, width=2)

    def update(self, rollout_error: Tensor, baseline_error: Tensor, episode: Tensor) -> None:
        """Each window's two squared errors `(B,)`, on standardised state."""
        self.accumulate(episode, rollout_error, baseline_error)

    def from_means(self, means: np.ndarray) -> float:
        rollout_error, baseline_error = means
        return 1 - rollout_error / baseline_error if baseline_error > ROUNDING else np.nan
