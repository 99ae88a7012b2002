"""The inputs of loss terms, and their weighted sum."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truejepa.data.windows import Batch
from truejepa.errors import ConfigError
from truejepa.metrics.contact import compute_energy
from truejepa.models.world_model import WorldModel


@dataclass
class Decoded:
    """One stream's predicted and true future `(B, T, 3, H, W)`, and the maps `(B, T, H, W)` that terms share.

    All are on the 0–1 scale. Only touch has a reference, and with it energy and contact.
    """

    prediction: Tensor
    truth: Tensor
    reference: Tensor | None = None
    threshold: float = 0
    is_trusted: Tensor | None = None
    """`(B,)`: the windows whose references show bare gel. The others have neither `contact` nor `free`."""
    _errors: dict[float, Tensor] = field(default_factory=dict)

    def compute_error(self, delta: float) -> Tensor:
        if delta not in self._errors:
            errors = F.smooth_l1_loss(self.prediction, self.truth, reduction="none", beta=delta)
            self._errors[delta] = errors.sum(dim=2) / 3
        return self._errors[delta]

    @cached_property
    def true_energy(self) -> Tensor:
        assert self.reference is not None
        return compute_energy(self.truth, self.reference)

    @cached_property
    def predicted_energy(self) -> Tensor:
        assert self.reference is not None
        return compute_energy(self.prediction, self.reference)

    @cached_property
    def contact(self) -> Tensor:
        return self.mask_untrusted_windows(self.true_energy > self.threshold)

    @cached_property
    def free(self) -> Tensor:
        return self.mask_untrusted_windows(~self.contact)

    def mask_untrusted_windows(self, values: Tensor) -> Tensor:
        return values if self.is_trusted is None else values * self.is_trusted[:, None, None, None]


@dataclass
class Outputs:
    """The model's outputs for one batch, computed once and shared by all terms."""

    pooled: Tensor
    """`(B, T, D)`: the mean of each observation's tokens."""
    predicted: Tensor | None
    """`(B, T', N, D)`: predictions of every near observation after the first."""
    target: Tensor
    """`(B, T', N, D)`: those observations, encoded."""
    actions: Tensor | None
    """`(B, T − 1, A)`: the batch's actions, standardised."""
    noise_seed: int | None
    """New at each step, and the same on every rank. A `capturable` term must use `noise` instead."""
    decoded: dict[str, Decoded] = field(default_factory=dict)
    """The predictions past the history, for each image stream."""
    noise: Any = None
    """What the running term's `sample_noise` returned for this step."""
    target_tokens: Tensor | None = None
    """`(B, T, N, D)`: every observation's tokens from the encoder of the targets, never pooled."""


class LossTerm(nn.Module):
    needs_predictions = False
    """Set it if the term reads `Outputs.predicted`. Unless some term does, the predictor is not run."""
    trains_head = False
    capturable: ClassVar[bool] = False
    """Set it if `forward` is a function of tensors alone, so that it can be compiled and replayed.

    A replay runs no Python. A counter or a NumPy draw would silently keep its first value, so each class
    declares this for itself, and a subclass does not inherit it.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.capturable = vars(cls).get("capturable", False)

    def decodes(self, model: WorldModel) -> list[str]:
        """The streams that the term reads in `Outputs.decoded`. No others are decoded."""
        return []

    def applies_to(self, model: WorldModel) -> bool:
        """If False, the term is disabled, as with a weight of 0."""
        return True

    def setup(self, model: WorldModel) -> None:
        """Check the data's spec, and build any layers whose size depends on the model."""

    def sample_noise(self, seed: int, device: torch.device) -> Any:
        """This step's random tensors on `device`, which `forward` then finds in `Outputs.noise`."""

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        """A scalar."""
        raise NotImplementedError


class Objective(nn.Module):
    """Weighted loss terms by name. A term of weight 0 is skipped. Those in `ready` are already set up."""

    def __init__(
        self, model: WorldModel, terms: Mapping[str, tuple[float, LossTerm]], ready: Collection[str] = ()
    ) -> None:
        super().__init__()
        self.weights = {
            name: weight for name, (weight, term) in terms.items() if weight and term.applies_to(model)
        }
        if not self.weights:
            raise ConfigError("Every loss term is off. Give at least one a weight above 0.")
        for name in (name for name in self.weights if name not in ready):
            terms[name][1].setup(model)
        self._active_terms = {name: terms[name][1] for name in self.weights}
        self.terms, active = nn.ModuleDict(self._active_terms), self._active_terms.values()
        self.eager_terms = [name for name, term in self._active_terms.items() if not term.capturable]
        self.needs_predictions = any(term.needs_predictions for term in active)
        self.decodes = sorted({stream for term in active for stream in term.decodes(model)})
        self.trains_head = any(term.trains_head for term in active)
        if model.head and not any(term.trains_head for _, term in terms.values()):
            raise ConfigError(
                "No loss term trains the model's head. Add both with head=reward or head=distance."
            )
        reaches_predictor = any(term.needs_predictions and not term.decodes(model) for term in active)
        if self.decodes and (shape := model.architecture.decoder) and shape.detach and not reaches_predictor:
            raise ConfigError(
                "A detached decoder cannot train the predictor. Raise loss.prediction_loss_weight."
            )
        self.idle = [name for name, (_, term) in terms.items() if not term.applies_to(model)]

    def sample_noise(self, seed: int, device: torch.device) -> dict[str, Any]:
        return {name: term.sample_noise(seed, device) for name, term in self._active_terms.items()}

    def forward(
        self, outputs: Outputs, batch: Batch, noise: Mapping[str, Any]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted sum, and each term before weighting. `noise` comes from `sample_noise`."""
        values = {}
        for name, term in self.terms.items():
            outputs.noise = noise[name]
            values[name] = term(outputs, batch)
        weighted = (self.weights[name] * value for name, value in values.items())
        return sum(weighted, outputs.pooled.new_zeros(())), values
