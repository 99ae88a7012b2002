import numpy as np
import pytest
from PIL import Image
from test_import_layouts import (
    STEP,
    TURN,
    assert_shows,
    attempt,
    imported,
    rejected,
    take,
    takes,
    write_aloha,
    write_folders,
    write_lerobot_v2,
    write_react_tensors,
    write_robomimic,
)

from truejepa.reporting.contact_sheet import contact_sheet


@pytest.fixture
def src(tmp_path):
    return tmp_path / "src"


@pytest.mark.parametrize("write", [write_folders, write_aloha])
def test_bgr_swaps_only_the_stream_named(src, write):
    [episode] = imported(src, *write(src, [take()]), "--bgr=view")
    assert_shows(episode.streams["view"], take()["view"][..., ::-1])
    assert_shows(episode.streams["tactile_left"], take()["tactile_left"])


def test_reacts_views_are_swapped_once_under_any_name(src):
    write_react_tensors(src, [take()])
    [episode] = imported(src, "--stream=a=view_middle", "--stream=b=view_middle", "--bgr=b")
    assert_shows(episode.streams["a"], take()["view"])
    assert_shows(episode.streams["b"], take()["view"])


@pytest.mark.parametrize(
    ("lags", "view", "touch", "rest"),
    [(["tactile_left=3"], 0, 3, 0), (["tactile_left=-3"], 3, 0, 3), (["tactile_left=2", "view=-1"], 0, 3, 1)],
)
def test_a_lag_shifts_one_stream_against_all_else(src, lags, view, touch, rest):
    truth = take()
    write_aloha(src, [truth])
    [episode] = imported(src, "--state=pose", *(f"--lag={lag}" for lag in lags))
    assert_shows(episode.streams["view"], truth["view"][view:][:5])
    assert_shows(episode.streams["tactile_left"], truth["tactile_left"][touch:][:5])
    np.testing.assert_array_equal(episode.actions, truth["action"][rest:][:4])
    np.testing.assert_array_equal(episode.state, truth["pose"][rest:][:5])


@pytest.mark.parametrize(
    ("write", "poses", "axes", "step"),
    [
        (write_robomimic, ["pose"], "dx dy dz rx ry rz", [*STEP, *TURN]),
        (write_robomimic, ["eef_pos+eef_quat"], "dx dy dz rx ry rz", [*STEP, *TURN]),
        (write_robomimic, ["pose:1,0", "/obs/eef_pos"], "dx1 dy1 dx2 dy2 dz2", [*STEP[1::-1], *STEP]),
        (write_folders, ["pose.npy"], "dx dy dz rx ry rz", [*STEP, *TURN]),
    ],
)
def test_poses_become_steps_in_the_worlds_frame(src, write, poses, axes, step):
    streams = write(src, [take(frames=40)])[:2]
    data = imported(src, *streams, *(f"--poses={key}" for key in poses))
    assert data.spec.action.axes == tuple(axes.split())
    np.testing.assert_allclose(data[0].actions, np.tile(step, (39, 1)), atol=1e-6)


@pytest.mark.parametrize(
    "header",
    [
        "x y z qw qx qy qz",
        "pos.x pos.y pos.z orientation.w orientation.x orientation.y orientation.z",
        "x_mm y_mm z_mm qw qx qy qz",
        "x[m] y[m] z[m] rot_w[1] rot_x[1] rot_y[1] rot_z[1]",
    ],
)
def test_named_pose_columns_may_come_in_any_order(src, header):
    write_folders(src, [take()])
    [saved] = src.rglob("pose.npy")
    np.savetxt(saved.with_suffix(".csv"), np.load(saved)[:, [0, 1, 2, 6, 3, 4, 5]], header=header)
    [episode] = imported(src, "--stream=view=view.*", "--poses=pose.csv")
    np.testing.assert_allclose(episode.actions[0], [*STEP, *TURN], atol=1e-5)


def test_a_quaternion_that_seems_to_start_with_w_is_refused(src):
    write_folders(src, [take()])
    np.savetxt(src / "000/pose.csv", take()["pose"][:, [0, 1, 2, 6, 3, 4, 5]], header="a b c w x y z")
    assert "w first" in rejected(src, "--stream=view=view.*", "--poses=pose.csv")
    [episode] = imported(src, "--stream=view=view.*", "--poses=pose.csv:a,b,c,x,y,z,w")
    np.testing.assert_allclose(episode.actions[0], [*STEP, *TURN], atol=1e-5)


def test_small_steps_between_large_coordinates_survive(src):
    write_folders(src, [take()])
    np.savetxt(src / "000/pose.csv", 5e6 + 0.01 * np.arange(8), header="x")
    [episode] = imported(src, "--stream=view=view.*", "--poses=pose.csv")
    np.testing.assert_allclose(episode.actions, 0.01, rtol=1e-6)


def test_an_empty_folder_stays_private_and_the_working_folder_stays(src, monkeypatch):
    options, dest = write_folders(src, [take()]), src.with_name("data")
    dest.mkdir(mode=0o700)
    with monkeypatch.context() as patch:
        patch.chdir(dest)
        assert "new directory within it" in attempt(src, dest, *options).stderr
    imported(src, *options)
    assert dest.stat().st_mode & 0o777 == 0o700


def test_recorded_actions_follow_those_from_poses(src):
    write_lerobot_v2(src, [take()])
    data = imported(src, "--poses=pose:2", "--actions=action:1,left", "--stream=joints=pose:0,1")
    assert data.spec.action.axes == ("dx", "right", "left")
    np.testing.assert_array_equal(data[0].actions[:, 1:], take()["action"][:-1, ::-1])
    np.testing.assert_array_equal(data[0].streams["joints"], take()["pose"][:, :2])


def test_the_formats_actions_can_be_declined(src):
    write_aloha(src, [take()])
    assert imported(src, "--actions=none").spec.action is None


def test_an_untracked_sensor_stands_still_but_a_lost_quaternion_is_named(src):
    episodes = takes()
    episodes[0]["pose"][:] = 0
    write_react_tensors(src, episodes)
    data = imported(src)
    finding = next(finding for finding in data.manifest.findings if finding.kind == "pose")
    assert ("all zeros" in finding.message, finding.episodes, data[0].actions.any()) == (
        True,
        (data[0].id,),
        False,
    )
    episodes[1]["pose"][4] = 0
    write_react_tensors(src, episodes)
    assert "episode_001, row 4: the quaternion has length 0" in rejected(src)


def test_a_reference_from_frames_counts_them_as_recorded(src):
    write_aloha(src, [take()])
    data = imported(
        src, "--reference=tactile_left=1:4", "--lag=tactile_left=2", "--threshold=tactile_left=17.5"
    )
    assert_shows(data[0].references["tactile_left"], np.median(take()["tactile_left"][1:4], axis=0))
    assert (data[0].start, data.spec.thresholds) == (1, {"tactile_left": 17.5})
    assert "contact threshold 17.5" in data.output


def test_one_image_is_the_reference_of_every_episode(src, tmp_path):
    write_aloha(src, takes())
    Image.fromarray(bare := take(9)["view"][0]).save(tmp_path / "bare.png")
    for episode in imported(src, f"--reference=tactile_left={tmp_path}/bare.png", "--bgr=tactile_left"):
        assert_shows(episode.references["tactile_left"], bare[..., ::-1])
        assert episode.start == 0


@pytest.mark.parametrize(
    ("write", "key"), [(write_folders, "bare.png"), (write_react_tensors, "ref_p01_left")]
)
def test_each_episode_may_have_its_own_reference(src, write, key):
    options = write(src, takes())
    for directory, truth in zip(sorted(src.glob("0*")), takes(), strict=False):
        Image.fromarray(truth["tactile_left"][3]).save(directory / "bare.png")
    data = imported(src, *options, f"--reference=tactile_left={key}")
    for episode, truth in zip(data, takes(), strict=True):
        assert_shows(episode.references["tactile_left"], truth["tactile_left"][3])
    view, _, reference, _ = contact_sheet(data, limit=1).axes
    assert not view.images
    np.testing.assert_array_equal(reference.images[0].get_array(), take()["tactile_left"][3])


def test_defaults_are_named_after_their_keys_and_printed(src):
    frames = take()["view"]
    images = ["left/rgb", "right/rgb", "obs/GelSight", "digital_camera", "obs/depth_coloured"]
    write_aloha(src, [{**dict.fromkeys(images, frames), "qpos": take()["pose"]}])
    data = imported(src)
    assert {name: stream.kind for name, stream in data.spec.streams.items()} == {
        "digital_camera": "camera",
        "left_rgb": "camera",
        "GelSight": "tactile",
        "right_rgb": "camera",
    }
    assert "--stream GelSight=obs/GelSight (tactile)" in data.output
    assert "Left out: obs/depth_coloured, qpos." in data.output


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--stream=view=front"], "no key front. Choose from actions, next_obs/tactile_left"),
        (["--stream=view=view"], "several keys that end in view. Choose from next_obs/view, obs/view."),
        (["--actions=obs/view"], "holds images"),
        (["--actions=@operator"], "Name a key that has"),
        (["--actions=actions:5"], "0 columns named '5'"),
        (["--poses=eef_quat"], "has 4 columns"),
        (["--poses=pose:3,4,5,6,0,1,2"], "not 1"),
        (["--bgr=gel"], "--bgr names gel"),
        (["--lag=gel=1"], "--lag names gel"),
        (["--lag=view=0.5"], "Bad option"),
        (["--lag=view=7"], "no longer than its --lag"),
        (["--threshold=view=9"], "not a tactile stream. Choose from tactile_left"),
        (["--threshold=tactile_left=0"], "Bad option"),
        (["--reference=tactile_left=4:4"], "has no frames"),
        (["--reference=tactile_left=12:17"], "demo_9 ends before"),
        (["--reference=tactile_left=pose"], "names no image"),
        (["--reference=tactile_left=bare.png"], "no key bare.png"),
        (["--group-by=pose"], "not one word or number"),
        (["--group-by=@operator", "--group-depth=1"], "either"),
        (["--format=rosbag"], "'lerobot'"),
        (["--format=zarr"], "does not have the zarr layout"),
    ],
)
def test_bad_options_are_named(src, options, expected):
    write_robomimic(src, [take()])
    assert expected in rejected(src, *options)
    assert list(src.parent.iterdir()) == [src]
