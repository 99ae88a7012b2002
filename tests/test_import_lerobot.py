"""LeRobot's depth flag, timestamps, surplus frames and video offsets."""

import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
from test_import_layouts import (
    IMAGES,
    LOSSLESS,
    RATE,
    assert_shows,
    imported,
    rejected,
    take,
    takes,
    write_lerobot_v2,
    write_lerobot_v3,
    write_parquet,
)
from test_import_time import join_findings

VIEW = "observation.images.view"
RECORDS = "meta/episodes/chunk-000/file-000.parquet"


@pytest.fixture
def src(tmp_path):
    return tmp_path / "src"


def update_columns(path, columns):
    write_parquet(path, pq.read_table(path).to_pydict() | columns)


def update_info(src, features=None, **fields):
    info = json.loads((src / "meta/info.json").read_text()) | fields
    for key, feature in (features or {}).items():
        info["features"][key] |= feature
    (src / "meta/info.json").write_text(json.dumps(info))


def write_spans(src, frame_spans, stream="view"):
    starts, stops = np.transpose(frame_spans) / RATE
    prefix = f"videos/observation.images.{stream}"
    update_columns(src / RECORDS, {f"{prefix}/from_timestamp": starts, f"{prefix}/to_timestamp": stops})


def write_timed_episode(src, write, frame_numbers, frame_count):
    """One row for each of `frame_numbers`, which give its timestamp, and videos of `frame_count` frames."""
    episode = take(frames=frame_count)
    write(src, [episode | {key: episode[key][: len(frame_numbers)] for key in ("action", "pose")}])
    update_columns(next(src.glob("data/*/*")), {"timestamp": np.float32(np.divide(frame_numbers, RATE))})
    if write is write_lerobot_v3:
        for stream in IMAGES:
            write_spans(src, [(0, frame_count)], stream)
    return episode


both_versions = pytest.mark.parametrize("write", [write_lerobot_v2, write_lerobot_v3])
STEADY, GAP, RESTART = np.arange(24), np.r_[0:10, 50:64], np.r_[0:15, 0:9]


@pytest.mark.parametrize("video", [LOSSLESS, None])
@pytest.mark.parametrize(
    "flag",
    [
        {"info": {"is_depth_map": True}},
        {"info": {"video.is_depth_map": True}},
        {"video_info": {"video.is_depth_map": True}},
    ],
)
def test_a_depth_feature_is_left_out_under_any_name(src, video, flag):
    write_lerobot_v3(src, [take()], video)
    update_info(src, {VIEW: flag, "observation.images.tactile_left": {"info": {"is_depth_map": False}}})
    data = imported(src)
    assert list(data.spec.streams) == ["tactile_left"]
    assert f"Left out the images in {VIEW}." in join_findings(data, "left out")


def test_lance_storage_is_refused_by_name(src):
    write_lerobot_v3(src, [take()])
    update_info(src, storage_format="lance")
    assert "is LeRobot with the storage_format lance" in rejected(src)


@both_versions
@pytest.mark.parametrize(("numbers", "breaks", "kind"), [(GAP, (10,), "gap"), (RESTART, (15,), "restart")])
def test_a_jump_of_the_timestamps_splits_the_episode(src, write, numbers, breaks, kind):
    expected = write_timed_episode(src, write, numbers, 24)
    data = imported(src)
    assert_shows(data[0].streams["view"], expected["view"])
    np.testing.assert_array_equal(data[0].actions, expected["action"][:-1])
    assert (data[0].breaks, data.spec.streams["view"].rate) == (breaks, RATE)
    assert f"frame {breaks[0]}" in join_findings(data, kind)


@both_versions
def test_rows_that_were_dropped_from_a_complete_video_keep_their_frames(src, write):
    expected = write_timed_episode(src, write, GAP, 64)
    assert_shows(imported(src)[0].streams["view"], expected["view"][GAP])


@both_versions
@pytest.mark.parametrize("numbers", [STEADY, GAP, RESTART], ids=["steady", "gap", "restart"])
@pytest.mark.parametrize(
    "options", [[], ["--actions=none"], ["--align=index"], ["--align=index", "--actions=none"]]
)
def test_frames_of_a_discarded_take_are_cut_only_on_request(src, write, numbers, options):
    expected = write_timed_episode(src, write, numbers, 24 + 7)
    assert re.search("give --trim|steps back at row 15", rejected(src, *options))
    data = imported(src, *options, "--trim")
    assert_shows(data[0].streams["view"], expected["view"][:24])
    assert "Cut 7 frames of" in join_findings(data, "cut")
    if data.spec.action:
        np.testing.assert_array_equal(data[0].actions, expected["action"][:23])


def test_one_surplus_frame_is_not_taken_for_the_result_of_the_last_action(src):
    write_timed_episode(src, write_lerobot_v2, STEADY, 25)
    assert "has 25 frames for 24 rows" in rejected(src, "--align=index")


@pytest.mark.parametrize(
    ("frame_spans", "expected"),
    [
        (
            [(0, 8), (8, 19), (60, 69)],
            "episode_000002 (from_timestamp 2 s, to_timestamp 2.3 s) is not within",
        ),
        ([(0, 8), (8, 19), (24, 33)], "whose duration is 0.933"),
        ([(-3, 5), (8, 19), (19, 28)], "episode_000000 (from_timestamp -0.1 s"),
        ([(0, 8), (np.nan, 19), (19, 28)], "episode_000001 (from_timestamp nan s"),
        ([(0, 8), (6, 17), (19, 28)], "overlaps episode_000000"),
        ([(0, 8), (0, 11), (19, 28)], "overlaps episode_000000"),
        ([(0, 8), (10, 19), (19, 28)], "spans 9 frames"),
        ([(0, 10), (10, 19), (19, 28)], "spans 9 frames"),
    ],
)
def test_a_wrong_video_offset_is_named_even_with_trim(src, frame_spans, expected):
    write_lerobot_v3(src, takes())
    write_spans(src, frame_spans)
    output = rejected(src, "--trim")
    assert (expected in output, "Correct the record" in output, "Cannot decode" in output) == (
        True,
        True,
        False,
    )


def test_the_offsets_of_an_unused_video_do_not_matter(src):
    write_lerobot_v3(src, takes())
    write_spans(src, [(0, 8)] * 3)
    data = imported(src, "--stream=tactile_left=tactile_left")
    assert_shows(data[2].streams["tactile_left"], takes()[2]["tactile_left"])


@pytest.mark.parametrize("has_timestamps", [False, True])
@pytest.mark.parametrize("error", [1e-6, 0.4])
def test_rounded_offsets_keep_frames_and_actions_paired(src, has_timestamps, error):
    episodes = [take(seed, frames) for seed, frames in enumerate([13, 17, 11])]
    # Long groups of pictures make the decoder start before the episode, at the first packet.
    write_lerobot_v3(src, episodes, {"codec": "libx264rgb", "pixel_format": "rgb24"})
    reference = imported(src, dest=src.with_name("exact"))
    spans = np.array([(0, 13), (13, 30), (30, 41)])
    write_spans(src, spans + error, "view"), write_spans(src, spans - error, "tactile_left")
    if has_timestamps:
        update_columns(next(src.glob("data/*/*")), {"timestamp": np.float32(np.r_[:13, :17, :11] / RATE)})
    data = imported(src)
    assert (data.lengths.tolist(), data.spec.streams["view"].rate) == ([13, 17, 11], RATE)
    for episode, exact, expected in zip(data, reference, episodes, strict=True):
        assert episode.compute_digest() == exact.compute_digest()
        np.testing.assert_array_equal(episode.actions, expected["action"][:-1])
        for stream in IMAGES:
            differences = np.moveaxis(episode.streams[stream], 1, -1) - expected[stream].astype(float)
            # Two different frames of noise differ by 85.
            assert abs(differences).mean(axis=(1, 2, 3)).max() < 40
