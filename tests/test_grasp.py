import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from PIL import Image

import truejepa
from truejepa.data.calibration import Calibrated
from truejepa.data.simulated.grasp import GraspSource
from truejepa.envs import GRASP
from truejepa.envs.grasp import optics, physics
from truejepa.envs.grasp.physics import Pose
from truejepa.envs.grasp.scene import Objects
from truejepa.envs.grasp.world import FINGERS, GraspWorld
from truejepa.errors import ConfigError

CLOSE, OPEN = np.array([0, 0, -1], np.float32), np.array([0, 0, 1], np.float32)


@pytest.fixture(scope="module")
def episodes():
    return list(GraspSource(n_episodes=24, steps=40, sessions=3).episodes())


def ball(radius):
    shape = {
        "half_width": radius,
        "half_height": radius,
        "squareness": 2,
        "taper": 0,
        "waist": 0,
        "is_flat": False,
    }
    fields = {name: np.array([value]) for name, value in shape.items()}
    return Objects.draw(np.random.default_rng(0))._replace(**fields, wave_heights=np.zeros((1, 2)))


def holding(radius, depth):
    return Pose(*np.array([[0], [radius], [radius - depth], [0]]), np.full((1, 2), depth), np.zeros((1, 2)))


def energy(frames, reference):
    return np.linalg.norm(frames.astype(float) - reference, axis=-3)


def test_a_pressed_ball_leaves_the_disc_that_geometry_gives():
    pressed = optics.compute_indentation(holding(0.12, 0.015), ball(0.12), 256)
    disc = np.pi * (2 * 0.12 * 0.015 - 0.015**2) / physics.PAD**2
    np.testing.assert_allclose((pressed > 0).mean(axis=(2, 3)), disc, rtol=0.01)
    assert pressed.max() == pytest.approx(0.015, rel=0.01)


def test_the_motor_stalls_and_one_finger_pushes_the_object():
    objects, pose = ball(0.1), holding(0.1, 0)._replace(half_opening=np.array([0.15]))
    for _ in range(5):
        pose = physics.move_pose(pose, objects, np.array([[1, 0, 0]]))
    np.testing.assert_allclose(pose.depth, [[physics.TABLE_FRICTION, 0]], atol=1e-4)
    assert pose.object_x == pytest.approx(0.1 - 0.05 - physics.TABLE_FRICTION, abs=1e-4)
    for _ in range(10):
        pose = physics.move_pose(pose, objects, CLOSE[None])
    assert pose.depth.mean() == pytest.approx(physics.MAX_DEPTH)


def test_an_episode_depends_on_its_number_alone(episodes):
    state = np.random.get_state()[1].copy()
    fewer = list(GraspSource(n_episodes=5, steps=40, sessions=3).episodes())
    np.testing.assert_equal(list(map(vars, fewer)), list(map(vars, episodes[:5])))
    np.testing.assert_array_equal(np.random.get_state()[1], state)
    assert next(GraspSource(steps=40, sessions=3, seed=1).episodes()).digest() != episodes[0].digest()


def test_drift_and_noise_change_the_look_and_nothing_else(episodes):
    plain = list(GraspSource(n_episodes=3, steps=40, sessions=3, drift=0, noise=0).episodes())
    for clean, drifted in zip(plain, episodes, strict=False):
        np.testing.assert_equal((clean.state, clean.contact), (drifted.state, drifted.contact))
        np.testing.assert_array_equal(clean.streams["tactile_left"][0], plain[0].references["tactile_left"])
        noise = drifted.streams["tactile_left"][0].astype(float) - drifted.references["tactile_left"]
        assert noise.std() == pytest.approx(np.sqrt(1 + 2 / 12), rel=0.05)
    assert energy(*(episode.references["tactile_left"] for episode in episodes[:2])).mean() > 10


def test_contact_is_sparse_with_onsets_and_releases(episodes):
    contact = np.stack([episode.contact for episode in episodes])
    changes = np.diff(contact.any(axis=2).astype(int))
    assert 0.02 < contact.mean() < 0.1
    assert not contact[:, 0].any()
    assert min((changes == 1).sum(), (changes == -1).sum()) >= len(episodes)
    depth = np.stack([episode.state[:, -2:] for episode in episodes])
    assert not contact[depth == 0].any()
    assert contact[depth > 0.005].all()


def test_the_threshold_is_near_what_an_import_would_find(episodes):
    spec = GraspSource().spec
    assert Calibrated(episodes, spec).spec.thresholds == pytest.approx(spec.thresholds, rel=0.2)


def test_sessions_differ_in_size_and_the_first_episodes_may_be_long():
    source = truejepa.load_episodes(
        "synthetic-tactile://grasp?n_episodes=80&steps=1&image_size=16&long_episodes=4"
    )
    _, sizes = np.unique([episode.group for episode in source], return_counts=True)
    assert len(sizes) == 4
    assert sizes[-1] > 1.5 * sizes[0]
    assert source.lengths.tolist() == [401] * 4 + [2] * 76
    assert 400 / source.spec.streams["view"].rate == 40


def test_markers_are_dragged_by_a_sliding_object():
    world, rng = GraspWorld(markers=True, noise=0), np.random.default_rng(0)
    pose, looks = holding(0.12, 0.02), world.looks(0, 0)
    still, sheared = (
        world.sense(p, ball(0.12), looks, rng) for p in (pose, pose._replace(shear=np.full((1, 2), 0.01)))
    )
    moved = energy(still.streams["tactile_left"], sheared.streams["tactile_left"])[0] > 16
    assert moved[still.contact[0, 0]].mean() > 0.1
    assert not moved[:4].any()


def test_the_env_follows_gymnasium_and_shows_its_true_contact():
    check_env(truejepa.make_env("kinematic://grasp?image_size=16"), skip_render_check=True)
    env, overlaps = truejepa.make_env("kinematic://grasp", render_mode="rgb_array"), []
    for seed in range(8):
        _, info = env.reset(seed=seed)
        assert not env.contact().any()
        for _ in range(12):
            observation, reward, *_ = env.step(CLOSE)
        assert reward == 1
        for name, true in zip(FINGERS, env.contact(), strict=True):
            mask = energy(255 * observation[name][0], 255 * info[f"reference_{name}"]) > 16
            overlaps.append((mask & true).sum() / (mask | true).sum())
        assert env.step(OPEN)[1] == 0
    assert np.mean(overlaps) > 0.7
    assert env.render().shape == (48, 144, 3)


def test_the_vector_env_steps_each_episode_apart():
    envs = gymnasium.make_vec(GRASP, num_envs=3, image_size=16, max_steps=12)
    envs.reset(seed=0)
    for _ in range(12):
        observation, reward, _, truncated, _ = envs.step(np.stack([CLOSE, OPEN, CLOSE]))
    assert (reward.tolist(), truncated.all()) == ([1, 0, 1], True)
    assert observation in envs.observation_space


@pytest.mark.parametrize(
    ("query", "expected"),
    [("image_size=8", "image_size"), ("colour=1", "Unknown key"), ("steps=99999", "1 GiB")],
)
def test_a_bad_uri_is_refused(query, expected):
    with pytest.raises(ConfigError, match=expected):
        truejepa.load_episodes(f"synthetic-tactile://grasp?{query}")


def test_it_looks_like_a_real_gelsight(public_data):
    def real(name):
        image = Image.open(public_data / "gelsight_presses" / name).convert("RGB")
        return np.array(image.resize((96, 96), Image.Resampling.BOX)).transpose(2, 0, 1).astype(float)

    def lamp_directions(change):
        """From where each colour darkens to where it brightens, in degrees."""
        rows, columns = np.mgrid[:96, :96]
        change = (change - change.mean(axis=0)) * (np.linalg.norm(change, axis=0) > 25)
        touched = change.any(axis=0)
        offsets = columns - columns[touched].mean() + 1j * (rows[touched].mean() - rows)
        return (change * offsets).sum(axis=(1, 2))

    world = GraspWorld(image_size=96, drift=0, noise=0)
    looks = world.looks(0, 0)
    bare = world.references(looks)["tactile_left"][0].astype(float)
    pressed = world.sense(holding(0.04, 0.02), ball(0.04), looks, np.random.default_rng(0)).streams[
        "tactile_left"
    ][0]
    assert np.abs(bare - real("reference.png")).mean() < 10
    turns = lamp_directions(pressed - bare) / lamp_directions(real("press_06.png") - real("reference.png"))
    assert np.abs(np.angle(turns, deg=True)).max() < 35
