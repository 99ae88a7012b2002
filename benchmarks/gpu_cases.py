"""truejepa's cases in `make gpu-check`. Each prepares and yields, and then measures and yields the result."""

import itertools
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from common import ROOT, train_in_process
from speed import measure_matmul_peak, step_costs

from truejepa.data.datamodule import EpisodeDataModule
from truejepa.data.windows import Batch
from truejepa.report import REPORT_JSON, Report

NO_EVALUATION = "evaluator=[]"


def measure_training(directory: str, overrides: list[str], variants: dict[str, list[str]]) -> Iterator[Any]:
    """The seconds of training under each variant, and under the first one with no data to load."""
    run_directories = (Path(directory, str(index)) for index in itertools.count())
    first_variant, started = next(iter(variants.values())), time.perf_counter()
    warm_up = train_in_process(
        next(run_directories), [*overrides, *first_variant, "trainer.max_steps=3", NO_EVALUATION]
    )
    results: dict[str, Any] = {"warm_up_seconds": time.perf_counter() - started}
    settings = warm_up.run.config["data"]
    if not warm_up.run.config["optimizer"]["muon_lr"]:
        results["operations_per_step"] = step_costs(warm_up, batch_size=1)[0] * settings["batch_size"]
    torch.cuda.empty_cache()
    yield None
    for name, variant in variants.items():
        with patch("truejepa.data.datamodule.fits_on_gpu", return_value=name != "streamed"):
            checkpoint = train_in_process(next(run_directories), [*overrides, *variant, NO_EVALUATION])
        results[name] = checkpoint.training.model_dump()
    with patch.object(EpisodeDataModule, "train_dataloader", _repeat_first_batch):
        checkpoint = train_in_process(next(run_directories), [*overrides, *first_variant, NO_EVALUATION])
    yield results | {"no_loading": checkpoint.training.model_dump()}


def measure_peak() -> Iterator[Any]:
    torch.cuda.init()
    yield None
    yield {"device": torch.cuda.get_device_name(), "peak": measure_matmul_peak(in_bfloat16=True, duration=1)}


def measure_sweeps(directory: str, job_counts: Sequence[int]) -> Iterator[Any]:
    """Whole commands on the default experiment, with evaluation: seconds, and the first job's report."""
    yield None
    results = {}
    for job_count in job_counts:
        sweep_directory, started = Path(directory, str(job_count)), time.perf_counter()
        sweep = (
            f"seed=range({job_count})",
            f"hydra.launcher.parallel={job_count}",
            f"hydra.sweep.dir={sweep_directory}",
        )
        subprocess.run([sys.executable, ROOT / "train.py", "-m", *sweep], stdout=sys.stderr, check=True)
        report = Report.read(sweep_directory / "0" / REPORT_JSON)
        results[job_count] = {
            "seconds": time.perf_counter() - started,
            "report": report.model_dump(mode="json"),
        }
    yield results


def _repeat_first_batch(
    data: EpisodeDataModule, build_loader: Any = EpisodeDataModule.train_dataloader
) -> Iterator[Batch]:
    return itertools.repeat(next(iter(build_loader(data))).to(data.trainer.strategy.root_device))
