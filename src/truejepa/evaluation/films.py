"""Predicted videos of whole episodes, for the report."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from truejepa.evaluation.base import EvaluationContext, EvaluationResults, Evaluator
from truejepa.evaluation.decoded import Rollouts
from truejepa.report import MODEL

# For recordings that state no rate.
PLAYBACK_RATE = 10

Frame = dict[str, tuple[np.ndarray, np.ndarray]]
"""By stream, the true and the predicted image `(3, H, W)`."""


@dataclass(frozen=True)
class PredictedVideo:
    """Frames are decoded lazily, so memory does not grow with the length."""

    context: EvaluationContext
    episode: int
    steps: int
    horizon: int
    """The number of steps after which the model is given a true observation again."""

    @property
    def rate(self) -> float:
        return self.context.rate or PLAYBACK_RATE

    @torch.inference_mode()
    def iterate_frames(self) -> Iterator[Frame]:
        context = self.context
        windows = context.windows(np.array([self.episode]), context.model.history, self.horizon)
        range_start = windows.find_longest_range_start()
        for first in range(0, self.steps - self.horizon + 1, self.horizon):
            rollouts = Rollouts(context.model, windows, np.array([range_start + first * context.stride]))
            for truth, predictions in rollouts.iterate_chunks(context.shards.spec.images):
                pairs = {n: torch.cat([truth[n], predictions[MODEL][n]]).cpu().numpy() for n in truth}
                for step in range(len(next(iter(truth.values()))[0])):
                    yield {name: (true[step], predicted[step]) for name, (true, predicted) in pairs.items()}


class FilmEvaluator(Evaluator):
    """The longest unbroken ranges of held-out episodes, in one open loop and in loops of `horizon` steps."""

    episodes: NonNegativeInt = 2
    seconds: PositiveFloat = 40
    horizon: PositiveInt = 8

    def evaluate(self, context: EvaluationContext, results: EvaluationResults) -> None:
        if not context.model.decoder:
            return
        frame_counts = np.array(
            [max(map(len, context.shards.entries[index].valid_frame_ranges)) for index in context.held_out]
        )
        for position in np.argsort(-frame_counts, kind="stable")[: self.episodes]:
            available = int(frame_counts[position] - 1) // context.stride + 1 - context.model.history
            steps = min(available, int(self.seconds * (context.rate or PLAYBACK_RATE)))
            for horizon in sorted({min(self.horizon, steps), steps}) if steps > 0 else ():
                results.exhibits.append(
                    PredictedVideo(context, int(context.held_out[position]), steps, horizon)
                )
