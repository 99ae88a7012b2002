"""Running the commands that users run, and printing what they measured."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.benchmark import Timer

from truejepa.models.checkpoint import Checkpoint
from truejepa.report import Report

ROOT = Path(__file__).parent.parent
TRUEJEPA = Path(sys.executable).with_name("truejepa")


class Cost(NamedTuple):
    """Memory is the peak of the largest process: with mapped shards, and without."""

    seconds: float
    peak_gigabytes: float
    private_gigabytes: float


def timed(*command: str | Path) -> Cost:
    print("$", *command, file=sys.stderr)
    measured = subprocess.check_output([sys.executable, ROOT / "benchmarks/meter.py", *command])
    elapsed, peak, private = map(float, measured.split())
    return Cost(elapsed, peak / 1e9, private / 1e9)


def run(script: str, directory: Path, *overrides: str) -> tuple[Report, Cost]:
    cost = timed(sys.executable, ROOT / script, *overrides, f"hydra.run.dir={directory}")
    return Report.read(directory / "report.json"), cost


def train_in_process(run_directory: Path, overrides: Sequence[str]) -> Checkpoint:
    """What `train.py` runs, in this process, so that a second call finds the step compiled."""
    from truejepa.cli.train import main

    sys.argv = ["train.py", *overrides, f"hydra.run.dir={run_directory}"]
    main()
    return Checkpoint(run_directory)


def seconds(work: Callable[[], object], duration: float = 1) -> float:
    """The median time of one call, after a warm-up. On a GPU it waits for the work to end."""
    timer = Timer("work()", globals={"work": work}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=duration).median


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """With an empty cache of its own, for this process and those that it starts."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TRUEJEPA_CACHE"] = f"{directory}/cache"
        yield Path(directory)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, as the docs hold it."""
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    print(f"\n{title}\n", *lines, sep="\n", flush=True)
