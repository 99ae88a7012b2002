"""What the entry points import, and which targets they instantiate."""

import json
import subprocess
import sys
import tomllib
from itertools import chain

import pytest
from omegaconf import OmegaConf
from packaging.requirements import Requirement
from support import ROOT, SMALL_RUN, SMALL_TOUCH
from typer.testing import CliRunner

from truejepa.cli.config import instantiate_target
from truejepa.cli.main import app
from truejepa.errors import ConfigError

SMALL_GYM = [
    "experiment=gym",
    "data.source=gym://MiniGrid-Empty-Random-6x6-v0?n_episodes=12&max_steps=12&image_size=16",
    "protocol.rounds=1",
]
# None in sys.modules makes an import raise ModuleNotFoundError.
TRAIN_WITHOUT_MODULES = """
import json, sys
sys.modules.update(av=None, wandb=None, h5py=None, onnxruntime=None)
from truejepa.cli.train import main
for sys.argv[1:] in json.loads(sys.argv[1]):
    main()
"""


def test_training_needs_no_pyav_or_wandb_and_prints_no_warning(tmp_path):
    experiments = {"default": [], "tactile": SMALL_TOUCH, "gym": SMALL_GYM}
    commands = [
        [*SMALL_RUN, *overrides, "trainer.max_steps=4", f"hydra.run.dir={tmp_path / name}"]
        for name, overrides in experiments.items()
    ]
    result = subprocess.run(
        [sys.executable, "-c", TRAIN_WITHOUT_MODULES, json.dumps(commands)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert {path.parent.name for path in tmp_path.glob("*/report.html")} == set(experiments)
    assert not list(tmp_path.glob("*/wandb"))
    assert "Warning:" not in result.stderr
    assert "nanobind" not in result.stderr


def test_build_instantiates_targets_outside_the_package_including_nested_ones(recwarn):
    layers = [{"_target_": "torch.nn.Linear", "in_features": 2, "out_features": 3}]
    config = OmegaConf.create({"term": {"_target_": "torch.nn.ModuleList", "modules": layers}})
    assert instantiate_target(config, "term")[0].weight.shape == (3, 2)
    assert not recwarn.list


def test_build_reports_a_missing_target_by_its_key():
    with pytest.raises(ConfigError, match="under term"):
        instantiate_target(OmegaConf.create({"term": {"_target_": "no_such_module.Loss"}}), "term")


@pytest.mark.parametrize("other_files", [[], ["episode_0.mp4"]])
def test_an_hdf5_import_without_h5py_says_how_to_get_it(tmp_path, monkeypatch, other_files):
    """A preview video beside the recording must not be imported in its place."""
    monkeypatch.setitem(sys.modules, "h5py", None)
    for module in "hdf5", "hdf5_files":
        monkeypatch.delitem(sys.modules, f"truejepa.data.importers.{module}", raising=False)
    (source := tmp_path / "source").mkdir()
    for name in "episode_0.hdf5", *other_files:
        (source / name).touch()
    result = CliRunner().invoke(app, ["import", str(source), str(tmp_path / "shards")])
    assert result.exit_code == 1
    assert all(part in result.output for part in ("needs h5py", "pip install", "Python 3.14"))
    assert not (tmp_path / "shards").exists()


def test_an_onnx_export_without_onnxruntime_says_how_to_get_it(small_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = CliRunner().invoke(app, ["export", str(small_run), str(tmp_path / "bundle"), "--onnx"])
    assert result.exit_code == 1
    assert all(part in result.output for part in ("needs onnxruntime", "pip install", "Python 3.14"))


def test_requirements_pin_every_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = {pin.name: pin for pin in map(Requirement, filter(lambda line: line[0] != "#", lines))}
    for text in chain(project["dependencies"], *project["optional-dependencies"].values()):
        if (requirement := Requirement(text)).name != "truejepa":
            assert requirement.name in pins, f"requirements.txt lacks {text}. Run `make lock`."
            [pinned] = pins[requirement.name].specifier
            assert pinned.operator == "=="
            assert requirement.specifier.contains(pinned.version, prereleases=True)
