"""When contact begins. A window that starts in contact has no onset, or it would read as perfect timing."""

from typing import NamedTuple

import torch
from torch import Tensor

from truejepa.metrics.contact import MIN_AREA, ContactMetric, ContactStatistics
from truejepa.stats.intervals import Interval


class Onsets(NamedTuple):
    """The first step `(B,)` at which any finger is in contact: from 0, or −1 if there is none."""

    true: Tensor
    predicted: Tensor
    horizon: int

    @classmethod
    def from_statistics(cls, statistics: ContactStatistics) -> "Onsets":
        touching = [frames.any(dim=2) for frames in statistics.detect_contact_frames()]
        true, predicted = (steps.byte().argmax(dim=1).where(steps.any(dim=1), -1) for steps in touching)
        starts_in_contact = (statistics.faint_imprint > MIN_AREA * statistics.pixels)[:, 0].any(dim=1)
        return cls(true.where(~starts_in_contact, 0), predicted, statistics.true.shape[1])

    def mask_non_onsets(self, values: Tensor) -> Tensor:
        return values.double().where(self.true > 0, torch.nan)

    def compute_errors(self) -> Tensor:
        """In steps. A miss counts as the whole horizon."""
        return self.mask_non_onsets(
            (self.predicted - self.true).abs().where(self.predicted >= 0, self.horizon)
        )


class OnsetError(ContactMetric):
    """The mean error in milliseconds, at `rate` steps per second. Undefined if no onset is foreseen."""

    higher_is_better = False
    foreseen_count: Tensor

    def __init__(self, threshold: float, rate: float, episodes: int = 1) -> None:
        super().__init__(threshold, episodes)
        self.rate = rate
        self.add_state("foreseen_count", torch.tensor(0), dist_reduce_fx="sum")

    def add_statistics(self, statistics: ContactStatistics, episode: Tensor | None) -> None:
        super().add_statistics(statistics, episode)
        self.foreseen_count += OnsetRecall.compute_per_window(statistics).nansum().long()

    def compute(self) -> Tensor:
        return super().compute().where(self.foreseen_count > 0, torch.nan)

    def interval(self) -> Interval | None:
        with self.sync_context():
            is_defined = bool(self.foreseen_count)
        return super().interval() if is_defined else None

    def compute_per_window(self, statistics: ContactStatistics) -> Tensor:
        return Onsets.from_statistics(statistics).compute_errors() * 1000 / self.rate


class OnsetRecall(ContactMetric):
    """The fraction of onsets for which contact is predicted within the horizon."""

    higher_is_better = True

    @staticmethod
    def compute_per_window(statistics: ContactStatistics) -> Tensor:
        onsets = Onsets.from_statistics(statistics)
        return onsets.mask_non_onsets(onsets.predicted >= 0)


class OnsetFalseAlarms(ContactMetric):
    """The fraction of windows without any contact in which some is predicted."""

    higher_is_better = False

    @staticmethod
    def compute_per_window(statistics: ContactStatistics) -> Tensor:
        onsets = Onsets.from_statistics(statistics)
        return (onsets.predicted >= 0).double().where(onsets.true < 0, torch.nan)
