"""Commands that are killed once they have stored some work. `make kills` adds 12 random moments for each."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from support import SMALL_RUN, read_metrics, read_status, wait_until, write_video

from truejepa.files import hash_file
from truejepa.models.checkpoint import Checkpoint, hash_weights

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("TRUEJEPA_KILLS", "1"))
TRUEJEPA = Path(sys.executable).with_name("truejepa")
# Enough for two shards.
URI = "synthetic-dynamic://swipe-dot?n_episodes=400"
RUN = [*SMALL_RUN, "trainer.max_steps=200", "trainer.val_check_interval=10"]


def shard_files(directory):
    """Those of folders that are complete."""
    return [path for path in directory.rglob("shard-*") if not path.parent.name.startswith(".partial")]


def files_of_finished_jobs(directory):
    jobs = [path.parent for path in directory.glob("sweep/*/status.json")]
    return [job / "report.json" for job in jobs if read_status(job).state == "finished"]


class Command(NamedTuple):
    arguments: list
    progress_pattern: str
    """Matches a file once the command has stored a part of its work."""
    finished: Callable = shard_files


COMMANDS = {
    "import": Command(["import", "../videos", "data"], ".data.spool/[!.]*"),
    "shards": Command(["inspect", URI], "cache/**/.partial*/shard-*"),
    "training": Command(["train", *RUN, "hydra.run.dir=run"], "run/checkpoints/last.ckpt"),
    "sweep": Command(
        ["train", "-m", *RUN, "optimizer.lr=1e-3,1e-4", "hydra.sweep.dir=sweep"],
        "sweep/*/checkpoints/last.ckpt",
        files_of_finished_jobs,
    ),
}


def launched(command, directory):
    """It returns once the command has begun to write, since a kill during imports would prove nothing."""
    directory.mkdir(exist_ok=True)
    process = subprocess.Popen(
        [TRUEJEPA, *command.arguments],
        cwd=directory,
        env=os.environ | {"TRUEJEPA_CACHE": str(directory / "cache")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    wait_until(lambda: any(directory.iterdir()) or process.poll() is not None)
    return process


def completed(command, directory):
    """What it said, and for how many seconds it wrote."""
    process, started = launched(command, directory), time.monotonic()
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output, time.monotonic() - started


def result_in(directory):
    runs = [report.parent for report in directory.rglob("report.json")]
    return {
        "shards": {path.relative_to(directory): hash_file(path) for path in shard_files(directory)},
        "figures": {run.name: read_metrics(run) for run in runs},
        "weights": sorted(hash_weights(Checkpoint(path).model()) for path in directory.rglob("last.ckpt")),
        "comparison": sorted(path.name for path in directory.glob("sweep/comparison.*")),
        "remains": [*directory.rglob(".partial-*"), *directory.rglob("*.spool")],
    }


@pytest.mark.parametrize("name", COMMANDS)
def test_a_rerun_after_a_kill_keeps_what_was_done_and_gives_the_same_result(name, tmp_path):
    command, rng = COMMANDS[name], np.random.default_rng(list(name.encode()))
    if name == "import":
        write_video(tmp_path / "videos/0.avi", rng.integers(256, size=(100, 128, 128, 3), dtype=np.uint8))
        for number in range(1, 12):
            (tmp_path / f"videos/{number}.avi").hardlink_to(tmp_path / "videos/0.avi")
    _, seconds = completed(command, tmp_path / "undisturbed")
    expected = result_in(tmp_path / "undisturbed")
    assert expected["shards"]
    # The first kill follows the first stored progress. The others fall in equal intervals of the work.
    delays = seconds * (np.arange(KILLS - 1) + rng.random(KILLS - 1)) / max(KILLS - 1, 1)
    for number, delay in enumerate([None, *delays]):
        with launched(command, directory := tmp_path / str(number)) as process:
            if number:
                time.sleep(delay)
            else:
                wait_until(lambda: any(directory.glob(command.progress_pattern)))
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
        # A random kill may find that the command has ended.
        assert number or process.returncode == -signal.SIGKILL
        written = {path: path.stat().st_mtime_ns for path in command.finished(directory)}
        decoded = 0 if written else len(list(directory.glob(".data.spool/[!.]*")))
        unfinished = [
            path for path in directory.rglob("last.ckpt") if not (path.parent.parent / "report.json").exists()
        ]
        steps = [Checkpoint(path).training.steps for path in unfinished]
        print(f"{name}: exit {process.returncode} after {delay=}, with {len(written)=} {decoded=} {steps=}")

        assert number or decoded or steps or any(directory.rglob(".partial*/shard-*"))

        output, _ = completed(command, directory)
        assert result_in(directory) == expected
        assert written == {path: path.stat().st_mtime_ns for path in written}
        assert not decoded or f"Resuming: {decoded} of 12" in output
        assert all(f"Going on from step {step} " in output for step in steps)
