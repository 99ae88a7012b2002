"""Keypoints: image coordinates that a small convolutional network finds in a camera frame.

Coordinates are `(x, y)` in [-1, 1] from the top left, as in `grid_sample` with `align_corners=False`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Frames are resampled to this size, so the receptive field is the same fraction of any image.
INPUT_SIZE = 64
CHANNELS = 32
NORM_GROUPS = 4


class KeypointDetector(nn.Module):
    """Standardised frames `(n, 3, H, W)` to coordinates `(n, keypoint_count, 2)` in float32."""

    def __init__(self, keypoint_count: int) -> None:
        super().__init__()
        self.keypoint_count = keypoint_count
        self.layers = nn.Sequential()
        for convolution in (
            nn.Conv2d(3, CHANNELS // 2, kernel_size=4, stride=2, padding=1),
            nn.Conv2d(CHANNELS // 2, CHANNELS, kernel_size=4, stride=2, padding=1),
            nn.Conv2d(CHANNELS, CHANNELS, kernel_size=3, padding=1),
            nn.Conv2d(CHANNELS, CHANNELS, kernel_size=3, padding=1),
        ):
            self.layers.extend([convolution, nn.GroupNorm(NORM_GROUPS, convolution.out_channels), nn.ReLU()])
        # A bias would cancel in the softmax.
        self.layers.append(nn.Conv2d(CHANNELS, keypoint_count, kernel_size=1, bias=False))

    def forward(self, frames: Tensor) -> Tensor:
        frames = resize_frames(frames, INPUT_SIZE).contiguous(memory_format=torch.channels_last)
        return compute_soft_argmax(self.layers(frames).float())


def compute_soft_argmax(logits: Tensor) -> Tensor:
    """The expected `(x, y)` under the softmax of each heatmap: `(..., H, W)` to `(..., 2)`."""
    weights = logits.flatten(-2).softmax(dim=-1).view_as(logits)
    # Sums instead of matrix products, which autocast would round to bfloat16.
    y, x = (compute_pixel_centers(size, logits.device) for size in logits.shape[-2:])
    return torch.stack([(weights.sum(dim=-2) * x).sum(dim=-1), (weights.sum(dim=-1) * y).sum(dim=-1)], dim=-1)


def compute_pixel_centers(size: int, device: torch.device) -> Tensor:
    return (2 * torch.arange(size, device=device) + 1) / size - 1


def resize_frames(frames: Tensor, size: int) -> Tensor:
    """`(n, C, H, W)` to `(n, C, size, size)`: interpolated to a multiple of `size`, then averaged.

    Interpolation alone would skip pixels of a large frame, and so alias.
    """
    factors = [max(round(side / size), 1) for side in frames.shape[-2:]]
    if list(frames.shape[-2:]) != (multiple := [factor * size for factor in factors]):
        frames = F.interpolate(frames, multiple, mode="bilinear")
    return frames if factors == [1, 1] else F.avg_pool2d(frames, factors)
