"""Aggregates the participants' updates in each round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truejepa.errors import DataError, TrainingError
from truejepa.metrics.drift import compute_max_frame_drift_deg
from truejepa.protocols.federated.boundary import deserialize_update
from truejepa.protocols.federated.session import FederatedSession
from truejepa.protocols.federated.settings import Method
from truejepa.report import LOCAL_ONLY, format_local_run_name

# How each participant metric is reduced over participants. Losses are averaged.
REDUCTIONS = {"seconds": sum, "noise_ratio": min, "update_norm": max}


@dataclass
class Server:
    """The state of one method."""

    method: Method
    models: dict[str, Tensor]
    """Weights by name: the one shared model, or under `local_only` each participant's own."""
    velocity: Tensor

    @classmethod
    def from_weights(cls, method: Method, weights: Tensor, participants: int) -> "Server":
        names = (
            map(format_local_run_name, range(participants)) if method.name == LOCAL_ONLY else [method.name]
        )
        return cls(method, {name: weights.clone() for name in names}, torch.zeros_like(weights))

    def get_weights(self, participant: int) -> Tensor:
        return self.models[
            format_local_run_name(participant) if self.method.name == LOCAL_ONLY else self.method.name
        ]

    def close_round(
        self, messages: Sequence[bytes], first_step: int, session: FederatedSession
    ) -> dict[str, float]:
        """Apply the updates, and return the round's metrics."""
        updates, scalars = zip(*map(deserialize_update, messages), strict=True)
        if {(reported.pop("probe_sha256"), reported.pop("first_step")) for reported in scalars} != {
            (session.probe.sha256, first_step)
        }:
            raise DataError(
                "The ranks differ in their probe or their round. Let all of them see the same "
                "protocol.probe.source and the same run directory."
            )
        votes = np.array([reported.pop("votes") for reported in scalars])
        round_metrics = {
            name: _combine_values(name, [reported[name] for reported in scalars]) for name in scalars[0]
        }
        if not self.method.is_federated:
            for weights, update in zip(self.models.values(), updates, strict=True):
                weights += update
            return round_metrics
        [weights] = self.models.values()
        latents = [session.encode_landmarks(weights + update).mean(dim=(1, 2)) for update in updates]
        if math.isfinite(drift := compute_max_frame_drift_deg(latents)):
            round_metrics["frame_drift_deg"] = drift
        self.step(weights, updates, votes / votes.sum())
        if not session.encode_landmarks(weights).isfinite().all():
            raise TrainingError(
                f"The latents of {self.method.name} became non-finite in averaging. No checkpoint was "
                "overwritten. Lower protocol.outer.lr or protocol.noise.levels, and start a new run."
            )
        return round_metrics | {"bytes_sent": sum(map(len, messages))}

    def step(self, weights: Tensor, updates: Sequence[Tensor], coefficients: np.ndarray) -> None:
        """Nesterov momentum on the weighted mean of the updates."""
        mean, outer = torch.zeros_like(weights), self.method.outer
        for update, coefficient in zip(updates, coefficients.tolist(), strict=True):
            mean += coefficient * update
        self.velocity = outer.momentum * self.velocity + mean
        weights += outer.lr * (mean + outer.momentum * self.velocity)


def _combine_values(name: str, values: list[float]) -> float:
    combine: Any = REDUCTIONS.get(name, np.mean)
    return float(combine(values))
