"""Gymnasium environments, batched underneath."""

import gymnasium

SWIPE_DOT, GRASP = "truejepa/SwipeDot-v0", "truejepa/Grasp-v0"

for name, prefix in (SWIPE_DOT, "truejepa.envs.swipe_dot:SwipeDot"), (GRASP, "truejepa.envs.grasp.env:Grasp"):
    gymnasium.register(name, entry_point=f"{prefix}Env", vector_entry_point=f"{prefix}VectorEnv")


def make_env(uri: str, render_mode: str | None = None) -> gymnasium.Env:
    """The live env at a URI such as `kinematic://swipe-dot?distractors=3` or `gym://CartPole-v1`."""
    from truejepa.envs.grasp.env import GraspTask
    from truejepa.envs.play import LIVE_TASKS
    from truejepa.envs.uri import parse_uri

    return parse_uri(uri, *LIVE_TASKS, GraspTask).build_env(render_mode)
