"""LPIPS of decoded rollouts. VGG is costly, so each of a few windows is scored at one step, round-robin."""

import time

from pydantic import NonNegativeInt, PositiveInt

from truejepa.data.windows import Windows
from truejepa.errors import DataError
from truejepa.evaluation.base import EvaluationContext, EvaluationResults, Evaluator, measured, row_name
from truejepa.evaluation.decoded import Rollouts, add_donor_actions
from truejepa.evaluation.grouped_metrics import GroupedMetricAccumulator, list_reported_steps
from truejepa.metrics.lpips import HUB_REPOSITORY, MIN_SIZE, WEIGHTS_FILE, PerceptualSpace
from truejepa.progress import console, track
from truejepa.report import MODEL, NO_CONTACT, Record

PIXELS_PER_BATCH = 2**15


class PerceptualEvaluator(Evaluator):
    horizon: PositiveInt = 8
    max_windows: NonNegativeInt = 128
    weights: str | None = None

    def evaluate(self, context: EvaluationContext, results: EvaluationResults) -> None:
        spec = context.shards.spec
        if not spec.tactile or not context.model.decoder:
            return
        windows = context.forecasts(context.held_out, self.horizon)
        if not self.max_windows or not len(windows):
            reason = "no window was scored. Raise evaluator.lpips.max_windows, or lower its horizon."
        elif min(min(spec.streams[name].shape[1:]) for name in spec.images) < MIN_SIZE:
            reason = f"VGG needs images of {MIN_SIZE} pixels a side. Import them larger."
        else:
            try:
                space = PerceptualSpace(self.weights)
            except DataError as error:
                reason = (
                    f"{error}. Put {WEIGHTS_FILE} from huggingface.co/{HUB_REPOSITORY} in a directory, "
                    "and run eval.py with evaluator.lpips.weights=DIRECTORY."
                )
                console.print(f"No LPIPS: {reason}")
            else:
                self._score(space.to(context.model.device), windows, context, results)
                return
        for name in spec.images:
            results.add(MODEL, f"lpips_{name}", Record(value=None, notes=f"Undefined: {reason}"))

    def _score(
        self,
        space: PerceptualSpace,
        windows: Windows,
        context: EvaluationContext,
        results: EvaluationResults,
    ) -> None:
        started, spec, steps = time.perf_counter(), context.shards.spec, list_reported_steps(self.horizon)
        size = max(1, 3 * PIXELS_PER_BATCH * len(spec.images) // spec.values_per_frame)
        chosen = windows.sample_stratified_indices(self.max_windows)
        batches = [
            (*batch, step)
            for step_index, step in enumerate(steps)
            for batch in add_donor_actions(windows, chosen[chosen % len(steps) == step_index], size)
        ]
        accumulator = GroupedMetricAccumulator(context, context.held_out, context.held_out_label)
        has_untrusted = len(context.select_trusted(context.held_out)) < len(context.held_out)
        for indices, donors, step in track(batches, "LPIPS", len(batches)):
            rollouts = Rollouts(context.model, windows, indices, donors)
            truth, predictions = rollouts.decode_steps(range(step, step + 1), spec.images)
            if has_untrusted:
                # An untrusted reference may show contact, and a control is scored on every window or on none.
                del predictions[NO_CONTACT]
            for stream, frames in truth.items():
                name, target = f"lpips_{stream}", space(frames[:, 0] / 255)
                for model_name in (
                    model_name for model_name in predictions if stream in predictions[model_name]
                ):
                    values = (space(predictions[model_name][stream][:, 0] / 255) - target).square().sum(dim=1)
                    results.samples += context.samples(
                        row_name(model_name, name), rollouts.context, -1, values
                    )
                    for part in None, ("step", str(step + 1)):
                        accumulator.add(model_name, name, values, rollouts.context.episode, part)
        seconds, notes = time.perf_counter() - started, "VGG LPIPS, at one step of each window."
        for (model_name, name, part), metric in accumulator.metrics.items():
            if not part:
                results.add(model_name, name, measured(metric, "supporting", seconds, notes))
        accumulator.report_parts(results)
