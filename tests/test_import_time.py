"""Alignment by time. Every frame and row holds the millisecond at which it was recorded."""

from datetime import UTC, datetime
from fractions import Fraction
from itertools import pairwise

import av
import h5py
import numpy as np
import pytest
from PIL import Image
from support import read_report
from test_import_layouts import imported, rejected

from truejepa.data.windows import Windows, WindowShape

EPOCH = 1_790_000_000
TWO_VIDEOS = "--stream=view=a.mkv", "--stream=wrist=b.mkv"


@pytest.fixture
def src(tmp_path):
    (tmp_path / "src/take").mkdir(parents=True)
    return tmp_path / "src"


def sample_times(rate, seconds, dropped=()):
    return np.delete(np.arange(round(rate * seconds)), list(dropped)) / rate


def to_milliseconds(times):
    return np.rint(1000 * np.asarray(times)).astype(int)


def draw_frames(times):
    milliseconds = to_milliseconds(times)
    colours = np.stack([milliseconds // 256, milliseconds % 256, 0 * milliseconds], axis=1)
    return np.tile(colours.astype(np.uint8)[:, None, None], (1, 16, 16, 1))


def read_milliseconds(frames):
    return np.asarray(frames)[:, :2, 0, 0] @ np.array([256, 1])


def write_timed_video(path, times, rate, shown_times=None, codec="ffv1", pixel_format="bgr0"):
    """`shown_times` are the true times, where the container's are only nominal."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tick = Fraction(1, rate if path.suffix in (".avi", ".mpg") else 1000)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, width=16, height=16, pix_fmt=pixel_format, time_base=tick)
        for time, image in zip(
            times, draw_frames(times if shown_times is None else shown_times), strict=True
        ):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts, frame.time_base = round(time / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_log(path, times, header="time", format_time=str):
    lines = (
        f"{format_time(time)},{value}" for time, value in zip(times, to_milliseconds(times), strict=True)
    )
    path.write_text("\n".join([f"{header},value", *lines]))


def list_ranges(data, stream="view", index=0):
    """The milliseconds of each range that windows are taken from."""
    milliseconds = read_milliseconds(data[index].streams[stream])
    return [milliseconds[frames].tolist() for frames in data.entries[index].valid_frame_ranges]


def join_findings(data, kind):
    return " ".join(finding.format_line() for finding in data.manifest.findings if finding.kind == kind)


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_videos_that_drop_different_frames_stay_paired(src, suffix):
    write_timed_video(src / f"take/a.{suffix}", sample_times(20, 3, range(10, 16)), 20)
    write_timed_video(src / f"take/b.{suffix}", sample_times(20, 3, [30, *range(40, 45)]), 20)
    data = imported(src, "--stream=view=a.*", "--stream=wrist=b.*")
    expected = [list(range(50 * a, 50 * b, 50)) for a, b in [(0, 10), (16, 30), (31, 40), (45, 60)]]
    assert list_ranges(data) == list_ranges(data, "wrist") == expected
    assert data.spec.streams["view"].rate == 20
    assert "frame 10 (from 450 to 800 ms), frame 24 (from 1,450 to 1,550 ms)" in join_findings(data, "gap")
    windows = Windows(data, np.arange(1), WindowShape(horizon=2, num_frames=2), with_state=False)
    clips = windows.gather(np.arange(len(windows))).streams["view"].numpy()
    shown = read_milliseconds(clips.reshape(-1, 3, 16, 16)).reshape(len(clips), -1)
    assert (len(shown), np.ptp(shown, axis=1).max()) == (48 - 4 * 2, 150)


@pytest.mark.parametrize("options", [[], ["--rate=12"], ["--trim"]])
def test_a_faster_stream_is_resampled_to_the_slower(src, options):
    write_timed_video(src / "take/a.mkv", sample_times(50, 2), 50)
    write_timed_video(src / "take/b.mkv", sample_times(12, 2), 12)
    data = imported(src, *TWO_VIDEOS, *options)
    assert list_ranges(data, "wrist") == [to_milliseconds(sample_times(12, 2)).tolist()]
    assert abs(np.subtract(list_ranges(data), list_ranges(data, "wrist"))).max() <= 10
    assert "view was resampled from 50 Hz to 12 Hz" in join_findings(data, "resampling")


@pytest.mark.parametrize(("options", "rate"), [([], 10), (["--rate=5"], 5), (["--rate=25"], 25)])
def test_clips_of_different_rates_are_resampled_and_not_relabelled(src, options, rate):
    for clip_rate in 10, 25:
        write_timed_video(src / f"{clip_rate}.mkv", sample_times(clip_rate, 2), clip_rate)
    data = imported(src, *options)
    assert data.spec.streams["view"].rate == rate
    for index, clip_rate in enumerate([10, 25]):
        [shown] = list_ranges(data, index=index)
        assert abs(len(shown) - 2 * rate) <= 1
        assert abs(shown - 1000 / rate * np.arange(len(shown))).max() <= 500 / clip_rate
    assert ("repeats rows" in join_findings(data, "resampling")) == (rate == 25)


def test_a_wrong_container_rate_can_be_replaced(src):
    write_timed_video(src / "a.mkv", sample_times(30, 1), 30)
    data = imported(src, "--align=index", "--rate=10")
    assert (data[0].frames, data.spec.streams["view"].rate) == (30, 10)


@pytest.mark.parametrize("seed", range(40))
def test_every_stored_pair_is_within_the_tolerance(src, seed):
    rng, times, periods = np.random.default_rng(seed), {}, []
    for name in "a", "b", "log":
        rate = int(rng.choice([10, 18, 25, 30, 30, 60]))
        first_dropped = rng.integers(3 * rate, size=rng.integers(3))
        dropped = [
            index for first in first_dropped for index in range(first, first + rng.integers(1, rate // 3))
        ]
        regular = sample_times(rate, 4, dropped) + rng.uniform(0.1, 0.4)
        times[name] = (regular + rng.choice([0, 0.2]) * rng.uniform(-1, 1, len(regular)) / rate).round(3)
        periods.append(1000 / rate)
        if name != "log":
            write_timed_video(src / f"take/{name}.mkv", times[name], rate)
    write_log(src / "take/log.csv", times["log"])
    tolerance = max(periods) * rng.choice([0.8, 1])
    options = [f"--tolerance={tolerance / 1000}"] if tolerance < max(periods) else []
    data = imported(src, *TWO_VIDEOS, "--state=log.csv", *options)
    episode, period = data[0], 1000 / data.spec.streams["view"].rate
    assert period == pytest.approx(max(periods), rel=0.02)
    stored = np.stack([*map(read_milliseconds, episode.streams.values()), episode.state[:, 0]])
    assert np.ptp(stored, axis=0).max() <= 1.02 * tolerance + 1
    steps = [np.diff(stored[:, frames]) for frames in data.entries[0].valid_frame_ranges]
    assert 0 <= np.hstack(steps).min() <= np.hstack(steps).max() < 2.5 * period
    # Each of up to six gaps takes at most a third of a second, and the offsets 0.3 s.
    assert episode.frames * period > 1500


@pytest.mark.parametrize(
    ("header", "format_time"),
    [
        ("time", str),
        ("Timestamp", lambda time: EPOCH + time),
        ("%time", lambda time: EPOCH * 10**9 + round(1e9 * time)),
        ("sec,nanosec", lambda time: f"{EPOCH + int(time)},{round(time % 1 * 1e9)}"),
        ("%time,field.header.stamp", lambda time: f"{EPOCH + 0.3 + 1.1 * time},{EPOCH + time}"),
        ("time", lambda time: f"10:30:{int(time):02d}:{round(time % 1 * 1000):03d}"),
        ("t [ms]", lambda time: round(1000 * time)),
        ("elapsed", lambda time: round(1e6 * time)),
        (
            "datetime",
            lambda time: datetime.fromtimestamp(EPOCH + time, UTC).isoformat(timespec="milliseconds"),
        ),
        ("time", lambda time: f"01/02/2026 {datetime.fromtimestamp(86399 + time, UTC):%H:%M:%S.%f}"),
    ],
)
def test_a_faster_log_gives_the_nearest_state_and_the_mean_action(src, header, format_time):
    write_timed_video(src / "take/a.mkv", sample_times(10, 2), 10)
    write_log(src / "take/log.csv", sample_times(50, 2), header, format_time)
    [episode] = imported(src, "--state=log.csv", "--actions=log.csv")
    assert episode.state[:, 0].tolist() == list(range(0, 2000, 100))
    assert episode.actions[:, 0].tolist() == list(range(40, 1940, 100))


@pytest.mark.parametrize("row_count", [29, 30])
def test_a_video_with_a_frame_for_each_row_takes_the_logs_times(src, row_count):
    """A recorder writes frames at a nominal rate, and the true times to its log."""
    times = np.r_[sample_times(10, 1.2), 3 + sample_times(10, 1), sample_times(10, 0.8)]
    times += np.random.default_rng(0).uniform(0, 0.02, 30)
    write_timed_video(src / "take/a.avi", sample_times(30, 1), 30, times)
    write_log(src / "take/log.csv", times[:row_count], format_time=lambda time: EPOCH + time)
    data = imported(src, "--actions=log.csv")
    shown = to_milliseconds(times).tolist()
    assert list_ranges(data) == [shown[:12], shown[12:22], shown[22:]]
    assert data[0].actions[:, 0].tolist() == shown[:-1]
    assert data.spec.streams["view"].rate == pytest.approx(10, rel=0.02)
    assert ("frame 12" in join_findings(data, "gap"), "frame 22" in join_findings(data, "restart")) == (
        True,
        True,
    )


@pytest.mark.parametrize(
    ("format_name", "options"),
    [
        (lambda index, time: f"{EPOCH + time:.3f}", []),
        (lambda index, time: f"{EPOCH * 1000 + round(1000 * time)}", []),
        (lambda index, time: f"frame_{index}_{EPOCH * 10**9 + round(1e9 * time)}", []),
        (lambda index, time: f"{EPOCH + int(time)}_{round(time % 1 * 1e9):09d}", []),
        (
            lambda index, time: f"{datetime.fromtimestamp(EPOCH + time + 1e-5, UTC):%Y-%m-%d_%H-%M-%S-%f}"[
                :-3
            ],
            [],
        ),
        (lambda index, time: f"cam_{round(1000 * time)}ms", []),
        (lambda index, time: f"{round(1000 * time):06d}", ["--time-unit=ms"]),
    ],
)
def test_file_names_give_times(src, format_name, options):
    for directory, times in ("a", sample_times(20, 2)), ("b", sample_times(10, 2, [7, 8])):
        (src / "take" / directory).mkdir()
        for index, (time, image) in enumerate(zip(times, draw_frames(times), strict=True)):
            Image.fromarray(image).save(src / "take" / directory / f"{format_name(index, time)}.png")
    data = imported(src, "--stream=view=a", "--stream=wrist=b", *options)
    assert (
        list_ranges(data) == list_ranges(data, "wrist") == [[*range(0, 700, 100)], [*range(900, 2000, 100)]]
    )


@pytest.mark.parametrize("times", [sample_times(20, 2), sample_times(30, 46 / 30, range(10, 16))])
def test_trimming_keeps_a_frame_for_each_row_when_the_nominal_times_are_wrong(src, times):
    write_timed_video(src / "take/a.avi", np.arange(38) / 30, 30, times[:38])
    write_log(src / "take/log.csv", times)
    assert "--trim" in rejected(src, "--state=log.csv")
    data = imported(src, "--state=log.csv", "--trim")
    np.testing.assert_array_equal(read_milliseconds(data[0].streams["view"]), data[0].state[:, 0])
    assert data[0].frames > 30


@pytest.mark.parametrize(
    "add_delays",
    [
        lambda times: (np.ceil(times * 64) / 64).round(3),
        lambda times: np.maximum.accumulate(times + np.random.default_rng(0).exponential(0.008, len(times))),
        lambda times: times[1::2].repeat(2) + np.tile([0, 0.001], len(times) // 2),
    ],
    ids=["coarse clock", "latency", "pairs"],
)
def test_late_samples_are_no_gap_but_a_dropped_one_among_them_is(src, add_delays):
    times = sample_times(30, 10, [200, 201])
    write_timed_video(src / "take/a.avi", np.arange(298) / 30, 30, times)
    np.save(src / "take/timestamps.npy", EPOCH + add_delays(times))
    data, shown = imported(src), to_milliseconds(times).tolist()
    assert list_ranges(data) == [shown[:200], shown[200:]]
    assert data.spec.streams["view"].rate == pytest.approx(30, rel=0.01)


def test_a_log_that_outlasts_a_constant_rate_video_is_not_trusted_silently(src):
    write_timed_video(src / "take/a.avi", np.arange(60) / 30, 30, sample_times(20, 3))
    write_log(src / "take/log.csv", sample_times(100, 3) + np.random.default_rng(0).uniform(0, 0.004, 300))
    assert "these rates are true" in rejected(src, "--state=log.csv")
    np.save(src / "take/a_times.npy", sample_times(20, 3))
    [episode] = imported(src, "--state=log.csv")
    assert abs(episode.state[:, 0] - read_milliseconds(episode.streams["view"])).max() <= 7


def test_videos_stay_paired_when_only_one_has_a_frame_for_each_row(src):
    write_timed_video(src / "take/a.mkv", sample_times(10, 3), 10)
    write_timed_video(src / "take/b.mkv", sample_times(10, 3, [12]), 10)
    write_log(src / "take/log.csv", sample_times(10, 3), format_time=lambda time: time + 0.4)
    data = imported(src, *TWO_VIDEOS, "--state=log.csv")
    assert (
        list_ranges(data) == list_ranges(data, "wrist") == [[*range(0, 1200, 100)], [*range(1300, 3000, 100)]]
    )


@pytest.mark.parametrize("name", ["{}/cam", "{}"])
def test_an_episode_that_lacks_the_file_of_times_is_named(src, name):
    for index in 1, 2:
        write_timed_video(src / f"{name.format(index)}.avi", sample_times(30, 1), 30)
    np.savetxt(src / f"{name.format(2)}_timestamps.txt", sample_times(20, 1.5))
    assert f"{src / '1'} has no file for --times" in rejected(src)
    np.savetxt(src / f"{name.format(1)}_timestamps.txt", sample_times(20, 1.5))
    assert imported(src).spec.streams["view"].rate == 20


def test_one_table_may_hold_the_times_of_each_stream(src):
    times = sample_times(10, 2, [3, 4]), sample_times(10, 2, [13, 14])
    for name, shown_times in zip("ab", times, strict=True):
        write_timed_video(src / f"take/{name}.mkv", np.arange(18) / 10, 10, shown_times)
    np.savetxt(src / "take/timestamps.csv", np.transpose(times), delimiter=",", header="a_time,b_time")
    assert "--times NAME=timestamps.csv:a_time" in rejected(src, *TWO_VIDEOS)
    data = imported(
        src, *TWO_VIDEOS, "--times=view=timestamps.csv:a_time", "--times=wrist=timestamps.csv:b_time"
    )
    assert (list_ranges(data), data[0].frames) == (list_ranges(data, "wrist"), 16)


@pytest.mark.parametrize(
    ("format_time", "expected"),
    [
        (lambda time: f'"{1000 * time:,.0f}"', "decimals or thousands"),
        (lambda time: 46000 + time / 86400, "2,000 Hz"),
    ],
)
def test_times_that_would_give_a_wrong_rate_are_refused(src, format_time, expected):
    write_timed_video(src / "take/a.mkv", sample_times(10, 2), 10)
    write_log(src / "take/log.csv", sample_times(10, 2), format_time=format_time)
    assert expected in rejected(src, "--state=log.csv")


def test_a_lag_counts_frames_where_the_rate_varies(src):
    times = np.cumulative_sum(np.repeat([1 / 23, 1 / 17], 40), include_initial=True)
    with h5py.File(src / "take/episode.h5", "w") as file:
        file["a"], file["b"], file["timestamps"] = draw_frames(times), draw_frames(np.roll(times, 9)), times
    data = imported(src, "--stream=view=a", "--stream=wrist=b", "--lag=wrist=9")
    assert list_ranges(data) == list_ranges(data, "wrist")


def test_a_repeated_action_never_precedes_its_time(src):
    write_timed_video(src / "take/a.mkv", sample_times(20, 2), 20)
    write_log(src / "take/log.csv", sample_times(5, 2))
    [episode] = imported(src, "--actions=log.csv", "--rate=20")
    np.testing.assert_array_equal(
        episode.actions[:, 0], read_milliseconds(episode.streams["view"])[:-1] // 200 * 200
    )


@pytest.mark.parametrize("name", ["20260301_123001_{:03d}.png", "take1.{:03d}.png"])
def test_a_counter_that_looks_like_a_fraction_is_no_timestamp(src, name):
    for index, image in enumerate(draw_frames(sample_times(10, 1))):
        Image.fromarray(image).save(src / "take" / name.format(index))
    data = imported(src)
    assert (data[0].frames, data.spec.streams["view"].rate) == (10, None)


@pytest.mark.parametrize(
    ("name", "options"), [("a_timestamps.txt", []), ("clock.txt", ["--times=view=clock.txt"])]
)
def test_a_file_of_times_replaces_those_of_its_video(src, name, options):
    times = sample_times(10, 2, [5, 6, 7])
    write_timed_video(src / "take/a.mkv", np.arange(17) / 30, 30, times)
    write_timed_video(src / "take/b.mkv", sample_times(10, 2), 10)
    np.savetxt(src / "take" / name, times)
    data = imported(src, *TWO_VIDEOS, *options)
    assert (
        list_ranges(data) == list_ranges(data, "wrist") == [[*range(0, 500, 100)], [*range(800, 2000, 100)]]
    )
    np.savetxt(src / "take" / name, times[:-1])
    assert "16 times for the 17 rows of view" in rejected(src, *TWO_VIDEOS, *options)


@pytest.mark.parametrize("time_key", ["obs/{}_timestamps", "timestamps/{}", "obs/{}/time"])
def test_each_array_is_read_by_the_times_named_after_it(src, time_key):
    with h5py.File(src / "take/episode.h5", "w") as file:
        for name, times in ("front", sample_times(30, 2.1)), ("wrist", sample_times(15, 2, [9]) + 0.2):
            file[f"obs/{name}/rgb"], file[time_key.format(name)] = draw_frames(times), EPOCH + times
        file["action"], file["timestamp"] = 10 * np.arange(210.0), EPOCH + sample_times(100, 2.1)
        file.attrs["start_time"] = EPOCH
    data = imported(src, "--stream=view=front/rgb", "--stream=wrist=wrist/rgb")
    assert list_ranges(data) == list_ranges(data, "wrist")
    assert [(shown[0], shown[-1]) for shown in list_ranges(data)] == [(200, 733), (867, 2067)]
    lead = data[0].actions[:, 0] - read_milliseconds(data[0].streams["view"])[:-1]
    assert -5 <= lead.min() <= lead.max() <= 35


def test_a_varying_rate_is_resampled(src):
    times = np.cumulative_sum(np.linspace(1 / 23, 1 / 13, 150), include_initial=True)
    with h5py.File(src / "take/episode.h5", "w") as file:
        file["image"], file["timestamps"] = draw_frames(times), times
    data = imported(src)
    [shown] = list_ranges(data)
    assert abs(shown - 1000 / data.spec.streams["view"].rate * np.arange(len(shown))).max() <= 500 / 13
    assert "varies in rate" in join_findings(data, "resampling")


def test_parts_without_times_are_paired_by_index_and_say_so(src):
    with h5py.File(src / "take/episode.h5", "w") as file:
        file["image"], file["action"], file["time"] = (
            draw_frames(sample_times(10, 1)),
            np.ones(10),
            np.zeros(10),
        )
    data = imported(src)
    assert (data[0].frames, "paired by index" in join_findings(data, "pairing")) == (10, True)


def test_rows_without_times_are_not_guessed_between_two_clocks(src):
    write_timed_video(src / "take/a.mkv", sample_times(10, 2, [3, 4]), 10)
    write_timed_video(src / "take/b.mkv", sample_times(10, 2, [13, 14]), 10)
    np.save(src / "take/state.npy", np.arange(18))
    assert "--times state=KEY" in rejected(src, *TWO_VIDEOS, "--state=state.npy")
    np.save(src / "take/state.npy", np.arange(0, 2000, 100))
    [episode] = imported(src, *TWO_VIDEOS, "--state=state.npy")
    np.testing.assert_array_equal(episode.state[:, 0], read_milliseconds(episode.streams["view"]))


def test_clocks_that_hardly_overlap_are_refused_and_the_remedy_pairs_them(src):
    write_timed_video(src / "take/a.mkv", sample_times(10, 2), 10)
    write_log(src / "take/log.csv", sample_times(50, 2), format_time=lambda time: time + 1.5)
    assert "--align start" in rejected(src, "--state=log.csv")
    [episode] = imported(src, "--state=log.csv", "--align=start")
    assert episode.state[:, 0].tolist() == list(range(0, 2000, 100))


def test_a_restart_in_one_clock_alone_is_refused(src):
    write_timed_video(src / "take/a.mkv", sample_times(10, 2), 10)
    write_log(src / "take/log.csv", np.tile(sample_times(50, 1), 2))
    assert "--state steps back at row 50" in rejected(src, "--state=log.csv")


def test_one_wild_timestamp_costs_its_own_frame_and_no_memory(src):
    times = sample_times(10, 2)
    write_timed_video(src / "take/a.mkv", times, 10)
    write_log(src / "take/log.csv", times, format_time=lambda time: 0 if time == 1 else EPOCH + time)
    data = imported(src, "--state=log.csv")
    assert list_ranges(data) == [[*range(0, 1000, 100)], [1000], [*range(1100, 2000, 100)]]


def test_a_larger_tolerance_bridges_a_dropped_frame(src):
    write_timed_video(src / "take/a.mkv", sample_times(10, 1, [4]), 10)
    assert list_ranges(imported(src, "--tolerance=0.15")) == [
        [0, 100, 200, 300, 300, 500, 600, 700, 800, 900]
    ]


@pytest.mark.parametrize(
    ("name", "codec"),
    [("b.mp4", "libx264"), ("b.avi", "libx264"), ("b.mkv", "libx264"), ("b.mpg", "mpeg2video")],
)
def test_a_containers_own_delay_is_no_offset(src, name, codec):
    times = sample_times(25, 2)
    write_timed_video(src / "take/a.mkv", times, 25)
    write_timed_video(src / "take" / name, times, 25, codec=codec, pixel_format="yuv420p")
    data = imported(src, "--stream=view=a.mkv", f"--stream=wrist={name}")
    assert list_ranges(data) == [to_milliseconds(times).tolist()]


def test_an_interrupted_import_keeps_its_findings(src):
    write_timed_video(src / "a.mkv", sample_times(10, 1, [4]), 10)
    (src / "b.mkv").write_bytes(b"no video")
    assert "b.mkv" in rejected(src)
    write_timed_video(src / "b.mkv", sample_times(20, 1), 20)
    data = imported(src, dest=src.with_name("refused"))
    assert "Resuming: 1 of 2" in data.output
    assert join_findings(data, "gap") == "A gap in time precedes frame 4 (from 300 to 500 ms). (a)"


def test_the_report_shows_the_findings_of_compressed_shards(src, cli, tmp_path):
    for index, (first, second) in enumerate(pairwise(range(4, 11))):
        shown_times = np.random.default_rng(index).uniform(0, 60, 18)
        write_timed_video(src / f"{index}.mkv", sample_times(10, 2, [first, second]), 10, shown_times)
    data = imported(src, "--compress")
    run = cli.train(
        tmp_path / "run",
        f"data.source={data.directory}",
        "data.num_workers=1",
        "loss.inverse_dynamics_loss_weight=0",
    )
    lines = read_report(run).provenance.import_findings["gap"]
    assert (len(lines), lines[0] in (run / "report.html").read_text()) == (6, True)
