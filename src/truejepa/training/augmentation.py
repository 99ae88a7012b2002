"""Augmentation that simulates the drift between recording sessions, independently for each window."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from truejepa.data.windows import Batch
from truejepa.episode import DataSpec
from truejepa.frozen_model import FrozenModel


class Augmentation(FrozenModel):
    """Maximum magnitudes. One draw applies to all frames of a window's stream, and to its reference."""

    gain: float = Field(default=0, ge=0, lt=1, description="of all colours together")
    tint: float = Field(default=0, ge=0, lt=1, description="of each colour")
    shift: float = Field(default=0, ge=0, lt=1, description="of a camera, as a fraction of its image")
    roll: float = Field(default=0, ge=0, le=180, description="of a camera, in degrees")
    zoom: float = Field(default=0, ge=0, lt=1)

    @property
    def is_enabled(self) -> bool:
        return any(self.model_dump().values())

    def sample_noise(self, spec: DataSpec, batch_size: int, seed: Sequence[int]) -> Tensor:
        """`(B, image streams, 8)` on the host, uniform in [−1, 1]."""
        draws = np.random.default_rng(seed).uniform(-1, 1, (len(spec.images), batch_size, 8))
        return torch.from_numpy(draws).float().transpose(0, 1)

    def apply(self, batch: Batch, spec: DataSpec, noise: Tensor) -> Batch:
        streams, references = dict(batch.streams), dict(batch.references)
        for name, drawn in zip(spec.images, noise.unbind(dim=1), strict=True):
            gain, tint, pose = drawn.split([1, 3, 4], dim=1)
            if self.gain or self.tint:
                colour = ((1 + self.gain * gain) * (1 + self.tint * tint))[..., None, None]
                streams[name] = (streams[name] * colour[:, None, None]).clamp_(max=255)
                if name in references:
                    references[name] = (references[name] * colour).clamp_(max=255)
            if name not in spec.tactile and (self.shift or self.roll or self.zoom):
                streams[name] = self._transform_pose(streams[name].float(), *pose.T)
        return batch._replace(streams=streams, references=references)

    def _transform_pose(self, clips: Tensor, x: Tensor, y: Tensor, roll: Tensor, zoom: Tensor) -> Tensor:
        angle, scale = torch.deg2rad(self.roll * roll), 1 + self.zoom * zoom
        cos, sin = scale * angle.cos(), scale * angle.sin()
        affine = torch.stack([cos, -sin, 2 * self.shift * x, sin, cos, 2 * self.shift * y], dim=1)
        planes = clips.flatten(1, 3)
        with torch.autocast(clips.device.type, enabled=False):
            grid = F.affine_grid(affine.view(-1, 2, 3), list(planes.shape), align_corners=False)
        return F.grid_sample(planes, grid, padding_mode="border", align_corners=False).view_as(clips)
