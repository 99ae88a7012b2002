"""The linear probe from latents to true state: first fitted, then scored on other episodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from truejepa.metrics.base import EpisodeMetric

# Variance below this fraction of the mean square is float32 rounding, not signal.
ROUNDING = 1e-12


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, latents: Tensor) -> Tensor:
        return latents.double() @ self.weight + self.bias


class LinearProbe(Metric):
    """Least squares with an intercept on standardised features, solved in float64 from running sums."""

    full_state_update = False
    products: Tensor

    def __init__(self, latent_dim: int, state_dim: int) -> None:
        super().__init__()
        self.latent_dim = latent_dim
        shape = (1 + latent_dim, 1 + latent_dim + state_dim)
        self.add_state("products", torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, latents: Tensor, state: Tensor) -> None:
        """Pooled latents `(B, D)` and true state `(B, S)`."""
        features = torch.cat([torch.ones_like(latents[:, :1]), latents], dim=1).detach().double()
        self.products += features.T @ torch.cat([features, state.double()], dim=1)

    def compute(self) -> Affine:
        width = self.latent_dim
        moments = self.products[:, 1:] / self.products[0, 0].clamp(min=1)
        mean = moments[0]
        covariance = moments[1:] - torch.outer(mean[:width], mean)
        variance = covariance.diagonal()
        scale = torch.where(variance > ROUNDING * moments[1:].diagonal(), variance.rsqrt(), 0)[:, None]
        # A final LayerNorm makes the features linearly dependent, hence the pseudo-inverse.
        inverse = torch.linalg.pinv(scale * covariance[:, :width] * scale.T, rtol=ROUNDING, hermitian=True)
        weight = scale * (inverse @ (scale * covariance[:, width:]))
        return Affine(weight, mean[width:] - mean[:width] @ weight)


class StateProbeR2(EpisodeMetric):
    """R² of probed against true state, averaged over the axes along which the true state varies.

    `axes` lists the columns of each axis that is scored, and defaults to one axis for each column. An axis
    of several columns, such as an angle's cosine and sine, pools their errors and their variances.
    """

    higher_is_better = True

    def __init__(self, episodes: int, state_dim: int, axes: Sequence[slice] | None = None) -> None:
        super().__init__(episodes, width=3 * state_dim)
        self.membership = np.eye(state_dim)
        if axes is not None:
            rows = [self.membership[columns].sum(axis=0) for columns in axes]
            self.membership = np.reshape(rows, (len(axes), state_dim))

    def update(self, probed: Tensor, state: Tensor, episode: Tensor) -> None:
        state = state.double()
        self.accumulate(episode, (probed - state).square(), state, state.square())

    def select_axis(self, columns: slice) -> "StateProbeR2":
        """A metric on the CPU with what this one has accumulated for `columns`, scored as one axis."""
        sums = self.sums.cpu()
        selected = sums[:, 1:].unflatten(1, (3, -1))[:, :, columns]
        metric = StateProbeR2(len(sums), selected.shape[2], [slice(None)])
        metric.sums = torch.cat([sums[:, :1], selected.flatten(1)], dim=1)
        return metric

    def compute_by_axis(self) -> np.ndarray:
        """Each axis's R², which is NaN where the axis is constant."""
        totals = self.get_episode_sums().sum(axis=0)
        return self._compute_axis_r2(totals[1:] / totals[0])

    def from_means(self, means: np.ndarray) -> float:
        return float(self._compute_mean_r2(means))

    def compute_statistics(self, totals: np.ndarray) -> np.ndarray:
        return self._compute_mean_r2(totals[:, 1:] / totals[:, :1])

    def _compute_mean_r2(self, means: np.ndarray) -> np.ndarray:
        r2 = self._compute_axis_r2(means)
        defined_count = (~np.isnan(r2)).sum(axis=-1)
        return np.nansum(r2, axis=-1) / np.where(defined_count, defined_count, np.nan)

    def _compute_axis_r2(self, means: np.ndarray) -> np.ndarray:
        error, mean, square = np.split(means, 3, axis=-1)
        error, variance, square = np.array([error, square - mean**2, square]) @ self.membership.T
        return 1 - error / np.where(variance > ROUNDING * square, variance, np.nan)
