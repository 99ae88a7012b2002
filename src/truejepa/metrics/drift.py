"""The rotation angle between the latent spaces of two encoders."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import orthogonal_procrustes

from truejepa.metrics.probe import ROUNDING


def frame_drift_deg(first: ArrayLike, second: ArrayLike) -> float:
    """arccos(⟨A, AQ⟩ / ‖A‖²), for centred latents A and B `(n, D)` of the same frames and Q from A to B.

    Q is arbitrary in the directions that A does not span. The usual formula takes its trace, and so
    counts those too. The result is NaN if either side's latents do not vary, or are not finite.
    """
    a, b = _centre_latents(first), _centre_latents(second)
    if not all(np.isfinite(side).all() and side.any() for side in (a, b)):
        return np.nan
    rotated = a @ orthogonal_procrustes(a, b)[0]
    # The same angle, from the chord. Near 0 an arccosine would lose half of the digits.
    return float(np.degrees(2 * np.arcsin(min(1, np.linalg.norm(rotated - a) / (2 * np.linalg.norm(a))))))


def compute_max_frame_drift_deg(latents: Sequence[ArrayLike]) -> float:
    """The maximum over all ordered pairs, so that the order of the encoders does not matter."""
    return float(np.max([frame_drift_deg(*pair) for pair in itertools.permutations(latents, 2)]))


def _centre_latents(latents: ArrayLike) -> np.ndarray:
    values = np.asarray(latents, np.float64)
    centred = values - values.mean(axis=0)
    return centred * (np.square(centred).sum() > ROUNDING * np.square(values).sum())
