"""`truejepa.evaluate_model`: evaluates a model from any code base, and writes its report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from truejepa.data.splits import SplitRule
from truejepa.errors import ConfigError
from truejepa.evaluation.base import Evaluator
from truejepa.evaluation.external import ExternalSettings, TrainedOn, build_external_input
from truejepa.evaluation.suite import GATE_EVALUATORS, EvaluationInput, run_evaluation
from truejepa.files import hash_json, lock_directory
from truejepa.frozen_model import format_validation_error
from truejepa.models.checkpoint import CHECKPOINT
from truejepa.models.external_model import UNKNOWN_SHA256, get_device, use_eval_mode
from truejepa.models.latent_model import LatentModel
from truejepa.report import CONFIG_YAML, REPORT_HTML, REPORT_JSON, RESULTS, Report
from truejepa.reporting.canvas import Media
from truejepa.reporting.run_files import write_results
from truejepa.reporting.terminal import out, print_report


def evaluate_model(
    model: LatentModel,
    source: str | Path,
    output_directory: str | Path,
    control: LatentModel | None = None,
    *,
    trained_on: TrainedOn = None,
    name: str | None = None,
    seed: int = 0,
    stride: int = 1,
    split: SplitRule | Mapping[str, Any] | None = None,
    evaluators: Sequence[Evaluator] | None = None,
    batch_size: int = 64,
    device: torch.device | str | None = None,
) -> Report:
    """Evaluate `model` on the held-out episodes of `source`, print the report, and write its files.

    Both models run in eval mode and without gradients, and are left as they were.

    Args:
        model: An object with `encode(streams)`, and optionally `rollout` and `history`. See `LatentModel`.
        source: A directory made by `truejepa import`, or a simulator's URI.
        output_directory: It must not hold the results of another model, or of other data.
        control: The same architecture with untrained weights. Without it the verdict is never `pass`.
        trained_on: The ids of the episodes of `source` that were used to train or select the model, or a
            text file of them. `[]` states that there were none. If None, the verdict is never `pass`.
        name: The model's label in the report. It defaults to the name of its class.
        seed: The model's training seed, by which `truejepa compare` tells the runs of one recipe apart.
        stride: The number of frames from one observation to the next, as in the model's training.
        split: The `data.split` of the runs that the report is to be compared with.
        evaluators: They default to `LatentEvaluator()` and `RolloutEvaluator()`, which the gates need.
        batch_size: The maximum number of observations in one call of `encode`.
        device: The device of the inputs. It defaults to that of the model's first parameter.
    """
    try:
        settings = ExternalSettings.model_validate(
            {
                "name": name or type(model).__name__,
                "source": str(source),
                "seed": seed,
                "stride": stride,
                "split": split or {},
                "batch_size": batch_size,
            }
        )
    except ValidationError as error:
        raise ConfigError(f"Invalid argument of evaluate_model: {format_validation_error(error)}.") from error
    if evaluators is None:
        evaluators = [kind() for kind in GATE_EVALUATORS.values()]
    config = build_stored_config(settings, evaluators)
    device = get_device(model) if device is None else torch.device(device)
    directory = Path(output_directory).expanduser()
    return write_model_report(model, control, trained_on, settings, evaluators, device, config, directory)[0]


def build_stored_config(settings: ExternalSettings, evaluators: Sequence[Evaluator]) -> dict[str, Any]:
    """The contents of config.yaml, under the keys of a run's config, which `truejepa compare` reads."""
    return {
        "seed": settings.seed,
        "model": {"name": settings.name},
        "data": {
            "source": settings.source,
            "window": {"stride": settings.stride},
            "split": settings.split.model_dump(mode="json"),
        },
        "evaluator": {
            key: evaluator.model_dump(mode="json")
            for key, kind in GATE_EVALUATORS.items()
            for evaluator in evaluators
            if isinstance(evaluator, kind)
        },
    }


def write_model_report(
    model: LatentModel,
    control: LatentModel | None,
    trained_on: TrainedOn,
    settings: ExternalSettings,
    evaluators: Sequence[Evaluator],
    device: torch.device,
    config: dict[str, Any],
    output_directory: Path,
) -> tuple[Report, Media]:
    if control is model:
        raise ConfigError("control is the model itself. Give a second instance with untrained weights.")
    if control is not None and get_device(control) != get_device(model):
        raise ConfigError(f"control is on {get_device(control)}. Move it to {get_device(model)}, like model.")
    if output_directory.is_file():
        raise ConfigError(f"{output_directory} is a file. Choose a new output directory.")
    # As in a run's evaluation, but without changing the caller's global settings.
    float32_convolutions = torch.backends.cudnn.flags(
        enabled=torch.backends.cudnn.enabled, deterministic=True, allow_tf32=False
    )
    with use_eval_mode(model, control), float32_convolutions:
        inputs = build_external_input(model, control, trained_on, settings, device, hash_json(config))
        with lock_directory(output_directory):
            _check_output_directory(output_directory, inputs)
            evaluation = run_evaluation(inputs, evaluators)
            media = write_results(evaluation, config, output_directory)
    print_report(evaluation.report)
    out.print(f"\nReport: {output_directory / REPORT_HTML}", soft_wrap=True)
    return evaluation.report, media


def _check_output_directory(directory: Path, inputs: EvaluationInput) -> None:
    """Only an earlier report of the same weights on the same data may be replaced."""
    paths = [directory / name for name in (CHECKPOINT, *RESULTS, CONFIG_YAML)]
    # `truejepa compare` would no longer find the runs under a directory that has a report of its own.
    existing = [path for path in paths if path.exists()] or list(directory.glob(f"*/{REPORT_JSON}"))
    if not existing:
        return
    if existing[0] == directory / REPORT_JSON and inputs.model_sha256 != UNKNOWN_SHA256:
        report = Report.read(existing[0])
        stored = report.external and report.external.name, report.provenance.checkpoint_sha256
        is_same_model = inputs.external and stored == (inputs.external.name, inputs.model_sha256)
        if is_same_model and report.provenance.data_sha256 == inputs.data.shards.sha256:
            return
    raise ConfigError(
        f"{directory} already holds {existing[0].relative_to(directory)}, which may belong to another model "
        "or other data. Choose a new output directory."
    )
