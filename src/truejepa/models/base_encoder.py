"""The interface of every encoder, and the registry through which `model.encoder.kind` selects one."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from truejepa.data.features import FrameEncoder
from truejepa.episode import StreamSpec
from truejepa.errors import ConfigError
from truejepa.frozen_model import format_validation_error
from truejepa.models.architecture import Architecture
from truejepa.models.scaling import Standardize


class BaseEncoder(nn.Module):
    """A subclass is built as `cls(streams, architecture, **options)`, with the keys under `model.encoder`."""

    num_tokens: int
    is_frozen = False
    """True if no gradient reaches the encoder."""
    supports_meta_device: ClassVar[bool] = False
    """True if `load_state_dict` restores every tensor, so that loading need not initialize any."""
    detector_by_camera: Mapping[str, Any] = {}

    def forward(self, clips: Mapping[str, Tensor], references: Mapping[str, Tensor]) -> Tensor:
        """Clips `(B, T, F, ...)` and references `(B, ...)`, on the 0–255 scale, to tokens `(B, T, N, D)`."""
        raise NotImplementedError

    def get_input_scalers(self) -> dict[str, Standardize]:
        """By stream. They are fitted before training, and a bundle withholds their mean images."""
        return {}

    def randomize_pretrained_weights(self) -> None:
        """Replace pretrained weights by a random initialization, drawn from PyTorch's global generator."""

    def get_frame_encoder(self) -> FrameEncoder | None:
        """The frozen function of single images whose outputs can be cached, if there is one."""
        return None

    def describe_origin(self) -> str | None:
        """One sentence for the model card about pretrained weights. It must contain no local path."""
        return None


_encoder_classes: dict[str, type[BaseEncoder]] = {}


def register_encoder[Encoder: BaseEncoder](kind: str) -> Callable[[type[Encoder]], type[Encoder]]:
    """A class decorator. Checkpoints store `kind`, and never the class's import path."""

    def register_class(cls: type[Encoder]) -> type[Encoder]:
        if not issubclass(cls, BaseEncoder):
            raise ConfigError(f"Cannot register {cls.__name__} as {kind!r}: it must subclass BaseEncoder.")
        existing = _encoder_classes.get(kind, cls)
        # A module that is reloaded, or a notebook cell that runs again, replaces its own class.
        if (existing.__module__, existing.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ConfigError(
                f"Encoder kind {kind!r} is already registered by {existing.__module__}. Choose another kind."
            )
        _encoder_classes[kind] = cls
        return cls

    return register_class


def build_encoder(streams: Mapping[str, StreamSpec], architecture: Architecture) -> BaseEncoder:
    kind, options = architecture.encoder.kind, architecture.encoder.model_extra or {}
    if (cls := _encoder_classes.get(kind)) is None:
        raise ConfigError(
            f"Unknown model.encoder.kind={kind}. The registered kinds are "
            f"{', '.join(sorted(_encoder_classes))}. Import the module that registers it: with "
            "env_modules=[MODULE] in train and eval, --env-module MODULE in export, or before load_model."
        )
    try:
        inspect.signature(cls).bind(streams, architecture, **options)
    except TypeError as error:
        raise ConfigError(f"Bad setting under model.encoder for kind={kind}: {error}.") from error
    try:
        if cls.supports_meta_device or not is_restoring():
            return cls(streams, architecture, **options)
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            return cls(streams, architecture, **options)
    except ValidationError as error:
        raise ConfigError(
            f"Bad setting under model.encoder for kind={kind}: {format_validation_error(error)}."
        ) from error


def is_restoring() -> bool:
    """Whether a model is being built on the meta device, to receive stored weights."""
    return torch.get_default_device().type == "meta"
