"""A world model as a policy: model-predictive control from images alone."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truejepa.cuda_graphs import CudaGraph
from truejepa.errors import ConfigError
from truejepa.metrics.skill import latent_distance
from truejepa.models.heads import RewardHead
from truejepa.models.latent_model import EvaluableModel
from truejepa.models.layers import has_bfloat16
from truejepa.models.world_model import WorldModel
from truejepa.planning.planners import CEM, ICEM, MPPI, Planner

# Tokens per rollout call: enough to keep the matrix products efficient, and a bound on memory.
TOKENS_PER_CHUNK = {"cpu": 2**12, "cuda": 2**15}


def get_planning_error(model: EvaluableModel) -> str | None:
    """The reason why `model` cannot plan in its data's live env, or None if it can."""
    action = model.spec.action
    if not model.history:
        return "The model has no predictor."
    if action is None or not (action.discrete or (action.low and action.high)):
        return "The data has no actions with known bounds."
    if model.spec.has_reward and not isinstance(model.head, RewardHead):
        return "The env shows no goal image, and the model has no reward head. Train with head=reward."
    return None


class Agent:
    """A policy for a batch of episodes, which replans at every step.

    With a reward head it maximizes the return. Otherwise a plan's cost is the distance to the goal image,
    summed over its steps. An all-zero frame is a missing observation, replaced by the model's prediction.
    """

    _plan: Tensor
    _actions: Tensor

    def __init__(
        self,
        model: EvaluableModel,
        planner: Planner = CEM(),  # noqa: B008 (immutable)
        *,
        stride: int = 1,
        seed: int = 0,
        context: int | None = None,
        exploration: float = 0,
        uses_head: bool = True,
    ) -> None:
        """One step of the model spans `stride` steps of the env, as it did in training.

        `context` limits the number of past observations. `exploration` is the probability of a random action.
        """
        if reason := get_planning_error(model):
            raise ConfigError(f"This model cannot act. {reason}")
        action, self.head = model.spec.action, model.head if uses_head else None
        assert action
        self.model, self.planner, self.stride, self.is_discrete = model, planner, stride, action.discrete
        self.context = min(context or model.history, model.history)
        self.exploration, self.in_bfloat16 = exploration, planner.bfloat16 and has_bfloat16(model.device)
        self.bounds = torch.tensor([action.low or (), action.high or ()], device=model.device)
        self.generator = torch.Generator(model.device).manual_seed(seed)
        # A subclass may keep Python state, which a replay would silently skip.
        is_capturable = type(planner) in (CEM, ICEM, MPPI) and type(model) is WorldModel
        self._replays_plans = planner.cuda_graph and is_capturable and model.device.type == "cuda"
        self._graphs: dict[torch.Size, CudaGraph] = {}

    @torch.inference_mode()
    def __call__(self, observations: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        if info["step"] == 0:
            self._reset_episodes(len(observations))
        self._set_goals(info.get("goal_observation"))
        running = torch.as_tensor(info["running"], device=self.model.device).nonzero()[:, 0]
        self._observe(observations, running)
        plan = self.compute_plan(*self._get_recent_history(slice(None)), self._goal, self._plan, running)
        consumed_steps = int((info["step"] + 1) % self.stride == 0)
        self._plan = torch.cat([plan[:, consumed_steps:], torch.zeros_like(plan[:, :consumed_steps])], dim=1)
        actions = self._to_actions(self._add_exploration(plan[:, :1]))
        self._actions = torch.cat([self._actions, actions], dim=1)[:, -self.context * self.stride :]
        return (actions[:, 0].argmax(dim=-1) if self.is_discrete else actions[:, 0]).cpu().numpy()

    def compute_plan(
        self,
        context: Tensor,
        past_actions: Tensor,
        goal: Tensor | None,
        initial_plan: Tensor,
        running: Tensor,
    ) -> Tensor:
        """Improve on `initial_plan` `(B, T, A)`. Only the rows listed in `running` are meaningful."""
        token_count = len(initial_plan) * self.planner.samples * context.shape[2]
        # Kernel launches dominate a small call. A large one gains more by leaving out finished episodes.
        if self._replays_plans and token_count <= TOKENS_PER_CHUNK["cuda"]:
            graph = self._graphs.setdefault(context.shape, CudaGraph(self.generator))
            return graph.run(self._plan_all_episodes, context, past_actions, goal, initial_plan)
        context, past_actions, goal = (
            context[running],
            past_actions[running],
            None if goal is None else goal[running],
        )

        def compute_running_costs(plans: Tensor) -> Tensor:
            # Finished episodes still draw plans, so that no episode's draws depend on another's length.
            costs = self.compute_costs(context, past_actions, goal, plans[running])
            return costs.new_zeros(plans.shape[:2]).index_copy_(0, running, costs)

        return self.planner.plan(compute_running_costs, initial_plan, self.generator)

    def compute_costs(
        self, context: Tensor, past_actions: Tensor, goal: Tensor | None, plans: Tensor
    ) -> Tensor:
        """The costs `(B, K)` of `plans` `(B, K, T, A)`, given the latents `context` and `past_actions`."""
        size = max(1, TOKENS_PER_CHUNK[plans.device.type] // (plans.shape[1] * context.shape[2]))
        with torch.autocast(plans.device.type, torch.bfloat16, self.in_bfloat16):
            costs = [
                self._compute_cost(
                    context[rows], past_actions[rows], None if goal is None else goal[rows], plans[rows]
                )
                for rows in (slice(first, first + size) for first in range(0, len(plans), size))
            ]
        return torch.cat(costs)

    @torch.inference_mode()
    def goal_energy(self, observations: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        """`(B,)`: the mean squared latent distance from each observation to its goal."""
        return (
            latent_distance(self.encode(observations), self.encode(info["goal_observation"]))[:, 0]
            .cpu()
            .numpy()
        )

    def encode(self, frames: np.ndarray | Tensor) -> Tensor:
        """The latent `(B, 1, N, D)` of the last of `frames` `(B, T, 3, H, W)`."""
        tokens = self.model.encode(
            {"view": torch.as_tensor(frames, device=self.model.device)}, last_only=True
        )
        return self.model.to_latents(tokens)

    def _plan_all_episodes(
        self, context: Tensor, past_actions: Tensor, goal: Tensor | None, initial_plan: Tensor
    ) -> Tensor:
        return self.planner.plan(
            partial(self.compute_costs, context, past_actions, goal), initial_plan, self.generator
        )

    def _compute_cost(
        self, context: Tensor, past_actions: Tensor, goal: Tensor | None, plans: Tensor
    ) -> Tensor:
        model, shape, future = self.model, plans.shape[:2], self._to_actions(plans)
        context, past_actions = (
            values.repeat_interleave(shape[1], dim=0) for values in (context, past_actions)
        )
        predicted = model.rollout(
            context, torch.cat([past_actions, future.flatten(0, 1)], dim=1), future.shape[2]
        )
        if self.head is None:
            assert goal is not None
            distances = latent_distance(predicted.unflatten(0, shape).flatten(1, 2), goal)
            return distances.view(*shape, -1).sum(dim=-1)
        assert isinstance(model, WorldModel)
        actions = model.standardize_actions(future)
        if isinstance(self.head, RewardHead):
            latents = torch.cat([context[:, -1:], predicted], dim=1)
            return -self.head.compute_expected_return(latents, actions.flatten(0, 1)).view(shape)
        assert goal is not None
        return self.head.compute_cost(predicted.unflatten(0, shape), actions, goal)

    def _reset_episodes(self, episodes: int) -> None:
        # A graph holds the addresses of the weights, which may have moved since the last episodes.
        self._graphs.clear()
        self._frames: list[Tensor] = []
        self._latents: list[Tensor] = []
        self._plan = self.bounds.new_zeros(episodes, self.planner.horizon, self.model.action_dim)
        self._actions = self._plan[:, :0]
        self._goal_image: np.ndarray | None = None
        self._goal: Tensor | None = None

    def _set_goals(self, image: np.ndarray | None) -> None:
        if isinstance(self.head, RewardHead):
            return
        if image is None:
            raise ConfigError(
                "This env shows no goal, so the model needs a reward head. Train with head=reward."
            )
        if image is not self._goal_image:
            self._goal_image, self._goal = image, self.encode(image)

    def _observe(self, observations: np.ndarray, running: Tensor) -> None:
        frames = torch.as_tensor(observations, device=self.model.device)
        self._frames = [*self._frames, frames][-self.model.architecture.num_frames :]
        is_missing = ~frames[running].flatten(1).any(dim=1) & (len(self._latents) >= self.stride)
        latents = self._latents[-1].clone() if self._latents else None
        if len(observed_rows := running[~is_missing]):
            encoded = self.encode(torch.cat([frames[observed_rows] for frames in self._frames], dim=1))
            latents = encoded if latents is None else latents.index_copy_(0, observed_rows, encoded)
        assert latents is not None
        if len(missing_rows := running[is_missing]):
            latents[missing_rows] = self.model.rollout(
                *self._get_recent_history(missing_rows, steps_ago=1), 1
            )
        self._latents = [*self._latents, latents][-self.context * self.stride :]

    def _get_recent_history(self, rows: Tensor | slice, steps_ago: int = 0) -> tuple[Tensor, Tensor]:
        """The model's context as it was `steps_ago`, and the mean actions from its start until now."""
        newest = -self.stride if steps_ago else -1
        latents = self._latents[newest :: -self.stride][: self.context][::-1]
        steps = len(latents) - 1 + steps_ago
        past_actions = self._actions[rows, self._actions.shape[1] - steps * self.stride :]
        return torch.cat(latents, dim=1)[rows], past_actions.unflatten(1, (steps, self.stride)).mean(dim=2)

    def _add_exploration(self, plans: Tensor) -> Tensor:
        if not self.exploration:
            return plans
        rand = partial(torch.rand, generator=self.generator, device=plans.device)
        random = 2 * rand(plans.shape) - 1
        return torch.where(rand(len(plans), 1, 1) < self.exploration, random, plans)

    def _to_actions(self, plans: Tensor) -> Tensor:
        """A discrete action is the argmax of a plan's values, so one planner serves both action spaces."""
        if self.is_discrete:
            return F.one_hot(plans.argmax(dim=-1), self.model.action_dim).to(plans.dtype)
        return self.bounds[0].lerp(self.bounds[1], (plans + 1) / 2)
