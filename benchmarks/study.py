"""`make study`: which contact loss is best on the grasp simulator, by sweeps and `truejepa compare`.

The sweeps are kept under outputs/study, so a second call goes on where the first stopped.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from common import ROOT, print_table

from truejepa.comparison.schema import COMPARISON_JSON, Comparison
from truejepa.reporting.comparison_output import COLUMNS, FOREST_PNG, format_cells

OUTPUT_DIRECTORY = ROOT / "outputs/study"
COMMAND = Path(sys.executable).with_name("truejepa")
CONTACT, SEEDS = "loss.tactile_contact_loss_weight", "seed=0,1,2,3,4"
SHARED = [
    "experiment=tactile",
    "trainer.max_steps=2000",
    "evaluator=[latents,contact,lpips,films]",
    "evaluator.latents.max_windows=2048",
    "evaluator.lpips.max_windows=64",
    "evaluator.films.episodes=1",
    "evaluator.films.seconds=4",
    f"hydra.launcher.parallel={os.cpu_count()}",
]
SWEEPS = [
    ("weights", f"{CONTACT}=0,0.25,1", SEEDS),
    ("weights", f"{CONTACT}=1", "loss.tactile_false_contact_loss_weight=1", SEEDS),
    ("weights", f"{CONTACT}=0.25", "loss.tactile_energy_match_loss_weight=0.5", SEEDS),
    ("other-seeds", f"{CONTACT}=0.25", "seed=5,6,7,8,9"),
]
SHOWN = "contact_mse", "mask_iou", "false_contact_rate", "onset_error_ms", "lpips_tactile_left", "lpips_view"


def truejepa(*arguments: str) -> None:
    subprocess.run([COMMAND, *arguments], cwd=OUTPUT_DIRECTORY, stdout=sys.stderr, check=True)


def main() -> None:
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name, *overrides in SWEEPS:
        truejepa("train", "-m", *SHARED, *overrides, f"hydra.sweep.dir={name}")
    truejepa("compare", "weights", "other-seeds", "--baseline", f"{CONTACT}=0.25", "--out", ".")
    comparison = Comparison.read(OUTPUT_DIRECTORY / COMPARISON_JSON)
    columns = [name for name in COLUMNS if name not in ("metric", "candidate", "no event", "unpaired")]
    for metric in SHOWN:
        rows = [
            [c.candidate, *map(format_cells(c).get, columns)]
            for c in comparison.comparisons
            if c.metric == metric
        ]
        print_table(metric, ["candidate", *columns], rows)
    print(f"\n{comparison.recommendation}")
    shutil.copy(OUTPUT_DIRECTORY / FOREST_PNG, ROOT / "docs/study.png")


if __name__ == "__main__":
    main()
