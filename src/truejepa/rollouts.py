"""Stores a few of a run's rollouts, so that a comparison can show them without the model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from truejepa.errors import DataError
from truejepa.files import write_atomically
from truejepa.frozen_model import FrozenModel


class Scene(FrozenModel):
    """Identifies a rollout. Runs with equal scenes can be shown side by side."""

    format_version: Literal[1] = 1
    exportable: bool
    episode: str = ""
    streams: tuple[str, ...] = ()
    horizon: int = 0
    """The number of steps after which the model was given a true observation again."""
    rate: float = 0
    tolerance: float = 0


@dataclass(frozen=True)
class StoredRollouts:
    scene: Scene
    arrays: dict[str, np.ndarray]
    """`truth/STREAM` and `predicted/STREAM`, uint8 `(T, H, W, 3)`; `paths` `(B, T, 2)`; `goals` `(B, 2)`."""

    def write(self, path: Path) -> None:
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(arrays, {"scene": self.scene.model_dump_json()}))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safe_open(path, "numpy") as file:
                scene = Scene.model_validate_json(file.metadata()["scene"])
                return cls(scene, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise DataError(f"{path} is damaged, or from a newer truejepa. Delete it, or upgrade.") from error
