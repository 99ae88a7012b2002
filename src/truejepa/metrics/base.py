"""Metrics that are functions of sums, accumulated per episode."""

from abc import abstractmethod
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from truejepa.stats.intervals import Interval, compute_bootstrap_interval, wilson_interval


class EpisodeMetric(Metric):
    """Keeps a count and `width` sums in float64 for each episode, numbered from 0.

    The state has one shape whatever was seen. So memory does not grow with the number of windows,
    and any division of them among ranks gives the same result, even if a rank gets none.
    """

    full_state_update = False
    sums: Tensor

    def __init__(self, episodes: int, width: int) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(episodes, 1 + width, dtype=torch.float64), dist_reduce_fx="sum")

    @abstractmethod
    def from_means(self, means: np.ndarray) -> float:
        """The metric, given the means over windows of the values passed to `accumulate`."""

    def accumulate(self, episode: Tensor, *values: Tensor) -> None:
        """Add each window's values `(B, ...)` to the sums of its episode `(B,)`."""
        columns = [value.double().unsqueeze(-1).flatten(1) for value in (torch.ones_like(episode), *values)]
        self.sums.index_add_(0, episode, torch.cat(columns, dim=1).detach())

    def per_episode(self, sums: np.ndarray) -> np.ndarray:
        """A hook that transforms each episode's row before rows are summed. The count must stay first."""
        return sums

    def statistic(self, sums: np.ndarray) -> float:
        with np.errstate(divide="ignore", invalid="ignore"):
            value = self.from_means(sums[1:] / sums[0]) if sums[0] else np.nan
        return float(value) if np.isfinite(value) else np.nan

    def compute_statistics(self, totals: np.ndarray) -> np.ndarray:
        """`statistic` of each row. A subclass can vectorize it, which makes its intervals faster."""
        return np.array([self.statistic(row) for row in totals])

    def compute(self) -> Tensor:
        return self.sums.new_tensor(self.statistic(self._get_nonempty_rows().sum(axis=0)))

    def get_episode_sums(self) -> np.ndarray:
        """A row for each episode that any rank has seen."""
        with self.sync_context():
            return self._get_nonempty_rows()

    def sample_size(self) -> int:
        return int(self.get_episode_sums()[:, 0].sum())

    def interval(self) -> Interval | None:
        return compute_bootstrap_interval(self.get_episode_sums(), self.compute_statistics)

    def compute_margin_interval(self, control: Self) -> Interval | None:
        """For this metric minus the control's, with both resampled over the same episodes."""

        def compute_margins(totals: np.ndarray) -> np.ndarray:
            model_totals, control_totals = np.hsplit(totals, 2)
            return self.compute_statistics(model_totals) - self.compute_statistics(control_totals)

        return compute_bootstrap_interval(
            np.hstack([self.get_episode_sums(), control.get_episode_sums()]), compute_margins
        )

    def _get_nonempty_rows(self) -> np.ndarray:
        return self.per_episode(self.sums[self.sums[:, 0] > 0].cpu().numpy())


class EpisodeMean(EpisodeMetric):
    """The mean of one value for each window."""

    def __init__(self, episodes: int) -> None:
        super().__init__(episodes, width=1)

    def update(self, values: Tensor, episode: Tensor) -> None:
        self.accumulate(episode, values)

    def from_means(self, means: np.ndarray) -> float:
        return means[0]

    def compute_statistics(self, totals: np.ndarray) -> np.ndarray:
        return totals[:, 1] / totals[:, 0]


class WindowMean(EpisodeMean):
    """The mean over the windows where a value is defined. NaN marks the others."""

    def update(self, values: Tensor, episode: Tensor) -> None:
        self.accumulate(episode[~values.isnan()], values[~values.isnan()])


class WindowMedian(EpisodeMetric):
    """The median of the defined integer values, up to `largest`. Of two middle values it takes the larger."""

    def __init__(self, episodes: int, largest: int) -> None:
        super().__init__(episodes, width=largest + 1)
        self.largest = largest

    def update(self, values: Tensor, episode: Tensor) -> None:
        self.accumulate(episode[~values.isnan()], F.one_hot(values[~values.isnan()].long(), self.largest + 1))

    def from_means(self, means: np.ndarray) -> float:
        return float(np.argmax(means.cumsum().round(12) > 0.5))


class SuccessRate(EpisodeMean):
    """The mean of one true or false value for each episode."""

    higher_is_better = True

    def interval(self) -> Interval | None:
        trials, successes = self.get_episode_sums().sum(axis=0)
        return wilson_interval(int(successes), int(trials))
