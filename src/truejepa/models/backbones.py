"""The ViTs of transformers and timm behind one interface: images in, patch tokens out."""

import math
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from truejepa.errors import ConfigError, DataError, build_missing_extra_error
from truejepa.files import read_document
from truejepa.models.pretrained_files import CONFIG_FILE, WEIGHTS_FILE, PretrainedFiles

PREPROCESSOR_FILE = "preprocessor_config.json"
# Each ends its output with the patch tokens in raster order. MAE, for one, shuffles them.
HUGGING_FACE_TYPES = (
    "clip_vision_model",
    "deit",
    "dinov2",
    "dinov2_with_registers",
    "dinov3_vit",
    "ijepa",
    "siglip_vision_model",
    "vit",
)


class Backbone(nn.Module):
    """Images `(n, 3, H, W)` on the 0–255 scale to patch tokens `(n, patch_count, width)`."""

    config_files: ClassVar[tuple[str, ...]]
    network: Any
    patch_size: int
    width: int
    mean: Tensor
    std: Tensor

    def __init__(self, files: PretrainedFiles, image_size: int | None, *, pretrained: bool) -> None:
        """With `image_size` None it cannot run, and serves to read `patch_size` and `width`."""
        super().__init__()
        self.image_size = image_size
        try:
            mean, std = self._build_network(files, pretrained)
        except ImportError as error:
            raise build_missing_extra_error("A pretrained encoder", "pretrained") from error
        except (KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
            reason = f"{type(error).__name__}: {str(error).partition('\n')[0]}"
            raise DataError(
                f"Cannot load {files.label} ({reason}). Check that its files are complete, and that it is in "
                "the format of model/encoder: huggingface for transformers, timm for timm."
            ) from error
        for name, values in ("mean", mean), ("std", std):
            self.register_buffer(name, 255 * torch.tensor(values).float().view(-1, 1, 1), persistent=False)
        self.eval()

    def count_patches(self, image_size: int) -> int:
        return (image_size // self.patch_size) ** 2

    def round_image_size(self, side: int) -> int:
        return math.ceil(side / self.patch_size) * self.patch_size

    def train(self, mode: bool = True) -> "Backbone":
        """Dropout and stochastic depth stay off, because a resumed run could not repeat their draws."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        size, images = self.image_size, images.float()
        assert size is not None
        if images.shape[-2:] != (size, size):
            is_reduced = max(images.shape[-2:]) > size
            images = F.interpolate(images, (size, size), mode="bicubic", antialias=is_reduced).clamp(0, 255)
        # Class and register tokens precede the patches.
        return self._compute_tokens((images - self.mean) / self.std)[:, -self.count_patches(size) :].float()

    def freeze_unused_parameters(self) -> None:
        """Such as a mask token or a pooler. DDP would wait for their gradients."""
        with torch.enable_grad():
            self(torch.zeros(1, 3, 1, 1)).sum().backward()
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.grad is not None)
        self.zero_grad()

    def _build_network(self, files: PretrainedFiles, pretrained: bool) -> tuple[list[float], list[float]]:
        """Set `network`, `patch_size` and `width`. Return the channels' mean and std on the 0–1 scale."""
        raise NotImplementedError

    def _compute_tokens(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError


class HuggingFaceBackbone(Backbone):
    config_files = CONFIG_FILE, PREPROCESSOR_FILE

    def _build_network(self, files: PretrainedFiles, pretrained: bool) -> tuple[list[float], list[float]]:
        transformers = _import_library("transformers", "AutoModel", "PreTrainedModel")
        values = read_document(files.fetch_file(CONFIG_FILE))
        if (model_type := values["model_type"]) in ("clip", "siglip"):
            values = values["vision_config"] | {"model_type": f"{model_type}_vision_model"}
        if values["model_type"] not in HUGGING_FACE_TYPES:
            raise ConfigError(
                f"{files.label} has model_type={model_type}, expected one of "
                f"{', '.join(HUGGING_FACE_TYPES)}. Choose another model, or try its timm version."
            )
        config = transformers.AutoConfig.for_model(**values)
        self.patch_size, self.width = config.patch_size, config.hidden_size
        # A config file could otherwise select an attention kernel that is downloaded as code.
        options: dict[str, Any] = {"attn_implementation": "sdpa", "dtype": torch.float32}
        if pretrained:
            self.network = _load_network(config, files.fetch_file(WEIGHTS_FILE), options)
        else:
            self.network = transformers.AutoModel.from_config(config, trust_remote_code=False, **options)
        # It is not part of the patch tokens, and is absent from the weights of many classifiers.
        self.network.pooler = None
        preprocessor = read_document(files.fetch_file(PREPROCESSOR_FILE))
        if not preprocessor.get("do_normalize", True):
            return [0], [1]
        return preprocessor["image_mean"], preprocessor["image_std"]

    def _compute_tokens(self, pixels: Tensor) -> Tensor:
        return self.network(pixels, interpolate_pos_encoding=True).last_hidden_state


class TimmBackbone(Backbone):
    config_files = (CONFIG_FILE,)

    def _build_network(self, files: PretrainedFiles, pretrained: bool) -> tuple[list[float], list[float]]:
        timm = _import_library("timm")
        # timm prefers this file to any other in the directory, so its presence rules out a pickle.
        directory = files.fetch_file(WEIGHTS_FILE if pretrained else CONFIG_FILE).parent
        self.network = timm.create_model(
            f"local-dir:{directory}",
            pretrained=pretrained,
            pretrained_cfg_overlay={"custom_load": False},
            num_classes=0,
            img_size=self.image_size,
        )
        if not isinstance(self.network, timm.models.VisionTransformer | timm.models.Eva):
            raise ConfigError(
                f"{files.label} is a {type(self.network).__name__}, expected timm's VisionTransformer or "
                "Eva. Choose a ViT."
            )
        network = self.network
        self.patch_size, self.width = network.patch_embed.patch_size[0], network.embed_dim
        return network.pretrained_cfg["mean"], network.pretrained_cfg["std"]

    def _compute_tokens(self, pixels: Tensor) -> Tensor:
        return self.network.forward_features(pixels)


def _import_library(name: str, *lazy_attributes: str) -> Any:
    """On the meta device, the tensors that a library creates on import would stay empty for good."""
    with torch.device("cpu"):
        library = import_module(name)
        for attribute in lazy_attributes:
            getattr(library, attribute)
    return library


def _load_network(config: Any, weights_path: Path, options: dict[str, Any]) -> nn.Module:
    """From that one file alone, whatever else its directory or its config names."""
    transformers = _import_library("transformers")
    logging = transformers.logging
    # The default verbosity prints a table of the classifier's weights, which are dropped on purpose.
    verbosity, has_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        network_class: Any = transformers.MODEL_MAPPING[type(config)]
        network, outcome = network_class.from_pretrained(
            None,
            config=config,
            # Copies, since a memory map would follow later changes to the file.
            state_dict={key: tensor.clone() for key, tensor in load_file(weights_path).items()},
            use_kernels=False,
            output_loading_info=True,
            **options,
        )
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()
    # transformers initializes a missing weight at random.
    if missing := sorted(key for key in outcome["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(f"{WEIGHTS_FILE} lacks {len(missing)} weights, such as {missing[0]}")
    return network
