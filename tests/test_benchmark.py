"""The vision-action benchmark, through the command that users run."""

import csv
import json
import shutil

import numpy as np
import pytest
import yaml
from shortcuts import render_figures
from support import SMALL_BENCHMARK, SMALL_SOURCE, read_report
from typer.testing import CliRunner

from truejepa.cli.main import app
from truejepa.envs.play import parse_env_uri
from truejepa.models.checkpoint import Checkpoint
from truejepa.protocols.benchmark import continual
from truejepa.protocols.benchmark.benchmark_context import BenchmarkContext
from truejepa.protocols.session import TrainingSession

FAMILIES = (
    "performance_score scaling_data_exponent forward_transfer backward_transfer context_utilization "
    "activation_sparsity memory_horizon blackout_horizon generalization_gap generalization_gap_normalized spl"
)
PICTURES = (
    "Score by task,Scaling,Continual learning,Retention,Blackouts,Context,Activation sparsity,Generalisation"
)


@pytest.fixture(scope="module", autouse=True)
def _few_resamples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("truejepa.metrics.scaling.RESAMPLES", 10)
        patch.setattr("truejepa.stats.intervals.CROSSED_RESAMPLES", 20)
        yield


@pytest.fixture(scope="module")
@render_figures()
def run(cli, tmp_path_factory):
    return cli.train(tmp_path_factory.mktemp("benchmark"), *SMALL_BENCHMARK)


def trials(run, study, seed):
    stored = json.loads((run / f"studies/{study}/seed_{seed}.json").read_text())["trials"]
    return {(trial["who"], trial["condition"]): trial["values"] for trial in stored}


def test_one_command_gives_every_family_in_every_form(run):
    report, fields = read_report(run), yaml.safe_load((run / "metrics.yaml").read_text())
    assert set(FAMILIES.split()) <= fields.keys() == set(report.benchmark.metrics)
    for name, five in fields.items():
        assert list(five) == ["value", "confidence_interval", "sample_size", "computation_time", "notes"]
        assert five["value"] == report.metrics[name].value
        assert "Below the protocol: 2 of 5 seeds; 4 of 100 episodes" in five["notes"]
    # The agents of this run are barely trained, which leaves only these families without a value.
    needs_competence = "scaling_", "memory_", "blackout_", "context_", "generalization_gap_normalized"
    for name in (name for name, five in fields.items() if five["value"] is None):
        assert name.startswith(needs_competence)
        assert fields[name]["notes"].startswith("Undefined")
    assert "fewer than 3 sizes" in fields["scaling_model_exponent"]["notes"]
    assert "must start above 0.95" in fields["blackout_horizon"]["notes"]
    assert 0 <= fields["spl"]["value"] <= fields["navigation_success"]["value"] <= 1
    assert 0 < fields["activation_sparsity"]["value"] < 1
    assert "α = 0, since no task is of the 3D suite" in fields["performance_score"]["notes"]
    page = (run / "report.html").read_text()
    assert all(f'alt="{title}"' in page for title in [*PICTURES.split(","), "Paths on wall"])


def test_figures_follow_from_the_episodes_that_were_played(run):
    report = read_report(run)
    for model_name, records in ("model", report.metrics), ("fine_tuning", report.controls["fine_tuning"]):
        played = [trials(run, "continual", seed) for seed in (0, 1)]
        before, after = (
            np.mean([p[model_name, at]["return"] for p in played]) for at in ("(0, 0)", "(1, 0)")
        )
        assert records["backward_transfer"].value == pytest.approx((after - before) / (1 - 0.09))
    with (run / "episodes.csv").open() as file:
        rows = list(csv.DictReader(file))
    for name in "spl", "activation_sparsity", "generalization_gap", "performance_score":
        ours = [row for row in rows if row["metric"] == name]
        assert [row["seed"] for row in ours] == ["0"] * 4 + ["1"] * 4
        assert np.mean([float(row["value"]) for row in ours]) == pytest.approx(
            report.metrics[name].value, abs=1e-9
        )


def test_random_actions_do_not_follow_the_envs_own_draws():
    benchmark = BenchmarkContext(None, {}, seed=0, episodes=1000, episode_seed=0, device=None)
    with benchmark.create_runner(
        parse_env_uri("kinematic://swipe-dot?image_size=4&blackout=16").with_report_settings()
    ) as world:
        assert benchmark.play(world, None)["success"].mean() < 0.04


def test_the_control_without_history_trains_on_as_many_frames(run):
    ours, control = (
        Checkpoint(run / f"studies/agents/{name}/seed_1") for name in ("inertia", "inertia-no_history")
    )
    assert (ours.build_model().history, control.build_model().history, control.run.seed) == (4, 1, 1)
    assert control.training.frames == ours.training.frames


def test_a_second_call_does_only_the_work_that_is_new(cli, run_expecting_error, run, tmp_path, monkeypatch):
    directory = shutil.copytree(run, tmp_path / "again")
    monkeypatch.setattr(TrainingSession, "fit", None)
    changed = "tasks.wall.recipe.data.batch_size=4"
    assert "Or delete its agents" in run_expecting_error(cli.train, directory, *SMALL_BENCHMARK, changed)
    cli.train(directory, *SMALL_BENCHMARK, "protocol.studies.blackout.steps=[3]")
    before, after = read_report(run), read_report(directory)
    assert list(after.breakdowns["blackout"]) == ["0", "3"]
    assert yaml.safe_load((directory / "config.yaml").read_text())["protocol"]["studies"]["blackout"][
        "steps"
    ] == [3]
    assert after.provenance.config_sha256 != before.provenance.config_sha256
    assert all(after.metrics[name] == before.metrics[name] for name in ("spl", "scaling_prediction_error"))


def test_replay_keeps_its_share_and_fine_tuning_nothing(cli, tmp_path, monkeypatch):
    met, fit = [], TrainingSession.fit

    def noting(session, dataset, *rest, **options):
        met.append((session.steps, np.bincount(dataset.pools).tolist(), set(dataset.episodes)))
        fit(session, dataset, *rest, **options)

    monkeypatch.setattr(TrainingSession, "fit", noting)
    only = "protocol.seeds=1", "protocol.studies.continual.kept=0.2"
    others = [
        f"~protocol.studies.{name}" for name in ("score", "scaling", "context", "navigation", "blackout")
    ]
    cli.train(
        tmp_path,
        *SMALL_BENCHMARK,
        *only,
        *others,
        "~protocol.studies.sparsity",
        "~protocol.studies.generalization",
    )
    first, second, replay, tuning = met
    assert [segment[:2] for segment in met] == [(0, [15]), (0, [15]), (4, [15, 3]), (4, [15])]
    assert tuning[2] == second[2] < replay[2] < second[2] | {20 + index for index in first[2]}
    assert trials(tmp_path, "continual", 0).keys() >= {
        (model_name, "delay 2") for model_name in continual.METHODS
    }


def test_the_run_can_be_exported_and_compared_but_not_overwritten(cli, run_expecting_error, run, tmp_path):
    assert CliRunner().invoke(app, ["export", str(run), str(tmp_path / "bundle")]).exit_code == 0
    page = (tmp_path / "bundle/report.html").read_text()
    assert 'alt="Scaling"' in page
    assert 'alt="Paths on wall"' not in page
    assert (tmp_path / "bundle/metrics.yaml").read_text() == (run / "metrics.yaml").read_text()
    other = shutil.copy(tmp_path / "bundle/episodes.csv", tmp_path / "other.csv")
    compared = CliRunner().invoke(
        app, ["compare", str(run / "episodes.csv"), str(other), "--out", str(tmp_path / "c")]
    )
    assert compared.exit_code == 0, compared.output
    assert "that run's own" in run_expecting_error(cli.eval, run, f"ckpt_path={run}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("protocol.studies.score.tasks=[nope]", "unknown task nope"),
        ("tasks.wall.best_score=-1", "best_score must be above"),
        ("+tasks.wall.recipe.model.patch_size=5", "does not divide"),
        ("+tasks.wall.recipe.modle.depth=1", "Unknown setting modle"),
        ("tasks.clutter.source=gym://Corridor-v0?image_size=16", "no reward head"),
        ("tasks.clutter.source=gym://Blind-v0", "has no pixels"),
        ("+tasks.clutter.recipe.model.head.kind=distance", "No loss term trains"),
        (f"tasks.wall.source={SMALL_SOURCE.replace('=20', '=2')}", "Task wall: Of 2 episodes"),
        ("protocol.studies.context.task=wall", "no context to mask"),
        ("protocol.studies.generalization.variations=['hue=0']", "must change clutter"),
        ("protocol.studies.generalization.variations=['colour=1']", "Unknown key 'colour'"),
        ("protocol.studies.scaling.left_out.episodes=99", "asks for 99 episodes"),
        ("protocol.studies.scaling.widths=[8]", "6 points or more"),
        ("protocol.studies.continual.tasks=[turn_0,wall]", "recipe of turn_0"),
        ("tasks.turn_90.source=synthetic-dynamic://swipe-dot?image_size=32", "Choose tasks that agree"),
    ],
)
def test_a_benchmark_that_would_fail_is_refused_before_training(
    cli, run_expecting_error, tmp_path, override, message
):
    assert message in run_expecting_error(
        cli.train, tmp_path, *SMALL_BENCHMARK, "env_modules=[toy_envs]", override
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_two_ranks_share_the_work_and_give_the_same_figures(cli, run, tmp_path):
    ours, theirs = read_report(cli.train(tmp_path, *SMALL_BENCHMARK, "trainer.devices=2")), read_report(run)
    for name in "activation_sparsity", "scaling_prediction_error", "backward_transfer", "spl":
        assert ours.metrics[name].value == pytest.approx(theirs.metrics[name].value, rel=0.05)


@pytest.mark.experiment
def test_the_metrics_tell_better_agents_from_worse(cli, tmp_path):
    studies = "study=[navigation,context,continual]", "protocol.studies.continual.tasks=[turn_0,turn_180]"
    short = "protocol.studies.continual.delays=[]", "evaluator=[]", "trainer.max_steps=0"
    steps = "+tasks.inertia.recipe.trainer.max_steps=600", "tasks.wall.recipe.trainer.max_steps=1200"
    report = read_report(cli.train_full(tmp_path, "experiment=vision_action", *studies, *short, *steps))
    assert report.metrics["navigation_success"].value >= 0.97
    assert report.metrics["spl"].value >= 0.85
    assert report.controls["random_actions"]["spl"].value < 0.02
    conclusions = {
        test.subject: test.conclusion for test in report.benchmark.tests if "minus that of" in test.subject
    }
    assert list(conclusions.values()) == ["above"] * 4, conclusions


@pytest.mark.experiment
def test_the_agent_beats_random_play_in_minigrid_and_vizdoom(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    only = "study=[score]", "protocol.studies.score.tasks=[minigrid,defend_center]", "protocol.seeds=1"
    short = (
        "protocol.episodes=20",
        "evaluator=[]",
        "trainer.max_steps=0",
        "tasks.defend_center.recipe.trainer.max_steps=800",
    )
    run = cli.train_full(
        tmp_path,
        "experiment=vision_action_suites",
        *only,
        *short,
        "+tasks.minigrid.recipe.trainer.max_steps=600",
    )
    for scores in read_report(run).breakdowns["task"].values():
        random = scores.controls["random_actions"]["return"]
        assert scores.metrics["return"].confidence_interval[0] > random.confidence_interval[1]
