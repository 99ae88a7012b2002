"""Fused AdamW and optional Muon, with linear warm-up and cosine decay."""

import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from truejepa.frozen_model import FrozenModel
from truejepa.training.muon import MuonAdamW

Decay = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(FrozenModel):
    lr: PositiveFloat = 5e-4
    muon_lr: NonNegativeFloat = Field(default=0, description="for weight matrices; 0 leaves them to AdamW")
    weight_decay: NonNegativeFloat = 0.01
    betas: tuple[Decay, Decay] = (0.9, 0.95)
    warmup: float = Field(default=0.1, ge=0, lt=1, description="as a fraction of all steps")
    algorithm: Callable[..., Optimizer] | None = Field(default=None, description="in place of AdamW")

    @model_validator(mode="after")
    def _check_one_algorithm(self) -> Self:
        if self.algorithm and self.muon_lr:
            raise ValueError("muon_lr applies to the default algorithm alone; set optimizer.muon_lr=0")
        return self

    def scale_learning_rates(self, factor: float) -> Self:
        return self.model_copy(update={"lr": factor * self.lr, "muon_lr": factor * self.muon_lr})

    def compute_lr_factor(self, step: int, total_steps: int) -> float:
        warmup_steps = int(self.warmup * total_steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        return (1 + math.cos(math.pi * (step - warmup_steps) / max(1, total_steps - warmup_steps))) / 2

    def build(
        self, module: nn.Module, total_steps: int, in_bfloat16: bool, first_step: int = 0
    ) -> tuple[Optimizer, LambdaLR]:
        if self.algorithm:
            optimizer = self._build_algorithm(self.algorithm, module)
        else:
            optimizer = self._build_muon_adamw(module, in_bfloat16)
        return optimizer, LambdaLR(
            optimizer, lambda step: self.compute_lr_factor(first_step + step, total_steps)
        )

    def _build_algorithm(self, algorithm: Callable[..., Optimizer], module: nn.Module) -> Optimizer:
        """Pass each shared setting that `algorithm` accepts and does not set itself."""
        accepted = inspect.signature(algorithm).parameters.keys() - getattr(algorithm, "keywords", {}).keys()
        return algorithm(
            module.parameters(), **self.model_dump(include=accepted & {"lr", "weight_decay", "betas"})
        )

    def _build_muon_adamw(self, module: nn.Module, in_bfloat16: bool) -> Optimizer:
        layers = module.modules() if self.muon_lr else ()
        matrices = [layer.weight for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)]
        muon_parameters = set(matrices)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in module.parameters() if p not in muon_parameters]}
        ]
        if matrices:
            groups.append({"params": matrices, "lr": self.muon_lr, "muon": True})
        optimizer = MuonAdamW(groups, self.lr, self.betas, weight_decay=self.weight_decay, fused=True)
        optimizer.in_bfloat16 = in_bfloat16
        return optimizer
