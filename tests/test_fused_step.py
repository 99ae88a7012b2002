"""What a CUDA graph needs of the step and its data, checked without a GPU."""

import logging

import numpy as np
import pytest
import torch
import toy_envs  # noqa: F401 (registers Corridor-v0)
import yaml
from cuda_graph_emulation import EmulatedGraph, emulate_cuda_graphs
from fault_injection import FaultController
from support import (
    QUICK_EVALUATION,
    SMALL_FEDERATION,
    SMALL_TOUCH,
    assert_same_weights,
    build_random_source,
    stored,
)
from torch.utils._pytree import tree_map_only

from truejepa.data import device_loading
from truejepa.data.datamodule import DataSettings, _StepSampler
from truejepa.data.simulated.swipe_dot import SwipeDotSource
from truejepa.data.windows import Windows, WindowShape
from truejepa.errors import TrainingError
from truejepa.frames import Codec
from truejepa.models.architecture import Architecture
from truejepa.models.checkpoint import Checkpoint
from truejepa.models.world_model import WorldModel
from truejepa.recipe import VARIANT, normalize_config
from truejepa.training import step_setup
from truejepa.training.fused_step import FusedStep
from truejepa.training.module import WorldModelModule

QUICK_EVALUATORS = "evaluator=[closed_loop,contact,lpips,films]", "evaluator.films.episodes=0"
# Float32, so that only the order of additions differs between two implementations.
EXACT = "trainer.precision=32-true", "trainer.max_steps=6", *QUICK_EVALUATORS
ALL_TOUCH_TERMS = "loss.tactile_false_contact_loss_weight=1", "loss.tactile_energy_match_loss_weight=0.5"
RECIPES = {
    "default": ["trainer.gradient_clip_val=0.5"],
    "tactile": [*SMALL_TOUCH, *ALL_TOUCH_TERMS],
    "recordings": ["experiment=recordings"],
    "bench": ["experiment=bench"],
    "distance": ["head=distance"],
    "v_jepa": ["model/target=ema", "loss.masked_prediction_loss_weight=1"],
    "gym": [
        "experiment=gym",
        "data.source=gym://Corridor-v0?image_size=16&n_episodes=20",
        "protocol.rounds=0",
    ],
    "federated": [*SMALL_FEDERATION, "protocol.controls=[]", "protocol.noise.levels=[]"],
}


def assert_equivalent_runs(first, second, tolerance):
    """The same weights and curves, but for rounding."""
    assert_same_weights(first, second, tolerance)
    curves = (
        {k: v for k, v in Checkpoint(run).curves.items() if k.startswith("loss/")} for run in (first, second)
    )
    torch.testing.assert_close(*curves, atol=1e-4, rtol=2e-3)


@pytest.fixture
def traced_graphs(monkeypatch):
    """Has `torch.compile` trace as usual but generate no code, which takes minutes. Lists what it traced."""
    graphs, compile_function = [], torch.compile

    def trace_graph(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def trace_function(function, options=None, **arguments):
        return compile_function(function, backend=trace_graph, **arguments)

    torch.compiler.reset()
    # pytest would format every record of this log, which doubles the time.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    monkeypatch.setattr(torch, "compile", trace_function)
    return graphs


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_step_compiles_once_as_a_whole_and_gives_the_eager_weights(recipe, traced_graphs, cli, tmp_path):
    eager = cli.train(tmp_path / "eager", *RECIPES[recipe], *EXACT)
    compiled = cli.train(tmp_path / "compiled", *RECIPES[recipe], *EXACT, "trainer.compile=true")
    # A federation has one objective with the anchor and one without.
    assert len(traced_graphs) == (2 if recipe == "federated" else 1)
    assert_equivalent_runs(compiled, eager, tolerance=1e-4)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_step_reads_no_value_back_and_draws_nothing(
    recipe, cli, run_expecting_error, tmp_path, monkeypatch
):
    """Meta tensors have no values, so whatever would make the host wait for a GPU fails on them."""

    def run_on_meta(module):
        batch = next(iter(module.trainer.train_dataloader))
        inputs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (batch, module.sample_noise(batch, 0)))
        for name in "Generator", "rand", "randn", "randperm", "randint", "from_numpy":
            monkeypatch.delattr(torch, name)
        monkeypatch.delattr(np.random, "default_rng")
        try:
            loss, _ = module.to("meta").compute_losses(*inputs)
            loss.backward()
        finally:
            monkeypatch.undo()
        module.cpu = lambda: module
        raise TrainingError(f"A whole step on {loss.device}")

    # That device has no autocast.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    monkeypatch.setattr(WorldModelModule, "on_train_start", run_on_meta)
    assert "A whole step on meta" in run_expecting_error(cli.train, tmp_path, *RECIPES[recipe])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_replay_of_the_recorded_step_gives_the_eager_weights(recipe, cli, tmp_path, monkeypatch):
    """A learning rate, a batch or a random draw that the recording had frozen would show here."""
    eager = cli.train(tmp_path / "eager", *RECIPES[recipe], *EXACT)
    emulate_cuda_graphs(monkeypatch)
    monkeypatch.setattr(
        step_setup, "FusedStep", lambda *given, **_: FusedStep(*given, compiles=False, captures=True)
    )
    replayed = cli.train(tmp_path / "replayed", *RECIPES[recipe], *EXACT, "trainer.compile=true")
    assert EmulatedGraph.replay_count >= 5
    assert_equivalent_runs(replayed, eager, tolerance=1e-5)


def test_a_fused_run_resumes_exactly_and_also_eagerly(traced_graphs, cli, tmp_path, monkeypatch):
    overrides = "optimizer.muon_lr=0.02", *EXACT
    expected, take_step = (
        cli.train(tmp_path / "whole", *overrides, "trainer.compile=true"),
        FusedStep.__call__,
    )

    def fail_at_step_five(step, *inputs):
        if step.trainer.global_step == 5:
            raise OSError("power failure")
        return take_step(step, *inputs)

    for compiles, tolerance in (True, 0), (False, 1e-5):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
            patch.setattr(FusedStep, "__call__", fail_at_step_five)
            cli.train(tmp_path / str(compiles), *overrides, "trainer.compile=true")
        assert Checkpoint(tmp_path / str(compiles)).training.steps == 4
        resumed = cli.train(tmp_path / str(compiles), *overrides, f"trainer.compile={compiles}")
        assert_same_weights(resumed, expected, tolerance)


@pytest.mark.slow
@pytest.mark.spawns_ranks
def test_the_fused_step_is_the_same_on_one_rank_and_on_two(cli, tmp_path, monkeypatch):
    # The ranks are processes of their own. This has them trace the collectives but generate no code.
    monkeypatch.setenv("TORCH_COMPILE_OVERRIDE_BACKENDS", ">=0:aot_eager")
    overrides = *RECIPES["tactile"], *EXACT
    two_ranks = cli.train(tmp_path / "two", *overrides, "trainer=ddp", "trainer.compile=true")
    assert_same_weights(two_ranks, cli.train(tmp_path / "one", *overrides), tolerance=5e-4)


def test_a_term_that_is_not_capturable_runs_at_every_step(traced_graphs, cli, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("fault_injection.time.sleep", lambda _: None)
    remote = FaultController(tmp_path, "slowly")
    cli.train(tmp_path / "run", *EXACT, *remote.overrides, "trainer.compile=true")
    assert "runs eagerly, which is slower, because loss.fault_injection" in capfd.readouterr().err
    # The warm-up pass, and six steps.
    assert len(remote.steps()) == 7


@pytest.mark.parametrize(
    ("shape", "step_count", "expected"),
    [("tiny", 3000, False), ("tiny", 200_000, True), ("vit_tiny", 1000, False), ("vit_tiny", 10_000, True)],
)
def test_compilation_is_chosen_where_it_saves_more_than_it_costs(shape, step_count, expected):
    """On an H200 it cost 28 and 39 s for these shapes, and saved 0.46 and 18 ms of each step."""
    image_size, batch_size, architecture = {
        "tiny": (48, 32, Architecture()),
        "vit_tiny": (224, 128, Architecture(latent_dim=192, depth=12, num_heads=3, patch_size=14)),
    }[shape]
    with torch.device("meta"):
        model = WorldModel(SwipeDotSource(image_size=image_size).spec, architecture)
    data = DataSettings(source="unused", batch_size=batch_size, window=WindowShape(history=3, horizon=1))
    assert step_setup.is_worth_compiling(model, data, step_count) == expected


def test_a_cuda_graph_is_refused_on_a_cpu(cli, run_expecting_error, tmp_path):
    assert "needs a CUDA device" in run_expecting_error(
        cli.train, tmp_path / "run", "trainer.cuda_graph=true"
    )


@pytest.mark.parametrize("rank_slice", [slice(0, None, 1), slice(1, None, 2)])
@pytest.mark.parametrize(("targets", "codec"), [(0, "raw"), (2, "zstd")])
def test_resident_and_streamed_batches_are_identical(tmp_path, monkeypatch, rank_slice, targets, codec):
    monkeypatch.setattr(device_loading, "MAX_STEPS_PER_GATHER", 3)
    shards = stored(
        build_random_source([12, 2, 30, 9, 17]), tmp_path / "data", shard_bytes=8000, codec=Codec(name=codec)
    )
    shape = WindowShape(history=2, horizon=3, far_gap=4, num_frames=2, targets=targets)
    windows = Windows(shards, np.array([4, 1, 2, 3]), shape, with_state=False)
    draws = _StepSampler(windows, 6, None, seed=3, first_step=5)
    loader = device_loading.ResidentLoader(windows, draws, rank_slice, torch.device("cpu"))
    for _, draw, resident in zip(range(8), draws, loader, strict=False):
        streamed = windows.gather(*(part[rank_slice] for part in draw))
        torch.testing.assert_close(resident, streamed, atol=0, rtol=0)


def test_the_planner_graph_is_no_part_of_a_recipe_and_keeps_the_run_planner(cli, tmp_path):
    run = cli.train(tmp_path / "run", *EXACT, "planner.samples=16")
    evaluation = cli.eval(
        tmp_path / "eval",
        f"ckpt_path={run}",
        "planner.cuda_graph=false",
        "evaluator=[closed_loop]",
        *QUICK_EVALUATION,
    )
    configs = [yaml.safe_load((directory / "config.yaml").read_text()) for directory in (run, evaluation)]
    assert configs[1]["planner"] == configs[0]["planner"] | {"cuda_graph": False}
    assert normalize_config(configs[1], VARIANT) == normalize_config(configs[0], VARIANT)
