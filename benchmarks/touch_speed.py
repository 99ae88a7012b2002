"""Simulation and evaluation with touch, through the commands, at a small and a large size."""

import sys
import time
from pathlib import Path

from common import create_scratch_directory, print_table, run, timed

import truejepa
from truejepa.models.checkpoint import CHECKPOINT

GRASP = "synthetic-tactile://grasp"
SOURCE = f"data.source={GRASP}?n_episodes=200&steps=24&sessions=8"
LONG_SOURCE = f"data.source={GRASP}?n_episodes=16&steps=900&sessions=8&seed=1"


def simulation() -> None:
    rows = []
    for size, episodes in (48, 100), (48, 1000), (128, 100):
        uri = f"{GRASP}?image_size={size}&n_episodes={episodes}&steps=24&seed=2"
        cost = timed(sys.executable, "-c", f"import truejepa; truejepa.load_episodes({uri!r})")
        rows.append(
            [f"{episodes:,} episodes of 25 frames at {size} px", f"{25 * episodes / cost.seconds:,.0f}"]
        )
    env = truejepa.make_env("kinematic://grasp")
    env.reset(seed=0)
    started = time.perf_counter()
    for _ in range(1000):
        env.step(env.action_space.sample())
    rows.append(["One live env at 48 px", f"{1000 / (time.perf_counter() - started):,.0f}"])
    print_table("Simulation: three images a frame, with start-up and writing", ["Work", "Frames/s"], rows)


def evaluation(scratch: Path) -> None:
    cases = [
        (f"{windows:,} windows of {steps} steps", "contact", f"max_windows={windows}", f"horizon={steps}")
        for windows, steps in [(256, 8), (4096, 8), (16, 80), (16, 800)]
    ]
    cases += [(f"Videos of {seconds} s", "films", f"seconds={seconds}") for seconds in (4, 40)]
    cases += [("LPIPS on 128 windows", "lpips")]
    rows = []
    for name, evaluator, *settings in cases:
        _, cost = run(
            "eval.py",
            scratch / "evaluation",
            f"ckpt_path={scratch / 'run' / CHECKPOINT}",
            LONG_SOURCE,
            f"evaluator=[{evaluator}]",
            *(f"evaluator.{evaluator}.{setting}" for setting in settings),
        )
        rows.append([name, f"{cost.seconds:.1f}", f"{cost.private_gigabytes:.2f}"])
    print_table("eval.py, start-up included", ["Work", "Seconds", "Peak private memory, GB"], rows)


if __name__ == "__main__":
    with create_scratch_directory() as directory:
        truejepa.load_episodes(LONG_SOURCE.partition("=")[2])
        simulation()
        run(
            "train.py",
            directory / "run",
            "experiment=tactile",
            SOURCE,
            "trainer.max_steps=20",
            "evaluator=[]",
        )
        evaluation(directory)
