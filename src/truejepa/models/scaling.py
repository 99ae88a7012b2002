"""Normalizes stored values to about unit scale. The two relative scalers also remove session drift."""

import torch
from torch import Tensor, nn

from truejepa.errors import DataError

# Added to a brightness before dividing by it, so that noise in dark pixels is not amplified.
DARK_LEVEL = 16


class Standardize(nn.Module):
    """Centres and scales inputs by statistics of the training data, which the checkpoint keeps."""

    mean: Tensor
    std: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape if len(shape) == 1 else ()))

    def fit(self, samples: Tensor, references: Tensor | None = None) -> None:
        """Vectors get a scale for each coordinate. Images get one scale, so noise is not amplified."""
        variance, mean = torch.var_mean(samples.double(), dim=0, correction=0)
        std = (variance if self.std.ndim else variance.mean()).sqrt()
        self.mean.copy_(mean)
        self.std.copy_(torch.where(std > 1e-6 * mean.abs().mean(), std, 1))

    def get_offset_and_scale(self, values: Tensor, references: Tensor | None) -> tuple[Tensor, Tensor]:
        """For `values` `(B, ...)`. The normalized signal is `(values − offset) / scale`."""
        return self.mean, self.std

    def forward(self, values: Tensor, references: Tensor | None = None) -> Tensor:
        offset, scale = self.get_offset_and_scale(values, references)
        return (values - offset).div_(scale)


class Relative(Standardize):
    """An image's relative change from a baseline. Gain, tint and LED power scale both, and so cancel."""

    def get_baseline(self, images: Tensor, references: Tensor | None) -> Tensor:
        raise NotImplementedError

    def fit(self, samples: Tensor, references: Tensor | None = None) -> None:
        self.std.fill_(1)
        self.mean.copy_(self.get_baseline(samples, references).mean(dim=0))
        size = self(samples, references).square().mean().sqrt()
        self.std.copy_(torch.where(size > 1e-6, size, 1))

    def get_offset_and_scale(self, values: Tensor, references: Tensor | None) -> tuple[Tensor, Tensor]:
        baseline = self.get_baseline(values, references)
        return baseline, (baseline + DARK_LEVEL) * self.std


class RelativeToReference(Relative):
    """For tactile streams. Without `references`, it uses the mean of the training references."""

    def get_baseline(self, images: Tensor, references: Tensor | None) -> Tensor:
        if references is None:
            if self.mean.isnan().any():
                raise DataError("This model came without the sensors' no-contact images. Pass `references`.")
            return self.mean
        return references.float().view(len(images), *[1] * (images.ndim - 4), *self.mean.shape)


class RelativeToMeanColour(Relative):
    """For a camera: white balance and exposure from each frame itself."""

    def get_baseline(self, images: Tensor, references: Tensor | None) -> Tensor:
        return images.mean(dim=(-2, -1), keepdim=True, dtype=torch.float32)
