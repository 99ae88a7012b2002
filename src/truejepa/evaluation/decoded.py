"""Open-loop rollouts as images, beside the controls. They come a few steps at a time, to bound memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from truejepa.data.windows import Batch, Windows
from truejepa.models.latent_model import EvaluableModel
from truejepa.report import MODEL, NO_CONTACT, PERSISTENCE, SHUFFLED_ACTIONS

STEPS_AT_ONCE = 8


class Stretch(NamedTuple):
    """Some consecutive steps. Images are `(B, T, 3, H, W)` on the 0–255 scale, by stream."""

    truth: dict[str, Tensor]
    predictions: dict[str, dict[str, Tensor]]
    """By `MODEL` or the name of a control."""


class Rollouts:
    """From each window's history and actions alone. With `donors`, also under those windows' actions."""

    def __init__(
        self, model: EvaluableModel, windows: Windows, indices: np.ndarray, donors: np.ndarray | None = None
    ) -> None:
        self.model, self.windows, self.indices = model, windows, indices
        history = windows.shape.history
        self.context = self._read(indices, range(history))
        plans = {MODEL: self.context.plan}
        if donors is not None and (plan := self._read(donors, range(history)).plan) is not None:
            assert self.context.plan is not None
            # What was done before the last observation is history, and stays.
            plan[:, : history - 1] = self.context.plan[:, : history - 1]
            plans[SHUFFLED_ACTIONS] = plan
        tokens = model.encoder(self.context.streams, self.context.references)
        self.start = model.to_latents(tokens[:, -1:])
        self.latents = {model_name: self._roll_out(tokens, plan) for model_name, plan in plans.items()}

    def stretches(self, streams: Sequence[str]) -> Iterator[Stretch]:
        horizon = self.windows.shape.horizon
        for first in range(0, horizon, STEPS_AT_ONCE):
            yield self.at(range(first, min(first + STEPS_AT_ONCE, horizon)), streams)

    def at(self, steps: range, streams: Sequence[str]) -> Stretch:
        """`steps` count from 0, the first that is predicted."""
        future = self._read(self.indices, [self.windows.shape.history + step for step in steps])
        truth = {name: frames.float() for name, frames in future.frames(streams, slice(None)).items()}
        last, references = self.context.clips(streams, -1), self.context.references
        assert self.model.decoder
        predictions = {}
        for model_name, latents in self.latents.items():
            images = self.model.decoder(latents[:, steps.start : steps.stop], self.start, last, references)
            # A long rollout may overflow. It then counts as black, so that no window drops out.
            predictions[model_name] = {
                name: frames.nan_to_num_().clamp_(0, 255) for name, frames in images.items()
            }
        for model_name, stills in (PERSISTENCE, self.context.frames(streams, -1)), (NO_CONTACT, references):
            predictions[model_name] = {
                n: stills[n][:, None].float().expand_as(truth[n]) for n in streams if n in stills
            }
        return Stretch(truth, predictions)

    def _roll_out(self, tokens: Tensor, plan: Tensor | None) -> Tensor:
        """Early in a take, from as much of the history as there is."""
        shape = self.windows.shape
        lacking = (self.context.frame.diff(dim=1) < shape.stride).sum(dim=1)
        latents = self.start.new_empty(len(tokens), shape.horizon, *self.start.shape[2:])
        for count in lacking.unique().tolist():
            rows = lacking == count
            actions = None if plan is None else plan[rows, count:]
            latents[rows] = self.model.rollout(tokens[rows, count:], actions, shape.horizon)
        return latents

    def _read(self, indices: np.ndarray, observations: Sequence[int]) -> Batch:
        return self.windows.gather(indices, np.array(observations)).to(self.model.device)


def add_donor_actions(windows: Windows, chosen: np.ndarray, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """`chosen` windows in batches, each window with another one to take actions from."""
    donors = (chosen + np.random.default_rng(0).integers(1, max(len(windows), 2), len(chosen))) % len(windows)
    return [
        (chosen[start : start + size], donors[start : start + size]) for start in range(0, len(chosen), size)
    ]
