"""The moving-average target encoder and masked-token prediction."""

import numpy as np
import pytest
import torch
from support import SMALL_TOUCH, assert_same_weights, build_random_source, read_weights, stored

from truejepa.data.windows import Windows, WindowShape
from truejepa.losses.base import Outputs
from truejepa.losses.masked_prediction import MaskedPredictionLoss
from truejepa.models.architecture import Architecture
from truejepa.models.checkpoint import Checkpoint
from truejepa.models.world_model import WorldModel
from truejepa.training.module import WorldModelModule

EMA = "model/target=ema", "evaluate=false"
MASKED = "loss.masked_prediction_loss_weight=1"


def test_the_target_is_the_moving_average_of_the_encoder(cli, tmp_path, monkeypatch):
    history = []

    def record_weight(module, *_):
        history.append(module.model.encoder.tokenizers[0].positions.detach().double())

    monkeypatch.setattr(WorldModelModule, "on_train_batch_start", record_weight)
    weights = read_weights(cli.train(tmp_path / "run", *EMA, "target.decay=0.8"))
    initial, *later = *history, weights["model.encoder.tokenizers.0.positions"].double()
    expected = 0.8**12 * initial + sum(0.2 * 0.8**age * weight for age, weight in enumerate(later[::-1]))
    torch.testing.assert_close(
        weights["target_encoder.encoder.tokenizers.0.positions"], expected.float(), atol=5e-7, rtol=0
    )


def test_the_targets_come_from_the_average_without_a_gradient(cli, tmp_path, monkeypatch):
    checked_steps = []

    def check_targets(module, batch, _):
        outputs, stale = module(batch), module.target_encoder.encoder(batch.streams, batch.references)
        assert outputs.predicted.requires_grad
        assert not outputs.target.requires_grad
        assert torch.equal(outputs.target, module.model.to_latents(stale)[:, 1 : 1 + outputs.target.shape[1]])
        assert torch.equal(stale, module.encode(batch.streams, batch.references)) == (module.global_step == 0)
        checked_steps.append(module.global_step)

    monkeypatch.setattr(WorldModelModule, "on_train_batch_start", check_targets)
    cli.train(tmp_path / "run", *EMA, "trainer.max_steps=3")
    assert checked_steps == [0, 1, 2]


@pytest.mark.parametrize("experiment", [[], SMALL_TOUCH])
def test_masked_prediction_learns_and_resumes_exactly(experiment, cli, tmp_path):
    overrides = *EMA, *experiment, MASKED
    with pytest.raises(SystemExit):
        cli.train(
            tmp_path / "resumed",
            *overrides,
            "+callbacks.stop={_target_:custom_callbacks.TerminateAtBatch,batch_count:5}",
        )
    assert Checkpoint(tmp_path / "resumed").training.steps == 5
    runs = [cli.train(tmp_path / name, *overrides) for name in ("resumed", "straight")]
    assert_same_weights(*runs)
    curve = Checkpoint(runs[1]).curves["loss/masked_prediction"]
    assert curve[12] < curve[2]


def test_masked_pixels_reach_the_loss_only_through_the_targets(tmp_path):
    source = build_random_source([6])
    source.spec = source.spec.model_copy(update={"streams": {"view": source.spec.streams["view"]}})
    for episode in source.items:
        del episode.streams["tactile_left"], episode.streams["values"], episode.references["tactile_left"]
    batch = Windows(
        stored(source, tmp_path / "shards"), np.array([0]), WindowShape(), with_state=False
    ).gather(np.array([0]))
    model = WorldModel(source.spec, Architecture(latent_dim=16, depth=1, patch_size=4, num_heads=2))
    term = MaskedPredictionLoss(mask_fraction=0.5)
    term.setup(model)
    order = term.sample_noise(0, torch.device("cpu"))
    assert (order.sort().values == torch.arange(8)).all()
    pixels = (batch.streams["view"] / 255).requires_grad_()
    batch.streams["view"] = pixels
    targets = torch.randn(1, 1, 8, 16, requires_grad=True)
    term(Outputs(None, None, None, None, None, {}, noise=order, target_tokens=targets), batch).backward()
    is_read = (
        pixels.grad[0, 0, 0].abs().sum(0).unflatten(0, (2, 4)).unflatten(2, (4, 4)).sum((1, 3)).flatten() > 0
    )
    assert is_read.nonzero()[:, 0].tolist() == sorted(order[0, 4:].tolist())
    assert targets.grad is None
