"""Swipe-dot as several sites record it, each through a camera of its own."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from truejepa.data.simulated.swipe_dot import SwipeDotSource
from truejepa.envs.swipe_dot import rotate_hues
from truejepa.episode import Episode


class SwipeDotSitesSource(SwipeDotSource):
    """Episodes are assigned to sites round-robin. Only the images differ, and site 0's are unchanged."""

    address: ClassVar[str] = "synthetic-dynamic://swipe-dot-sites"

    sites: int = Field(default=8, ge=1, le=1000)
    hues: float = Field(default=360, ge=0, le=360, description="the sites' range of hues, in degrees")
    mounts: int = Field(default=4, ge=1, le=4, description="ways to mount a camera, a quarter turn apart")

    def iterate_episodes(self) -> Iterator[Episode]:
        for index, episode in enumerate(super().iterate_episodes()):
            site = index % self.sites
            view = self.transform_for_site(site, episode.streams["view"][:])
            yield replace(episode, group=f"site_{site}", streams={"view": view})

    def transform_for_site(self, site: int, frames: np.ndarray) -> np.ndarray:
        """Apply the site's hue shift and rotation to uint8 `(T, 3, H, W)`."""
        stored = rotate_hues(frames, self.hues * site / self.sites)
        return np.rot90(stored, site % self.mounts, axes=(2, 3))
