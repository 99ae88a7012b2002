"""Lightning's Trainer arguments, callbacks and optimizers, set from the config."""

import csv
import inspect

import pytest
import torch
from lightning import Trainer
from support import CHECKPOINT, QUICK_EVALUATION, assert_same_weights, read_report, read_weights

from truejepa.comparison.sides import find_recipes
from truejepa.losses.sigreg import SIGReg
from truejepa.models.checkpoint import Checkpoint
from truejepa.training.module import WorldModelModule
from truejepa.training.trainer import TrainerSettings
from truejepa.training.trainer_arguments import REFUSED_ARGUMENTS

NO_EVALUATION = "evaluate=false"
ACCUMULATION = "+trainer.accumulate_grad_batches=3"
RECORDER = "+callbacks.recorder._target_=custom_callbacks.StepRecorder"
# No change is an improvement of 10, so the second validation stops the run.
EARLY_STOPPING = (
    "callbacks=early_stopping",
    "callbacks.early_stopping.patience=1",
    "+callbacks.early_stopping.min_delta=10",
)


def terminate_at(batch_count):
    return f"+callbacks.terminate={{_target_:custom_callbacks.TerminateAtBatch,batch_count:{batch_count}}}"


def test_without_evaluation_a_run_trains_the_same_and_is_evaluated_later(cli, small_run, tmp_path):
    run = cli.train(tmp_path / "run", NO_EVALUATION)
    assert not (run / "report.json").exists()
    assert_same_weights(run, small_run)
    assert (
        read_report(cli.train(run)).provenance.config_sha256
        == read_report(small_run).provenance.config_sha256
    )


def test_a_sweep_without_evaluation_is_not_repeated(sweep):
    sweep("seed=0,1", NO_EVALUATION)
    assert sweep.jobs == [0, 1]
    sweep("seed=0,1", NO_EVALUATION)
    assert sweep.jobs == []


def test_every_trainer_argument_is_passed_on_or_refused_by_name(tmp_path):
    parameters = inspect.signature(Trainer).parameters
    assert REFUSED_ARGUMENTS.keys() <= parameters.keys()
    others = parameters.keys() - REFUSED_ARGUMENTS.keys() - TrainerSettings.model_fields.keys()
    settings = TrainerSettings(
        max_steps=1, accelerator="cpu", **{name: parameters[name].default for name in others}
    )
    assert settings.build_for_segment(1, [], torch.device("cpu")).max_steps == 1


def test_observers_change_no_weight(cli, small_run, tmp_path, caplog):
    arguments = (
        "+trainer.profiler=simple",
        "+trainer.num_sanity_val_steps=2",
        "+trainer.enable_model_summary=true",
    )
    run = cli.train(
        tmp_path / "run", "callbacks=[learning_rate_monitor]", RECORDER, *arguments, NO_EVALUATION
    )
    assert_same_weights(run, small_run)
    assert Checkpoint(run).curves["val/state_probe_r2"] == Checkpoint(small_run).curves["val/state_probe_r2"]
    assert Checkpoint(run).contents["callbacks"]["StepRecorder"] == {"steps": list(range(12))}
    assert "Profiler Report" in caplog.text
    with next(run.rglob("metrics.csv")).open() as file:
        assert any(column.startswith("lr-") for column in next(csv.reader(file)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+trainer.max_epochs=3"], "trainer.max_epochs is not supported"),
        (["+trainer.detect_anomly=true"], "Did you mean trainer.detect_anomaly?"),
        (["+trainer.profiler=fastest"], "Bad setting under trainer or callbacks"),
        (["+trainer.limit_val_batches=0"], "would also skip every checkpoint"),
        (["+callbacks.mine._target_=torch.nn.Identity"], "callbacks.mine is not a Lightning callback"),
        (
            ["+callbacks.swa={_target_:lightning.pytorch.callbacks.StochasticWeightAveraging,swa_lrs:0.1}"],
            "breaks exact resume",
        ),
        (
            ["callbacks=model_checkpoint", "+callbacks.model_checkpoint.save_last=true"],
            "saves last.ckpt itself",
        ),
        (
            ["callbacks=early_stopping", "callbacks.early_stopping.monitor=val/loss"],
            "Set its monitor to one of val/",
        ),
        (["optimizer/algorithm=sgd", "optimizer.muon_lr=0.01"], "set optimizer.muon_lr=0"),
        (["protocol=federated", "callbacks=early_stopping"], "callbacks needs protocol=central"),
        (["evaluate=maybe"], "Make evaluate true or false"),
    ],
)
def test_unsupported_settings_are_refused_before_anything_is_saved(
    overrides, message, cli, run_expecting_error, tmp_path
):
    assert message in " ".join(run_expecting_error(cli.train, tmp_path / "run", *overrides).split())
    assert not (tmp_path / "run" / CHECKPOINT).exists()
    assert not (tmp_path / "run/config.yaml").exists()


def test_a_run_that_stopped_early_is_complete_until_its_rule_changes(cli, small_run, tmp_path):
    run = cli.train(tmp_path / "run", *EARLY_STOPPING)
    assert read_report(run).training.steps == 8
    observed = "callbacks=[early_stopping,learning_rate_monitor]", *EARLY_STOPPING[1:]
    assert Checkpoint(cli.train(run, *observed, NO_EVALUATION)).training.steps == 8
    assert_same_weights(cli.train(run, NO_EVALUATION), small_run)


def test_a_resumed_run_stops_by_its_configured_rule(cli, tmp_path):
    overrides = *EARLY_STOPPING, NO_EVALUATION, "trainer.max_steps=40"
    assert Checkpoint(cli.train(tmp_path, *overrides)).training.steps == 8
    assert (
        Checkpoint(cli.train(tmp_path, *overrides, "callbacks.early_stopping.patience=3")).training.steps
        == 16
    )


def test_a_moved_run_keeps_its_best_checkpoint(cli, tmp_path):
    overrides = (
        NO_EVALUATION,
        "callbacks=model_checkpoint",
        "+callbacks.rank._target_=custom_callbacks.LogStep",
    )
    overrides += "callbacks.model_checkpoint.monitor=step_count", "callbacks.model_checkpoint.mode=min"
    with pytest.raises(SystemExit):
        cli.train(tmp_path / "before", *overrides, terminate_at(6))
    run = cli.train((tmp_path / "before").rename(tmp_path / "after"), *overrides)
    assert [Checkpoint(run / f"checkpoints/{name}.ckpt").training.steps for name in ("best", "last")] == [
        4,
        12,
    ]


def test_a_sweep_trains_again_under_a_callback_that_may_act(sweep):
    sweep("seed=0", NO_EVALUATION)
    sweep("seed=0", NO_EVALUATION, RECORDER)
    assert sweep.jobs == [1]


def test_seeds_that_stop_or_peak_at_different_steps_form_one_recipe(cli, tmp_path):
    for seed, step in enumerate([4, 8]):
        stop = "+callbacks.stop._target_=custom_callbacks.StopBySeed"
        options = f"_target_:lightning.pytorch.callbacks.ModelCheckpoint,every_n_train_steps:{step - 1}"
        saver = f"+callbacks.model_checkpoint={{{options},filename:best}}"
        run = cli.train(tmp_path / f"runs/last{seed}", f"seed={seed}", stop, saver)
        cli.eval(tmp_path / f"runs/best{seed}", f"ckpt_path={run}/checkpoints/best.ckpt", *QUICK_EVALUATION)
    steps = [
        [member.report.training.steps for member in side.members] for side in find_recipes(tmp_path / "runs")
    ]
    assert sorted(steps) == [[3, 7], [4, 8]]


def test_early_stopping_keeps_its_count_when_a_run_resumes(cli, tmp_path):
    with pytest.raises(SystemExit):
        cli.train(tmp_path / "run", *EARLY_STOPPING, terminate_at(6))
    assert Checkpoint(tmp_path / "run").training.steps == 6
    assert Checkpoint(cli.train(tmp_path / "run", *EARLY_STOPPING, NO_EVALUATION)).training.steps == 8


@pytest.mark.parametrize("mode", [max, min])
def test_the_best_checkpoint_is_that_of_the_best_validation(mode, cli, tmp_path):
    overrides = "callbacks=model_checkpoint", f"callbacks.model_checkpoint.mode={mode.__name__}"
    run = cli.train(tmp_path / "run", *overrides, NO_EVALUATION)
    curve = Checkpoint(run).curves["val/state_probe_r2"]
    evaluation = cli.eval(tmp_path / "eval", f"ckpt_path={run}/checkpoints/best.ckpt", *QUICK_EVALUATION)
    assert read_report(evaluation).training.steps == mode((4, 8, 12), key=curve.get)
    assert Checkpoint(run).training.steps == 12


def test_accumulation_averages_the_gradients_of_batches_that_sigreg_sees_one_at_a_time(
    cli, tmp_path, monkeypatch
):
    batches, gradients, row_counts = [], [], []
    compute_losses, compute_sigreg = WorldModelModule.compute_losses, SIGReg.forward

    def record_gradient(module, batch, *arguments):
        loss, terms = compute_losses(module, batch, *arguments)
        batches.append((tuple(batch.episode.tolist()), tuple(batch.frame[:, 0].tolist())))
        gradients.append(
            torch.autograd.grad(loss, module.model.encoder.tokenizers[0].positions, retain_graph=True)[0]
        )
        return loss, terms

    def record_rows(term, outputs, batch):
        row_counts.append(len(outputs.pooled))
        return compute_sigreg(term, outputs, batch)

    def check_gradient(module, optimizer):
        torch.testing.assert_close(module.model.encoder.tokenizers[0].positions.grad, sum(gradients[-3:]) / 3)
        checked_steps.append(module.global_step)

    checked_steps = []
    monkeypatch.setattr(WorldModelModule, "compute_losses", record_gradient)
    monkeypatch.setattr(WorldModelModule, "on_before_optimizer_step", check_gradient)
    monkeypatch.setattr(SIGReg, "forward", record_rows)
    run = cli.train(tmp_path / "run", ACCUMULATION, "trainer.precision=32-true", NO_EVALUATION)
    assert checked_steps == list(range(12))
    assert len(set(batches)) == 36
    assert set(row_counts) == {8}
    assert Checkpoint(run).training.frames == 36 * 8 * 3
    assert list(Checkpoint(run).curves["val/state_probe_r2"]) == [4, 8, 12]


@pytest.mark.parametrize("batch_count", [7, 12, 14])
def test_a_stop_during_accumulation_resumes_exactly(batch_count, cli, tmp_path):
    overrides = ACCUMULATION, RECORDER, NO_EVALUATION, "trainer.max_steps=7"
    with pytest.raises(SystemExit):
        cli.train(tmp_path / "resumed", *overrides, terminate_at(batch_count))
    assert Checkpoint(tmp_path / "resumed").training.steps == -(-batch_count // 3)
    runs = [cli.train(tmp_path / name, *overrides) for name in ("resumed", "straight")]
    assert_same_weights(*runs)
    resumed, straight = map(Checkpoint, runs)
    assert resumed.curves["val/state_probe_r2"] == straight.curves["val/state_probe_r2"]
    assert resumed.contents["callbacks"]["StepRecorder"] == {"steps": list(range(7))}


def test_another_optimizer_takes_its_own_step(cli, tmp_path, monkeypatch):
    expected = {}

    def predict_step(module, optimizer):
        (group,) = optimizer.param_groups
        assert (type(optimizer), group["weight_decay"], group["initial_lr"]) == (torch.optim.SGD, 0.01, 0.1)
        weight = module.model.encoder.tokenizers[0].positions
        # Nesterov's first step is (1 + momentum) times the gradient.
        expected["weight"] = (weight - group["lr"] * 1.9 * (weight.grad + 0.01 * weight)).detach()

    monkeypatch.setattr(WorldModelModule, "on_before_optimizer_step", predict_step)
    overrides = "optimizer/algorithm=sgd", "optimizer.lr=0.1", "optimizer.muon_lr=0", "trainer.max_steps=1"
    run = cli.train(tmp_path / "run", *overrides, NO_EVALUATION)
    torch.testing.assert_close(read_weights(run)["model.encoder.tokenizers.0.positions"], expected["weight"])


def test_a_fast_dev_run_leaves_an_existing_run_as_it_is(cli, tmp_path):
    run = cli.train(tmp_path / "run", NO_EVALUATION)
    before = {name: (run / name).read_bytes() for name in (CHECKPOINT, "config.yaml")}
    cli.train(run, "debug=fdr", "seed=1")
    assert {name: (run / name).read_bytes() for name in before} == before
    assert not (run / "report.json").exists()


@pytest.mark.parametrize("preset", ["default", "limit", "profiler"])
def test_a_debug_preset_trains(preset, cli, tmp_path):
    run = cli.train(tmp_path / "run", f"debug={preset}")
    assert Checkpoint(run).training.steps == 12
    assert (run / "report.json").exists() == (preset == "limit")
    assert not torch.is_anomaly_enabled()
