"""A pretrained ViT whose patch tokens are the latents, frozen as in DINO-WM or fine-tuned."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import PositiveInt, validate_call
from torch import Tensor, nn

from truejepa.data.features import FrameEncoder, get_feature_key
from truejepa.episode import StreamSpec
from truejepa.errors import CheckpointError, ConfigError
from truejepa.files import hash_file, hash_json
from truejepa.models.architecture import Architecture
from truejepa.models.backbones import Backbone, HuggingFaceBackbone, TimmBackbone
from truejepa.models.base_encoder import BaseEncoder, is_restoring, register_encoder
from truejepa.models.pretrained_files import WEIGHTS_FILE, locate_files
from truejepa.models.scaling import Standardize


class Origin(NamedTuple):
    """Hexadecimal identifiers of the pretrained files. Each is a buffer of bytes in the `state_dict`."""

    revision: str
    """The Hub commit. All zeros for a local directory."""
    config_sha256: str
    weights_sha256: str


ORIGIN_BYTE_COUNTS = 20, 32, 32
NO_REVISION = "0" * 40


class PretrainedEncoder(BaseEncoder):
    """One backbone encodes every frame of every image stream. A vector is one token for each frame.

    The `state_dict` of a frozen encoder holds the `Origin` in place of the backbone's weights.
    """

    supports_meta_device = True
    backbone_class: ClassVar[type[Backbone]]

    @validate_call
    def __init__(
        self,
        streams: Mapping[str, StreamSpec],
        architecture: Architecture,
        name: str | None = None,
        revision: str | None = None,
        directory: str | None = None,
        frozen: bool = True,
        image_size: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        self.is_frozen, self.width, self.stream_names = frozen, architecture.latent_dim, sorted(streams)
        self.files = locate_files(name, revision, directory)
        with torch.device("meta"):
            self.backbone = self.backbone_class(self.files, None, pretrained=False)
        sides = [side for stream in streams.values() if stream.is_image for side in stream.shape[1:]]
        self.image_size = image_size or self.backbone.round_image_size(max(sides, default=0))
        self._check_sizes(streams)
        self.scaler_by_vector = {
            key: Standardize(streams[key].shape) for key in self.stream_names if not streams[key].is_image
        }
        self.scalers = nn.ModuleList(self.scaler_by_vector.values())
        self.patch_count, vector_count = self.backbone.count_patches(self.image_size), len(self.scalers)
        tokens_per_frame = (len(streams) - vector_count) * self.patch_count + vector_count
        self.num_tokens = architecture.num_frames * tokens_per_frame
        for field, byte_count in zip(Origin._fields, ORIGIN_BYTE_COUNTS, strict=True):
            self.register_buffer(field, torch.zeros(byte_count, dtype=torch.uint8))
        self._loaded_origin: Origin | None = None
        """None until the backbone is loaded, and after it is randomized."""
        self.register_state_dict_post_hook(_omit_frozen_weights)
        self.register_load_state_dict_pre_hook(_restore_backbone)
        # The backbone is in eval mode on purpose.
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")
        if not is_restoring():
            origin = Origin(self.files.revision or NO_REVISION, self._hash_config(), self._hash_weights())
            self._build_backbone(origin, pretrained=True)
            for field, value in origin._asdict().items():
                self.get_buffer(field).copy_(torch.tensor(list(bytes.fromhex(value))))
            if not frozen:
                self.backbone.freeze_unused_parameters()

    def forward(self, clips: Mapping[str, Tensor], references: Mapping[str, Tensor]) -> Tensor:
        parts = []
        for name in self.stream_names:
            if name in self.scaler_by_vector:
                # A learned embedding could collapse, since no loss term regularizes frozen latents.
                values = self.scaler_by_vector[name](clips[name])
                tokens = values.tile(self.width // values.shape[-1] + 1)[..., None, : self.width]
            elif self.is_frozen and get_feature_key(name) in clips:
                tokens = clips[get_feature_key(name)]
            else:
                tokens = self.encode_images(clips[name].flatten(0, 2)).unflatten(0, clips[name].shape[:3])
            parts.append(tokens.flatten(2, 3))
        return torch.cat(parts, dim=2)

    def encode_images(self, images: Tensor) -> Tensor:
        if not self.is_frozen:
            return self.backbone(images)
        # Float32 under any trainer.precision, so that one cache serves training and validation.
        with torch.autocast(images.device.type, enabled=False):
            return self.backbone(images)

    def get_input_scalers(self) -> dict[str, Standardize]:
        return self.scaler_by_vector

    def randomize_pretrained_weights(self) -> None:
        self._build_backbone(None, pretrained=False)

    def get_frame_encoder(self) -> FrameEncoder | None:
        if not self.is_frozen or self._loaded_origin is None:
            return None
        self._check_frozen_weights()
        _, config_sha256, weights_sha256 = self._loaded_origin
        identity = [type(self.backbone).__name__, config_sha256, weights_sha256, self.image_size]
        return FrameEncoder(hash_json(identity), (self.patch_count, self.width), self.encode_images)

    def describe_origin(self) -> str:
        origin = _read_origin(dict(self.named_buffers()), "")
        source = "a local directory" if self.files.directory else f"{self.files.name} at {origin.revision}"
        state = "frozen, and the safetensors files omit its weights" if self.is_frozen else "fine-tuned"
        return (
            f"The encoder was pretrained. It is {state}. It comes from {source}, where {WEIGHTS_FILE} has "
            f"the SHA-256 hash {origin.weights_sha256}."
        )

    def _check_sizes(self, streams: Mapping[str, StreamSpec]) -> None:
        backbone, label = self.backbone, self.files.label
        if not any(stream.is_image for stream in streams.values()):
            raise ConfigError("A pretrained encoder needs an image stream. Set model/encoder=vit.")
        if backbone.width != self.width:
            raise ConfigError(
                f"{label} has tokens of width {backbone.width}, but model.latent_dim={self.width}. "
                f"Set model.latent_dim={backbone.width}."
            )
        if self.image_size % backbone.patch_size:
            raise ConfigError(
                f"model.encoder.image_size={self.image_size} is not a multiple of {label}'s patch size, "
                f"{backbone.patch_size}. Set it to {backbone.round_image_size(self.image_size)}, for example."
            )
        for name, stream in streams.items():
            if not stream.is_image and stream.shape[0] > self.width:
                raise ConfigError(
                    f"The vector stream {name} has {stream.shape[0]} values, and a token of {label} holds "
                    f"{self.width}. Choose a wider model, or set model/encoder=vit."
                )

    def _build_backbone(self, origin: Origin | None, *, pretrained: bool) -> None:
        device = self.backbone.mean.device
        # Forked, so that the predictor's initial weights do not depend on what the library draws.
        with torch.random.fork_rng(devices=[]):
            self.backbone = self.backbone_class(self.files, self.image_size, pretrained=pretrained)
        self.backbone.to("cpu" if device.type == "meta" else device).requires_grad_(not self.is_frozen)
        self._loaded_origin, self._checksum = origin, self._compute_checksum()

    def _restore_origin(self, origin: Origin) -> None:
        """Verify the files that `origin` identifies. A fine-tuned encoder needs only their config."""
        if self.files.directory is None:
            self.files = replace(self.files, revision=origin.revision)
        hashes = {"configuration": (self._hash_config(), origin.config_sha256)}
        if self.is_frozen:
            hashes[WEIGHTS_FILE] = self._hash_weights(), origin.weights_sha256
        for file_description, (actual, expected) in hashes.items():
            if actual != expected:
                raise CheckpointError(
                    f"The {file_description} of {self.files.label} has SHA-256 {actual[:16]}, but this "
                    f"model was trained with {expected[:16]}. Restore the original files, or download them "
                    "again."
                )
        if self.is_frozen or self.backbone.mean.is_meta:
            self._build_backbone(origin, pretrained=self.is_frozen)

    def _hash_config(self) -> str:
        return hash_json([hash_file(self.files.fetch_file(name)) for name in self.backbone.config_files])

    def _hash_weights(self) -> str:
        return hash_file(self.files.fetch_file(WEIGHTS_FILE))

    def _compute_checksum(self) -> int:
        """A sum of bit patterns, which is exact on any device. Adding 0 turns −0 into 0."""
        return int(sum((p.detach().float() + 0).view(torch.int32).sum() for p in self.backbone.parameters()))

    def _check_frozen_weights(self) -> None:
        if self._compute_checksum() != self._checksum:
            raise CheckpointError(
                f"The frozen encoder's weights no longer equal those of {self.files.label}, so they cannot "
                "be stored by hash. If init_from or a callback changes them, set model.encoder.frozen=false."
            )


@register_encoder("huggingface")
class HuggingFaceEncoder(PretrainedEncoder):
    backbone_class = HuggingFaceBackbone


@register_encoder("timm")
class TimmEncoder(PretrainedEncoder):
    backbone_class = TimmBackbone


def _read_origin(state: Mapping[str, Tensor], prefix: str) -> Origin:
    return Origin(*(bytes(state[prefix + field].tolist()).hex() for field in Origin._fields))


def _omit_frozen_weights(encoder: PretrainedEncoder, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if encoder.is_frozen:
        encoder._check_frozen_weights()
        for key in [key for key in state if key.startswith(f"{prefix}backbone.")]:
            del state[key]


def _restore_backbone(encoder: PretrainedEncoder, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if (origin := _read_origin(state, prefix)) != encoder._loaded_origin:
        encoder._restore_origin(origin)
    if encoder.is_frozen:
        state.update(encoder.backbone.state_dict(prefix=f"{prefix}backbone."))
