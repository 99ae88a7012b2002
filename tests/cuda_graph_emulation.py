"""CUDA graphs on a CPU: a replay repeats the recorded operators on the same memory, and runs no Python."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class EmulatedGraph(TorchDispatchMode):
    replay_count = 0

    def __init__(self):
        super().__init__()
        self.operations, self.has_just_run = [], True

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        outputs = operator(*arguments, **(keywords or {}))
        if operator.namespace != "profiler" and not operator.is_view:
            # Aliases keep the shapes of this moment, which a later in-place view could change.
            recorded = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, keywords or {}, outputs))
            self.operations.append((operator, *recorded))
        return outputs

    def register_generator_state(self, generator):
        """The recorded operators hold the generator."""

    @torch.no_grad()
    def replay(self):
        EmulatedGraph.replay_count += 1
        # Unlike CUDA, the recording has executed the operators, which counts as the first replay.
        if self.has_just_run:
            self.has_just_run = False
            return
        for operator, arguments, keywords, outputs in self.operations:
            if torch.Tag.inplace_view in operator.tags:
                continue
            results = operator(*arguments, **keywords)
            for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                if isinstance(output, torch.Tensor):
                    output.copy_(result)


@contextmanager
def record_graph(graph, **_):
    with graph:
        yield


def emulate_cuda_graphs(monkeypatch):
    monkeypatch.setattr(EmulatedGraph, "replay_count", 0)
    cuda = Mock(CUDAGraph=EmulatedGraph, graph=record_graph, stream=nullcontext)
    monkeypatch.setattr("truejepa.cuda_graphs.torch", Mock(wraps=torch, cuda=cuda))
