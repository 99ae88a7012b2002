"""A ViT over the tokens of every stream."""

from collections.abc import Mapping

import torch
from einops import rearrange
from torch import Tensor, nn

from truejepa.episode import StreamSpec
from truejepa.errors import ConfigError
from truejepa.models.architecture import BUILT_IN_KIND, STEM_STRIDE, Architecture
from truejepa.models.base_encoder import BaseEncoder, register_encoder
from truejepa.models.keypoints import KeypointDetector
from truejepa.models.layers import Transformer, build_position_embedding
from truejepa.models.scaling import RelativeToMeanColour, RelativeToReference, Standardize

# Brings the std of a moving keypoint's coordinates near 1, like that of the transformer's channels.
KEYPOINT_SCALE = 4
# The rest of the latent channels stay with the transformer, however many cameras there are.
MAX_KEYPOINT_FRACTION = 0.75


class Tokenizer(nn.Module):
    """Clips `(B, T, F, ...)` of one stream to tokens `(B, T, N, D)`. A vector is a single patch."""

    def __init__(self, name: str, stream: StreamSpec, architecture: Architecture) -> None:
        super().__init__()
        self.num_frames, self.tubelet = architecture.num_frames, architecture.tubelet
        self.is_image = stream.is_image
        self.patch_size = architecture.patch_size if stream.is_image else 1
        self.frame_shape = channels, height, width = (
            stream.shape if stream.is_image else (*stream.shape, 1, 1)
        )
        if height % self.patch_size or width % self.patch_size:
            raise ConfigError(
                f"model.patch_size={self.patch_size} does not divide the {height}×{width} images of {name}. "
                "Change the patch size, or the image size of the data."
            )
        patches = (height // self.patch_size) * (width // self.patch_size)
        self.num_tokens = architecture.num_frames // self.tubelet * patches
        self.standardize = _select_scaler(stream, architecture)(stream.shape)
        self.stem, self.stem_patch_size = nn.Sequential(), self.patch_size
        if stream.kind == "camera" and architecture.camera_stem:
            channels, self.stem_patch_size = architecture.camera_stem, self.patch_size // STEM_STRIDE
            for widths in (3, max(channels // 3, 1)), (max(channels // 3, 1), channels):
                self.stem.extend([nn.Conv2d(*widths, kernel_size=4, stride=2, padding=1), nn.GELU()])
        self.embed = nn.Linear(self.tubelet * channels * self.stem_patch_size**2, architecture.latent_dim)
        self.positions = build_position_embedding(self.num_tokens, architecture.latent_dim)

    def forward(self, clips: Tensor, references: Tensor | None) -> Tensor:
        frames = self.standardize(clips, references).reshape(-1, *self.frame_shape)
        # Convolutions are fastest with channels last, both forward and back.
        axes, patch = "c (h row) (w column)", "c row column"
        if self.stem:
            frames = self.stem(frames.contiguous(memory_format=torch.channels_last)).permute(0, 2, 3, 1)
            axes, patch = "(h row) (w column) c", "row column c"
        patches = rearrange(
            frames.unflatten(0, clips.shape[:3]),
            f"b t (f tube) {axes} -> b t (f h w) (tube {patch})",
            tube=self.tubelet,
            row=self.stem_patch_size,
            column=self.stem_patch_size,
        )
        tokens = self.embed(patches)
        # Under autocast this keeps the blocks in bfloat16, which saves a cast at every layer.
        return tokens + self.positions.to(tokens.dtype)


@register_encoder(BUILT_IN_KIND)
class Encoder(BaseEncoder):
    supports_meta_device = True

    def __init__(self, streams: Mapping[str, StreamSpec], architecture: Architecture) -> None:
        super().__init__()
        self.by_stream = {name: Tokenizer(name, streams[name], architecture) for name in sorted(streams)}
        # Registered as a list, since a ModuleDict would refuse stream names such as "values" or "type".
        self.tokenizers = nn.ModuleList(self.by_stream.values())
        self.num_tokens = sum(tokenizer.num_tokens for tokenizer in self.by_stream.values())
        self.transformer = Transformer(architecture.latent_dim, architecture.depth, architecture.num_heads)
        self.detector_by_camera = _build_detectors(streams, architecture)
        self.detectors = nn.ModuleList(self.detector_by_camera.values())

    def forward(self, clips: Mapping[str, Tensor], references: Mapping[str, Tensor]) -> Tensor:
        parts = [tokenizer(clips[name], references.get(name)) for name, tokenizer in self.by_stream.items()]
        tokens = torch.cat(parts, dim=2)
        tokens = self.transformer(tokens.flatten(0, 1)).view_as(tokens)
        if not self.detector_by_camera:
            return tokens
        # Every token holds the coordinates, so mean pooling preserves them exactly.
        channels = KEYPOINT_SCALE * self._detect_keypoints(clips).flatten(2)[:, :, None]
        return torch.cat([channels.expand(*tokens.shape[:3], -1), tokens[..., channels.shape[-1] :]], dim=-1)

    def get_input_scalers(self) -> dict[str, Standardize]:
        return {name: tokenizer.standardize for name, tokenizer in self.by_stream.items()}

    def read_keypoints(self, latents: Tensor) -> dict[str, Tensor]:
        """Each camera's coordinates `(..., K, 2)` in encoded or predicted `latents` `(..., D)`."""
        keypoints, start = {}, 0
        for name, detector in self.detector_by_camera.items():
            stop = start + 2 * detector.keypoint_count
            keypoints[name], start = latents[..., start:stop].unflatten(-1, (-1, 2)) / KEYPOINT_SCALE, stop
        return keypoints

    def _detect_keypoints(self, clips: Mapping[str, Tensor]) -> Tensor:
        """`(B, T, cameras × K, 2)`, from the last frame of each clip."""
        keypoints = []
        for name, detector in self.detector_by_camera.items():
            frames = self.by_stream[name].standardize(clips[name][:, :, -1])
            keypoints.append(detector(frames.flatten(0, 1)).unflatten(0, frames.shape[:2]))
        return torch.cat(keypoints, dim=2)


def _build_detectors(
    streams: Mapping[str, StreamSpec], architecture: Architecture
) -> dict[str, KeypointDetector]:
    cameras = sorted(name for name, stream in streams.items() if stream.kind == "camera")
    if not architecture.keypoints or not cameras:
        return {}
    max_count = int(MAX_KEYPOINT_FRACTION * architecture.latent_dim) // (2 * len(cameras))
    if not max_count:
        raise ConfigError(
            f"model.latent_dim={architecture.latent_dim} is too small for keypoints from {len(cameras)} "
            "cameras. Raise it, or set model.keypoints=0."
        )
    return {name: KeypointDetector(min(architecture.keypoints, max_count)) for name in cameras}


def _select_scaler(stream: StreamSpec, architecture: Architecture) -> type[Standardize]:
    if stream.kind == "tactile" and architecture.subtract_reference:
        return RelativeToReference
    return RelativeToMeanColour if stream.kind == "camera" and architecture.white_balance else Standardize
