"""The recommendation, in plain words."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from truejepa.comparison.schema import Contrast
from truejepa.comparison.sides import Side
from truejepa.stats.paired import MAX_GROWTH

RECOMMENDED_SEED_COUNT = 5
# Relative to the paired windows. A model may look better only because it has no value on the hard ones.
MAX_UNPAIRED_FRACTION = 0.05


def build_recommendation(sides: Sequence[Side], contrasts: Sequence[Contrast], unfinished: int) -> str:
    """The decision on the first line, then a line for each candidate, the scope, and any cautions."""
    primary_contrasts = [contrast for contrast in contrasts if contrast.metric == contrasts[0].metric]
    warnings = {
        side.name: [w for report in side.reports for w in report.verdict.warnings[:1]] for side in sides
    }
    warned = {name: texts for name, texts in warnings.items() if texts}
    lines = [_describe_decision(sides[0].name, primary_contrasts, contrasts, warned)]
    for contrast in primary_contrasts:
        others = [c for c in contrasts if c.candidate == contrast.candidate and c is not contrast]
        lines.append(" ".join(_describe_contrast(contrast, others)))
    tested = [contrast for contrast in primary_contrasts if contrast.p_value is not None]
    for rank, (reach, _) in enumerate(Counter(contrast.reach for contrast in tested).most_common()):
        names = "; ".join(contrast.candidate for contrast in tested if contrast.reach == reach)
        lines.append(f"For {names}: {reach}" if rank else reach)
    lines += [
        f"Review {name} first. {len(texts)} of its runs warn: {texts[0]}" for name, texts in warned.items()
    ]
    verdicts = {report.verdict.status for side in sides for report in side.reports}
    if verdicts == {"fail"}:
        lines.append("Every run fails its own verdict, so even the best of these may be of no use.")
    if unfinished:
        lines.append(
            f"Runs without a report: {unfinished}. If their settings made them fail, the rest overrate "
            "those settings. Finish them before you act on this."
        )
    return "\n".join(lines)


def _describe_decision(
    baseline: str, primary_contrasts: list[Contrast], contrasts: Sequence[Contrast], warned: Collection[str]
) -> str:
    metric = primary_contrasts[0].metric
    winners = [contrast for contrast in primary_contrasts if contrast.conclusion == "better"]
    if not winners and any(contrast.conclusion == "undecided" for contrast in primary_contrasts):
        return f"Keep {baseline} for now: no candidate is shown to be better on {metric}."
    best = max(winners or primary_contrasts, key=lambda contrast: abs(contrast.delta or 0))
    if any(
        c.unpaired > MAX_UNPAIRED_FRACTION * c.sample_size for c in ([best] if winners else primary_contrasts)
    ):
        choice = f"Decide nothing yet: {metric} differs, but many windows are unpaired."
    elif not winners:
        article = "every" if len(primary_contrasts) > 1 else "the"
        choice = f"Keep {baseline}: {article} candidate is worse on {metric}."
    elif best.candidate in warned:
        choice = f"Review {best.candidate}: it is better on {metric}, but its runs carry a warning."
    else:
        worse_metrics = [
            c.metric for c in contrasts if (c.candidate, c.conclusion) == (best.candidate, "worse")
        ]
        choice = f"Use {best.candidate}: it is better than {baseline} on {metric}"
        choice += (
            f", if you can accept that it is worse on {', '.join(worse_metrics)}." if worse_metrics else "."
        )
    untested_note = " It has the largest gain, but was not tested against the other better ones."
    seed_note = f" That may be seed variance: train {RECOMMENDED_SEED_COUNT} seeds a side to confirm it."
    return choice + untested_note * (len(winners) > 1) + seed_note * (best.seeds == (1, 1))


def _describe_contrast(contrast: Contrast, others: list[Contrast]) -> Iterator[str]:
    name, delta = contrast.candidate, contrast.delta
    if delta is None or contrast.p_value is None:
        yield f"{name} is undecided. {contrast.reach} Score more episodes that define {contrast.metric}."
    elif contrast.window_interval == (0, 0) and not any(other.delta for other in others):
        yield f"{name} has exactly the baseline's values here. Check that its settings have any effect."
    else:
        relative_change = (
            f", or {delta / base:+.1%}" if (base := contrast.baseline_value or 0) > abs(delta) / 100 else ""
        )
        bounds = contrast.confidence_interval
        interval = f" (95% interval {bounds[0]:+.3g} to {bounds[1]:+.3g})" if bounds else ""
        yield f"{name} is {contrast.conclusion}: {delta:+.3g}{interval}{relative_change}."
        if contrast.conclusion == "undecided":
            yield from _describe_required_samples(contrast)
    for conclusion in "worse", "better":
        if metrics := [other.metric for other in others if other.conclusion == conclusion]:
            also = "also " * (conclusion == contrast.conclusion)
            yield f"It is {also}{conclusion} on {', '.join(metrics)}."
    if contrast.unpaired:
        total = contrast.unpaired + contrast.sample_size
        yield f"This leaves out {contrast.unpaired:,} of {total:,} windows, for which some run has no value."


def _describe_required_samples(contrast: Contrast) -> Iterator[str]:
    needs, seeds, units = contrast.needs, max(contrast.seeds), f"{contrast.unit}s"
    if contrast.detectable_effect is None or needs is None:
        yield f"Its differences do not vary, and {contrast.units} {units} are too few to trust that."
        return
    yield f"The smallest effect that it could have detected is about {contrast.detectable_effect:.2g}."
    options = [f"{needs.seeds - seeds:,} more seeds a side"] if needs.seeds else []
    options += [f"{needs.units - contrast.units:,} more {units}"] if needs.units else []
    if needs.both and not options:
        options = [
            f"{needs.both[0] - seeds:,} more seeds a side and {needs.both[1] - contrast.units:,} more {units}"
        ]
    if options:
        yield f"If the observed one is real, about {' or '.join(options)} would settle it."
    else:
        yield f"The observed one is too small to settle with {MAX_GROWTH} times the seeds and {units}."
    if contrast.seeds == (1, 1):
        yield f"To compare the recipes, train {RECOMMENDED_SEED_COUNT - 1} more seeds a side."
