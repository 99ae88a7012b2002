"""Train ViT JEPA world models on pixels and touch, and learn whether they are any good.

Tensors are batch-first, and shapes use one legend:

    B  windows or episodes in a batch      N  tokens in an observation
    T  observations in a window            D  latent width
    F  frames in an observation            A  action dimensions
    H  image height                        S  state dimensions
    W  image width                         K  candidate plans
"""

from importlib import import_module
from typing import Any

# Resolved on first use, so that `truejepa --help` does not wait for PyTorch.
_MODULE_BY_ATTRIBUTE = {
    "evaluate_model": "reporting.external",
    "LatentModel": "models.latent_model",
    "load_episodes": "data.sources",
    "load_model": "models.checkpoint",
    "make_env": "envs",
    "score_policy": "evaluation.closed_loop",
    "Agent": "planning.agent",
}

__all__ = [
    "Agent",
    "LatentModel",
    "evaluate_model",
    "load_episodes",
    "load_model",
    "make_env",
    "metrics",
    "score_policy",
]


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return import_module("truejepa.metrics")
    if name in _MODULE_BY_ATTRIBUTE:
        return getattr(import_module(f"truejepa.{_MODULE_BY_ATTRIBUTE[name]}"), name)
    raise AttributeError(f"module 'truejepa' has no attribute {name!r}")
