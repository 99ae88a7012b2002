"""`experiment=recordings` selects its recipe by the streams and actions of its data."""

from dataclasses import replace

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from support import ListSource, assert_same_weights, build_random_source, read_weights, stored

from truejepa.cli.config import resolve_config
from truejepa.models.checkpoint import Checkpoint
from truejepa.training.module import WorldModelModule


def compose_recordings(source):
    with initialize_config_module("truejepa.conf"):
        config = compose("train", ["experiment=recordings", "~logger", f"data.source='{source}'"])
    resolve_config(config)
    return OmegaConf.to_container(config)


def write_subset(directory, streams, has_actions):
    source = build_random_source([12, 12])
    selected = {name: source.spec.streams[name] for name in streams}
    spec = source.spec.model_copy(update={"streams": selected} | ({} if has_actions else {"action": None}))
    episodes = [
        replace(
            episode,
            streams={name: episode.streams[name] for name in streams},
            references={name: episode.references[name] for name in spec.tactile},
            actions=episode.actions if has_actions else None,
        )
        for episode in source.items
    ]
    stored(ListSource(spec, episodes), directory)
    return directory


@pytest.mark.parametrize(
    ("streams", "has_actions", "keypoints"),
    [
        (["view"], True, 16),
        (["view", "values"], True, 16),
        (["view"], False, 0),
        (["view", "tactile_left"], True, 0),
        (["tactile_left"], False, 0),
        (["values"], True, 0),
    ],
)
def test_only_cameras_with_actions_and_no_touch_get_keypoints(tmp_path, streams, has_actions, keypoints):
    config = compose_recordings(write_subset(tmp_path / "shards", streams, has_actions))
    assert config["model"]["keypoints"] == keypoints
    assert (config["optimizer"]["lr"], config["trainer"]["max_steps"]) == (
        (5e-3, 4500) if keypoints else (1e-4, 800)
    )


def test_a_missing_source_gets_the_usual_error(cli, run_expecting_error, tmp_path):
    overrides = "experiment=recordings", f"data.source={tmp_path / 'absent'}"
    message = run_expecting_error(cli.train_full, tmp_path / "run", *overrides)
    assert "No folder at" in message
    assert "interpolation" not in message


def test_keypoints_train_and_resume_beside_other_streams(cli, tmp_path, monkeypatch):
    stored(build_random_source([12] * 8), tmp_path / "shards")
    overrides = "experiment=recordings", f"data.source={tmp_path / 'shards'}", "model.keypoints=3"
    overrides += "trainer.max_steps=6", "evaluator=[closed_loop]"

    def fail_at_step_5(module, *_):
        if module.global_step == 5:
            raise OSError("interrupted")

    with monkeypatch.context() as patch:
        patch.setattr(WorldModelModule, "on_train_batch_start", fail_at_step_5)
        with pytest.raises(SystemExit):
            cli.train(tmp_path / "resumed", *overrides)
    assert Checkpoint(tmp_path / "resumed").training.steps == 4
    uninterrupted = cli.train(tmp_path / "uninterrupted", *overrides)
    assert_same_weights(cli.train(tmp_path / "resumed", *overrides), uninterrupted)
    name = "encoder.detectors.0.layers.0.weight"
    initial = Checkpoint(uninterrupted).untrained_model().state_dict()[name]
    assert not initial.equal(read_weights(uninterrupted)[f"model.{name}"])
