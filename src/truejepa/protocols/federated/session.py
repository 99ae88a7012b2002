"""One session per process, into which the weights of each participant and method are loaded in turn."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from truejepa.data.datamodule import EpisodeDataModule
from truejepa.losses.base import LossTerm, Objective
from truejepa.protocols.experiment_config import ExperimentConfig
from truejepa.protocols.federated.probe import PublicProbe
from truejepa.protocols.federated.settings import Method
from truejepa.protocols.session import TrainingSession
from truejepa.training.module import ScheduleSegment


class FederatedSession(TrainingSession):
    """Weights are passed as one vector of all trainable parameters, those of the loss terms included.

    No other state persists between calls, so no result depends on their order.
    """

    def __init__(
        self, job: ExperimentConfig, data: EpisodeDataModule, probe: PublicProbe, device: torch.device
    ) -> None:
        super().__init__(job, data, device, probe.scale_sample)
        self.probe = probe
        self._trained = [
            parameter for parameter in self.build_module().parameters() if parameter.requires_grad
        ]
        self._heads = [parameter for parameter in self.objective.parameters() if parameter.requires_grad]
        self._buffers = {name: buffer.clone() for name, buffer in self.objective.named_buffers()}
        self.initial_vector = self._get_weights()

    def fit_weights(
        self,
        weights: Tensor,
        data: EpisodeDataModule,
        segment: ScheduleSegment,
        steps: int,
        method: Method,
        more_terms: Mapping[str, tuple[float, LossTerm]],
    ) -> tuple[Tensor, dict[str, float]]:
        """The weights afterwards; and the mean losses, with the `seconds` spent in steps."""
        self.load_weights(weights)
        objective = Objective(self.model, {**self.job.terms, **more_terms}, ready=self.objective.weights)
        for parameter in self._heads:
            parameter.requires_grad_(not method.pins_heads)
        module = self.build_module(segment, objective=objective, seed=data.seed, lr_factor=method.rate)
        metrics_callback = self.fit_segment(module, data, steps, logging_interval=steps)
        losses = {name: value for name, curve in metrics_callback.curves.items() for value in curve.values()}
        return self._get_weights(), losses | {"seconds": metrics_callback.seconds}

    def validate_weights(self, weights: Tensor) -> dict[str, float]:
        self.load_weights(weights)
        return self.validate()

    def encode_landmarks(self, weights: Tensor) -> Tensor:
        self.load_weights(weights)
        return self.probe.encode(self.model.to(self.device))

    def to_state(self, weights: Tensor) -> dict[str, Tensor]:
        self.load_weights(weights)
        return self.get_state()

    def to_weights(self, state: Mapping[str, Tensor]) -> Tensor:
        self.build_module().load_state_dict(state)
        return self._get_weights()

    def _get_weights(self) -> Tensor:
        return nn.utils.parameters_to_vector(parameter.detach().cpu() for parameter in self._trained)

    @torch.no_grad()
    def load_weights(self, weights: Tensor) -> None:
        # PyTorch's `vector_to_parameters` would make views, and training would then change `weights`.
        parts = weights.split([parameter.numel() for parameter in self._trained])
        for parameter, part in zip(self._trained, parts, strict=True):
            parameter.copy_(part.view_as(parameter))
        # A loss term's running statistics would carry one participant's data to the next.
        for name, buffer in self.objective.named_buffers():
            buffer.copy_(self._buffers[name])
