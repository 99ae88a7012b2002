"""Swipe-dot: a dot on the unit square that moves as it is told, among optional distractors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from pydantic import Field, model_validator
from scipy.spatial.transform import Rotation

from truejepa.envs import SWIPE_DOT, wall
from truejepa.envs.lockstep import LockstepEnv, SingleEnv, to_uint8
from truejepa.envs.task import EpisodeValues, LiveTask, Outcomes
from truejepa.envs.uri import UriParams
from truejepa.episode import MAX_IMAGE_SIZE, ActionSpec

ACTION_SPEC = ActionSpec(
    dim=2, axes=("x", "y"), embodiment="swipe-dot-2dof", units=("u", "u"), low=(-1, -1), high=(1, 1)
)
REPORTED_TOLERANCE, REPORTED_STEPS = 0.05, 20
SPL_NOTES = "Success weighted by the true shortest path over the path taken."
WALL_BRIGHTNESS = 0.25
# Of full speed. A goal that wanders is slower than the dot, which can therefore keep up.
GOAL_SPEED = 0.7
# Colours mix in whole multiples of 1/256, which float32 adds exactly. So all processors store the same bytes.
FIXED_POINT = 256


def rotate_hues(frames: np.ndarray, degrees: float) -> np.ndarray:
    """uint8 `(B, 3, H, W)` with its hues turned."""
    about_grey = np.full(3, degrees / np.sqrt(3))
    mix = np.rint(FIXED_POINT * Rotation.from_rotvec(about_grey, degrees=True).as_matrix()) / FIXED_POINT
    coloured = mix.astype(np.float32) @ frames.reshape(len(frames), 3, -1).astype(np.float32)
    return coloured.clip(0, 255).round().astype(np.uint8).reshape(frames.shape)


class SwipeDotWorld(UriParams):
    """The physics and the look, shared by stored data and the live env."""

    image_size: int = Field(default=48, ge=4, le=MAX_IMAGE_SIZE)
    step_scale: float = Field(default=0.12, gt=0, le=1)
    sigma: float = Field(default=0.055, ge=0.001, le=1)
    distractors: int = Field(default=0, ge=0, le=64)
    wall: bool = False
    inertia: float = Field(default=0, ge=0, lt=1, description="the share of each move that goes on")
    turn: float = Field(default=0, ge=-360, le=360, description="degrees between an action and its move")
    hue: float = Field(default=0, ge=-360, le=360, description="degrees by which all colours are turned")

    def move(self, positions: np.ndarray, actions: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, ...]:
        """The new positions `(B, 2)`, and the distances covered. `before` is the positions a step ago."""
        if self.turn:
            turned = (actions[:, 0] + 1j * actions[:, 1].astype(float)) * np.exp(1j * np.radians(self.turn))
            actions = np.stack([turned.real, turned.imag], axis=1).astype(np.float32)
        pushed = positions + np.float32(self.step_scale) * actions
        ends = np.clip(pushed + np.float32(self.inertia) * (positions - before), 0, 1)
        bends, ends = wall.deflect_moves(positions, ends) if self.wall else (ends, ends)
        return ends, np.linalg.norm(bends - positions, axis=1) + np.linalg.norm(ends - bends, axis=1)

    def render(self, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Positions `(B, 2)` to float32 images `(B, 3, H, W)`, each with new distractors from `rng`."""
        agent = self._render_dots(positions)
        clutter = np.zeros_like(agent)
        for distractor in rng.uniform(size=(len(positions), self.distractors, 2)).swapaxes(0, 1):
            np.maximum(clutter, self._render_dots(distractor), out=clutter)
        brightest = np.maximum(agent, clutter)
        green = 0.35 + 0.65 * agent - 0.35 * clutter * (1 - agent)
        images = np.stack([brightest, green, 1 - 0.55 * brightest], axis=1)
        if self.wall:
            centres = np.stack(np.meshgrid(*[np.linspace(0, 1, self.image_size)] * 2), axis=-1)
            images[..., wall.is_inside(centres)] = WALL_BRIGHTNESS
        return rotate_hues(to_uint8(images), self.hue) / np.float32(255) if self.hue else images

    def _render_dots(self, centres: np.ndarray) -> np.ndarray:
        # A Gaussian is the product of two profiles. They are worked out in float64, since
        # float32 exponentials differ between processors and would change the stored bytes.
        offsets = np.linspace(0, 1, self.image_size) - centres[..., None]
        profiles = np.exp(-(offsets**2) / (2 * self.sigma**2))
        # Without the cut, the far tails multiply to denormal numbers, which are slow.
        x, y = np.where(profiles < 1e-15, 0, profiles).astype(np.float32).swapaxes(0, 1)
        return y[:, :, None] * x[:, None, :]


@dataclass(frozen=True)
class Paths:
    """True positions `(episodes, steps + 1, 2)` under each policy, from the same starts to the same goals."""

    positions: dict[str, np.ndarray]
    goals: np.ndarray
    tolerance: float
    has_wall: bool = False
    title: str = "Planned paths"


class SwipeDotTask(SwipeDotWorld, LiveTask):
    """Reach a goal. With `anywhere`, start and goal are uniform over the square, or over opposite rooms.

    Under inertia the dot must be at the goal on two steps in a row. With a `blackout`, it starts on a
    goal that wanders, sees one frame and then so many black ones, and must be at the goal in the end.
    """

    address: ClassVar[str] = "kinematic://swipe-dot"
    largest_batch: ClassVar[int] = 1024
    has_goal: ClassVar[bool] = True

    anywhere: bool = False
    tolerance: float = Field(default=0.08, gt=0, le=1)
    max_steps: int = Field(default=20, ge=1, le=100_000)
    blackout: int | None = Field(default=None, ge=0, le=100_000)

    @model_validator(mode="after")
    def _check_tolerance(self) -> Self:
        if self.wall and self.tolerance > wall.LEFT / 2:
            raise ValueError(f"behind a wall, tolerance must not pass {wall.LEFT / 2}")
        return self

    @property
    def name(self) -> str:
        return "swipe-dot"

    def build_env(self, render_mode: str | None = None) -> gymnasium.Env:
        return gymnasium.make(SWIPE_DOT, render_mode=render_mode, **self.model_dump()).unwrapped

    def build_vector_env(self, episode_count: int) -> "SwipeDotVectorEnv":
        return SwipeDotVectorEnv(episode_count, **self.model_dump())

    def as_reported(self, goal_tolerance: float | None = None, goal_steps: int | None = None) -> Self:
        return self.changed(
            anywhere=True,
            tolerance=goal_tolerance or REPORTED_TOLERANCE,
            max_steps=goal_steps or REPORTED_STEPS,
        )

    def compute_episode_metrics(self, outcomes: Outcomes) -> dict[str, EpisodeValues]:
        # Imported here so that the env alone does not load PyTorch.
        from truejepa.metrics.agent import spl

        when = f"in {self.max_steps} steps"
        if self.blackout is not None:
            when = f"after {self.blackout} steps without observations"
        notes = f"Fraction of episodes that get within {self.tolerance} of the true goal {when}."
        metrics = {"success_rate": EpisodeValues(outcomes["success"], notes)}
        if self.wall and "shortest_path" in outcomes:
            weighted = spl(outcomes["success"], outcomes["shortest_path"], outcomes["path_length"])
            metrics["spl"] = EpisodeValues(weighted, SPL_NOTES)
        return metrics

    def build_exhibit(self, outcomes_by_policy: Mapping[str, Outcomes]) -> Paths:
        positions = {name: outcomes["states"] for name, outcomes in outcomes_by_policy.items()}
        goals = next(iter(outcomes_by_policy.values()))["goal"]
        return Paths(positions, goals, self.tolerance, self.wall)


class SwipeDotVectorEnv(LockstepEnv):
    def __init__(self, num_envs: int, **task: Any) -> None:
        self.task = SwipeDotTask(**task)
        size = self.task.image_size
        super().__init__(num_envs, Box(0, 1, (1, 3, size, size)), Box(-1, 1, (2,)))

    def start(self, seed: int | None) -> tuple[np.ndarray, dict[str, Any]]:
        if self.task.anywhere:
            starts, goals = self.np_random.uniform(size=(self.num_envs, 2, 2)).swapaxes(0, 1)
            if self.task.wall:
                starts, goals = wall.place_in_opposite_rooms(starts, goals, self.task.tolerance)
        else:
            starts = self.np_random.uniform(0.12, 0.42, (self.num_envs, 2))
            goals = np.full_like(starts, 0.82)
        self._starts = self._before = self._positions = starts.astype(np.float32)
        self.goals, self._covered, self._steps = goals.astype(np.float32), np.zeros(self.num_envs), 0
        if self.task.blackout is not None:
            self.goals = self._goals_before = self._starts
            return self._observe(self._positions), self._wander()
        return self._observe(self._positions), {"goal_observation": self._observe(self.goals)}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        actions, is_over = np.clip(np.asarray(actions, np.float32), -1, 1), self.succeeded()
        moved, covered = self.task.move(self._positions, actions, self._before)
        self._before, self._positions = self._positions, np.where(is_over[:, None], self._positions, moved)
        self._covered += np.where(is_over, 0, covered)
        self._steps += 1
        succeeded, blackout = self.succeeded(), self.task.blackout
        truncated = ~succeeded & (self._steps >= (self.task.max_steps if blackout is None else blackout + 1))
        ending = succeeded.astype(np.float32), succeeded, truncated
        if self._steps <= (blackout or 0):
            return np.zeros(self.observation_space.shape or (), np.float32), *ending, self._wander()
        return self._observe(self._positions), *ending, {}

    def state(self) -> np.ndarray:
        return self._positions.copy()

    def succeeded(self) -> np.ndarray:
        here, before = (
            np.linalg.norm(positions - self.goals, axis=-1) < self.task.tolerance
            for positions in (self._positions, self._before)
        )
        if self.task.blackout is not None:
            return here & (self._steps > self.task.blackout)
        return here & before if self.task.inertia else here

    def outcomes(self) -> dict[str, np.ndarray]:
        """What only the true state tells of each episode so far. A goal that wanders has no shortest path."""
        outcomes = {"success": self.succeeded().astype(float), "goal": self.goals}
        if self.task.blackout is None:
            straight = np.linalg.norm(self.goals - self._starts, axis=-1)
            to_centre = wall.compute_shortest_paths(self._starts, self.goals) if self.task.wall else straight
            shortest = np.maximum(to_centre - self.task.tolerance, 0)
            outcomes |= {"path_length": self._covered.copy(), "shortest_path": shortest}
        return outcomes

    def _wander(self) -> dict[str, np.ndarray]:
        actions = self.np_random.uniform(-GOAL_SPEED, GOAL_SPEED, self.goals.shape).astype(np.float32)
        moved, _ = self.task.move(self.goals, actions, self._goals_before)
        self._goals_before, self.goals = self.goals, moved
        return {"goal_observation": self._observe(self.goals)}

    def _observe(self, positions: np.ndarray) -> np.ndarray:
        return self.task.render(positions, self.np_random)[:, None]


class SwipeDotEnv(SingleEnv):
    """The reward is 1 on reaching the goal, which ends the episode."""

    batched = SwipeDotVectorEnv

    def picture(self, observation: np.ndarray) -> np.ndarray:
        return observation[0]

    def succeeded(self) -> bool:
        return self.batch.succeeded().item()
