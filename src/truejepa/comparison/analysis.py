"""From sides to a comparison: which metrics count, and what may be concluded from each."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from truejepa.comparison.advice import build_recommendation
from truejepa.comparison.contrast import compute_contrast
from truejepa.comparison.directions import CONTACT_METRICS, LATENT_SCALE, PRIMARY, Direction, infer_direction
from truejepa.comparison.pairing import Samples
from truejepa.comparison.schema import Comparison, Contrast
from truejepa.comparison.sides import Side
from truejepa.errors import ConfigError, DataError
from truejepa.progress import track
from truejepa.report import CONTROLS, NOT_PRIVATE, PERSISTENCE, RANDOM_ACTIONS
from truejepa.stats.paired import ALPHA, holm

MAX_CONTRASTS = 2000
# Besides the gated axes, the settings that decide what each error in state space measures.
STATE_ERROR_SETTINGS = {
    "state_probe_error": (),
    "state_rollout_error": ("data.window.stride", "evaluator.rollout.horizon"),
}


def compare(
    sides: Sequence[Side],
    primary: str | None = None,
    directions: Mapping[str, Direction] | None = None,
    unfinished: Sequence[Path] = (),
) -> Comparison:
    """The first side is the baseline. `directions` says which way is better where a name does not."""
    _refuse_other_data(sides)
    samples = Samples(sides)
    metrics, notes = _find_shared_metrics(samples)
    primary = _select_primary_metric(primary, metrics, samples)
    user_directions = {name.lower(): direction for name, direction in (directions or {}).items()}
    if unknown_names := user_directions.keys() - metrics:
        raise ConfigError(f"No metric is named {min(unknown_names)}. Choose from {', '.join(metrics)}.")
    direction_by_metric = {
        name: user_directions.get(name) or infer_direction(name) for name in (primary, *metrics)
    }
    for name in [name for name in direction_by_metric if not direction_by_metric[name]]:
        remedy = f"Which way {name} is better is unknown. Give --lower {name} or --higher {name}."
        if name == primary:
            raise ConfigError(remedy)
        notes.append(remedy)
    if primary not in (*user_directions, *PRIMARY, *CONTACT_METRICS):
        notes.append(f"{primary} is taken to be better when {direction_by_metric[primary]}, from its name.")
    for name in list(direction_by_metric):
        if reason := _describe_task_mismatch(samples, name) or _find_other_state_targets(sides, name):
            if name == primary:
                raise DataError(f"{reason} Evaluate all runs with the same data, stride and settings.")
            notes.append(f"{reason} It is left out.")
            del direction_by_metric[name]

    contrasts = _add_conclusions(list(_build_contrasts(samples, direction_by_metric, primary)), primary)
    if unfinished:
        listed = ", ".join(map(str, unfinished[:5])) + ", …" * (len(unfinished) > 5)
        notes.append(f"Runs without a report are left out: {listed}.")
    if any(r.federation and r.federation.noise_levels for side in sides for r in side.reports):
        notes.append(NOT_PRIVATE)
    return Comparison(
        baseline=sides[0].name,
        primary_metric=primary,
        comparisons=tuple(contrasts),
        sides={side.name: tuple(str(member.samples) for member in side.members) for side in sides},
        verdicts={side.name: tuple(report.verdict.status for report in side.reports) for side in sides},
        controls=_get_control_means(samples, primary),
        notes=tuple(notes),
        recommendation=build_recommendation(sides, contrasts, len(unfinished)),
    )


def _refuse_other_data(sides: Sequence[Side]) -> None:
    runs = [(m.samples.parent, m.report.provenance) for side in sides for m in side.members if m.report]
    for directory, provenance in runs:
        first, reference = runs[0]
        if provenance.data_sha256 != reference.data_sha256:
            difference = f"different data ({reference.source} and {provenance.source}, by their hashes)"
        elif provenance.contact_thresholds != reference.contact_thresholds:
            difference = "data with different contact thresholds"
        else:
            continue
        raise DataError(
            f"{first} and {directory} were scored on {difference}, so their windows cannot be paired. "
            "Score both on the same: eval.py ckpt_path=... data.source=..."
        )


def _find_shared_metrics(samples: Samples) -> tuple[list[str], list[str]]:
    """The metrics to compare, and notes on those that are left out."""
    names_by_side = []
    for index, side in enumerate(samples.sides):
        # A metric whose event never occurs has no rows, and only the report tells that it was tried.
        tried = [name for report in side.reports for name in CONTACT_METRICS if name in report.metrics]
        names = [name for name in samples.list_metrics(index) if name.partition("/")[0] not in CONTROLS]
        names_by_side.append(dict.fromkeys(names + tried))
    all_names = list(dict.fromkeys(name for names in names_by_side for name in names))
    reasons = {
        "since each encoder has its own scale and a collapsed one would win": {*LATENT_SCALE} & {*all_names},
        "since not every side has them": {
            name for name in all_names if any(name not in s for s in names_by_side)
        },
    }
    notes = [f"Left out, {reason}: {', '.join(sorted(names))}." for reason, names in reasons.items() if names]
    metrics = [name for name in all_names if not any(name in names for names in reasons.values())]
    if not metrics:
        raise DataError(
            f"The sides share no metric that compares across runs. {' '.join(notes)} "
            "Runs need true state, or a decoder and touch; CSV files need the same names under metric."
        )
    if len(metrics) * (len(names_by_side) - 1) > MAX_CONTRASTS:
        raise DataError(
            f"{len(metrics):,} metrics for {len(names_by_side) - 1:,} candidates are over the limit of "
            f"{MAX_CONTRASTS:,} comparisons. Check the column metric, or compare fewer at a time."
        )
    return metrics, notes


def _select_primary_metric(requested: str | None, metrics: list[str], samples: Samples) -> str:
    choices = f"Give --primary one of {', '.join(metrics)}."
    if requested:
        if requested.lower() not in metrics:
            raise ConfigError(f"{requested} has no per-window values to compare. {choices}")
        return requested.lower()
    eligible = metrics if len(metrics) == 1 else [name for name in PRIMARY if name in metrics]
    if not eligible:
        raise ConfigError(f"One metric must decide. {choices}")

    def can_differ(metric: str) -> bool:
        """False if a side only repeats the other's values, as the probe's error does across planners."""
        all_pairs = (samples.build_pairs(metric, index) for index in range(1, len(samples.sides)))
        runs = (
            [{run.tobytes() for run in side} for side in (pairs.baseline, pairs.candidate)]
            for pairs in all_pairs
        )
        return any(
            baseline_runs - candidate_runs and candidate_runs - baseline_runs
            for baseline_runs, candidate_runs in runs
        )

    return next(filter(can_differ, eligible), eligible[0]) if len(eligible) > 1 else eligible[0]


def _get_control_means(samples: Samples, metric: str) -> dict[str, float]:
    rows = {control: f"{control}/{metric}" for control in CONTROLS}
    values = {
        c: samples.build_pairs(name, 0).baseline
        for c, name in rows.items()
        if name in samples.list_metrics(0) and not samples.holds_only_misses(0, name)
    }
    return {control: float(table.mean()) for control, table in values.items() if table.size}


def _describe_task_mismatch(samples: Samples, metric: str) -> str | None:
    """A control that uses no model scores the same in all runs, unless data, horizon or tolerance differ."""
    for control in PERSISTENCE, RANDOM_ACTIONS:
        for index, side in enumerate(samples.sides[1:], start=1):
            if f"{control}/{metric}" not in samples.list_metrics(index):
                continue
            pairs = samples.build_pairs(f"{control}/{metric}", index)
            values = np.vstack([pairs.baseline, pairs.candidate])
            # Other hardware may round a few pixels across a threshold.
            if np.ptp(values, axis=0).sum() > 1e-3 * np.abs(values[0]).sum():
                return (
                    f"{metric} does not measure the same in all runs of {samples.sides[0].name} and "
                    f"{side.name}: their {control} control differs on the same windows."
                )
    return None


def _find_other_state_targets(sides: Sequence[Side], metric: str) -> str | None:
    """Why an error in state space differs in meaning between runs, if it does."""
    if metric not in STATE_ERROR_SETTINGS:
        return None
    targets = set()
    for member in (member for side in sides for member in side.members):
        if member.report:
            axes = member.report.verdict.state_axes
            # Reports before version 5 list no axes, and probed every column as a plain number.
            is_plain = all((axis.role, axis.kind) == ("gated", "linear") for axis in axes)
            gated = () if is_plain else tuple((a.columns, a.kind) for a in axes if a.role == "gated")
            targets.add((gated, *(member.settings.get(key) for key in STATE_ERROR_SETTINGS[metric])))
    if len(targets) < 2:
        return None
    causes = " or ".join(["gated state axes", *STATE_ERROR_SETTINGS[metric]])
    return f"{metric} does not measure the same in all runs: they differ in {causes}."


def _build_contrasts(
    samples: Samples, better: Mapping[str, Direction | None], primary: str
) -> Iterator[Contrast]:
    candidates = range(1, len(samples.sides))
    split_by_episode = any(r.provenance.split.by == "episode" for side in samples.sides for r in side.reports)
    cells = [(index, metric) for index in candidates for metric in better]
    for index, metric in track(cells, "Comparing", len(cells)):
        pairs, name = samples.build_pairs(metric, index), samples.sides[index].name
        if metric == primary and pairs.unpaired and not len(pairs.episode):
            raise DataError(
                f"No sample_id has a value of {metric} in every seed of {samples.sides[0].name} and {name}. "
                "Score all on the same held-out windows, under the same ids."
            )
        blank = Contrast(
            candidate=name,
            metric=metric,
            sample_size=len(pairs.episode),
            direction=better[metric],
            seeds=(samples.seeds[0], samples.seeds[index]),
            unpaired=pairs.unpaired,
            no_event=pairs.no_event,
        )
        if any(samples.holds_only_misses(side, metric) for side in (0, index)):
            reach = "Undefined: a side foresees no onset, so it has no timing. Compare onset_recall."
            yield blank.model_copy(update={"sample_size": 0, "reach": reach})
            continue
        family = len(candidates) * (1 if metric == primary else len(better) - 1)
        yield compute_contrast(
            blank, pairs, samples.group_names, ALPHA / family, metric == primary, split_by_episode
        )


def _add_conclusions(contrasts: list[Contrast], primary: str) -> list[Contrast]:
    """The primary metric is one family of tests, and all other metrics are a second."""
    for is_primary in True, False:
        family = [
            index
            for index, contrast in enumerate(contrasts)
            if (contrast.metric == primary) == is_primary and contrast.p_value is not None
        ]
        adjusted = holm(np.array([contrasts[index].p_value for index in family]))
        for index, p_adjusted in zip(family, adjusted.tolist(), strict=True):
            contrast, update = contrasts[index], {"p_adjusted": p_adjusted}
            if p_adjusted < ALPHA and contrast.direction and contrast.delta:
                is_better = (contrast.delta > 0) == (contrast.direction == "higher")
                update |= {"conclusion": "better" if is_better else "worse", "needs": None}
            contrasts[index] = contrast.model_copy(update=update)
    return contrasts
