"""What may leave a participant, and the arithmetic on either side of that line."""

import numpy as np
import pytest
import torch
from scipy import stats

from truejepa.errors import ResidencyError
from truejepa.protocols.federated.boundary import deserialize_update, serialize_update
from truejepa.protocols.federated.participant import clip_and_add_noise
from truejepa.protocols.federated.server import Server
from truejepa.protocols.federated.settings import Method, Outer

SIZE = 768
UPDATE = torch.arange(SIZE) / 7
FRAME = torch.zeros(3, 16, 16)


class Laden(float):
    frames = FRAME


def test_updates_scalars_counts_and_hashes_arrive_unchanged():
    facts = {"loss/total": 0.1 + 0.2, "windows": 2**40, "probe_sha256": "ab" * 32}
    content = serialize_update({"update": UPDATE, **facts}, SIZE)
    update, told = deserialize_update(content)
    assert (told, update.tolist()) == (facts, UPDATE.tolist())
    assert 4 * SIZE < len(content) < 4 * SIZE + 400


@pytest.mark.parametrize(
    "extra",
    [
        {"frames": FRAME},
        {"latents": torch.zeros(SIZE)},
        {"loss": torch.tensor(1.0)},
        {"state": np.zeros(2)},
        {"actions": [0.1, 0.2]},
        {"state": {"x": 0.5}},
        {"episode": "mug_03"},
        {"almost_a_hash": "ab" * 32 + "\n"},
        {"raw": b"\x00" * 32},
        {"packed": 256**768},
        {"loss": Laden(1)},
        {"loss": float("nan")},
        {"nothing": None},
        {"x" * 65: 1},
        {(0.5, 0.5): 1},
        {f"pixel_{index}": 0.5 for index in range(49)},
        {"update": FRAME},
        {"update": UPDATE[:-1]},
        {"update": UPDATE.to(torch.uint8)},
        {"update": UPDATE.numpy()},
        {"update": None},
    ],
    ids=lambda extra: str(next(iter(extra)))[:16],
)
def test_anything_else_is_refused(extra):
    with pytest.raises(ResidencyError, match="Nothing was sent"):
        serialize_update({"update": UPDATE} | extra, SIZE)


def test_a_view_takes_nothing_of_its_base_along():
    base = torch.cat([UPDATE, torch.ones(SIZE)])
    assert serialize_update({"update": base[:SIZE]}, SIZE) == serialize_update({"update": UPDATE}, SIZE)


@pytest.mark.parametrize("norm", [0.5, 40])
def test_an_update_is_clipped_and_then_gets_gaussian_noise(norm):
    update, clip, level = torch.full((40_000,), norm / 200), 2, 1.5
    noised, ratio = clip_and_add_noise(update, clip, level, np.random.default_rng(0))
    noise = (noised - min(norm, clip) / 200).numpy()
    assert stats.kstest(noise, stats.norm(0, level * clip / 200).cdf).pvalue > 0.01
    assert ratio == pytest.approx(np.linalg.norm(noise) / min(norm, clip), rel=1e-4)
    assert torch.equal(noised, clip_and_add_noise(update, clip, level, np.random.default_rng(0))[0])


@pytest.mark.parametrize("outer", [Outer(), Outer(lr=0.7, momentum=0.9)])
def test_the_server_takes_pytorchs_nesterov_steps_on_the_weighted_mean(outer):
    generator, shares = torch.Generator().manual_seed(0), np.array([0.5, 0.3, 0.2])
    server = Server.from_weights(Method("model", outer=outer), UPDATE, participants=3)
    expected = UPDATE.clone()
    optimizer = torch.optim.SGD([expected], outer.lr, outer.momentum, nesterov=bool(outer.momentum))
    for updates in torch.randn(4, 3, SIZE, generator=generator):
        server.step(server.get_weights(0), list(updates), shares)
        expected.grad = -torch.from_numpy(np.average(updates, axis=0, weights=shares)).float()
        optimizer.step()
        torch.testing.assert_close(server.get_weights(2), expected)
