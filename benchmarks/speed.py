"""`make bench`: training beside stable-worldmodel's LeWM, and beside the hardware's limit."""

import os
import statistics
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peer
import torch
from common import TRUEJEPA, create_scratch_directory, print_table, seconds
from omegaconf import OmegaConf
from torch.utils.flop_counter import FlopCounterMode

from truejepa.cli.train import build_job
from truejepa.data.windows import Batch
from truejepa.losses.sigreg import SIGReg
from truejepa.models.checkpoint import CHECKPOINT, Checkpoint
from truejepa.protocols.session import TrainingSession
from truejepa.training.hardware import choose_device, configure_malloc
from truejepa.training.module import StepNoise

DEVICE = choose_device("auto")
ROUNDS, PEER_SECONDS = 3, 10
BENCH = "experiment=bench", "trainer.max_steps=250"
AT_224 = (
    "data.source=synthetic-dynamic://swipe-dot?n_episodes=20&steps=16&image_size=224",
    "data.batch_size=4",
)
GRASPS = "experiment=tactile", "data.source=synthetic-tactile://grasp?n_episodes=200&steps=24&sessions=8"
# LeWM has no counterpart to the others.
BESIDE_LEWM = {
    "`experiment=bench`": BENCH,
    "The same with `model=vit_tiny`, 224 px, 4 windows": (
        *BENCH,
        "model=vit_tiny",
        *AT_224,
        "trainer.max_steps=12",
    ),
}
ALONE = {
    "The default experiment": ("trainer.max_steps=250",),
    "`experiment=tactile`": (*GRASPS, "trainer.max_steps=60"),
    "`experiment=bench trainer.compile=true`": (*BENCH, "trainer.compile=true"),
}
SIGREG_SHAPES = [32, 4, 128], [128, 4, 192]


def trained(scratch: Path, overrides: tuple[str, ...], threads: int = 0) -> Checkpoint:
    directory = scratch / str(len(list(scratch.iterdir())))
    command = [TRUEJEPA, "train", *overrides, "evaluator=[]", f"hydra.run.dir={directory}"]
    limited = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    subprocess.run(command, env=os.environ | limited, stdout=sys.stderr, check=True)
    return Checkpoint(directory / CHECKPOINT)


def rate(checkpoint: Checkpoint) -> float:
    return checkpoint.training.frames / checkpoint.training.seconds


def spread(rates: list[float]) -> str:
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def beside_lewm(scratch: Path) -> dict[str, Checkpoint]:
    """The sides take turns, so that a busy moment on the machine does not fall on one alone."""
    rows, typical = [], {}
    for name, overrides in BESIDE_LEWM.items():
        ours, theirs = [], defaultdict(list)
        for _ in range(ROUNDS):
            ours.append(trained(scratch, overrides))
            for index, allocator in enumerate([{}, peer.OUR_ALLOCATOR]):
                timing = peer.call("lewm.throughput", ours[-1].path, PEER_SECONDS, environment=allocator)
                theirs[index].append(timing["frames_per_second"])
        typical[name] = middle = sorted(ours, key=rate)[ROUNDS // 2]
        size = sum(parameter.numel() for parameter in middle.build_model().parameters())
        rows.append(
            [
                name,
                f"{size:,} / {timing['parameters']:,}",
                spread(list(map(rate, ours))),
                *(
                    f"{spread(rates)}: {rate(middle) / statistics.median(rates):.2f}×"
                    for rates in theirs.values()
                ),
            ]
        )
    print_table(
        f"Frames a second in {middle.training.precision} on {middle.training.device}: median and range",
        ["Work", "Parameters, ours / LeWM's", "truejepa", "LeWM", "LeWM with our allocator settings"],
        rows,
    )
    return typical


def step_costs(checkpoint: Checkpoint, batch_size: int | None = None) -> tuple[float, float]:
    """The operations in a step's matrix products and convolutions, and the seconds to gather its batch."""
    job = build_job(OmegaConf.create(checkpoint.run.config | {"ckpt_path": None}), Path())
    data = job.load_data()
    windows, rng, size = data.train, np.random.default_rng(0), batch_size or job.data.batch_size

    def gather() -> Batch:
        return windows.gather(
            rng.integers(len(windows), size=size), windows.shape.draw_observations(rng, size)
        )

    module, batch = TrainingSession(job, data, torch.device("cpu")).build_module(), gather()
    optimizer, _ = job.optimizer.build(module, total_steps=1, in_bfloat16=False)
    noise = StepNoise(None, module.objective.sample_noise(0, module.device))
    with FlopCounterMode(display=False) as counter:
        module.compute_losses(batch, noise)[0].backward()
        optimizer.step()
    return counter.get_total_flops(), seconds(gather)


def measure_matmul_peak(in_bfloat16: bool, duration: float = 3) -> float:
    """Operations a second in one large matrix product."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    square = torch.randn(side, side, dtype=torch.bfloat16 if in_bfloat16 else torch.float32, device=DEVICE)
    return 2 * side**3 / seconds(lambda: square @ square, duration)


def beside_the_limit(runs: dict[str, Checkpoint]) -> None:
    peak, rows = measure_matmul_peak(next(iter(runs.values())).training.precision == "bf16-mixed"), []
    for name, checkpoint in runs.items():
        step = checkpoint.training.seconds / checkpoint.training.steps
        operations, gathering = step_costs(checkpoint)
        shares = f"{operations / step / peak:.0%}", f"{gathering / step:.1%}"
        rows.append(
            [name, f"{rate(checkpoint):,.0f}", f"{1000 * step:,.0f}", f"{operations / 1e9:.1f}", *shares]
        )
    print_table(
        f"Beside the {peak / 1e9:,.0f} GFLOP/s of one large matrix product",
        ["Work", "Frames/s", "Step, ms", "GFLOP a step", "Of that peak", "Gathering the batch"],
        rows,
    )


def run_term(term: SIGReg, latents: torch.Tensor) -> None:
    term(SimpleNamespace(pooled=latents, noise=term.sample_noise(0, DEVICE)), None).backward()


def sigreg() -> None:
    term, rows = SIGReg(directions=1024), []
    theirs = [
        peer.call("lewm.sigreg_seconds", SIGREG_SHAPES, environment=e) for e in ({}, peer.OUR_ALLOCATOR)
    ]
    for shape, *others in zip(SIGREG_SHAPES, *theirs, strict=True):
        term.latent_dim, latents = shape[-1], torch.randn(shape, device=DEVICE, requires_grad=True)
        ours = seconds(partial(run_term, term, latents))
        beside = (f"{1000 * other:.1f} ({other / ours:.1f}×)" for other in others)
        rows.append([" × ".join(map(str, shape)), f"{1000 * ours:.1f}", *beside])
    print_table(
        "Milliseconds for SIGReg with 1,024 directions, forward and backward",
        ["Windows × frames × width", "truejepa", "LeWM", "LeWM with our allocator settings"],
        rows,
    )


def ranks(scratch: Path) -> None:
    """Each has a GPU, or else one thread."""
    if DEVICE.type == "cuda" and torch.cuda.device_count() < 2:
        return
    rows = []
    for windows, steps in (32, 100), (128, 25):
        work, rates = (*BENCH, f"data.batch_size={windows}", f"trainer.max_steps={steps}"), defaultdict(list)
        for count in [1, 2] * ROUNDS:
            rates[count].append(rate(trained(scratch, (*work, f"trainer.devices={count}"), threads=count)))
        gain = statistics.median(rates[2]) / statistics.median(rates[1])
        rows.append([windows, *map(spread, rates.values()), f"{gain:.2f}×"])
    print_table(
        "Frames a second of `experiment=bench`", ["Windows in all", "One rank", "Two ranks", "Gain"], rows
    )


if __name__ == "__main__":
    configure_malloc()
    with create_scratch_directory() as directory:
        beside_the_limit(
            beside_lewm(directory) | {name: trained(directory, work) for name, work in ALONE.items()}
        )
        sigreg()
        ranks(directory)
