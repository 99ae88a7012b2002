"""A stored run stays the same run when config keys are added or classes move."""

import json
import shutil
from pathlib import Path

import pytest
import toy_envs  # noqa: F401 (registers the env of formats/v4)
from hydra import compose, initialize_config_module
from hydra.utils import get_object
from omegaconf import OmegaConf
from support import CHECKPOINT, assert_same_weights, read_report, read_status

from truejepa import recipe
from truejepa.cli.sweeps.sweep_index import SweepIndex, build_entry
from truejepa.files import hash_json
from truejepa.models.checkpoint import Checkpoint, save_checkpoint_file
from truejepa.recipe import VARIANT, list_differing_keys, normalize_config

FORMATS = Path(__file__).with_name("formats")
# The keys, targets and recipe hashes of several commands, as release 0.6.0 composed them.
RELEASED = json.loads((FORMATS / "config-0.6.0.json").read_text())
SHORT_PLANNING = (
    "evaluator=[closed_loop]",
    "evaluator.closed_loop.episodes=2",
    "evaluator.closed_loop.steps=2",
)


@pytest.mark.parametrize("command", RELEASED["recipe_sha256"])
def test_a_released_command_is_still_the_same_run(command):
    with initialize_config_module("truejepa.conf"):
        config = OmegaConf.to_container(compose("train", command.split()))
    added = {key: value for key, value in normalize_config(config).items() if key not in RELEASED["keys"]}
    assert not added, (
        f"These new keys make stored runs and sweeps different runs: {added}. Add each to ADDED_KEYS in "
        "src/truejepa/recipe.py, with the value that gives the earlier behaviour."
    )
    assert hash_json(normalize_config(config, VARIANT)) == RELEASED["recipe_sha256"][command], (
        f"A default of `{command}` changed, so its stored runs no longer resume with that command. "
        "Restore the default, or make the new recipe an experiment of its own."
    )


def test_the_jobs_of_a_stored_sweep_keep_their_directories():
    stored, entries = FORMATS / "sweep-v1", []
    with initialize_config_module("truejepa.conf"):
        for number in "10":
            config = compose("train", list(read_status(stored / number).overrides))
            entries.append(build_entry(OmegaConf.to_container(config), is_sound=True))
    assert SweepIndex(stored).numbers(entries) == [1, 0]


def test_every_released_target_exists_or_is_listed_as_moved():
    current_paths = {released: current for current, released in recipe.MOVED_TARGETS.items()}
    for released in RELEASED["targets"]:
        try:
            assert callable(get_object(current_paths.get(released, released)))
        except ImportError:
            pytest.fail(f"{released} moved. Add its new path to MOVED_TARGETS in src/truejepa/recipe.py.")


def test_an_added_key_counts_only_off_its_implied_value(monkeypatch):
    monkeypatch.setitem(recipe.ADDED_KEYS, "model.bias", True)
    assert list_differing_keys({"model": {}}, {"model": {"bias": True, "dropout": 0}}) == []
    assert list_differing_keys({"model": {}}, {"model": {"bias": False}}) == ["model.bias"]
    assert list_differing_keys({}, {"tasks": {"wall": {"recipe": {"model": {"bias": True}}}}}) == []
    assert list_differing_keys({}, {"other_model": {"bias": True}}) == ["other_model.bias"]


def copy_with_planner_target(run, directory, target):
    shutil.copytree(run, directory)
    contents = Checkpoint(run).contents
    contents["truejepa"]["run"]["config"]["planner"] |= {"_target_": target, "samples": 11}
    contents["truejepa"]["run"]["config"]["loss"]["sigreg"]["_target_"] = "released.SIGReg"
    save_checkpoint_file(contents, directory / CHECKPOINT)
    return directory


def test_a_run_resumes_and_keeps_its_planner_after_classes_moved(cli, small_run, tmp_path, monkeypatch):
    run = copy_with_planner_target(small_run, tmp_path / "run", "released.CEM")
    moved = {
        "truejepa.planning.planners.CEM": "released.CEM",
        "truejepa.losses.sigreg.SIGReg": "released.SIGReg",
    }
    monkeypatch.setattr(recipe, "MOVED_TARGETS", moved)
    evaluation = cli.eval(tmp_path / "eval", f"ckpt_path={run}", *SHORT_PLANNING)
    assert "samples=11" in read_report(evaluation).provenance.evaluators[0]
    assert_same_weights(cli.train(run), small_run)


def test_a_stored_target_is_never_instantiated(cli, small_run, tmp_path, capfd):
    run = copy_with_planner_target(small_run, tmp_path / "run", "no_such_module.Planner")
    evaluation = cli.eval(tmp_path / "eval", f"ckpt_path={run}", *SHORT_PLANNING)
    assert "samples=64" in read_report(evaluation).provenance.evaluators[0]
    assert "this run planned with no_such_module.Planner" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("version", "protocol"), [("v1", "central"), ("v2", "central"), ("v3", "federated"), ("v4", "benchmark")]
)
def test_every_stored_checkpoint_resumes_in_its_directory(cli, tmp_path, capfd, version, protocol):
    stored, run = Checkpoint(FORMATS / version / "last.ckpt"), tmp_path / "run"
    (run / CHECKPOINT).parent.mkdir(parents=True)
    shutil.copy(stored.path, run / CHECKPOINT)
    # As an experiment, the stored values lie over today's defaults, which supply the keys added since.
    settings = {key: value for key, value in stored.run.config.items() if key != "evaluator"}
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/stored.yaml").write_text("# @package _global_\n" + OmegaConf.to_yaml(settings))
    overrides = ["experiment=stored", f"protocol={protocol}", "evaluator=[]"]
    cli.train_full(run, f"--config-dir={tmp_path}", *overrides, *(["protocol.seeds=1"] * (version == "v4")))
    assert "Going on " in capfd.readouterr().err
    assert read_report(run).provenance.checkpoint_sha256 == stored.sha256
