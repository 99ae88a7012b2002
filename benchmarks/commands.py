"""`make bench`: every command from start to end, on a small job and on one that is ten times as large."""

from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
from common import TRUEJEPA, Cost, create_scratch_directory, print_table, run, timed

from truejepa.models.checkpoint import CHECKPOINT

CLUTTER = "data.source=synthetic-dynamic://swipe-dot?distractors=3&n_episodes={}"
SITES = "data.source=synthetic-dynamic://swipe-dot-sites?sites=8&n_episodes=192&distractors=3"
CARTPOLE = "data.source=gym://CartPole-v1"
NO_CONTROLS = "protocol.controls=[]", "protocol.noise.levels=[]"


def write_videos(directory: Path, count: int) -> None:
    """Each holds 300 frames of a texture that slides, at 640×480, in H.264."""
    texture = (
        np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
    )
    directory.mkdir()
    with av.open(str(directory / "0.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=30, width=640, height=480)
        for shift in range(300):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(texture, shift, axis=1))))
        container.mux(stream.encode())
    for index in range(1, count):
        (directory / f"{index}.mp4").hardlink_to(directory / "0.mp4")


def jobs(scratch: Path, size: int) -> dict[str, Callable[[], Cost]]:
    """In an order in which each finds what it reads."""

    def train(name: str, *overrides: str) -> Cost:
        return run("train.py", scratch / name, *overrides)[1]

    small = CLUTTER.format(128), "evaluator=[latents]"
    seeds = ",".join(map(str, range(size)))
    write_videos(scratch / "videos", 10 * size)
    return {
        "`truejepa import`, 3,000 frames of 640×480 H.264": lambda: timed(
            TRUEJEPA, "import", scratch / "videos", scratch / "shards"
        ),
        "`truejepa inspect` on those": lambda: timed(
            TRUEJEPA, "inspect", scratch / "shards", "--sheet", scratch / "sheet.png"
        ),
        "`train.py`, building 1,280 episodes, with 100 steps at either size": lambda: train(
            "run", CLUTTER.format(1280 * size), "trainer.max_steps=100"
        ),
        "`eval.py` on those episodes": lambda: run(
            "eval.py", scratch / "eval", f"ckpt_path={scratch / 'run' / CHECKPOINT}"
        )[1],
        "`truejepa export --onnx` of that run": lambda: timed(TRUEJEPA, "export", scratch / "run", "--onnx"),
        "`train.py -m`, 1 job": lambda: timed(
            TRUEJEPA,
            "train",
            "-m",
            *small,
            "trainer.max_steps=10",
            f"seed={seeds}",
            f"hydra.sweep.dir={scratch}/m",
        ),
        "`experiment=federated` without controls, 1 round": lambda: train(
            "federated",
            *("experiment=federated", SITES, *NO_CONTROLS, "evaluator=[latents]"),
            *(f"protocol.rounds={size}", f"trainer.max_steps={5 * size}"),
        ),
        "`experiment=gym` on CartPole, 1 round of collection": lambda: train(
            "gym",
            *("experiment=gym", CARTPOLE, "evaluator=[latents]"),
            *(f"protocol.rounds={size}", f"trainer.max_steps={20 * size}"),
        ),
        "`experiment=vision_action`, the score on a task for 1 seed": lambda: train(
            "benchmark",
            *("experiment=vision_action", "study=[score]", "protocol.studies.score.tasks=[turn_0]", *small),
            *(f"protocol.seeds={size}", "trainer.max_steps=0", "tasks.turn_0.recipe.trainer.max_steps=20"),
            "protocol.episodes=20",
        ),
    }


def costs(size: int) -> dict[str, Cost]:
    with create_scratch_directory() as scratch:
        return {name: job() for name, job in jobs(scratch, size).items()}


if __name__ == "__main__":
    small, large = costs(1), costs(10)
    print_table(
        "Whole commands",
        ["Job", "Seconds", "Seconds at 10×", "Private memory, GB", "GB at 10×"],
        [
            [
                name,
                *(f"{sized[name].seconds:.1f}" for sized in (small, large)),
                *(f"{sized[name].private_gigabytes:.2f}" for sized in (small, large)),
            ]
            for name in small
        ],
    )
