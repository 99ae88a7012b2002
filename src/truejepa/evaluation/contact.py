"""Contact metrics of decoded rollouts: overall, by step, by finger and by session, and under drift."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from truejepa import metrics
from truejepa.data.calibration import UNTRUSTED_REFERENCE
from truejepa.data.windows import Batch
from truejepa.evaluation.base import (
    FEW_EPISODES,
    EvaluationContext,
    EvaluationResults,
    Evaluator,
    measured,
    row_name,
)
from truejepa.evaluation.decoded import STEPS_PER_CHUNK, Rollouts, add_donor_actions
from truejepa.evaluation.grouped_metrics import GroupedMetricAccumulator, list_reported_steps
from truejepa.metrics.base import WindowMedian
from truejepa.metrics.contact import ContactStatistics
from truejepa.metrics.onset import Onsets
from truejepa.progress import track
from truejepa.report import MODEL, NO_CONTACT, PERSISTENCE, SHUFFLED_ACTIONS, ContactExclusions, Record
from truejepa.stats.intervals import compute_bootstrap_interval, compute_ratio_interval

FEW_SESSIONS = 5
NO_TRUE_CONTACT = "no window has true contact"
NO_ONSET = "no window has a real onset, where contact begins after the first predicted step"
NO_ONSET_FORESEEN = "no onset was foreseen, so there is no timing to measure"
NO_TRUSTED_REFERENCE = (
    "no held-out episode has a trusted reference, so there are no contact masks. tactile_mse needs none. "
    "Import with --reference"
)


class Score(NamedTuple):
    compute_per_window: Callable[[ContactStatistics], Tensor]
    notes: str
    if_undefined: str = NO_TRUE_CONTACT


def _find_onset_steps(statistics: ContactStatistics) -> Tensor:
    return Onsets.from_statistics(statistics).compute_errors()


# These are also defined for a single step.
FRAME_SCORES = {
    "contact_mse": Score(
        metrics.ContactMSE.compute_per_window, "Squared error, 0–255, of the pixels truly in contact."
    ),
    "mask_iou": Score(metrics.MaskIoU.compute_per_window, "Overlap of predicted and true contact."),
    "false_contact_rate": Score(
        metrics.FalseContactRate.compute_per_window,
        "Fraction of free pixels predicted as contact.",
        "no pixel is free",
    ),
    "contact_f1": Score(
        metrics.ContactF1.compute_per_window, "F1 of whether a finger is in contact in a frame."
    ),
}
SCORES = FRAME_SCORES | {
    "contact_spearman": Score(
        metrics.ContactSpearman.compute_per_window,
        "Rank correlation of mean energy over time.",
        "no window has true contact whose energy changes",
    ),
    "onset_error_ms": Score(
        _find_onset_steps, "Error in when contact begins. A miss is the whole horizon.", NO_ONSET
    ),
    "onset_recall": Score(
        metrics.OnsetRecall.compute_per_window, "Fraction of onsets with predicted contact.", NO_ONSET
    ),
    "onset_false_alarms": Score(
        metrics.OnsetFalseAlarms.compute_per_window,
        "Fraction of free windows with predicted contact.",
        "no window is free",
    ),
}


class ContactEvaluator(Evaluator):
    scores_rivals = True

    horizon: PositiveInt = 8
    max_windows: PositiveInt = 2048

    def evaluate(self, context: EvaluationContext, results: EvaluationResults) -> None:
        if not context.shards.spec.tactile or not context.model.decoder:
            return
        results.contact_exclusions = _list_exclusions(context)
        trusted = replace(
            context,
            held_out=context.select_trusted(context.held_out),
            familiar=context.select_trusted(context.familiar),
        )
        if len(trusted.forecasts(trusted.held_out, self.horizon)):
            self._score_contact(trusted, results)
        else:
            reason = (
                f"no held-out episode has {context.stride * self.horizon + 1} frames after its "
                "reference. Lower evaluator.contact.horizon"
                if len(trusted.held_out)
                else NO_TRUSTED_REFERENCE
            )
            for name in SCORES:
                results.add(MODEL, name, Record(value=None, notes=f"Undefined: {reason}."))
        if len(trusted.held_out) < len(context.held_out):
            self._score_whole_images(context, results)

    def _score_whole_images(self, context: EvaluationContext, results: EvaluationResults) -> None:
        """`tactile_mse` is `contact_mse` with every pixel in the mask, so it needs no trusted reference."""
        started = time.perf_counter()
        accumulator = GroupedMetricAccumulator(context, context.held_out, context.held_out_label)
        thresholds = dict.fromkeys(context.shards.spec.tactile, -math.inf)
        for batch, statistics_by_model in self._compute_statistics(
            context, context.held_out, MODEL, PERSISTENCE, thresholds=thresholds
        ):
            for model_name, statistics in statistics_by_model.items():
                values = metrics.ContactMSE.compute_per_window(statistics)
                accumulator.add(model_name, "tactile_mse", values, batch.episode)
                results.samples += context.samples(row_name(model_name, "tactile_mse"), batch, -1, values)
        notes = "Squared error, 0–255, of whole tactile images, in every held-out episode. It uses no mask."
        for (model_name, name, _), metric in accumulator.metrics.items():
            results.add(
                model_name, name, measured(metric, "supporting", time.perf_counter() - started, notes)
            )
        if accumulator.metrics:
            _compare_with_persistence(accumulator, "tactile_mse", results)

    def _score_contact(self, context: EvaluationContext, results: EvaluationResults) -> None:
        held_out, seen = (
            self._score_held_out(context, results),
            GroupedMetricAccumulator(context, context.familiar, "seen"),
        )
        for batch, statistics_by_model in self._compute_statistics(
            context, context.familiar, MODEL, PERSISTENCE
        ):
            for model_name, statistics in statistics_by_model.items():
                for name, score in FRAME_SCORES.items():
                    seen.add(model_name, name, score.compute_per_window(statistics), batch.episode)
        _compare_with_persistence(held_out, "contact_mse", results)
        results.sums[MODEL, "contact_mse"] = held_out.metrics[MODEL, "contact_mse", None]
        for model_name in MODEL, PERSISTENCE:
            results.add(model_name, "contact_mse_drift", _compute_drift(model_name, seen, held_out))
        seen.report_parts(results)
        held_out.report_parts(results)

    def _score_held_out(
        self, context: EvaluationContext, results: EvaluationResults
    ) -> GroupedMetricAccumulator:
        started, accumulator = (
            time.perf_counter(),
            GroupedMetricAccumulator(context, context.held_out, context.held_out_label),
        )
        slices = {("step", str(step + 1)): (1, step) for step in list_reported_steps(self.horizon)}
        slices |= {("finger", name): (2, index) for index, name in enumerate(context.shards.spec.tactile)}
        medians: dict[str, WindowMedian] = defaultdict(lambda: WindowMedian(accumulator.size, self.horizon))
        onsets: set[tuple[int, int]] = set()
        for batch, statistics_by_model in self._compute_statistics(context, context.held_out):
            for model_name, statistics in statistics_by_model.items():
                values = {name: score.compute_per_window(statistics) for name, score in SCORES.items()}
                steps = values.pop("onset_error_ms")
                medians[model_name].update(steps, batch.episode)
                values |= {"onset_error_ms": steps * 1000 / context.rate} if context.rate else {}
                for name in values:
                    accumulator.add(model_name, name, values[name], batch.episode)
                    results.samples += context.samples(row_name(model_name, name), batch, -1, values[name])
                for part, dim_and_index in slices.items():
                    for name, score in FRAME_SCORES.items():
                        accumulator.add(
                            model_name,
                            name,
                            score.compute_per_window(statistics.select(*dim_and_index)),
                            batch.episode,
                            part,
                        )
            first = Onsets.from_statistics(statistics_by_model[MODEL]).true
            frames = batch.frame[:, -1] + context.stride * (first + 1)
            onsets |= set(zip(batch.episode[first > 0].tolist(), frames[first > 0].tolist(), strict=True))

        seconds = time.perf_counter() - started
        for model_name in MODEL, PERSISTENCE, NO_CONTACT, SHUFFLED_ACTIONS:
            reason = (
                "the rate is unknown. Import with --rate"
                if model_name in medians
                else "the data has no actions"
            )
            for name, (_, notes, if_undefined) in SCORES.items():
                record = Record(value=None, notes=f"Undefined: {reason}.")
                if (model_name, name, None) in accumulator.metrics:
                    record = measured(
                        accumulator.metrics[model_name, name, None],
                        "supporting",
                        seconds,
                        notes,
                        if_undefined,
                    )
                results.add(model_name, name, record)
        for model_name, median in medians.items():
            notes = "The median error in when contact begins, in predicted steps."
            results.add(
                model_name, "onset_median_steps", measured(median, "supporting", seconds, notes, NO_ONSET)
            )
            # The rows keep the miss penalty, so that this seed still pairs with seeds that foresee onsets.
            if results.get_value(model_name, "onset_recall") == 0:
                record = Record(value=None, notes=f"Undefined: {NO_ONSET_FORESEEN}.")
                for name in "onset_error_ms", "onset_median_steps":
                    results.add(model_name, name, record)
        notes = "Distinct onsets. Windows that overlap see the same one from several distances."
        count = medians[MODEL].sample_size()
        # With a stride, windows assign one onset to neighbouring frames.
        events = sum(
            all((e, frame - back) not in onsets for back in range(1, context.stride)) for e, frame in onsets
        )
        results.add(MODEL, "onset_events", Record(value=events, sample_size=count, notes=notes))
        return accumulator

    def _compute_statistics(
        self,
        context: EvaluationContext,
        episodes: np.ndarray,
        *only: str,
        thresholds: Mapping[str, float] | None = None,
    ) -> Iterator[tuple[Batch, dict[str, ContactStatistics]]]:
        """Yield each batch of histories with the statistics of the models in `only` (default: all)."""
        spec, windows = context.shards.spec, context.forecasts(episodes, self.horizon)
        size = windows.get_batch_size(windows.shape.history + min(self.horizon, STEPS_PER_CHUNK))
        batches = add_donor_actions(windows, windows.sample_stratified_indices(self.max_windows), size)
        for indices, donors in track(batches, "Scoring touch", len(batches)):
            rollouts = Rollouts(context.model, windows, indices, None if only else donors)
            statistics_by_model: dict[str, ContactStatistics] = {}
            for truth, predictions in rollouts.iterate_chunks(spec.tactile):
                for model_name in only or predictions:
                    new = ContactStatistics.from_streams(
                        predictions[model_name],
                        truth,
                        rollouts.context.references,
                        thresholds or spec.thresholds,
                    )
                    # Concatenated immediately: small tensors kept from every chunk would fragment the heap.
                    statistics_by_model[model_name] = (
                        ContactStatistics.concatenate([statistics_by_model[model_name], new], dim=1)
                        if model_name in statistics_by_model
                        else new
                    )
            yield (
                rollouts.context.to("cpu"),
                {model_name: statistics.cpu() for model_name, statistics in statistics_by_model.items()},
            )


def _list_exclusions(context: EvaluationContext) -> ContactExclusions | None:
    messages = defaultdict(list)
    for finding in context.shards.manifest.findings:
        for episode_id in finding.episodes if finding.kind == UNTRUSTED_REFERENCE else ():
            messages[episode_id].append(finding.message)
    scored = [context.shards.entries[index] for index in np.union1d(context.held_out, context.familiar)]
    reasons = {
        entry.id: " ".join(messages[entry.id])
        or f"The reference of {', '.join(entry.untrusted_references)} is not trusted."
        for entry in scored
        if entry.untrusted_references
    }
    if not reasons:
        return None
    return ContactExclusions(episode_count=len(reasons), scored_count=len(scored), reasons=reasons)


def _compare_with_persistence(
    accumulator: GroupedMetricAccumulator, metric: str, results: EvaluationResults
) -> None:
    model_sums, persistence_sums = (
        accumulator.metrics[model_name, metric, None].get_episode_sums()
        for model_name in (MODEL, PERSISTENCE)
    )
    # For each episode: its windows, and the sums of both sides' errors.
    sums = np.hstack([model_sums, persistence_sums[:, 1:]])
    total, sessions = sums.sum(axis=0), len(accumulator.sum_by_session(MODEL, metric))
    caveat = f" It holds for these {sessions} sessions only." * (sessions < FEW_SESSIONS)
    caveat += " On so few episodes the interval may be too narrow." * (len(sums) < FEW_EPISODES)
    for name, relation, statistic in [
        (f"{metric}_delta", "minus", lambda totals: (totals[..., 1] - totals[..., 2]) / totals[..., 0]),
        (f"{metric}_ratio", "over", lambda totals: totals[..., 1] / totals[..., 2]),
    ]:
        record = Record(
            value=None, notes=f"Undefined: {'persistence is perfect' if total[0] else NO_TRUE_CONTACT}."
        )
        if total[2]:
            record = Record(
                value=statistic(total),
                confidence_interval=compute_bootstrap_interval(sums, statistic),
                sample_size=int(total[0]),
                notes=f"{metric} {relation} that of persistence, paired over {len(sums)} episodes.{caveat}",
            )
        results.add(MODEL, name, record)


def _compute_drift(
    model_name: str, seen: GroupedMetricAccumulator, unseen: GroupedMetricAccumulator
) -> Record:
    unseen_sums = unseen.sum_by_session(model_name, "contact_mse")
    seen_sums = seen.sum_by_session(model_name, "contact_mse") if seen.metrics else np.empty((0, 2))
    if not len(unseen_sums) or not seen_sums[:, 1].any():
        notes = "Undefined: it needs contact in seen and unseen sessions, and data.split.stratify=true."
        return Record(value=None, notes=notes)
    (unseen_windows, unseen_error), (seen_windows, seen_error) = (
        unseen_sums.sum(axis=0),
        seen_sums.sum(axis=0),
    )
    return Record(
        value=(unseen_error / unseen_windows) / (seen_error / seen_windows),
        confidence_interval=compute_ratio_interval(unseen_sums, seen_sums),
        sample_size=int(seen_windows + unseen_windows),
        notes=f"contact_mse in {len(unseen_sums)} unseen sessions over that in {len(seen_sums)} seen ones, "
        "resampled by session. The ratio for persistence shows their inherent difficulty."
        + " On so few sessions an interval may be too narrow."
        * (min(len(unseen_sums), len(seen_sums)) < FEW_SESSIONS),
    )
