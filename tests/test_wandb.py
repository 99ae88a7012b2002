import json
import signal
from dataclasses import replace

import numpy as np
import pytest
import wandb_workspaces.workspaces as workspaces
from processes import ForkedCommand
from shortcuts import render_figures
from support import CHECKPOINT, SMALL_FEDERATION, SMALL_RUN, SMALL_TOUCH, ListSource, read_report, stored
from typer.testing import CliRunner
from wandb_files import offline_runs

import truejepa
from truejepa.cli.main import app
from truejepa.models.checkpoint import Checkpoint
from truejepa.reporting import canvas, comparison_figures, figures, run_files
from truejepa.training.module import WorldModelModule

OFFLINE = "logger=wandb", "logger.offline=true"
SUMMARIES = {"figures/learning_curves", "figures/touch_by_horizon", "figures/rollout_error"}


@pytest.fixture(scope="module", autouse=True)
def _private_wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        for name in "CACHE", "CONFIG", "DATA":
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.getbasetemp() / "wandb-home"))
        yield


@pytest.fixture(scope="module", params=["resident", "exportable"])
@render_figures()
def tracked(request, cli, tmp_path_factory):
    """A run with every kind of exhibit, and its comparison with a second evaluation."""
    directory, exportable = tmp_path_factory.mktemp("tracked"), request.param == "exportable"
    simulated = truejepa.load_episodes(SMALL_TOUCH[1].removeprefix("data.source="))
    spec = simulated.spec.model_copy(update={"exportable": exportable})
    episodes = [replace(episode, group=f"secret {episode.group}") for episode in simulated]
    shards = stored(ListSource(spec, episodes), directory / "data")
    overrides = *SMALL_TOUCH, f"data.source={shards.directory}", "evaluator.films.episodes=1", *OFFLINE
    run = cli.train(directory / "run", *overrides)
    arguments = [
        "compare",
        str(run),
        str(run / "samples.csv"),
        "--out",
        str(directory / "both"),
        "--wandb",
        "lab/x",
    ]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output or result.exception
    return directory, shards, exportable


def test_the_run_holds_config_curves_and_metrics_with_intervals(tracked):
    directory, _, _ = tracked
    [run], report = offline_runs(directory / "run"), read_report(directory / "run")
    assert (run.exit_code, run.config["loss"]["tactile_contact_loss_weight"]) == (0, 0.25)
    for name, curve in Checkpoint(directory / "run" / CHECKPOINT).curves.items():
        assert {row["step"]: row[name] for row in run.history if name in row} == pytest.approx(curve)
    last, record = run.history[-1], report.metrics["contact_mse"]
    logged = [last[f"eval/contact_mse{suffix}"] for suffix in ("", "_low", "_high")]
    assert logged == pytest.approx([record.value, *record.confidence_interval])
    assert last["persistence/contact_mse"] == pytest.approx(
        report.controls["persistence"]["contact_mse"].value
    )
    assert last["verdict/status"] == report.verdict.status
    assert [row["metric"] for row in run.table("tables/metrics") if row["who"] == "model"] == list(
        report.metrics
    )
    [compared] = offline_runs(directory / "both")
    assert compared.table("tables/comparison")[0]["metric"] == "contact_mse"
    assert compared.history[-1]["recommendation"].startswith("Keep")


def test_only_summaries_of_a_resident_source_are_in_the_files(tracked):
    directory, shards, exportable = tracked
    [run], [compared] = offline_runs(directory / "run"), offline_runs(directory / "both")
    files = [
        path for part in ("run", "both") for path in (directory / part / "wandb").rglob("*") if path.is_file()
    ]
    content = b"".join(path.read_bytes() for path in files)
    if exportable:
        # The control: what must not be found below does show up when it may.
        assert run.media() == SUMMARIES | {
            "figures/probed_against_true_state",
            "figures/held_out_data",
            "rollouts/0",
            "rollouts/1",
        }
        assert compared.media() == {"figures/forest_plot", "figures/one_rollout_frame_by_frame", "rollouts/0"}
        assert b"secret" in content
        return
    assert (run.media(), compared.media()) == (SUMMARIES, {"figures/forest_plot"})
    assert {path.suffix for path in files} <= {"", ".json", ".log", ".png", ".txt", ".wandb"}
    assert len({path.resolve() for path in files if path.suffix == ".png"}) == 4
    assert b"secret" not in content
    numbers = np.array([value for row in run.history for value in row.values() if isinstance(value, float)])
    for episode in shards:
        assert episode.id.encode() not in content
        for frames in episode.streams.values():
            assert not any(frame.tobytes()[100:132] in content for frame in frames)
        values = np.concatenate([episode.actions.ravel(), episode.state.ravel()])
        # Round values, such as a limit of 1, are no one's secret.
        values = np.unique(values[values != values.round(5)])
        assert not np.isin(values, numbers.astype(np.float32)).any()
        for value in values[:: len(values) // 20]:
            assert f"{float(value):.12g}"[:-1].encode() not in content
        assert episode.actions[3].tobytes() not in content
        assert episode.state[3].tobytes() not in content


def test_a_federation_sends_its_rounds_and_no_participants_name(cli, tmp_path):
    directory = cli.train(tmp_path, *SMALL_FEDERATION, *OFFLINE, "protocol.rounds=2")
    [run], federation = offline_runs(directory), read_report(directory).federation
    name = "rounds/naive_fedavg/frame_drift_deg"
    drifts = federation.get_series("naive_fedavg", "frame_drift_deg")
    assert {row["step"]: row[name] for row in run.history if name in row} == {6: drifts[1], 12: drifts[2]}
    assert run.media() == {
        f"figures/{n}" for n in ("round_by_round", "configured_noise", "learning_curves", "rollout_error")
    }
    assert "not differential privacy" in run.history[-1]["verdict/reasons"]
    assert not any(
        b"site_0" in path.read_bytes() for path in (directory / "wandb").rglob("*") if path.is_file()
    )


@render_figures()
def test_pictures_that_may_leave_draw_no_image_and_no_points(cli, small_run, tmp_path, monkeypatch):
    """A search of bytes cannot see into a PNG, so this looks at the figures that they are made from."""
    drawn, media = {}, []

    def png(figure):
        drawn[content := canvas.encode_png(figure)] = figure
        return content

    def keep(evaluation, original=run_files._build_media):
        media.append(original(evaluation))
        return media[-1]

    for module in figures, run_files, comparison_figures:
        monkeypatch.setattr(module, "encode_png", png)
    monkeypatch.setattr(run_files, "_build_media", keep)
    cli.eval(
        tmp_path / "run", f"ckpt_path={small_run / CHECKPOINT}", "evaluator.closed_loop.episodes=5", *OFFLINE
    )
    for picture in media[0].pictures:
        has_data = any(axes.images or axes.collections or axes.patches for axes in drawn[picture.png].axes)
        assert picture.shows_data == has_data, picture.title
    assert offline_runs(tmp_path / "run")[0].media() == SUMMARIES - {"figures/touch_by_horizon"}


def test_a_model_of_resident_data_paints_nothing_for_wandb(cli, tracked, tmp_path):
    directory, shards, exportable = tracked
    free = stored(
        ListSource(shards.spec.model_copy(update={"exportable": True}), list(shards)), tmp_path / "data"
    )
    given = (
        f"ckpt_path={directory / 'run' / CHECKPOINT}",
        f"data.source={free.directory}",
        "evaluator=[films]",
    )
    [run] = offline_runs(cli.eval(tmp_path / "run", *given, "evaluator.films.episodes=1", *OFFLINE))
    assert [row["step"] for row in run.history if "val/contact_mse" in row] == [4, 8, 12]
    assert (run.job_type, "rollouts/0" in run.media()) == ("eval", exportable)


@pytest.mark.parametrize(
    "protocol",
    [
        ["protocol=online", "protocol.rounds=0"],
        [*SMALL_FEDERATION, "protocol.controls=[]", "protocol.noise.levels=[]"],
    ],
)
def test_a_finished_run_brings_its_curves_when_repeated_with_wandb(cli, tmp_path, protocol):
    cli.train(tmp_path, *protocol)
    [run] = offline_runs(cli.train(tmp_path, *protocol, *OFFLINE))
    logged = {row["step"]: row["loss/total"] for row in run.history if "loss/total" in row}
    assert logged == pytest.approx(Checkpoint(tmp_path).curves["loss/total"])


def test_a_run_is_finished_on_failure_and_keeps_its_id(cli, run_expecting_error, tmp_path, monkeypatch):
    def hook(module, *_):
        if module.global_step == 2:
            signal.raise_signal(signal.SIGTERM)
        if module.global_step == 6:
            raise OSError("power cut")

    monkeypatch.setattr(WorldModelModule, "on_train_batch_start", hook)
    for _ in range(2):
        run_expecting_error(cli.train, tmp_path / "run", *OFFLINE)
    assert "different run" in run_expecting_error(cli.train, tmp_path / "run", *OFFLINE, "seed=1")
    monkeypatch.undo()
    runs = offline_runs(cli.train(tmp_path / "run", *OFFLINE))
    assert sorted(run.exit_code for run in runs) == [0, 1, 1]
    assert len({run.id for run in runs}) == 1


@pytest.mark.slow
def test_each_job_of_a_sweep_is_one_run_in_the_sweeps_group(tmp_path):
    swept = "trainer=ddp", "optimizer.lr=5e-4,1e-3,1e30", f"hydra.sweep.dir={tmp_path}/rates"
    assert ForkedCommand("-m", *SMALL_RUN, *OFFLINE, *swept).wait()[0] == 1
    runs = [run for part in ("0", "1", "2", "") for run in offline_runs(tmp_path / "rates" / part)]
    assert [(run.job_type, run.exit_code) for run in runs] == [
        *[("train", 0)] * 2,
        ("train", 1),
        ("comparison", 0),
    ]
    assert len({run.id for run in runs}) == 4
    assert {run.group for run in runs} == {f"{tmp_path.name}/rates"}
    assert [run.config["optimizer"]["lr"] for run in runs[:3]] == [5e-4, 1e-3, 1e30]
    assert [row["step"] for row in runs[0].history if "loss/total" in row] == [2, 4, 6, 8, 10, 12]


def test_the_dashboard_shows_only_what_runs_log(tracked, monkeypatch):
    directory, _, exportable = tracked
    saved = []
    monkeypatch.setattr(workspaces.Workspace, "save", lambda workspace: saved.append(workspace))
    assert "ENTITY/PROJECT" in CliRunner().invoke(app, ["dashboard", "touch"]).output
    assert CliRunner().invoke(app, ["dashboard", "lab/touch"]).exit_code == 0
    [workspace] = saved
    view = json.loads(workspace._to_model().model_dump_json())
    assert (view["entity"], view["project"]) == ("lab", "touch")
    panels = [panel for section in workspace.sections for panel in section.panels]
    shown = {
        key
        for p in panels
        for field in ("y", "metrics", "media_keys")
        for key in getattr(p, field, None) or ()
    }
    runs = offline_runs(directory / "run") + offline_runs(directory / "both")
    logged = {key for run in runs for row in run.history for key in row} | {
        k for run in runs for k in run.media()
    }
    # The grasp simulator has no goal to plan for.
    assert shown - logged == {"eval/success_rate", "random_actions/success_rate"} | (
        set() if exportable else {"rollouts/0"}
    )
