"""Terms on decoded images, all on the 0–1 scale. The last three apply only to tactile streams."""

from collections.abc import Iterable

import torch
from pydantic import NonNegativeFloat, validate_call
from torch import Tensor

from truejepa.data.windows import Batch
from truejepa.losses.base import Decoded, LossTerm, Outputs
from truejepa.losses.collectives import get_world_size, sum_over_ranks
from truejepa.models.world_model import WorldModel


class ReconstructionLoss(LossTerm):
    """Each stream's mean error, summed over streams. It is quadratic up to `delta`, and linear beyond."""

    needs_predictions = capturable = True

    @validate_call
    def __init__(self, delta: NonNegativeFloat = 0.002) -> None:
        super().__init__()
        self.delta = delta

    def applies_to(self, model: WorldModel) -> bool:
        return model.decoder is not None

    def decodes(self, model: WorldModel) -> list[str]:
        return model.spec.images

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        return torch.stack(
            [stream.compute_error(self.delta).mean() for stream in outputs.decoded.values()]
        ).sum()


class TouchLoss(LossTerm):
    needs_predictions = True

    def applies_to(self, model: WorldModel) -> bool:
        return model.predicts_touch

    def decodes(self, model: WorldModel) -> list[str]:
        return model.spec.tactile

    @staticmethod
    def list_tactile_outputs(outputs: Outputs) -> list[Decoded]:
        return [stream for stream in outputs.decoded.values() if stream.reference is not None]


class ContactLoss(TouchLoss):
    """The reconstruction error, averaged over the pixels that are truly in contact."""

    capturable = True

    @validate_call
    def __init__(self, delta: NonNegativeFloat = 0.002) -> None:
        super().__init__()
        self.delta = delta

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        return _compute_masked_mean(
            (finger.compute_error(self.delta), finger.contact)
            for finger in self.list_tactile_outputs(outputs)
        )


class FalseContactLoss(TouchLoss):
    """Predicted energy in excess of `margin`, averaged over the pixels that are truly free of contact."""

    capturable = True

    @validate_call
    def __init__(self, margin: NonNegativeFloat = 0.05) -> None:
        super().__init__()
        self.margin = margin

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        fingers = self.list_tactile_outputs(outputs)
        return _compute_masked_mean(((f.predicted_energy - self.margin).relu(), f.free) for f in fingers)


class EnergyMatchLoss(TouchLoss):
    """The mean absolute difference between predicted and true energy, over the trusted windows."""

    capturable = True

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        fingers = self.list_tactile_outputs(outputs)
        gaps = [f.mask_untrusted_windows((f.predicted_energy - f.true_energy).abs()).mean() for f in fingers]
        gap, is_trusted = torch.stack(gaps).mean(), fingers[0].is_trusted
        if is_trusted is None:
            return gap
        trusted_fraction = sum_over_ranks(is_trusted.float().mean()) / get_world_size()
        return gap / trusted_fraction.where(trusted_fraction > 0, 1)


def _compute_masked_mean(masked: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """The mean over the masked pixels of the global batch, independent of the world size. 0 if none."""
    totals, counts = zip(
        *(((values * mask).sum(), mask.count_nonzero()) for values, mask in masked), strict=True
    )
    count = sum_over_ranks(torch.stack(counts).sum())
    return get_world_size() * torch.stack(totals).sum() / count.clamp(min=1)
