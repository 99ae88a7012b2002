"""Serializes and validates everything that a participant sends.

It checks kinds and sizes, which prevents accidental leaks. It cannot stop code that hides data in an update
on purpose, and an honest update can itself reveal what it was trained on.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from truejepa.errors import ResidencyError

UPDATE = "update"
# Enough for the losses and norms of a round, and too few for a frame, a latent or a path.
MAX_SCALARS = 48
NAME, HASH = re.compile(r"[\w/]{1,64}"), re.compile(r"[0-9a-f]{64}")


def serialize_update(message: Mapping[str, object], parameters: int) -> bytes:
    """One `update` to all the model's `parameters`, with scalars, counts and SHA-256 hashes, as bytes."""
    scalars = dict(message)
    update = scalars.pop(UPDATE, None)
    if not (type(update) is Tensor and update.shape == (parameters,) and update.dtype == torch.float32):
        raise _build_residency_error(
            f"{UPDATE!r}, which is not {parameters:,} changes of parameters in float32"
        )
    if len(scalars) > MAX_SCALARS:
        raise _build_residency_error(
            f"{len(scalars):,} values besides the update, over the limit of {MAX_SCALARS}"
        )
    return save({UPDATE: update.detach().cpu().contiguous(), **dict(map(_pack_scalar, scalars.items()))})


def deserialize_update(content: bytes) -> tuple[Tensor, dict[str, Any]]:
    """Return the update and the other values."""
    parts = dict(sorted(load(content).items()))
    update = parts.pop(UPDATE)
    return update, {
        name: bytes(part.tolist()).hex() if part.ndim else part.item() for name, part in parts.items()
    }


def _pack_scalar(named_value: tuple[str, object]) -> tuple[str, Tensor]:
    """Only the exact types pass, since a subclass could carry anything."""
    name, value = named_value
    if not (type(name) is str and NAME.fullmatch(name)):
        raise _build_residency_error("a value whose name is not a short word")
    if type(value) is int and 0 <= value < 2**63:
        return name, torch.tensor(value)
    if type(value) is float and math.isfinite(value):
        return name, torch.tensor(value, dtype=torch.float64)
    if type(value) is str and HASH.fullmatch(value):
        return name, torch.tensor(list(bytes.fromhex(value)), dtype=torch.uint8)
    raise _build_residency_error(
        f"{name!r}, a {type(value).__name__} that is no finite scalar, count or hash"
    )


def _build_residency_error(description: str) -> ResidencyError:
    return ResidencyError(
        f"A participant tried to send {description}. Nothing was sent. Keep it out of the message."
    )
