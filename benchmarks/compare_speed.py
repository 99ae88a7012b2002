"""`truejepa compare` on files of several sizes and shapes, beside its start-up."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from common import TRUEJEPA, print_table, timed

METRICS = "contact_mse", "mask_iou", "false_contact_rate", "contact_f1", "lpips_view"
# Sides, seeds, metrics, windows, and windows in an episode.
SHAPES = [
    (2, 1, 1, 100, 20),
    (2, 5, 5, 20_000, 20),
    (2, 1, 1, 500_000, 20),
    (2, 1, 1, 500_000, 1),
    (20, 5, 5, 2000, 20),
    (2, 5, 5, 200_000, 20),
]


def write_side(
    path: Path, seeds: int, metrics: int, windows: int, length: int, rng: np.random.Generator
) -> None:
    seed, metric, window = np.indices((seeds, metrics, windows)).reshape(3, -1)
    episodes = [f"episode_{index // length:06d}" for index in range(windows)]
    columns = {
        "metric": pa.array(METRICS).take(metric),
        "sample_id": pa.array(f"{name}@{index % length}" for index, name in enumerate(episodes)).take(window),
        "episode": pa.array(episodes).take(window),
        "seed": seed,
        "value": rng.lognormal(size=len(seed)),
    }
    pyarrow.csv.write_csv(pa.table(columns), path)


def main() -> None:
    rows, rng = [], np.random.default_rng(0)
    for sides, seeds, metrics, windows, length in SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            paths = [Path(scratch, f"{side}.csv") for side in range(sides)]
            for path in paths:
                write_side(path, seeds, metrics, windows, length, rng)
            cost = min(timed(TRUEJEPA, "compare", *paths, "--out", scratch) for _ in range(3))
        counts = sides * seeds * metrics * windows, sides, seeds, metrics, windows, windows // length
        rows.append(
            [*(f"{count:,}" for count in counts), f"{cost.seconds:.1f} s", f"{cost.peak_gigabytes:.2f} GB"]
        )
    print_table(
        "truejepa compare",
        ["Rows", "Sides", "Seeds", "Metrics", "Windows", "Episodes", "Time", "Memory"],
        rows,
    )
    print(f"\ntruejepa --help: {min(timed(TRUEJEPA, '--help') for _ in range(3)).seconds:.2f} s")


if __name__ == "__main__":
    main()
