"""Actions from poses: the translation and rotation between consecutive frames, in the world frame."""

import re
from collections.abc import Sequence

import numpy as np

from truejepa.data.importers.options import ROTATION_VECTOR
from truejepa.data.importers.times import split_words
from truejepa.errors import DataError

AXES = "dx", "dy", "dz", "rx", "ry", "rz"
ORDER = "x", "y", "z", "qx", "qy", "qz", "qw"
QUATERNION = re.compile(r"quat|rot|orient|(q[._]?|^r)[xyzw]$")
AXIS = re.compile(r"(?<![a-z])[qr]?[xyzw](?![a-z])")
UNIT_TOLERANCE = 0.01
# Both match the words of a name. `rx` says nothing: some robots mean a vector by it, and others an angle.
VECTOR_NAME = re.compile(r"\b(rot(ation)? ?vec(tor)?|axis ?angle|angle ?axis)s?\b")
ROTATION_NAME = re.compile(
    rf"{VECTOR_NAME.pattern}|\b(rot|rotation|ori|orientation|euler|rpy|roll|pitch|yaw)\b"
)
# A larger angle is more likely in degrees than a third full turn.
MAX_RADIANS = 4 * np.pi


def get_axis_names(columns: int, location: str) -> tuple[str, ...]:
    if columns not in (1, 2, 3, 6, 7):
        raise DataError(
            f"{location} has {columns} columns. A pose is a position of up to 3, or x, y, z and either "
            "3 columns of rotation or an xyzw quaternion. Pick the columns, as in KEY:0,1,2."
        )
    return AXES[:columns]


def normalize_poses(
    poses: np.ndarray, names: Sequence[str], key: str, rotation: str | None, location: str
) -> np.ndarray:
    """A position, or x, y, z, qx, qy, qz, qw. `rotation` is the value of --rotation."""
    # The names of concatenated columns already include their keys.
    key = "" if "+" in key else key
    if len(names) == 7:
        poses = _order_quaternion_columns(poses, names, location)
        _check_quaternions(poses, location)
    elif len(names) == 6:
        is_rotation = [_has_words(ROTATION_NAME, name) for name in names]
        order = np.argsort(is_rotation, kind="stable") if sum(is_rotation) == 3 else np.arange(6)
        if not rotation and all(_has_words(VECTOR_NAME, f"{key} {names[i]}") for i in order[3:].tolist()):
            rotation = ROTATION_VECTOR
        quaternions = _convert_to_quaternions(poses[:, order[3:]], rotation, location)
        poses = np.hstack([poses[:, order[:3]], quaternions])
    # With columns selected, the key may name a rotation that is not among them.
    elif len(names) == 3 and all(_has_words(ROTATION_NAME, n if ":" in key else f"{key} {n}") for n in names):
        raise DataError(
            f"{location} is named like a rotation, whose steps are not differences of its values. "
            "Give it after its position, as in --poses POSITION+ROTATION."
        )
    return poses


def _has_words(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.search(" ".join(split_words(name))))


def _convert_to_quaternions(angles: np.ndarray, rotation: str | None, location: str) -> np.ndarray:
    if not rotation:
        raise DataError(
            f"{location} has 6 columns, whose names do not say how the last 3 encode a rotation. Give "
            f"--rotation {ROTATION_VECTOR} for a rotation vector, or Euler axes as in --rotation xyz. "
            "For two positions, give --poses twice."
        )
    axes, _, unit = rotation.partition(":")
    if not unit and abs(angles).max() > MAX_RADIANS:
        raise DataError(
            f"{location} has an angle of {abs(angles).max():.4g}, which may be in degrees. "
            f"Give --rotation {axes}:deg or --rotation {axes}:rad."
        )
    # An import without rotations should not wait for SciPy.
    from scipy.spatial.transform import Rotation

    angles = np.radians(angles) if unit == "deg" else angles
    return (
        Rotation.from_rotvec(angles) if axes == ROTATION_VECTOR else Rotation.from_euler(axes, angles)
    ).as_quat()


def _order_quaternion_columns(poses: np.ndarray, names: Sequence[str], location: str) -> np.ndarray:
    """Seven columns as x, y, z, qx, qy, qz, qw, where their names say which is which."""
    roles = [_parse_axis_role(name.lower()) for name in names]
    if sorted(roles) == sorted(ORDER):
        return poses[:, [roles.index(role) for role in ORDER]]
    if roles[3].endswith("w") and not roles[-1].endswith("w"):
        raise DataError(
            f"{location} seems to have its quaternion's w first, in {names[3]}. "
            "Pick the columns in the order x, y, z, qx, qy, qz, qw, as in KEY:0,1,2,4,5,6,3."
        )
    return poses


def _parse_axis_role(name: str) -> str:
    """A unit may follow the axis, as in `x_mm` or `qw [1]`."""
    axis = max(AXIS.finditer(name), key=re.Match.end, default=None)
    name = name[: axis.end()] if axis else name
    return ("q" if QUATERNION.search(name) else "") + name[-1:]


def _check_quaternions(poses: np.ndarray, location: str) -> None:
    if not poses.any():
        return
    lengths = np.linalg.norm(poses[:, 3:], axis=1)
    if (bad := np.flatnonzero(abs(lengths - 1) > UNIT_TOLERANCE)).size:
        raise DataError(
            f"{location}, row {bad[0]}: the quaternion has length {lengths[bad[0]]:.3g}, not 1. "
            "Repair it, or pick the columns in the order x, y, z, qx, qy, qz, qw."
        )


def compute_pose_deltas(poses: np.ndarray) -> np.ndarray:
    """`(T + 1, n)` to `(T, axes)`: p' − p, then the rotation vector of R' R⁻¹."""
    steps = np.diff(poses[:, :3], axis=0)
    if poses.shape[1] <= 3:
        return steps
    # React stores zeros for a sensor that was not used.
    if not poses.any():
        return np.hstack([steps, steps])
    from scipy.spatial.transform import Rotation

    rotations = Rotation.from_quat(poses[:, 3:])
    return np.hstack([steps, (rotations[1:] * rotations[:-1].inv()).as_rotvec()])
