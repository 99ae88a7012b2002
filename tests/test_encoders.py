"""The encoder registry, and pretrained encoders on tiny random ViTs that are saved to a directory."""

import contextlib
import copy
import json
import shutil
import sys

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from pydantic import ValidationError
from safetensors.torch import load_file, save_file
from support import (
    assert_same_weights,
    build_random_source,
    read_report,
    read_weights,
    stored,
)
from test_how_to import follow_section
from torch import nn
from typer.testing import CliRunner

from truejepa import load_model
from truejepa.cli.main import app
from truejepa.data.device_loading import ResidentLoader
from truejepa.data.features import FeatureCache
from truejepa.data.windows import Windows, WindowShape, sample_for_scaling
from truejepa.episode import DataSpec, StreamSpec
from truejepa.errors import CheckpointError, ConfigError, DataError, MissingDependencyError, TrainingError
from truejepa.files import hash_file
from truejepa.models import base_encoder
from truejepa.models.architecture import Architecture
from truejepa.models.base_encoder import BaseEncoder, register_encoder
from truejepa.models.checkpoint import CHECKPOINT, Checkpoint
from truejepa.models.pretrained_encoder import PretrainedEncoder
from truejepa.models.world_model import WorldModel

WIDTH, CPU = 16, torch.device("cpu")
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
VISION = SIZES | {"patch_size": 8, "image_size": 24}
SPEC = DataSpec(streams={"view": StreamSpec(kind="camera", shape=(3, 16, 16))})
DINOV2 = ["model/encoder=dinov2", "model.num_heads=2", "model.predictor.depth=1", "trainer.precision=32-true"]


def save_network(network, directory):
    network.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return directory


def build_network(model_type="dinov2", seed=7, **config):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **(config or VISION))
    return transformers.AutoModel.from_config(config).eval()


def build_model(directory, spec=SPEC, num_frames=1, **options):
    encoder = {"kind": "huggingface", "directory": directory and str(directory)} | options
    return WorldModel(spec, Architecture(latent_dim=WIDTH, num_frames=num_frames, encoder=encoder))


def restore_model(model):
    with torch.device("meta"):
        restored = WorldModel(model.spec, model.architecture)
    restored.load_state_dict(model.state_dict(), assign=True)
    return restored


def draw_images(size=16):
    return torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(1))


def normalize_images(images):
    return (images - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


def encode_images(model, images):
    return model.encode({"view": images[:, None]})[:, 0]


@pytest.fixture(scope="module")
def dinov2_directory(tmp_path_factory):
    network = build_network(**VISION, hidden_dropout_prob=0.5)
    return save_network(network, tmp_path_factory.mktemp("private-weights"))


@pytest.fixture(scope="module")
def overrides(dinov2_directory):
    return [*DINOV2, f"model.encoder.directory={dinov2_directory}"]


@pytest.fixture(scope="module")
def frozen_run(cli, overrides, dinov2_directory, tmp_path_factory):
    """Trained with a relative path, which must still resolve from another working directory."""
    with contextlib.chdir(dinov2_directory.parent):
        relative = f"model.encoder.directory={dinov2_directory.name}"
        return cli.train(
            tmp_path_factory.mktemp("runs") / "frozen", *overrides, relative, "evaluator.films.episodes=0"
        )


def test_a_frozen_run_can_be_fine_tuned_with_a_moving_average_target(cli, overrides, frozen_run, tmp_path):
    tuning = f"init_from={frozen_run}", "model.encoder.frozen=false", "model/target=ema", "evaluate=false"
    tuned = Checkpoint(cli.train(tmp_path / "run", *overrides, *tuning))
    assert "loss/sigreg" in tuned.curves
    assert "loss/sigreg" not in Checkpoint(frozen_run).curves
    before, after = (
        encode_images(run.build_model(), draw_images()) for run in (Checkpoint(frozen_run), tuned)
    )
    assert 0 < (after - before).norm() < 0.5 * before.norm()


@pytest.mark.parametrize(
    ("model_type", "prefix_count"),
    [
        ("dinov2", 1),
        ("dinov2_with_registers", 5),
        ("dinov3_vit", 1),
        ("vit", 1),
        ("deit", 2),
        ("ijepa", 0),
        ("clip", 1),
        ("siglip", 0),
    ],
)
def test_tokens_equal_the_patch_tokens_of_transformers(tmp_path, model_type, prefix_count):
    has_text = model_type in ("clip", "siglip")
    network = build_network(
        model_type, **({"vision_config": VISION, "text_config": SIZES} if has_text else {})
    )
    model, images = build_model(save_network(network, tmp_path)), draw_images()
    vision = network.vision_model if has_text else network
    expected = vision(normalize_images(images), interpolate_pos_encoding=True).last_hidden_state
    assert model.encoder.num_tokens == 4
    for candidate in model, restore_model(model):
        torch.testing.assert_close(encode_images(candidate, images), expected[:, prefix_count:])


def test_a_classifier_gives_its_backbone(tmp_path):
    network = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)).eval()
    model, images = build_model(save_network(network, tmp_path), image_size=24), draw_images()
    resized = nn.functional.interpolate(images, 24, mode="bicubic").clamp(0, 1)
    expected = network.vit(normalize_images(resized)).last_hidden_state[:, 1:]
    torch.testing.assert_close(encode_images(model, images), expected, atol=1e-4, rtol=0)


def test_tokens_equal_the_patch_tokens_of_timm(tmp_path):
    arguments = {"embed_dim": WIDTH, "depth": 1, "num_heads": 2, "patch_size": 8, "img_size": 24}
    arguments |= {"reg_tokens": 2}
    network = timm.create_model("vit_tiny_patch16_224", **arguments).eval()
    network.pretrained_cfg |= {"mean": MEAN, "std": STD}
    timm.models.save_for_hf(network, tmp_path, model_args=arguments, safe_serialization=True)
    network.set_input_size(img_size=16)
    images = draw_images()
    expected = network.forward_features(normalize_images(images))[:, 3:]
    for frozen in True, False:
        model = build_model(tmp_path, kind="timm", frozen=frozen)
        for candidate in model, restore_model(model):
            torch.testing.assert_close(encode_images(candidate, images), expected)
    with pytest.raises(DataError, match="huggingface for transformers, timm for timm"):
        build_model(tmp_path)


def test_streams_and_frames_are_encoded_separately_and_cached_features_are_equal(dinov2_directory, tmp_path):
    shards = stored(build_random_source([5, 7, 4, 6]), tmp_path / "shards", shard_bytes=4000)
    model, episodes = build_model(dinov2_directory, shards.spec, num_frames=2), np.array([3, 1])
    model.fit_input_scales(sample_for_scaling(shards, episodes, 1))
    windows = Windows(shards, episodes, WindowShape(horizon=1, num_frames=2), with_state=False)
    indices = np.arange(len(windows))
    batch = windows.gather(indices)
    tokens = model.encoder(batch.streams, batch.references)
    # In the order of their names: 2 × 4 tokens of touch, 2 of the vector, and 2 × 4 of the camera.
    assert tokens.shape[2] == model.encoder.num_tokens == 18
    torch.testing.assert_close(tokens[:, 0, 14:], model.encoder.backbone(batch.streams["view"][:, 0, 1]))
    first = batch.streams["values"][:, 0, 1]
    expected = (first - first.mean(dim=0)) / first.std(dim=0, correction=0)
    torch.testing.assert_close(tokens[:, 0, 9], expected[:, torch.arange(WIDTH) % 5])

    encoder = model.encoder.get_frame_encoder()
    windows.features = FeatureCache(shards, episodes, encoder, CPU)
    assert windows.features.build_file(encoder, CPU)
    assert windows.features.path.stat().st_size == (7 + 6) * 2 * 4 * WIDTH * 4
    draws = [(indices, np.tile([0, 1], (len(indices), 1)))]
    for cached in windows.gather(indices), *ResidentLoader(windows, draws, slice(None), CPU):
        streams = cached.streams | {"view": None, "tactile_left": None}
        torch.testing.assert_close(model.encoder(streams, {}), tokens)


def test_an_interrupted_or_truncated_cache_is_computed_again(dinov2_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("TRUEJEPA_CACHE", str(tmp_path))
    shards = stored(build_random_source([5, 7]), tmp_path / "shards")
    encoder = build_model(dinov2_directory, shards.spec).encoder.get_frame_encoder()
    cache = FeatureCache(shards, np.arange(2), encoder, CPU)

    def fail_on_second_episode(images):
        if len(images) == 7:
            raise KeyboardInterrupt
        return encoder.encode_images(images)

    with pytest.raises(KeyboardInterrupt):
        cache.build_file(encoder._replace(encode_images=fail_on_second_episode), CPU)
    assert not list(cache.path.parent.glob("*.f32"))
    cache.build_file(encoder, CPU)
    content = cache.path.read_bytes()
    cache.path.write_bytes(content[:-4])
    cache.build_file(encoder, CPU)
    assert cache.path.read_bytes() == content


def test_the_cache_key_depends_on_weights_and_image_size(dinov2_directory, tmp_path):
    models = [
        build_model(dinov2_directory),
        build_model(shutil.copytree(dinov2_directory, tmp_path / "copy")),
        build_model(dinov2_directory, image_size=24),
        build_model(
            save_network(build_network(seed=1, **VISION, hidden_dropout_prob=0.5), tmp_path / "other")
        ),
    ]
    original, copied, *others = (model.encoder.get_frame_encoder().sha256 for model in models)
    assert original == copied
    assert original not in others


def test_training_on_the_cache_equals_training_without_it(cli, overrides, frozen_run, tmp_path, monkeypatch):
    image_counts, encode = [], PretrainedEncoder.encode_images

    def count_images(self, images):
        image_counts.append(len(images))
        return encode(self, images)

    monkeypatch.setattr(PretrainedEncoder, "encode_images", count_images)
    cli.train(tmp_path / "other_seed", *overrides, "seed=1", "evaluate=false")
    assert image_counts == []
    uncached = cli.train(tmp_path / "uncached", *overrides, "data.recompute_features=true", "evaluate=false")
    assert image_counts
    assert_same_weights(uncached, frozen_run, tolerance=1e-5)
    assert read_weights(frozen_run)["model.predictor.change.weight"].any()
    for name in "loss/prediction", "val/skill_vs_identity", "val/latent_rms":
        assert Checkpoint(uncached).curves[name] == pytest.approx(
            Checkpoint(frozen_run).curves[name], rel=1e-5
        )


def test_augmentation_or_a_full_disk_bypasses_the_cache(cli, overrides, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TRUEJEPA_CACHE", str(tmp_path / "cache"))
    short = [*overrides, "evaluate=false", "trainer.max_steps=2"]
    cli.train(tmp_path / "augmented", *short, "augmentation=sessions")
    assert not (tmp_path / "cache/features").exists()
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    cli.train(tmp_path / "full", *short)
    assert "Set TRUEJEPA_CACHE to a larger disk" in capfd.readouterr().err
    assert not list(tmp_path.glob("cache/features/*.f32"))


def test_a_frozen_run_stores_hashes_and_has_a_random_control(frozen_run, dinov2_directory):
    checkpoint, images = Checkpoint(frozen_run), draw_images()
    for state in checkpoint.contents["state_dict"], checkpoint.contents["truejepa"]["initial_weights"]:
        assert not [key for key in state if "backbone" in key]
    stored_hash = bytes(checkpoint.contents["state_dict"]["model.encoder.weights_sha256"].tolist()).hex()
    assert stored_hash == hash_file(dinov2_directory / "model.safetensors")
    pretrained = encode_images(build_model(dinov2_directory), images)
    assert torch.equal(encode_images(checkpoint.build_model(), images), pretrained)

    random_state, control = torch.get_rng_state(), checkpoint.build_untrained_model()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert control.encoder.get_frame_encoder() is None
    expected = build_network(seed=checkpoint.run.seed)(normalize_images(images)).last_hidden_state[:, 1:]
    torch.testing.assert_close(encode_images(control, images), expected)
    assert (encode_images(control, images) - pretrained).abs().mean() > 0.1
    report = read_report(frozen_run)
    assert report.controls["random_encoder"]["state_probe_r2"].value != report.metrics["state_probe_r2"].value


def test_fine_tuning_resumes_exactly_and_needs_no_pretrained_weights_afterwards(
    cli, dinov2_directory, tmp_path, monkeypatch
):
    directory = shutil.copytree(dinov2_directory, tmp_path / "weights")
    settings = [
        *DINOV2,
        f"model.encoder.directory={directory}",
        "model.encoder.frozen=false",
        "evaluate=false",
    ]
    run, interrupted = cli.train(tmp_path / "run", *settings), tmp_path / "interrupted"
    encode = PretrainedEncoder.encode_images

    def fail_after_first_checkpoint(self, images):
        if (interrupted / CHECKPOINT).exists():
            raise TrainingError("Injected fault.")
        return encode(self, images)

    with monkeypatch.context() as patch:
        patch.setattr(PretrainedEncoder, "encode_images", fail_after_first_checkpoint)
        with pytest.raises(SystemExit):
            cli.train(interrupted, *settings)
    assert Checkpoint(interrupted).training.steps == 4
    assert_same_weights(cli.train(interrupted, *settings), run)
    pretrained = build_model(directory).encoder.backbone.state_dict()
    (directory / "model.safetensors").unlink()
    checkpoint, key = Checkpoint(run), "network.embeddings.patch_embeddings.projection.weight"
    trained, control = (
        m.encoder.backbone.state_dict()[key] for m in (load_model(run), checkpoint.build_untrained_model())
    )
    assert 0 < (trained - pretrained[key]).abs().max() < 0.005 < (control - pretrained[key]).abs().mean()


def test_every_trainable_parameter_gets_a_gradient_and_dropout_stays_off(dinov2_directory):
    model, images = build_model(dinov2_directory, frozen=False).train(), draw_images()
    tokens = encode_images(model, images)
    assert torch.equal(tokens, encode_images(model, images))
    tokens.square().sum().backward()
    without_gradient = {n: p.requires_grad for n, p in model.encoder.named_parameters() if p.grad is None}
    assert without_gradient == {"backbone.network.embeddings.mask_token": False}


def test_a_copy_of_a_frozen_encoder_saves_and_loads_on_its_own(dinov2_directory):
    model, clips = build_model(dinov2_directory), {"view": 255 * draw_images()[:, None, None]}
    duplicate = copy.deepcopy(model.encoder)
    duplicate.randomize_pretrained_weights()
    assert not torch.equal(duplicate(clips, {}), model.encoder(clips, {}))
    duplicate.load_state_dict(model.encoder.state_dict())
    assert torch.equal(duplicate(clips, {}), model.encoder(clips, {}))
    next(duplicate.parameters()).data.add_(1e-3)
    for method in duplicate.state_dict, duplicate.get_frame_encoder:
        with pytest.raises(CheckpointError, match=r"model\.encoder\.frozen=false"):
            method()


def test_a_bundle_holds_neither_frozen_weights_nor_their_path(
    frozen_run, dinov2_directory, tmp_path, monkeypatch
):
    run, directory, bundle = frozen_run, dinov2_directory, tmp_path / "bundle"
    result = CliRunner().invoke(app, ["export", str(run), str(bundle)])
    assert result.exit_code == 0, result.output
    for path in bundle.iterdir():
        assert b"private-weights" not in path.read_bytes(), path
    for path in bundle.glob("*.safetensors"):
        assert not [key for key in load_file(path) if "backbone" in key]
    assert hash_file(directory / "model.safetensors") in (bundle / "README.md").read_text()
    with pytest.raises(DataError, match="TRUEJEPA_ENCODER_DIRECTORY"):
        load_model(bundle)
    monkeypatch.setenv("TRUEJEPA_ENCODER_DIRECTORY", str(dinov2_directory))
    for build in Checkpoint.build_model, Checkpoint.build_untrained_model:
        from_run, from_bundle = (
            encode_images(build(Checkpoint(path)), draw_images()) for path in (run, bundle)
        )
        assert torch.equal(from_run, from_bundle)


@pytest.mark.parametrize("filename", ["model.safetensors", "config.json", "preprocessor_config.json"])
def test_changed_pretrained_files_are_refused(dinov2_directory, tmp_path, filename):
    directory = shutil.copytree(dinov2_directory, tmp_path / "weights")
    model, other = build_model(directory), save_network(build_network(seed=1), tmp_path / "other")
    (other / "preprocessor_config.json").write_text(json.dumps({"image_mean": STD, "image_std": STD}))
    shutil.copy(other / filename, directory)
    with pytest.raises(CheckpointError, match="but this model was trained with"):
        restore_model(model)
    with pytest.raises(CheckpointError, match="but this model was trained with"):
        build_model(directory).load_state_dict(model.state_dict())


def test_a_stored_model_keeps_its_hub_revision(dinov2_directory, tmp_path, monkeypatch):
    def refuse_download(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse_download)
    repository, images, models = tmp_path / "models--owner--tiny", draw_images(), []
    (repository / "refs").mkdir(parents=True)
    for seed, commit in enumerate(["a" * 40, "b" * 40]):
        save_network(build_network(seed=seed), repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)
        models.append(build_model(None, name="owner/tiny"))
    restored = restore_model(models[0])
    assert f"owner/tiny at {'a' * 40}" in restored.encoder.describe_origin()
    assert torch.equal(encode_images(restored, images), encode_images(models[0], images))
    assert not torch.equal(encode_images(restored, images), encode_images(models[1], images))
    with pytest.raises(DataError, match=r"Cannot download config\.json of owner/other"):
        build_model(None, name="owner/other")


def test_incomplete_or_pickled_weights_are_refused(dinov2_directory, tmp_path):
    path = shutil.copytree(dinov2_directory, tmp_path / "weights") / "model.safetensors"
    weights = load_file(path)
    save_file({key: value.clone() for key, value in weights.items() if key != "layernorm.bias"}, path)
    with pytest.raises(DataError, match=r"lacks 1 weights, such as layernorm\.bias"):
        build_model(path.parent)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(DataError, match="Check that its files are complete"):
        build_model(path.parent)
    path.unlink()
    torch.save(weights, path.with_name("pytorch_model.bin"))
    with pytest.raises(DataError, match="Pickled weights are never loaded"):
        build_model(path.parent)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_size": 20}, "image_size=20 is not a multiple .* Set it to 24"),
        ({"image_size": -8}, "image_size: Input should be greater than 0"),
        ({"frozn": True}, "unexpected keyword argument 'frozn'"),
        ({"kind": "mine"}, r"kinds are huggingface, timm, vit\. Import .* env_modules=\[MODULE\]"),
        ({"directory": None}, r"Set model\.encoder\.name"),
        ({"directory": None, "name": "./weights"}, r"Set model\.encoder\.directory=\./weights"),
        ({"spec": DataSpec(streams={"v": StreamSpec(kind="vector", shape=(2,))})}, "needs an image stream"),
        (
            {"spec": DataSpec(streams={**SPEC.streams, "v": StreamSpec(kind="vector", shape=(17,))})},
            "has 17 values",
        ),
    ],
)
def test_bad_settings_are_refused_by_name(dinov2_directory, options, message):
    with pytest.raises(ConfigError, match=message):
        build_model(**{"directory": dinov2_directory} | options)


def test_unsupported_models_and_features_are_refused(dinov2_directory, tmp_path, monkeypatch):
    encoder = {"kind": "huggingface", "directory": str(dinov2_directory)}
    with pytest.raises(ConfigError, match=r"Set model\.latent_dim=16"):
        WorldModel(SPEC, Architecture(encoder=encoder))
    with pytest.raises(ValidationError, match=r"set model/decoder=none model\.keypoints=0"):
        Architecture(encoder=encoder, keypoints=4, decoder={})
    (tmp_path / "config.json").write_text('{"model_type": "vit_mae"}')
    with pytest.raises(ConfigError, match="model_type=vit_mae"):
        build_model(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(MissingDependencyError, match=r"pip install '\.\[pretrained\]'"):
        build_model(dinov2_directory)


def test_a_registered_encoder_keeps_buffers_that_are_not_stored(monkeypatch):
    monkeypatch.setattr(base_encoder, "_encoder_classes", dict(base_encoder._encoder_classes))

    @register_encoder("mean_color")
    class MeanColorEncoder(BaseEncoder):
        num_tokens = 1

        def __init__(self, streams, architecture, gain):
            super().__init__()
            self.register_buffer("gain", torch.tensor(gain), persistent=False)
            self.linear = nn.Linear(3, architecture.latent_dim)

        def forward(self, clips, references):
            return self.linear(self.gain * clips["view"].mean(dim=(-2, -1)))

    model = WorldModel(SPEC, Architecture(encoder={"kind": "mean_color", "gain": 0.5}))
    assert torch.equal(
        encode_images(restore_model(model), draw_images()), encode_images(model, draw_images())
    )
    with pytest.raises(ConfigError, match="'vit' is already registered"):
        register_encoder("vit")(MeanColorEncoder)


@pytest.mark.slow
def test_add_an_encoder(tmp_path):
    run = follow_section("extending.md", "Add an encoder", tmp_path)
    checkpoint = Checkpoint(run / "bundle")
    trained, initial = read_weights(run), checkpoint.contents["truejepa"]["initial_weights"]
    assert not torch.equal(trained["model.encoder.layers.0.weight"], initial["encoder.layers.0.weight"])
    assert trained["model.encoder.standardize.mean"].mean() > 0
    assert checkpoint.contents["state_dict"]["model.encoder.standardize.mean"].isnan().all()
    assert read_report(run).controls["random_encoder"]["state_probe_r2"].value is not None
    with pytest.raises(ConfigError, match=r"Unknown model\.encoder\.kind=convolutional"):
        load_model(run)
