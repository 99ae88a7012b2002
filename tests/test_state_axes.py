"""How state axes are classified and mapped to probe targets."""

import json
import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from sklearn.metrics import r2_score
from support import ListSource, stored
from typer.testing import CliRunner

from truejepa.cli.main import app
from truejepa.data.shards import Shards
from truejepa.data.state_axes import StateMapping, build_state_mapping, detect_period
from truejepa.episode import DataSpec, Episode, StreamSpec
from truejepa.errors import ConfigError
from truejepa.report import StateAxis

EPISODE_COUNT, FRAME_COUNT = 20, 50
FIT, SCORED = np.arange(15), np.arange(15, EPISODE_COUNT)


def draw_walks(seed, step_size=0.03, width=1):
    """Random walks `(episodes, frames, width)` that start uniformly in [0, 1)."""
    rng = np.random.default_rng(seed)
    steps = rng.normal(0, step_size, (EPISODE_COUNT, FRAME_COUNT, width))
    return rng.random((EPISODE_COUNT, 1, width)) + steps.cumsum(axis=1)


def store_states(directory, state, vector=None, angles=()):
    """Shards whose only input is `vector`, or noise. The axes are named a, b, c and so on."""
    vector = draw_walks(99, width=2) if vector is None else vector
    spec = DataSpec(
        streams={"proprio": StreamSpec(kind="vector", shape=vector.shape[2:])},
        state_axes=tuple("abcdefgh"[: state.shape[2]]),
        state_angles=angles,
    )
    episodes = [
        Episode(f"e{index}", "all", {"proprio": inputs}, state=values)
        for index, (inputs, values) in enumerate(zip(np.float32(vector), np.float32(state), strict=True))
    ]
    return stored(ListSource(spec, episodes), directory / "shards")


def classify_axes(directory, state, vector=None, angles=(), **options):
    return build_state_mapping(store_states(directory, state, vector, angles), FIT, SCORED, **options).axes


@pytest.mark.parametrize(
    ("values", "period"),
    [
        (draw_walks(0) % 1 * 2 * math.pi, 2 * math.pi),
        (draw_walks(0) % 1 * 360 - 180, 360),
        (draw_walks(0) % 1 * 4096, 4096),
        # The roll of a gripper that points down stays near ±π.
        (np.random.default_rng(0).normal(0, 0.05, (20, 50, 1)) % (2 * math.pi) - math.pi, 2 * math.pi),
        (draw_walks(0), None),
        (np.clip(draw_walks(0, step_size=0.3), 0, 1) * 2 * math.pi, None),
        (np.random.default_rng(0).uniform(0, 2 * math.pi, (20, 50, 1)), None),
        (np.round(draw_walks(0) % 1), None),
        (np.round(draw_walks(0) % 1) + 0.01 * draw_walks(1), None),
        (np.zeros((20, 50, 1)), None),
    ],
    ids=[
        "radians",
        "degrees",
        "ticks",
        "near_pi",
        "walk",
        "clipped",
        "noise",
        "binary",
        "noisy_binary",
        "constant",
    ],
)
def test_wrap_around_is_detected_and_other_jumps_are_not(values, period):
    assert detect_period(list(values[..., 0])) == (period and pytest.approx(period, rel=0.01))


@pytest.mark.parametrize(("scale", "period"), [(1, 2 * math.pi), (50, 360)])
def test_a_declared_angle_needs_no_wrap_around(tmp_path, scale, period):
    axes = classify_axes(tmp_path, scale * draw_walks(0, width=2), angles=("b",))
    assert [(axis.kind, axis.period) for axis in axes] == [("linear", None), ("angle", period)]


def test_the_error_of_an_angle_is_its_chord_in_its_own_units():
    mapping = StateMapping([StateAxis(name="heading", columns=(0,), kind="angle", period=360)])
    targets = mapping.compute_targets(torch.tensor([[359.0], [1.0]]))
    chord = 2 * (180 / math.pi) * math.sin(math.radians(1))
    assert mapping.compute_probe_errors(*targets).item() == pytest.approx(chord**2)


@pytest.mark.parametrize("scalar_first", [False, True])
def test_a_quaternion_is_one_axis_without_its_sign(tmp_path, scalar_first):
    rotations = Rotation.from_rotvec(draw_walks(0, width=3).reshape(-1, 3))
    quaternions = rotations.as_quat(scalar_first=scalar_first)
    quaternions *= np.random.default_rng(0).choice([-1, 1], (len(quaternions), 1))
    state = np.dstack([1e-3 * draw_walks(1), quaternions.reshape(EPISODE_COUNT, -1, 4), draw_walks(2)])
    mapping = build_state_mapping(store_states(tmp_path, state), FIT, SCORED, selected_axes=["c"])
    assert [(axis.name, axis.kind, axis.role) for axis in mapping.axes] == [
        ("a", "linear", "deselected"),
        ("b+c+d+e", "quaternion", "gated"),
        ("f", "linear", "deselected"),
    ]
    targets = mapping.compute_targets(torch.from_numpy(state).flatten(0, 1))
    angles = (rotations[1:] * rotations[:-1].inv()).magnitude()
    errors = mapping.compute_probe_errors(targets[1:], targets[:-1])
    np.testing.assert_allclose(errors, 2 * np.sin(angles / 2) ** 2, atol=1e-12)


def test_a_one_hot_code_is_not_a_quaternion(tmp_path):
    state = np.eye(4)[np.random.default_rng(0).integers(4, size=(EPISODE_COUNT, FRAME_COUNT))]
    assert [axis.kind for axis in classify_axes(tmp_path, state)] == ["linear"] * 4


def test_axes_are_given_through_any_affine_copy(tmp_path):
    position, other, turns = draw_walks(0, width=2), draw_walks(1), draw_walks(2, width=2) % 1
    mixed = 1000 * position @ [[1, 1], [1, -1]] + 250
    # One angle is copied in degrees, and the other as cosine and sine.
    angles = 2 * math.pi * turns
    vector = np.dstack([mixed, 360 * turns[..., :1], np.cos(angles[..., 1:]), np.sin(angles[..., 1:])])
    axes = classify_axes(tmp_path, np.dstack([position, angles, other, 0 * other + 0.3]), vector)
    assert [axis.role for axis in axes] == ["given"] * 4 + ["gated", "constant"]
    assert axes[0].given_by == ("proprio",)


@pytest.mark.parametrize(("num_frames", "role"), [(1, "gated"), (2, "given")])
def test_a_velocity_is_given_if_an_observation_holds_two_positions(tmp_path, num_frames, role):
    position = draw_walks(0)
    velocity = np.diff(position, axis=1, prepend=position[:, :1])
    assert classify_axes(tmp_path, velocity, position, num_frames=num_frames)[0].role == role


def test_axes_are_selected_by_name_or_index(tmp_path):
    shards = store_states(tmp_path, draw_walks(0, width=3))
    assert build_state_mapping(shards, FIT, SCORED, selected_axes=["c", 0]).gated_indices == [0, 2]
    with pytest.raises(ConfigError, match=r"state_axes names 3, .* a, b, c, or an index from 0 to 2"):
        build_state_mapping(shards, FIT, SCORED, selected_axes=[3])


def test_r2_pools_the_targets_of_an_angle_and_averages_over_gated_axes():
    axes = [
        StateAxis(name="x", columns=(0,)),
        StateAxis(name="y", columns=(1,), role="given"),
        StateAxis(name="heading", columns=(2,), kind="angle", period=5),
    ]
    mapping = StateMapping(axes)
    targets = mapping.compute_targets(torch.from_numpy(draw_walks(0, width=3)).flatten(0, 1))
    probed = targets + 0.1 * torch.randn(targets.shape, generator=torch.Generator().manual_seed(0))
    r2 = mapping.build_r2_metric(EPISODE_COUNT)
    r2.update(probed, targets, torch.arange(len(targets)) // FRAME_COUNT)
    expected = [
        r2_score(targets[:, 0], probed[:, 0]),
        r2_score(targets[:, 2:], probed[:, 2:], multioutput="variance_weighted"),
    ]
    assert r2.compute_by_axis() == pytest.approx(expected)
    assert r2.compute().item() == pytest.approx(np.mean(expected))
    assert r2.select_axis(slice(2, 4)).compute_by_axis() == pytest.approx(expected[1:])


def test_an_import_declares_angles_without_changing_the_data_hash(tmp_path):
    (tmp_path / "source/episode").mkdir(parents=True)
    (tmp_path / "source/episode/log.csv").write_text("x,yaw,roll\n0,1,2\n1,2,3\n2,3,4\n")

    def run_import(name, *options):
        paths = [str(tmp_path / "source"), str(tmp_path / name)]
        return CliRunner().invoke(app, ["import", *paths, "--stream", "log=log.csv", *options])

    assert run_import("plain", "--state", "log.csv").exit_code == 0
    result = run_import("declared", "--state", "log.csv", "--angle", "2", "--angle", "yaw")
    assert "x, yaw (angle, from 1 to 3), roll (angle, from 2 to 4)" in result.output
    plain, declared = Shards(tmp_path / "plain"), Shards(tmp_path / "declared")
    assert (declared.spec.state_angles, declared.sha256) == (("yaw", "roll"), plain.sha256)
    assert "state_angles" not in json.loads((plain.directory / "manifest.json").read_text())["spec"]
    for options, message in (["--state", "log.csv"], "one of x, yaw, roll"), ([], "Give --state too"):
        result = run_import("refused", *options, "--angle", "pitch")
        assert (result.exit_code, message in result.output) == (1, True)
        assert not (tmp_path / "refused").exists()
