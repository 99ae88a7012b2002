import os
import signal

import pytest
from fault_injection import FaultController
from processes import ForkedCommand
from support import CHECKPOINT, SMALL_RUN, assert_same_weights, read_metrics, wait_until

from truejepa.evaluation.rollout import RolloutEvaluator
from truejepa.models.checkpoint import Checkpoint
from truejepa.training.module import WorldModelModule


def send_during(monkeypatch, step, *numbers):
    def hook(module, *_):
        for number in numbers if module.global_step == step - 1 else ():
            signal.raise_signal(number)

    monkeypatch.setattr(WorldModelModule, "on_before_backward", hook)


def test_a_run_stopped_at_any_step_ends_as_if_undisturbed(
    cli, run_expecting_error, small_run, tmp_path, monkeypatch
):
    run, handlers = tmp_path / "run", [signal.getsignal(number) for number in range(1, 32)]
    # The first step, one between logs, one with a validation, and the one after it.
    stops = {1: "SIGINT", 3: "SIGTERM", 4: "SIGUSR2", 5: "SIGINT", 10: "SIGTERM"}
    for step, name in stops.items():
        send_during(monkeypatch, step, signal.Signals[name])
        output = run_expecting_error(cli.train, run)
        assert f"Stopped by {name} at step {step}, which is saved" in output
        assert f"hydra.run.dir={run}" in output
        assert Checkpoint(run / CHECKPOINT).training.steps == step
    send_during(monkeypatch, 12, signal.SIGTERM)
    run_expecting_error(cli.train, run)
    cli.train(run)
    assert_same_weights(run, small_run)
    assert read_metrics(run) == read_metrics(small_run)
    assert Checkpoint(run / CHECKPOINT).curves == Checkpoint(small_run / CHECKPOINT).curves
    assert handlers == [signal.getsignal(number) for number in range(1, 32)]


def test_a_second_ctrl_c_stops_at_once_and_spares_the_checkpoint(
    cli, run_expecting_error, tmp_path, monkeypatch
):
    send_during(monkeypatch, 7, signal.SIGINT, signal.SIGINT)
    assert "Stopped by SIGINT." in run_expecting_error(cli.train, tmp_path / "run")
    assert Checkpoint(tmp_path / "run" / CHECKPOINT).training.steps == 4


def test_a_cancellation_outranks_a_warning(cli, run_expecting_error, tmp_path, monkeypatch):
    send_during(monkeypatch, 2, signal.SIGTERM, signal.SIGUSR2)
    assert "Stopped by SIGTERM" in run_expecting_error(cli.train, tmp_path / "run")


def test_a_stop_during_evaluation_leaves_no_part_of_a_report(cli, run_expecting_error, tmp_path, monkeypatch):
    monkeypatch.setattr(RolloutEvaluator, "evaluate", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert "Stopped by SIGTERM." in run_expecting_error(cli.train, tmp_path / "run")
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == [
        "checkpoints",
        "config.yaml",
        "logs",
    ]


@pytest.mark.slow
def test_ranks_stop_together_whoever_gets_the_signal(cli, tmp_path):
    remote, run = FaultController(tmp_path, "slowly"), tmp_path / "run"
    overrides = [*remote.overrides, "trainer=ddp", "data.num_workers=1", "trainer.max_steps=100"]
    overrides += ["trainer.val_check_interval=100", "trainer.log_every_n_steps=50"]
    senders = [
        lambda job: os.killpg(job.pid, signal.SIGINT),
        lambda job: os.killpg(job.pid, signal.SIGTERM),
        lambda job: job.terminate(),
        lambda job: os.kill(max(map(int, remote.steps())), signal.SIGUSR2),
    ]
    saved = 0
    for send in senders:
        remote.clear()
        job = ForkedCommand(*SMALL_RUN, *overrides, f"hydra.run.dir={run}")
        wait_until(lambda: len(remote.steps()) > 4)
        send(job)
        code, output = job.wait(timeout=50)
        before, saved = saved, Checkpoint(run / CHECKPOINT).training.steps
        assert (code, output.count("Stopped by"), "Traceback" in output) == (1, 1, False), output
        assert before < saved < 100
    remote.release()
    assert_same_weights(cli.train(run, *overrides), cli.train(tmp_path / "whole", *overrides))
    curves = [Checkpoint(directory / CHECKPOINT).curves for directory in (run, tmp_path / "whole")]
    assert curves[0]["loss/total"] == pytest.approx(curves[1]["loss/total"], rel=1e-5)
