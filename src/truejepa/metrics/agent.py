"""Formulas on an agent's episodes. Each gives NaN where it is undefined."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

MIN_SCORE_RATIO = 0.95
# A return this close to 0 is not used as the denominator of a ratio.
NEAR_ZERO = 1e-6


def normalize_score(returns: ArrayLike, random_score: float, best_score: float) -> np.ndarray:
    """0 at `random_score` and 1 at `best_score`. It is not clipped, so that its mean is unbiased."""
    return (np.asarray(returns, float) - random_score) / (best_score - random_score)


def compute_suite_weights(is_3d: Sequence[bool], alpha: float) -> np.ndarray:
    """Each task's weight. The 3D suite gets α and the other 1 − α, unless one of them has no task."""
    in_3d = np.asarray(is_3d, bool)
    if in_3d.all() or not in_3d.any():
        return np.full(len(in_3d), 1 / len(in_3d))
    return np.where(in_3d, alpha / in_3d.sum(), (1 - alpha) / (~in_3d).sum())


def performance_score(scores: ArrayLike, is_3d: Sequence[bool], alpha: float = 0.5) -> float:
    """The weighted mean of the tasks' mean normalised `scores`, each clipped to [0, 1]."""
    return float(compute_suite_weights(is_3d, alpha) @ np.clip(scores, 0, 1))


def spl(success: ArrayLike, shortest: ArrayLike, taken: ArrayLike) -> np.ndarray:
    """Success weighted by path length, for each episode. One that starts at its goal scores its success."""
    shortest, longer = np.asarray(shortest, float), np.maximum(taken, shortest)
    return np.asarray(success) * np.divide(shortest, longer, out=np.ones_like(shortest), where=shortest > 0)


def forward_transfer(scores: np.ndarray, alone: np.ndarray) -> np.ndarray:
    """`scores[i, j, ...]` is on task j after task i, and `alone[j, ...]` after learning only task j."""
    return _compute_mean([scores[task, task] - alone[task] for task in range(1, len(scores))])


def backward_transfer(scores: np.ndarray) -> np.ndarray:
    """Negative means forgetting."""
    return _compute_mean([scores[-1, task] - scores[task, task] for task in range(len(scores) - 1)])


class ContextUse(NamedTuple):
    utilization: float
    length: float
    """The shortest context that keeps 95% of the score."""
    score_ratio: float
    length_ratio: float


def context_utilization(lengths: Sequence[int], scores: ArrayLike) -> ContextUse:
    """`scores` is by rising context length. It is undefined unless the longest context scores above 0."""
    scores = np.asarray(scores, float)
    if not scores[-1] > 0:
        return ContextUse(*[np.nan] * 4)
    ratios = scores / scores[-1]
    used = int(np.argmax(ratios.round(12) >= MIN_SCORE_RATIO))
    length_ratio = lengths[used] / lengths[-1]
    return ContextUse(ratios[used] * length_ratio, lengths[used], ratios[used], length_ratio)


def generalization_gap(train: float, unseen: float) -> tuple[float, float]:
    """The difference `train − unseen` of two mean returns, and its ratio to `abs(train)`."""
    return train - unseen, (train - unseen) / abs(train) if abs(train) > NEAR_ZERO else np.nan


def _compute_mean(differences: list[np.ndarray]) -> np.ndarray:
    return np.mean(differences, axis=0) if differences else np.array(np.nan)
