import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from fault_injection import FaultController
from processes import ForkedCommand, start_interpreter
from support import (
    CHECKPOINT,
    SMALL_RUN,
    assert_same_weights,
    build_random_source,
    read_report,
    read_status,
    stored,
    wait_until,
)

from truejepa.cli import eval as eval_cli
from truejepa.cli.sweeps import local
from truejepa.cli.sweeps.sweep_index import SweepIndex, build_entry
from truejepa.comparison.schema import Comparison
from truejepa.comparison.sides import find_sides
from truejepa.files import lock_directory
from truejepa.models.checkpoint import Checkpoint


def test_a_sweep_ends_in_a_comparison_and_grows_without_repeating_work(sweep, capfd):
    directory = sweep("loss.sigreg_loss_weight=0.1,0.001")
    comparison = Comparison.read(directory / "comparison.json")
    assert comparison.baseline == "loss.sigreg_loss_weight=0.001"
    assert comparison.recommendation.partition("\n")[0] in capfd.readouterr().out
    first = (directory / "0/report.json").read_bytes()

    sweep("seed=1,0", "loss.sigreg_loss_weight=1e-1")
    assert sweep.jobs == [2]
    assert (directory / "0/report.json").read_bytes() == first
    [contrast, *_] = Comparison.read(directory / "comparison.json").comparisons
    assert (contrast.candidate, contrast.seeds) == ("loss.sigreg_loss_weight=0.1", (1, 2))
    sweep("baseline=sigreg_loss_weight=0.1", "primary=success_rate")
    sweep()
    with pytest.raises(SystemExit):
        sweep("primary=typo")
    assert Comparison.read(directory / "comparison.json").baseline == "loss.sigreg_loss_weight=0.1"
    assert Comparison.read(directory / "comparison.json").primary_metric == "success_rate"
    assert find_sides([directory])[0].name == "loss.sigreg_loss_weight=0.1"
    with pytest.raises(SystemExit):
        sweep("evaluator.rollout.horizon=-1")
    assert read_status(directory / "1").state == "finished"

    weights = (directory / "1" / CHECKPOINT).read_bytes()
    sweep("evaluator.rollout.horizon=2")
    assert sweep.jobs == [1]
    assert (directory / "1" / CHECKPOINT).read_bytes() == weights
    assert "horizon=2" in read_report(directory / "1").provenance.evaluators[1]


def test_jobs_return_the_chosen_metric_even_when_skipped(sweep, run_expecting_error, monkeypatch):
    returned, launch = [], local.LocalLauncher.launch

    def spy(*given, **named):
        returned.extend(results := launch(*given, **named))
        return results

    monkeypatch.setattr(local.LocalLauncher, "launch", spy)
    directory = sweep("optimized_metric=state_probe_r2")
    sweep("optimized_metric=[val/skill_vs_identity,success_rate]")
    metrics, curves = read_report(directory / "0").metrics, Checkpoint(directory / "0" / CHECKPOINT).curves
    expected = [
        metrics["state_probe_r2"].value,
        [curves["val/skill_vs_identity"][12], metrics["success_rate"].value],
    ]
    assert ([job.return_value for job in returned], sweep.jobs) == (expected, [])
    assert "Make optimized_metric one of state_probe_r2" in run_expecting_error(sweep, "optimized_metric=r2")


def test_bad_settings_fail_their_own_job_only_even_in_batches(sweep, run_expecting_error, tmp_path):
    output = run_expecting_error(sweep, "model.num_heads=5,4", "hydra.sweeper.max_batch_size=1")
    assert "1 of 2 jobs finished" in output
    assert [read_status(tmp_path / f"sweep/{number}").state for number in (0, 1)] == ["refused", "finished"]
    assert "num_heads=5 does not divide" in read_status(tmp_path / "sweep/0").message


def test_jobs_keep_their_numbers(tmp_path):
    def numbers(*jobs, planner="cem"):
        sweep_index = SweepIndex(tmp_path)
        configs = (
            {"seed": seed, "trainer": {"devices": n}, "planner": {"kind": planner}} for seed, n in jobs
        )
        found = sweep_index.numbers([build_entry(config, is_sound=True) for config in configs])
        sweep_index.save()
        return found

    assert numbers((0, 1), (0, 2), (1, 1), (0, 1)) == [0, 1, 2, 0]
    assert numbers((2, 1), (0, 4), (0, 1), (1, 8)) == [3, 1, 0, 2]
    assert numbers((0, 1), planner="mppi") == [4]


def test_a_sweep_of_evaluations_is_compared_with_its_first(cli, small_run, tmp_path, monkeypatch):
    other = cli.train(tmp_path / "other", "loss.sigreg_loss_weight=0")
    paths = f"ckpt_path={small_run},{other / CHECKPOINT}"
    monkeypatch.setattr(local.LocalLauncher, "run", lambda _, jobs: [job.run() for job in jobs])
    monkeypatch.setattr(
        sys, "argv", ["eval", "-m", paths, "evaluator=[latents]", f"hydra.sweep.dir={tmp_path}/s"]
    )
    eval_cli.main()
    sides = Comparison.read(tmp_path / "s/comparison.json").sides
    assert list(sides) == ["loss.sigreg_loss_weight=0.001", "loss.sigreg_loss_weight=0"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["hydra/launcher=slurm", "trainer=ddp", "hydra.launcher.tasks_per_node=1"], "Nothing was submitted"),
        (["hydra/launcher=slurm", "hydra.launcher.nodes=2"], "Nothing was submitted"),
        (["hydra/launcher=slurm", "trainer=ddp", "hydra.launcher.gpus_per_task=1"], "gpus_per_node"),
        (["hydra/launcher=slurm", "trainer=ddp", "hydra.launcher.use_srun=false"], "has 2 ranks"),
        (["hydra/launcher=slurm"], "sbatch is not on this machine"),
        (["seed=0,1", "hydra.sweep.subdir=same"], "Several jobs would write"),
        (["hydra.launcher.parallel=0"], "a whole number from 1 up"),
    ],
)
def test_what_cannot_be_launched_is_refused(
    sweep, run_expecting_error, monkeypatch, tmp_path, overrides, expected
):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert expected in run_expecting_error(lambda: sweep(*overrides, here=False))
    assert not list(tmp_path.rglob("*.ckpt"))


def test_slurm_needs_a_sweep_and_a_folder_takes_one_launcher(cli, sweep, run_expecting_error, tmp_path):
    assert "Add -m" in run_expecting_error(cli.train, tmp_path / "run", "hydra/launcher=slurm")
    with lock_directory(tmp_path / "sweep", tmp_path / "sweep/.sweep.lock"):
        assert "Another job is writing" in run_expecting_error(sweep)


def test_a_setting_without_effect_is_pointed_out(cli, tmp_path, capfd):
    cli.train(tmp_path / "run", "loss.tactile_contact_loss_weight=1", "trainer.max_steps=0")
    assert "loss.tactile_contact_loss_weight has no effect" in capfd.readouterr().err


def test_jobs_that_run_together_get_gpus_of_their_own(sweep, monkeypatch):
    def tell(launcher, jobs):
        shares.extend(launcher._assign_gpus(jobs))
        raise SystemExit

    shares = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(local.LocalLauncher, "run", tell)
    with pytest.raises(SystemExit):
        sweep("trainer=ddp", "seed=0,1", "hydra.launcher.parallel=3", here=False)
    assert shares == ["4,5", "6,7", "4,5"]


@pytest.mark.slow
def test_a_crash_loses_no_other_job_and_a_rerun_finishes_the_rest(tmp_path):
    remote, directory = FaultController(tmp_path, "break"), tmp_path / "sweep"
    stored(build_random_source([20] * 12), tmp_path / "data")
    command = ["-m", *SMALL_RUN, *remote.overrides, "+loss.fault_injection.fault=raise,kill,null"]
    command += ["data.source=data", "hydra.sweep.dir=sweep", "hydra.launcher.parallel=2"]
    code, output = ForkedCommand(*command, cwd=tmp_path).wait()
    assert (code, "1 of 3 jobs finished" in output) == (1, True), output
    statuses = [read_status(directory / str(number)) for number in range(3)]
    assert [status.state for status in statuses] == ["failed", "failed", "finished"]
    assert "a bug in a loss" in statuses[0].message
    assert "code -9" in statuses[1].message

    remote.release()
    code, output = ForkedCommand(*command, cwd=tmp_path).wait()
    assert (code, "2 to run, 1 finished before" in output) == (0, True), output
    assert_same_weights(directory / "1", directory / "2")


@pytest.mark.slow
def test_ctrl_c_saves_the_job_and_starts_no_other(cli, tmp_path):
    remote, directory = FaultController(tmp_path, "slowly"), tmp_path / "sweep"
    overrides = [*remote.overrides, "trainer.max_steps=100", "trainer.val_check_interval=50"]
    command = ["-m", *SMALL_RUN, *overrides, "seed=0,1", f"hydra.sweep.dir={directory}"]

    def has_child(launcher):
        return len(Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()) > 1

    for moment in has_child, lambda _: len(remote.steps()) > 3:
        with start_interpreter(*command) as launcher:
            wait_until(lambda: moment(launcher))  # noqa: B023
            os.killpg(launcher.pid, signal.SIGINT)
            output = launcher.communicate()[0]
        assert (launcher.returncode, "Traceback" in output) == (1, False), output
        assert f"hydra.sweep.dir={directory}" in output
        assert (read_status(directory / "0").state, (directory / "1").exists()) == ("stopped", False)
    assert 0 < Checkpoint(directory / "0" / CHECKPOINT).training.steps < 50
    remote.release()
    assert "Going on from step" in ForkedCommand(*command).wait()[1]
    assert_same_weights(directory / "0", cli.train(tmp_path / "whole", *overrides))
