"""Activation sparsity of the encoder and the predictor, on held-out episodes."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from pydantic import NonNegativeFloat

from truejepa.data.windows import Windows
from truejepa.errors import DataError
from truejepa.metrics.sparsity import GELU_THRESHOLD, LayerCount, activation_sparsity, counting_zeros
from truejepa.models.world_model import WorldModel
from truejepa.protocols.benchmark.benchmark_context import BenchmarkContext
from truejepa.protocols.benchmark.study import StudyOfOneTask, Trial, Trials
from truejepa.protocols.benchmark.summary import Summary
from truejepa.report import MODEL, RANDOM_ENCODER

WINDOWS_PER_EPISODE = 16


class Sparsity(StudyOfOneTask):
    threshold: NonNegativeFloat = GELU_THRESHOLD

    def run(self, benchmark: BenchmarkContext) -> Iterator[Trial]:
        session = benchmark.trained(self.task)
        data, untrained = session.data, copy.deepcopy(session.model)
        untrained.load_state_dict(session.initial_weights)
        untrained.randomize_pretrained_weights(session.job.seed)
        held_out = (
            Windows(data.shards, index[None], data.validation.shape, with_state=False)
            for index in data.split.held_out
        )
        if not (episodes := list(filter(len, held_out))[: benchmark.episodes]):
            raise DataError(
                f"No held-out episode of {self.task} is as long as a window. Give it more episodes."
            )
        for model_name, model in (MODEL, session.model), (RANDOM_ENCODER, untrained):
            counts = [self._count_zeros(model.to(benchmark.device), windows) for windows in episodes]
            for layer, first in counts[0].items():
                yield Trial.of(
                    model_name, layer, {"sparsity": [c[layer].sparsity for c in counts], "width": first.width}
                )

    def summarise(self, trials: Trials, benchmark: BenchmarkContext, summary: Summary) -> None:
        for model_name in MODEL, RANDOM_ENCODER:
            layers = {layer: trials[model_name, layer, "sparsity"] for layer in trials.conditions(model_name)}
            for layer, table in layers.items():
                summary.add_part("layer", layer, "sparsity", summary.mean(table, within=(0, 1)), model_name)
            widths = [trials.first_seed(model_name, layer, "width") for layer in layers]
            table = activation_sparsity(np.stack(list(layers.values())), widths)
            notes = (
                f"The share of GELU outputs within {self.threshold:g} of 0 on {self.task}, by width. "
                f"With a further 1/L for its {len(layers)} layers it is {table.mean() / len(layers):.4g}."
            )
            summary.add("activation_sparsity", summary.mean(table, notes, within=(0, 1)), model_name, table)

    @torch.inference_mode()
    def _count_zeros(self, model: WorldModel, windows: Windows) -> dict[str, LayerCount]:
        with counting_zeros(model, self.threshold) as counts:
            for indices in windows.batched(WINDOWS_PER_EPISODE):
                batch = windows.gather(indices).to(model.device)
                model.open_loop(model.encoder(batch.streams, batch.references), batch.actions)
        return counts
