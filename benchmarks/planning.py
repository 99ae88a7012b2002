"""`make bench`: one CEM call for a batch of episodes, beside stable-worldmodel's on the same model.

Both planners run in one process on one PyTorch, and the peer's costs come from the very same module.
"""

import contextlib
import io
import time
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import peer
import torch
from common import print_table
from gymnasium.spaces import Box

from truejepa.data.simulated.swipe_dot import SwipeDotSource
from truejepa.metrics.skill import latent_distance
from truejepa.models.architecture import Architecture
from truejepa.models.layers import has_bfloat16
from truejepa.models.world_model import WorldModel
from truejepa.planning.agent import Agent
from truejepa.planning.planners import CEM
from truejepa.training.hardware import choose_device, configure_malloc

DEVICE = choose_device("auto")
EPISODES, REPEATS = 100, 5
LEWM_BUDGET = {"horizon": 5, "samples": 300, "iterations": 30, "elites": 30}
BUDGETS = {
    "The default": {"horizon": 4, "samples": 64, "iterations": 3, "elites": 8},
    "The peer's samples": {"horizon": 5, "samples": 300, "iterations": 5, "elites": 30},
}
PEER_BATCHES = 1, 4, 16, EPISODES


def fastest(calls: dict[object, Callable[[], object]], repeats: int) -> dict[object, float]:
    """Milliseconds. The calls take turns, so that a slow spell of the machine hits them alike."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(repeats):
        for name, call in calls.items():
            with contextlib.redirect_stdout(io.StringIO()):
                started = time.perf_counter()
                call()
                torch.get_device_module(DEVICE).synchronize()
                best[name] = min(best[name], 1000 * (time.perf_counter() - started))
    return best


def measure(
    budget: dict[str, int],
    bfloat16: bool,
    peer_batch_sizes: Sequence[int] = PEER_BATCHES,
    repeats: int = REPEATS,
) -> dict[object, float]:
    from stable_worldmodel.solver import CEMSolver

    model = WorldModel(SwipeDotSource().spec, Architecture()).eval().to(DEVICE)
    agent = Agent(model, planner := CEM(**budget, bfloat16=bfloat16))
    now, goal = torch.randn(2, EPISODES, 1, 1, model.architecture.latent_dim, device=DEVICE)
    guess, running = (
        torch.zeros(EPISODES, planner.horizon, 2, device=DEVICE),
        torch.arange(EPISODES, device=DEVICE),
    )

    def peer_cost(info: dict[str, torch.Tensor], plans: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, agent.in_bfloat16):
            predicted = model.rollout(info["now"].flatten(0, 1), plans.flatten(0, 1), planner.horizon)
        return latent_distance(predicted, info["goal"].flatten(0, 1)).sum(dim=1).view(plans.shape[:2])

    def theirs(batch_size: int) -> Callable[[], object]:
        costs = SimpleNamespace(get_cost=peer_cost)
        solver = CEMSolver(
            costs, batch_size, planner.samples, 0.7, planner.iterations, planner.elites, DEVICE
        )
        shape = SimpleNamespace(horizon=planner.horizon, action_block=1)
        solver.configure(action_space=Box(-1, 1, (EPISODES, 2)), n_envs=EPISODES, config=shape)
        return lambda: solver.solve({"now": now, "goal": goal})

    def ours() -> object:
        return agent.compute_plan(now, guess[:, :0], goal, guess, running)

    layers = [layer for layer in model.predictor.modules() if isinstance(layer, torch.nn.Linear)]
    rows = [torch.randn(EPISODES * planner.samples, layer.in_features, device=DEVICE) for layer in layers]

    def products() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, agent.in_bfloat16):
            for _ in range(planner.iterations * planner.horizon):
                for layer, inputs in zip(layers, rows, strict=True):
                    layer(inputs)

    with torch.inference_mode():
        calls = {"ours": ours, "products": products} | {size: theirs(size) for size in peer_batch_sizes}
        return fastest(calls, repeats)


def measure_on_gpu() -> Iterator[object]:
    """A case of gpu.py: milliseconds at LeWM's budget, by precision."""
    measure(BUDGETS["The default"], bfloat16=True, peer_batch_sizes=[EPISODES])
    yield None
    # One episode at a time takes the peer seconds, so it is timed once.
    yield {
        precision: measure(LEWM_BUDGET, precision == "bfloat16", [1], repeats=1)
        | measure(LEWM_BUDGET, precision == "bfloat16", [EPISODES // 2, EPISODES])
        for precision in ("float32", "bfloat16")
    }


def compared() -> list[list[object]]:
    configure_malloc()
    rows = []
    for name, budget in BUDGETS.items():
        for precision in ["float32", "bfloat16"] if has_bfloat16(DEVICE) else ["float32"]:
            took = measure(budget, precision == "bfloat16")
            ours, products = took.pop("ours"), took.pop("products")
            best = min(took, key=took.__getitem__)
            ratios = (f"{took[size]:.0f} ({took[size] / ours:.2f}×)" for size in (1, best))
            rows.append([name, precision, f"{ours:.0f}", *ratios, best, f"{products:.0f}"])
    return rows


if __name__ == "__main__":
    header = [
        "Budget",
        "Costs in",
        "truejepa",
        "Peer as shipped",
        "Peer at its best",
        "Its best `batch_size`",
        "Matrix products alone",
    ]
    print_table(
        f"Milliseconds to plan one step of {EPISODES} episodes", header, peer.call("planning.compared")
    )
