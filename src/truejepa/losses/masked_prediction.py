"""Masked-token prediction, as in V-JEPA: predict the targets of hidden patches from the visible ones."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, validate_call
from torch import Tensor, nn

from truejepa.data.windows import Batch
from truejepa.errors import ConfigError
from truejepa.losses.base import LossTerm, Outputs
from truejepa.models.encoder import Encoder, Tokenizer
from truejepa.models.layers import Transformer, build_position_embedding
from truejepa.models.world_model import WorldModel

MASKS_PER_STEP = 64
BLOCKS_PER_MASK = 2


class MaskedPredictionLoss(LossTerm):
    """The L1 error on the masked tokens of each window's first observation. Targets get no gradient."""

    capturable = True

    @validate_call
    def __init__(
        self, mask_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.6, depth: PositiveInt = 2
    ) -> None:
        super().__init__()
        self.mask_fraction, self.depth = mask_fraction, depth

    def setup(self, model: WorldModel) -> None:
        encoder, architecture = model.encoder, model.architecture
        if type(encoder) is not Encoder or architecture.keypoints:
            raise ConfigError(
                "loss.masked_prediction drops tokens of the built-in ViT. Use it with that encoder, and with "
                "model.keypoints=0."
            )
        self.masked_count = round(self.mask_fraction * encoder.num_tokens)
        if not 0 < self.masked_count < encoder.num_tokens:
            raise ConfigError(
                f"loss.masked_prediction.mask_fraction={self.mask_fraction} masks {self.masked_count} of "
                f"{encoder.num_tokens} tokens. Change it, or lower model.patch_size."
            )
        # A dictionary and a method, so that the encoder is not registered in this module too.
        self.tokenizers, self.encode_tokens = encoder.by_stream, encoder.transformer.forward
        coordinates = torch.cat([compute_token_coordinates(t) for t in self.tokenizers.values()])
        self.register_buffer("coordinates", coordinates, persistent=False)
        self.positions = build_position_embedding(encoder.num_tokens, architecture.latent_dim)
        self.predictor = Transformer(architecture.latent_dim, self.depth, architecture.num_heads)
        self.output = nn.Linear(architecture.latent_dim, architecture.latent_dim)

    def sample_noise(self, seed: int, device: torch.device) -> Tensor:
        """`(MASKS_PER_STEP, N)` token indices. The first `masked_count` lie nearest to random points."""
        generator = torch.Generator(device).manual_seed(seed)
        centers = torch.rand(MASKS_PER_STEP, BLOCKS_PER_MASK, 1, 2, generator=generator, device=device)
        distances = (self.get_buffer("coordinates") - centers).abs().amax(dim=-1).amin(dim=1)
        return distances.argsort(dim=1, stable=True)

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        assert outputs.target_tokens is not None
        # A function of the window, so that the number of ranks does not change which mask it gets.
        order = outputs.noise[(batch.episode + batch.frame[:, 0]) % MASKS_PER_STEP]
        masked, visible = order[:, : self.masked_count, None], order[:, self.masked_count :, None]
        parts = [
            t(batch.streams[name][:, :1], batch.references.get(name)) for name, t in self.tokenizers.items()
        ]
        context = self.encode_tokens(torch.cat(parts, dim=2)[:, 0].take_along_dim(visible, dim=1))
        queries = F.pad(context, (0, 0, self.masked_count, 0)) + F.embedding(order, self.positions)
        predicted = self.output(self.predictor(queries)[:, : self.masked_count])
        return F.l1_loss(
            predicted.float(), outputs.target_tokens[:, 0].detach().take_along_dim(masked, dim=1)
        )


def compute_token_coordinates(tokenizer: Tokenizer) -> Tensor:
    """`(N, 2)`: each patch's centre in [0, 1]. It repeats over time, so that a mask hides a whole tube."""
    sizes = (side // tokenizer.patch_size for side in tokenizer.frame_shape[1:])
    centers = torch.cartesian_prod(*((torch.arange(size) + 0.5) / size for size in sizes))
    return centers.repeat(tokenizer.num_tokens // len(centers), 1)
