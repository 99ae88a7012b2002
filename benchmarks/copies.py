"""The error rates and the cost of the search for copies of training episodes.

python benchmarks/copies.py errors DATA    # DATA has gelsight_grasps, pusht_demos and lerobot_v2_sample
python benchmarks/copies.py cost
"""

import io
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import av
import numpy as np
from common import TRUEJEPA, create_scratch_directory, print_table

from truejepa.data.copies import find_copies, index_footage
from truejepa.data.importers.images import ImageConverter, ImageSettings
from truejepa.data.shard_writer import write_shards
from truejepa.data.shards import Shards
from truejepa.data.sources import load_episodes
from truejepa.data.splits import SplitRule, TrainingDataIndex
from truejepa.episode import DataSpec, Episode, StreamSpec
from truejepa.files import remove_path
from truejepa.progress import console, track

IMAGE_SIZE = 64
FOLD_COUNT = 5
ORIGINAL = "Original"
# The constant rate factor of x264, and the scale of the encoded video.
ENCODINGS = {f"CRF {crf}": (crf, 1.0) for crf in (18, 23, 28, 35)} | {"CRF 23, half size": (23, 0.5)}
SIMULATORS = {
    "Swipe-dot": "synthetic-dynamic://swipe-dot?n_episodes=150",
    "MiniGrid": "gym://MiniGrid-Empty-Random-6x6-v0?n_episodes=150&env.tile_size=8",
    "Simulated grasps": "synthetic-tactile://grasp?n_episodes=100&sessions=2",
}

Recording = list[np.ndarray]
"""One `(T, H, W, 3)` array per stream, at its recorded resolution."""


@dataclass
class GeneratedSource:
    stream_count: int
    episode_count: int
    iterate_episodes: Callable[[], Iterator[Episode]]

    @property
    def spec(self) -> DataSpec:
        stream = StreamSpec(kind="camera", shape=(3, IMAGE_SIZE, IMAGE_SIZE))
        return DataSpec(streams={f"view_{index}": stream for index in range(self.stream_count)})

    def __len__(self) -> int:
        return self.episode_count


def read_video(path: Path) -> np.ndarray:
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def read_source(source: str | Path) -> Iterator[Recording]:
    shards = load_episodes(source)
    for episode in shards:
        yield [episode.streams[name].transpose(0, 2, 3, 1) for name in shards.spec.images]


def import_frames(frames: np.ndarray, encoding: tuple[int, float] | None) -> np.ndarray:
    """Optionally encode with H.264, and then resize as `truejepa import` does."""
    pictures = (av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24") for frame in frames)
    if encoding is None:
        return resize_pictures(pictures)
    (crf, scale), video = encoding, io.BytesIO()
    height, width = (int(side * scale) // 2 * 2 for side in frames.shape[1:3])
    with av.open(video, "w", format="mp4") as container:
        options = {"crf": str(crf), "preset": "veryfast", "threads": "1"}
        stream = container.add_stream("libx264", 25, options, height=height, width=width, pix_fmt="yuv420p")
        for picture in pictures:
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    video.seek(0)
    with av.open(video, "r") as container:
        return resize_pictures(container.decode(video=0))


def resize_pictures(pictures: Iterable[av.VideoFrame]) -> np.ndarray:
    return np.stack(list(ImageConverter(ImageSettings(IMAGE_SIZE), "view", "").convert_pictures(pictures)))


def build_episode(index: int, streams: Iterable[np.ndarray]) -> Episode:
    return Episode(str(index), "all", {f"view_{number}": frames for number, frames in enumerate(streams)})


def trim_episode(episode: Episode) -> Episode:
    middle = slice(episode.frames // 4, episode.frames * 3 // 4)
    return replace(episode, streams={name: frames[middle] for name, frames in episode.streams.items()})


def count_errors(name: str, recordings: Iterable[Recording], directory: Path) -> list[object]:
    """A miss is a copy that is not found. A false match is found although its original is not indexed."""
    variants: dict[str, list[Episode]] = defaultdict(list)
    for index, recording in enumerate(recordings):
        for variant, encoding in {ORIGINAL: None, **ENCODINGS}.items():
            variants[variant].append(build_episode(index, (import_frames(f, encoding) for f in recording)))
    originals, empty = variants[ORIGINAL], TrainingDataIndex(by="episode", digests=(), groups=())
    folds = np.arange(len(originals)) % FOLD_COUNT
    complete_index, *fold_indexes = (
        index_footage(empty, (originals[i] for i in np.flatnonzero(folds != fold)), is_recorded=True)
        for fold in range(-1, FOLD_COUNT)
    )
    misses, false_matches = defaultdict(list), 0
    for variant, whole in variants.items():
        for episodes in whole, list(map(trim_episode, whole)):
            write_shards(GeneratedSource(len(whole[0].streams), len(whole), episodes.__iter__), directory)
            shards = Shards(directory)
            with console.capture():
                misses[variant].append(
                    len(whole) - len(find_copies(complete_index, shards, range(len(whole))))
                )
                for fold, seen in enumerate(fold_indexes):
                    false_matches += len(find_copies(seen, shards, np.flatnonzero(folds == fold)))
            remove_path(directory)
    cells = [" / ".join(map(str, counts)) for counts in misses.values()]
    return [name, len(originals), *cells, f"{false_matches} of {2 * len(variants) * len(originals):,}"]


def print_error_rates(data: Path, directory: Path) -> None:
    pusht = directory / "pusht"
    command = [TRUEJEPA, "import", data / "pusht_demos/pusht.zarr", pusht, "--size=96"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    trials = sorted(path.parent for path in data.glob("gelsight_grasps/*/*/camera_0.avi"))
    videos = sorted(data.glob("lerobot_v2_sample/videos/**/*.mp4"))
    sources = {
        "GelSight grasps": ([read_video(path) for path in sorted(trial.glob("*.avi"))] for trial in trials),
        "PushT": read_source(pusht),
        "LeRobot sample": ([read_video(path)] for path in videos),
        **{name: read_source(uri) for name, uri in SIMULATORS.items()},
    }
    rows = [
        count_errors(name, recordings, directory / "queries")
        for name, recordings in track(sources.items(), "Encoding and searching", len(sources))
    ]
    print_table(
        "Missed copies, whole / trimmed", ["Data", "Episodes", ORIGINAL, *ENCODINGS, "False matches"], rows
    )


def measure_cost(episode_count: int, frame_count: int, directory: Path) -> list[str]:
    """CPU seconds at the start of training, on smooth random motion."""
    rng = np.random.default_rng(0)

    def generate_episodes() -> Iterator[Episode]:
        for index in range(episode_count):
            cells = (128 + rng.normal(0, 3, (frame_count, 3, 8, 8)).cumsum(axis=0)).clip(0, 255).astype("u1")
            yield build_episode(
                index, [cells.repeat(IMAGE_SIZE // 8, axis=2).repeat(IMAGE_SIZE // 8, axis=3)]
            )

    write_shards(GeneratedSource(1, episode_count, generate_episodes), directory)
    times = [time.process_time()]
    shards = Shards(directory)
    times.append(time.process_time())
    split = SplitRule().apply(shards.entries)
    seen = index_footage(split.seen, (shards[i] for i in [*split.train, *split.validation]), is_recorded=True)
    find_copies(seen, shards, split.held_out)
    times.append(time.process_time())
    remove_path(directory)
    megabytes = sum(map(len, seen.fingerprints or ())) / 1e6
    return [f"{episode_count:,} × {frame_count:,}", *(f"{s:.2f}" for s in np.diff(times)), f"{megabytes:.1f}"]


def main() -> None:
    with create_scratch_directory() as directory:
        match sys.argv[1:]:
            case ["errors", data]:
                print_error_rates(Path(data), directory)
            case ["cost"]:
                sizes = (20, 100), (200, 100), (2000, 100), (10_000, 20)
                header = ["Episodes × frames", "Checking hashes, s", "Searching for copies, s", "Stored, MB"]
                print_table("Cost", header, [measure_cost(*size, directory / "shards") for size in sizes])
            case _:
                sys.exit(__doc__)


if __name__ == "__main__":
    main()
