"""Classifies each axis of the true state for the gate, and maps raw state to probe targets.

The classification reads only the data, so no axis leaves the gate because a model scores badly on it.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from truejepa.data.shards import Shards
from truejepa.data.windows import Windows, WindowShape
from truejepa.episode import find_state_column
from truejepa.errors import ConfigError
from truejepa.metrics.probe import ROUNDING, LinearProbe, StateProbeR2
from truejepa.report import GIVEN_AXIS_R2, AxisRole, StateAxis
from truejepa.stats.sampling import select_evenly

MAX_EPISODES_SCANNED = 2048
MAX_STATISTICS_ROWS = 2**16
MAX_VECTOR_WINDOWS = 8192
FULL_TURN_RADIANS, FULL_TURN_DEGREES = 2 * math.pi, 360.0
# Wide enough for quaternions that were logged with three decimals, or in half precision.
UNIT_NORM_TOLERANCE = 2e-3
TARGET_COUNTS = {"linear": 1, "angle": 2, "quaternion": 10}


class StateMapping:
    """Maps raw state `(..., S)` to probe targets `(..., K)`. Each axis owns one slice of the targets."""

    def __init__(self, axes: Sequence[StateAxis], variances: Sequence[float] = ()) -> None:
        """`variances` holds each axis's variance on the fit split, summed over its targets."""
        self.axes, self.variances = tuple(axes), tuple(variances)
        self.target_counts = [TARGET_COUNTS[axis.kind] for axis in self.axes]
        self.target_dim = sum(self.target_counts)
        self.gated_indices = [index for index, axis in enumerate(self.axes) if axis.role == "gated"]
        self.target_slices = [slice(*ends) for ends in pairwise(accumulate(self.target_counts, initial=0))]

    def compute_targets(self, state: Tensor) -> Tensor:
        """The targets in float64, on the device of `state`."""
        state = state.double()
        return torch.cat([_compute_axis_targets(axis, state) for axis in self.axes], dim=-1)

    def sum_by_axis(self, values: Tensor) -> Tensor:
        """Reduces `values` `(..., K)` to `(..., len(axes))`."""
        return torch.stack([values[..., columns].sum(dim=-1) for columns in self.target_slices], dim=-1)

    def compute_probe_errors(self, probed: Tensor, targets: Tensor) -> Tensor:
        """The squared error `(...)` in the state's own units, averaged over the gated axes."""
        return self.sum_by_axis((probed - targets).square())[..., self.gated_indices].mean(dim=-1)

    def compute_standardized_errors(self, probed: Tensor, targets: Tensor) -> Tensor:
        """The squared error `(..., len(gated_indices))` of each gated axis over that axis's variance."""
        errors = self.sum_by_axis((probed - targets).square())[..., self.gated_indices]
        return errors / errors.new_tensor([self.variances[index] for index in self.gated_indices])

    def build_r2_metric(self, episode_count: int, axis_indices: Sequence[int] | None = None) -> StateProbeR2:
        """R² of all K targets, averaged over `axis_indices`, which default to the gated axes."""
        indices = self.gated_indices if axis_indices is None else axis_indices
        return StateProbeR2(episode_count, self.target_dim, [self.target_slices[index] for index in indices])


def build_state_mapping(
    shards: Shards,
    fit_episodes: np.ndarray,
    scored_episodes: np.ndarray,
    num_frames: int = 1,
    selected_axes: Sequence[str | int] | None = None,
) -> StateMapping:
    """Classify the state axes of `shards`, which must have true state.

    Angles and quaternions are detected in `fit_episodes`. `scored_episodes` are those that the probe is
    scored on, `num_frames` is the number of frames in an observation, and `selected_axes` is
    `evaluator.latents.state_axes`.
    """
    names = shards.spec.state_axes
    selected_columns = select_state_columns(names, selected_axes)
    fit_states = _read_states(shards, fit_episodes)
    geometry = StateMapping(list(_detect_axes(names, shards.spec.state_angles, fit_states)))
    variances = _compute_variances(geometry, fit_states)
    scored_variances = _compute_variances(geometry, _read_states(shards, scored_episodes))
    shape = WindowShape(num_frames=num_frames)
    input_r2 = _probe_vector_inputs(
        geometry,
        *(Windows(shards, episodes, shape, with_state=True) for episodes in (fit_episodes, scored_episodes)),
    )
    axes = []
    for index, axis in enumerate(geometry.axes):
        role: AxisRole = "gated"
        if not variances[index] or not scored_variances[index]:
            role = "constant"
        elif input_r2[index] >= GIVEN_AXIS_R2:
            role = "given"
        elif selected_columns.isdisjoint(axis.columns):
            role = "deselected"
        given_by = tuple(shards.spec.vectors) if role == "given" else ()
        axes.append(axis.model_copy(update={"role": role, "given_by": given_by}))
    return StateMapping(axes, variances)


def select_state_columns(names: Sequence[str], selected_axes: Sequence[str | int] | None) -> set[int]:
    """The columns that `evaluator.latents.state_axes` selects. None selects all."""
    if selected_axes is None:
        return set(range(len(names)))
    if not names:
        raise ConfigError(
            "The data has no true state. Remove evaluator.latents.state_axes, or import it with --state."
        )
    return {find_state_column(names, axis, "evaluator.latents.state_axes") for axis in selected_axes}


def detect_period(trajectories: Sequence[np.ndarray]) -> float | None:
    """The period of an axis that wraps around, from its values `(T,)` in each episode. Otherwise None."""
    values = np.concatenate(trajectories)
    steps = np.abs(np.concatenate([np.diff(trajectory) for trajectory in trajectories]))
    extent = float(np.ptp(values))
    if not extent:
        return None
    period = next((p for p in (FULL_TURN_RADIANS, FULL_TURN_DEGREES) if 0.9 < extent / p < 1.01), extent)
    # A wrap is a step of nearly one period. Noise and resets also cause many steps of medium size.
    wrap_count = np.count_nonzero(steps > 0.75 * period)
    medium_step_count = np.count_nonzero(steps > 0.25 * period) - wrap_count
    if wrap_count <= 4 * medium_step_count:
        return None
    if period in (FULL_TURN_RADIANS, FULL_TURN_DEGREES):
        return period
    # A binary axis, such as a gripper's state, also jumps across its range, but does not fill it evenly.
    bin_counts, _ = np.histogram(values, bins=8)
    return period if bin_counts.max() <= 4 * bin_counts.min() else None


def _read_states(shards: Shards, episodes: np.ndarray) -> list[np.ndarray]:
    indices = episodes[select_evenly(len(episodes), MAX_EPISODES_SCANNED)]
    return [np.asarray(shards[int(index)].state) for index in indices]


def _detect_axes(
    names: Sequence[str], declared_angles: Sequence[str], states: Sequence[np.ndarray]
) -> Iterator[StateAxis]:
    rows, column = np.concatenate(states), 0
    while column < len(names):
        group = slice(column, column + 4)
        if set(names[group]).isdisjoint(declared_angles) and _is_quaternion(rows, column):
            axis = StateAxis(
                name="+".join(names[group]), columns=tuple(range(column, column + 4)), kind="quaternion"
            )
        else:
            period = detect_period([state[:, column] for state in states])
            if period is None and names[column] in declared_angles:
                # Radians that span more than two turns are then probed almost as a linear axis.
                is_degrees = np.abs(rows[:, column]).max() > 2 * FULL_TURN_RADIANS
                period = FULL_TURN_DEGREES if is_degrees else FULL_TURN_RADIANS
            axis = StateAxis(
                name=names[column], columns=(column,), kind="angle" if period else "linear", period=period
            )
        yield axis
        column += len(axis.columns)


def _is_quaternion(rows: np.ndarray, column: int) -> bool:
    """Whether the four columns of `rows` from `column` on are a unit quaternion."""
    # Near the identity rotation, a small neighbouring axis can replace a component within the tolerance.
    error, *shifted_errors = (
        _compute_norm_error(rows[:, first : first + 4]) for first in range(column, column + 4)
    )
    is_one_hot = np.isin(rows[:, column : column + 4], (0, 1)).all()
    return error <= min(UNIT_NORM_TOLERANCE, 2 * min(shifted_errors)) and not is_one_hot


def _compute_norm_error(rows: np.ndarray) -> float:
    """The largest deviation from unit norm. It is infinite unless `rows` has four columns."""
    return float(np.abs(np.linalg.norm(rows, axis=1) - 1).max()) if rows.shape[1] == 4 else math.inf


def _compute_axis_targets(axis: StateAxis, state: Tensor) -> Tensor:
    values = state[..., axis.columns[0] : axis.columns[-1] + 1]
    if axis.period:
        # On a circle of this radius, a small error has the same size as in the axis's own units.
        radius = axis.period / FULL_TURN_RADIANS
        return radius * torch.cat([(values / radius).cos(), (values / radius).sin()], dim=-1)
    if axis.kind == "quaternion":
        # The distinct entries of q qᵀ, which is the same for q and −q in either component order.
        # The off-diagonal entries stand for two each, so distances equal the Frobenius norm.
        row, column = torch.triu_indices(4, 4, offset=1, device=state.device)
        return torch.cat([values.square(), math.sqrt(2) * values[..., row] * values[..., column]], dim=-1)
    return values


def _compute_variances(mapping: StateMapping, states: Sequence[np.ndarray]) -> list[float]:
    """Each axis's variance, summed over its targets. It is 0 where it is only float32 rounding."""
    rows = np.concatenate(states)
    targets = mapping.compute_targets(torch.from_numpy(rows[select_evenly(len(rows), MAX_STATISTICS_ROWS)]))
    variances = mapping.sum_by_axis(targets.var(dim=0, correction=0))
    return (variances * (variances > ROUNDING * mapping.sum_by_axis(targets.square().mean(dim=0)))).tolist()


def _probe_vector_inputs(mapping: StateMapping, fit: Windows, scored: Windows) -> list[float]:
    """Each axis's R² under a linear probe from the raw vector inputs.

    Both the targets and the raw columns are probed, and the higher R² counts: an input that copies an
    angle is linear in the raw column, but not in its cosine and sine.
    """
    spec = fit.shards.spec
    if not spec.vectors or not len(fit) or not len(scored):
        return [0.0] * len(mapping.axes)

    def read_batches(windows: Windows) -> Iterator[tuple[Tensor, Tensor]]:
        for indices in windows.sample_batches(MAX_VECTOR_WINDOWS):
            batch = windows.gather(indices)
            assert batch.state is not None
            inputs = torch.cat([batch.streams[name].flatten(1) for name in spec.vectors], dim=1)
            yield inputs, torch.cat([mapping.compute_targets(batch.state[:, 0]), batch.state[:, 0]], dim=1)

    input_dim = fit.shape.num_frames * sum(spec.streams[name].shape[0] for name in spec.vectors)
    output_dim = mapping.target_dim + len(spec.state_axes)
    probe = LinearProbe(input_dim, output_dim)
    for inputs, outputs in read_batches(fit):
        probe.update(inputs, outputs)
    raw_slices = [
        slice(mapping.target_dim + axis.columns[0], mapping.target_dim + axis.columns[-1] + 1)
        for axis in mapping.axes
    ]
    fitted_probe, r2 = probe.compute(), StateProbeR2(1, output_dim, mapping.target_slices + raw_slices)
    for inputs, outputs in read_batches(scored):
        r2.update(fitted_probe(inputs), outputs, torch.zeros(len(inputs), dtype=torch.long))
    return np.nan_to_num(r2.compute_by_axis()).reshape(2, -1).max(axis=0).tolist()
