"""Imports files that LeRobot and stable-worldmodel wrote, each in its own venv, and checks every value.

`make format-check` runs it. It fails unless the episodes, actions and state equal both what the library was
given and what its own reader returns, and the frames are as close as the format's codec allows.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import ROOT, TRUEJEPA, create_scratch_directory, print_table

import truejepa

WRITERS_BY_VENV = {".venv-peer": "write_stable_worldmodel", ".venv-lerobot": "write_lerobot"}
# The mean difference of a frame on the 0–255 scale. Two different frames differ by about 58.
LOSSLESS, LOSSY = 0, 12
# By data set: the key of the state, and for each stream its key and tolerance.
DATA_SETS = {
    "swm.h5": ("state", {"view": ("pixels", LOSSLESS)}),
    "swm_blosc.h5": ("state", {"view": ("pixels", LOSSLESS)}),
    "swm.lance": ("state", {"view": ("pixels", LOSSY)}),
    "lerobot": (
        "observation.state",
        {"front": ("observation.images.front", LOSSY), "wrist": ("observation.images.wrist", LOSSLESS)},
    ),
}


def run_import(source: Path, *options: str) -> subprocess.CompletedProcess[str]:
    command = [TRUEJEPA, "import", source, f"{source}.shards", *options]
    return subprocess.run(command, capture_output=True, text=True)


def check_import(source: Path) -> Iterator[list[object]]:
    state_key, streams = DATA_SETS[source.name]
    result = run_import(source, f"--state={state_key}")
    assert result.returncode == 0, result.stderr
    episodes = truejepa.load_episodes(f"{source}.shards")
    assert episodes.spec.streams.keys() == streams.keys(), episodes.spec.streams
    origins = [np.load(f"{source}.{origin}.npz") for origin in ("written", "read")]
    for expected in origins:
        assert len(episodes) == sum(key.endswith("/action") for key in expected)
        for index, episode in enumerate(episodes):
            assert not episode.breaks
            np.testing.assert_array_equal(episode.actions, expected[f"{index}/action"][:-1], strict=True)
            np.testing.assert_array_equal(episode.state, expected[f"{index}/{state_key}"], strict=True)
    for stream, (key, tolerance) in streams.items():
        frames = np.concatenate([episode.streams[stream] for episode in episodes]).transpose(0, 2, 3, 1)
        differences = []
        for expected in origins:
            expected_frames = np.concatenate([expected[f"{index}/{key}"] for index in range(len(episodes))])
            differences.append(abs(frames - expected_frames.astype(float)).mean(axis=(1, 2, 3)).max())
        assert max(differences) <= tolerance, (source.name, key, differences)
        yield [source.name, key, len(episodes), len(frames), *(f"{value:.2f}" for value in differences)]


def main() -> None:
    # Neither library may find this project's packages, or look for its data set on the Hub.
    environment = os.environ | {"PYTHONPATH": "", "HF_HUB_OFFLINE": "1"}
    with create_scratch_directory() as directory:
        for venv, function in WRITERS_BY_VENV.items():
            command = [
                ROOT / venv / "bin/python",
                ROOT / "benchmarks/library_writers.py",
                function,
                directory,
            ]
            cache = {name: str(directory / "cache") for name in ("HF_HOME", "STABLEWM_HOME")}
            subprocess.run(command, check=True, env=environment | cache, stdout=sys.stderr)
        print_table(
            "Episode boundaries, actions and state are exact. The largest mean difference of a frame is:",
            ["Data set", "Key", "Episodes", "Frames", "From the written frame", "From the library's reader"],
            [row for name in DATA_SETS for row in check_import(directory / name)],
        )
        refusal = run_import(directory / "lerobot_lance")
        assert refusal.returncode == 1
        assert "storage_format lance" in refusal.stderr, refusal.stderr
        print("\nLeRobot's conversion to Lance is refused by name.")


if __name__ == "__main__":
    main()
