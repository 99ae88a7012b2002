"""The settings under `protocol`, and the methods that they make a run compare."""

import itertools
from typing import Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from truejepa.data.manifest import Sha256
from truejepa.errors import ConfigError
from truejepa.frozen_model import FrozenModel
from truejepa.report import CENTRAL, LOCAL_ONLY, MODEL, NAIVE_FEDAVG, format_noise_run_name

MAX_PARTICIPANTS = 128

Control = Literal["naive_fedavg", "local_only", "central"]


class ProbeSettings(FrozenModel):
    source: str | None = Field(default=None, min_length=1)
    landmarks: int = Field(ge=2, le=2**16)
    sha256: Sha256 | None = None


class Anchor(FrozenModel):
    weight: NonNegativeFloat
    per_step: PositiveInt
    targets: Literal["current", "initial"]
    first_round: PositiveInt


class Outer(FrozenModel):
    """The server's optimiser. With the defaults, it is plain averaging."""

    lr: PositiveFloat = 1
    momentum: float = Field(default=0, ge=0, lt=1)


class Noise(FrozenModel):
    clip: PositiveFloat | None
    levels: tuple[PositiveFloat, ...] = Field(max_length=32)


class Method(NamedTuple):
    """One way to use the same participants, data and steps."""

    name: str
    is_anchored: bool = False
    pins_heads: bool = False
    outer: Outer = Outer()
    noise_level: float = 0
    rate: float = 1
    """A factor on the local learning rates."""

    @property
    def is_federated(self) -> bool:
        return self.name not in (LOCAL_ONLY, CENTRAL)


class FederationSettings(FrozenModel):
    participants: int | None = Field(default=None, ge=2, le=MAX_PARTICIPANTS)
    rounds: int = Field(ge=1, le=10_000)
    threads: PositiveInt
    probe: ProbeSettings
    anchor: Anchor
    pin_heads: bool
    outer: Outer
    noise: Noise
    controls: tuple[Control, ...]
    rates: dict[Control, PositiveFloat]

    @property
    def methods(self) -> list[Method]:
        model = Method(MODEL, self.anchor.weight > 0, self.pin_heads, self.outer)
        noised = {format_noise_run_name(level): level for level in sorted(self.noise.levels)}
        controls = [name for name in (NAIVE_FEDAVG, LOCAL_ONLY, CENTRAL) if name in self.controls]
        rates: dict[str, float] = {str(name): rate for name, rate in self.rates.items()}
        return [
            model,
            *(model._replace(name=name, noise_level=level) for name, level in noised.items()),
            *(Method(name, rate=rates.get(name, 1)) for name in controls),
        ]

    def split_steps_into_rounds(self, total: int) -> list[range]:
        if total < self.rounds:
            raise ConfigError(
                f"trainer.max_steps={total} is each participant's total, too few for protocol.rounds="
                f"{self.rounds}. Raise the first or lower the second."
            )
        edges = [total * index // self.rounds for index in range(self.rounds + 1)]
        return [range(*ends) for ends in itertools.pairwise(edges)]
