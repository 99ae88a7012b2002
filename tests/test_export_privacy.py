"""A bundle contains no local path, and no image of data that is not exportable."""

import shutil
from pathlib import Path

import pytest
import torch
import toy_envs  # noqa: F401 (registers Corridor-v0)
from safetensors.torch import load_file
from support import (
    SMALL_FEDERATION,
    SMALL_SITES,
    ListSource,
    build_random_source,
    read_metrics,
    read_report,
    stored,
)

import truejepa
from truejepa.errors import CheckpointError, DataError
from truejepa.evaluation.suite import evaluate
from truejepa.export.evidence import export
from truejepa.models.checkpoint import Checkpoint, hash_weights, load_checkpoint_file, save_checkpoint_file
from truejepa.models.image_means import get_image_means
from truejepa.redaction import REDACTED_PATH, PathRedactor

FORMATS = Path(__file__).with_name("formats")
DIRECTORY_NAME = "confidential"
LPIPS_WEIGHTS = f"evaluator.lpips.weights=models/{DIRECTORY_NAME}"


def export_bundle(run, output_directory, checkpoint_path=None):
    export(run, output_directory, checkpoint_path, onnx=False, page=False)
    return output_directory


def find_files_containing(directory, content):
    return [path.name for path in directory.iterdir() if content in path.read_bytes()]


def assert_no_mean_image(bundle, checkpoint_path):
    means = get_image_means(truejepa.load_model(checkpoint_path))
    assert means
    for mean in means.values():
        assert not find_files_containing(bundle, mean.numpy().tobytes()[:256])
        for path in bundle.glob("*.safetensors"):
            images = [tensor for tensor in load_file(path).values() if tensor.shape == mean.shape]
            assert images
            assert all(image.isnan().all() for image in images)


def write_copy(source, directory, **spec_changes):
    episodes = truejepa.load_episodes(source)
    return stored(
        ListSource(episodes.spec.model_copy(update=spec_changes), list(episodes)), directory
    ).directory


@pytest.fixture(scope="module")
def recorded(cli, tmp_path_factory):
    """The data, run and bundle directories of a model that was trained on recordings."""
    root = tmp_path_factory.mktemp(DIRECTORY_NAME)
    data = stored(build_random_source([20] * 8), root / "data").directory
    run = cli.train(root / "run", f"data.source={data}", LPIPS_WEIGHTS)
    return data, run, export_bundle(run, root / "bundle")


def test_bundle_contains_no_mean_image_and_no_path(recorded):
    _, run, bundle = recorded
    assert {"config.yaml", "report.json", "report.html"} <= {
        path.name for path in run.iterdir() if path.is_file() and DIRECTORY_NAME.encode() in path.read_bytes()
    }
    assert not find_files_containing(bundle, DIRECTORY_NAME.encode())
    assert_no_mean_image(bundle, run)


def test_bundle_scores_the_same_on_moved_training_data(cli, recorded, tmp_path):
    data, run, bundle = recorded
    moved = shutil.copytree(data, tmp_path / "moved")
    again = cli.eval(tmp_path / "again", f"ckpt_path={bundle}", f"data.source={moved}")
    assert read_metrics(again) == read_metrics(run)
    for field in "controls_sha256", "config_sha256", "checkpoint_sha256", "split":
        assert getattr(read_report(again).provenance, field) == getattr(read_report(run).provenance, field)
    expected = hash_weights(truejepa.load_model(run))
    assert hash_weights(truejepa.load_model(bundle, training_source=moved)) == expected
    reexported = export_bundle(again, tmp_path / "reexported", bundle)
    assert hash_weights(truejepa.load_model(reexported, training_source=moved)) == expected


def test_bundle_without_its_training_data_is_refused(cli, run_expecting_error, recorded, tmp_path):
    data, run, bundle = recorded
    other = stored(build_random_source([20] * 8, seed=1), tmp_path / "other").directory
    with pytest.raises(DataError, match=r"load_model\(BUNDLE, training_source=DATA\)"):
        truejepa.load_model(bundle)
    with pytest.raises(DataError, match="does not reproduce it"):
        truejepa.load_model(bundle, training_source=other)
    assert "Give data.source=DATA" in run_expecting_error(cli.eval, tmp_path / "a", f"ckpt_path={bundle}")
    message = run_expecting_error(cli.eval, tmp_path / "b", f"ckpt_path={bundle}", f"data.source={other}")
    assert "data.training_source=DATA" in message
    actual, expected = (
        evaluate(checkpoint, [], torch.device("cpu"), str(other)).context
        for checkpoint in (Checkpoint(bundle, training_source=data), Checkpoint(run))
    )
    assert hash_weights(actual.model) == hash_weights(expected.model)


def test_export_refuses_a_mean_that_cannot_be_recomputed(cli, recorded, tmp_path):
    contents = load_checkpoint_file(Checkpoint(recorded[1]).path)
    for weights in contents["state_dict"], contents["truejepa"]["initial_weights"]:
        for key in (key for key in weights if key.endswith("standardize.mean")):
            weights[key] = weights[key] + 1
    save_checkpoint_file(contents, path := tmp_path / "altered.ckpt")
    scored = cli.eval(tmp_path / "scored", f"ckpt_path={path}", "evaluator=[]")
    with pytest.raises(CheckpointError, match="cannot be recomputed"):
        export_bundle(scored, tmp_path / "bundle", path)
    assert not (tmp_path / "bundle").exists()


def test_exportable_data_keeps_its_mean_but_not_its_path(cli, recorded, tmp_path):
    data = write_copy(recorded[0], tmp_path / f"R&D {DIRECTORY_NAME}", exportable=True)
    run = cli.train(tmp_path / "run", f"data.source='{data}'", LPIPS_WEIGHTS, "trainer.max_steps=0")
    bundle = export_bundle(run, tmp_path / "bundle")
    assert not find_files_containing(bundle, DIRECTORY_NAME.encode())
    assert hash_weights(truejepa.load_model(bundle)) == hash_weights(truejepa.load_model(run))


@pytest.mark.parametrize("has_probe_directory", [False, True])
def test_federated_bundle_restores_every_model(cli, tmp_path, has_probe_directory):
    data, probe = write_copy(SMALL_SITES, tmp_path / DIRECTORY_NAME / "data"), f"{SMALL_SITES}&seed=5"
    if has_probe_directory:
        probe = write_copy(probe, tmp_path / DIRECTORY_NAME / "probe", exportable=True)
    overrides = f"data.source={data}", f"protocol.probe.source={probe}", "protocol.rounds=1"
    run = cli.train(tmp_path / "run", *SMALL_FEDERATION, *overrides, "trainer.max_steps=1")
    bundle = export_bundle(run, tmp_path / "bundle")
    assert not find_files_containing(bundle, DIRECTORY_NAME.encode())
    if not has_probe_directory:
        assert_no_mean_image(bundle, run)
    checkpoint = Checkpoint(bundle, training_source=None if has_probe_directory else data)
    expected = read_report(run).provenance.controls_sha256
    assert len(checkpoint.rivals) == 6
    assert all(hash_weights(checkpoint.rival(name)) == expected[name] for name in checkpoint.rivals)


def test_online_bundle_restores_its_mean_from_the_initial_episodes(cli, tmp_path):
    overrides = [
        "experiment=gym",
        "data.source=gym://Corridor-v0?image_size=16&n_episodes=40",
        "data.window.horizon=1",
        "protocol.rounds=1",
        "protocol.episodes=2",
        "trainer.max_steps=2",
        "evaluator=[closed_loop]",
    ]
    run = cli.train(tmp_path / "run", *overrides)
    bundle = export_bundle(run, tmp_path / "bundle")
    assert_no_mean_image(bundle, run)
    assert hash_weights(truejepa.load_model(bundle)) == hash_weights(truejepa.load_model(run))


@pytest.mark.parametrize("version", ["v1", "v3", "v4"], ids=["central", "federated", "benchmark"])
def test_stored_checkpoint_is_exported_and_restored(cli, tmp_path, version):
    path = FORMATS / version / "last.ckpt"
    scored = cli.eval(tmp_path / "scored", f"ckpt_path={path}", "evaluator=[]")
    bundle = export_bundle(scored, tmp_path / "bundle", path)
    assert_no_mean_image(bundle, path)
    assert hash_weights(truejepa.load_model(bundle)) == hash_weights(truejepa.load_model(path))


def test_redactor_replaces_paths_and_nothing_else():
    config = {
        "data": {"source": "shards"},
        "probe": {"source": "gym://CartPole-v1"},
        "loss": {"table": "/srv/lab data/table.npy", "files": ["~/a.npy"], "cache_dir": "cache/run/"},
        "model": {"repository": "facebook/dinov2-small", "monitor": "val/loss"},
    }
    redactor = PathRedactor(config)
    assert redactor.redact(config) == config | {
        "data": {"source": REDACTED_PATH},
        "loss": {"table": REDACTED_PATH, "files": [REDACTED_PATH], "cache_dir": REDACTED_PATH},
    }
    text = f"Four shards: '/srv/lab data/table.npy', {Path.home()}/a.npy and cache/run/x, 3 steps/s."
    assert (
        redactor.redact(text)
        == f"Four shards: '{REDACTED_PATH}', {REDACTED_PATH} and {REDACTED_PATH}/x, 3 steps/s."
    )
    assert redactor.redact({"held_out_episodes": ["/demo_0"]}) == {"held_out_episodes": ["/demo_0"]}
