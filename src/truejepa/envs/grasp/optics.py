"""Poses to float32 images on the 0–255 scale.

Powers and sines are taken in float64, since in float32 they differ between processors and would
change the stored bytes. Work on whole images is float32 arithmetic, which is the same everywhere.
"""

import numpy as np
from scipy.ndimage import gaussian_filter

from truejepa.envs.grasp.physics import PAD, Pose, compute_reach
from truejepa.envs.grasp.scene import Objects, SessionAppearance

# Red, green and blue lamps shine across the gel from three sides. Colours are for the flat gel's centre.
LAMP_COLOURS = np.array([[114, 8, 12], [6, 76, 14], [10, 12, 106]], np.float32)
LAMP_ANGLES = np.radians([108, -18, 245])
# Each lamp's glow on the flat gel: its centre and its width, across and up the pad.
GLOW_CENTRES = np.array([[0, -0.12], [0, 0.1], [0.02, 0.15]])
GLOW_WIDTHS = np.array([[0.72, 0.6], [1.9, 1.8], [1.25, 1.1]])
AMBIENT = 18
SLOPE_RESPONSE, DEPTH_RESPONSE = 2.0, 14.0
MARKERS_PER_SIDE = 7

WALL, TABLE, METAL, GEL = np.array([[150, 155, 160], [115, 90, 70], [45, 48, 56], [225, 225, 215]])
BASE_LEVEL, FINGER, PALM = -0.25, 0.06, 0.5
# Each object has a slim foot, so that the fingers can reach its base without striking the table.
FOOT_HEIGHT, FOOT_HALF_WIDTH = 0.1, 0.025


def compute_indentation(pose: Pose, objects: Objects, size: int) -> np.ndarray:
    """How deep the object presses into each pad, `(B, 2, H, W)`. True contact is where this is above 0."""
    across = PAD / 2 * _compute_pixel_centres(size)
    heights = pose.z[:, None] - across
    outline = objects.compute_half_widths(heights)
    off_axis = np.minimum(across.astype(np.float32) ** 2 / np.maximum(_broadcast_rows(outline), 1e-6) ** 2, 1)
    flat = 1 - np.square(np.square(np.square(np.minimum(1.5 * off_axis, 1))))
    surface = _broadcast_rows(outline) * np.where(objects.is_flat[:, None, None], flat, np.sqrt(1 - off_axis))
    for wave, angle in enumerate([objects.wave_angle, objects.wave_angle + np.pi / 2]):
        frequency = (2 * np.pi / objects.wave_period)[:, None]
        up, side = frequency * np.sin(angle)[:, None] * heights, frequency * np.cos(angle)[:, None] * across
        ripple = _broadcast_rows(np.cos(up)) * _broadcast_columns(np.cos(side)) - _broadcast_rows(
            np.sin(up)
        ) * _broadcast_columns(np.sin(side))
        surface += _broadcast_rows(objects.wave_heights[:, wave, None]) * (ripple - 1)
    plane = (compute_reach(objects, pose.z)[:, None] - pose.depth).astype(np.float32)[..., None, None]
    # The fingers face each other, so they see the object mirrored.
    pressed = np.stack([surface, surface[..., ::-1]], axis=1) - plane
    return np.maximum(pressed, 0) * (pose.depth > 0)[..., None, None]


def render_touch(
    pressed: np.ndarray, shear: np.ndarray, appearance: SessionAppearance, markers: bool
) -> np.ndarray:
    """Indentations `(B, 2, H, W)` as both pads' cameras see them: `(B, 2, 3, H, W)`."""
    size = pressed.shape[-1]
    # The gel rounds off edges, and sags a little around what presses it.
    height = 0.8 * _blur_maps(pressed, size / 60) + 0.2 * _blur_maps(pressed, size / 14)
    down, right = np.gradient(height, PAD / size, axis=(2, 3))
    tilt = SLOPE_RESPONSE / np.sqrt(1 + down**2 + right**2)
    angles = (LAMP_ANGLES + appearance.light_turn)[..., None, None]
    facing = np.sin(angles).astype(np.float32) * (tilt * down)[:, :, None]
    facing -= np.cos(angles).astype(np.float32) * (tilt * right)[:, :, None]
    lit = _compute_illumination(appearance, size) * np.maximum(
        facing + (1 + DEPTH_RESPONSE * height)[:, :, None], 0
    )
    lamps = (lit[:, :, lamp, None] * LAMP_COLOURS[lamp, :, None, None] for lamp in range(3))
    image = np.asarray(AMBIENT + sum(lamps))
    if markers:
        dragged = shear.astype(np.float32)[..., None, None] * np.minimum(height / 0.004, 1)
        image *= _render_markers(0.02 * right, 0.02 * down - dragged)[:, :, None]
    return image * (appearance.gel_tint * appearance.gel_gain[..., None]).astype(np.float32)[..., None, None]


def render_view(pose: Pose, objects: Objects, appearance: SessionAppearance, size: int) -> np.ndarray:
    """The scene from the side, `(B, 3, H, W)`."""
    across, up = (
        _compute_pixel_centres(size)[None, None] / 2,
        -_compute_pixel_centres(size)[None, :, None] / 2,
    )
    zoom, roll = appearance.camera_zoom[:, None, None], appearance.camera_roll[:, None, None]
    shift_x, shift_z = appearance.camera_shift.T[..., None, None]
    x = ((across * np.cos(roll) - up * np.sin(roll)) / zoom + shift_x).astype(np.float32)
    z = ((across * np.sin(roll) + up * np.cos(roll)) / zoom + shift_z - BASE_LEVEL).astype(np.float32)

    def compute_coverage(inside: np.ndarray) -> np.ndarray:
        """The fraction of each pixel within a shape, given the distance from its centre to the edge."""
        return np.clip(inside * np.float32(size) + 0.5, 0, 1)

    def blend_colour(coverage: np.ndarray, colour: np.ndarray) -> None:
        image[...] += coverage[:, None] * (colour.astype(np.float32) - image)

    image = np.empty((len(pose.x), 3, size, size), np.float32)
    image[...] = WALL[:, None, None]
    off_axis = np.abs(x - _broadcast_per_image(pose.object_x))
    foot = compute_coverage(FOOT_HALF_WIDTH - off_axis) * compute_coverage(-z)
    blend_colour(np.maximum(foot, compute_coverage(-z - FOOT_HEIGHT)), TABLE[:, None, None])
    levels = np.linspace(0, 1, 257) * 0.6
    level_index = np.clip(np.rint(z * np.float32(256 / 0.6)), 0, 256).astype(np.intp)
    outline = objects.compute_half_widths(np.broadcast_to(levels, (len(objects.taper), 257))).astype(
        np.float32
    )
    half_width = outline[np.arange(len(outline))[:, None, None], level_index]
    body = compute_coverage(half_width - off_axis) * compute_coverage(
        np.minimum(z, _broadcast_per_image(2 * objects.half_height) - z)
    )
    curve = np.minimum(off_axis / np.maximum(half_width, 1e-6), 1) ** 2 * ~objects.is_flat[:, None, None]
    blend_colour(body, objects.colour.astype(np.float32)[..., None, None] * (1 - 0.4 * curve[:, None]))

    outward, above = (
        np.abs(x - _broadcast_per_image(pose.x)) - _broadcast_per_image(pose.half_opening),
        z - _broadcast_per_image(pose.z),
    )
    within = compute_coverage(FINGER - outward)
    finger = compute_coverage(outward) * within * compute_coverage(above + PAD / 2)
    blend_colour(np.maximum(finger, within * compute_coverage(above - PALM)), METAL[:, None, None])
    blend_colour(
        finger * compute_coverage(FINGER / 2 - outward) * compute_coverage(PAD / 2 - above),
        GEL[:, None, None],
    )
    slope_x, slope_z = appearance.room_slope.T[..., None, None]
    lighting = appearance.room_light[..., None, None] * (1 + slope_x * across + slope_z * up)[:, None]
    return image * lighting.astype(np.float32)


def _compute_illumination(appearance: SessionAppearance, size: int) -> np.ndarray:
    centres = GLOW_CENTRES + appearance.glow_shift[:, :, None]
    profiles = np.exp(
        -(((_compute_pixel_centres(size) - centres[..., None]) / GLOW_WIDTHS[..., None]) ** 2) / 2
    )
    across, up = profiles[..., 0, :], profiles[..., 1, ::-1]
    return ((appearance.light_power[..., None] * up)[..., None] * across[..., None, :]).astype(np.float32)


def _render_markers(right: np.ndarray, down: np.ndarray) -> np.ndarray:
    """Dark dots on a grid that the gel has carried along."""
    centres = _compute_pixel_centres(right.shape[-1]).astype(np.float32) / 2
    across = (MARKERS_PER_SIDE * (centres + right / PAD) + 0.5) % 1 - 0.5
    along = (MARKERS_PER_SIDE * (centres[:, None] + down / PAD) + 0.5) % 1 - 0.5
    return 1 - 0.7 * np.maximum(1 - (across**2 + along**2) / 0.06, 0) ** 2


def _compute_pixel_centres(size: int) -> np.ndarray:
    return (2 * np.arange(size) + 1) / size - 1


def _blur_maps(maps: np.ndarray, sigma: float) -> np.ndarray:
    return gaussian_filter(maps, sigma, mode="nearest", truncate=3, axes=(-2, -1))


def _broadcast_per_image(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32)[:, None, None]


def _broadcast_rows(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32)[:, :, None]


def _broadcast_columns(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32)[:, None, :]
