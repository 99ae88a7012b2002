"""What the writers of Mobile ALOHA, LIBERO, UMI and React do differently from the plain layouts."""

import json
import sys

import h5py
import imagecodecs
import imagecodecs.zarr
import numpy as np
import pytest
import torch
import zarr
from scipy.spatial.transform import Rotation
from support import write_video
from test_import_layouts import (
    LOSSLESS,
    STEP,
    TURN,
    assert_shows,
    imported,
    joined,
    padded,
    rejected,
    take,
    takes,
    write_aloha,
    write_parquet,
    write_robomimic,
    write_zarr,
)
from test_import_time import EPOCH, draw_frames, join_findings, list_ranges, read_milliseconds


@pytest.fixture
def src(tmp_path):
    return tmp_path / "src"


def write_mobile_aloha(src):
    """Swapped JPEG, then uncompressed RGB, then RGB that a fork of the recorder compresses with gzip."""
    src.mkdir()
    frames = np.full((4, 16, 16, 3), (20, 30, 200), np.uint8)
    for index, (is_compressed, rows) in enumerate(
        [(True, padded(frames[..., ::-1], "jpeg")), (False, frames), (True, frames)]
    ):
        with h5py.File(src / f"episode_{index}.hdf5", "w") as file:
            file.attrs["compress"], file["observations/images/cam_high"] = is_compressed, rows
            file["action"] = np.zeros((4, 14))


@pytest.mark.parametrize("options", [[], ["--bgr=view"]])
def test_only_mobile_alohas_jpeg_files_are_swapped(src, options):
    write_mobile_aloha(src)
    data = imported(src, *options)
    np.testing.assert_allclose([e.streams["view"][3, :, 0, 0] for e in data], [(20, 30, 200)] * 3, atol=3)
    assert [f.episodes for f in data.manifest.findings if f.kind == "colour"] == [("episode_0",)]


def test_rgb_prevents_the_swap(src):
    write_mobile_aloha(src)
    data = imported(src, "--rgb=view")
    np.testing.assert_allclose(data[0].streams["view"][0, :, 0, 0], (200, 30, 20), atol=3)
    assert "either --bgr or --rgb" in rejected(src, "--rgb=view", "--bgr=view")


@pytest.mark.parametrize(
    ("convention", "options", "axes"),
    [
        ("opengl", [], (1,)),
        ("opengl", ["--flip=vertical"], (1,)),
        ("opengl", ["--flip=view=both"], (1, 2)),
        ("opengl", ["--flip=none"], ()),
        ("opencv", [], ()),
    ],
)
def test_libero_is_upright_and_each_frame_has_the_next_action(src, convention, options, axes):
    write_robomimic(src, [expected := take()])
    with h5py.File(src / "lift.h5", "a") as file:
        file["data"].attrs["macros_image_convention"] = convention
    data = imported(src, "--stream=view=obs/view", *options)
    assert_shows(data[0].streams["view"], np.flip(expected["view"], axes))
    np.testing.assert_array_equal(data[0].actions, expected["action"][1:])
    assert bool(join_findings(data, "orientation")) == (convention == "opengl" and not options)
    assert "row i + 1 of actions" in join_findings(data, "pairing")


def test_liberos_simulator_state_is_that_after_the_action(src):
    write_robomimic(src, [expected := take()])
    with h5py.File(src / "lift.h5", "a") as file:
        file["data"].attrs["macros_image_convention"], file["data/demo_9/states"] = "opencv", expected["pose"]
    [episode] = imported(src, "--state=states", "--trim")
    assert_shows(episode.streams["view"], expected["view"][:-1])
    np.testing.assert_array_equal(episode.state, expected["pose"][1:])
    np.testing.assert_array_equal(episode.actions, expected["action"][1:-1])


def write_umi(src, codec="jpegxl", **other_arrays):
    """Zarr 2 with a chunk for each frame, and the codec settings that UMI's own wrapper stores."""
    episodes = [
        {
            "pose": episode["pose"],
            "robot0_eef_pos": episode["pose"][:, :3],
            "robot0_eef_rot_axis_angle": Rotation.from_quat(episode["pose"][:, 3:]).as_rotvec(),
            "robot0_gripper_width": 0.005 * np.arange(len(episode["pose"]))[:, None],
        }
        | {key: episode[source] for key, source in other_arrays.items()}
        for episode in takes()
    ]
    write_zarr(src, episodes)
    frames = draw_frames(np.arange(28) * 0.009) // 2 + 60
    (directory := src / "buffer.zarr/data/camera0_rgb").mkdir()
    unset = "effort distance decodingspeed photometric planar usecontainer index keeporientation"
    settings = dict.fromkeys(unset.split()) | {"level": 99, "lossless": False, "numthreads": 1}
    metadata = {"shape": frames.shape, "chunks": (1, *frames.shape[1:]), "dtype": "|u1", "order": "C"}
    metadata |= {"compressor": {"id": f"imagecodecs_{codec}", **(settings if codec == "jpegxl" else {})}}
    (directory / ".zarray").write_text(
        json.dumps(metadata | {"zarr_format": 2, "fill_value": 0, "filters": None})
    )
    for index, frame in enumerate(frames):
        (directory / f"{index}.0.0.0").write_bytes(getattr(imagecodecs, f"{codec}_encode")(frame))
    return frames


@pytest.mark.parametrize("codec", ["jpegxl", "jpeg2k", "jpeg", "png", "webp"])
def test_umi_gives_images_and_the_steps_of_its_gripper(src, codec):
    frames = write_umi(src, codec)
    data = imported(src)
    np.testing.assert_allclose(np.moveaxis(data[1].streams["view"], 1, -1), frames[8:19], atol=2)
    np.testing.assert_allclose(data[1].actions, np.tile([*STEP, *TURN, 0.005], (10, 1)), atol=1e-5)
    assert "then of data/robot0_gripper_width" in join_findings(data, "actions")


def test_jpeg_xl_is_read_from_zarr_3(src):
    write_zarr(src, takes(), version=3)
    imagecodecs.zarr.register_codecs(["jpegxl"], verbose=False)
    serializer = {"name": "imagecodecs_jpegxl", "configuration": {"lossless": True}}
    options = {"chunks": (1, 16, 16, 3), "serializer": serializer, "compressors": None, "overwrite": True}
    zarr.create_array(src / "buffer.zarr", name="data/view", data=joined(takes())["view"], **options)
    assert_shows(imported(src)[2].streams["view"], takes()[2]["view"])


def test_umis_recorded_actions_are_preferred(src):
    write_umi(src, action="action")
    np.testing.assert_array_equal(imported(src)[0].actions, take()["action"][:-1])


def test_other_codecs_are_not_registered(src):
    write_umi(src, "tiff", view="view")
    assert "camera0_rgb of buffer.zarr, which cannot be read" in join_findings(imported(src), "left out")


def test_jpeg_xl_names_its_extra(src, monkeypatch):
    write_umi(src)
    monkeypatch.setitem(sys.modules, "imagecodecs.numcodecs", None)
    assert "pip install '.[imagecodecs]'" in rejected(src)


def write_rotations(src):
    episode = take(frames=20)
    position, rotations = episode["pose"][:, :3], Rotation.from_quat(episode["pose"][:, 3:])
    columns = {"pos": position, "eef_rotvec": rotations.as_rotvec(), "rpy": rotations.as_euler("xyz")}
    columns["tcp"] = columns["tcp_axis_angle"] = np.hstack([position, rotations.as_rotvec()])
    columns["wrist"] = np.hstack([position, rotations.as_euler("ZYX", degrees=True)])
    write_aloha(src, [episode | columns])


@pytest.mark.parametrize(
    "options",
    [
        ["--poses=pos+eef_rotvec"],
        ["--poses=eef_rotvec+pos"],
        ["--poses=tcp_axis_angle"],
        ["--poses=tcp", "--rotation=rotvec"],
        ["--poses=pos+rpy", "--rotation=xyz"],
        ["--poses=wrist", "--rotation=ZYX:deg"],
    ],
)
def test_poses_of_six_columns_become_steps(src, options):
    write_rotations(src)
    np.testing.assert_allclose(
        imported(src, *options)[0].actions, np.tile([*STEP, *TURN], (19, 1)), atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--poses=tcp"], "Give --rotation rotvec"),
        (["--poses=pos+rpy"], "Give --rotation rotvec"),
        (["--poses=eef_rotvec+rpy"], "Give --rotation rotvec"),
        (["--poses=wrist", "--rotation=ZYX"], "Give --rotation ZYX:deg"),
        (["--poses=eef_rotvec"], "--poses POSITION+ROTATION"),
        (["--poses=tcp", "--rotation=xxy"], "Bad option"),
        (["--poses=pose", "--rotation=xyz"], "a pose of 6 columns"),
    ],
)
def test_an_ambiguous_rotation_is_not_guessed(src, options, expected):
    write_rotations(src)
    assert expected in rejected(src, *options)


def write_react_session(src, release, times):
    """The sensor moves at 1 m/s. The videos declare 30 Hz, whatever the true times."""
    frames, poses = draw_frames(times), np.outer(times, np.eye(7)[0]) + np.eye(7)[6]
    if release == "pt":
        (src / "2026-05-19").mkdir(parents=True)
        view = frames[..., ::-1].transpose(0, 3, 1, 2).copy()
        arrays = {"view_middle": view, "sensor_left_pose": poses, "timestamps": EPOCH + times}
        contents = {key: torch.from_numpy(values) for key, values in arrays.items()}
        torch.save(contents | {"_contact_meta": {"trim_offset": 3}}, src / "2026-05-19/episode_000.pt")
    else:
        columns = {"frame_idx": range(len(times)), "timestamp": EPOCH + times, "sensor_left_pose": poses}
        write_parquet(src / "meta/2026-05-19/episode_000.parquet", columns)
        write_video(src / "videos/2026-05-19/episode_000/view_middle.mp4", frames, rate=30, **LOSSLESS)


@pytest.mark.parametrize("release", ["pt", "video"])
@pytest.mark.parametrize("options", [[], ["--rate=12"]])
def test_react_is_read_by_its_timestamps(src, release, options):
    steps = 1 / np.linspace(23.5, 11.7, 120)
    steps[[30, 80]] = 1
    times = np.cumulative_sum(steps, include_initial=True)
    write_react_session(src, release, times)
    data = imported(src, *options)
    rate, ranges = data.spec.streams["view"].rate, list_ranges(data)
    assert 11.7 <= rate <= 23.5
    expected = 1000 * times[[[0, 30], [31, 80], [81, 120]]]
    np.testing.assert_allclose([(shown[0], shown[-1]) for shown in ranges], expected, atol=1000 / rate)
    for shown in ranges:
        np.testing.assert_allclose(
            shown, shown[0] + 1000 / rate * np.arange(len(shown)), atol=1000 / 11.7 / 2
        )
    seconds = read_milliseconds(data[0].streams["view"]) / 1000
    np.testing.assert_allclose(data[0].actions[:, 0], np.diff(seconds), atol=1e-3)
