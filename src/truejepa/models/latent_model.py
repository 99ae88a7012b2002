"""The interfaces of a model under evaluation: the public `LatentModel`, and the internal `EvaluableModel`."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from truejepa.episode import DataSpec
from truejepa.models.decoder import Decoder
from truejepa.models.heads import DistanceHead, RewardHead


class LatentModel(Protocol):
    """What `truejepa.evaluate_model` requires of a model from any code base.

    A model whose observation is a clip sets the attribute `num_frames`. If `encode` has a parameter
    `references`, it also gets the no-contact image `(B, 3, H, W)` of each tactile stream.
    """

    def encode(self, streams: Mapping[str, Tensor], /) -> Tensor:
        """Images `(B, T, 3, H, W)` in [0, 1] and vectors `(B, T, n)`, by stream, to tokens `(B, T, N, D)`."""


class PredictiveLatentModel(LatentModel, Protocol):
    """A `LatentModel` with a predictor, which must also meet the dynamics gate."""

    history: int
    """The maximum number of observations in `context`. It is 1 if the attribute is absent."""

    def rollout(self, context: Tensor, actions: Tensor | None, steps: int, /) -> Tensor:
        """The `steps` latents `(B, steps, N or 1, D)` that follow the tokens `context` `(B, T, N, D)`.

        `actions` `(B, T − 1 + steps, A)` holds the actions within the context, then the future ones.
        """


class ClipEncoder(Protocol):
    @property
    def num_tokens(self) -> int: ...

    def __call__(self, clips: Mapping[str, Tensor], references: Mapping[str, Tensor], /) -> Tensor:
        """`Batch.streams` `(B, T, F, ...)` and `Batch.references`, as stored, to tokens `(B, T, N, D)`."""


class ObservationShape(Protocol):
    @property
    def latent_dim(self) -> int: ...

    @property
    def num_frames(self) -> int: ...


class EvaluableModel(Protocol):
    """Everything that evaluators and the planning agent may use of a model.

    `WorldModel` implements it, and `ExternalModel` implements it for any `LatentModel`.
    """

    @property
    def spec(self) -> DataSpec: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def architecture(self) -> ObservationShape: ...

    @property
    def action_dim(self) -> int: ...

    @property
    def history(self) -> int:
        """The number of observations that the predictor reads, or 0 if there is no predictor."""

    @property
    def encoder(self) -> ClipEncoder: ...

    @property
    def decoder(self) -> Decoder | None: ...

    @property
    def head(self) -> RewardHead | DistanceHead | None: ...

    def encode(self, streams: Mapping[str, Tensor], *, last_only: bool = False) -> Tensor:
        """Consecutive frames `(B, T, ...)` to tokens `(B, T, N, D)`, or to those of the last frame."""

    def to_latents(self, tokens: Tensor) -> Tensor:
        """Tokens in the space that `rollout` predicts: unchanged, or mean-pooled to N = 1."""

    def rollout(self, context: Tensor, actions: Tensor | None, steps: int) -> Tensor:
        """As `PredictiveLatentModel.rollout`."""
