"""The interface of a live environment, used by collection, planning and scoring."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import gymnasium
import numpy as np

from truejepa.envs.lockstep import LockstepEnv
from truejepa.envs.uri import UriParams

# Scored episodes have seeds below this and training episodes have seeds above, all within any env's range.
FIRST_TRAINING_SEED = 2**30

Outcomes = dict[str, np.ndarray]
"""A row for each episode: `return`, `steps`, and what the env itself reports, such as `success`."""


class EpisodeValues(NamedTuple):
    """One metric's value for each episode, and its definition for the report."""

    values: np.ndarray
    notes: str


@dataclass(frozen=True)
class Returns:
    """The return of each episode under each policy."""

    by_policy: dict[str, np.ndarray]


class LiveTask(UriParams):
    """An env and its settings. The defaults describe one that has rewards and no goal."""

    largest_batch: ClassVar[int]
    has_goal: ClassVar[bool] = False
    """Whether `info` holds a `goal_observation`, and the outcomes hold `success`."""

    if TYPE_CHECKING:
        # Each subclass declares the field itself, since the order of fields is part of its URI.
        image_size: int

    @property
    @abstractmethod
    def name(self) -> str:
        """The group of its episodes in `samples.csv`."""

    @abstractmethod
    def build_env(self, render_mode: str | None = None) -> gymnasium.Env: ...

    @abstractmethod
    def build_vector_env(self, episode_count: int) -> LockstepEnv: ...

    def with_report_settings(
        self, goal_tolerance: float | None = None, goal_steps: int | None = None
    ) -> Self:
        """The task as reports score it. The arguments override the defaults of a goal-reaching task."""
        return self

    def derive_episode_seed(self, seed: int) -> int:
        """The first batch's seed. An env whose episodes take successive seeds spaces them out here."""
        return seed

    def compute_episode_metrics(self, outcomes: Outcomes) -> dict[str, EpisodeValues]:
        notes = f"The sum of an episode's rewards in {self.name}."
        return {"return": EpisodeValues(outcomes["return"], notes)}

    def build_exhibit(self, outcomes_by_policy: Mapping[str, Outcomes]) -> object:
        """What the report draws of the same episodes under each policy."""
        return Returns({name: outcomes["return"] for name, outcomes in outcomes_by_policy.items()})
