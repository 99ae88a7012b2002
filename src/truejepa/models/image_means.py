"""The mean images that a model subtracts from its inputs. They show the static parts of the scene."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from truejepa.data.shards import Shards
from truejepa.data.windows import sample_for_scaling
from truejepa.models.scaling import RelativeToMeanColour, RelativeToReference, Standardize
from truejepa.models.world_model import WorldModel


def get_image_means(model: WorldModel) -> dict[str, Tensor]:
    """Return each stream's mean image `(3, H, W)`, on the 0–255 scale. The tensors are the model's own."""
    return {name: module.mean for name, module in find_image_scalers(model).items()}


def find_image_scalers(model: WorldModel) -> dict[str, Standardize]:
    """By stream name. `RelativeToMeanColour` is excluded, because its mean is a single colour."""
    by_stream = model.encoder.get_input_scalers()
    scalers = {name: by_stream[name] for name in model.spec.images if name in by_stream}
    return {name: module for name, module in scalers.items() if not isinstance(module, RelativeToMeanColour)}


def list_missing_means(model: WorldModel) -> list[str]:
    """Return the streams whose mean is withheld and cannot be replaced by the `references` argument."""
    return [
        name
        for name, module in find_image_scalers(model).items()
        if not isinstance(module, RelativeToReference) and module.mean.isnan().any()
    ]


def withhold_image_means(model: WorldModel) -> dict[str, str]:
    """Overwrite the means with NaN, and return the hashes of those that were not NaN already."""
    means = get_image_means(model)
    hashes = {name: hash_tensor(mean) for name, mean in means.items() if not mean.isnan().any()}
    for mean in means.values():
        mean.fill_(torch.nan)
    return hashes


def compute_image_means(
    model: WorldModel, shards: Shards, episodes: np.ndarray, stride: int
) -> dict[str, Tensor]:
    """Repeat the fit that preceded training. This overwrites all input scales of `model`."""
    model.fit_input_scales(sample_for_scaling(shards, episodes, stride))
    return get_image_means(model)


def hash_tensor(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.cpu().numpy().tobytes()).hexdigest()
