"""Gymnasium envs of a user's own, each small enough to reason about."""

import gymnasium
import numpy as np
from gymnasium import spaces

CELLS, SIDE = 5, 20


class Corridor(gymnasium.Env):
    """Five cells. Stepping off the right end pays `prize` and ends the episode. Any other step costs 1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, render_mode=None, sees="picture", actions="discrete", prize=10):
        self.render_mode, self.sees, self.prize = render_mode, sees, prize
        colour, grey = (spaces.Box(0, 255, (SIDE, SIDE, channels), np.uint8) for channels in (3, 1))
        self.observation_space = {
            "picture": colour,
            "grey": grey,
            "planes": spaces.Box(0, 255, (3, SIDE, SIDE), np.uint8),
            "both": spaces.Dict(depth=grey, screen=colour),
            "cell": spaces.Box(0, CELLS, (1,)),
        }[sees]
        self.action_space = {
            "discrete": spaces.Discrete(3, start=-1),
            "box": spaces.Box(-1, 3, (1, 1)),
            "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
            "buttons": spaces.MultiBinary(2),
        }[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(CELLS - 1))
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.cell = max(0, self.cell + int(np.sign(np.sum(action))))
        is_out = self.cell == CELLS
        return self.observe(), self.prize if is_out else -1, is_out, False, {}

    def render(self):
        picture = np.zeros((SIDE, SIDE, 3), np.uint8)
        picture[:, 4 * self.cell : 4 * self.cell + 4] = 255, 128, 0
        return picture

    def observe(self):
        colour = self.render()
        parts = {"picture": colour, "grey": colour[..., 1:2], "cell": np.array([self.cell], np.float32)}
        parts["planes"] = colour.transpose(2, 0, 1)
        return (parts | {"both": {"depth": parts["grey"], "screen": colour}})[self.sees]


class Blind(Corridor):
    metadata = {"render_modes": []}  # noqa: RUF012


gymnasium.register("Corridor-v0", Corridor, max_episode_steps=12)
gymnasium.register("Blind-v0", Blind, kwargs={"sees": "cell"})
