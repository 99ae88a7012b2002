import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from processes import ForkedCommand
from support import (
    CHECKPOINT,
    ROOT,
    SMALL_RUN,
    SMALL_TOUCH,
    assert_same_weights,
    read_report,
    run_script,
    wait_until,
)

from truejepa import metrics
from truejepa.losses.distance import DistanceLoss
from truejepa.losses.sigreg import compute_epps_pulley
from truejepa.models.checkpoint import Checkpoint

# Float32, so that only the order of additions differs between one rank and two.
EXACT = [*SMALL_RUN, "trainer.precision=32-true"]


def measure(share):
    """Terms of the whole batch, and each kind of metric, with this process taking `share` of the rows."""
    torch.manual_seed(0)
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    layer, inputs = torch.nn.Linear(5, 7), torch.randn(12, 5)
    wrapped = torch.nn.parallel.DistributedDataParallel(layer) if ranks > 1 else layer
    loss = compute_epps_pulley(wrapped(inputs[rank::ranks]).T)
    loss.backward()
    gradient, distance = layer.weight.grad.clone(), DistanceLoss()
    distance.place = lambda latents: wrapped(latents[:, :, 0])
    pooled, actions = torch.randn(12, 3, 5)[rank::ranks], torch.randn(12, 2, 2)[rank::ranks]
    layer.zero_grad()
    distance(SimpleNamespace(pooled=pooled, target=pooled[:, 1:], actions=actions), None).backward()

    tokens, state, episode = (
        torch.randn(37, 2, 4)[share],
        torch.randn(37, 2)[share],
        (torch.arange(37) % 5)[share],
    )
    probe, r2 = metrics.LinearProbe(4, 2), metrics.StateProbeR2(5, 2)
    others = [metrics.LatentStdInput(2, 4), metrics.LatentStdTime(5, 4), metrics.EffectiveRank(4)]
    if len(tokens):
        probe.update(tokens.mean(dim=1), state)
    fitted = probe.compute()
    if len(tokens):
        r2.update(fitted(tokens.mean(dim=1)), state, episode)
        for metric in others:
            metric.update(tokens, episode)
    return [
        loss.detach(),
        gradient,
        layer.weight.grad,
        [(m.compute(), m.interval(), m.sample_size()) for m in (r2, *others)],
    ]


def measure_on_rank(rank, directory):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    # First an odd-sized set shared out, then all of it on rank 0.
    torch.save([measure(slice(rank, None, 2)), measure(slice(0 if rank else None))], directory / f"{rank}.pt")
    dist.destroy_process_group()


def test_sigreg_and_metrics_do_not_depend_on_the_ranks(tmp_path):
    torch.multiprocessing.spawn(measure_on_rank, (tmp_path,), nprocs=2)
    alone = measure(slice(None))
    for rank in 0, 1:
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), [alone, alone])


@pytest.mark.slow
def test_a_sweep_over_ranks_gives_one_result_in_one_folder_each(tmp_path):
    # A single validation window leaves the second rank with nothing to score.
    sweep = ["-m", *EXACT, "data.validation_windows=1", "trainer=ddp", "trainer.devices=1,2"]
    result = run_script("train.py", *sweep, f"hydra.sweep.dir={tmp_path}/sweep", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    one, two = sorted(path.parent for path in tmp_path.rglob("report.json"))
    assert [read_report(run).training.ranks for run in (two, one)] == [2, 1]
    assert read_report(two).training.frames == read_report(one).training.frames
    assert_same_weights(two, one, tolerance=1e-4)
    torch.testing.assert_close(
        *(Checkpoint(run / CHECKPOINT).curves for run in (two, one)), atol=1e-4, rtol=1e-3
    )
    for name, record in read_report(one).metrics.items():
        assert read_report(two).metrics[name].value == pytest.approx(record.value, abs=1e-3)


def test_touch_trains_alike_on_one_rank_and_on_two(cli, tmp_path):
    terms = "loss.tactile_false_contact_loss_weight=1", "loss.tactile_energy_match_loss_weight=0.5"
    overrides = (
        *SMALL_TOUCH,
        *terms,
        "trainer.precision=32",
        "evaluator.contact.max_windows=1",
    )
    one, two = cli.train(tmp_path / "1", *overrides), cli.train(tmp_path / "2", *overrides, "trainer=ddp")
    assert_same_weights(two, one, tolerance=5e-4)
    torch.testing.assert_close(
        *(Checkpoint(run / CHECKPOINT).curves for run in (two, one)), atol=1e-4, rtol=2e-3
    )


@pytest.mark.slow
def test_a_killed_ddp_run_resumes_to_the_same_weights(cli, tmp_path):
    # Three ranks, since the sum of two numbers is the same in any order.
    ranks = ["trainer=ddp", "trainer.devices=3", "data.batch_size=9"]
    overrides = [*ranks, "trainer.max_steps=100", "trainer.val_check_interval=20"]
    job = ForkedCommand(*SMALL_RUN, *overrides, f"hydra.run.dir={tmp_path}/killed")
    wait_until((tmp_path / "killed" / CHECKPOINT).exists)
    job.kill()
    assert Checkpoint(tmp_path / "killed" / CHECKPOINT).training.steps < 100
    assert_same_weights(cli.train(tmp_path / "killed", *overrides), cli.train(tmp_path / "whole", *overrides))


@pytest.mark.slow
def test_ranks_train_with_workers_and_without_the_predictor(cli, tmp_path):
    run = cli.train(tmp_path / "run", "trainer=ddp", "loss.prediction_loss_weight=0", "data.num_workers=1")
    assert read_report(run).metrics["skill_vs_identity"].value == 1


def test_an_error_on_the_ranks_is_reported_once(cli, run_expecting_error, tmp_path):
    output = run_expecting_error(cli.train, tmp_path / "run", "trainer=ddp", "data.batch_size=7")
    assert output.count("multiple of the 2 ranks") == 1


def test_a_launcher_with_another_process_count_is_refused(cli, run_expecting_error, tmp_path, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert "2 processes were launched" in run_expecting_error(cli.train, tmp_path / "run")


@pytest.mark.slow
def test_ranks_started_by_torchrun_match_our_own(cli, tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [*launcher, ROOT / "train.py", *EXACT, f"hydra.run.dir={tmp_path}/run"]
    subprocess.run([*command, "trainer=ddp"], check=True, timeout=300)
    assert_same_weights(tmp_path / "run", cli.train(tmp_path / "ours", *EXACT, "trainer=ddp"), tolerance=1e-4)
