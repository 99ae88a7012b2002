"""Quasi-static mechanics in the camera's plane. The fingers close along x, and slide up and down."""

from typing import NamedTuple

import numpy as np

from truejepa.envs.grasp.scene import Objects
from truejepa.episode import ActionSpec

ACTION_SPEC = ActionSpec(
    dim=3,
    axes=("x", "z", "open"),
    embodiment="parallel-gripper-3dof",
    units=("u", "u", "u"),
    low=(-1, -1, -1),
    high=(1, 1, 1),
)
STATE_AXES = ("offset", "height", "opening", "object_width", "depth_left", "depth_right")
RATE = 10

PAD = 0.32
SPEEDS = np.array([0.02, 0.02, 0.035])
X_RANGE, Z_RANGE, MAX_HALF_OPENING = (-0.12, 0.12), (0.06, 0.28), 0.3
# The motor stalls at this depth in the gel, and the gel slows it before that.
MAX_DEPTH, SQUEEZE_SPEED = 0.02, 0.008
# The object slides over the table once one finger presses this much deeper than the other.
TABLE_FRICTION = 0.008
# The gel follows a sliding object this far, and then slips.
MAX_SHEAR = 0.012


class Pose(NamedTuple):
    """Every field has a leading axis B. `depth` and `shear` then have one of 2 fingers."""

    x: np.ndarray
    z: np.ndarray
    half_opening: np.ndarray
    object_x: np.ndarray
    depth: np.ndarray
    shear: np.ndarray

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Pose":
        """Open around the object, and clear of it."""
        x, z = rng.uniform(-0.08, 0.08, 1), rng.uniform(*Z_RANGE, 1)
        return cls(x, z, rng.uniform(0.24, 0.3, 1), x + rng.uniform(-0.04, 0.04), *np.zeros((2, 1, 2)))

    def state(self, objects: Objects) -> np.ndarray:
        """Relative to the object and the table, since a camera that has moved shows nothing else."""
        width = 2 * compute_reach(objects, self.z)
        axes = [self.x - self.object_x, self.z, 2 * self.half_opening, width, *self.depth.T]
        return np.stack(axes, axis=1).astype(np.float32)


def compute_reach(objects: Objects, z: np.ndarray) -> np.ndarray:
    """How far from its centre the object sticks out, within the span of pads at the height `z`."""
    return objects.compute_half_widths(z[:, None] + np.linspace(-PAD / 2, PAD / 2, 65)).max(axis=1)


def move_pose(pose: Pose, objects: Objects, actions: np.ndarray) -> Pose:
    dx, dz, opening = (SPEEDS * np.clip(actions, -1, 1)).T
    x, z = np.clip(pose.x + dx, *X_RANGE), np.clip(pose.z + dz, *Z_RANGE)
    surface = compute_reach(objects, z)
    slowest = np.minimum(pose.half_opening, surface) - SQUEEZE_SPEED
    tightest = np.maximum(slowest, surface - MAX_DEPTH)
    half_opening = np.clip(pose.half_opening + opening, tightest, MAX_HALF_OPENING)
    squeeze = surface - half_opening
    # How far off centre the object can stay: by its clearance, and then by what friction holds.
    slack = np.maximum(TABLE_FRICTION - squeeze, TABLE_FRICTION / 2)
    offset = np.clip(pose.object_x - x, -slack, slack)
    depth = np.maximum(np.stack([squeeze - offset, squeeze + offset], axis=1), 0)
    grip = MAX_SHEAR * np.minimum(depth / MAX_DEPTH, 1)
    shear = np.clip(pose.shear + (z - pose.z)[:, None], -grip, grip)
    return Pose(x, z, half_opening, x + offset, depth, shear)
