"""SIGReg: how far random projections of the latents are from a standard normal.

Along each direction the statistic is N·∫ |φ(t) − exp(−t²/2)|²·exp(−t²/2) dt, with φ the empirical
characteristic function of the N latents in the global batch.
"""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt, validate_call
from torch import Tensor

from truejepa.data.windows import Batch
from truejepa.losses.base import LossTerm, Outputs
from truejepa.losses.collectives import get_world_size, sum_over_ranks
from truejepa.models.world_model import WorldModel

# 17 knots over [0, 3]. The one at 0 adds nothing, since φ(0) = 1 for any sample.
KNOTS = 16
SPACING = 3 / KNOTS


class SIGReg(LossTerm):
    capturable = True

    @validate_call
    def __init__(self, directions: PositiveInt = 64) -> None:
        super().__init__()
        self.directions = directions

    def applies_to(self, model: WorldModel) -> bool:
        return not model.encoder.is_frozen

    def setup(self, model: WorldModel) -> None:
        self.latent_dim = model.architecture.latent_dim

    def sample_noise(self, seed: int, device: torch.device) -> Tensor:
        generator = torch.Generator(device).manual_seed(seed)
        return torch.randn(self.directions, self.latent_dim, generator=generator, device=device)

    def forward(self, outputs: Outputs, batch: Batch) -> Tensor:
        latents = outputs.pooled.flatten(0, 1)
        with torch.autocast(latents.device.type, enabled=False):
            return compute_epps_pulley(F.normalize(outputs.noise, dim=1) @ latents.T)


def compute_epps_pulley(projections: Tensor) -> Tensor:
    """The mean statistic of `projections` `(directions, n)`. Each rank passes N / world size samples."""
    sum_phasors = sum_phasors_by_recurrence if projections.is_cpu else sum_phasors_directly
    count, knots = get_world_size() * projections.shape[1], _get_knots(projections)[:, None]
    real, imaginary = (sum_over_ranks(sum_phasors(projections)) / count).unbind(dim=-1)
    normal = torch.exp(-knots.square() / 2)
    errors = (((real - normal).square() + imaginary.square()) * normal).mean(dim=1)
    # The trapezoid rule, doubled for negative t.
    return count * SPACING * (2 * errors.sum() - errors[-1])


def sum_phasors_directly(projections: Tensor) -> Tensor:
    """`(KNOTS, directions, 2)`: the sums over samples x of cos(t·x) and sin(t·x), at each knot t.

    A GPU runs this in a few kernels, which the compiler fuses into one.
    """
    angles = _get_knots(projections)[:, None, None] * projections
    return torch.stack([angles.cos().sum(dim=-1), angles.sin().sum(dim=-1)], dim=-1)


@torch.library.custom_op("truejepa::sum_phasors", mutates_args=())
def sum_phasors_by_recurrence(projections: Tensor) -> Tensor:
    """`sum_phasors_directly` for a CPU, with one sine and one cosine for all knots.

    The knots are evenly spaced, so exp(i·t·x) at knot k is the k-th power of its value at the first.
    It is a custom operator because the compiler generates no code for complex numbers.
    """
    phasors = _compute_first_phasors(projections)
    powers = torch.ones_like(phasors)
    return torch.view_as_real(torch.stack([powers.mul_(phasors).sum(dim=1) for _ in range(KNOTS)]))


@torch.library.custom_op("truejepa::sum_phasors_backward", mutates_args=())
def _compute_gradient(projections: Tensor, output_gradient: Tensor) -> Tensor:
    """A polynomial in the first phasor, evaluated by Horner's method."""
    phasors = _compute_first_phasors(projections)
    real, imaginary = output_gradient.unbind(dim=-1)
    coefficients = _get_knots(projections)[:, None] * torch.complex(-real, imaginary)
    polynomial = torch.zeros_like(phasors)
    for coefficient in coefficients.flip(0).unsqueeze(-1):
        polynomial.add_(coefficient).mul_(phasors)
    return polynomial.imag.contiguous()


def _compute_first_phasors(projections: Tensor) -> Tensor:
    angles = SPACING * projections
    return torch.complex(angles.cos(), angles.sin())


def _get_knots(like: Tensor) -> Tensor:
    return SPACING * torch.arange(1, KNOTS + 1, dtype=like.dtype, device=like.device)


sum_phasors_by_recurrence.register_fake(lambda projections: projections.new_empty(KNOTS, len(projections), 2))
_compute_gradient.register_fake(lambda projections, _: projections.new_empty(projections.shape))
sum_phasors_by_recurrence.register_autograd(
    lambda ctx, output_gradient: _compute_gradient(*ctx.saved_tensors, output_gradient),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
