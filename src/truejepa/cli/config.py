"""From config to objects, with errors that name the key."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import DictConfig, ListConfig, OmegaConf
from pydantic import BaseModel, ValidationError

from truejepa.cli.resolvers import select_if_camera_actions
from truejepa.errors import ConfigError
from truejepa.files import hash_json
from truejepa.frozen_model import format_validation_error
from truejepa.recipe import list_targets
from truejepa.redaction import REDACTED_PATH, PathRedactor

# The top-level keys of conf/run_folder.yaml.
SWEEP_KEYS = ("allow_code_change",)


def resolve_config(config: DictConfig) -> None:
    OmegaConf.register_resolver("sweep_name", _get_sweep_name, replace=True)
    OmegaConf.register_resolver("recipe_name", _get_recipe_name, replace=True)
    OmegaConf.register_resolver("if_camera_actions", select_if_camera_actions, replace=True)
    if missing := OmegaConf.missing_keys(config):
        raise ConfigError(f"This experiment has no default for {min(missing)}. Give {min(missing)}=...")
    OmegaConf.resolve(config)


def _get_sweep_name() -> str | None:
    state = HydraConfig.get()
    return "/".join(Path(state.sweep.dir).resolve().parts[-2:]) if state.mode == RunMode.MULTIRUN else None


def _get_recipe_name() -> str:
    """The overrides in reverse order, since swept ones come last and W&B truncates names at the end."""
    overrides = list(map(_hash_path_override, HydraConfig.get().overrides.task[::-1]))
    return " ".join(o for o in overrides if not o.lstrip("+").startswith(("seed=", "logger"))) or "defaults"


def _hash_path_override(override: str) -> str:
    """Replace a local path by its hash, which still separates the recipes of a sweep over sources."""
    key, _, value = override.partition("=")
    is_path = PathRedactor().redact(value.strip("'\""), key.rpartition(".")[2]) == REDACTED_PATH
    return f"{key}=#{hash_json(value)[:8]}" if is_path else override


def check_known_keys(node: DictConfig, known: Collection[str]) -> None:
    """Hydra answers a misspelt key with the advice to add it with +, after which nothing would read it."""
    if unknown := [key for key in node if key not in known]:
        raise ConfigError(f"Unknown setting {unknown[0]!s}. Choose from {', '.join(known)}.")


def prepare_envs(config: DictConfig) -> None:
    """Import `env_modules`, which register the user's classes and may be in the working directory."""
    # Otherwise pygame probes for a display and an audio device, and warns if there is none.
    for driver in "SDL_VIDEODRIVER", "SDL_AUDIODRIVER":
        os.environ.setdefault(driver, "dummy")
    names = config.env_modules
    for name in map(str, names if isinstance(names, ListConfig) else [names]):
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            import_module(name)
        except ImportError as error:
            raise ConfigError(
                f"Cannot import {name} of env_modules ({error}). Install it, or run beside it."
            ) from error


def to_container(node: Any, resolve: bool = False) -> Any:
    return OmegaConf.to_container(node, resolve=resolve)


def parse_settings[Settings: BaseModel](kind: type[Settings], config: DictConfig, key: str) -> Settings:
    with wrap_config_errors(key):
        return kind.model_validate(to_container(config[key]))


def instantiate_settings[Settings: BaseModel](kind: type[Settings], config: DictConfig, key: str) -> Settings:
    """As `parse_settings`, where a value may be an object that a `_target_` names."""
    values = instantiate_target(config, key)
    with wrap_config_errors(key):
        return kind.model_validate(values)


def instantiate_target(config: DictConfig, key: str) -> Any:
    """Instantiate the `_target_` under `key`.

    Every target in `config` is whitelisted, so `config` must come from the user's YAML files and command
    line. Never pass the config stored in a checkpoint, report or bundle.
    """
    node = OmegaConf.select(config, key)
    # Given a node, Hydra would copy the whole config that it belongs to, on every call.
    node = to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    targets = list_targets(node)
    # Hydra also checks a callable result, such as a loss, by its defining module, which a re-export hides.
    packages = [f"{target.partition('.')[0]}.*" for target in targets]
    whitelist = [*get_base_whitelist(), *targets, *packages]
    with wrap_config_errors(key):
        return instantiate(node, _convert_="all", _execution_whitelist_=whitelist)


def get_base_whitelist() -> list[str]:
    """Applies also to what Hydra instantiates itself: `hydra.callbacks` and logging handlers."""
    return ["truejepa.*", "hydra.experimental.*", *os.environ.get("TRUEJEPA_HYDRA_WHITELIST", "").split()]


@contextmanager
def wrap_config_errors(key: str) -> Iterator[None]:
    try:
        yield
    except (ValidationError, InstantiationException) as error:
        cause = error.__cause__ or error
        reason = format_validation_error(cause) if isinstance(cause, ValidationError) else cause
        raise ConfigError(f"Bad setting under {key}: {reason}.") from error
