"""Whole experiments through the commands that users type."""

import shutil

import pytest
from support import CHECKPOINT, assert_same_weights, read_metrics, read_report, run_script

BRIEF_TOUCH_EVALUATION = "evaluator.contact.max_windows=512", "evaluator.lpips.max_windows=0"


def run_successfully(name, directory, *overrides):
    result = run_script(name, *overrides, f"hydra.run.dir={directory}")
    assert result.returncode == 0, result.stderr
    assert f"Verdict: {read_report(directory).verdict.status}" in result.stdout
    return read_report(directory)


@pytest.mark.experiment
def test_the_default_experiment_passes(tmp_path):
    report = run_successfully("train.py", tmp_path / "run", "seed=11")
    assert report.training.frames <= 300_000
    assert report.metrics["state_probe_r2"].value >= 0.999
    assert report.metrics["state_probe_margin"].value >= 0.15
    assert report.metrics["success_rate"].value >= 0.95
    assert report.metrics["success_rate"].sample_size == 100
    assert (report.verdict.status, report.verdict.warnings) == ("pass", ())


@pytest.mark.slow
@pytest.mark.xdist_group("plain_run")
def test_plain_swipe_dot_is_solved_but_proves_little(plain_run):
    report = read_report(plain_run)
    assert report.training.frames <= 50_000
    assert report.metrics["state_probe_r2"].value >= 0.9995
    assert report.verdict.status == "inconclusive"


@pytest.mark.experiment
def test_prediction_alone_collapses_and_is_caught(tmp_path):
    alone = ["loss.sigreg_loss_weight=0", "loss.inverse_dynamics_loss_weight=0", "trainer.max_steps=500"]
    verdict = run_successfully("train.py", tmp_path / "run", *alone).verdict
    assert verdict.status != "pass"
    assert "collapse" in verdict.warnings[0]


@pytest.mark.experiment
def test_a_short_tactile_run_beats_every_control(tmp_path):
    source = "data.source=synthetic-tactile://grasp?seed=11&n_episodes=800&steps=24&sessions=16"
    quick = "trainer.max_steps=900", "data.batch_size=48", *BRIEF_TOUCH_EVALUATION
    report = run_successfully("train.py", tmp_path / "run", "experiment=tactile", "seed=11", source, *quick)
    for control in "persistence", "no_contact", "shuffled_actions":
        assert report.metrics["contact_mse"].value < 0.6 * report.controls[control]["contact_mse"].value
        assert report.metrics["mask_iou"].value > 1.5 * report.controls[control]["mask_iou"].value
    assert report.metrics["onset_events"].value >= 30
    assert report.metrics["onset_recall"].value >= 0.8
    assert report.metrics["onset_median_steps"].value <= 1
    assert (report.verdict.status, report.verdict.warnings) == ("pass", ())


@pytest.mark.experiment
def test_the_anchored_method_brings_four_sites_to_one_frame(tmp_path):
    alone = "protocol.controls=[]", "protocol.noise.levels=[]", "evaluator=[latents]"
    source = "data.source=synthetic-dynamic://swipe-dot-sites?sites=4&n_episodes=960&distractors=3"
    report = run_successfully("train.py", tmp_path / "run", "experiment=federated", source, "seed=11", *alone)
    assert report.metrics["state_probe_r2"].value >= 0.98
    drifts = report.federation.series("model", "frame_drift_deg")
    assert drifts[5] < drifts[1] / 2


@pytest.mark.experiment
def test_real_grasps_beat_persistence_without_collapse(public_data, grasps, tmp_path):
    quick = *BRIEF_TOUCH_EVALUATION, "evaluator.rollout.max_windows=256", "evaluator.films.episodes=1"
    recipe = "experiment=recordings", "data.batch_size=12", "trainer.val_check_interval=800"
    report = run_successfully("train.py", tmp_path / "run", *recipe, f"data.source={grasps}", *quick)
    assert report.metrics["contact_mse_ratio"].value < 1
    assert report.metrics["contact_mse_drift"].value is not None
    split = report.provenance.split
    objects = [public_data / "gelsight_grasps" / name for name in split.held_out_groups]
    assert len(split.held_out_episodes) == sum(len(list(directory.iterdir())) for directory in objects) > 0
    assert report.metrics["latent_std_time"].value > 0.05
    assert report.metrics["skill_vs_identity"].value is not None
    assert (report.verdict.status, report.verdict.warnings) == ("inconclusive", ())
    assert "no ground-truth gate" in report.verdict.reasons[0]
    run_successfully("eval.py", tmp_path / "eval", f"ckpt_path={tmp_path / 'run' / CHECKPOINT}", *quick)
    assert read_metrics(tmp_path / "eval") == read_metrics(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiling_does_not_change_the_result(cli, tmp_path):
    eager, compiled = (
        cli.train(tmp_path / str(flag), "trainer.precision=32-true", f"trainer.compile={flag}")
        for flag in (False, True)
    )
    assert_same_weights(eager, compiled, tolerance=1e-4)
