"""LPIPS on VGG-16, and only on its real weights: random ones give plausible but meaningless values."""

import hashlib
from importlib.resources import files
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from truejepa.errors import DataError
from truejepa.metrics.base import EpisodeMean
from truejepa.progress import console

HUB_REPOSITORY, WEIGHTS_FILE = "timm/vgg16.tv_in1k", "model.safetensors"
WEIGHTS_SHA256 = "40acdda7c6b05249f81637b2571671ce938507c5f986db17af374cf62a2f42a6"
# The indices of each stage's convolutions in VGG's list of layers.
STAGES = (0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)
MIN_SIZE = 2 ** (len(STAGES) - 1)
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PerceptualSpace(nn.Module):
    """Images `(n, 3, H, W)` in [0, 1] to vectors whose squared distance is LPIPS.

    `weights` is a directory that holds the weights file, or that file. The default is Hugging Face's copy,
    which is downloaded once.
    """

    def __init__(self, weights: str | Path | None = None) -> None:
        super().__init__()
        tensors = _load_verified_weights(
            _download_weights() if weights is None else Path(weights).expanduser()
        )
        self.kernels = nn.ParameterList(tensors[::2])
        self.biases = nn.ParameterList(tensors[1::2])
        # The weights of the channels, fitted to human judgements, come with torchmetrics.
        # `weights_only` refuses this file's old format. It is as trusted as that package's own code.
        with (files("torchmetrics.functional.image") / "lpips_models" / "vgg.pth").open("rb") as file:
            heads = torch.load(file, map_location="cpu", weights_only=False)
        self.scales = nn.ParameterList(head.sqrt() for _, head in sorted(heads.items()))
        self.requires_grad_(False).to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        mean, std = images.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
        maps, layers = (images - mean) / std, zip(self.kernels, self.biases, strict=True)
        parts: list[Tensor] = []
        for stage, scale in zip(STAGES, self.scales, strict=True):
            maps = F.max_pool2d(maps, 2) if parts else maps
            for _ in stage:
                maps = F.conv2d(maps, *next(layers), padding=1).relu_()
            parts.append((F.normalize(maps, dim=1) * scale).flatten(1) / maps[0, 0].numel() ** 0.5)
        return torch.cat(parts, dim=1)


class LPIPS(EpisodeMean):
    higher_is_better = False

    def __init__(self, weights: str | Path | None = None, episodes: int = 1) -> None:
        super().__init__(episodes)
        self.space = PerceptualSpace(weights)

    def update(self, prediction: Tensor, target: Tensor, episode: Tensor | None = None) -> None:  # type: ignore[override]
        """`(B, T, 3, H, W)` twice, in [0, 1]."""
        pairs = zip(prediction, target, strict=True)
        values = torch.stack([(self.space(a) - self.space(b)).square().sum(dim=1).mean() for a, b in pairs])
        self.accumulate(torch.zeros_like(values).long() if episode is None else episode, values)


def _download_weights() -> Path:
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(HUB_REPOSITORY, WEIGHTS_FILE), str):
        return Path(cached)
    console.print(f"Downloading VGG-16 for LPIPS (553 MB, once) from Hugging Face: {HUB_REPOSITORY}.")
    try:
        return Path(hub.hf_hub_download(HUB_REPOSITORY, WEIGHTS_FILE, token=False))
    # The errors of its HTTP library, which changes between versions, pass through.
    except Exception as error:
        raise DataError(f"{HUB_REPOSITORY} could not be downloaded from Hugging Face") from error


def _load_verified_weights(path: Path) -> list[Tensor]:
    """Each convolution's kernel and bias, in order."""
    path = path / WEIGHTS_FILE if path.is_dir() else path
    names = [f"features.{index}.{part}" for stage in STAGES for index in stage for part in ("weight", "bias")]
    try:
        with safe_open(path, "pt") as file:
            tensors = [file.get_tensor(name).float() for name in names]
    except (OSError, SafetensorError) as error:
        raise DataError(f"{path} is missing, or is not VGG-16 in safetensors") from error
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.numpy().data)
    if digest.hexdigest() != WEIGHTS_SHA256:
        raise DataError(f"{path} holds other weights than those of {HUB_REPOSITORY}")
    return tensors
