"""What stays fixed through an episode: the object, and the recording session's appearance."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# Height over width, squareness of the outline, taper and waist. The last says whether the sides are flat.
SHAPES = {
    "ball": ((1.0, 1.0), 2, (0, 0), (0, 0), False),
    "egg": ((1.3, 1.7), 2, (-0.2, 0.2), (0, 0), False),
    "can": ((1.1, 1.8), 8, (0, 0), (0, 0), False),
    "cone": ((1.2, 1.8), 6, (-0.3, -0.15), (0, 0), False),
    "peanut": ((1.5, 1.9), 3, (0, 0), (0.25, 0.4), False),
    "box": ((1.0, 1.6), 12, (0, 0), (0, 0), True),
}
# Heights of two waves that cross at a right angle.
TEXTURES = {"smooth": (0, 0), "ridged": (0.0012, 0), "knurled": (0.0009, 0.0009)}


class Objects(NamedTuple):
    """Heights count from an object's base. Every field has a leading axis B."""

    half_width: np.ndarray
    half_height: np.ndarray
    squareness: np.ndarray
    taper: np.ndarray
    waist: np.ndarray
    is_flat: np.ndarray
    wave_heights: np.ndarray
    wave_period: np.ndarray
    wave_angle: np.ndarray
    colour: np.ndarray

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Objects":
        aspect, squareness, taper, waist, is_flat = list(SHAPES.values())[rng.integers(len(SHAPES))]
        half_width = rng.uniform(0.09, 0.15)
        return _build_single_batch(
            cls,
            half_width=half_width,
            half_height=half_width * rng.uniform(*aspect),
            squareness=squareness,
            taper=rng.uniform(*taper),
            waist=rng.uniform(*waist),
            is_flat=is_flat,
            wave_heights=list(TEXTURES.values())[rng.integers(len(TEXTURES))],
            wave_period=rng.uniform(0.05, 0.09),
            wave_angle=rng.uniform(0, np.pi),
            colour=rng.permutation([rng.uniform(170, 220), rng.uniform(60, 200), rng.uniform(30, 80)]),
        )

    def compute_half_widths(self, heights: np.ndarray) -> np.ndarray:
        """Half the width at heights `(B, n)`: 0 where there is no object."""
        level = np.clip(heights / self.half_height[:, None] - 1, -1, 1)
        power = self.squareness[:, None]
        rounded = (1 - np.abs(level) ** power) ** (1 / power)
        pinched = 1 - self.waist[:, None] * (1 - level**2) ** 4
        return self.half_width[:, None] * rounded * pinched * (1 + self.taper[:, None] * level)


class SessionAppearance(NamedTuple):
    """How a session's sensors render the same world. After B, the gel's fields have an axis of 2 fingers."""

    light_power: np.ndarray
    light_turn: np.ndarray
    glow_shift: np.ndarray
    gel_tint: np.ndarray
    gel_gain: np.ndarray
    room_light: np.ndarray
    room_slope: np.ndarray
    camera_shift: np.ndarray
    camera_roll: np.ndarray
    camera_zoom: np.ndarray

    @classmethod
    def draw(cls, rng: np.random.Generator, drift: float) -> "SessionAppearance":
        def sample_offset(limit: float, *shape: int) -> np.ndarray:
            return drift * rng.uniform(-limit, limit, shape)

        return _build_single_batch(
            cls,
            light_power=1 + sample_offset(0.2, 2, 3),
            light_turn=sample_offset(np.radians(6), 2, 3),
            glow_shift=sample_offset(0.1, 2, 2),
            gel_tint=1 + sample_offset(0.15, 2, 3),
            gel_gain=1 + sample_offset(0.15, 2),
            room_light=(1 + sample_offset(0.2)) * (1 + sample_offset(0.12, 3)),
            room_slope=sample_offset(0.25, 2),
            camera_shift=sample_offset(0.06, 2),
            camera_roll=sample_offset(np.radians(4)),
            camera_zoom=1 + sample_offset(0.05),
        )


def concatenate_batches[Arrays: tuple](batches: Sequence[Arrays]) -> Arrays:
    return type(batches[0])(*map(np.concatenate, zip(*batches, strict=True)))


def select_from_batch[Arrays: tuple](batch: Arrays, index: Any) -> Arrays:
    return type(batch)(*(field[index] for field in batch))


def _build_single_batch[Arrays: tuple](kind: type[Arrays], **fields: Any) -> Arrays:
    return kind(**{name: np.array([value]) for name, value in fields.items()})
