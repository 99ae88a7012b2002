"""`make race`: the time to a validation R² of 0.99 on cluttered swipe-dot, beside a tuned LeWM.

Every run has one thread, and two run at once.
"""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

import peer
from common import ROOT, create_scratch_directory, print_table, run
from matplotlib.figure import Figure

from truejepa.models.checkpoint import CHECKPOINT, Checkpoint

GOAL, OUR_SEEDS, FINALISTS = 0.99, (1, 2), 2
# LeWM's time, in multiples of ours.
TO_TUNE, TO_FINISH = 5, 15
PICTURE = ROOT / "outputs/race.png"

Curve = list[tuple[float, float]]


class Setting(NamedTuple):
    """LeWM's rate and SIGReg weight, in half decades from where the search starts."""

    rate: int = 0
    weight: int = 0
    projectors: bool = True

    @property
    def values(self) -> tuple[float, float, bool]:
        return 1e-3 * 10 ** (self.rate / 2), 0.1 * 10 ** (self.weight / 2), self.projectors

    def __str__(self) -> str:
        lr, weight, projectors = self.values
        return f"LeWM, rate {lr:.1g}, SIGReg {weight:.1g}" + ", no projectors" * (not projectors)

    def around(self) -> list[Self]:
        return [
            self,
            *(self._replace(rate=self.rate + move) for move in (-1, 1)),
            *(self._replace(weight=self.weight + move) for move in (-1, 1)),
            self._replace(projectors=not self.projectors),
        ]


def our_curve(directory: Path, seed: int) -> Curve:
    run("train.py", directory, f"seed={seed}", "trainer.val_check_interval=50", "evaluator=[]")
    ours = Checkpoint(directory / CHECKPOINT)
    pace = ours.training.seconds / ours.training.steps
    return [(step * pace, r2) for step, r2 in sorted(ours.curves["val/state_probe_r2"].items())]


def arrival(curve: Curve) -> float | None:
    return next((seconds for seconds, r2 in curve if r2 >= GOAL), None)


def best(curve: Curve) -> float:
    return max(r2 for _, r2 in curve)


def report(title: str, curves: dict[object, Curve]) -> None:
    rows = [
        [
            name,
            f"{curve[-1][0]:.0f}",
            f"{best(curve):.4f}",
            f"{at:.0f}" if (at := arrival(curve)) else "never",
        ]
        for name, curve in curves.items()
    ]
    print_table(title, ["Run", "Seconds trained", "Best R²", f"Seconds to {GOAL}"], rows)


def draw(curves: dict[object, Curve]) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.semilogy(*zip(*((seconds, 1 - r2) for seconds, r2 in curve), strict=True), label=str(name))
    axes.axhline(1 - GOAL, color="grey", linestyle=":", label=f"R² = {GOAL}")
    axes.set(xlabel="Seconds of training on one core", ylabel="1 − R² on validation episodes")
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=110)
    print(f"\nThe curves: {PICTURE}")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with create_scratch_directory() as scratch, ThreadPoolExecutor(2) as pool:
        curves = pool.map(lambda seed: our_curve(scratch / str(seed), seed), OUR_SEEDS)
        ours = {f"truejepa, seed {seed}": curve for seed, curve in zip(OUR_SEEDS, curves, strict=True)}
        our_time = statistics.mean(arrival(curve) or curve[-1][0] for curve in ours.values())

        def lewm(settings: list[Setting], duration: float, seed: int) -> dict[Setting, Curve]:
            like = scratch / str(OUR_SEEDS[0]) / CHECKPOINT
            curves = pool.map(
                lambda each: peer.call("lewm.race", like, *each.values, duration, seed), settings
            )
            return dict(zip(settings, curves, strict=True))

        # The search ends at a setting that is better than all around it.
        tried, ranking = {}, [Setting()]
        while untried := [setting for setting in ranking[0].around() if setting not in tried]:
            tried |= lewm(untried, TO_TUNE * our_time, seed=0)
            ranking = sorted(tried, key=lambda setting: -best(tried[setting]))
        report(f"Tuning LeWM, for {TO_TUNE} times as long as truejepa needs", tried)
        report("LeWM untrained", lewm([Setting()], duration=0, seed=0))
        final = ours | lewm(ranking[:FINALISTS], TO_FINISH * our_time, seed=1)
        report(f"The best, for {TO_FINISH} times as long and on another seed", final)
        draw(final)
