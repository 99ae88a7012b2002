"""Predicted touch against true touch.

Each metric has a value for each window and is their mean. Only the truth decides where that value is
undefined, so every model is scored on the same windows.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from truejepa.markers import detect_markers, fill_markers
from truejepa.metrics.base import WindowMean

# A frame is in contact if its imprint covers more than this fraction of the pad.
MIN_AREA = 0.005
# Between markers, a weak imprint hovers around the threshold. It has ended only below this fraction of it.
FAINT_THRESHOLD_FRACTION = 0.6

Images = Mapping[str, Tensor]


def compute_energy(frames: Tensor, reference: Tensor) -> Tensor:
    """Each pixel's RGB distance `(B, T, H, W)` from the reference, on the scale of the images."""
    # The floor keeps the root's gradient finite where a pixel equals the reference.
    return (frames - reference.unsqueeze(1)).square().sum(dim=2).clamp(min=1e-20).sqrt()


class ContactStatistics(NamedTuple):
    """The sufficient statistics of a rollout. Each field is `(B, T, fingers)`, summed over pixels."""

    pixels: Tensor
    true: Tensor
    predicted: Tensor
    both: Tensor
    contact_error: Tensor
    true_energy: Tensor
    predicted_energy: Tensor
    true_imprint: Tensor
    """The mask without the effect of marker motion. On a gel without markers it equals `true`."""
    predicted_imprint: Tensor
    faint_imprint: Tensor
    """`true_imprint`, at a lower threshold if the gel has markers."""

    @classmethod
    def from_images(
        cls, prediction: Tensor, target: Tensor, reference: Tensor, threshold: float
    ) -> "ContactStatistics":
        """One finger: `(B, T, 3, H, W)` twice and `(B, 3, H, W)`, on the 0–255 scale."""
        true_energy, predicted_energy = (
            compute_energy(target, reference),
            compute_energy(prediction, reference),
        )
        true, predicted = true_energy > threshold, predicted_energy > threshold
        error = (prediction - target).square().mean(dim=2) * true
        maps = torch.ones_like(true), true, predicted, true & predicted, error, true_energy, predicted_energy
        imprints = [true, predicted, true]
        if (has_markers := detect_markers(reference)).any():
            gel = fill_markers(reference)
            true_gel, predicted_gel = (
                compute_energy(fill_markers(frames), gel) for frames in (target, prediction)
            )
            masks = (
                true_gel > threshold,
                predicted_gel > threshold,
                true_gel > FAINT_THRESHOLD_FRACTION * threshold,
            )
            imprints = [
                mask.where(has_markers[:, None, None, None], plain)
                for mask, plain in zip(masks, imprints, strict=True)
            ]
        return cls(*(values.sum(dim=(2, 3)).double().unsqueeze(-1) for values in (*maps, *imprints)))

    @classmethod
    def from_streams(
        cls, predictions: Images, targets: Images, references: Images, thresholds: Mapping[str, float]
    ) -> "ContactStatistics":
        """Every stream that has a threshold. Predictions are first clamped to 0–255."""
        fingers = [
            cls.from_images(
                predictions[name].clamp(0, 255), targets[name].float(), references[name].float(), threshold
            )
            for name, threshold in thresholds.items()
        ]
        return cls.concatenate(fingers, dim=2)

    @classmethod
    def concatenate(cls, parts: Sequence["ContactStatistics"], dim: int) -> "ContactStatistics":
        return cls(*(torch.cat(fields, dim) for fields in zip(*parts, strict=True)))

    def cpu(self) -> "ContactStatistics":
        return ContactStatistics(*(field.cpu() for field in self))

    def select(self, dim: int, index: int) -> "ContactStatistics":
        return ContactStatistics(*(field.narrow(dim, index, 1) for field in self))

    def detect_contact_frames(self) -> tuple[Tensor, Tensor]:
        """Whether each frame is in contact: true, then predicted."""
        return self.true_imprint > MIN_AREA * self.pixels, self.predicted_imprint > MIN_AREA * self.pixels


class ContactMetric(WindowMean):
    """`threshold` is the energy, on the 0–255 scale, above which a pixel is in contact."""

    def __init__(self, threshold: float, episodes: int = 1) -> None:
        super().__init__(episodes)
        self.threshold = threshold

    @abstractmethod
    def compute_per_window(self, statistics: ContactStatistics) -> Tensor:
        """`(B,)`, NaN where undefined."""

    def update(  # type: ignore[override]
        self, prediction: Tensor, target: Tensor, reference: Tensor, episode: Tensor | None = None
    ) -> None:
        """`(B, T, 3, H, W)` twice and `(B, 3, H, W)`, in [0, 1]. Intervals need each window's `episode`."""
        images = prediction, target, reference
        if prediction.shape != target.shape or target.shape[:1] + target.shape[2:] != reference.shape:
            shapes = ", ".join(str(tuple(image.shape)) for image in images)
            raise ValueError(f"Give images of shape (B, T, 3, H, W) twice and (B, 3, H, W); got {shapes}.")
        if target.is_floating_point() and (target > 2).any():
            raise ValueError("Give floats in [0, 1], or uint8. The target seems to be on the 0–255 scale.")
        prediction, target, reference = (x.float() * (255 if x.is_floating_point() else 1) for x in images)
        self.add_statistics(
            ContactStatistics.from_images(prediction, target, reference, self.threshold), episode
        )

    def add_statistics(self, statistics: ContactStatistics, episode: Tensor | None) -> None:
        values = self.compute_per_window(statistics)
        super().update(values, torch.zeros_like(values, dtype=torch.long) if episode is None else episode)


class ContactMSE(ContactMetric):
    """Squared error on the 0–255 scale, over the channels of the pixels that are truly in contact."""

    higher_is_better = False

    @staticmethod
    def compute_per_window(statistics: ContactStatistics) -> Tensor:
        return _sum_per_window(statistics.contact_error) / _sum_per_window(statistics.true)


class MaskIoU(ContactMetric):
    higher_is_better = True

    @staticmethod
    def compute_per_window(statistics: ContactStatistics) -> Tensor:
        overlap = _sum_per_window(statistics.both) / _sum_per_window(
            statistics.true + statistics.predicted - statistics.both
        )
        return overlap.where(_sum_per_window(statistics.true) > 0, torch.nan)


class FalseContactRate(ContactMetric):
    """The fraction of truly contact-free pixels that are predicted to be in contact."""

    higher_is_better = False

    @staticmethod
    def compute_per_window(statistics: ContactStatistics) -> Tensor:
        return _sum_per_window(statistics.predicted - statistics.both) / _sum_per_window(
            statistics.pixels - statistics.true
        )


class ContactF1(ContactMetric):
    """F1 of whether each finger is in contact in each frame."""

    higher_is_better = True

    @staticmethod
    def compute_per_window(statistics: ContactStatistics) -> Tensor:
        true, predicted = statistics.detect_contact_frames()
        f1 = 2 * _sum_per_window(true & predicted) / (_sum_per_window(true) + _sum_per_window(predicted))
        return f1.where(_sum_per_window(true) > 0, torch.nan)


class ContactSpearman(ContactMetric):
    """Rank correlation over time of the mean energy, in windows with contact. A flat prediction scores 0."""

    higher_is_better = True

    @staticmethod
    def compute_per_window(statistics: ContactStatistics) -> Tensor:
        true, predicted = (
            _compute_centred_ranks(e.sum(dim=2))
            for e in (statistics.true_energy, statistics.predicted_energy)
        )
        correlation = torch.cosine_similarity(true, predicted, dim=1)
        return correlation.where(
            true.any(dim=1) & (_sum_per_window(statistics.detect_contact_frames()[0]) > 0), torch.nan
        )


def _sum_per_window(values: Tensor) -> Tensor:
    return values.sum(dim=(1, 2)).double()


def _compute_centred_ranks(values: Tensor) -> Tensor:
    """Ties share the mean of their ranks."""
    ordered = values.sort(dim=1).values
    below, up_to = (torch.searchsorted(ordered, values, right=right) for right in (False, True))
    return (below + up_to - values.shape[1]).double()
