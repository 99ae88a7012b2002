"""stable-worldmodel's HDF5 and Lance, whose arrays hold all episodes end to end."""

import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pytest
from test_import_layouts import assert_shows, encoded, imported, joined, rejected, write_aloha
from test_import_time import join_findings

from truejepa.data.importers import arrays

LENGTHS = 5, 9, 2, 7
# hdf5plugin cannot be unregistered, so its absence needs a new process.
WITHOUT_PLUGIN = "import sys; sys.modules['hdf5plugin'] = None; from truejepa.cli.main import app; app()"


@pytest.fixture
def src(tmp_path):
    (tmp_path / "src").mkdir()
    return tmp_path / "src"


def generate_episodes(lengths=LENGTHS, last_action=np.nan):
    rng = np.random.default_rng(0)
    return [
        {
            "step_idx": np.arange(length),
            "pixels": rng.integers(256, size=(length, 16, 16, 3), dtype=np.uint8),
            "action": np.vstack([rng.normal(size=(length - 1, 2)), [last_action] * 2]).astype(np.float32),
            "proprio": rng.normal(size=(length, 3)).astype(np.float32),
        }
        for length in lengths
    ]


def write_hdf5(directory, episodes, name="room", **dataset_options):
    lengths = np.array([len(episode["step_idx"]) for episode in episodes])
    with h5py.File(path := directory / f"{name}.h5", "w") as file:
        for key, values in joined(episodes).items():
            file.create_dataset(key, data=values, chunks=(4, *values.shape[1:]), **dataset_options)
        file["ep_len"], file["ep_offset"] = lengths, lengths.cumsum() - lengths
    return path


def write_lance(directory, episodes, name="room"):
    # Imported here, since the library warns in every process that other tests fork after it is loaded.
    import lance

    columns = {"episode_idx": np.repeat(range(len(episodes)), [len(e["step_idx"]) for e in episodes])}
    for key, values in joined(episodes).items():
        if values.ndim == 4:
            columns[key] = list(map(encoded, values))
        elif key == "step_idx":
            columns[key] = values
        else:
            columns[key] = pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size)
    # Episodes then span fragments.
    lance.write_dataset(pa.table(columns), path := directory / f"{name}.lance", max_rows_per_file=6)
    return path


def open_lance(path):
    import lance

    return lance.dataset(path)


def assert_equal_episodes(data, episodes):
    for episode, expected in zip(data, episodes, strict=True):
        assert_shows(episode.streams["view"], expected["pixels"])
        np.testing.assert_array_equal(episode.actions, expected["action"][:-1])


both_formats = pytest.mark.parametrize("write", [write_hdf5, write_lance])


@both_formats
@pytest.mark.parametrize("last_action", [np.nan, 0.5])
def test_episodes_are_split_and_lose_their_last_action(src, monkeypatch, write, last_action):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 1000)
    episodes = generate_episodes(last_action=last_action)
    data = imported(write(src, episodes), "--state=proprio", "--rate=10")
    assert_equal_episodes(data, episodes)
    np.testing.assert_array_equal(np.vstack([e.state for e in data]), joined(episodes)["proprio"])
    assert (data[3].id, data[3].group, data.spec.streams["view"].rate) == ("room/episode_000003", "room", 10)


@both_formats
def test_nan_in_any_other_action_is_an_error(src, write):
    episodes = generate_episodes()
    episodes[1]["action"][7, 1] = np.nan
    assert "room/episode_000001, row 7: a value is NaN" in rejected(write(src, episodes))


@both_formats
def test_concatenated_actions_lose_their_last_row_together(src, write):
    episodes = generate_episodes()
    data = imported(write(src, episodes), "--actions=action:1+proprio:0")
    expected = np.stack([episodes[1]["action"][:-1, 1], episodes[1]["proprio"][:-1, 0]], axis=1)
    np.testing.assert_array_equal(data[1].actions, expected)


@both_formats
def test_goals_and_bookkeeping_are_neither_streams_nor_clocks(src, write):
    episodes, rng = generate_episodes(), np.random.default_rng(1)
    for episode in episodes:
        steps = episode["step_idx"]
        episode |= dict.fromkeys(["goal", "goal_pixels", "observation"], episode["pixels"][::-1])
        episode |= {"render_time": 0.01 * steps**2, "time": np.where(steps % 4 == 2, 0, steps + rng.random())}
        episode |= dict.fromkeys(["reward", "timestamp"], np.where(steps == 0, np.nan, steps))
    data = imported(write(src, episodes))
    assert_equal_episodes(data, episodes)
    assert (list(data.spec.streams), data.spec.streams["view"].rate) == (["view"], None)
    assert "images in goal, goal_pixels, observation." in join_findings(data, "left out")


@both_formats
def test_a_time_column_is_used(src, write):
    [episode] = generate_episodes([12])
    episode["time"] = (episode["step_idx"] + 10 * (episode["step_idx"] >= 8)) / 20
    data = imported(write(src, [episode]))
    assert_equal_episodes(data, [episode])
    assert (data[0].breaks, data.spec.streams["view"].rate) == ((8,), 20)


@both_formats
def test_a_directory_of_linked_files_gives_a_group_for_each(src, tmp_path, write):
    """The Hugging Face cache consists of links."""
    episodes = generate_episodes()
    write(src, episodes[:3], "a"), write(src, episodes[3:], "b")
    data = imported(shutil.copytree(src, tmp_path / "level=1 50% #2", copy_function=os.symlink))
    assert_equal_episodes(data, episodes)
    assert [episode.group for episode in data] == ["a", "a", "a", "b"]


@both_formats
def test_an_episode_of_one_frame_is_left_out(src, write):
    episodes = generate_episodes([4, 1, 3])
    data = imported(write(src, episodes))
    assert_equal_episodes(data, episodes[::2])
    assert "Left out 1 episodes of room" in join_findings(data, "left out")


@both_formats
def test_a_key_that_one_file_lacks_is_named(src, write):
    episodes = generate_episodes()
    del episodes[3]["action"]
    write(src, episodes[:3], "a"), write(src, episodes[3:], "b")
    assert f"{src / 'b'} has no action, only" in rejected(src)


def test_hdf5_arrays_with_a_row_for_each_episode_label_them(src):
    episodes = generate_episodes()
    with h5py.File(path := write_hdf5(src, episodes), "a") as file:
        file["level"], file["time"] = [7, 8, 7, 9], [1.0, 2.5, 3.0, 4.5]
        file["first_frame"] = np.stack([episode["pixels"][0] for episode in episodes])
    data = imported(path, "--group-by=level")
    assert_equal_episodes(data, episodes)
    assert ([episode.group for episode in data], list(data.spec.streams)) == (list("7879"), ["view"])


@pytest.mark.parametrize("removed_keys", [["ep_offset"], ["ep_offset", "ep_len"]])
def test_hdf5_episodes_are_found_without_offsets(src, removed_keys):
    episodes = generate_episodes()
    with h5py.File(path := write_hdf5(src, episodes), "a") as file:
        file["ep_idx"] = np.repeat(range(4), LENGTHS)
        for key in removed_keys:
            del file[key]
    assert_equal_episodes(imported(path), episodes)


def test_hdf5_offsets_may_skip_and_reorder_rows(src):
    episodes = generate_episodes()
    with h5py.File(path := write_hdf5(src, episodes), "a") as file:
        del file["ep_len"], file["ep_offset"]
        file["ep_len"], file["ep_offset"] = [7, 5], [16, 0]
    data = imported(path)
    assert_equal_episodes(data, [episodes[3], episodes[0]])
    assert "11 rows of pixels in room that belong to no episode" in join_findings(data, "left out")


@pytest.mark.parametrize(
    ("key", "index", "value", "expected"),
    [
        ("ep_offset", 1, 4, "rows of its own"),
        ("ep_offset", 0, -1, "rows of its own"),
        ("ep_len", 2, -2, "rows of its own"),
        ("ep_len", 3, 8, "has 23 rows, but the episodes need 24"),
    ],
)
def test_hdf5_episode_bounds_are_checked(src, key, index, value, expected):
    with h5py.File(path := write_hdf5(src, generate_episodes()), "a") as file:
        file[key][index] = value
    assert expected in rejected(path)


@pytest.mark.parametrize("name", ["a", "z"])
def test_packed_and_other_hdf5_files_are_not_mixed(src, name):
    write_hdf5(src, generate_episodes(), name)
    write_aloha(src, generate_episodes())
    assert "Import it separately" in rejected(src)


def test_blosc_is_read_or_names_its_extra(src, tmp_path):
    import hdf5plugin

    episodes = generate_episodes()
    for episode in episodes:
        # HDF5 skips the filter for a chunk that it cannot shrink.
        episode["pixels"][:, 2:] = 0
    path = write_hdf5(src, episodes, **hdf5plugin.Blosc())
    command = [sys.executable, "-c", WITHOUT_PLUGIN, "import", path, tmp_path / "refused"]
    assert "pip install '.[blosc]'" in subprocess.run(command, capture_output=True, text=True).stderr
    assert_equal_episodes(imported(path), episodes)


def test_lance_names_its_extra(src, monkeypatch):
    write_lance(src, generate_episodes())
    monkeypatch.setitem(sys.modules, "lance", None)
    monkeypatch.delitem(sys.modules, "truejepa.data.importers.lance_tables", raising=False)
    assert "pip install '.[lance]'" in rejected(src)


def test_deleted_lance_rows_are_skipped_unless_they_leave_a_gap(src):
    episodes = generate_episodes()
    path = write_lance(src, episodes)
    open_lance(path).delete("episode_idx = 1")
    assert_equal_episodes(imported(path), [episodes[0], *episodes[2:]])
    open_lance(path).delete("episode_idx = 3 AND step_idx = 2")
    assert "step_idx does not advance by 1 within episode 3" in rejected(path)


def test_a_truncated_lance_file_is_named(src):
    file = next(write_lance(src, generate_episodes()).glob("data/*"))
    os.truncate(file, file.stat().st_size // 2)
    assert f"Cannot read {src / 'room.lance'}" in rejected(src)


def test_other_lance_tables_are_refused(src, tmp_path):
    import lance

    path = write_lance(src, generate_episodes())
    open_lance(path).add_bases([lance.DatasetBasePath(str(tmp_path / "outside"), name="outside")])
    assert "keeps data in other locations" in rejected(path)
    open_lance(path).drop_columns(["episode_idx"])
    assert "has no column episode_idx" in rejected(path)


@pytest.mark.parametrize(("layout", "tolerance"), [("hdf5", 0), ("lance", 3)])
def test_the_librarys_own_files_import(public_data, tmp_path, layout, tolerance):
    samples = public_data / "stable_worldmodel_samples"
    data = imported(samples, f"--format={layout}", "--size=64", "--state=state", dest=tmp_path / "data")
    with h5py.File(samples / "tworoom.h5") as file:
        pixels, actions, state = (np.split(file[key][:], 4) for key in ("pixels", "action", "state"))
    np.testing.assert_array_equal([episode.actions for episode in data], np.array(actions)[:, :-1])
    np.testing.assert_array_equal([episode.state for episode in data], state)
    frames = np.array([episode.streams["view"] for episode in data], float)
    assert abs(np.moveaxis(frames, 2, -1) - pixels).mean(axis=(2, 3, 4)).max() <= tolerance
    assert (list(data.spec.streams), data.spec.streams["view"].rate) == (["view"], None)
