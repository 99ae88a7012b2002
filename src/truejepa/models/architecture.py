"""The plain description of a model that a checkpoint stores. Input sizes come from the data's spec."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from truejepa.frozen_model import FrozenModel
from truejepa.redaction import REDACTED_PATH

STEM_STRIDE = 4
BUILT_IN_KIND = "vit"
# The features of the built-in ViT that no other encoder has, each with the override that turns it off.
BUILT_IN_FEATURES = {
    "decoder": "model/decoder=none",
    "tubelet": "model.tubelet=1",
    "camera_stem": "model.camera_stem=0",
    "keypoints": "model.keypoints=0",
    "subtract_reference": "model.subtract_reference=false",
    "white_balance": "model.white_balance=false",
}


class EncoderConfig(FrozenModel):
    """`kind` selects a registered encoder. Every other key is an argument of its constructor."""

    model_config = ConfigDict(extra="allow")
    kind: str = BUILT_IN_KIND

    @model_validator(mode="before")
    @classmethod
    def _resolve_directory(cls, values: Any) -> Any:
        """Make `directory` absolute, so that a checkpoint loads from any working directory."""
        directory = values.get("directory") if isinstance(values, dict) else None
        if not isinstance(directory, str) or directory == REDACTED_PATH:
            return values
        return values | {"directory": str(Path(directory).expanduser().absolute())}


class MlpPredictorConfig(FrozenModel):
    kind: Literal["mlp"] = "mlp"
    history: PositiveInt = 1
    pooled: Literal[True] = True
    depth: PositiveInt = 2
    expansion: PositiveInt = 2


class TransformerPredictorConfig(FrozenModel):
    kind: Literal["transformer"] = "transformer"
    history: PositiveInt = 3
    pooled: bool = False
    depth: PositiveInt = 2


class DecoderConfig(FrozenModel):
    width: PositiveInt = 128
    channels: PositiveInt = 32
    detach: bool = Field(default=False, description="keeps the decoder's gradients from the JEPA")


class RewardHeadConfig(FrozenModel):
    kind: Literal["reward"] = "reward"
    width: PositiveInt = 256
    discount: float = Field(default=0.9, ge=0, lt=1, description="for each step of the model")


class DistanceHeadConfig(FrozenModel):
    kind: Literal["distance"] = "distance"
    width: PositiveInt = 256
    dimensions: PositiveInt = 32
    effort: float = Field(default=0.5, ge=0, lt=1, description="cost of a unit of action norm")


class Architecture(FrozenModel):
    latent_dim: PositiveInt = 128
    depth: PositiveInt = 4
    num_heads: PositiveInt = 4
    patch_size: PositiveInt = 16
    num_frames: PositiveInt = 1
    tubelet: PositiveInt = 1
    encoder: EncoderConfig = EncoderConfig()
    predictor: MlpPredictorConfig | TransformerPredictorConfig = Field(
        default=MlpPredictorConfig(), discriminator="kind"
    )
    decoder: DecoderConfig | None = None
    head: RewardHeadConfig | DistanceHeadConfig | None = Field(default=None, discriminator="kind")
    camera_stem: NonNegativeInt = Field(default=0, description="channels of two convolutions before patches")
    keypoints: NonNegativeInt = Field(default=0, description="the maximum number for each camera")
    subtract_reference: bool = False
    white_balance: bool = False

    @model_validator(mode="after")
    def _check_divisibility(self) -> Self:
        for divisor, dividend in ("num_heads", "latent_dim"), ("tubelet", "num_frames"):
            if getattr(self, dividend) % getattr(self, divisor):
                raise ValueError(
                    f"{divisor}={getattr(self, divisor)} does not divide "
                    f"{dividend}={getattr(self, dividend)}; change one of them"
                )
        if self.camera_stem and self.patch_size % STEM_STRIDE:
            raise ValueError(f"camera_stem needs a patch_size that is a multiple of {STEM_STRIDE}")
        return self

    @model_validator(mode="after")
    def _check_encoder_features(self) -> Self:
        enabled = [
            key for key in BUILT_IN_FEATURES if getattr(self, key) != Architecture.model_fields[key].default
        ]
        if enabled and self.encoder.kind != BUILT_IN_KIND:
            raise ValueError(
                f"encoder.kind={self.encoder.kind} does not support {', '.join(enabled)}; "
                f"set {' '.join(BUILT_IN_FEATURES[key] for key in enabled)}"
            )
        return self
