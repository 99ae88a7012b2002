import json
import os
import pickle
import shutil
import signal
import subprocess
import sys

import h5py
import numcodecs
import numpy as np
import pytest
import torch
import zarr
from support import write_video
from test_import_layouts import (
    LOSSLESS,
    WRITERS,
    attempt,
    imported,
    padded,
    rejected,
    take,
    takes,
    write_aloha,
    write_folders,
    write_lerobot_v2,
    write_lerobot_v3,
    write_parquet,
    write_robomimic,
    write_zarr,
)
from test_import_time import join_findings

from truejepa.data.calibration import CalibratedSource
from truejepa.data.importers.decoding import EpisodeDecoder
from truejepa.data.importers.spool import Spool

# Ends its own process while the second episode is being written to the spool.
KILLED = """
import os, signal
from truejepa.cli.main import app
from truejepa.data.importers import spool
spool.MAX_DECODERS, write = 1, spool.EpisodeDecoder.write_recording
def write_or_die(decoder):
    if decoder.name.name.endswith("1"):
        decoder.recording.path.write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)
    return write(decoder)
spool.EpisodeDecoder.write_recording = write_or_die
app()
"""


@pytest.fixture
def src(tmp_path):
    return tmp_path / "src"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the episodes that were decoded."""
    names, write = [], EpisodeDecoder.write_recording
    monkeypatch.setattr(
        EpisodeDecoder, "write_recording", lambda self: names.append(str(self.name)) or write(self)
    )
    return names


def assert_as_if_uninterrupted(src, dest):
    fresh = imported(src, dest=src.with_name("fresh")).directory
    assert {p.name: p.read_bytes() for p in dest.iterdir()} == {
        p.name: p.read_bytes() for p in fresh.iterdir()
    }
    assert not list(src.parent.glob(".*"))


@pytest.mark.parametrize("layout", [layout for layout in WRITERS if layout not in ("LeRobot v3", "zarr")])
def test_a_short_stream_is_named(src, layout):
    episodes = takes()
    episodes[1]["tactile_left"] = episodes[1]["tactile_left"][:9]
    options = WRITERS[layout](src, episodes)
    output = rejected(src, *options)
    assert ("differ in length" in output, "view has 11" in output, "tactile_left has 9" in output) == (
        True,
    ) * 3
    data = imported(src, *options, "--trim")
    cut = next(finding for finding in data.manifest.findings if "Cut 2 frames of view" in finding.message)
    assert (cut.episodes, data[1].frames) == ((data[1].id,), 9)


@pytest.mark.parametrize("layout", ["LeRobot v3", "zarr"])
def test_a_short_stream_of_joined_episodes_is_named(src, layout):
    episodes = takes()
    episodes[1]["tactile_left"] = episodes[1]["tactile_left"][:9]
    WRITERS[layout](src, episodes)
    assert "tactile_left" in rejected(src).partition("Error")[2]


@pytest.mark.parametrize("layout", WRITERS)
def test_nan_is_named_with_its_episode_and_row(src, layout):
    episodes = takes()
    episodes[1]["action"][5, 0] = episodes[1]["pose"][5, 0] = np.nan
    output = rejected(src, *WRITERS[layout](src, episodes))
    assert any(f"{name}, row 5: a value is NaN" in output for name in ("001", "001/action.npy", "demo_10"))


def test_a_null_row_is_named(src):
    write_lerobot_v2(src, [take(frames=3)])
    write_parquet(next(src.rglob("*.parquet")), {"action": [[1.0, 2.0], None, [3.0, None]]})
    assert "episode_000000, row 1" in rejected(src)


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        ("LeRobot v2", "videos/chunk-001/*left/*.mp4"),
        ("LeRobot v2", "data/chunk-001/*.parquet"),
        ("LeRobot v2", "meta/episodes.jsonl"),
        ("LeRobot v3", "data/*/*.parquet"),
        ("React video", "**/episode_000/tactile_left.mp4"),
        ("React video", "**/episode_001.parquet"),
    ],
)
def test_a_missing_file_is_named_before_any_work(src, decoded, layout, pattern):
    WRITERS[layout](src, takes())
    (path := next(src.glob(pattern))).unlink()
    assert (str(path) in rejected(src), decoded) == (True, [])


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        ("LeRobot v2", "data/chunk-001/*.parquet"),
        ("LeRobot v3", "meta/episodes/*/*.parquet"),
        ("LeRobot v3", "videos/*left/*/*.mp4"),
        ("HDF5", "*.h5"),
        ("React .pt", "**/*001.pt"),
    ],
)
def test_a_file_cut_short_is_named(src, layout, pattern):
    WRITERS[layout](src, takes())
    os.truncate(path := next(src.glob(pattern)), path.stat().st_size // 2)
    assert str(path) in rejected(src).partition("Error")[2]


@pytest.mark.parametrize("lacking", [0, 2])
def test_a_camera_that_one_episode_lacks_is_named(src, lacking):
    episodes = takes()
    del episodes[lacking]["view"]
    write_aloha(src, episodes)
    assert f"episode_00{lacking}.hdf5 has no /observations/images/view" in rejected(src)


@pytest.mark.parametrize(
    ("convert", "expected"),
    [
        (lambda x: x / 128 - 1, "has pixels from -1"),
        (lambda x: x.astype(np.uint16) * 9, "--pixel-range"),
        (lambda x: np.where(x == 7, np.nan, x / 255), "holds NaN"),
        (lambda x: padded(x, "jpeg")[:, :650], "Cannot decode"),
        (lambda x: padded(x) * (np.arange(len(x)) != 3).astype(np.uint8)[:, None], "neither JPEG nor PNG"),
    ],
)
def test_pixels_that_cannot_be_trusted_are_refused(src, convert, expected):
    write_aloha(src, [take()], convert)
    assert expected in rejected(src)


def test_a_lost_zarr_chunk_is_mentioned_and_a_damaged_one_named(src):
    write_zarr(src, takes())
    (src / "buffer.zarr/data/view/1.0.0.0").unlink()
    assert "Chunks of data/view that buffer.zarr lacks: 1." in join_findings(imported(src), "missing")
    (src / "buffer.zarr/data/action/0.0").write_bytes(b"damaged")
    assert "Cannot read data/action of" in rejected(src)


def test_zarr_says_how_to_install_it(src, monkeypatch):
    write_zarr(src, takes())
    monkeypatch.setitem(sys.modules, "zarr", None)
    monkeypatch.delitem(sys.modules, "truejepa.data.importers.zarr_stores", raising=False)
    assert "pip install '.[zarr]'" in rejected(src)


class Marker:
    """Leaves a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    marker = Marker(tmp_path / "unpickled")
    torch.save({"view": torch.zeros(4, 3, 16, 16), "extra": marker}, tmp_path / "episode.pt")
    assert "more than tensors" in rejected(tmp_path / "episode.pt")
    write_zarr(tmp_path, takes())
    store, shape = tmp_path / "buffer.zarr", (28, 2)
    zarr.create_array(
        store, name="data/extra", shape=shape, dtype="f4", compressors=numcodecs.Pickle(), zarr_format=2
    )
    (store / "data/extra/0.0").write_bytes(pickle.dumps(marker))
    assert "pickle" in rejected(store, "--actions=extra").partition("buffer.zarr (")[2]
    assert not marker.path.exists()


@pytest.mark.parametrize("template", ["../outside.parquet", "{tmp}/outside.parquet"])
def test_lerobots_paths_stay_inside(src, tmp_path, template):
    write_lerobot_v2(src, [take()])
    shutil.copy(next(src.rglob("*.parquet")), tmp_path / "outside.parquet")
    info = json.loads((src / "meta/info.json").read_text())
    (src / "meta/info.json").write_text(json.dumps({**info, "data_path": template.format(tmp=tmp_path)}))
    assert "leads out of the data set" in rejected(src)


@pytest.mark.parametrize("key", ["external", "soft", "virtual", "raw"])
def test_hdf5_data_kept_elsewhere_is_not_read(src, tmp_path, key):
    write_aloha(src, [take()])
    write_aloha(tmp_path, [take()])
    outside = str(tmp_path / "episode_000.hdf5")
    with h5py.File(src / "episode_000.hdf5", "a") as file:
        file["external"], file["soft"] = h5py.ExternalLink(outside, "action"), h5py.SoftLink("/external")
        layout = h5py.VirtualLayout((8, 2), "f4")
        layout[:] = h5py.VirtualSource(outside, "action", (8, 2))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", (8, 2), "i1", external=[(outside, 0, 16)])
    assert "links are not followed" in rejected(src, f"--actions={key}")


def test_the_layout_is_told_from_what_holds_the_images(src, tmp_path):
    write_video(src / "preview.mp4", take()["view"], **LOSSLESS)
    write_aloha(src, [{"qpos": take()["pose"]}])
    torch.save({"weight": torch.zeros(4, 4)}, src / "policy.pt")
    assert imported(src, dest=tmp_path / "a")[0].id == "src"
    write_aloha(src, [take()])
    data = imported(src, dest=tmp_path / "b")
    assert (data[0].id, "preview.mp4" in join_findings(data, "left out")) == ("episode_000", True)
    assert imported(src, "--stream=view=*.mp4", dest=tmp_path / "c")[0].id == "src"
    write_zarr(src, takes())
    assert "holds hdf5 and zarr recordings. Choose with --format" in rejected(src)
    assert len(imported(src, "--format=zarr")) == 3


def test_file_patterns_still_read_a_data_sets_videos_as_folders(src):
    write_lerobot_v2(src, takes())
    assert "as folders" in imported(src, "--stream=view=*.view/*.mp4").output


def test_doubtful_sources_are_explained(src):
    write_lerobot_v3(src / "inner", takes())
    assert f"{src / 'inner'} is a LeRobot data set" in rejected(src)
    write_robomimic(src, takes())
    shutil.copy(src / "lift.h5", src / "lift.hdf5")
    assert "the same id" in rejected(src, "--format=hdf5")


def test_after_a_repair_only_what_is_missing_or_changed_is_decoded(src, decoded):
    episodes = takes()
    episodes[2]["action"][0] = np.nan
    write_aloha(src, episodes)
    output = rejected(src)
    assert f"2 of 3 episodes are decoded, and kept in {src.with_name('.refused.spool')}" in output
    for index, action in (0, 5.0), (2, 0.0):
        with h5py.File(src / f"episode_00{index}.hdf5", "a") as file:
            file["action"][0] = action
    decoded.clear()
    data = imported(src, dest=src.with_name("refused"))
    assert (sorted(decoded), data[0].actions[0, 0]) == (["episode_000", "episode_002"], 5)
    assert_as_if_uninterrupted(src, data.directory)


def test_other_options_do_not_resume(src, decoded):
    options = write_folders(src, takes())
    np.save(src / "002/action.npy", np.zeros((3, 2)))
    rejected(src, *options)
    decoded.clear()
    imported(src, *options, "--trim", "--bgr=view", dest=src.with_name("refused"))
    assert len(decoded) == 3


@pytest.mark.parametrize(
    ("owner", "method"), [(Spool, "_decode_episode"), (CalibratedSource, "_calibrate_episode")]
)
def test_ctrl_c_in_either_pass_is_resumed(src, monkeypatch, owner, method):
    write_lerobot_v3(src, takes())
    original = getattr(owner, method)

    def interrupted(self, which):
        if str(which).endswith("2"):
            raise KeyboardInterrupt
        return original(self, which)

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, interrupted)
        result = attempt(src, src.with_name("data"))
    assert (result.exit_code, "Run the same command to resume" in result.stderr) == (130, True)
    assert not src.with_name("data").exists()
    assert "Resuming" in imported(src).output
    assert_as_if_uninterrupted(src, src.with_name("data"))


def test_a_killed_import_is_resumed(src):
    write_aloha(src, takes())
    command = [sys.executable, "-c", KILLED, "import", src, src.with_name("data"), "--size=16"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert "Resuming: 1 of 3" in imported(src).output
    assert_as_if_uninterrupted(src, src.with_name("data"))


def test_help_loads_no_reader():
    heavy = "{'torch', 'h5py', 'pyarrow', 'zarr', 'huggingface_hub'}"
    code = (
        f"import sys, truejepa.cli.main, truejepa.data.importers.spool; exit(len({heavy} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_hdf5_groups_that_are_no_episodes_are_named(tmp_path):
    with h5py.File(tmp_path / "demos.h5", "w") as file:
        for name in "demo_0", "demo_1", "demo_1_retry":
            file[f"data/{name}/image"] = np.zeros((3, 8, 8, 3), np.uint8)
    [finding] = imported(tmp_path / "demos.h5").manifest.findings
    assert finding.message == "Left out of demos.h5, as not named like episodes: demo_1_retry."
