"""`python eval.py +model._target_=...`: `truejepa.evaluate_model`, with the adapter named in the config."""

import sys
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import Logger
from omegaconf import DictConfig

from truejepa import signals
from truejepa.cli.config import instantiate_target, to_container, wrap_config_errors
from truejepa.cli.evaluation import EVALUATION_KEYS, build_evaluators
from truejepa.errors import ConfigError
from truejepa.evaluation.external import ExternalSettings
from truejepa.models.external_model import list_modules
from truejepa.reporting.external import build_stored_config, write_model_report
from truejepa.reporting.tracker import WandbTracker
from truejepa.reporting.tracking import send_report
from truejepa.training.hardware import configure_malloc

ADAPTER_KEYS = "model", "control"
MODEL_KEYS = (*ADAPTER_KEYS, "trained_on", "seed")
DATA_KEYS = "stride", "split", "batch_size"


def check_external(config: DictConfig) -> ExternalSettings:
    """Validate the settings without building a model, and make the working directory importable."""
    if config.ckpt_path or config.data.training_source:
        raise ConfigError(
            "ckpt_path and data.training_source do not apply to model. Remove one or the other."
        )
    for key in ADAPTER_KEYS:
        if config[key] is not None and not (
            isinstance(config[key], DictConfig) and "_target_" in config[key]
        ):
            raise ConfigError(f"{key} has no _target_. Name its adapter: +{key}._target_=MODULE.CLASS.")
    if config.data.source is None:
        raise ConfigError("An adapter names no data. Give data.source=DATA.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    data_options = {key: value for key in DATA_KEYS if (value := to_container(config.data)[key]) is not None}
    with wrap_config_errors("seed or data"):
        return ExternalSettings(
            name=str(config.model._target_), source=str(config.data.source), seed=config.seed, **data_options
        )


def evaluate_external(
    output_directory: Path, config: DictConfig, device: torch.device, logger: Logger | None
) -> None:
    configure_malloc()
    settings, evaluators, values = check_external(config), build_evaluators(config), to_container(config)
    stored_config = build_stored_config(settings, evaluators)
    stored_config |= {key: values.get(key) for key in (*ADAPTER_KEYS, *EVALUATION_KEYS)}
    with signals.raise_on_signal():
        model, control = (_build_adapter(config, key, device) for key in ADAPTER_KEYS)
        report, media = write_model_report(
            model,
            control,
            values["trained_on"],
            settings,
            evaluators,
            device,
            stored_config,
            output_directory,
        )
    if isinstance(logger, WandbTracker):
        logger.log_hyperparams(stored_config)
        send_report(logger.run, report, media)


def _build_adapter(config: DictConfig, key: str, device: torch.device) -> Any:
    # A control draws its weights when it is built, and the same command must give the same report.
    torch.manual_seed(config.seed)
    adapter = None if config[key] is None else instantiate_target(config, key)
    for module in list_modules(adapter):
        module.to(device)
    return adapter
