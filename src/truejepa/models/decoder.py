"""From predicted latents to images.

A stream's image is the last observed frame, warped and attenuated by a predicted motion field, plus a
predicted residual. This preserves detail that a small latent cannot encode, such as markers, and an
untrained decoder is close to persistence. If an observation has several frames, the motion field
also has a weight that blends the image towards their mean.
"""

from collections.abc import Collection, Mapping

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from truejepa.models.architecture import DecoderConfig
from truejepa.models.encoder import Tokenizer
from truejepa.models.keypoints import compute_pixel_centers
from truejepa.models.layers import build_mlp

# The shift for an output of 1, in half-widths of the image.
SHIFT_UNIT = 0.2
MAX_CELL_SIZE = 8
# The logit of the last frame's opacity before training.
INITIAL_OPACITY_LOGIT = 3


class StreamDecoder(nn.Module):
    """Decodes one stream. The image is a grid of cells, which tile the encoder's patches."""

    def __init__(self, tokenizer: Tokenizer, shape: DecoderConfig, token_width: int | None) -> None:
        super().__init__()
        _, *self.size = tokenizer.frame_shape
        self.cell = max(side for side in range(1, MAX_CELL_SIZE + 1) if tokenizer.patch_size % side == 0)
        self.split = tokenizer.patch_size // self.cell
        self.rows, self.columns = (side // self.cell for side in self.size)
        cells = self.rows * self.columns
        self.spread = nn.Linear(shape.width, cells * shape.channels)
        self.from_tokens = nn.Linear(token_width, self.split**2 * shape.channels) if token_width else None
        self.paint = build_mlp(shape.channels, 2 * shape.channels, 3 * self.cell**2)
        self.motion = nn.Linear(shape.width, (3 if tokenizer.num_frames == 1 else 4) * cells)
        with torch.no_grad():
            for parameter in (*self.paint[-1].parameters(), *self.motion.parameters()):
                parameter.mul_(0.1)

    def forward(self, features: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Features `(n, width)` and the stream's tokens to a signal and a motion field `(n, C, H, W)`."""
        cells = self.spread(features).unflatten(-1, (self.rows, self.columns, -1))
        if self.from_tokens:
            patches = self.rows * self.columns // self.split**2
            cells = cells + rearrange(
                self.from_tokens(tokens[:, -patches:]),
                "n (h w) (i j c) -> n (h i) (w j) c",
                h=self.rows // self.split,
                i=self.split,
                j=self.split,
            )
        signal = rearrange(self.paint(cells), "n h w (c i j) -> n c (h i) (w j)", c=3, i=self.cell)
        with torch.autocast(features.device.type, enabled=False):
            motion = self.motion(features.float()).unflatten(-1, (-1, self.rows, self.columns))
            vertical, horizontal = (
                _build_upsampling_matrix(side // self.cell, side, motion.device) for side in self.size
            )
            return signal, vertical.T @ (motion @ horizontal)


class Decoder(nn.Module):
    def __init__(
        self, tokenizers: Mapping[str, Tokenizer], shape: DecoderConfig, width: int, pooled: bool
    ) -> None:
        super().__init__()
        self.trunk = nn.Sequential(build_mlp(2 * width, 2 * shape.width, shape.width), nn.GELU())
        self.by_stream: dict[str, tuple[StreamDecoder, Tokenizer, slice]] = {}
        first = 0
        for name, tokenizer in tokenizers.items():
            if tokenizer.is_image:
                stream_decoder = StreamDecoder(tokenizer, shape, None if pooled else width)
                self.by_stream[name] = stream_decoder, tokenizer, slice(first, first + tokenizer.num_tokens)
            first += tokenizer.num_tokens
        self.painters = nn.ModuleList(stream_decoder for stream_decoder, _, _ in self.by_stream.values())

    def train_only(self, streams: Collection[str]) -> None:
        self.trunk.requires_grad_(bool(streams))
        for name, (stream_decoder, _, _) in self.by_stream.items():
            stream_decoder.requires_grad_(name in streams)

    def forward(
        self, latents: Tensor, start: Tensor, last: Mapping[str, Tensor], references: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Latents `(B, T, N, D)` to images `(B, T, 3, H, W)` on the 0–255 scale, for each stream in `last`.

        `last` holds the last observation `(B, F, 3, H, W)`, and `start` `(B, 1, N, D)` its latent.
        """
        features = self.trunk(torch.cat([latents, latents - start], dim=-1).mean(dim=2)).flatten(0, 1)
        images = {}
        for name, clip in last.items():
            stream_decoder, tokenizer, own_tokens = self.by_stream[name]
            signal, motion = stream_decoder(features, latents.flatten(0, 1)[:, own_tokens])
            origin, unit = tokenizer.standardize.get_offset_and_scale(clip[:, -1:], references.get(name))
            frame, motion = clip[:, -1:] - origin, motion.unflatten(0, latents.shape[:2])
            warped = (
                _warp_image(frame, motion[:, :, :2]) * (motion[:, :, 2:3] + INITIAL_OPACITY_LOGIT).sigmoid()
            )
            if tokenizer.num_frames > 1:
                clip_mean = clip.mean(dim=1, keepdim=True, dtype=torch.float32) - origin
                warped = warped.addcmul(motion[:, :, 3:], clip_mean - frame)
            images[name] = torch.addcmul(warped + origin, signal.view_as(warped).float(), unit)
        return images


def _build_upsampling_matrix(small: int, large: int, device: torch.device) -> Tensor:
    """Linear interpolation as a matrix, whose gradient is far cheaper than that of `F.interpolate`."""
    return F.interpolate(torch.eye(small, device=device)[None], size=large, mode="linear")[0]


def _warp_image(image: Tensor, shift: Tensor) -> Tensor:
    """Warp `image` `(B, 1, 3, H, W)` by each displacement field in `shift` `(B, T, 2, H, W)`."""
    height, width = image.shape[-2:]
    horizontal, vertical = (compute_pixel_centers(size, image.device) for size in (width, height))
    grid = torch.stack(torch.meshgrid(horizontal, vertical, indexing="xy")).add(shift, alpha=SHIFT_UNIT)
    # Stacking the steps along the height avoids a copy of the image for each step.
    stacked_grid = rearrange(grid, "b t xy h w -> b (t h) w xy")
    sampled = F.grid_sample(image[:, 0], stacked_grid, padding_mode="border", align_corners=False)
    return rearrange(sampled, "b c (t h) w -> b t c h w", h=height)
