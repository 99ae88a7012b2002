"""CUDA graphs: one launch for the hundreds of small kernels in a training step or a planning call."""

import gc
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Later versions find a capture's generators by themselves, and deprecate the call.
NEEDS_GENERATOR_REGISTRATION = torch.__version__ < "2.16"


class CudaGraph:
    """Runs one function of tensors: eagerly on the first call, and as a captured graph from the second.

    The first call creates what cannot be created during capture, such as optimizer state and library
    handles. Later calls must have the same shapes. Python code does not run in a replay, so everything
    that changes between calls must be a tensor. The function is an argument of `run`, so that the graph
    holds no reference cycle with its owner and is freed with it.
    """

    def __init__(self, generator: torch.Generator | None = None) -> None:
        """`generator` is one that the function draws from. Each replay advances it."""
        self._generator = generator
        self._stream: torch.cuda.Stream | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """`inputs` are tensors, in any nesting of tuples and dictionaries."""
        if self._stream is None:
            return self._warm_up(function, inputs)
        for static_input, tensor in zip(self._static_inputs, _get_tensors(inputs), strict=True):
            static_input.copy_(tensor)
        if self._graph is None:
            self._graph = self._capture(function)
        self._graph.replay()
        return self._static_output.clone()

    def _warm_up(self, function: Callable[..., Tensor], inputs: tuple[Any, ...]) -> Tensor:
        self._stream = torch.cuda.Stream()
        self._static_arguments = tree_map_only(Tensor, torch.clone, inputs)
        self._static_inputs = _get_tensors(self._static_arguments)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = function(*self._static_arguments)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _capture(self, function: Callable[..., Tensor]) -> torch.cuda.CUDAGraph:
        graph, is_inference = torch.cuda.CUDAGraph(), torch.is_inference_mode_enabled()
        # A collection could destroy another graph, which CUDA forbids during a capture.
        gc.disable()
        try:
            # Graphs share the generators' state tensors, which a later training step must be able to update.
            with torch.inference_mode(False):
                if self._generator is not None and NEEDS_GENERATOR_REGISTRATION:
                    graph.register_generator_state(self._generator)
                # "thread_local" lets a loader's thread pin memory in the meantime.
                with (
                    torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
                    torch.inference_mode() if is_inference else nullcontext(),
                ):
                    self._static_output = function(*self._static_arguments)
        finally:
            gc.enable()
        return graph


def map_concurrently(function: Callable[[Tensor], Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """`map`, but during a capture each call becomes a parallel branch of the graph."""
    if not (inputs and inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return list(map(function, inputs))
    main_stream, streams, outputs = torch.cuda.current_stream(), [torch.cuda.Stream() for _ in inputs], []
    for stream, tensor in zip(streams, inputs, strict=True):
        stream.wait_stream(main_stream)
        with torch.cuda.stream(stream):
            outputs.append(function(tensor))
    for stream in streams:
        main_stream.wait_stream(stream)
    return outputs


def _get_tensors(inputs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if leaf is not None]
