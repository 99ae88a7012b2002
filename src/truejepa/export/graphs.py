"""The model as ONNX graphs. Each is checked against PyTorch before it is returned."""

import logging
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from torch.export import Dim

from truejepa.errors import CheckpointError
from truejepa.metrics.skill import latent_distance
from truejepa.models.image_means import get_image_means, list_missing_means
from truejepa.models.world_model import WorldModel
from truejepa.planning.planners import Planner

TOLERANCE = 1e-4

Shapes = Mapping[str, tuple[int | str, ...]]
"""By input. A named axis may have any length."""


class Graph(NamedTuple):
    content: bytes
    error: float
    """The largest difference from PyTorch, on random inputs of other sizes than it was traced with."""


def export_encoder_graph(model: WorldModel) -> Graph:
    """As `WorldModel.encode`. Each mean image that `model` lacks becomes the input `mean/NAME`."""
    streams = model.spec.streams
    touch = model.spec.tactile if model.architecture.subtract_reference else []
    withheld = list_missing_means(model)
    shapes: Shapes = {
        **{name: ("batch", "time", *stream.shape) for name, stream in streams.items()},
        **{f"reference/{name}": ("batch", *streams[name].shape) for name in touch},
        **{f"mean/{name}": streams[name].shape for name in withheld},
    }

    def encode(*inputs: Tensor) -> Tensor:
        references = dict(zip(touch, inputs[len(streams) :], strict=False))
        return model.encode(dict(zip(streams, inputs, strict=False)), references or None)

    module = _Function(model, encode)
    buffer_names = {buffer: name for name, buffer in module.named_buffers()}
    mean_keys = [buffer_names[get_image_means(model)[name]] for name in withheld]

    def encode_with_means(*inputs: Tensor) -> Tensor:
        means = [255 * mean for mean in inputs[len(streams) + len(touch) :]]
        return torch.func.functional_call(module, dict(zip(mean_keys, means, strict=True)), (list(inputs),))

    return _export_graph(model, encode_with_means, shapes, "tokens" + "_" * ("tokens" in streams))


def export_predictor_graph(model: WorldModel) -> Graph:
    """As `WorldModel.predict`. A pooled predictor takes the encoder's tokens, or its own one."""
    steps = "time" if model.history > 1 else 1
    tokens = "tokens" if model.architecture.predictor.pooled else model.encoder.num_tokens
    shapes = {"latents": ("batch", steps, tokens, model.architecture.latent_dim)}
    actions = {"actions": ("batch", steps, model.action_dim)} if model.action_dim else {}
    return _export_graph(
        model, model.predict, {**shapes, **actions}, "next_latents", longest_time=model.history
    )


def export_cost_graph(model: WorldModel, planner: Planner) -> Graph:
    """Each plan's squared latent distance to the goal, summed over its steps, as `Agent` has it."""
    tokens = 1, 1, model.encoder.num_tokens, model.architecture.latent_dim

    def compute_costs(now: Tensor, goal: Tensor, plans: Tensor) -> Tensor:
        predicted = model.rollout(now.expand(len(plans), -1, -1, -1), plans, planner.horizon)
        return latent_distance(predicted, model.to_latents(goal)).sum(dim=1)

    shapes = {"now": tokens, "goal": tokens, "plans": (planner.samples, planner.horizon, model.action_dim)}
    return _export_graph(model, compute_costs, shapes, "costs")


class _Function(nn.Module):
    def __init__(self, model: WorldModel, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return self.function(*inputs)


def _export_graph(
    model: WorldModel, function: Callable[..., Tensor], shapes: Shapes, output: str, longest_time: int = 4
) -> Graph:
    generator = torch.Generator().manual_seed(0)

    def sample_inputs(**lengths: int) -> list[Tensor]:
        sizes = (
            [lengths[axis] if isinstance(axis, str) else axis for axis in shape] for shape in shapes.values()
        )
        return [torch.rand(size, generator=generator) for size in sizes]

    dynamic_axes = [
        {i: Dim.DYNAMIC for i, axis in enumerate(shape) if isinstance(axis, str)} for shape in shapes.values()
    ]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Function(model, function).eval(),
            (sample_inputs(batch=5, time=longest_time, tokens=3),),
            input_names=list(shapes),
            output_names=[output],
            dynamic_shapes=(dynamic_axes,),
            verbose=False,
        )
    assert program
    # A stream may share its name with an operation, as `view` does.
    for index, value in enumerate(value for node in program.model.graph for value in node.outputs):
        value.name = output if value.is_graph_output() else f"value/{index}"
    proto = program.model_proto
    for graph_input, shape in zip(proto.graph.input, shapes.values(), strict=True):
        for dimension, axis in zip(graph_input.type.tensor_type.shape.dim, shape, strict=True):
            if isinstance(axis, str):
                dimension.dim_param = axis
    # These hold tracebacks with this machine's paths.
    for part in proto.graph, *proto.graph.node, *proto.graph.value_info:
        del part.metadata_props[:]
    content = proto.SerializeToString()
    session, errors = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]), []
    for trial in (
        sample_inputs(batch=1, time=1, tokens=1),
        sample_inputs(batch=3, time=longest_time, tokens=7),
    ):
        [actual] = session.run(
            None, {name: values.numpy() for name, values in zip(shapes, trial, strict=True)}
        )
        expected = function(*trial).numpy()
        errors.append(np.abs(actual - expected).max() / max(1, np.abs(expected).max()))
    if not (error := float(np.max(errors))) <= TOLERANCE:
        raise CheckpointError(f"ONNX differs from PyTorch by {error:.2g} in {output}. Export without --onnx.")
    return Graph(content, error)
