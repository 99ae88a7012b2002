"""The law `error = E + A / D^α + B / N^β`, for D transitions and N parameters."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize

# The log residual beyond which the Huber loss is linear.
HUBER_DELTA = 0.1
LARGEST_EXPONENT, LEVELS_NEEDED, RESAMPLES = 5, 3, 200
# A term or a floor under this fraction of every error counts as absent.
NEGLIGIBLE = 0.02


class ScalingLaw(NamedTuple):
    floor: float
    data_coefficient: float
    data_exponent: float
    model_coefficient: float
    model_exponent: float

    def compute_terms(self, data: ArrayLike, parameters: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        return (
            self.data_coefficient / np.asarray(data, float) ** self.data_exponent,
            self.model_coefficient / np.asarray(parameters, float) ** self.model_exponent,
        )

    def predict(self, data: ArrayLike, parameters: ArrayLike) -> np.ndarray:
        return self.floor + np.add(*self.compute_terms(data, parameters))

    def compute_optimal_allocation(self, product: float) -> tuple[float, float]:
        """The transitions and parameters of least error, where compute fixes their `product`."""
        alpha, beta = self.data_exponent, self.model_exponent
        balance = beta * self.model_coefficient / (alpha * self.data_coefficient)
        parameters = np.exp((np.log(balance) + alpha * np.log(product)) / (alpha + beta))
        return product / parameters, parameters


@dataclass(frozen=True)
class ScalingFit:
    law: ScalingLaw
    resampled: list[ScalingLaw]
    """Fits to points of the grid that are drawn with replacement, each with all of its seeds."""
    unidentified: dict[str, str]
    """For each field of the law that the grid does not identify, the reason."""


def fit_scaling_law(data: ArrayLike, parameters: ArrayLike, errors: ArrayLike) -> ScalingFit:
    """Huber's loss on log errors. `data` and `parameters` are `(points,)`, and `errors` `(points, seeds)`."""
    sizes, log_errors = np.log(np.column_stack([data, parameters])), np.log(np.asarray(errors))
    centre, typical = sizes.mean(axis=0), log_errors.mean()
    sizes = sizes - centre
    starts = [
        np.array([log_errors.min() - 1, typical - 1, alpha, typical - 1, beta])
        for alpha, beta in itertools.product([0.3, 1.5], repeat=2)
    ]
    best, rng = _fit(sizes, log_errors, starts), np.random.default_rng(0)
    # A second start, since a resample that only begins at the best fit may never leave it.
    draws = enumerate(rng.integers(len(sizes), size=(RESAMPLES, len(sizes))))
    refits = [_fit(sizes[rows], log_errors[rows], [best, starts[i % len(starts)]]) for i, rows in draws]
    law, *resampled = (
        ScalingLaw(np.exp(e), np.exp(a + alpha * centre[0]), alpha, np.exp(b + beta * centre[1]), beta)
        for e, a, alpha, b, beta in [best, *refits]
    )
    return ScalingFit(
        law,
        resampled,
        _find_unidentified_parameters(law, resampled, np.asarray(data), np.asarray(parameters)),
    )


def _fit(sizes: np.ndarray, log_errors: np.ndarray, starts: list[np.ndarray]) -> np.ndarray:
    """Fit the logs of E, A and B, so they stay positive. Centred `sizes` decorrelate A from α."""
    log_data, log_parameters = np.repeat(sizes, log_errors.shape[1], axis=0).T

    def compute_terms(guess: np.ndarray) -> np.ndarray:
        e, a, alpha, b, beta = guess
        return np.exp([np.full_like(log_data, e), a - alpha * log_data, b - beta * log_parameters])

    def compute_jacobian(guess: np.ndarray) -> np.ndarray:
        floor, data, model = compute_terms(guess) / compute_terms(guess).sum(axis=0)
        return np.stack([floor, data, -data * log_data, model, -model * log_parameters], axis=1)

    low, high = log_errors.min() - 20, log_errors.max() + 5
    bounds = np.array([[low, low, 0, low, 0], [high, high, LARGEST_EXPONENT, high, LARGEST_EXPONENT]])
    fits = (
        optimize.least_squares(
            lambda guess: np.log(compute_terms(guess).sum(axis=0)) - log_errors.ravel(),
            start.clip(*bounds),
            compute_jacobian,
            bounds,
            loss="huber",
            f_scale=HUBER_DELTA,
            max_nfev=100,
        )
        for start in starts
    )
    return min(fits, key=lambda fit: fit.cost).x


def _find_unidentified_parameters(
    law: ScalingLaw, resampled: list[ScalingLaw], data: np.ndarray, parameters: np.ndarray
) -> dict[str, str]:
    reasons, errors = dict[str, str](), law.predict(data, parameters)
    for axis, sizes, term in zip(
        ("data", "model"), (data, parameters), law.compute_terms(data, parameters), strict=True
    ):
        low, high = np.quantile([getattr(fit, f"{axis}_exponent") for fit in resampled], [0.025, 0.975])
        if len(set(sizes)) < LEVELS_NEEDED:
            reason = f"it has fewer than {LEVELS_NEEDED} sizes of the {axis}"
        elif ((term - term.min()) / errors).max() < NEGLIGIBLE:
            reason = f"the error does not fall with the size of the {axis}"
        elif low < 0.01 or high > LARGEST_EXPONENT - 0.01:
            reason = f"resamples put the exponent anywhere from {low:.2f} to {high:.2f}"
        else:
            continue
        reasons |= dict.fromkeys([f"{axis}_coefficient", f"{axis}_exponent"], reason)
    floors = np.quantile([fit.floor for fit in resampled], [0.025, 0.975])
    if floors[0] < NEGLIGIBLE * errors.min():
        reasons["floor"] = f"no floor shows yet, and resamples put it anywhere from 0 to {floors[1]:.2g}"
    return reasons
