import math

import numpy as np
import pytest
import torch
from support import build_random_source, stored

from truejepa.data.windows import Windows, WindowShape
from truejepa.episode import DataSpec, StreamSpec
from truejepa.errors import ConfigError
from truejepa.export.graphs import export_encoder_graph
from truejepa.losses.base import Outputs
from truejepa.losses.keypoints import (
    KeypointLoss,
    build_rotations,
    render_gaussians,
    rotate_frames,
    rotate_points,
)
from truejepa.models.architecture import Architecture
from truejepa.models.keypoints import compute_soft_argmax, resize_frames
from truejepa.models.world_model import WorldModel


def build_model(spec, **options):
    torch.manual_seed(0)
    return WorldModel(spec, Architecture(latent_dim=16, depth=1, patch_size=8, **options))


def build_camera_spec(*sizes):
    streams = {
        f"camera_{index}": StreamSpec(kind="camera", shape=(3, size, size))
        for index, size in enumerate(sizes)
    }
    return DataSpec(streams=streams)


def test_soft_argmax_is_the_expected_pixel_center():
    weights = torch.zeros(2, 4, 8)
    weights[0, 0, 7] = 1
    weights[1, 1, 0], weights[1, 3, 4] = 0.75, 0.25
    expected = torch.tensor([[7 / 8, -3 / 4], [0.75 * -7 / 8 + 0.25 / 8, 0.75 * -1 / 4 + 0.25 * 3 / 4]])
    torch.testing.assert_close(compute_soft_argmax(weights.log()), expected)


def test_a_rendered_gaussian_has_its_center_and_integral():
    keypoints, sigma = torch.tensor([[[0.31, -0.22], [-0.4, 0.05]]]), torch.tensor([0.08, 0.12])
    heatmaps = render_gaussians(keypoints, sigma, 32)
    torch.testing.assert_close(compute_soft_argmax(heatmaps.log()), keypoints, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        heatmaps[0].sum(dim=(1, 2)) * (2 / 32) ** 2, 2 * math.pi * sigma**2, atol=1e-5, rtol=0
    )


def test_a_quarter_rotation_equals_rot90():
    frames = torch.rand(1, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    rotated = rotate_frames(frames, build_rotations(torch.tensor([math.pi / 2])))
    torch.testing.assert_close(rotated, frames.rot90(dims=(2, 3)))


def test_a_point_found_in_a_rotated_frame_maps_back():
    keypoints = torch.tensor([[[0.3, -0.2]]]).expand(3, 1, 2)
    rotations = build_rotations(torch.tensor([0.4, 2.0, 5.5]))
    rotated = rotate_frames(render_gaussians(keypoints, torch.tensor([0.1]), 64), rotations)
    found = compute_soft_argmax(rotated.log())
    assert (found - keypoints).norm(dim=-1).min() > 0.1
    torch.testing.assert_close(rotate_points(found, rotations), keypoints, atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(48, 48), (64, 64), (96, 96), (224, 224), (128, 256), (200, 200)])
def test_resizing_preserves_coordinates(shape):
    y, x = ((2 * torch.arange(size) + 1) / size - 1 for size in shape)
    frame = torch.exp(-((x - 0.5).square() + (y[:, None] + 0.3).square()) / 0.02)
    resized = resize_frames(frame[None, None], 64)
    assert resized.shape == (1, 1, 64, 64)
    torch.testing.assert_close(
        compute_soft_argmax(resized.log())[0, 0], torch.tensor([0.5, -0.3]), atol=2e-3, rtol=0
    )


def test_pooled_latents_hold_each_cameras_keypoints_in_its_last_frame():
    model = build_model(build_camera_spec(16, 24), keypoints=2, num_frames=2)
    streams = {name: torch.rand(3, 4, *stream.shape) for name, stream in model.spec.streams.items()}
    keypoints = model.encoder.read_keypoints(model.encode(streams).mean(dim=2))
    assert list(keypoints) == ["camera_0", "camera_1"]
    for name, detector in model.encoder.detector_by_camera.items():
        torch.testing.assert_close(keypoints[name].flatten(0, 1), detector(255 * streams[name].flatten(0, 1)))


def test_cameras_share_three_quarters_of_the_latent_channels():
    detectors = build_model(build_camera_spec(8, 8, 8), keypoints=16).encoder.detectors
    assert [detector.keypoint_count for detector in detectors] == [2, 2, 2]
    with pytest.raises(ConfigError, match="latent_dim=16 is too small for keypoints from 7 cameras"):
        build_model(build_camera_spec(*[8] * 7), keypoints=16)


def test_keypoints_change_nothing_without_a_camera():
    spec = DataSpec(streams={"tactile": StreamSpec(kind="tactile", shape=(3, 8, 8), threshold=20)})
    model = build_model(spec, keypoints=4)
    torch.testing.assert_close(model.state_dict(), build_model(spec).state_dict(), atol=0, rtol=0)
    assert not KeypointLoss().applies_to(model)


def test_the_loss_is_a_mean_over_windows_and_trains_only_the_detector(tmp_path):
    shards = stored(build_random_source([9, 7]), tmp_path / "shards")
    windows = Windows(shards, np.arange(2), WindowShape(horizon=1, num_frames=2), with_state=False)
    batch = windows.gather(np.array([0, 3, 9, 12]))
    model, term = build_model(shards.spec, keypoints=3, num_frames=2), KeypointLoss()
    model.fit_input_scales(batch)
    term.setup(model)

    def compute_loss(batch):
        tokens = model.encoder(batch.streams, batch.references)
        return term(Outputs(tokens.mean(dim=2), None, tokens[:, 1:], None, 0), batch)

    loss = compute_loss(batch)
    halves = [compute_loss(batch.take(indices)) for indices in torch.tensor([[0, 2], [1, 3]])]
    torch.testing.assert_close(loss, sum(halves) / 2)
    loss.backward()
    trained = {p for p in model.parameters() if p.grad is not None and p.grad.any()}
    assert trained == set(model.encoder.detectors.parameters())
    assert set(term.parameters()).isdisjoint(model.parameters())


def test_the_encoder_exports_to_onnx():
    model = build_model(build_camera_spec(16, 136), keypoints=2, num_frames=2).requires_grad_(False)
    assert export_encoder_graph(model).error < 1e-4
