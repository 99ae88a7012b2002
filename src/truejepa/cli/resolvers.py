"""OmegaConf resolvers that let an experiment depend on its data."""

from typing import Any

from omegaconf import DictConfig

from truejepa.data.sources import preview_source
from truejepa.errors import TrueJepaError


def select_if_camera_actions(if_true: Any, if_false: Any, *, _root_: DictConfig) -> Any:
    """`if_true` if `data.source` has a camera and actions but no tactile stream, and otherwise `if_false`."""
    try:
        spec = preview_source(str(_root_.data.source)).spec
    except TrueJepaError:
        # Loading the source reports this error, without the interpolation details that OmegaConf would add.
        return if_false
    return if_true if spec.images and spec.action and not spec.tactile else if_false
