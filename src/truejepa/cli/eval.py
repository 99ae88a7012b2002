"""`python eval.py`: evaluate a checkpoint, or a model from any code base through its adapter."""

import truejepa.cli.preload  # noqa: F401

# isort: split
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from truejepa.cli import hydra_app
from truejepa.cli.command import Command
from truejepa.cli.config import SWEEP_KEYS, check_known_keys, parse_settings, prepare_envs, wrap_config_errors
from truejepa.cli.eval_external import DATA_KEYS, MODEL_KEYS, check_external, evaluate_external
from truejepa.cli.evaluation import SHARED_KEYS, build_evaluators, build_logger, evaluate_and_write_results
from truejepa.errors import ConfigError
from truejepa.evaluation.suite import GATE_EVALUATORS
from truejepa.files import lock_directory
from truejepa.models.checkpoint import CHECKPOINT, Checkpoint
from truejepa.planning.planners import CEM, ICEM, MPPI
from truejepa.progress import console
from truejepa.recipe import HARDWARE_KEYS, get_target_id
from truejepa.report import STUDIES
from truejepa.reporting.tracker import finish_on_exit
from truejepa.training.hardware import choose_device
from truejepa.training.trainer import TrainerSettings


def main() -> None:
    hydra_app.run(Command("eval", _check, _evaluate))


def _check(config: DictConfig, directory: Path) -> None:
    check_known_keys(config, [*SHARED_KEYS, *MODEL_KEYS, *SWEEP_KEYS])
    check_known_keys(config.data, ["source", "training_source", *DATA_KEYS])
    if config.model is not None:
        check_external(config)
    elif not config.ckpt_path:
        raise ConfigError(
            "Name a checkpoint: ckpt_path=RUN/checkpoints/last.ckpt. For a model from another code base, "
            "name its adapter: +model._target_=MODULE.CLASS."
        )
    else:
        for key in *MODEL_KEYS, *(f"data.{key}" for key in DATA_KEYS):
            if OmegaConf.select(config, key) not in (None, 0):
                raise ConfigError(f"{key} applies to an adapter only: a checkpoint has its own. Remove it.")
    parse_settings(TrainerSettings, config, "trainer")
    prepare_envs(config)
    build_evaluators(config)


def _evaluate(config: DictConfig, directory: Path) -> None:
    _check(config, directory)
    device, logger = choose_device(config.trainer.accelerator), build_logger(config)
    if config.model is not None:
        with finish_on_exit(logger):
            evaluate_external(directory, config, device, logger)
        return
    source = None if config.data.source is None else str(config.data.source)
    training_source = None if config.data.training_source is None else str(config.data.training_source)
    checkpoint, own_checkpoint = Checkpoint(str(config.ckpt_path), training_source), directory / CHECKPOINT
    if own_checkpoint.exists() and (
        source or (directory / STUDIES).exists() or not own_checkpoint.samefile(checkpoint.path)
    ):
        raise ConfigError(f"The report in {directory} is that run's own. Choose another hydra.run.dir.")
    override_keys = {override.partition("=")[0].lstrip("+") for override in HydraConfig.get().overrides.task}
    if not any("planner" in key for key in override_keys.difference(HARDWARE_KEYS)):
        _plan_as_in_training(config, checkpoint)
    _restore_gate_settings(config, checkpoint, override_keys)
    with lock_directory(directory), finish_on_exit(logger):
        evaluate_and_write_results(directory, checkpoint, config, device, logger, source)


def _restore_gate_settings(config: DictConfig, checkpoint: Checkpoint, override_keys: set[str]) -> None:
    """Evaluate as the run's latest report did, such as on the same state axes, except where overridden."""
    stored_evaluators = checkpoint.read_report_config().get("evaluator") or {}
    for name, kind in GATE_EVALUATORS.items():
        node = OmegaConf.select(config, f"evaluator.{name}")
        if node is None or name not in stored_evaluators or node._target_ != _get_import_path(kind):
            continue
        # Validated fields only, since a stored config must name no code.
        stored = {key: value for key, value in stored_evaluators[name].items() if key in kind.model_fields}
        with wrap_config_errors(f"the run's evaluator.{name}"):
            values = kind.model_validate(stored).model_dump(mode="json", exclude_unset=True)
        for key, value in values.items():
            is_overridden = not override_keys.isdisjoint([f"evaluator.{name}", f"evaluator.{name}.{key}"])
            if is_overridden:
                continue
            if "${" in str(value):
                raise ConfigError(f"The run's evaluator.{name}.{key} holds an interpolation. Set that key.")
            node[key] = value


def _plan_as_in_training(config: DictConfig, checkpoint: Checkpoint) -> None:
    """Restore only a built-in planner's validated fields, since a checkpoint must not name code."""
    stored = dict(checkpoint.run.config.get("planner") or {})
    if not stored or "closed_loop" not in config.get("evaluator", ()):
        return
    target = str(stored.pop("_target_", None))
    kinds = {get_target_id(_get_import_path(kind)): kind for kind in (CEM, ICEM, MPPI)}
    if not (kind := kinds.get(get_target_id(target))):
        console.print(
            f"Warning: this run planned with {target}, which is not loaded from a checkpoint. Evaluating "
            f"with {config.planner._target_} instead. To use it, repeat the run's planner overrides.",
            style="yellow",
        )
        return
    stored["cuda_graph"] = config.planner.cuda_graph
    with wrap_config_errors("the checkpoint's planner"):
        planner = {"_target_": _get_import_path(kind), **kind.model_validate(stored).model_dump()}
    config.planner = config.evaluator.closed_loop.planner = planner


def _get_import_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"
