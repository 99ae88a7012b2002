"""Small data sets for `verdicts.py`: sound ones, and ones with a deliberate fault."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from truejepa.data.shard_writer import write_shards
from truejepa.envs.lockstep import to_uint8
from truejepa.envs.swipe_dot import SwipeDotWorld
from truejepa.episode import ActionSpec, DataSpec, Episode, StreamSpec

EPISODE_COUNT, STEP_COUNT = 160, 24
CLUTTERED = SwipeDotWorld(image_size=16, sigma=0.08, distractors=2)
PLAIN = SwipeDotWorld(image_size=16, sigma=0.15)
Rng = np.random.Generator


@dataclass(frozen=True)
class Dataset:
    """Arrays of shape `(episodes, frames or steps, ...)`."""

    streams: dict[str, np.ndarray]
    actions: np.ndarray | None
    state: np.ndarray
    state_axes: tuple[str, ...]

    @property
    def spec(self) -> DataSpec:
        return DataSpec(
            streams={
                name: StreamSpec(kind="camera" if values.ndim == 5 else "vector", shape=values.shape[2:])
                for name, values in self.streams.items()
            },
            action=None if self.actions is None else ActionSpec(dim=self.actions.shape[2]),
            state_axes=self.state_axes,
        )

    def __len__(self) -> int:
        return len(self.state)

    def iterate_episodes(self) -> Iterator[Episode]:
        for index in range(len(self)):
            streams = {name: values[index] for name, values in self.streams.items()}
            actions = None if self.actions is None else self.actions[index].astype(np.float32)
            yield Episode(f"episode_{index}", "all", streams, actions, self.state[index].astype(np.float32))

    def add_axes(self, values: np.ndarray, *names: str) -> "Dataset":
        values = np.broadcast_to(values, (*self.state.shape[:2], len(names)))
        return replace(self, state=np.dstack([self.state, values]), state_axes=(*self.state_axes, *names))


def render_frames(positions: np.ndarray, rng: Rng, world: SwipeDotWorld = CLUTTERED) -> np.ndarray:
    frames = to_uint8(world.render(positions.reshape(-1, 2), rng))
    return frames.reshape(*positions.shape[:2], *frames.shape[1:])


def draw_actions(rng: Rng, action_dim: int) -> np.ndarray:
    return rng.uniform(-1, 1, (EPISODE_COUNT, STEP_COUNT, action_dim))


def integrate_positions(starts: np.ndarray, actions: np.ndarray) -> np.ndarray:
    positions = [starts]
    for step in range(STEP_COUNT):
        positions.append(CLUTTERED.move(positions[-1], actions[:, step], positions[-1])[0])
    return np.stack(positions, axis=1)


def build_dot(rng: Rng, world: SwipeDotWorld = CLUTTERED) -> Dataset:
    actions = draw_actions(rng, 2)
    positions = integrate_positions(rng.uniform(0.15, 0.85, (EPISODE_COUNT, 2)), actions)
    return Dataset({"view": render_frames(positions, rng, world)}, actions, positions, ("x", "y"))


def build_two_dots(rng: Rng) -> Dataset:
    """Two dots side by side, each with its own two actions. Only the right one has distractors."""
    left, right = build_dot(rng, CLUTTERED.model_copy(update={"distractors": 0})), build_dot(rng)
    return Dataset(
        {"view": np.concatenate([left.streams["view"], right.streams["view"]], axis=-1)},
        np.dstack([left.actions, right.actions]),
        np.dstack([left.state, right.state]),
        ("left_x", "left_y", "right_x", "right_y"),
    )


def build_scripted_dot(rng: Rng) -> Dataset:
    """Every episode crosses the square at about the same pace, so the time predicts most of the state."""
    actions = 0.22 + 0.5 * draw_actions(rng, 2)
    positions = integrate_positions(rng.uniform(0.1, 0.25, (EPISODE_COUNT, 2)), actions)
    return Dataset({"view": render_frames(positions, rng)}, actions, positions, ("x", "y"))


def build_dial(rng: Rng) -> Dataset:
    """The action turns a dot on a circle. The state is its angle, which wraps at 2π."""
    actions = draw_actions(rng, 1)
    turns = np.concatenate([rng.uniform(0, 2 * np.pi, (EPISODE_COUNT, 1, 1)), 0.5 * actions], axis=1)
    angles = turns.cumsum(axis=1) % (2 * np.pi)
    positions = 0.5 + 0.35 * np.dstack([np.cos(angles), np.sin(angles)])
    return Dataset({"view": render_frames(positions, rng)}, actions, angles, ("angle",))


def build_quaternion_dial(rng: Rng) -> Dataset:
    """The dial's rotation about a tilted axis, as a quaternion whose sign is random in each frame."""
    dial = build_dial(rng)
    quaternions = np.dstack([np.sin(dial.state / 2) * np.array([2, 3, 6]) / 7, np.cos(dial.state / 2)])
    signs = rng.choice([-1, 1], dial.state.shape)
    return replace(dial, state=signs * quaternions, state_axes=("qx", "qy", "qz", "qw"))


def build_vortex(rng: Rng) -> Dataset:
    """No actions. The dot circles the centre at a speed that depends on its radius, which is not linear."""
    radii = rng.uniform(0.15, 0.45, (EPISODE_COUNT, 1))
    angles = rng.uniform(0, 2 * np.pi, (EPISODE_COUNT, 1)) + 3 * (radii - 0.3) * np.arange(STEP_COUNT + 1)
    positions = 0.5 + radii[..., None] * np.dstack([np.cos(angles), np.sin(angles)])
    world = CLUTTERED.model_copy(update={"distractors": 0, "sigma": 0.05})
    return Dataset({"view": render_frames(positions, rng, world)}, None, positions, ("x", "y"))


def build_hidden_target(rng: Rng) -> Dataset:
    """Two more state axes hold a target that is not drawn."""
    return build_dot(rng).add_axes(rng.random((EPISODE_COUNT, 1, 2)), "target_x", "target_y")


def build_idle_joints(rng: Rng) -> Dataset:
    """One more axis is constant, and another holds only sensor noise."""
    noise = rng.spawn(1)[0].normal(0, 1e-4, (EPISODE_COUNT, STEP_COUNT + 1, 1))
    return build_dot(rng).add_axes(np.array(0.3), "locked").add_axes(0.5 + noise, "idle")


def build_shuffled_labels(rng: Rng) -> Dataset:
    dot = build_dot(rng)
    return replace(dot, state=rng.permutation(dot.state))


def build_shuffled_actions(rng: Rng) -> Dataset:
    dot = build_dot(rng)
    return replace(dot, actions=rng.permutation(dot.actions))


def build_late_actions(rng: Rng) -> Dataset:
    """Each action is logged one step late."""
    dot = build_dot(rng)
    return replace(dot, actions=np.roll(dot.actions, 1, axis=1))


def build_state_in_input(rng: Rng, stream: str = "proprio", scale: float = 1, offset: float = 0) -> Dataset:
    """The images are noise, and the vector stream `stream` is `scale` × state + `offset`."""
    dot = build_dot(rng)
    noise = rng.integers(256, size=dot.streams["view"].shape, dtype=np.uint8)
    return replace(dot, streams={"view": noise, stream: np.float32(scale * dot.state + offset)})


def build_partial_state_in_input(rng: Rng) -> Dataset:
    """The images show the dot, and a vector stream also gives its x."""
    dot = build_dot(rng)
    return replace(dot, streams=dot.streams | {"proprio": np.float32(dot.state[..., :1])})


# With one seed, all data sets that start from `build_dot(rng)` have the same frames, and so the same split.
BUILDERS: dict[str, Callable[[Rng], Dataset]] = {
    "dot": build_dot,
    "plain_dot": lambda rng: build_dot(rng, PLAIN),
    "two_dots": build_two_dots,
    "scripted_dot": build_scripted_dot,
    "dial": build_dial,
    "quaternion_dial": build_quaternion_dial,
    "vortex": build_vortex,
    "hidden_target": build_hidden_target,
    "idle_joints": build_idle_joints,
    "shuffled_labels": build_shuffled_labels,
    "shuffled_actions": build_shuffled_actions,
    "late_actions": build_late_actions,
    "state_in_input": build_state_in_input,
    "rescaled_state_in_input": lambda rng: build_state_in_input(rng, "joints_mm", 1000, 250),
    "partial_state_in_input": build_partial_state_in_input,
}


def write_dataset(name: str, seed: int, directory: Path) -> Path:
    """The shards of `BUILDERS[name]` under `directory`. They are written on first use."""
    if not (path := directory / f"{name}_{seed}").exists():
        write_shards(BUILDERS[name](np.random.default_rng(seed)), path)
    return path
