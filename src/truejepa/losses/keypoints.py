"""The term that trains keypoints without labels."""

import math

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, validate_call
from torch import Tensor, nn

from truejepa.data.windows import Batch
from truejepa.losses.base import LossTerm, Outputs
from truejepa.models.encoder import Encoder
from truejepa.models.keypoints import INPUT_SIZE, compute_pixel_centers, resize_frames
from truejepa.models.world_model import WorldModel

RENDER_SIZE = 32
RENDER_CHANNELS = 16
# In half-widths of the image.
INITIAL_SIGMA = 0.08
# Moving objects cover few pixels, so their standardised values are several times 1.
OUTPUT_GAIN = 3
# exp(-15) is negligible. Products of far smaller values are denormal, which is slow on a CPU.
MAX_SQUARED_DISTANCE = 30
# Its multiples are spread evenly around the circle.
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


class KeypointRenderer(nn.Module):
    """Keypoints `(n, K, 2)` to images `(n, 3, RENDER_SIZE, RENDER_SIZE)`.

    Its receptive field is 5 pixels, so it can draw an object only where keypoints lie on it.
    """

    def __init__(self, keypoint_count: int) -> None:
        super().__init__()
        self.log_sigma = nn.Parameter(torch.full((keypoint_count,), math.log(INITIAL_SIGMA)))
        self.layers = nn.Sequential(
            nn.Conv2d(keypoint_count, RENDER_CHANNELS, kernel_size=3, padding=1),
            nn.ReLU(),
            nn.Conv2d(RENDER_CHANNELS, 3, kernel_size=3, padding=1),
        )

    def forward(self, keypoints: Tensor) -> Tensor:
        return (
            OUTPUT_GAIN * self.layers(render_gaussians(keypoints, self.log_sigma.exp(), RENDER_SIZE)).float()
        )


class KeypointLoss(LossTerm):
    """Reconstruction from keypoints plus their error under rotation, averaged over cameras.

    Reconstruction puts keypoints on whatever differs from the mean image. Equivariance keeps each on one
    part of its object, which makes the object's position, cosine and sine linear in the coordinates.
    """

    capturable = True

    @validate_call
    def __init__(self, equivariance_weight: NonNegativeFloat = 0.5) -> None:
        super().__init__()
        self.equivariance_weight = equivariance_weight

    def applies_to(self, model: WorldModel) -> bool:
        return bool(model.encoder.detector_by_camera)

    def setup(self, model: WorldModel) -> None:
        assert isinstance(model.encoder, Encoder)
        # Plain dictionaries, so that the model's weights are not registered in this module too.
        self.detectors, self.tokenizers = model.encoder.detector_by_camera, model.encoder.by_stream
        self.read_keypoints = model.encoder.read_keypoints
        self.renderers = nn.ModuleList(KeypointRenderer(d.keypoint_count) for d in self.detectors.values())

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        # A function of the window, so that it needs no random draw and is the same on any rank.
        rotations = build_rotations(GOLDEN_ANGLE * (batch.episode + batch.frame.sum(dim=1)))
        keypoints_by_camera, losses = self.read_keypoints(outputs.pooled[:, 0]), []
        for (name, detector), renderer in zip(self.detectors.items(), self.renderers, strict=True):
            frames = resize_frames(
                self.tokenizers[name].standardize(batch.streams[name][:, 0, -1]), INPUT_SIZE
            )
            rotated_frames = rotate_frames(frames, rotations)
            keypoints, rotated_keypoints = keypoints_by_camera[name], detector(rotated_frames)
            reconstruction_error = F.mse_loss(
                renderer(torch.cat([keypoints, rotated_keypoints])),
                resize_frames(torch.cat([frames, rotated_frames]), RENDER_SIZE),
            )
            equivariance_error = F.l1_loss(rotate_points(rotated_keypoints, rotations), keypoints)
            losses.append(reconstruction_error + self.equivariance_weight * equivariance_error)
        return torch.stack(losses).mean()


def render_gaussians(keypoints: Tensor, sigma: Tensor, size: int) -> Tensor:
    """`(n, K, size, size)`: a Gaussian of height 1 and std `sigma` `(K,)` at each keypoint `(n, K, 2)`."""
    offsets = compute_pixel_centers(size, keypoints.device)[:, None] - keypoints.permute(2, 0, 1)[:, :, None]
    x, y = torch.exp(-(offsets / sigma).square().clamp(max=MAX_SQUARED_DISTANCE) / 2)
    # Built with channels last, which the convolutions read fastest.
    return (y[:, :, None] * x[:, None]).permute(0, 3, 1, 2)


def build_rotations(angles: Tensor) -> Tensor:
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)


def rotate_points(points: Tensor, rotations: Tensor) -> Tensor:
    """Points `(n, K, 2)` under `rotations` `(n, 2, 2)`, with no matrix product for autocast to round."""
    return points[..., :1] * rotations[:, None, :, 0] + points[..., 1:] * rotations[:, None, :, 1]


def rotate_frames(frames: Tensor, rotations: Tensor) -> Tensor:
    """Pixel p of the result shows the point `rotations @ p` of square `frames`, or 0 outside them."""
    size = frames.shape[-1]
    centers = compute_pixel_centers(size, frames.device)
    points = torch.stack(torch.meshgrid(centers, centers, indexing="xy"), dim=-1).view(1, -1, 2)
    return F.grid_sample(
        frames, rotate_points(points, rotations).view(-1, size, size, 2), align_corners=False
    )
