"""Open-loop rollouts: probed for the dynamics gate, and in latent space beside holding the last latent."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import PositiveInt

from truejepa.evaluation.base import EvaluationContext, EvaluationResults, Evaluator, encoded, measured
from truejepa.evaluation.dynamics import evaluate_state_rollouts
from truejepa.metrics.skill import SkillVsIdentity, latent_distance
from truejepa.report import MODEL, Record


@dataclass(frozen=True)
class RolloutErrors:
    """Mean squared latent errors, by the number of frames ahead."""

    frames_ahead: np.ndarray
    model: np.ndarray
    identity: np.ndarray


class RolloutEvaluator(Evaluator):
    scores_rivals = True

    horizon: PositiveInt = 4
    max_windows: PositiveInt = 1024

    def evaluate(self, context: EvaluationContext, results: EvaluationResults) -> None:
        if not context.model.history:
            return
        evaluate_state_rollouts(context, results, self.horizon, self.max_windows)
        self._evaluate_latent_rollouts(context, results)

    def _evaluate_latent_rollouts(self, context: EvaluationContext, results: EvaluationResults) -> None:
        started, model, history = time.perf_counter(), context.model, context.model.history
        windows = context.windows(context.held_out, history, self.horizon)
        if not len(windows):
            notes = (
                f"Undefined: no held-out episode has {windows.shape.min_frames} frames. "
                "Lower evaluator.rollout.horizon."
            )
            results.add(MODEL, "skill_vs_identity", Record(value=None, notes=notes))
            return
        skill = SkillVsIdentity(len(context.held_out)).to(model.device)
        by_step = torch.zeros(2, self.horizon, device=model.device)
        for batch, tokens in encoded(model, windows, self.max_windows, "Rolling out"):
            predicted = model.rollout(tokens[:, :history], batch.actions, self.horizon)
            last_seen, target = model.to_latents(tokens)[:, history - 1 :].tensor_split([1], dim=1)
            skill.update(predicted, target, last_seen, batch.episode)
            for index, (name, guess) in enumerate(
                [("rollout_error", predicted), ("identity_error", last_seen)]
            ):
                errors = latent_distance(guess, target)
                by_step[index] += errors.sum(dim=0)
                results.samples += context.samples(name, batch, history - 1, errors.mean(dim=1))
        notes = (
            f"MSE of a {self.horizon}-step latent rollout over that of holding the last seen latent. "
            "Lower is better, and 1 is no skill."
        )
        record = measured(skill, "supporting", time.perf_counter() - started, notes, "the latents never move")
        results.add(MODEL, "skill_vs_identity", record)
        frames_ahead = context.stride * np.arange(1, self.horizon + 1)
        results.exhibits.append(RolloutErrors(frames_ahead, *by_step.cpu().numpy() / record.sample_size))
