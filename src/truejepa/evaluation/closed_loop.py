"""Closed-loop play in the live env, judged by the env itself, beside random actions."""

import time

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from truejepa.envs.play import EpisodeRunner, Policy, is_live_task, parse_env_uri
from truejepa.envs.swipe_dot import REPORTED_STEPS, REPORTED_TOLERANCE
from truejepa.envs.task import FIRST_TRAINING_SEED, EpisodeValues, LiveTask, Outcomes
from truejepa.errors import ConfigError
from truejepa.evaluation.base import EvaluationContext, EvaluationResults, Evaluator, measured, row_name
from truejepa.metrics import EpisodeMean, SuccessRate
from truejepa.models.world_model import WorldModel
from truejepa.planning.agent import Agent, get_planning_error
from truejepa.planning.planners import Planner
from truejepa.report import MODEL, RANDOM_ACTIONS, Record, Sample, Scores

PATHS_DRAWN = 12
NO_LIVE_ENV = "The data has no live env with a goal."
GOAL_ENERGY_NOTES = "Final mean squared latent distance to the goal. A collapsed encoder scores best here."


class ClosedLoopEvaluator(Evaluator):
    """`seed` draws the episodes, so all runs meet the same ones. `steps` and `tolerance` are swipe-dot's."""

    planner: Planner
    episodes: PositiveInt = 100
    steps: PositiveInt = REPORTED_STEPS
    tolerance: PositiveFloat = REPORTED_TOLERANCE
    seed: int = Field(default=0, ge=0, lt=FIRST_TRAINING_SEED // 2)

    def evaluate(self, context: EvaluationContext, results: EvaluationResults) -> None:
        uri = context.shards.spec.env or ""
        task = parse_env_uri(uri) if is_live_task(uri) else None
        if reason := get_planning_error(context.model) if task else NO_LIVE_ENV:
            for name in ["return"] if task and not task.has_goal else ["success_rate", "goal_energy"]:
                results.add(MODEL, name, Record(value=None, notes=reason))
            return
        assert task
        task = task.as_reported(self.tolerance, self.steps)
        agent = Agent(context.model, self.planner, stride=context.stride, seed=self.seed)
        energy = agent.goal_energy if task.has_goal else None
        outcomes = _run_with_random_control(agent, task, self.episodes, self.seed, results, energy)
        results.exhibits.append(task.build_exhibit(outcomes))


def score_policy(policy: Policy, env: str, episodes: int = 100, seed: int = 0) -> Scores:
    """Any policy's `metrics` in the live env at the URI `env`, with random actions as the control."""
    if isinstance(policy, WorldModel):
        raise ConfigError("A model is no policy. Give truejepa.Agent(model), and its `model.spec.env`.")
    results = EvaluationResults()
    _run_with_random_control(policy, parse_env_uri(env), episodes, seed, results)
    return results.build_scores()


def _run_with_random_control(
    policy: Policy,
    task: LiveTask,
    episodes: int,
    seed: int,
    results: EvaluationResults,
    compute_goal_energy: Policy | None = None,
) -> dict[str, Outcomes]:
    """The outcomes under each policy. `compute_goal_energy` is applied to the last observations."""
    names = [f"{'goal' if task.has_goal else 'play'}_{seed}_{index:04d}" for index in range(episodes)]
    outcomes_by_policy = {}
    with EpisodeRunner(task, episodes) as runner:
        for policy_name, act in (MODEL, policy), (RANDOM_ACTIONS, runner.random_policy(seed + 1)):
            started = time.perf_counter()
            outcomes = runner.play(act, seed, with_states=task.has_goal, ending=compute_goal_energy)
            seconds, metrics = time.perf_counter() - started, task.compute_episode_metrics(outcomes)
            if compute_goal_energy:
                metrics["goal_energy"] = EpisodeValues(outcomes["ending"], GOAL_ENERGY_NOTES)
            for name, (values, notes) in metrics.items():
                metric = SuccessRate(episodes) if name == "success_rate" else EpisodeMean(episodes)
                metric.update(torch.as_tensor(values), torch.arange(episodes))
                record = measured(metric, "supporting", seconds, notes, "it is non-finite")
                results.add(policy_name, name, record)
                results.samples += [
                    Sample(row_name(policy_name, name), episode, episode, task.name, value)
                    for episode, value in zip(names, values.tolist(), strict=True)
                ]
            outcomes_by_policy[policy_name] = outcomes
    return outcomes_by_policy
