"""Per-window values of the model and its controls, added up by episode."""

import copy

import numpy as np
import torch
from torch import Tensor

from truejepa.evaluation.base import EvaluationContext, EvaluationResults, Part, measured
from truejepa.metrics.base import EpisodeMetric, WindowMean
from truejepa.report import Record
from truejepa.stats.sampling import select_evenly

# A table of more sessions than this is not read, and each costs a bootstrap.
MAX_SESSIONS = 50


class GroupedMetricAccumulator:
    """Over one list of episodes. `label` says how the model knows their sessions."""

    def __init__(self, context: EvaluationContext, episodes: np.ndarray, label: str) -> None:
        self.label, self.size = label, len(episodes)
        self.metrics: dict[tuple[str, str, Part | None], EpisodeMetric] = {}
        groups = [context.shards.entries[index].group for index in episodes]
        self.sessions, numbers = np.unique(np.array(groups, str), return_inverse=True)
        self.session_of_episode = torch.from_numpy(numbers)

    def add(
        self, model_name: str, name: str, values: Tensor, episode: Tensor, part: Part | None = None
    ) -> None:
        if (model_name, name, part) not in self.metrics:
            self.metrics[model_name, name, part] = WindowMean(self.size)
        self.metrics[model_name, name, part].update(values.cpu(), episode.cpu())

    def by_session(self, model_name: str, name: str) -> np.ndarray:
        """For each session where the metric is defined, its number of windows and the sum of their values."""
        sums = self.metrics[model_name, name, None].sums
        totals = sums.new_zeros(len(self.sessions), 2).index_add_(0, self.session_of_episode, sums)
        return totals[totals[:, 0] > 0].numpy()

    def report_parts(self, results: EvaluationResults) -> None:
        """Each part that was added, and each session's share of the whole."""
        for (model_name, name, part), metric in self.metrics.items():
            if part:
                results.add(model_name, name, _build_record(metric), part)
                continue
            results.add(model_name, name, _build_record(metric), ("drift", self.label))
            for number, session in enumerate(self.sessions[:MAX_SESSIONS]):
                share = copy.deepcopy(metric)
                share.sums[self.session_of_episode != number] = 0
                results.add(model_name, name, _build_record(share), ("session", f"{session} ({self.label})"))


def list_reported_steps(horizon: int) -> list[int]:
    """Every step of a short rollout, and 16 of a long one. They count from 0."""
    return select_evenly(horizon, 16)


def _build_record(metric: EpisodeMetric) -> Record:
    return measured(metric, "supporting", 0, "", "the truth defines it in no window here")
