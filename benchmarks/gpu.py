"""`make gpu-check`: the device tests, then training and planning beside stable-worldmodel, as one table.

Each case is a process. All import and compile at once, beside the tests, and then measure one at a time.
Arguments select cases by the start of their names.
"""

import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import peer
import torch
from common import ROOT, create_scratch_directory, print_table

from truejepa.progress import console

TESTS = "tests"
PREPARATION_SECONDS, TOTAL_SECONDS = 240, 560
SHAPES = {
    "tiny": ["experiment=bench", "trainer.max_steps=2000", "trainer.val_check_interval=2000"],
    "ViT-Tiny/14": [
        "experiment=bench",
        "model=vit_tiny",
        "model.patch_size=14",
        "data.source=synthetic-dynamic://swipe-dot?n_episodes=128&steps=32&image_size=224",
        "data.batch_size=128",
        "trainer.max_steps=150",
    ],
}
EXPERIMENTS = {"default": [], "tactile": ["experiment=tactile"]}
GRAPH, COMPILED = ["trainer.compile=false"], ["trainer.compile=true"]
EAGER = [*GRAPH, "trainer.cuda_graph=false", "data.device_resident=false", "trainer.max_steps=400"]
VARIANTS = {
    "tiny": {"compiled": COMPILED, "graph": GRAPH, "eager": EAGER},
    "ViT-Tiny/14": {"compiled": COMPILED, "graph": GRAPH, "streamed": COMPILED},
    "default": {"compiled": COMPILED, "graph": GRAPH},
    "tactile": {"compiled": COMPILED, "graph": GRAPH},
}
VARIANT_LABELS = {
    "compiled": "compiled CUDA graph",
    "graph": "CUDA graph",
    "streamed": "compiled CUDA graph, frames streamed",
    "eager": "eager",
}
# CUDA graphs help the peer only where launches dominate, and their memory would stay reserved.
LEWM_VARIANTS = {
    "tiny": ["shipped", "bfloat16", "reduce-overhead"],
    "ViT-Tiny/14": ["shipped", "bfloat16", "default"],
}
LEWM_LABELS = {
    "shipped": "as shipped",
    "bfloat16": "with bfloat16 residuals",
    "default": "with those and `torch.compile`",
    "reduce-overhead": "with those, `torch.compile` and CUDA graphs",
}
SWEEP_JOB_COUNTS = 1, 5
SCORES = "state_probe_r2", "success_rate"

Row = tuple[str, str, str]


def build_commands(directory: Path) -> dict[str, list[str | Path]]:
    def build_own_command(function: str, *arguments: Any) -> list[str | Path]:
        return peer.build_command(f"gpu_cases.{function}", *arguments, python=sys.executable)

    commands = {"peak": build_own_command("measure_peak")}
    for index, (name, overrides) in enumerate((SHAPES | EXPERIMENTS).items()):
        commands[name] = build_own_command(
            "measure_training", directory / str(index), overrides, VARIANTS[name]
        )
        for variant in LEWM_VARIANTS.get(name, ()):
            arguments = directory / f"{index}-{variant}", overrides, variant
            commands[f"LeWM {name} {variant}"] = peer.build_command("lewm.measure_on_gpu", *arguments)
    commands["planning"] = peer.build_command("planning.measure_on_gpu")
    commands["sweeps"] = build_own_command("measure_sweeps", directory / "sweeps", SWEEP_JOB_COUNTS)
    return commands


def run_cases(commands: dict[str, list[str | Path]], runs_tests: bool) -> dict[str, Any]:
    """The result of each case. One that fails has printed its traceback, and has None."""
    # Every process would otherwise start a compiler and a thread for each core.
    environment = os.environ | {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
    processes = {
        name: subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        for name, command in commands.items()
    }
    if runs_tests:
        command = [sys.executable, "-m", "pytest", "-q", "-n", "5", ROOT / "tests/test_device.py"]
        tests = subprocess.Popen(command, stdout=sys.stderr, env=environment)
    results: dict[str, Any] = {}
    # A case that misses its deadline fails, and the others are still measured and printed.
    started = time.monotonic()

    def get_timeout(deadline: float) -> float:
        return max(0, started + deadline - time.monotonic())

    if runs_tests:
        with suppress(subprocess.TimeoutExpired):
            tests.wait(get_timeout(PREPARATION_SECONDS))
        results[TESTS] = tests.poll() == 0 or None
        tests.kill()
    for name, process in processes.items():
        if select.select([process.stdout], [], [], get_timeout(PREPARATION_SECONDS))[0]:
            process.stdout.readline()
            console.log(f"Prepared: {name}")
        else:
            process.kill()
    for name, process in processes.items():
        results[name] = None
        with suppress(subprocess.TimeoutExpired):
            output, _ = process.communicate(b"\n", get_timeout(TOTAL_SECONDS))
            results[name] = json.loads(output) if output and not process.returncode else None
        process.kill()
        console.print(f"Measured: {name}: {json.dumps(results[name])[:2000]}")
    return results


def format_training_rows(name: str, results: dict[str, Any]) -> Iterator[Row]:
    result = results[name]
    for variant in VARIANTS[name]:
        training = result[variant]
        step_seconds = training["seconds"] / training["steps"]
        value = (
            f"{training['frames'] / training['seconds']:,.0f} frames/s"
            if name in SHAPES
            else f"{training['seconds']:.1f} s"
        )
        notes = f"{1000 * step_seconds:.2f} ms a step"
        if name in SHAPES and results.get("peak"):
            notes += (
                f", {result['operations_per_step'] / step_seconds / results['peak']['peak']:.1%} of the peak"
            )
        if VARIANTS[name][variant] == COMPILED:
            notes += f", {1 - result['no_loading']['seconds'] / training['seconds']:.1%} waiting for data"
        yield f"{name}: truejepa, {VARIANT_LABELS[variant]}", value, notes
    yield f"{name}: start-up with compilation", f"{result['warm_up_seconds']:.0f} s", "beside all other cases"
    for variant in LEWM_VARIANTS.get(name, ()):
        if lewm := results.get(f"LeWM {name} {variant}"):
            rate = lewm["frames_per_second"]
            leads = [result[own]["frames"] / result[own]["seconds"] / rate for own in ("compiled", "graph")]
            notes = f"truejepa is {leads[0]:.2f}× compiled, and {leads[1]:.2f}× not"
            yield f"{name}: LeWM {LEWM_LABELS[variant]}", f"{rate:,.0f} frames/s", notes


def format_rows(results: dict[str, Any]) -> Iterator[Row]:
    for name, result in results.items():
        if result is None:
            yield name, "FAILED", "see its output above"
        elif name == TESTS:
            yield "Device tests", "passed", ""
        elif name == "peak":
            yield "One bfloat16 matrix product", f"{result['peak'] / 1e12:.0f} TFLOP/s", result["device"]
        elif name in VARIANTS:
            yield from format_training_rows(name, results)
        elif name == "planning":
            for precision, times in result.items():
                shipped, tuned = times["1"], min(time for size, time in times.items() if size.isdigit())
                notes = f"the peer takes {shipped / times['ours']:.0f}× as shipped, "
                notes += f"and {tuned / times['ours']:.2f}× with its best batch_size"
                yield f"CEM at LeWM's budget, {precision}", f"{times['ours']:.1f} ms", notes
        elif name == "sweeps":
            for job_count, sweep in result.items():
                metrics, status = sweep["report"]["metrics"], sweep["report"]["verdict"]["status"]
                notes = f"seed 0: {status}, " + ", ".join(
                    f"{key} {metrics[key]['value']:.4f}" for key in SCORES
                )
                yield f"default: a whole sweep of {job_count} at once", f"{sweep['seconds']:.0f} s", notes


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device. Run this on a machine that has one.")
    prefixes = tuple(sys.argv[1:]) or ("",)
    with create_scratch_directory() as scratch_directory:
        selected = {
            name: command
            for name, command in build_commands(scratch_directory).items()
            if name.startswith(prefixes)
        }
        measured = run_cases(selected, runs_tests=TESTS.startswith(prefixes))
    print_table(f"PyTorch {torch.__version__}", ["Measurement", "Result", "Notes"], format_rows(measured))
    sys.exit(None in measured.values())
