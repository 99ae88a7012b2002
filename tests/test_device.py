"""The path that a GPU takes. `make gpu-check` runs these, and without a GPU they are skipped."""

import warnings

import pytest
import torch
from fault_injection import FaultController
from support import CHECKPOINT, SMALL_BENCHMARK, SMALL_FEDERATION, assert_same_weights, read_report
from test_fused_step import QUICK_EVALUATORS, RECIPES, assert_equivalent_runs

from truejepa.cuda_graphs import CudaGraph
from truejepa.data import device_loading
from truejepa.data.simulated.swipe_dot import SwipeDotSource
from truejepa.models.architecture import Architecture
from truejepa.models.world_model import WorldModel
from truejepa.planning.agent import Agent
from truejepa.planning.planners import CEM, ICEM, MPPI
from truejepa.training.module import WorldModelModule

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.spawns_ranks,
]

ON_GPU = "trainer.accelerator=cuda"
FAST_PATH = ON_GPU, "trainer.cuda_graph=true", "data.device_resident=true", "planner.cuda_graph=true"
# The planner stays eager, so that every replay is a training step.
QUICK_RUN = *FAST_PATH, *QUICK_EVALUATORS, "planner.cuda_graph=false"
FLOAT32 = *QUICK_RUN, "trainer.precision=32-true", "trainer.max_steps=6"
CENTRAL_RECIPES = [name for name in RECIPES if name not in ("gym", "federated")]


@pytest.fixture
def replays(monkeypatch):
    """One entry for each replay of a CUDA graph."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(id(graph)) or replay(graph)
    )
    return graphs


def test_a_graph_reads_new_inputs_and_keeps_earlier_outputs():
    graph, inputs = CudaGraph(), [torch.full((3,), float(value), device="cuda") for value in range(4)]
    outputs = [graph.run(lambda parts: parts["x"] ** 2, {"x": x, "absent": None}) for x in inputs]
    assert [output.tolist() for output in outputs] == [[value**2] * 3 for value in range(4)]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_replayed_step_gives_the_eager_weights(recipe, replays, cli, tmp_path):
    eager = cli.train(tmp_path / "eager", *RECIPES[recipe], *FLOAT32, "trainer.cuda_graph=false")
    assert not replays
    replayed = cli.train(tmp_path / "replayed", *RECIPES[recipe], *FLOAT32)
    assert len(replays) >= 5
    assert_equivalent_runs(replayed, eager, tolerance=1e-4)


def test_the_defaults_replay_both_steps_and_plans(replays, cli, tmp_path):
    cli.train(tmp_path, ON_GPU, *QUICK_EVALUATORS)
    # Every step but the first of 12, and at least one planning call.
    assert len(replays) > 11


def test_a_compiled_step_gives_the_eager_weights(cli, tmp_path):
    eager = cli.train(tmp_path / "eager", *RECIPES["tactile"], *FLOAT32, "trainer.cuda_graph=false")
    compiled = cli.train(tmp_path / "compiled", *RECIPES["tactile"], *FLOAT32, "trainer.compile=true")
    assert_equivalent_runs(compiled, eager, tolerance=5e-4)


@pytest.mark.parametrize("cuda_graph", [True, False])
@pytest.mark.parametrize("recipe", CENTRAL_RECIPES)
def test_a_step_never_waits_for_the_gpu(recipe, cuda_graph, cli, tmp_path, monkeypatch):
    def set_debug_mode(module, *_):
        # Nothing is logged or validated from the start of step 4 to that of step 7.
        torch.cuda.set_sync_debug_mode("error" if 4 <= module.global_step < 7 else "default")

    monkeypatch.setattr(WorldModelModule, "on_train_batch_start", set_debug_mode)
    overrides = f"trainer.cuda_graph={cuda_graph}", "trainer.log_every_n_steps=4"
    try:
        run = cli.train(tmp_path, *RECIPES[recipe], *QUICK_RUN, *overrides)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert read_report(run).training.device == torch.cuda.get_device_name()


@pytest.mark.parametrize(
    ("recipe", "compiles"), [*((name, False) for name in CENTRAL_RECIPES), ("default", True)]
)
def test_a_replayed_run_resumes_bit_for_bit(recipe, compiles, cli, tmp_path, monkeypatch):
    def fail_at_step_six(module, *_):
        if module.global_step == 6:
            raise OSError("power failure")

    overrides = *RECIPES[recipe], *QUICK_RUN, f"trainer.compile={compiles}"
    with monkeypatch.context() as patch:
        patch.setattr(WorldModelModule, "on_train_batch_start", fail_at_step_six)
        with pytest.raises(SystemExit):
            cli.train(tmp_path / "resumed", *overrides)
    assert_same_weights(
        cli.train(tmp_path / "resumed", *overrides), cli.train(tmp_path / "whole", *overrides)
    )


def test_a_run_moves_between_a_gpu_and_a_cpu(cli, tmp_path):
    overrides = *RECIPES["tactile"], *QUICK_EVALUATORS
    run = cli.train(tmp_path, *overrides, *FAST_PATH, "trainer.max_steps=4")
    for max_steps, device_overrides in (8, ["trainer.accelerator=cpu"]), (12, FAST_PATH):
        longer = f"ckpt_path={run}", f"trainer.max_steps={max_steps}", *device_overrides
        assert read_report(cli.train(run, *overrides, *longer)).training.steps == max_steps


def test_resident_and_streamed_frames_give_the_same_weights(cli, tmp_path, monkeypatch):
    overrides = *RECIPES["tactile"], *QUICK_RUN
    expected = cli.train(tmp_path / "plain", *overrides, "data.device_resident=false")
    assert_same_weights(cli.train(tmp_path / "resident", *overrides), expected)
    monkeypatch.setattr(device_loading, "MAX_RESIDENT_FRACTION", 0)
    assert_same_weights(cli.train(tmp_path / "streamed", *overrides), expected)


def test_a_term_that_is_not_capturable_is_never_replayed(replays, cli, tmp_path, capfd):
    cli.train(tmp_path / "run", *QUICK_RUN, *FaultController(tmp_path).overrides)
    assert "loss.fault_injection is not capturable" in capfd.readouterr().err
    assert not replays


@pytest.mark.parametrize("cuda_graph", [True, False])
@pytest.mark.parametrize("recipe", ["tactile", "distance"])
def test_one_nccl_rank_trains_as_a_single_process_does(recipe, cuda_graph, cli, tmp_path):
    overrides = *RECIPES[recipe], *FLOAT32, f"trainer.cuda_graph={cuda_graph}"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*AccumulateGrad")
        distributed = cli.train(tmp_path / "ddp", *overrides, "trainer.strategy=ddp")
    assert_equivalent_runs(distributed, cli.train(tmp_path / "single", *overrides), tolerance=1e-5)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("cuda_graph", [True, False])
def test_two_gpus_agree_with_one(cuda_graph, cli, tmp_path):
    one, two = (
        cli.train(
            tmp_path / str(count), *FLOAT32, f"trainer.cuda_graph={cuda_graph}", f"trainer.devices={count}"
        )
        for count in (1, 2)
    )
    assert_equivalent_runs(one, two, tolerance=1e-3)


@pytest.mark.parametrize("recipe", ["default", "tactile"])
def test_a_gpu_scores_a_checkpoint_as_a_cpu_does(recipe, cli, tmp_path):
    run, evaluators = (
        cli.train(tmp_path / "run", *RECIPES[recipe], ON_GPU),
        "evaluator=[latents,rollout,contact]",
    )
    on_gpu, on_cpu = (
        read_report(
            cli.eval(
                tmp_path / name, f"ckpt_path={run / CHECKPOINT}", f"trainer.accelerator={name}", evaluators
            )
        )
        for name in ("cuda", "cpu")
    )
    assert on_gpu.verdict.status == on_cpu.verdict.status
    for name, record in on_cpu.metrics.items():
        # A barely trained model predicts nearly equal energies, whose ranks rounding reorders. On a CPU,
        # weights that differ in their last bit move this metric by up to 8e-4, and no other by 1e-5.
        tolerance = 5e-3 if name == "contact_spearman" else 1e-3
        assert on_gpu.metrics[name].value == pytest.approx(record.value, abs=tolerance, rel=1e-3), name


@pytest.mark.parametrize("planner", [CEM, ICEM, MPPI])
def test_a_replayed_planner_gives_the_eager_plans(planner, replays):
    torch.manual_seed(0)
    model = WorldModel(SwipeDotSource().spec, Architecture()).cuda()
    torch.nn.init.normal_(model.predictor.change[-1].weight, std=0.1)
    agent, generator = Agent(model, planner(cuda_graph=True)), torch.Generator("cuda").manual_seed(0)
    guess, running = torch.zeros(5, 4, 2, device="cuda"), torch.arange(5, device="cuda")
    with torch.inference_mode():
        for context, goal in torch.randn(4, 2, 5, 1, 1, 128, device="cuda"):
            inputs = context, guess[:, :0], goal
            expected = planner().plan(
                lambda plans, inputs=inputs: agent.compute_costs(*inputs, plans), guess, generator
            )
            torch.testing.assert_close(agent.compute_plan(*inputs, guess, running), expected)
    assert len(replays) == 3


@pytest.mark.parametrize(
    "protocol",
    [SMALL_FEDERATION, SMALL_BENCHMARK, [*RECIPES["gym"], "protocol.rounds=2", "protocol.episodes=3"]],
    ids=["federated", "benchmark", "online"],
)
def test_each_protocol_runs_on_a_gpu(protocol, cli, tmp_path):
    report = read_report(cli.train(tmp_path, *protocol, *FAST_PATH))
    assert report.training.device == report.provenance.device == torch.cuda.get_device_name()
