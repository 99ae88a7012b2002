"""`make federated-results`: when the anchored method clears its controls, and what each part of it adds.

Runs are kept under outputs/federated, so a second call goes on where the first stopped. Arguments name
the settings to run; without any, all are run. `headline` and `tactile` print their own tables.
"""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import ROOT, print_table, run
from scipy import stats

from truejepa.report import (
    CENTRAL,
    CONFIGURED_NOISE,
    LOCAL_ONLY,
    MODEL,
    NAIVE_FEDAVG,
    NOT_PRIVATE,
    RANDOM_ENCODER,
    REPORT_JSON,
    Record,
    Report,
)
from truejepa.reporting.federation import build_method_table, draw_federation
from truejepa.reporting.terminal import format_interval, format_number

OUTPUT_DIRECTORY = ROOT / "outputs/federated"
TUNING, SIX, TWO, ONE = [100], range(6), range(2), [0]
ALONE = "protocol.controls=[]", "protocol.noise.levels=[]", "evaluator=[latents]"
NO_ANCHOR, NO_PIN = "protocol.anchor.weight=0", "protocol.pin_heads=false"
NO_OUTER = "protocol.outer={lr:1,momentum:0}"
BESIDE_FEDAVG = *ALONE, "protocol.controls=[naive_fedavg]"
BESIDE_LOCAL = *ALONE, "protocol.controls=[local_only]"
# The anchor begins at the same step as in the long rounds.
SHORT = "protocol.rounds=60", "protocol.anchor.first_round=7", "data.validation_windows=128"
ONE_MOUNT = "data.source=synthetic-dynamic://swipe-dot-sites?sites=4&mounts=1&n_episodes=1920&distractors=3"

SETTINGS = {
    **{
        f"fedavg-rate-{rate}": (
            TUNING,
            (*ALONE, NO_ANCHOR, NO_PIN, NO_OUTER, f"optimizer={{lr:{2e-3 * rate},muon_lr:{0.03 * rate}}}"),
        )
        for rate in (1, 2, 4, 8)
    },
    "headline": (SIX, ()),
    "long-no-anchor": (TWO, (*ALONE, NO_ANCHOR)),
    "short": (ONE, (*BESIDE_FEDAVG, *SHORT)),
    "short-no-anchor": (ONE, (*ALONE, *SHORT, NO_ANCHOR)),
    # Beside it, the participants alone try the rate that suits FedAvg.
    "heads-free": (ONE, (*BESIDE_LOCAL, NO_PIN, "protocol.rates.local_only=4")),
    "noise": (ONE, (*ALONE, "protocol.noise.levels=[3,8]")),
    "tactile": (ONE, ("experiment=federated_tactile", "evaluator=[latents,contact]")),
    "one-mount": (ONE, (*BESIDE_FEDAVG, *SHORT, ONE_MOUNT, "protocol.rates.naive_fedavg=1")),
}


def get_directory(name: str, seed: int) -> Path:
    return OUTPUT_DIRECTORY / name / str(seed)


def train(name: str, seed: int) -> None:
    if not (clock := get_directory(name, seed) / "seconds").exists():
        overrides = "experiment=federated", f"seed={seed}", *SETTINGS[name][1]
        clock.write_text(str(run("train.py", clock.parent, *overrides)[1].seconds))


def reports(name: str) -> list[Report]:
    return [Report.read(get_directory(name, seed) / REPORT_JSON) for seed in SETTINGS[name][0]]


def get_record(report: Report, model_name: str, metric: str) -> Record:
    return (report.metrics if model_name == MODEL else report.controls[model_name])[metric]


def over_seeds(values: Sequence[float | None]) -> str:
    """The mean, with its 95% t interval."""
    sample = np.array(values, float)
    low, high = stats.t.interval(0.95, len(sample) - 1, sample.mean(), stats.sem(sample))
    return f"{sample.mean():.4f} ({low:.4f} to {high:.4f})"


def with_interval(measured: Record) -> str:
    return "{:.4f} ({:.4f} to {:.4f})".format(measured.value, *measured.confidence_interval or ())


def format_drift(report: Report, model_name: str) -> str:
    """Halfway, since at the end the rate is near 0 and every method's drift is small."""
    assert report.federation
    name = report.federation.select_noise_control() if model_name == CONFIGURED_NOISE else model_name
    value = report.federation.get_series(name or model_name, "frame_drift_deg").get(
        report.federation.planned_rounds // 2
    )
    return "" if value is None else f"{value:.0f}"


def seconds(report: Report) -> tuple[float, float]:
    """In the training steps of all methods, and in the rounds that hold them."""
    assert report.federation
    rounds = report.federation.rounds
    in_steps = sum(figures["seconds"] for done in rounds for figures in done.methods.values())
    return in_steps, sum(done.seconds for done in rounds)


def headline() -> None:
    runs, rows = reports("headline"), []
    for model_name in MODEL, CONFIGURED_NOISE, NAIVE_FEDAVG, LOCAL_ONLY, RANDOM_ENCODER, CENTRAL:
        r2 = np.array([get_record(report, model_name, "state_probe_r2").value for report in runs], float)
        lead = [report.metrics["state_probe_r2"].value for report in runs] - r2
        drifts = " ".join(format_drift(report, model_name) for report in runs).strip()
        rows.append(
            [
                f"`{model_name}`",
                over_seeds(r2),
                f"{r2.min():.4f} to {r2.max():.4f}",
                over_seeds(lead) if model_name != MODEL else "",
                drifts,
            ]
        )
    print_table("Six seeds", ["Method", "R²", "Range", "The model's lead", "Drift at round 5, °"], rows)
    rows = []
    for seed, report in zip(SIX, runs, strict=True):
        in_steps, in_rounds = seconds(report)
        whole = float((get_directory("headline", seed) / "seconds").read_text())
        margins = [
            with_interval(get_record(report, model_name, "state_probe_margin"))
            for model_name in (MODEL, CONFIGURED_NOISE)
        ]
        skills = [
            format_number(get_record(report, model_name, "state_rollout_skill").value)
            for model_name in (MODEL, CONFIGURED_NOISE)
        ]
        success = f"{report.metrics['success_rate'].value:.0%}"
        costs = f"{whole:.0f}", f"{in_rounds / in_steps:.3f}", f"{whole / in_steps:.3f}"
        rows.append([seed, report.verdict.status, *margins, *skills, success, *costs])
    header = [
        "Seed",
        "Verdict",
        "Margin",
        "Under noise",
        "Rollout skill",
        "Under noise",
        "Planning",
        "Seconds",
        "Rounds / steps",
        "Command / steps",
    ]
    print_table("Each seed", header, rows)
    (ROOT / "docs/federated.png").write_bytes(draw_federation(runs[0])[0].png)


def ablations() -> None:
    rows = [
        [
            name,
            f"`{model_name}`",
            report.provenance.seed,
            with_interval(get_record(report, model_name, "state_probe_r2")),
            format_drift(report, model_name),
        ]
        for name in SETTINGS
        if name not in ("noise", "tactile") and SETTINGS[name][0] is not TUNING
        for model_name in (MODEL, NAIVE_FEDAVG, LOCAL_ONLY)
        for report in reports(name)[: len(TWO)]
        if model_name == MODEL or model_name in report.controls
    ]
    print_table("Ablations and round length", ["Setting", "Method", "Seed", "R²", "Drift halfway, °"], rows)
    in_steps, in_rounds = seconds(reports("short")[0])
    print(f"\nShort rounds take {in_rounds / in_steps:.2f} times their steps.")


def noise() -> None:
    """Seed 0's levels, from its two runs."""
    first, [further] = reports("headline")[0], reports("noise")
    assert first.federation
    assert further.federation
    levels = first.federation.noise_levels | further.federation.noise_levels
    methods = first.breakdowns["method"] | further.breakdowns["method"]
    federation = first.federation.model_copy(update={"noise_levels": levels})
    both = first.model_copy(update={"federation": federation, "breakdowns": {"method": methods}})
    (ROOT / "docs/federated-noise.png").write_bytes(draw_federation(both)[1].png)
    rows = [[level, with_interval(methods[name].metrics["state_probe_r2"])] for name, level in levels.items()]
    print_table(NOT_PRIVATE, ["Level", "R²"], rows)


def tactile() -> None:
    [report] = reports("tactile")
    table = build_method_table(report, with_each_participant=False)
    assert table
    names = "state_probe_r2", "contact_mse", "contact_mse_excess"
    rows = [
        [
            f"`{row.name}`",
            *(
                f"{format_number(r.value)} ({format_interval(r)})" if (r := row.records.get(name)) else ""
                for name in names
            ),
        ]
        for row in table.rows
    ]
    persistence = format_number(report.controls["persistence"]["contact_mse"].value)
    print_table(f"Touch: {report.verdict.status}; persistence {persistence}", ["Method", *names], rows)


def tuning() -> None:
    rows = []
    for name in (name for name in SETTINGS if SETTINGS[name][0] is TUNING):
        federation = reports(name)[0].federation
        assert federation
        rows.append([name, f"{federation.rounds[-1].methods[MODEL]['val/state_probe_r2']:.3f}"])
    print_table("Tuning", ["Setting", "Validation R²"], rows)


def main(names: list[str]) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    jobs = [(name, seed) for name in names or SETTINGS for seed in SETTINGS[name][0]]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(train, *zip(*jobs, strict=True)))
    for table in headline, ablations, noise, tactile, tuning:
        if not names or (table.__name__ in names and table is not noise):
            table()


if __name__ == "__main__":
    main(sys.argv[1:])
