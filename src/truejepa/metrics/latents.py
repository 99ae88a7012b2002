"""The scale and the rank of latents. Each takes tokens `(B, N, D)` and their episodes `(B,)`."""

import numpy as np
from scipy.stats import entropy
from torch import Tensor

from truejepa.metrics.base import EpisodeMetric
from truejepa.metrics.probe import ROUNDING
from truejepa.stats.intervals import Interval, compute_jackknife_interval

BLOCKS = 16


class LatentMetric(EpisodeMetric):
    """These sums are large, so episodes share a few blocks, and the interval leaves out a block at a time."""

    floor = 0.0

    def __init__(self, width: int) -> None:
        super().__init__(BLOCKS, width)

    def accumulate(self, episode: Tensor, *values: Tensor) -> None:
        super().accumulate(episode % BLOCKS, *values)

    def interval(self) -> Interval | None:
        interval = compute_jackknife_interval(self.get_episode_sums(), self.statistic)
        return interval and (max(interval[0], self.floor), interval[1])


class LatentRms(LatentMetric):
    """The root mean square of all coordinates, shared offset included."""

    def __init__(self) -> None:
        super().__init__(width=1)

    def update(self, tokens: Tensor, episode: Tensor) -> None:
        self.accumulate(episode, tokens.double().square().mean(dim=(1, 2)))

    def from_means(self, means: np.ndarray) -> float:
        return np.sqrt(means[0])


class LatentStdMean(LatentMetric):
    """Each coordinate's population std over windows and tokens, averaged. Position alone can inflate it."""

    def __init__(self, latent_dim: int) -> None:
        super().__init__(width=2 * latent_dim)

    def update(self, tokens: Tensor, episode: Tensor) -> None:
        tokens = tokens.double()
        self.accumulate(episode, tokens.mean(dim=1), tokens.square().mean(dim=1))

    def from_means(self, means: np.ndarray) -> float:
        mean, square = means.reshape(2, -1)
        variance = square - mean**2
        return np.sqrt(np.where(variance > ROUNDING * square, variance, 0)).mean()


class LatentStdInput(LatentStdMean):
    """The std across inputs at each token position and coordinate, averaged. 0 if the input is ignored."""

    def __init__(self, num_tokens: int, latent_dim: int) -> None:
        super().__init__(num_tokens * latent_dim)

    def update(self, tokens: Tensor, episode: Tensor) -> None:
        super().update(tokens.flatten(1).unsqueeze(1), episode)


class LatentStdPooled(LatentStdMean):
    """The std across inputs of the mean-pooled latents, averaged. It triggers the collapse warning."""

    def update(self, tokens: Tensor, episode: Tensor) -> None:
        super().update(tokens.double().mean(dim=1, keepdim=True), episode)


class LatentStdTime(EpisodeMetric):
    """The std of the pooled latents about their own episode's mean, averaged over coordinates.

    On nearly static video an encoder can have a normal std by distinguishing recordings, while its
    latents are constant within each one. Then this is near 0.
    """

    def __init__(self, episodes: int, latent_dim: int) -> None:
        super().__init__(episodes, width=2 * latent_dim)

    def update(self, tokens: Tensor, episode: Tensor) -> None:
        pooled = tokens.double().mean(dim=1)
        self.accumulate(episode, pooled, pooled.square())

    def per_episode(self, sums: np.ndarray) -> np.ndarray:
        count, (total, squares) = sums[:, :1], np.hsplit(sums[:, 1:], 2)
        scatter = squares - total**2 / count
        # Each episode's mean takes a degree of freedom, which matters when few of its frames are sampled.
        return np.hstack([count, count - 1, np.where(scatter > ROUNDING * squares, scatter, 0)])

    def from_means(self, means: np.ndarray) -> float:
        return np.sqrt(means[1:] / means[0]).mean()


class SpectrumMetric(LatentMetric):
    """A function of the pooled latents' covariance spectrum. It cannot see a collapse in scale."""

    floor = 1.0

    def __init__(self, latent_dim: int) -> None:
        super().__init__(width=(latent_dim + 1) * latent_dim)
        self.latent_dim = latent_dim

    def update(self, tokens: Tensor, episode: Tensor) -> None:
        pooled, block = tokens.detach().double().mean(dim=1), episode % BLOCKS
        # One matrix product for each block, not a D × D matrix for each window.
        for index in block.unique():
            members = pooled[block == index]
            self.sums[index, 0] += len(members)
            moments = self.sums[index, 1:].view(-1, self.latent_dim)
            moments[0] += members.sum(dim=0)
            moments[1:] += members.T @ members

    def compute_eigenvalue_fractions(self, means: np.ndarray) -> np.ndarray:
        """Eigenvalues as fractions of their sum; NaN if the latents do not vary."""
        moments = means.reshape(-1, self.latent_dim)
        eigenvalues = np.linalg.eigvalsh(moments[1:] - np.outer(moments[0], moments[0]))
        eigenvalues = np.where(eigenvalues > ROUNDING * np.trace(moments[1:]), eigenvalues, 0)
        return eigenvalues / eigenvalues.sum()


class EffectiveRank(SpectrumMetric):
    def from_means(self, means: np.ndarray) -> float:
        return np.exp(entropy(self.compute_eigenvalue_fractions(means)))


class EffectiveDim(SpectrumMetric):
    def from_means(self, means: np.ndarray) -> float:
        return 1 / np.square(self.compute_eigenvalue_fractions(means)).sum()
