"""A wall down the middle of the unit square, with one door. Points on its faces are outside it."""

import numpy as np

# Exact in float32, so a dot that stops at a face lies on it and not inside.
LEFT, RIGHT, DOOR_TOP, DOOR_BOTTOM = 30 / 64, 34 / 64, 10 / 64, 24 / 64
BLOCKS = np.array([[[LEFT, -1], [RIGHT, DOOR_TOP]], [[LEFT, DOOR_BOTTOM], [RIGHT, 2]]])
"""The two parts of the wall, each as its lowest and its highest corner."""
CORNERS = np.array([[x, y] for x in (LEFT, RIGHT) for y in (DOOR_TOP, DOOR_BOTTOM)])
# Tolerance for a segment that only touches a corner.
INTERSECTION_TOLERANCE = 1e-9


def is_inside(points: np.ndarray) -> np.ndarray:
    """Which of `points` `(..., 2)` lie inside the wall."""
    points = points[..., None, :]
    return np.asarray(((BLOCKS[:, 0] < points) & (points < BLOCKS[:, 1])).all(axis=-1).any(axis=-1))


def move_outside(points: np.ndarray) -> np.ndarray:
    """`points` `(B, 2)`, with those inside the wall moved to its nearer face."""
    x = np.where(is_inside(points), np.where(points[:, 0] < 0.5, LEFT, RIGHT), points[:, 0])
    return np.stack([x, points[:, 1]], axis=1)


def place_in_opposite_rooms(
    starts: np.ndarray, goals: np.ndarray, clearance: float
) -> tuple[np.ndarray, ...]:
    """Map uniform points of the unit square into opposite rooms, with goals `clearance` from the wall."""
    is_right = starts[:, 0] >= 0.5
    start_x, goal_x = LEFT * (2 * starts[:, 0] % 1), (LEFT - clearance) * goals[:, 0]
    return (
        np.stack([np.where(is_right, 1 - start_x, start_x), starts[:, 1]], axis=1),
        np.stack([np.where(is_right, goal_x, 1 - goal_x), goals[:, 1]], axis=1),
    )


def deflect_moves(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each move `(B, 2)` first hits the wall, and where it ends after sliding along it."""
    times, axes = _compute_intersections(starts, ends)
    rows, block = np.arange(len(starts)), times.argmin(axis=-1)
    time, axis = times[rows, block], axes[rows, block]
    face = BLOCKS[block, (ends < starts)[rows, axis].astype(int), axis]
    stopped = np.isfinite(time)[:, None] & (np.arange(2) == axis[:, None])
    contact = starts + time.clip(0, 1)[:, None] * (ends - starts)
    return contact, np.where(stopped, face[:, None], ends).astype(ends.dtype)


def compute_shortest_paths(starts: np.ndarray, goals: np.ndarray) -> np.ndarray:
    """Lengths `(B,)`. A shortest path is straight but for turns at the door's corners."""
    corners = np.broadcast_to(CORNERS, (len(starts), *CORNERS.shape))
    nodes = np.concatenate([starts[:, None], corners, goals[:, None]], axis=1)
    first, second = np.broadcast_arrays(nodes[:, :, None], nodes[:, None])
    is_blocked = np.isfinite(_compute_intersections(first, second)[0]).any(axis=-1)
    lengths = np.where(is_blocked, np.inf, np.linalg.norm(second - first, axis=-1))
    for via in range(1, 1 + len(CORNERS)):
        lengths = np.minimum(lengths, lengths[:, :, via, None] + lengths[:, None, via])
    return lengths[:, 0, -1]


def _compute_intersections(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each block: the fraction of the move at which it is entered, or infinity, and across which axis."""
    start = starts[..., None, None, :].astype(float)
    move = ends[..., None, None, :] - start
    with np.errstate(divide="ignore", invalid="ignore"):
        # A move along a face gives NaN, which fails each comparison below and so is no entry.
        crossings = (BLOCKS - start) / move
    near, far = crossings.min(axis=-2), crossings.max(axis=-2)
    enters, leaves = near.max(axis=-1), far.min(axis=-1)
    is_entered = np.maximum(enters, 0) + INTERSECTION_TOLERANCE < np.minimum(leaves, 1)
    return np.where(is_entered, enters, np.inf), near.argmax(axis=-1)
