"""Checks whether a run may resume from a checkpoint, so that no run overwrites another's."""

import operator
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from truejepa.errors import CheckpointError
from truejepa.models.checkpoint import Checkpoint, Run
from truejepa.recipe import (
    HARDWARE_KEYS,
    RECIPE,
    flatten_config,
    get_implied_value,
    list_differing_keys,
    normalize_config,
)

STOPPING_RULES = "callbacks.", "trainer.max_time", "trainer.max_steps"


def find_resume_point(
    own_path: Path,
    given: Path | None,
    run: Run,
    idle: tuple[str, ...],
    *,
    can_extend: bool = True,
    keys: tuple[str, ...] = RECIPE,
) -> tuple[Path | None, int]:
    """Return the checkpoint to resume from, if any, and its step.

    `own_path`, in the run's directory, takes precedence over `given`, so that a restarted job keeps its
    progress. Both must have this run's recipe, but `given` may be trained for longer if `can_extend`. Keys
    that start with a prefix in `idle` have no effect and are not compared.
    """
    start, steps, extract_recipe = None, 0, partial(_extract_recipe, keys=keys, idle=idle)
    if given is not None:
        checkpoint = Checkpoint(given)
        start = checkpoint.path
        steps = _check_and_count_steps(checkpoint, run, extract_recipe, own_path, can_extend, is_given=True)
        if own_path.exists() and own_path.samefile(start):
            return own_path, steps
    if own_path.exists():
        start, steps = (
            own_path,
            _check_and_count_steps(
                Checkpoint(own_path), run, extract_recipe, own_path, can_extend, is_given=False
            ),
        )
    return start, steps


def has_stopped_early(path: Path, run: Run) -> bool:
    """Whether a callback ended that training, under the same stopping rules as `run` has."""
    checkpoint = Checkpoint(path)
    rules = (normalize_config(config, STOPPING_RULES) for config in (checkpoint.run.config, run.config))
    return checkpoint.training.selection == "early_stop" and operator.eq(*rules)


def _check_and_count_steps(
    checkpoint: Checkpoint,
    run: Run,
    extract_recipe: Callable[[Run], dict[str, Any]],
    own_path: Path,
    can_extend: bool,
    *,
    is_given: bool,
) -> int:
    path = checkpoint.path
    if "optimizer_states" not in checkpoint.contents:
        raise CheckpointError(f"{path} has no optimiser state. Give the checkpoints/last.ckpt of a run.")
    stored_recipe, current_recipe = extract_recipe(checkpoint.run), extract_recipe(run)
    is_longer = can_extend and current_recipe["trainer.max_steps"] > stored_recipe["trainer.max_steps"]
    if is_longer and is_given:
        stored_recipe["trainer.max_steps"] = current_recipe["trainer.max_steps"]
    changes = [
        f"{key} was {stored_recipe.get(key, get_implied_value(key))}"
        for key in list_differing_keys(stored_recipe, current_recipe)
    ]
    if changes:
        remedy = (
            "Repeat the settings that it was trained with" if is_given else "Choose another hydra.run.dir"
        )
        longer = (
            f", or give ckpt_path={own_path} to train it for longer" if is_longer and not is_given else ""
        )
        raise CheckpointError(f"{path} belongs to a different run: {', '.join(changes)}. {remedy}{longer}.")
    return checkpoint.training.steps


def _extract_recipe(run: Run, keys: tuple[str, ...], idle: tuple[str, ...]) -> dict[str, Any]:
    settings = {
        k: v
        for k, v in flatten_config(run.config).items()
        if k.startswith(keys) and not k.startswith((*idle, *HARDWARE_KEYS))
    }
    thresholds = run.spec.thresholds if run.architecture.decoder else None
    return {**settings, "the data's hash": run.data_sha256[:16], "the data's contact threshold": thresholds}
