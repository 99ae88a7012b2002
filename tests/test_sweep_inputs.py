"""A sweep that is repeated after its data or code has changed."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import CHECKPOINT, build_random_source, read_status, stored

from truejepa.cli.sweeps.inputs import INPUTS_JSON, InputHasher
from truejepa.cli.sweeps.job import SweepJob

LOSS_SOURCE = """
from truejepa.losses.base import LossTerm

class Zero(LossTerm):
    def forward(self, outputs, batch):
        return outputs.pooled.sum() * 0
"""
FAST = "trainer.max_steps=2", "evaluator=[closed_loop]"


def read_files(directory):
    """All but multirun.yaml, which Hydra writes for every command."""
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != "multirun.yaml")
    return {path: path.read_bytes() for path in paths}


def import_data(directory, seed):
    shutil.rmtree(directory, ignore_errors=True)
    stored(build_random_source([20] * 12, seed=seed), directory)


@pytest.fixture
def user_loss(tmp_path, monkeypatch):
    """The path of a module with a loss, and the overrides that select it."""
    path = tmp_path / "modules/user_loss.py"
    path.parent.mkdir()
    path.write_text(LOSS_SOURCE)
    monkeypatch.syspath_prepend(path.parent)
    yield path, ["+loss.zero_loss_weight=1", "+loss.zero._target_=user_loss.Zero", *FAST]
    sys.modules.pop("user_loss", None)


def test_other_data_at_the_same_path_is_refused_and_changes_nothing(sweep, run_expecting_error, tmp_path):
    import_data(tmp_path / "data", seed=0)
    command = f"data.source={tmp_path}/data", *FAST
    before = read_files(directory := sweep(*command))

    import_data(tmp_path / "data", seed=1)
    for more in [], ["seed=1"], ["allow_code_change=true"]:
        message = run_expecting_error(sweep, *command, *more)
        assert f"The data at {tmp_path}/data has changed" in message
        assert "new hydra.sweep.dir" in message
    assert read_files(directory) == before

    import_data(tmp_path / "data", seed=0)
    sweep(*command)
    assert sweep.jobs == []

    # As 0.6.0 stored a job: only its checkpoint has a hash of the data.
    (directory / "0" / INPUTS_JSON).unlink()
    assert "The code of truejepa has changed" in run_expecting_error(sweep, *command)
    import_data(tmp_path / "data", seed=1)
    assert "has changed" in run_expecting_error(sweep, *command, "allow_code_change=true")
    assert read_files(directory)[directory / "0" / CHECKPOINT] == before[directory / "0" / CHECKPOINT]


def test_changed_code_is_refused_until_allowed_and_keeps_the_weights(sweep, run_expecting_error, user_loss):
    path, command = user_loss
    directory = sweep(*command)
    checkpoint = (directory / "0" / CHECKPOINT).read_bytes()
    path.write_text(LOSS_SOURCE + "# An edit.\n")
    assert "The code of user_loss has changed" in run_expecting_error(sweep, *command, "seed=0,1")

    sweep(*command, "allow_code_change=true")
    assert (sweep.jobs, (directory / "0" / CHECKPOINT).read_bytes()) == ([0], checkpoint)
    sweep(*command)
    assert sweep.jobs == []


def test_changes_between_submission_and_start_are_detected(
    sweep, run_expecting_error, user_loss, tmp_path, monkeypatch, capfd
):
    (path, command), run_job = user_loss, SweepJob.run

    def run_after(change):
        monkeypatch.setattr(SweepJob, "run", lambda job: (change(), run_job(job)))

    run_after(lambda: path.write_text(LOSS_SOURCE + "# An edit.\n"))
    directory = sweep(*command)
    assert "the code changed during this sweep" in capfd.readouterr().err
    assert "The code of user_loss has changed" in run_expecting_error(sweep, *command)

    import_data(tmp_path / "data", seed=0)
    run_after(lambda: import_data(tmp_path / "data", seed=1))
    assert "since this job was submitted" in run_expecting_error(sweep, f"data.source={tmp_path}/data", *FAST)
    assert (read_status(directory / "1").state, (directory / "1" / CHECKPOINT).exists()) == ("failed", False)


def test_hashes_cover_a_whole_package_and_the_data_spec(tmp_path, monkeypatch):
    for name in "__init__.py", "helpers.py", ".ipynb_checkpoints/helpers.py":
        (tmp_path / "user_package" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "user_package" / name).write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    import_data(tmp_path / "data", seed=0)
    config = {"data": {"source": f"{tmp_path}/data"}, "env_modules": ["user_package.envs"]}
    before = InputHasher().hash_inputs(config)

    (tmp_path / "user_package/.ipynb_checkpoints/helpers.py").write_text("")
    assert InputHasher().hash_inputs(config) == before
    (tmp_path / "user_package/helpers.py").write_text("")
    manifest = json.loads((manifest_path := tmp_path / "data/manifest.json").read_text())
    manifest["spec"]["streams"]["tactile_left"]["rate"] = 10
    manifest_path.write_text(json.dumps(manifest))
    after = InputHasher().hash_inputs(config)
    assert before.list_changed_code(after) == ["user_package"]
    assert before.list_changed_data(after) == [str(manifest_path)]


def test_a_stored_sweep_without_hashes_is_kept_whole(sweep, run_expecting_error, tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("formats") / "sweep-v1", tmp_path / "sweep")
    before = read_files(directory)
    assert "allow_code_change=true" in run_expecting_error(sweep)
    assert before.items() <= read_files(directory).items()


def test_the_fork_server_does_not_initialize_cuda():
    """On a build with CUDA, each of these two would initialize the driver, and no job could use a GPU."""
    script = """
import os, torch
def fail(*_):
    os._exit(3)
torch._C._cuda_getDeviceCount = torch._C._cuda_init = fail
torch.cuda._device_count_nvml = lambda: 1
import truejepa.cli.sweeps.forkserver
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
