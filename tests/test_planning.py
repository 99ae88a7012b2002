import numpy as np
import pytest
import torch
from cuda_graph_emulation import EmulatedGraph, emulate_cuda_graphs

from truejepa.cuda_graphs import CudaGraph
from truejepa.data.simulated.swipe_dot import SwipeDotSource
from truejepa.episode import ActionSpec
from truejepa.evaluation.base import EvaluationContext, EvaluationResults
from truejepa.evaluation.closed_loop import ClosedLoopEvaluator
from truejepa.models.architecture import Architecture
from truejepa.models.world_model import WorldModel
from truejepa.planning.agent import Agent
from truejepa.planning.planners import CEM, ICEM, MPPI
from truejepa.report import MODEL, RANDOM_ACTIONS

PLANNERS = [CEM, ICEM, MPPI]


class Oracle(WorldModel):
    """Its latent is the brightest pixel's position, and its predictor is the true physics."""

    def __init__(self, spec, **shape):
        super().__init__(spec, Architecture(**shape))
        self.calls = []

    def encode(self, streams, last_only):
        green = streams["view"][:, -1:, 1]
        peak = torch.stack([green.amax(dim=-2).argmax(dim=-1), green.amax(dim=-1).argmax(dim=-1)], dim=-1)
        return (peak / 47).unsqueeze(2)

    def predict(self, tokens, actions, last_only):
        self.calls.append((tokens, actions))
        return (tokens + 0.12 * actions.unsqueeze(2)).clamp(0, 1)[:, -1:]


@pytest.mark.parametrize("planner", PLANNERS)
def test_each_episode_finds_its_own_best_plan_within_bounds(planner):
    best = torch.tensor([[[0.5], [-0.2]], [[-0.7], [0.1]], [[3.0], [0.0]]])

    def cost(plans):
        assert plans.abs().max() <= 1
        return (plans - best[:, None]).square().sum(dim=(2, 3))

    planner = planner(horizon=2, samples=512, iterations=8)
    plan = planner.plan(cost, torch.zeros(3, 2, 1), torch.Generator().manual_seed(0))
    torch.testing.assert_close(plan, best.clamp(-1, 1), atol=0.1, rtol=0)


@pytest.mark.parametrize("planner", PLANNERS)
def test_a_replay_of_a_recorded_call_gives_the_eager_plans(planner, monkeypatch):
    torch.manual_seed(0)
    model = WorldModel(SwipeDotSource().spec, Architecture(latent_dim=8)).requires_grad_(False)
    torch.nn.init.normal_(model.predictor.change[-1].weight, std=0.1)
    eager, replayed, graph = Agent(model, planner()), Agent(model, planner()), CudaGraph()
    emulate_cuda_graphs(monkeypatch)
    for context, goal in torch.randn(4, 2, 5, 1, 1, 8):
        guess = torch.rand(5, 4, 2)
        inputs = context, guess[:, :0], goal, guess
        expected = eager.compute_plan(*inputs, running=torch.arange(5))
        torch.testing.assert_close(graph.run(replayed._plan_all_episodes, *inputs), expected)
    assert EmulatedGraph.replay_count == 3


def test_icem_noise_has_unit_variance_and_is_smooth():
    noise = ICEM(samples=4000).noise(torch.zeros(1, 16, 1), torch.Generator().manual_seed(0))[0, :, :, 0]
    torch.testing.assert_close(noise.std(dim=0), torch.ones(16), atol=0.05, rtol=0)
    assert (noise[:, 1:] * noise[:, :-1]).mean() > 0.6


@pytest.mark.parametrize("planner", PLANNERS)
def test_a_true_model_reaches_goals_that_random_actions_miss(planner):
    source, results = SwipeDotSource(distractors=3), EvaluationResults()
    model = Oracle(source.spec)
    ClosedLoopEvaluator(planner=planner(), episodes=40).evaluate(
        EvaluationContext(model, model, 1, source, [], [], [], False), results
    )
    assert results.get_value(MODEL, "success_rate") == 1
    assert results.get_value(RANDOM_ACTIONS, "success_rate") < 0.25
    [paths] = results.exhibits
    assert (paths.positions[MODEL][:, 0] == paths.positions[RANDOM_ACTIONS][:, 0]).all()


def dots(columns):
    """A frame `(1, 1, 3, 48, 48)` with a line at each column, or a black one for None."""
    return [np.broadcast_to(np.arange(48) == column, (1, 1, 3, 48, 48)).astype("f") for column in columns]


def act(agent, frames):
    info = {"running": [True], "goal_observation": frames[0]}
    return torch.as_tensor(np.concatenate([agent(f, info | {"step": i}) for i, f in enumerate(frames)]))


@pytest.mark.parametrize(("context", "columns"), [(None, [1, 3, 5]), (2, [3, 5])])
def test_history_is_spaced_as_in_training(context, columns):
    spec = SwipeDotSource().spec
    spec = spec.model_copy(update={"action": ActionSpec(dim=2, low=(0, 0), high=(4, 4))})
    model = Oracle(spec, predictor={"kind": "transformer", "history": 3})
    taken = act(Agent(model, CEM(horizon=1), stride=2, context=context), dots(range(6)))
    latents, actions = model.calls[-1]
    assert (47 * latents[0, :, 0, 0]).tolist() == pytest.approx(columns)
    torch.testing.assert_close(actions[0, :-1], taken[columns[0] : 5].view(-1, 2, 2).mean(dim=1))
    assert 0 <= taken.min() <= taken.max() <= 4


@pytest.mark.parametrize("stride", [1, 2])
def test_in_the_dark_the_agent_goes_by_its_own_predictions(stride):
    model = Oracle(SwipeDotSource().spec)
    taken = act(Agent(model, CEM(horizon=1), stride=stride), dots([20, 30, 24, *[None] * 4]))
    believed = model.calls[-1][0][0, 0, 0, 0].item()
    assert believed == pytest.approx(24 / 47 + 0.12 * taken[2:6, 0].sum().item() / stride, abs=1e-6)


@pytest.mark.parametrize("kind", ["mlp", "transformer"])
def test_a_predictor_reads_its_history_and_no_future(kind):
    torch.manual_seed(0)
    model = WorldModel(SwipeDotSource().spec, Architecture(predictor={"kind": kind, "history": 3}))
    for parameter in model.predictor.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    tokens, actions = torch.randn(2, 3, 9, 128), torch.randn(2, 3, 2)
    every = model.predict(tokens, actions)
    for steps in 1, 2, 3:
        last = model.predict(tokens[:, :steps], actions[:, :steps], last_only=True)
        torch.testing.assert_close(last[:, 0], every[:, steps - 1])
    tokens[:, 0] += torch.randn(128)
    assert (model.predict(tokens, actions) - every)[:, -1].abs().max() > 1e-3
