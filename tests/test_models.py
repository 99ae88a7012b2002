import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from pydantic import ValidationError
from support import build_random_source, stored

from truejepa.data.simulated.swipe_dot import SwipeDotSource
from truejepa.data.windows import Windows, WindowShape
from truejepa.errors import ConfigError, DataError
from truejepa.models.architecture import Architecture
from truejepa.models.layers import Block, compute_attention
from truejepa.models.scaling import Standardize
from truejepa.models.world_model import WorldModel

PREDICTORS = [{"kind": "mlp"}, {"kind": "transformer"}, {"kind": "transformer", "pooled": True}]


def small_model(spec=None, **shape):
    """With every weight random, since an untrained predictor is the identity."""
    torch.manual_seed(0)
    spec = spec or SwipeDotSource(image_size=16).spec
    model = WorldModel(spec, Architecture(latent_dim=16, depth=1, patch_size=8, **shape))
    for parameter in model.predictor.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


@pytest.mark.parametrize(("num_frames", "tubelet", "tokens"), [(1, 1, 9), (4, 2, 18), (3, 3, 9), (2, 1, 18)])
def test_token_count(num_frames, tubelet, tokens):
    model = WorldModel(SwipeDotSource().spec, Architecture(num_frames=num_frames, tubelet=tubelet))
    assert model.encode({"view": torch.rand(2, 5, 3, 48, 48)}).shape == (2, 5, tokens, 128)


@pytest.mark.parametrize(("preset", "millions"), [("vit_tiny", 5.5), ("vit_small", 21.7), ("vit_base", 85.8)])
def test_presets_have_the_standard_sizes_at_224_pixels(preset, millions):
    with initialize_config_module("truejepa.conf"):
        shape = OmegaConf.to_container(compose("train", [f"model={preset}"]).model)
    with torch.device("meta"):
        model = WorldModel(SwipeDotSource(image_size=224).spec, Architecture(**shape))
    assert model.encoder.num_tokens == 196
    assert sum(p.numel() for p in model.encoder.parameters()) / 1e6 == pytest.approx(millions, abs=0.06)


def test_shapes_that_do_not_divide_are_refused():
    with pytest.raises(ConfigError, match="patch_size=16 does not divide the 50×50"):
        WorldModel(SwipeDotSource(image_size=50).spec, Architecture())
    with pytest.raises(ValidationError, match="num_heads=5 does not divide latent_dim=128"):
        Architecture(num_heads=5)
    with pytest.raises(ValidationError, match="tubelet=2 does not divide num_frames=3"):
        Architecture(num_frames=3, tubelet=2)


def test_a_block_equals_the_one_in_pytorch():
    block = Block(16, num_heads=4)
    theirs = torch.nn.TransformerEncoderLayer(16, 4, 64, 0, "gelu", batch_first=True, norm_first=True)
    theirs.self_attn.in_proj_weight, theirs.self_attn.in_proj_bias = block.qkv.weight, block.qkv.bias
    theirs.self_attn.out_proj, theirs.linear1, theirs.linear2 = block.projection, block.mlp[0], block.mlp[2]
    tokens = torch.randn(3, 7, 16)
    torch.testing.assert_close(block(tokens, None), theirs(tokens))


@pytest.mark.parametrize("length", [6, 40, 300])
def test_masked_attention_equals_the_fused_kernel(length):
    query, key, value = torch.randn(3, 2, 4, length, 8)
    causal = torch.ones(length, length, dtype=torch.bool).tril()
    expected = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    torch.testing.assert_close(compute_attention(query, key, value, causal), expected)


def test_the_public_encoder_sees_what_training_sees(tmp_path):
    shards = stored(build_random_source([6]), tmp_path / "data")
    model = small_model(shards.spec, num_frames=2)
    batch = Windows(shards, np.arange(1), WindowShape(horizon=5, num_frames=2), with_state=False).gather(
        np.arange(1)
    )
    frames = {name: torch.tensor(values)[None] for name, values in shards[0].streams.items()}
    scaled = {name: values if name == "values" else values / 255 for name, values in frames.items()}
    expected = model.encoder(batch.streams, batch.references)
    assert expected.shape == (1, 6, 2 * (2 + 1 + 1), 16)
    torch.testing.assert_close(model.encode(frames), expected)
    torch.testing.assert_close(model.encode(scaled), expected, atol=1e-4, rtol=0)


def test_wrong_input_to_the_encoder_is_explained():
    with pytest.raises(DataError, match=r"Give view with shape \(B, T"):
        small_model().encode({"view": torch.rand(2, 3, 16, 16)})


@pytest.mark.parametrize("predictor", PREDICTORS)
def test_a_predictor_uses_actions_and_never_the_future(predictor):
    model = small_model(predictor=predictor)
    tokens, actions = torch.randn(2, 3, 4, 16, requires_grad=True), torch.randn(2, 3, 2, requires_grad=True)
    model.predict(tokens, actions)[:, 1].square().sum().backward()
    has_history = predictor["kind"] == "transformer"
    for gradient in tokens.grad, actions.grad:
        assert [bool(gradient[:, step].any()) for step in range(3)] == [has_history, True, False]


@pytest.mark.parametrize("predictor", PREDICTORS)
def test_a_rollout_feeds_on_its_own_predictions(predictor):
    model = small_model(predictor=predictor)
    context, actions = torch.randn(2, 2, 4, 16), torch.randn(2, 5, 2)
    whole = torch.cat([model.to_latents(context), model.rollout(context, actions, steps=4)], dim=1)
    for step in range(2, 6):
        seen = slice(max(0, step - model.history), step)
        torch.testing.assert_close(whole[:, step], model.predict(whole[:, seen], actions[:, seen])[:, -1])


def test_standardising_spares_constant_coordinates():
    samples = torch.stack([torch.linspace(100, 300, 50), torch.full((50,), 0.1), torch.zeros(50)], dim=1)
    standardize = Standardize((3,))
    standardize.fit(samples)
    std, mean = torch.std_mean(standardize(samples), dim=0, correction=0)
    torch.testing.assert_close(std, torch.tensor([1.0, 0, 0]))
    torch.testing.assert_close(mean, torch.zeros(3))
