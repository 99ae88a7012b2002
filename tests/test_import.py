import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from shortcuts import render_figures
from support import flip_byte, write_video
from typer.testing import CliRunner

import truejepa
from truejepa.cli.main import app


def footage(seed=0, frames=6, size=16):
    return np.random.default_rng(seed).integers(256, size=(frames, size, size, 3), dtype=np.uint8)


def write_images(directory, frames, name="frame_{}.png"):
    directory.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / name.format(number))


def assert_shows(episode, stream, frames):
    np.testing.assert_array_equal(episode.streams[stream], frames.transpose(0, 3, 1, 2))


@pytest.fixture
def src(tmp_path):
    return tmp_path / "recordings"


@pytest.fixture
def imported(src, tmp_path):
    def run(*options):
        result = CliRunner().invoke(
            app, ["import", str(src), str(tmp_path / "data"), "--size", "16", *options]
        )
        assert result.exit_code == 0, result.output
        return truejepa.load_episodes(tmp_path / "data")

    return run


@pytest.fixture
def rejected(src, tmp_path):
    def run(*options):
        before = sorted(tmp_path.rglob("*"))
        result = CliRunner().invoke(app, ["import", str(src), str(tmp_path / "data"), *options])
        assert (result.exit_code, type(result.exception)) == (1, SystemExit)
        assert sorted(tmp_path.rglob("*")) == before
        return result.stderr

    return run


def test_episode_folders_with_streams_actions_and_state(src, imported):
    for seed, name in enumerate(["mug/trial 1", "mug/trial 2", "épée/1"]):
        write_video(src / name / "cam.avi", footage(seed))
        write_video(src / name / ("Left.AVI" if seed else "left.avi"), footage(seed + 10))
        columns = ["dx", "dy", "x"][:: -1 if seed else 1]
        values = np.arange(18.0).reshape(6, 3)[:, :: -1 if seed else 1]
        np.savetxt(src / name / "log.csv", values, delimiter=",", header=",".join(columns))
    (src / "mug/trial 1/._cam.avi").write_bytes(b"macOS leaves these")
    streams = ["--stream", "view=*cam.avi", "--stream", "tactile_left=left.avi", "--stream", "joints=log.csv"]
    data = imported(*streams, "--actions", "log.csv:dx,dy", "--state", "log.csv:x")
    assert [(e.id, e.group) for e in data] == [
        ("mug/trial 1", "mug"),
        ("mug/trial 2", "mug"),
        ("épée/1", "épée"),
    ]
    assert [(s.kind, s.rate) for s in data.spec.streams.values()] == [
        ("camera", 25),
        ("tactile", 25),
        ("vector", 25),
    ]
    assert not data.spec.exportable
    assert_shows(data[2], "view", footage(2))
    assert_shows(data[2], "tactile_left", footage(12))
    values = np.arange(18).reshape(6, 3)
    np.testing.assert_array_equal(data[2].streams["joints"], values)
    np.testing.assert_array_equal(data[2].actions, values[:5, :2])
    np.testing.assert_array_equal(data[2].state, values[:, 2:])


def test_a_flat_folder_of_videos_needs_no_options(src, imported):
    write_video(src / "a.avi", footage(1))
    write_video(src / "b 100%d.mkv", footage(2))
    data = imported()
    assert [(e.id, e.group, e.actions) for e in data] == [
        ("a", "recordings", None),
        ("b 100%d", "recordings", None),
    ]
    assert_shows(data[1], "view", footage(2))


def test_files_in_one_folder_pair_up_by_their_wildcards(src, imported):
    for seed in 1, 2:
        write_video(src / f"lab/day/run{seed}_gel.avi", footage(seed))
        np.save(src / f"lab/day/run{seed}.npy", np.full((5, 2), seed))
    data = imported(
        "--stream", "gel=*_gel.avi", "--kind", "gel=tactile", "--actions", "*.npy", "--group-depth", "1"
    )
    assert [(e.id, e.group, e.actions[0, 0]) for e in data] == [
        ("lab/day/run1", "lab", 1),
        ("lab/day/run2", "lab", 2),
    ]
    assert data.spec.streams["gel"].kind == "tactile"


@pytest.mark.parametrize("options", [[], ["--stream", "view=rgb"], ["--stream", "view=rgb/frame_*.png"]])
def test_numbered_images_are_read_in_numeric_order(src, imported, options):
    write_images(src / "one/rgb", footage(frames=12))
    [episode] = imported(*options)
    assert_shows(episode, "view", footage(frames=12))


def test_frames_are_resized_by_area_and_turned_upright(src, imported):
    frames = np.zeros((3, 48, 64, 3), np.uint8)
    frames[:, :, :32] = [200, 40, 90]
    write_video(src / "phone.mp4", frames, "libx264", pixel_format="yuv420p", rotation=90)
    image = imported()[0].streams["view"][0].transpose(1, 2, 0)
    np.testing.assert_allclose(image[12:], np.broadcast_to([200, 40, 90], (4, 16, 3)), atol=5)
    assert image[:4].max() < 5


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.avi", "mjpeg"),
        ("a.avi", "mpeg4"),
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.webm", "libvpx"),
    ],
)
def test_a_whole_video_imports_and_one_cut_short_does_not(src, imported, rejected, name, codec):
    write_video(
        src / name,
        footage(frames=40, size=64),
        codec,
        pixel_format="yuvj420p" if codec == "mjpeg" else "yuv420p",
    )
    whole = (src / name).read_bytes()
    for kept in 0, 100, len(whole) // 2, int(0.8 * len(whole)):
        (src / name).write_bytes(whole[:kept])
        assert f"Cannot decode {src / name}" in rejected()
    (src / name).write_bytes(whole)
    assert imported()[0].frames == 40


def test_a_damaged_image_is_named(src, rejected):
    write_images(src / "one", footage())
    flip_byte(src / "one/frame_3.png", 1)
    assert "frame_3.png" in rejected()


@pytest.mark.parametrize("name", ["frame_{}.png", "frame_{}0.png"])
def test_a_gap_in_the_numbering_is_named(src, rejected, name):
    write_images(src / "one", footage(), name)
    (src / "one" / name.format(3)).unlink()
    assert f"{name.format(2)} and {name.format(4)}" in rejected()


def test_depth_images_are_not_flattened(src, rejected):
    write_images(src / "one", np.full((2, 16, 16), 700, np.uint16))
    assert "Scale it to 8 bits" in rejected()


def test_recordings_that_match_no_pattern_are_mentioned(src, tmp_path):
    for name in "1/cam.avi", "2/cam.mkv":
        write_video(src / name, footage())
    result = CliRunner().invoke(app, ["import", str(src), str(tmp_path / "data"), "--stream", "view=cam.avi"])
    assert "match no pattern: 1, such as 2/cam.mkv" in result.stderr


@pytest.mark.parametrize("names", [("left_{}.png", "right_{}.png"), ("cam0_{}.png", "cam1_{}.png")])
def test_two_series_are_not_mixed_into_one(src, rejected, names):
    for name in names:
        write_images(src / "one", footage(), name)
    assert "not frames of one numbered series" in rejected()


def test_recurring_names_are_not_guessed_at(src, rejected):
    for name in "a/0.avi", "a/2.avi", "b/0.avi", "b/2.avi":
        write_video(src / name, footage())
    assert "streams or episodes" in rejected()


def test_a_missing_stream_is_named(src, rejected):
    for name in "a/left.avi", "a/right.avi", "b/left.avi":
        write_video(src / name, footage())
    assert f"{src / 'b'} has no file for r" in rejected("--stream", "l=left.avi", "--stream", "r=right.avi")


def test_unequal_lengths_are_cut_only_on_request(src, rejected, imported):
    write_video(src / "a/left.avi", footage(frames=6))
    write_video(src / "a/right.avi", footage(frames=5))
    streams = ["--stream", "l=left.avi", "--stream", "r=right.avi"]
    assert "l has 6 at 25 Hz, r has 5" in rejected(*streams)
    assert imported(*streams, "--trim")[0].frames == 5


def test_a_blank_row_cannot_shift_the_actions(src, rejected, imported):
    write_video(src / "a.avi", footage(frames=4))
    (src / "log.csv").write_text("dx,dy\n1,1\n,\n3,3\n4,4\n")
    assert "line 3: a row of empty cells" in rejected("--actions", "log.csv")
    (src / "log.csv").write_text("dx,dy\n1,1\n,\n2,2\n3,3\n4,4\n")
    assert imported("--actions", "log.csv")[0].actions[:, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--stream", "view=*.mp4"], "files there include: a.avi"),
        (["--stream", "view"], "NAME=VALUE"),
        (["--stream", "a/b=a.avi"], "Bad option"),
        (["--kind", "gel=tactile"], "not a stream"),
        (["--size", "99999"], "size"),
        (["--actions", "log.csv"], "matches log.csv"),
        (["--actions", "*.parquet"], "Cannot read .parquet"),
    ],
)
def test_bad_options_are_named(src, rejected, options, expected):
    write_video(src / "a.avi", footage())
    assert expected in rejected(*options)


def test_existing_data_is_never_overwritten(src, imported, rejected):
    write_video(src / "a.avi", footage())
    manifest = imported().directory / "manifest.json"
    written = manifest.stat().st_mtime_ns
    imported()
    assert "already exists" in rejected()
    assert "already exists" in rejected("--size=16", "--exportable")
    write_video(src / "b.avi", footage())
    assert "already exists" in rejected("--size=16")
    assert manifest.stat().st_mtime_ns == written


@render_figures()
def test_inspect_checks_hashes_and_draws_a_sheet(src, imported, tmp_path):
    write_video(src / "[red]mug/1/a.avi", footage())
    directory = imported().directory
    result = CliRunner().invoke(app, ["inspect", str(directory), "--sheet", str(tmp_path / "sheet.png")])
    assert "view: camera, 3×16×16 at 25 Hz" in result.stdout
    assert "[red]mug (1)" in result.stdout
    assert np.asarray(Image.open(tmp_path / "sheet.png")).std() > 10
    flip_byte(directory / "shard-00000.safetensors", -1)
    result = CliRunner().invoke(app, ["inspect", str(directory)])
    assert (result.exit_code, "was altered" in result.stderr) == (1, True)


def test_help_import_and_inspect_do_without_pytorch():
    names = "cli.main", "data.importers.spool", "data.sources", "reporting.terminal"
    modules = ", ".join(f"truejepa.{name}" for name in names)
    assert (
        subprocess.run(
            [sys.executable, "-c", f"import sys, {modules}; exit('torch' in sys.modules)"]
        ).returncode
        == 0
    )
