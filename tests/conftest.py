import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import try_to_load_from_cache
from hypothesis import settings
from processes import fork_ranks
from shortcuts import render_figures, shorten_supervised_check, skip_rendering
from support import SMALL_RUN
from typer.testing import CliRunner

from truejepa import signals
from truejepa.cli import eval as eval_cli
from truejepa.cli import train as train_cli
from truejepa.cli.main import app
from truejepa.cli.sweeps import local
from truejepa.metrics.lpips import HUB_REPOSITORY, WEIGHTS_FILE

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRUEJEPA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _skip_rendering():
    with pytest.MonkeyPatch.context() as patch:
        skip_rendering(patch)
        yield


@pytest.fixture(autouse=True)
def _fork_ranks(request):
    # Not the `monkeypatch` fixture, which some tests undo.
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("spawns_ranks"):
            fork_ranks(patch, "forkserver")
        yield


@pytest.fixture(scope="session")
def public_data():
    if "TRUEJEPA_TEST_DATA" not in os.environ:
        pytest.skip("set TRUEJEPA_TEST_DATA to the folder of public test data")
    return Path(os.environ["TRUEJEPA_TEST_DATA"])


@pytest.fixture(scope="session")
def grasps(public_data, tmp_path_factory):
    """The public GelSight grasps as shards."""
    directory = tmp_path_factory.mktemp("grasps") / "shards"
    streams = ["--stream", "tactile_left=camera_0.avi", "--stream", "tactile_right=camera_2.avi"]
    result = CliRunner().invoke(
        app, ["import", str(public_data / "gelsight_grasps"), str(directory), *streams]
    )
    assert result.exit_code == 0
    return directory


@pytest.fixture(scope="session")
def vgg_weights():
    """Tests download nothing."""
    path = try_to_load_from_cache(HUB_REPOSITORY, WEIGHTS_FILE)
    if not isinstance(path, str):
        pytest.skip(f"run `hf download {HUB_REPOSITORY} {WEIGHTS_FILE}` to test LPIPS")
    return path


def call_entry_point(main, directory, overrides, is_small=True):
    """An entry point in this process, which spares the seconds that imports take."""
    with pytest.MonkeyPatch.context() as patch:
        if is_small:
            shorten_supervised_check(patch)
        patch.setattr(sys, "argv", ["script", *overrides, f"hydra.run.dir={directory}"])
        main()
    return directory


@pytest.fixture(scope="session")
def cli():
    return SimpleNamespace(
        train=lambda directory, *overrides: call_entry_point(
            train_cli.main, directory, [*SMALL_RUN, *overrides]
        ),
        train_full=lambda directory, *overrides: call_entry_point(
            train_cli.main, directory, overrides, is_small=False
        ),
        eval=lambda directory, *overrides: call_entry_point(eval_cli.main, directory, overrides),
    )


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """The launcher in this process, and its jobs too, which spares the seconds that each takes to import."""

    def run_here(_, jobs):
        for job in jobs:
            run.jobs.append(job.number)
            job.record("queued")
            with signals.defer_signals():
                job.run()

    def run(*overrides, here=True):
        run.jobs = []
        with monkeypatch.context() as patch:
            shorten_supervised_check(patch)
            if here:
                patch.setattr(local.LocalLauncher, "run", run_here)
            patch.setattr(
                sys, "argv", ["train", "-m", *SMALL_RUN, *overrides, f"hydra.sweep.dir={tmp_path}/sweep"]
            )
            train_cli.main()
        return tmp_path / "sweep"

    return run


@pytest.fixture
def run_expecting_error(capfd):
    """Calls an entry point that must fail without a traceback, and gives what it said."""

    def message(command, *arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            command(*arguments)
        output = capfd.readouterr().err
        assert stop.value.code != 0
        assert "Traceback" not in output
        return output

    return message


@pytest.fixture(scope="session")
@render_figures()
def small_run(cli, tmp_path_factory):
    """A finished run that tests may read but not change."""
    return cli.train(tmp_path_factory.mktemp("runs") / "small")


@pytest.fixture(scope="session")
def plain_run(cli, tmp_path_factory):
    """`experiment=swipe_dot` at its full length. Tests that use it form the xdist group plain_run."""
    return cli.train_full(tmp_path_factory.mktemp("runs") / "plain", "experiment=swipe_dot", "seed=11")
