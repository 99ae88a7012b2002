"""The simulator's settings and its sensors, shared by stored data and the live env."""

from typing import NamedTuple

import numpy as np
from pydantic import Field
from scipy.special import ndtri

from truejepa.envs.grasp import optics
from truejepa.envs.grasp.physics import Pose
from truejepa.envs.grasp.scene import Objects, SessionAppearance, select_from_batch
from truejepa.envs.uri import UriParams
from truejepa.episode import MAX_IMAGE_SIZE

FINGERS = ("tactile_left", "tactile_right")
# Normal noise at 256 levels costs one random byte a value.
NORMAL_LEVELS = ndtri((np.arange(256) + 0.5) / 256).astype(np.float32)


class SensorReadings(NamedTuple):
    streams: dict[str, np.ndarray]
    """uint8 `(B, 3, H, W)`."""
    contact: np.ndarray
    """bool `(B, 2, H, W)`: where the object truly touches each pad."""


class GraspWorld(UriParams):
    image_size: int = Field(default=48, ge=16, le=MAX_IMAGE_SIZE)
    markers: bool = False
    noise: float = Field(default=1, ge=0, le=20, description="std on the 0–255 scale")
    drift: float = Field(default=1, ge=0, le=3, description="how far sessions differ")

    def sample_appearance(self, seed: int, session: int) -> SessionAppearance:
        return SessionAppearance.draw(np.random.default_rng([seed, 0, session]), self.drift)

    def render_references(self, appearance: SessionAppearance) -> dict[str, np.ndarray]:
        """Each pad untouched and free of noise, as uint8 `(B, 3, H, W)`."""
        return dict(
            zip(FINGERS, _quantize_images(self._render_no_contact(appearance)).swapaxes(0, 1), strict=True)
        )

    def render_sensors(
        self, pose: Pose, objects: Objects, appearance: SessionAppearance, rng: np.random.Generator
    ) -> SensorReadings:
        """`objects` and `appearance` have a row for each pose, or one row for all."""
        count, size = len(pose.x), self.image_size
        images = np.empty((count, 3, 3, size, size), np.float32)
        images[:, 0] = optics.render_view(pose, objects, appearance, size)
        images[:, 1:] = self._render_no_contact(appearance)
        contact = np.zeros((count, 2, size, size), bool)
        if (touching := np.flatnonzero(pose.depth.any(axis=1))).size:
            rows = touching % len(appearance.gel_gain)
            pressed = optics.compute_indentation(
                select_from_batch(pose, touching), select_from_batch(objects, rows), size
            )
            images[touching, 1:] = optics.render_touch(
                pressed, pose.shear[touching], select_from_batch(appearance, rows), self.markers
            )
            contact[touching] = pressed > 0
        images += (np.float32(self.noise) * NORMAL_LEVELS).take(
            rng.integers(256, size=images.shape, dtype="u1")
        )
        return SensorReadings(
            dict(zip(("view", *FINGERS), _quantize_images(images).swapaxes(0, 1), strict=True)), contact
        )

    def _render_no_contact(self, appearance: SessionAppearance) -> np.ndarray:
        flat = np.zeros((len(appearance.gel_gain), 2, self.image_size, self.image_size), np.float32)
        return optics.render_touch(flat, flat[..., 0, 0], appearance, self.markers)


def _quantize_images(images: np.ndarray) -> np.ndarray:
    return np.rint(images.clip(0, 255, out=images), out=images).astype(np.uint8)
