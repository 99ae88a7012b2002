"""The fraction of a network's activations that are zero."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

# GELU never gives an exact zero. It stays within this of zero for inputs under about −2.7, and around 0.
GELU_THRESHOLD = 0.01


@dataclass
class LayerCount:
    width: int
    off: int = 0
    seen: int = 0

    @property
    def sparsity(self) -> float:
        return self.off / self.seen


@contextmanager
def count_zero_activations(
    network: nn.Module, threshold: float = GELU_THRESHOLD
) -> Iterator[dict[str, LayerCount]]:
    """Count zeros in each ReLU and GELU, by name. After a ReLU only exact zeros count."""
    counts: dict[str, LayerCount] = {}

    def count(name: str, layer: nn.Module, _: object, output: Tensor) -> None:
        # Images have their channels second, and everything else has its features last.
        layer_count = counts.setdefault(name, LayerCount(output.shape[1 if ".stem." in name else -1]))
        layer_count.off += int((output.abs() <= (threshold if isinstance(layer, nn.GELU) else 0)).sum())
        layer_count.seen += output.numel()

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if isinstance(layer, nn.ReLU | nn.GELU):
                hooks.enter_context(layer.register_forward_hook(partial(count, name)))
        yield counts


def activation_sparsity(by_layer: ArrayLike, widths: ArrayLike) -> np.ndarray:
    """The mean over the first axis, weighted by the layers' widths."""
    return np.average(np.asarray(by_layer), axis=0, weights=np.asarray(widths))
