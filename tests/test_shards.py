import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save
from support import build_random_source, flip_byte, stored

import truejepa
from truejepa.data import verification
from truejepa.data.shards import Shards
from truejepa.errors import DataError
from truejepa.files import write_atomically
from truejepa.frames import Codec, FrameSequence

LENGTHS = [5, 2, 9, 4, 7]
SHARD = "shard-00001.safetensors"


@pytest.fixture
def shards(tmp_path):
    return stored(build_random_source(LENGTHS), tmp_path / "data", shard_bytes=3000)


def test_episodes_come_back_as_they_went_in(shards):
    assert len(shards.manifest.shards) == 3
    for original, loaded in zip(build_random_source(LENGTHS).items, shards, strict=True):
        np.testing.assert_equal(vars(loaded), vars(original))
    assert [episode.id for episode in shards[-2:]] == ["e3", "e4"]
    assert not shards[0].streams["view"].flags.writeable


def test_arrays_of_any_memory_layout_are_stored_by_value(tmp_path):
    source = build_random_source([6])
    source.items[0] = replace(source.items[0], state=np.asfortranarray(source.items[0].state))
    np.testing.assert_array_equal(stored(source, tmp_path / "data")[0].state, source.items[0].state)


def test_gathering_agrees_with_the_safetensors_library(shards):
    files = [load_file(shards.directory / shard.file) for shard in shards.manifest.shards]
    rng = np.random.default_rng(0)
    episodes = rng.integers(len(LENGTHS), size=(20, 1))
    rows = shards.first_rows[episodes] + rng.integers(shards.lengths[episodes], size=(20, 4))
    for key in files[0]:
        whole, expected = (
            np.concatenate([file[key] for file in files]),
            episodes[:, 0] if "ref" in key else rows,
        )
        np.testing.assert_array_equal(shards.gather(key, expected), whole[expected])


def test_a_shard_has_the_bytes_that_the_safetensors_library_writes(shards):
    for shard in shards.manifest.shards:
        path = shards.directory / shard.file
        assert path.read_bytes() == save(load_file(path))


def build_static_source(lengths):
    """A textured background in front of which one row changes."""
    source = build_random_source(lengths)
    for episode in source.items:
        frames = episode.streams["view"]
        frames[:, :, 1:] = frames[0, :, 1:]
    return source


@pytest.mark.parametrize("build_source", [build_random_source, build_static_source])
def test_compressed_shards_hold_the_same_episodes_and_windows(tmp_path, build_source):
    lengths = [70, 2, 9, 33, 7]
    raw = stored(build_source(lengths), tmp_path / "raw")
    compressed = stored(build_source(lengths), tmp_path / "zstd", shard_bytes=9000, codec=Codec(name="zstd"))
    assert len(compressed.manifest.shards) > 1
    assert compressed.entries == raw.entries
    assert compressed[0].streams["view"].spans[:, 1].any() == (build_source is build_static_source)
    for episode, expected in zip(compressed, raw, strict=True):
        np.testing.assert_equal(
            {name: np.asarray(v) for name, v in episode.streams.items()}, expected.streams
        )
        assert episode.hash_excerpts(3) == expected.hash_excerpts(3)
    rng = np.random.default_rng(0)
    episodes = rng.integers(len(lengths), size=(50, 1))
    rows = raw.first_rows[episodes] + rng.integers(raw.lengths[episodes], size=(50, 4))
    for key in "streams/view", "actions":
        np.testing.assert_array_equal(compressed.gather(key, rows), raw.gather(key, rows))


@pytest.mark.parametrize(
    "index",
    [
        3,
        -1,
        np.s_[5:40:3],
        np.s_[9:2],
        np.s_[2:9, 1],
        np.s_[4, :, ::2],
        np.s_[..., 0],
        [7, 7, 0],
        np.s_[[1, 2], [0, 2]],
    ],
)
def test_compressed_frames_are_indexed_like_an_array(index):
    frames = build_static_source([50]).items[0].streams["view"]
    sequence = FrameSequence.from_array(frames, frames.shape[1:], Codec(name="zstd"))
    np.testing.assert_array_equal(sequence[index], frames[index], strict=True)


@pytest.fixture
def hashed_files(monkeypatch):
    """The name of each file that is hashed."""
    names, hash_file = [], verification.hash_file
    monkeypatch.setattr(verification, "hash_file", lambda path: names.append(path.name) or hash_file(path))
    return names


def test_an_unchanged_shard_is_hashed_once(shards, hashed_files):
    time.sleep(0.05)
    Shards(shards.directory)
    hashed_files.clear()
    Shards(shards.directory)
    assert hashed_files == []
    (shards.directory / SHARD).touch()
    Shards(shards.directory)
    assert hashed_files == [SHARD]
    Shards(shards.directory, rehashes=True)
    assert len(hashed_files) == 4


def test_damage_that_keeps_the_size_and_modification_time_is_found(shards):
    time.sleep(0.05)
    Shards(shards.directory)
    status = (path := shards.directory / SHARD).stat()
    flip_byte(path, 2000)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(DataError, match="was altered"):
            Shards(shards.directory)


def test_shards_open_without_a_writable_cache(shards, hashed_files, monkeypatch):
    monkeypatch.setenv("TRUEJEPA_CACHE", str(shards.directory / "manifest.json"))
    Shards(shards.directory)
    assert len(hashed_files) == 3


def test_the_same_source_gives_the_same_bytes(shards, tmp_path):
    again = stored(build_random_source(LENGTHS), tmp_path / "again", shard_bytes=3000)
    for path in shards.directory.iterdir():
        assert path.read_bytes() == (again.directory / path.name).read_bytes()
    assert len({path.stat().st_mode for path in shards.directory.iterdir()}) == 1


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated"),
        (lambda path: flip_byte(path, 2000), "was altered"),
        (lambda path: flip_byte(path, 3), "was altered"),
    ],
)
def test_a_damaged_shard_is_named(shards, damage, fault):
    damage(shards.directory / SHARD)
    with pytest.raises(DataError, match=f"{SHARD} {fault}.*Restore"):
        truejepa.load_episodes(shards.directory)


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda m: m["shards"][0].update(file=f"../other/{SHARD}"), "shards.0.file"),
        (lambda m: m["shards"][0]["episodes"][0].update(frames=4), "manifest describes"),
        (lambda m: m["shards"][0]["episodes"][0].update(id="e4"), "2 episodes have the id 'e4'"),
        (lambda m: m.update(format_version=5), "Upgrade truejepa"),
        (lambda m: m.pop("spec"), "spec"),
    ],
)
def test_a_damaged_manifest_is_refused(shards, edit, fault):
    path = shards.directory / "manifest.json"
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(DataError, match=fault):
        truejepa.load_episodes(shards.directory)


def test_other_folders_get_advice(tmp_path):
    with pytest.raises(DataError, match="No directory"):
        truejepa.load_episodes(tmp_path / "absent")
    with pytest.raises(DataError, match="truejepa import"):
        truejepa.load_episodes(tmp_path)
    (tmp_path / "manifest.json").write_text('{"format_version": 1, "sp')
    with pytest.raises(DataError, match="damaged"):
        truejepa.load_episodes(tmp_path)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"actions": np.full((6, 3), np.nan, np.float32)}, "e4: actions holds NaN"),
        ({"actions": np.zeros((7, 3), np.float32)}, r"e4: actions is float32 \(7, 3\)"),
        ({"state": None}, "e4 has columns"),
    ],
)
def test_a_bad_episode_leaves_nothing_behind(tmp_path, change, fault):
    source = build_random_source(LENGTHS)
    source.items[-1] = replace(source.items[-1], **change)
    with pytest.raises(DataError, match=fault):
        stored(source, tmp_path / "data", shard_bytes=3000)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("error", "expected"), [(OSError("bad header"), "^bad header$"), (OSError(28, "full"), "full: .*data")]
)
def test_a_failed_write_keeps_its_cause(error, expected, tmp_path):
    with pytest.raises(OSError, match=expected), write_atomically(tmp_path / "data"):
        raise error


def test_the_remains_of_a_killed_build_are_cleared(tmp_path):
    (tmp_path / ".partial-data").mkdir()
    (tmp_path / ".partial-data" / SHARD).write_bytes(b"half")
    stored(build_random_source(LENGTHS), tmp_path / "data")
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == [
        "data",
        "manifest.json",
        "shard-00000.safetensors",
    ]


def test_jobs_that_want_one_source_build_it_once():
    uri = "synthetic-dynamic://swipe-dot?n_episodes=150&seed=77"
    command = [sys.executable, "-c", f"import truejepa; print(truejepa.load_episodes({uri!r}).sha256)"]
    jobs = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(3)
    ]
    outputs = [job.communicate(timeout=120) for job in jobs]
    assert {printed.strip() for printed, _ in outputs} == {truejepa.load_episodes(uri).sha256}
    assert sum("Building" in output for _, output in outputs) == 1
