"""Input past a stated limit is refused before any work, and data past the memory limit still trains."""

import resource
import sys

import numpy as np
import pytest
from support import SMALL_RUN, ListSource, build_random_source, read_report, run_script, stored, write_video
from typer.testing import CliRunner

import truejepa
from truejepa.cli.main import app
from truejepa.data.manifest import MAX_MANIFEST_BYTES
from truejepa.data.shard_writer import write_shards
from truejepa.episode import ActionSpec, DataSpec, Episode, StreamSpec
from truejepa.errors import ConfigError, DataError
from truejepa.files import get_cache_directory

MEMORY_LIMIT = 2 * 10**9


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ("image_size=1025", "image_size"),
        ("n_episodes=200001", "n_episodes"),
        ("steps=100001", "steps"),
        ("image_size=1024&steps=400", "1 GiB"),
        ("image_size=256&n_episodes=200000", "128 GiB"),
    ],
)
@pytest.mark.parametrize("address", ["synthetic-dynamic://swipe-dot", "synthetic-tactile://grasp"])
def test_a_source_past_a_limit_is_not_begun(address, query, named, tmp_path, monkeypatch):
    monkeypatch.setenv("TRUEJEPA_CACHE", str(tmp_path / "cache"))
    with pytest.raises(ConfigError, match=named):
        truejepa.load_episodes(f"{address}?{query}")
    assert not get_cache_directory().exists()


def test_an_import_past_the_image_size_is_not_begun(tmp_path):
    write_video(tmp_path / "videos/a.avi", np.zeros((2, 8, 8, 3), np.uint8))
    result = CliRunner().invoke(app, ["import", str(tmp_path / "videos"), f"{tmp_path}/data", "--size=1025"])
    assert (result.exit_code, "1024" in result.stderr) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["videos"]


def test_a_manifest_past_its_size_is_not_read(tmp_path):
    directory = stored(build_random_source([3]), tmp_path / "data").directory
    with (directory / "manifest.json").open("r+b") as file:
        file.truncate(MAX_MANIFEST_BYTES + 1)
    with pytest.raises(DataError, match="limit of 256 MiB"):
        truejepa.load_episodes(directory)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings against RLIMIT_DATA")
def test_shards_larger_than_the_memory_limit_train(tmp_path):
    rng = np.random.default_rng(0)
    spec = DataSpec(streams={"view": StreamSpec(kind="camera", shape=(3, 64, 64))}, action=ActionSpec(dim=2))
    footage, actions = rng.integers(256, size=(1000, 3, 64, 264), dtype=np.uint8), np.ones((999, 2), "f4")
    episodes = [Episode(str(n), "all", {"view": footage[..., n : n + 64]}, n * actions) for n in range(200)]
    write_shards(ListSource(spec, episodes), data := tmp_path / "data")
    assert sum(path.stat().st_size for path in data.iterdir()) > 1.2 * MEMORY_LIMIT
    done = run_script(
        "train.py",
        *(*SMALL_RUN, f"data.source={data}", "model.patch_size=32", f"hydra.run.dir={tmp_path}/run"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT)),
    )
    for path in data.iterdir():
        path.unlink()
    assert done.returncode == 0, done.stderr
    assert read_report(tmp_path / "run").training.steps == 12
