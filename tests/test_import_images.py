"""Orientation, bit depth, aspect ratio and compression of imported images, and the options for episodes."""

import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from support import write_video
from test_import_layouts import assert_shows, imported, rejected, take, write_aloha
from test_import_time import join_findings

import truejepa


@pytest.fixture
def src(tmp_path):
    (tmp_path / "src").mkdir()
    return tmp_path / "src"


def draw_gradient(height=16, width=16):
    """It differs from each of its reflections, and survives JPEG."""
    rows, columns = np.mgrid[:height, :width]
    return np.stack([200 * rows / height, 200 * columns / width, 90 + 0 * rows], axis=-1).astype(np.uint8)


def write_deep_series(directory, values, pixel_format="rgb48be"):
    directory.mkdir(exist_ok=True)
    for index in range(2):
        encoder = av.CodecContext.create("png", "w")
        encoder.height, encoder.width, encoder.pix_fmt = 16, 16, pixel_format
        packets = encoder.encode(av.VideoFrame.from_ndarray(values.astype(np.uint16), pixel_format))
        (directory / f"{index}.png").write_bytes(bytes((packets + encoder.encode())[0]))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_every_exif_orientation_is_applied_as_pillow_does(src, suffix):
    for orientation in range(1, 9):
        (src / str(orientation)).mkdir()
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        for index in range(2):
            path = src / f"{orientation}/{index}.{suffix}"
            Image.fromarray(draw_gradient()).save(path, exif=exif, lossless=True, subsampling=0)
    for episode in imported(src):
        expected = np.asarray(ImageOps.exif_transpose(Image.open(src / episode.id / f"0.{suffix}")), int)
        assert abs(episode.streams["view"][0].transpose(1, 2, 0) - expected).mean() < 4, episode.id


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_videos_rotation_and_mirroring_are_applied_as_ffmpeg_documents(src, rotation, is_mirrored):
    with av.open(str(src / "a.mov"), "w") as container:
        stream = container.add_stream("png", 10, width=16, height=16, pix_fmt="rgb24")
        stream.set_display_rotation(rotation, hflip=is_mirrored)
        for _ in range(2):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(draw_gradient(), "rgb24")))
        container.mux(stream.encode())
    rotated = np.rot90(draw_gradient(), rotation // 90)
    assert_shows(imported(src)[0].streams["view"][0], rotated[:, ::-1] if is_mirrored else rotated)


def test_ten_bits_in_a_16_bit_file_need_their_range(src):
    write_deep_series(src / "take", 4 * draw_gradient().astype(int))
    error = rejected(src)
    assert ("0.png has a bit depth of 16" in error, "--pixel-range view=0:1023" in error) == (True, True)
    [episode] = imported(src, "--pixel-range=view=0:1020")
    assert_shows(episode.streams["view"][0], draw_gradient())


def test_a_file_that_uses_all_16_bits_needs_no_option(src):
    write_deep_series(src / "take", 257 * draw_gradient().astype(int))
    np.testing.assert_allclose(
        imported(src)[0].streams["view"][0], draw_gradient().transpose(2, 0, 1), atol=1
    )


def test_a_range_scales_and_clips_deep_grey_and_arrays(src, tmp_path):
    values = 500 + 10 * np.arange(256).reshape(16, 16)
    expected = np.repeat(np.arange(-50, 206).clip(0).reshape(16, 16, 1), 3, axis=2)
    write_deep_series(src / "take", values, "gray16be")
    write_aloha(
        tmp_path / "arrays", [{"view": np.tile(values[..., None], (2, 1, 1, 3))}], lambda frames: frames
    )
    for directory in src, tmp_path / "arrays":
        assert "--pixel-range" in rejected(directory)
        data = imported(directory, "--pixel-range=1000:3550", dest=directory.with_suffix(".shards"))
        assert_shows(data[0].streams["view"][0], expected)


@pytest.mark.parametrize(
    ("colour", "depth"),
    [("{}_rgb.avi", "{}_depth.avi"), ("{}.avi", "{}-Depth.mkv"), ("{}/cam.avi", "{}/depth.avi")],
)
def test_depth_videos_beside_colour_ones_are_left_out(src, colour, depth):
    for index in range(2):
        write_video(src / colour.format(index), take(index)["view"])
        write_video(src / depth.format(index), take(9)["view"])
    data = imported(src)
    for index, episode in enumerate(data):
        assert_shows(episode.streams["view"], take(index)["view"])
    assert (len(data), "Left out 2 depth videos" in join_findings(data, "left out")) == (2, True)


def test_an_episode_that_is_only_named_after_a_depth_is_kept(src):
    for name in "press_depth_2mm.avi", "slide.avi":
        write_video(src / name, take()["view"])
    assert len(imported(src)) == 2


@pytest.mark.parametrize(("axis", "axes"), [("vertical", 1), ("horizontal", 2), ("both", (1, 2))])
def test_a_flip_applies_to_the_named_stream(src, axis, axes):
    write_aloha(src, [take()])
    [episode] = imported(src, f"--flip=view={axis}")
    assert_shows(episode.streams["view"], np.flip(take()["view"], axes))
    assert_shows(episode.streams["tactile_left"], take()["tactile_left"])


def test_cropping_and_padding_keep_the_aspect_ratio(src):
    wide = np.stack([draw_gradient(16, 32)] * 2)
    write_video(src / "a.avi", wide)
    streams = (f"--stream={name}=a.avi" for name in ("cropped", "padded", "stretched"))
    data = imported(src, *streams, "--fit=crop", "--fit=padded=pad", "--fit=stretched=stretch")
    assert_shows(data[0].streams["cropped"], wide[:, :, 8:24])
    expected = np.pad(wide[0].reshape(8, 2, 16, 2, 3).mean(axis=(1, 3)), ((4, 4), (0, 0), (0, 0)))
    np.testing.assert_allclose(data[0].streams["padded"][0].transpose(1, 2, 0), expected, atol=3)
    assert "stretched was stretched from 32×16 to a square" in join_findings(data, "aspect")


def test_compression_is_lossless_unless_a_quality_is_given(src):
    frames = np.stack([np.roll(draw_gradient(), index, axis=0) for index in range(40)])
    write_video(src / "a.avi", frames)
    lossless = imported(src, "--compress")
    assert_shows(np.asarray(lossless[0].streams["view"]), frames)
    lossy = imported(src, "--jpeg-quality=90", dest=src.with_name("lossy"))
    assert 0 < abs(lossy[0].streams["view"][:] - frames.transpose(0, 3, 1, 2).astype(int)).mean() < 3
    assert ("zstd, lossless" in lossless.output, "jpeg, quality 90" in lossy.output) == (True, True)


def test_groups_come_from_file_names(src):
    for name in "apple_0", "apple_12", "red_mug_0":
        write_video(src / f"{name}.avi", take()["view"])
    assert "finds no group in the episode red_mug_0" in rejected(src, "--group-pattern=apple")
    assert "Bad option" in rejected(src, "--group-pattern=(")
    assert [e.group for e in imported(src, r"--group-pattern=(.+)_\d+$")] == ["apple", "apple", "red_mug"]


def test_action_bounds_are_stored_and_checked(src):
    write_aloha(src, [take()])
    assert "have 2 axes" in rejected(src, "--action-bounds=0,0,0:1")
    assert "LOW below HIGH" in rejected(src, "--action-bounds=1:-1")
    data = imported(src, "--action-bounds", "-1:1,9")
    assert (data.spec.action.low, data.spec.action.high) == ((-1, -1), (1, 9))
    assert "outside --action-bounds" in join_findings(data, "actions")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--compress"]])
def test_memory_does_not_grow_with_an_episodes_length(src, options):
    """At 128 px, the longer episode has 295 MB of pixels."""
    meter, peaks = Path(__file__).parents[1] / "benchmarks/meter.py", []
    for frame_count in 200, 6000:
        frames = np.broadcast_to(
            (64 + np.arange(frame_count) % 128).astype(np.uint8), (3, 16, 16, frame_count)
        ).T
        write_video(src / str(frame_count) / "gel.avi", frames)
        dest = src.with_name(f"data{frame_count}")
        command = [Path(sys.executable).with_name("truejepa"), "import", src / str(frame_count), dest]
        command += ["--stream=tactile=gel.avi", "--size=128", *options]
        peaks.append(float(subprocess.check_output([sys.executable, meter, *command]).split()[1]))
    assert peaks[1] - peaks[0] < 40e6
    stored = truejepa.load_episodes(dest)[0].streams["tactile"]
    np.testing.assert_array_equal(stored[::97][:, 0, 0, 0], frames[::97, 0, 0, 0])
