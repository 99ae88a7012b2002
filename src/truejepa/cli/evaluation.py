"""The evaluation that both `train` and `eval` end with."""

from functools import partial
from pathlib import Path

import torch
from lightning.pytorch.loggers import Logger
from omegaconf import DictConfig

from truejepa import signals
from truejepa.cli.config import instantiate_target, to_container
from truejepa.evaluation.base import Evaluator
from truejepa.evaluation.suite import evaluate
from truejepa.models.checkpoint import Checkpoint
from truejepa.protocols.benchmark.summary import Summary
from truejepa.protocols.federated.scoring import score_other_methods
from truejepa.report import REPORT_HTML
from truejepa.reporting.run_files import write_results
from truejepa.reporting.terminal import out, print_report
from truejepa.reporting.tracker import WandbTracker
from truejepa.reporting.tracking import send_report
from truejepa.training.hardware import configure_cuda_kernels, configure_malloc

EVALUATION_KEYS = "evaluator", "planner"
BENCHMARK_KEYS = "protocol", "tasks"
SHARED_KEYS = [
    "ckpt_path",
    "data",
    "trainer",
    "logger",
    "env_modules",
    "optimized_metric",
    "baseline",
    "primary",
    *EVALUATION_KEYS,
]


def build_evaluators(config: DictConfig) -> list[Evaluator]:
    return [instantiate_target(config, f"evaluator.{name}") for name in config.get("evaluator", ())]


def build_logger(config: DictConfig) -> Logger | None:
    return instantiate_target(config, "logger") if config.get("logger") else None


def evaluate_and_write_results(
    directory: Path,
    checkpoint: Checkpoint,
    config: DictConfig,
    device: torch.device,
    logger: Logger | None,
    source: str | None = None,
    summary: Summary | None = None,
) -> None:
    configure_malloc()
    configure_cuda_kernels()
    trained_with = checkpoint.run.config
    if summary:
        # A benchmark may have gained seeds or studies since the run's own model was trained.
        trained_with = trained_with | {key: to_container(config)[key] for key in BENCHMARK_KEYS}
    settings = trained_with | {key: to_container(config).get(key) for key in EVALUATION_KEYS}
    with signals.raise_on_signal():
        score_controls = partial(score_other_methods, checkpoint)
        evaluation = evaluate(checkpoint, build_evaluators(config), device, source, score_controls)
        evaluation = summary.added_to(evaluation, trained_with) if summary else evaluation
        media = write_results(evaluation, settings, directory)
    print_report(evaluation.report)
    out.print(f"\nReport: {directory / REPORT_HTML}", soft_wrap=True)
    if isinstance(logger, WandbTracker):
        logger.catch_up(checkpoint.curves)
        logger.log_hyperparams(settings)
        send_report(logger.run, evaluation.report, media)
