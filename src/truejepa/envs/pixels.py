"""Any registered Gymnasium env, seen through its pixels: `gym://CartPole-v1?repeat=2`."""

import hashlib
import inspect
import marshal
import re
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Self
from urllib.parse import urlencode

import gymnasium
import numpy as np
import yaml
from gymnasium.spaces import Box, Dict, Discrete, flatdim
from PIL import Image
from pydantic import Field, model_validator

from truejepa.envs.lockstep import LockstepEnv
from truejepa.envs.task import FIRST_TRAINING_SEED, LiveTask
from truejepa.episode import MAX_EPISODES, MAX_IMAGE_SIZE, ActionSpec, DataSpec, StreamSpec
from truejepa.errors import ConfigError, build_missing_extra_error

# By how its ids begin: the module that registers a family, and the extra that installs it.
FAMILIES = {
    ("MiniGrid-", "BabyAI-"): ("minigrid", "gymnasium"),
    ("CartPole-", "Pendulum-", "Acrobot-", "MountainCar"): ("pygame", "gymnasium"),
    ("Vizdoom",): ("vizdoom.gymnasium_wrapper", "vizdoom"),
}
# A smaller array of bytes, such as MiniGrid's 7×7 grid of symbols, is no picture.
SMALLEST_PICTURE = 16
RENDER, OWN_KEYS = "render", "env."
# A URI may come from a stranger's checkpoint, and some envs run the program that an argument names.
OUTSIDE_KEY = re.compile(r"(path|file|dir|directory|folder|args|command|module)s?$", re.IGNORECASE)
PLAIN_VALUE = re.compile(r"[\w.,+\[\] -]*")


class GymTask(LiveTask):
    """Keys that start with `env.` go to `gymnasium.make`, with their values read as YAML."""

    address: ClassVar[str] = "gym://"
    largest_batch: ClassVar[int] = 20
    """An episode may be a process of its own."""

    id: str = Field(min_length=1)
    image_size: int = Field(default=48, ge=4, le=MAX_IMAGE_SIZE)
    repeat: int = Field(default=1, ge=1, le=1000, description="steps of the env for each action")
    max_steps: int = Field(default=1000, ge=1, le=100_000, description="actions in an episode")
    reward_scale: float = Field(default=1, gt=0, le=1e6)
    pixels: str = Field(default="auto", description="auto, render, or a key of the observation")
    env: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_env_arguments(self) -> Self:
        for key, value in self.env.items():
            if OUTSIDE_KEY.search(key) or not PLAIN_VALUE.fullmatch(value):
                raise ValueError(
                    f"env.{key} may name a file or a command, which a URI must not; "
                    "register an env with that argument, and name its module in env_modules"
                )
        return self

    @classmethod
    def matches_address(cls, address: str) -> bool:
        return address.startswith(cls.address)

    @classmethod
    def _parse_fields(cls, address: str, query: dict[str, str]) -> dict[str, Any]:
        own = {
            key.removeprefix(OWN_KEYS): query.pop(key) for key in sorted(query) if key.startswith(OWN_KEYS)
        }
        return {"id": address.removeprefix(cls.address), "env": own, **query}

    @property
    def uri(self) -> str:
        own = {OWN_KEYS + key: value for key, value in self.env.items()}
        return f"{self.address}{self.id}?{urlencode(self.model_dump(exclude={'id', 'env'}) | own)}"

    @property
    def name(self) -> str:
        return self.id

    def build_env(self, render_mode: str | None = None) -> "PixelEnv":
        return PixelEnv(self.varied(f"env.render_mode={render_mode}") if render_mode else self)

    def build_vector_env(self, episode_count: int) -> "PixelVectorEnv":
        return PixelVectorEnv(episode_count, self)

    def derive_episode_seed(self, seed: int) -> int:
        # Its episodes take successive seeds, so neighbouring values of `seed` would share nearly all of them.
        return seed * (MAX_EPISODES + 1) % (FIRST_TRAINING_SEED // 2)


class PixelEnv(gymnasium.Wrapper):
    """Observations are float32 `(1, 3, H, W)`, as swipe-dot's are. The env's own are `info["native"]`."""

    def __init__(self, task: GymTask) -> None:
        super().__init__(_make_gym_env(task))
        self.task, self._key = task, _find_image_key(self.env, task)
        self.action_spec = _build_action_spec(self.env.action_space, task.id)
        self.observation_space = Box(0, 1, (1, 3, task.image_size, task.image_size), np.float32)
        if self.action_spec.discrete:
            self.action_space = Discrete(self.action_spec.dim)
        else:
            self.action_space = Box(*np.array([self.action_spec.low, self.action_spec.high], np.float32))

    @property
    def data_spec(self) -> DataSpec:
        """Where the pixels are rendered and the env observes a vector, that vector is the true state."""
        native, size = self.env.observation_space, self.task.image_size
        is_state = self._key == RENDER and isinstance(native, Box) and len(native.shape) == 1
        return DataSpec(
            streams={"view": StreamSpec(kind="camera", shape=(3, size, size))},
            action=self.action_spec,
            state_axes=tuple(f"observation_{axis}" for axis in range(flatdim(native) if is_state else 0)),
            has_reward=True,
            env=self.task.uri,
        )

    def fingerprint(self) -> str:
        """Changes with the env's code or registration, after which its cached episodes are stale."""
        kind = type(self.unwrapped)
        file = Path(getattr(inspect.getmodule(kind), "__file__", None) or "")
        # A class of a notebook has no file.
        methods = [method.__code__ for _, method in inspect.getmembers(kind, inspect.isfunction)]
        code = file.read_bytes() if file.is_file() else marshal.dumps(methods)
        registered = repr(self.env.spec)
        return hashlib.sha256(code + re.sub(r" at 0x\w+", "", registered).encode()).hexdigest()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        native, info = self.env.reset(seed=seed, options=options)
        self._steps, self._seen = 0, self._picture(native)
        return self._seen, {**info, "native": native}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        space: Any = self.env.action_space
        if self.action_spec.discrete:
            action = int(space.start + action)
        else:
            action = np.reshape(action, space.shape).astype(space.dtype).clip(space.low, space.high)
        total = 0.0
        for _ in range(self.task.repeat):
            native, reward, terminated, truncated, info = self.env.step(action)
            total += self.task.reward_scale * float(reward)
            if terminated or truncated:
                break
        self._steps, picture = self._steps + 1, self._picture(native)
        # ViZDoom has no picture of an episode that is over.
        if picture.any() or not (terminated or truncated):
            self._seen = picture
        # It also calls one that ran out of time terminated. Elsewhere both may be true.
        terminated = bool(terminated and not (truncated and "vizdoom" in type(self.unwrapped).__module__))
        truncated = bool(truncated or (self._steps >= self.task.max_steps and not terminated))
        return self._seen, total, terminated, truncated, {**info, "native": native}

    def _picture(self, native: Any) -> np.ndarray:
        try:
            frame = np.squeeze(
                np.asarray(
                    self.env.render() if self._key == RENDER else native[self._key] if self._key else native
                )
            )
        except NotImplementedError:
            frame = np.array(None)
        if frame.dtype != np.uint8 or frame.ndim not in (2, 3):
            raise ConfigError(
                f"{self.task.id} has no pixels: its {self._key or 'observation'} gives {frame.dtype} "
                f"{frame.shape}. Make that a uint8 image (H, W, 3)."
            )
        frame = frame.transpose(1, 2, 0) if frame.ndim == 3 and len(frame) == 3 else frame
        image = Image.fromarray(frame).resize((self.task.image_size,) * 2, Image.Resampling.BOX)
        return np.asarray(image.convert("RGB")).transpose(2, 0, 1)[None] / np.float32(255)


class PixelVectorEnv(LockstepEnv):
    def __init__(self, num_envs: int, task: GymTask) -> None:
        self.envs = [PixelEnv(task) for _ in range(num_envs)]
        super().__init__(num_envs, self.envs[0].observation_space, self.envs[0].action_space)
        self._has_state = bool(self.envs[0].data_spec.state_axes)

    def start(self, seed: int | None) -> tuple[np.ndarray, dict]:
        started = [env.reset(seed=None if seed is None else seed + i) for i, env in enumerate(self.envs)]
        self._seen = np.stack([picture for picture, _ in started])
        self._native = [info["native"] for _, info in started]
        self._terminated, self._truncated = np.zeros((2, self.num_envs), bool)
        return self._seen.copy(), {"native": list(self._native)}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        rewards = np.zeros(self.num_envs)
        for i in np.flatnonzero(~(self._terminated | self._truncated)):
            self._seen[i], rewards[i], self._terminated[i], self._truncated[i], info = self.envs[i].step(
                actions[i]
            )
            self._native[i] = info["native"]
        ended = self._terminated.copy(), self._truncated.copy()
        return self._seen.copy(), rewards, *ended, {"native": list(self._native)}

    def state(self) -> np.ndarray | None:
        return np.array(self._native, np.float32) if self._has_state else None

    def outcomes(self) -> dict[str, np.ndarray]:
        return {}

    def close_extras(self, **_: Any) -> None:
        for env in self.envs:
            env.close()


def _make_gym_env(task: GymTask) -> gymnasium.Env:
    if ":" in task.id:
        # A URI may come from a stranger's checkpoint, and Gymnasium would import what it names.
        module, _, name = task.id.partition(":")
        raise ConfigError(f"A URI imports nothing. Use gym://{name}, and set env_modules=[{module}].")
    for prefixes, (module, extra) in FAMILIES.items():
        if task.id.startswith(prefixes):
            try:
                import_module(module)
            except ImportError:
                raise build_missing_extra_error(task.id, extra) from None
    try:
        own: dict[str, Any] = {key: yaml.safe_load(value) for key, value in task.env.items()}
        env = gymnasium.make(task.id, **own)
        if _find_image_key(env, task) == RENDER:
            env.close()
            own["render_mode"] = "rgb_array"
            env = gymnasium.make(task.id, **own)
        return env
    except gymnasium.error.UnregisteredEnv as error:
        raise ConfigError(f"{error} For an env of your own, name its module: env_modules=[NAME].") from error
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise ConfigError(f"{task.id} needs a package that is missing. Install it: {error}") from error
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"Gymnasium cannot make {task.id}: {error!r}. Check the keys of its URI."
        ) from error


def _find_image_key(env: gymnasium.Env, task: GymTask) -> str | None:
    """`RENDER`, a key of the observation, or None for the observation itself."""
    space = env.observation_space
    parts: dict[Any, Any] = dict(space.spaces) if isinstance(space, Dict) else {None: space}
    # Colour comes first, since a depth map is a picture too.
    choices = sorted((k for k in parts if _is_image(parts[k])), key=lambda k: 3 not in parts[k].shape)
    choices += [RENDER] * ("rgb_array" in env.metadata.get("render_modes", ()))
    if not choices:
        raise ConfigError(
            f"{task.id} has no pixels: it observes no uint8 image (H, W, 3), and has no render mode "
            "rgb_array. Give it one of the two, or choose another env."
        )
    if task.pixels != "auto" and task.pixels not in choices:
        named = ", ".join(["auto", *filter(None, choices)])
        raise ConfigError(f"{task.id} has no pixels={task.pixels}. Choose from {named}.")
    return choices[0] if task.pixels == "auto" else task.pixels


def _is_image(space: gymnasium.Space) -> bool:
    if not isinstance(space, Box) or space.dtype != np.uint8:
        return False
    sides = [size for size in space.shape if size >= SMALLEST_PICTURE]
    return len(sides) == 2 and space.shape in ((*sides,), (*sides, 1), (*sides, 3), (1, *sides), (3, *sides))


def _build_action_spec(space: gymnasium.Space, name: str) -> ActionSpec:
    if isinstance(space, Discrete):
        return ActionSpec(dim=int(space.n), embodiment=name, discrete=True)
    if isinstance(space, Box) and space.dtype.kind == "f" and space.is_bounded():
        low, high = (tuple(bound.ravel().tolist()) for bound in (space.low, space.high))
        return ActionSpec(dim=len(low), embodiment=name, low=low, high=high)
    raise ConfigError(
        f"{name} has the action space {space}, and only Discrete or a bounded Box of floats can be planned. "
        "Register it with a wrapper that offers one of those, and name its module in env_modules."
    )
