import csv
import hashlib
import json
import re
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from shortcuts import render_figures
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from support import (
    CHECKPOINT,
    QUICK_EVALUATION,
    SMALL_SOURCE,
    ListSource,
    assert_same_weights,
    build_random_source,
    read_metrics,
    read_report,
    read_weights,
    stored,
)

import truejepa
from truejepa.data.windows import Windows, WindowShape
from truejepa.episode import ActionSpec, DataSpec, StreamSpec
from truejepa.files import lock_directory
from truejepa.losses.base import Objective
from truejepa.losses.prediction import PredictionLoss
from truejepa.models.architecture import Architecture
from truejepa.models.checkpoint import Checkpoint
from truejepa.models.world_model import WorldModel
from truejepa.training.augmentation import Augmentation
from truejepa.training.module import WorldModelModule
from truejepa.training.optimizer import OptimizerSettings

RECORD_FIELDS = {"value", "confidence_interval", "sample_size", "computation_time", "notes", "role"}


def samples_of(directory):
    with (directory / "samples.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def before_step(monkeypatch, step, action):
    def hook(module, *_):
        if module.global_step == step:
            action(module)

    monkeypatch.setattr(WorldModelModule, "on_train_batch_start", hook)


def test_the_report_has_the_documented_shape(small_run):
    report = json.loads((small_run / "report.json").read_text(), parse_constant=pytest.fail)
    sections = "metrics controls breakdowns verdict training provenance federation benchmark external"
    assert list(report) == ["schema_version", *sections.split(), "contact_exclusions"]
    assert list(report["controls"]) == ["random_encoder", "shuffled_actions", "random_actions"]
    for records in report["metrics"], *report["controls"].values():
        for record in records.values():
            assert record.keys() == RECORD_FIELDS
            assert record["confidence_interval"][0] <= record["value"] <= record["confidence_interval"][1]
    assert (report["training"]["steps"], report["training"]["frames"]) == (12, 12 * 8 * 3)
    assert (
        report["provenance"]["checkpoint_sha256"]
        == hashlib.sha256((small_run / CHECKPOINT).read_bytes()).hexdigest()
    )


def test_the_gate_can_be_reproduced_from_the_public_api(small_run):
    model, report = truejepa.load_model(small_run / CHECKPOINT), read_report(small_run)
    sides = {True: [], False: []}
    for episode in truejepa.load_episodes(SMALL_SOURCE):
        pooled = model.encode({"view": torch.tensor(episode.streams["view"])[None] / 255})[0].mean(dim=1)
        sides[episode.id in report.provenance.split.held_out_episodes].append(
            np.hstack([pooled.double(), episode.state])
        )
    held_out, fit = np.vstack(sides[True]), np.vstack(sides[False])
    # One coordinate is left out, since the final LayerNorm makes it a function of the others.
    probed = LinearRegression().fit(fit[:, 1:-2], fit[:, -2:]).predict(held_out[:, 1:-2])
    assert report.metrics["state_probe_r2"].value == pytest.approx(
        r2_score(held_out[:, -2:], probed), abs=1e-3
    )
    errors = [float(row["value"]) for row in samples_of(small_run) if row["metric"] == "state_probe_error"]
    np.testing.assert_allclose(errors, np.square(probed - held_out[:, -2:]).mean(axis=1), atol=1e-3)


def test_another_seed_changes_weights_but_not_the_samples_scored(cli, small_run, tmp_path):
    other = cli.train(tmp_path / "run", "seed=1")
    ours, theirs = samples_of(small_run), samples_of(other)
    assert list(ours[0]) == ["metric", "sample_id", "episode", "group", "seed", "value"]
    keys = [(row["metric"], row["sample_id"]) for row in ours]
    assert keys == [(row["metric"], row["sample_id"]) for row in theirs]
    assert len(set(keys)) == len(keys)
    assert (ours[0]["seed"], theirs[0]["seed"]) == ("0", "1")
    assert read_report(other).provenance.controls_sha256 != read_report(small_run).provenance.controls_sha256


def test_the_page_is_self_contained(small_run):
    page = (small_run / "report.html").read_text()
    assert re.findall('<img alt="([^"]*)" src="data:image/png', page) == [
        "Learning curves",
        "Probed against true state",
        "Rollout error",
        "Planned paths",
        "Held-out data",
    ]
    assert not re.search("<script|<link|https?://", page)


def test_eval_repeats_the_report_from_the_checkpoint_alone(cli, small_run, tmp_path):
    shutil.copy(small_run / CHECKPOINT, tmp_path / "modèle 1.ckpt")
    again = cli.eval(
        tmp_path / "eval", f"ckpt_path={tmp_path}/modèle 1.ckpt", "trainer.accelerator=cpu", *QUICK_EVALUATION
    )
    assert read_metrics(again) == read_metrics(small_run)
    assert samples_of(again) == samples_of(small_run)


def test_eval_on_a_superset_leaves_out_what_was_trained_on(cli, small_run, tmp_path):
    larger = SMALL_SOURCE.replace("n_episodes=20", "n_episodes=30")
    again = cli.eval(
        tmp_path / "eval", f"ckpt_path={small_run / CHECKPOINT}", f"data.source={larger}", *QUICK_EVALUATION
    )
    expected = (
        *read_report(small_run).provenance.split.held_out_episodes,
        *(f"episode_{i:06d}" for i in range(20, 30)),
    )
    assert read_report(again).provenance.split.held_out_episodes == expected


def test_the_control_is_the_runs_own_start(cli, small_run, tmp_path):
    untrained = read_report(cli.train(tmp_path / "run", "trainer.max_steps=0"))
    assert (
        untrained.metrics["state_probe_r2"].value
        == read_report(small_run).controls["random_encoder"]["state_probe_r2"].value
    )
    # Four held-out episodes are too few for a fail, but the gate shows that nothing was learned.
    assert (untrained.training.frames, untrained.verdict.status) == (0, "inconclusive")
    assert {gate.name: gate.result for gate in untrained.verdict.gates}["state_probe_margin"] == "fail"


def test_true_state_never_enters_training(cli, small_run, tmp_path):
    labelled = truejepa.load_episodes(SMALL_SOURCE)
    spec = labelled.spec.model_copy(update={"state_axes": ()})
    blind = stored(
        ListSource(spec, [replace(episode, state=None) for episode in labelled]), tmp_path / "data"
    )
    run = cli.train(tmp_path / "run", f"data.source={blind.directory}")
    assert_same_weights(run, small_run)
    assert read_report(run).metrics["state_probe_r2"].value is None
    assert read_report(run).verdict.status == "inconclusive"


def test_loader_workers_do_not_change_the_weights(cli, small_run, tmp_path):
    assert_same_weights(cli.train(tmp_path / "run", "data.num_workers=2"), small_run)


@pytest.mark.parametrize(
    "overrides",
    [
        "model/predictor=transformer data.window.horizon=3 data.window.stride=2 planner=icem",
        "model/predictor=transformer model.predictor.pooled=true planner=mppi",
        "model.num_frames=4 model.tubelet=2",
        "data.window.horizon=2 data.window.far_gap=0 loss.prediction.stop_gradient=true ~logger",
    ],
)
def test_other_shapes_train_and_plan(cli, tmp_path, overrides):
    run = cli.train(tmp_path / "run", *overrides.split())
    assert all(record.value is not None for record in read_report(run).metrics.values())
    assert read_report(run).metrics["skill_vs_identity"].value != 1


@pytest.mark.parametrize(("history", "horizon"), [(1, 1), (1, 3), (3, 1), (2, 3)])
def test_true_physics_predicts_every_target(history, horizon):
    shards = truejepa.load_episodes(f"{SMALL_SOURCE}&step_scale=0.005")
    shape = WindowShape(history=history, horizon=horizon, stride=2, far_gap=3)
    model = WorldModel(shards.spec, Architecture(predictor={"kind": "transformer", "history": history}))
    model.predictor.forward = lambda latents, actions, last_only: (
        latents + shape.stride * 0.005 * actions.unsqueeze(2)
    )[:, -1 if last_only else 0 :]
    objective = Objective(model, {"prediction": (1, PredictionLoss())})
    module = WorldModelModule(model, objective, shape, OptimizerSettings(), Augmentation(), seed=0)
    batch = Windows(shards, np.arange(5), shape, with_state=True).gather(np.arange(10))
    module.encode = lambda *_: batch.state.unsqueeze(2)
    outputs = module(batch)
    assert outputs.target.shape[1] == history + horizon - 1
    torch.testing.assert_close(outputs.predicted, outputs.target)
    predicted, target, _ = model.roll_out_window(batch.state[:, :-1].unsqueeze(2), batch.actions)
    torch.testing.assert_close(predicted, target)


def test_a_terminated_run_fails_and_keeps_its_logs(cli, run_expecting_error, tmp_path, monkeypatch):
    run, logged = tmp_path / "run", []

    def terminate(_):
        logged.append((run / "logs/version_0/metrics.csv").read_text())
        signal.raise_signal(signal.SIGTERM)

    before_step(monkeypatch, 5, terminate)
    assert "Stopped by SIGTERM at step 6, which is saved" in run_expecting_error(cli.train, run)
    assert "val/state_probe_r2" in logged[0]
    assert sorted(path.name for path in run.iterdir()) == ["checkpoints", "config.yaml", "logs"]


def test_a_report_never_stands_beside_another_checkpoint(
    cli, run_expecting_error, small_run, tmp_path, monkeypatch
):
    run = shutil.copytree(small_run, tmp_path / "run")
    assert "that run's own" in run_expecting_error(cli.eval, run, f"ckpt_path={small_run / CHECKPOINT}")
    before_step(monkeypatch, 17, lambda _: signal.raise_signal(signal.SIGTERM))
    run_expecting_error(cli.train, run, "trainer.max_steps=30", f"ckpt_path={run / CHECKPOINT}")
    assert not list(run.glob("report.*"))


def test_a_folder_name_is_never_read_as_a_number(cli, run_expecting_error, tmp_path):
    assert "No directory at 2024_01" in run_expecting_error(
        cli.train, tmp_path / "run", "data.source=2024_01"
    )


def test_a_tilde_is_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    cli.train("~/run", "trainer.max_steps=0")
    assert list(tmp_path.rglob("report.json")) == [tmp_path / "home/run/report.json"]


def test_clips_that_overlap_one_that_trains_are_not_scored(cli, tmp_path):
    footage = build_random_source([40] * 12)

    def clip(episode, first):
        # Each frame is stored twice, as for a sensor at half the rate.
        streams = {name: frames[first:][:25].repeat(2, axis=0) for name, frames in episode.streams.items()}
        per_step = {"actions": np.ones((49, 3), "f4"), "reward": np.ones(49, "f4")}
        return replace(episode, id=f"{episode.id}+{first}", streams=streams, state=None, **per_step)

    clips = [clip(episode, first) for episode in footage.items for first in (0, 15)]
    data = stored(ListSource(footage.spec.model_copy(update={"state_axes": ()}), clips), tmp_path / "data")
    run = cli.train(tmp_path / "run", f"data.source={data.directory}", "data.split.held_out=0.5")
    scored = read_report(run).provenance.split.held_out_episodes
    assert 0 < len(scored) == 2 * len({name.split("+")[0] for name in scored}) < 12


def test_gradients_are_clipped_in_mixed_precision(cli, tmp_path, monkeypatch):
    norms = []

    def note_norm(module, *_):
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in module.parameters()]).item())

    monkeypatch.setattr(WorldModelModule, "on_train_batch_end", note_norm)
    cli.train(tmp_path / "run", "trainer.precision=bf16-mixed", "trainer.gradient_clip_val=0.01")
    assert norms == pytest.approx([0.01] * 12, rel=1e-3)


@render_figures()
def test_any_streams_train_and_names_stay_text(cli, tmp_path, capfd):
    source = build_random_source([20] * 11 + [2], groups=6)
    source.items = [replace(e, id=f"={e.id} $x_^$ é", group=f"<b>[red]{e.group}") for e in source.items]
    run = cli.train(tmp_path / "run", f"data.source={stored(source, tmp_path / 'data').directory}")
    split = read_report(run).provenance.split
    assert (split.by, len(split.held_out_groups)) == ("group", 2)
    page = (run / "report.html").read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;[red]group" in page
    assert all(row["episode"].startswith("'=e") for row in samples_of(run))
    assert "unused: =e11" in capfd.readouterr().err


def test_two_restarts_end_with_the_weights_of_an_uninterrupted_run(cli, small_run, tmp_path, monkeypatch):
    def crash(_):
        raise OSError("power cut")

    for step, saved in (6, 4), (9, 8):
        before_step(monkeypatch, step, crash)
        with pytest.raises(SystemExit):
            cli.train(tmp_path / "run")
        assert Checkpoint(tmp_path / "run" / CHECKPOINT).training.steps == saved
    before_step(monkeypatch, 0, crash)
    shutil.copy(tmp_path / "run" / CHECKPOINT, tmp_path / "copy.ckpt")
    for run in (
        cli.train(tmp_path / "run"),
        cli.train(tmp_path / "elsewhere", f"ckpt_path={tmp_path}/copy.ckpt"),
    ):
        assert_same_weights(run, small_run)
        assert read_metrics(run) == read_metrics(small_run)
        assert Checkpoint(run / CHECKPOINT).curves == Checkpoint(small_run / CHECKPOINT).curves


def test_a_finished_run_is_kept_and_only_extended_on_request(cli, run_expecting_error, small_run, tmp_path):
    run = shutil.copytree(small_run, tmp_path / "run")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert "seed was 0" in run_expecting_error(cli.train, run, "seed=1")
    assert "No checkpoint" in run_expecting_error(cli.train, run, "ckpt_path=/no/such.ckpt")
    assert "ckpt_path=" in run_expecting_error(cli.train, run, "trainer.max_steps=18")
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert (cli.train(run) / CHECKPOINT).read_bytes() == before[run / CHECKPOINT]
    longer = cli.train(run, "trainer.max_steps=18", f"ckpt_path={run / CHECKPOINT}")
    assert read_report(longer).training.steps == 18
    assert list(Checkpoint(longer / CHECKPOINT).curves["val/state_probe_r2"]) == [4, 8, 12, 16, 18]


def test_the_last_step_is_validated_and_an_extension_starts_at_its_own_rate(cli, tmp_path, monkeypatch):
    run, rates = cli.train(tmp_path, "trainer.max_steps=6", "evaluator=[closed_loop]"), []
    assert list(Checkpoint(run).curves["val/state_probe_r2"]) == [4, 6]
    before_step(
        monkeypatch, 6, lambda module: rates.append(module.trainer.optimizers[0].param_groups[0]["lr"])
    )
    cli.train(run, "trainer.max_steps=9", f"ckpt_path={run}", "evaluator=[closed_loop]")
    assert rates == [pytest.approx(5e-4 / 4)]


def test_two_jobs_cannot_share_a_folder(cli, run_expecting_error, tmp_path):
    with lock_directory(tmp_path / "run"):
        assert "Another job is writing" in run_expecting_error(cli.train, tmp_path / "run")


def test_a_non_finite_loss_stops_the_run_and_spares_the_checkpoint(
    cli, run_expecting_error, tmp_path, monkeypatch
):
    before_step(
        monkeypatch,
        6,
        lambda module: module.objective.terms.inverse_dynamics.head[0].bias.data.fill_(torch.inf),
    )
    assert "loss became non-finite by step 8" in run_expecting_error(cli.train, tmp_path / "run")
    assert Checkpoint(tmp_path / "run" / CHECKPOINT).training.steps == 4
    assert all(weight.isfinite().all() for weight in read_weights(tmp_path / "run").values())
    assert not (tmp_path / "run" / "report.json").exists()


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.source=synthetic-dynamic://swipe-dot?colour=3", "Unknown key 'colour'"),
        ("data.source=/no/such/folder", "No directory"),
        ("model.patch_size=5", "patch_size=5 does not divide"),
        ("model.num_heads=5", "num_heads=5 does not divide"),
        ("data.window.stride=99", "Lower data.window.stride"),
        ("data.window.horizon=0", "data.window.horizon"),
        ("data.window.history=2", "model.predictor.history"),
        ("data.batch_size=0", "batch_size"),
        ("trainer.max_steps=-1", "max_steps"),
        ("trainer.num_nodes=2", "srun or torchrun"),
        ("loss.sigreg_loss_weight=-1", "sigreg_loss_weight"),
        ("+loss.typo_loss_weight=1", "has no term"),
        ("loss.sigreg.directions=0", "directions"),
        ("planner.elites=999", "elites"),
        ("evaluator.latents.state_axes=[z]", "'z', which is not a state axis"),
        ("seed=-1", "seed"),
        ("optimizer.betas=[0.9,1]", "betas"),
        ("head=reward", "far_gap=0"),
        ("head=distance data.window.horizon=2 data.window.targets=1", "targets=0"),
        ("+sed=5", "Unknown setting sed"),
        ("ckpt_path=/no/such.ckpt", "No checkpoint"),
        ("optimizer.lr=1e30", "non-finite"),
    ],
)
def test_bad_settings_are_named_and_leave_no_results(cli, run_expecting_error, tmp_path, override, expected):
    assert expected in run_expecting_error(cli.train, tmp_path / "run", *override.split())
    assert not [*tmp_path.rglob("*.ckpt"), *tmp_path.rglob("report.*")]


def test_specs_differ_only_where_both_state_a_fact():
    def spec(axes=None, rate=None):
        view = StreamSpec(kind="camera", shape=(3, 8, 8), rate=rate)
        return DataSpec(streams={"view": view}, action=ActionSpec(dim=2, axes=axes))

    ours = spec(("dx", "dy"), 30)
    assert not [*ours.iterate_differences(spec()), *ours.iterate_differences(spec(rate=29.97))]
    assert list(ours.iterate_differences(spec(("dy", "dx"), 5))) == [
        ("actions", "dx, dy", "dy, dx"),
        ("rate", "30 Hz", "5 Hz"),
    ]


def test_recordings_need_a_source(cli, run_expecting_error, tmp_path):
    assert "data.source" in run_expecting_error(cli.train_full, tmp_path / "run", "experiment=recordings")


def test_eval_refuses_data_that_the_model_cannot_read(cli, run_expecting_error, small_run, tmp_path):
    other = "data.source=synthetic-dynamic://swipe-dot"
    assert "streams view 3×16×16" in run_expecting_error(
        cli.eval, tmp_path / "eval", f"ckpt_path={small_run / CHECKPOINT}", other
    )
    assert "ckpt_path=" in run_expecting_error(cli.eval, tmp_path / "eval")


def test_the_validation_curve_probes_a_wrapping_axis_as_an_angle(cli, tmp_path):
    def train_with_state(name, transform):
        episodes = truejepa.load_episodes(SMALL_SOURCE)
        items = [replace(episode, state=transform(episode.state).astype("f4")) for episode in episodes]
        spec = episodes.spec.model_copy(update={"state_angles": episodes.spec.state_axes})
        source = stored(ListSource(spec, items), tmp_path / name / "data").directory
        run = cli.train(tmp_path / name / "run", f"data.source={source}", "evaluator=[closed_loop]")
        return Checkpoint(run).curves["val/state_probe_r2"]

    wrapped = train_with_state("wrapped", lambda state: (3 * state - 1.5) % (2 * np.pi))
    assert wrapped == pytest.approx(train_with_state("unwrapped", lambda state: 3 * state - 1.5), abs=1e-3)
