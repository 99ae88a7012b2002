"""The verdict on trained models: cases of `benchmarks/verdicts.py` on one seed, and the report's overview."""

import csv
import functools
import importlib
import re

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression
from support import ROOT, SMALL_SOURCE, ListSource, read_report, stored

import truejepa
from truejepa.export.evidence import export
from truejepa.reporting.canvas import Media
from truejepa.reporting.run_files import render_report_page
from truejepa.reporting.terminal import print_report

SEED = 1


@pytest.fixture(scope="module")
def verdicts():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        return importlib.import_module("verdicts")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("verdicts")


@pytest.fixture(scope="module")
def evaluate_case(verdicts, directory):
    return functools.cache(lambda name: verdicts.evaluate_case(verdicts.CASES[name], SEED, directory))


@pytest.fixture(scope="module")
def sound_run(verdicts, directory):
    return verdicts.train_once(verdicts.CASES["dot"], SEED, directory)


def get_unmet_gates(report):
    return [gate.name for gate in report.verdict.gates if gate.result != "pass"]


def get_axis_r2(report, axis, control=None):
    scores = report.breakdowns["state_axis"][axis]
    return (scores.controls[control] if control else scores.metrics)["state_probe_r2"].value


def test_a_sound_model_passes_without_the_supervised_check(evaluate_case):
    report = evaluate_case("dot")
    assert (report.verdict.status, report.verdict.warnings, get_unmet_gates(report)) == ("pass", (), [])
    assert list(report.breakdowns["state_axis"]["x"].controls) == ["random_encoder", "linear_dynamics"]


def test_a_predictor_that_was_never_trained_fails_the_dynamics_gate(evaluate_case):
    report = evaluate_case("untrained_predictor")
    assert report.verdict.status == "fail"
    assert get_unmet_gates(report) == ["state_rollout_skill", "state_rollout_advantage"]
    assert "dynamics gate" in " ".join(report.verdict.reasons)


@pytest.mark.parametrize("name", ["ignores_actions", "diverges"])
def test_a_broken_predictor_fails(evaluate_case, name):
    report = evaluate_case(name)
    assert report.verdict.status == "fail"
    assert get_unmet_gates(report) == ["state_rollout_skill", "state_rollout_advantage"]


def test_an_encoder_that_only_identifies_the_episode_does_not_pass_on_its_predictor(evaluate_case):
    report = evaluate_case("episode_identity_graft")
    assert (report.verdict.status, get_unmet_gates(report)) == ("inconclusive", [])
    assert "barely vary within an episode" in report.verdict.reasons[0]


def test_a_predictor_that_moves_one_axis_only_does_not_pass(verdicts, directory):
    fault = verdicts.transform_actions(lambda actions: actions * torch.tensor([1, 0]))
    report = verdicts.evaluate_case(verdicts.Case("", is_sound=False, fault=fault), SEED, directory)
    assert (report.verdict.status, get_unmet_gates(report)) == ("inconclusive", [])
    assert "regression on the actions: y (" in report.verdict.reasons[0]


def test_an_untrained_model_fails(evaluate_case):
    report = evaluate_case("untrained")
    assert (report.verdict.status, report.metrics["state_probe_margin"].value) == ("fail", 0)


def test_a_collapsed_encoder_does_not_pass_though_its_scores_and_rank_look_healthy(evaluate_case):
    healthy, report = evaluate_case("dot"), evaluate_case("tiny_latents")
    for name in "state_probe_r2", "state_rollout_skill", "effective_rank":
        assert report.metrics[name].value == pytest.approx(healthy.metrics[name].value, rel=1e-2)
    assert report.verdict.status == "inconclusive"
    assert "collapse" in report.verdict.warnings[0]


def test_an_encoder_that_ignores_its_input_fails_on_axes_that_are_visible(evaluate_case):
    report = evaluate_case("ignores_input")
    assert report.metrics["latent_std_mean"].value > 0.3
    assert report.metrics["latent_std_input"].value == 0
    assert report.metrics["skill_vs_identity"].value is None
    assert min(get_axis_r2(report, axis, "supervised") for axis in "xy") > 0.7
    assert report.verdict.status == "fail"
    assert "collapse" in report.verdict.warnings[0]


@pytest.mark.parametrize(
    ("name", "stream"), [("state_in_input", "proprio"), ("rescaled_state_in_input", "joints_mm")]
)
def test_state_among_the_inputs_leaves_no_gate(evaluate_case, name, stream):
    report = evaluate_case(name)
    assert (report.verdict.status, report.metrics["state_probe_r2"].value) == ("inconclusive", None)
    assert f"stream {stream} contains the state x, y" in report.verdict.reasons[1]


def test_a_target_that_is_not_drawn_is_named_and_can_be_deselected(evaluate_case):
    report, deselected = evaluate_case("hidden_target"), evaluate_case("deselected_target")
    assert report.verdict.status == "inconclusive"
    assert re.search(
        r"read target_x .*, target_y .*evaluator\.latents\.state_axes", report.verdict.reasons[0]
    )
    assert deselected.verdict.status == "pass"
    assert get_axis_r2(deselected, "target_x") == get_axis_r2(report, "target_x") < 0.1
    expected = evaluate_case("dot").metrics["state_probe_r2"].value
    assert deselected.metrics["state_probe_r2"].value == pytest.approx(expected)


@pytest.mark.parametrize(("name", "kind"), [("angle", "angle"), ("quaternion", "quaternion")])
def test_a_rotation_is_probed_without_its_discontinuity(evaluate_case, name, kind):
    report = evaluate_case(name)
    assert (report.verdict.status, [axis.kind for axis in report.verdict.state_axes]) == ("pass", [kind])
    assert report.metrics["state_probe_r2"].value > 0.95


def test_a_few_episodes_with_idle_joints_are_inconclusive(cli, verdicts, sound_run, directory, tmp_path):
    shards = truejepa.load_episodes(verdicts.write_dataset("idle_joints", SEED + 1, directory))
    few = stored(ListSource(shards.spec, shards[:5]), tmp_path / "data").directory
    report = read_report(cli.eval(tmp_path / "eval", f"ckpt_path={sound_run}", f"data.source={few}"))
    assert (report.verdict.status, get_axis_r2(report, "idle") < 0) == ("inconclusive", True)
    assert "fitted on 75 frames" in report.verdict.reasons[-2]
    assert "Held-out episodes: 2" in report.verdict.reasons[-1]
    assert "supervised" not in report.breakdowns["state_axis"]["idle"].controls


@pytest.mark.parametrize(("evaluator", "missing"), [("latents", 2), ("rollout", 5)])
def test_a_removed_evaluator_is_a_missing_gate(cli, sound_run, tmp_path, evaluator, missing):
    verdict = read_report(cli.eval(tmp_path, f"ckpt_path={sound_run}", f"evaluator=[{evaluator}]")).verdict
    assert (verdict.status, [gate.result for gate in verdict.gates].count("missing")) == ("fail", missing)
    assert "`latents` and `rollout`" in verdict.reasons[0]


def test_a_run_and_its_bundle_are_judged_again_on_the_same_axes(cli, tmp_path):
    def get_gates(directory):
        return [(gate.name, gate.value) for gate in read_report(directory).verdict.gates]

    def evaluate_again(name, checkpoint, *overrides):
        return cli.eval(tmp_path / name, f"ckpt_path={checkpoint}", "evaluator=[latents,rollout]", *overrides)

    run = cli.train(tmp_path / "run", "evaluator.latents.state_axes=[1]", "evaluator.rollout.horizon=2")
    assert get_gates(evaluate_again("again", run)) == get_gates(run)
    other = evaluate_again("other", run, "evaluator.latents.state_axes=[0]")
    assert [axis.role for axis in read_report(other).verdict.state_axes] == ["gated", "deselected"]
    export(other, tmp_path / "bundle", run, onnx=False, page=False)
    assert get_gates(evaluate_again("of_bundle", tmp_path / "bundle")) == get_gates(other) != get_gates(run)
    card = (tmp_path / "bundle/README.md").read_text()
    assert all(f"| {gate.name} | {gate.result} |" in card for gate in read_report(other).verdict.gates)
    assert "| deselected |" in card


def test_moved_training_data_is_named_with_its_key(cli, run_expecting_error, tmp_path):
    episodes = truejepa.load_episodes(SMALL_SOURCE)
    source = stored(ListSource(episodes.spec, list(episodes)), tmp_path / "data").directory
    run = cli.train(
        tmp_path / "run", f"data.source={source}", "trainer.max_steps=0", "evaluator=[closed_loop]"
    )
    source.rename(tmp_path / "moved")
    assert "data.training_source=DATA" in run_expecting_error(cli.eval, tmp_path / "eval", f"ckpt_path={run}")
    overrides = f"ckpt_path={run}", f"data.training_source={tmp_path / 'moved'}", "evaluator=[latents]"
    assert (
        read_report(cli.eval(tmp_path / "eval", *overrides)).provenance.data_sha256
        == read_report(run).provenance.data_sha256
    )


def test_episodes_too_short_for_a_rollout_are_inconclusive(cli, sound_run, tmp_path):
    overrides = f"ckpt_path={sound_run}", "evaluator=[latents,rollout]", "evaluator.rollout.horizon=500"
    verdict = read_report(cli.eval(tmp_path, *overrides)).verdict
    assert verdict.status == "inconclusive"
    assert "Lower evaluator.rollout.horizon" in " ".join(verdict.reasons)


def test_the_dynamics_gate_can_be_reproduced_from_the_public_api(cli, sound_run, tmp_path):
    overrides = "evaluator=[rollout,latents]", "evaluator.latents.fit_windows_per_dim=1000"
    report = read_report(cli.eval(tmp_path, f"ckpt_path={sound_run}", *overrides))
    model, shards = truejepa.load_model(sound_run), truejepa.load_episodes(report.provenance.source)
    is_held_out = np.array([episode.id in report.provenance.split.held_out_episodes for episode in shards])
    tokens = model.encode({"view": torch.tensor(np.stack([episode.streams["view"] for episode in shards]))})
    state, actions = (np.stack([getattr(episode, key) for episode in shards]) for key in ("state", "actions"))
    latents = tokens.mean(dim=2).double().numpy()
    # The final LayerNorm makes the latents linearly dependent, so the regression needs a cutoff.
    mean, std = latents[~is_held_out].mean(axis=(0, 1)), latents[~is_held_out].std(axis=(0, 1))
    probe = LinearRegression(tol=1e-6)
    probe.fit((latents[~is_held_out].reshape(-1, len(mean)) - mean) / std, state[~is_held_out].reshape(-1, 2))

    def apply_probe(values):
        return (values - mean) / std @ probe.coef_.T + probe.intercept_

    starts = range(state.shape[1] - 4)
    future = np.stack([state[:, start + 1 : start + 5] for start in starts], axis=1)
    rollouts = [model.rollout(tokens[:, [t]], torch.tensor(actions[:, t : t + 4]), 4) for t in starts]
    predicted = apply_probe(torch.stack(rollouts, dim=1)[..., 0, :].double().numpy())
    last = apply_probe(latents[:, : len(starts)])
    baseline = LinearRegression().fit(last[~is_held_out].reshape(-1, 2), future[~is_held_out].reshape(-1, 8))
    blind = baseline.predict(last.reshape(-1, 2)).reshape(future.shape)
    variance = state[~is_held_out].var(axis=(0, 1))
    errors, blind_errors = (
        ((values - future)[is_held_out] ** 2 / variance).mean(axis=(2, 3)) for values in (predicted, blind)
    )
    expected = 1 - errors.mean() / blind_errors.mean()
    assert report.metrics["state_rollout_skill"].value == pytest.approx(expected, abs=1e-3)
    with (tmp_path / "samples.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == "state_rollout_error"]
    np.testing.assert_allclose([float(row["value"]) for row in rows], errors.ravel(), atol=1e-3)


def test_the_overview_names_the_data_inputs_gates_and_axes_as_text(evaluate_case, capsys):
    report = evaluate_case("deselected_target")
    provenance = report.provenance.model_copy(update={"source": "<b>[red]data"})
    report = report.model_copy(update={"provenance": provenance})
    capsys.readouterr()
    print_report(report)
    printed, page = capsys.readouterr().out, render_report_page(report, Media([], [], exportable=False))
    first_screens = "\n".join(printed.splitlines()[:30]), page.partition("<h2>Metrics")[0]
    for text, source in zip(first_screens, ("<b>[red]data", "&lt;b&gt;[red]data"), strict=True):
        for expected in source, "view (camera 3×16×16)", "higher is better", "target_y", "deselected":
            assert expected in text
        for gate in report.verdict.gates:
            assert re.search(rf"{gate.name}\b.{{1,60}}?pass", text, re.DOTALL)
    assert "skill_vs_identity ↓" in printed
