"""`python train.py`: train, then evaluate."""

import truejepa.cli.preload  # noqa: F401

# isort: split
import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from lightning import Callback
from lightning.pytorch.plugins.environments import ClusterEnvironment
from omegaconf import DictConfig, OmegaConf

from truejepa.cli import hydra_app
from truejepa.cli.command import Command
from truejepa.cli.config import (
    SWEEP_KEYS,
    check_known_keys,
    instantiate_settings,
    instantiate_target,
    parse_settings,
    prepare_envs,
    to_container,
)
from truejepa.cli.evaluation import SHARED_KEYS, build_evaluators, build_logger, evaluate_and_write_results
from truejepa.data.datamodule import DataSettings
from truejepa.data.sources import preview_source
from truejepa.data.state_axes import select_state_columns
from truejepa.envs.pixels import GymTask
from truejepa.errors import ConfigError
from truejepa.evaluation.latents import LatentEvaluator
from truejepa.files import lock_directory
from truejepa.losses.base import LossTerm
from truejepa.models.architecture import Architecture
from truejepa.models.checkpoint import CHECKPOINT, Checkpoint
from truejepa.protocols.experiment_config import WEIGHT_SUFFIX, ExperimentConfig
from truejepa.reporting.tracker import finish_on_exit
from truejepa.training.augmentation import Augmentation
from truejepa.training.distributed import is_first_rank, launch_ranks, manage_process_group
from truejepa.training.hardware import choose_device, configure_malloc, set_batch_scheduling
from truejepa.training.optimizer import OptimizerSettings
from truejepa.training.trainer import TrainerSettings

CENTRAL_TARGET = "truejepa.protocols.central.train_central"
KEYS = ["seed", "model", "loss", "optimizer", "augmentation", "protocol", "tasks", *SHARED_KEYS, *SWEEP_KEYS]
KEYS += ["callbacks", "target", "init_from", "evaluate"]
# These change no result, so equal runs get equal hashes of their config.
UNRECORDED = (
    "logger",
    "env_modules",
    "ckpt_path",
    "optimized_metric",
    "baseline",
    "primary",
    "evaluate",
    *SWEEP_KEYS,
)


def main() -> None:
    hydra_app.run(Command("train", _build_checked_job, _train))


def _build_checked_job(config: DictConfig, directory: Path) -> ExperimentConfig:
    """Every setting is checked before any work starts."""
    check_known_keys(config, KEYS)
    job = build_job(config, directory)
    protocol_keys = [key for key in config.protocol if not key.startswith("_")]
    is_central = config.protocol.get("_target_") == CENTRAL_TARGET
    if not is_central and (central_settings := job.list_central_settings()):
        raise ConfigError(f"{central_settings[0]} needs protocol=central. Remove it, or set that protocol.")
    if not isinstance(config.evaluate, bool):
        raise ConfigError(f"Make evaluate true or false, not {config.evaluate!r}.")
    if protocol_keys and is_central:
        raise ConfigError(
            f"Central training has no protocol.{protocol_keys[0]}. Add protocol=federated, or remove it."
        )
    prepare_envs(config)
    if job.data.source.startswith(GymTask.address):
        preview_source(job.data.source)
    if check := getattr(instantiate_target(config, "protocol"), "check", None):
        check(job)
    for evaluator in build_evaluators(config):
        if isinstance(evaluator, LatentEvaluator) and evaluator.state_axes:
            select_state_columns(preview_source(job.data.source).spec.state_axes, evaluator.state_axes)
    return job


def _train(config: DictConfig, directory: Path) -> None:
    trainer = _build_checked_job(config, directory).trainer
    choose_device(trainer.accelerator)
    override_keys = [override.partition("=")[0].lstrip("+") for override in HydraConfig.get().overrides.task]
    with lock_directory(directory) if is_first_rank() else nullcontext():
        launch_ranks(_train_on_rank, (config, directory, override_keys), trainer.devices, trainer.num_nodes)


def _train_on_rank(
    cluster: ClusterEnvironment, config: DictConfig, directory: Path, override_keys: list[str]
) -> None:
    configure_malloc()
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.WARNING)
    # These log only what the user has asked for.
    for name in "profilers", "callbacks":
        logging.getLogger(f"lightning.pytorch.{name}").setLevel(logging.INFO)
    # Advice that does not apply: a batch is one gather, a resumed run draws by step, and srun is optional.
    warnings.filterwarnings("ignore", ".*(not have many workers|before the epoch ended|`srun` command is)")
    # Deprecations that a user can do nothing about. The oldest PyTorch that we support needs the second.
    warnings.filterwarnings("ignore", ".*(LeafSpec|`broadcast_buffers` is deprecated)")
    prepare_envs(config)
    job, is_first = (
        replace(build_job(config, directory), override_keys=override_keys),
        cluster.global_rank() == 0,
    )
    device = choose_device(job.trainer.accelerator)
    if device.type == "cpu" and cluster.world_size() > 1:
        set_batch_scheduling()
    with finish_on_exit(job.logger):
        with manage_process_group(cluster):
            summary = instantiate_target(config, "protocol")(job, cluster)
        if is_first and config.evaluate and not job.trainer.fast_dev_run:
            evaluate_and_write_results(
                directory, Checkpoint(directory / CHECKPOINT), config, device, job.logger, summary=summary
            )


def build_job(config: DictConfig, directory: Path) -> ExperimentConfig:
    if not isinstance(config.seed, int) or not 0 <= config.seed < 2**32:
        raise ConfigError(f"Make seed an integer from 0 to {2**32 - 1}, not {config.seed!r}.")
    return ExperimentConfig(
        directory=directory,
        seed=config.seed,
        data=parse_settings(DataSettings, config, "data"),
        architecture=parse_settings(Architecture, config, "model"),
        terms=_instantiate_loss_terms(config),
        optimizer=instantiate_settings(OptimizerSettings, config, "optimizer"),
        augmentation=parse_settings(Augmentation, config, "augmentation"),
        planner=instantiate_target(config, "planner"),
        trainer=instantiate_settings(TrainerSettings, config, "trainer"),
        logger=build_logger(config),
        ckpt_path=_get_path(config, "ckpt_path"),
        init_from=_get_path(config, "init_from"),
        callbacks=instantiate_callbacks(config),
        target_encoder=instantiate_target(config, "target") if config.get("target") else None,
        config={key: value for key, value in to_container(config).items() if key not in UNRECORDED},
        rebuild=partial(_rebuild_job, config),
    )


def instantiate_callbacks(config: DictConfig) -> dict[str, Callback]:
    """By name. One that is set to null is left out."""
    nodes = config.get("callbacks") or {}
    return {
        name: instantiate_target(config, f"callbacks.{name}")
        for name, node in nodes.items()
        if node is not None
    }


def _get_path(config: DictConfig, key: str) -> Path | None:
    return Path(str(config[key])).expanduser().absolute() if config.get(key) else None


def _rebuild_job(
    config: DictConfig, changes: Sequence[Mapping[str, Any]], directory: Path
) -> ExperimentConfig:
    changed = OmegaConf.merge(to_container(config), *map(dict, changes), {"logger": None, "ckpt_path": None})
    assert isinstance(changed, DictConfig)
    check_known_keys(changed, KEYS)
    # The config is resolved by now, so the window no longer follows the model by itself.
    changed.data.window.history = changed.model.predictor.history
    changed.data.window.num_frames = changed.model.num_frames
    return build_job(changed, directory)


def _instantiate_loss_terms(config: DictConfig) -> dict[str, tuple[float, LossTerm]]:
    """The term `loss.NAME` has the weight `loss.NAME_loss_weight`."""
    terms = {}
    for name in dict.fromkeys(key.removesuffix(WEIGHT_SUFFIX) for key in config.get("loss", ())):
        weight = config.loss.get(name + WEIGHT_SUFFIX)
        if name not in config.loss:
            raise ConfigError(
                f"loss.{name}{WEIGHT_SUFFIX} has no term loss.{name}. Remove it, or add the term."
            )
        if not isinstance(config.loss[name], DictConfig):
            weights = ", ".join(key for key in config.loss if key.endswith(WEIGHT_SUFFIX))
            raise ConfigError(f"Unknown setting loss.{name}. The weights are {weights}.")
        if weight is None:
            raise ConfigError(
                f"Set loss.{name}{WEIGHT_SUFFIX}. To turn the term off, keep it and set that to 0."
            )
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise ConfigError(f"Make loss.{name}{WEIGHT_SUFFIX} a number from 0 up, not {weight!r}.")
        terms[name] = weight, instantiate_target(config, f"loss.{name}")
    return terms
