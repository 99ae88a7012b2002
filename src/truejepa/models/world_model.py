"""An encoder, a predictor and an optional decoder, sized by the data's spec."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

import truejepa.models.pretrained_encoder  # noqa: F401 (registers its kinds)
from truejepa.data.windows import Batch, compute_clip_indices
from truejepa.episode import DataSpec
from truejepa.errors import ConfigError, DataError
from truejepa.models.architecture import Architecture, MlpPredictorConfig, RewardHeadConfig
from truejepa.models.base_encoder import build_encoder
from truejepa.models.decoder import Decoder
from truejepa.models.encoder import Encoder
from truejepa.models.heads import DistanceHead, RewardHead
from truejepa.models.predictors import MlpPredictor, TransformerPredictor
from truejepa.models.scaling import Standardize


class WorldModel(nn.Module):
    def __init__(self, spec: DataSpec, architecture: Architecture) -> None:
        super().__init__()
        self.spec, self.architecture = spec, architecture
        shape, width = architecture.predictor, architecture.latent_dim
        self.history = shape.history
        self.action_dim = spec.action.dim if spec.action else 0
        self.encoder = build_encoder(spec.streams, architecture)
        self.standardize_actions = Standardize((self.action_dim,))
        self.predictor = (
            MlpPredictor(shape, width, self.action_dim)
            if isinstance(shape, MlpPredictorConfig)
            else TransformerPredictor(
                shape, width, self.action_dim, architecture.num_heads, self.encoder.num_tokens
            )
        )
        self.decoder = None
        if architecture.decoder and spec.images:
            assert isinstance(self.encoder, Encoder)
            self.decoder = Decoder(self.encoder.by_stream, architecture.decoder, width, shape.pooled)
        self.head = _build_head(spec, architecture)

    @property
    def device(self) -> torch.device:
        return self.standardize_actions.mean.device

    @property
    def predicts_touch(self) -> bool:
        return self.decoder is not None and bool(self.spec.tactile)

    def fit_input_scales(self, sample: Batch) -> None:
        """Learn the preprocessing from the first frame and action of each window."""
        for name, scaler in self.encoder.get_input_scalers().items():
            scaler.fit(sample.streams[name][:, 0, 0], sample.references.get(name))
        if sample.actions is not None:
            self.standardize_actions.fit(sample.actions[:, 0])
        if isinstance(self.head, RewardHead) and sample.reward is not None:
            self.head.fit(sample.reward)

    def randomize_pretrained_weights(self, seed: int) -> None:
        """Turn a model with its initial weights into the untrained control."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.encoder.randomize_pretrained_weights()

    def encode(
        self,
        streams: Mapping[str, Tensor],
        references: Mapping[str, Tensor] | None = None,
        *,
        last_only: bool = False,
    ) -> Tensor:
        """Consecutive frames to tokens `(B, T, N, D)`, or to those of the last alone.

        Images are `(B, T, 3, H, W)`, as floats in [0, 1] or as uint8; vectors are `(B, T, n)`. Where an
        observation needs frames from before the first, the first is repeated. `references` holds the
        tactile streams' no-contact images `(B, 3, H, W)`.
        """
        clips = {
            name: c[:, -1 if last_only else 0 :]
            for name, c in self._build_clips(streams, self.spec.streams).items()
        }
        return self.encoder(clips, self._get_references(references))

    def decode(
        self, latents: Tensor, streams: Mapping[str, Tensor], references: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Decode a rollout to images `(B, T, 3, H, W)` in [0, 1].

        `streams` and `references` are its context.
        """
        start = self.to_latents(self.encode(streams, references, last_only=True))
        last = {name: clips[:, -1] for name, clips in self._build_clips(streams, self.spec.images).items()}
        images = self.decode_latents(latents, start, last, self._get_references(references))
        return {name: (frames / 255).clamp(0, 1) for name, frames in images.items()}

    def decode_latents(
        self, latents: Tensor, start: Tensor, last: Mapping[str, Tensor], references: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """`Decoder.forward`: as `decode`, but unchecked, unclamped and on the 0–255 scale."""
        if self.decoder is None:
            raise DataError("This model has no decoder. Train one with model/decoder=painter.")
        return self.decoder(latents, start, last, references)

    def to_latents(self, tokens: Tensor) -> Tensor:
        """Tokens as the predictor reads them: unchanged, or pooled to N = 1."""
        needs_pooling = self.architecture.predictor.pooled and tokens.shape[-2] > 1
        return tokens.mean(dim=-2, keepdim=True) if needs_pooling else tokens

    def predict(self, tokens: Tensor, actions: Tensor | None = None, *, last_only: bool = False) -> Tensor:
        """The latent after each of T ≤ `history` steps, given the actions `(B, T, A)` taken at them."""
        is_stepwise = self.history == 1 and isinstance(self.predictor, MlpPredictor)
        if tokens.shape[1] > self.history and not is_stepwise:
            raise DataError(f"The predictor reads {self.history} steps at most. Use `rollout` for more.")
        if actions is None and self.action_dim:
            raise DataError(f"The predictor needs actions of shape (B, T, {self.action_dim}).")
        actions = tokens.new_empty(*tokens.shape[:2], 0) if actions is None else actions
        return self.predictor(self.to_latents(tokens), self.standardize_actions(actions), last_only)

    def rollout(self, context: Tensor, actions: Tensor | None, steps: int) -> Tensor:
        """The next `steps` latents after `context` `(B, T, N, D)`, each predicted from those before.

        `actions` `(B, T − 1 + steps, A)` holds the actions within the context, then the future ones.
        """
        if actions is not None and actions.shape[1] < (needed := context.shape[1] - 1 + steps):
            raise DataError(f"This rollout needs {needed} actions, for the context and the future.")
        latents = list(self.to_latents(context).unbind(dim=1))
        for _ in range(steps):
            recent = slice(max(0, len(latents) - self.history), len(latents))
            recent_actions = None if actions is None else actions[:, recent]
            latents.append(
                self.predict(torch.stack(latents[recent], dim=1), recent_actions, last_only=True)[:, 0]
            )
        return torch.stack(latents[-steps:], dim=1)

    def roll_out_window(self, tokens: Tensor, actions: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Roll out through a window from its history: predictions, targets, and the last latent seen."""
        context, target = self.to_latents(tokens).tensor_split([self.history], dim=1)
        return self.rollout(context, actions, target.shape[1]), target, context[:, -1:]

    def _build_clips(self, streams: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
        clips = {}
        for name, frames in self._to_stored_scale(streams, names, ("B", "T"), "{}").items():
            clips[name] = frames[
                :, compute_clip_indices(torch.arange(frames.shape[1]), self.architecture.num_frames)
            ]
        return clips

    def _get_references(self, references: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
        if references is None:
            return {}
        return self._to_stored_scale(references, self.spec.tactile, ("B",), "the reference of {}")

    def _to_stored_scale(
        self, tensors: Mapping[str, Tensor], names: Iterable[str], axes: tuple[str, ...], label: str
    ) -> dict[str, Tensor]:
        """The named streams, checked against the spec and with images on the 0–255 scale."""
        stored = {}
        for name in names:
            stream = self.spec.streams[name]
            if not isinstance(tensors.get(name), Tensor) or tensors[name].shape[len(axes) :] != stream.shape:
                actual = {
                    key: f"{type(values).__name__} {tuple(values.shape)}" for key, values in tensors.items()
                }
                shape = ", ".join(map(str, axes + stream.shape))
                raise DataError(f"Give {label.format(name)} with shape ({shape}), as a tensor; got {actual}.")
            values = tensors[name]
            if values.is_floating_point():
                values = values.float() * 255 if stream.is_image else values.float()
            stored[name] = values
        return stored


def _build_head(spec: DataSpec, architecture: Architecture) -> RewardHead | DistanceHead | None:
    if (shape := architecture.head) is None:
        return None
    if spec.action is None:
        raise ConfigError(f"A {shape.kind} head needs data with actions. Set head=none.")
    if not isinstance(shape, RewardHeadConfig):
        return DistanceHead(shape, architecture.latent_dim)
    if not spec.has_reward:
        raise ConfigError("A reward head needs data with rewards, as a gym:// source has. Set head=none.")
    return RewardHead(shape, architecture.latent_dim, spec.action.dim)
