"""The config keys that define a run's identity. Hardware, logging and evaluation keys are excluded."""

from collections.abc import Iterator, Mapping
from typing import Any

# The data is part of a recipe too. It is compared by its hash, so that it may move.
RECIPE = (
    "seed",
    "model.",
    "loss.",
    "optimizer.",
    "augmentation.",
    "protocol.",
    "data.balance_groups",
    "data.batch_size",
    "data.window.",
    "data.split.",
    "trainer.max_steps",
    "trainer.gradient_clip_",
    "trainer.accumulate_grad_batches",
    "target.",
    "init_from",
)
# A run may resume with other values of these keys, but a comparison treats it as a different variant.
VARIANT = (*RECIPE, "planner.", "callbacks.", "trainer.max_time", "trainer.precision")
# Keys under those prefixes that only select an implementation.
HARDWARE_KEYS = ("planner.cuda_graph",)
# These callbacks change neither the weights nor the step at which training ends.
OBSERVER_KEYS = "callbacks.learning_rate_monitor.", "callbacks.model_checkpoint."

# Keys added since 0.6.0, each with the value that gives the earlier behaviour. A key needs no entry if
# that value is 0, false, null or empty. tests/test_identity.py fails for a key that is missing here.
ADDED_KEYS: dict[str, Any] = {
    "data.device_resident": True,
    "evaluate": True,
    "loss.masked_prediction._target_": "truejepa.losses.masked_prediction.MaskedPredictionLoss",
    "loss.masked_prediction.depth": 2,
    "loss.masked_prediction.mask_fraction": 0.6,
    "planner.cuda_graph": True,
    "trainer.accumulate_grad_batches": 1,
    "trainer.gradient_clip_algorithm": "norm",
    "trainer.cuda_graph": "auto",
}
# The current import path of each `_target_` that has moved, to the path under which it was first released.
MOVED_TARGETS: dict[str, str] = {}


def flatten_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the leaves of `config` by dotted key."""
    return dict(_iterate_leaves(config, ""))


def normalize_config(config: Mapping[str, Any], prefixes: tuple[str, ...] = ("",)) -> dict[str, Any]:
    """The dotted keys under `prefixes`, in a form that is equal for equal runs of any version.

    A key is omitted when it has the value that its absence stands for, 1.0 becomes 1, and a `_target_`
    becomes its stable identifier. Stored sweeps and studies hold hashes of this form, so it must not change.
    """
    excluded_keys = (*HARDWARE_KEYS, *OBSERVER_KEYS) if any(prefixes) else ()
    return {
        key: _normalize_value(key, value)
        for key, value in _iterate_leaves(config, "")
        if key.startswith(prefixes)
        and not key.startswith(excluded_keys)
        and (value or None) != (get_implied_value(key) or None)
    }


def get_implied_value(key: str) -> Any:
    """The value of `key` in a config that lacks it. The key may be nested, as in a task's `recipe`."""
    return next((value for added, value in ADDED_KEYS.items() if f".{key}".endswith(f".{added}")), None)


def get_target_id(path: str) -> str:
    """The stable identifier of a `_target_`: the import path under which it was first released."""
    return MOVED_TARGETS.get(path, path)


def list_differing_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    first_values, second_values = normalize_config(first), normalize_config(second)
    return [
        key
        for key in sorted(first_values | second_values)
        if first_values.get(key, ...) != second_values.get(key, ...)
    ]


def list_targets(node: Any) -> list[str]:
    """Every `_target_` path in a config, including those nested in lists."""
    if isinstance(node, Mapping):
        direct = [str(node["_target_"])] if "_target_" in node else []
        return direct + list_targets(list(node.values()))
    return [target for item in node for target in list_targets(item)] if isinstance(node, list) else []


def _normalize_value(key: str, value: Any) -> Any:
    if key.endswith("_target_"):
        return get_target_id(str(value))
    if not value:
        return None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _iterate_leaves(config: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _iterate_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
