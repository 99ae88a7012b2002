"""`make bench`: reading random windows, beside stable-worldmodel's Lance and HDF5 loaders.

All read the same episodes from the page cache, in one process, into batches of images and actions.
Arguments are directories of shards to measure too, such as imported recordings.
"""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import peer
from common import create_scratch_directory, print_table, seconds
from torch.utils.data import DataLoader

import truejepa
from truejepa.data.shard_writer import write_shards
from truejepa.data.shards import Shards
from truejepa.data.windows import Windows, WindowShape
from truejepa.episode import Episode
from truejepa.frames import RAW, Codec
from truejepa.training.hardware import configure_malloc

BATCH, FRAMES = 32, 4
CLUTTERED = "synthetic-dynamic://swipe-dot?distractors=3"
SOURCES = {
    f"Cluttered swipe-dot, {size} px": f"{CLUTTERED}&image_size={size}&n_episodes={count}"
    for size, count in ((48, 320), (224, 32))
}
CODECS = {
    "raw": RAW,
    "`--compress`": Codec(name="zstd"),
    "`--jpeg-quality 95`": Codec(name="jpeg", quality=95),
}
DURATION = 1.5


class StoredSource:
    def __init__(self, shards: Shards) -> None:
        self.shards, self.spec = shards, shards.spec

    def __len__(self) -> int:
        return len(self.shards)

    def iterate_episodes(self) -> Iterator[Episode]:
        return iter(self.shards)


def iterate_peer_episodes(shards: Shards) -> Iterator[dict[str, list[np.ndarray]]]:
    for episode in shards:
        [frames] = episode.streams.values()
        actions = np.zeros((episode.frames, 1), np.float32)
        if episode.actions is not None:
            actions = np.pad(episode.actions, ((0, 1), (0, 0)))
        yield {"pixels": list(frames.transpose(0, 2, 3, 1)), "action": list(actions)}


def count_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def measure_own_reader(shards: Shards, codec: Codec, directory: Path) -> tuple[float, int]:
    """The seconds for a batch, and the bytes on disk."""
    write_shards(StoredSource(shards), directory, codec=codec)
    shape, rng = WindowShape(horizon=FRAMES - 1), np.random.default_rng(0)
    windows = Windows(Shards(directory), np.arange(len(shards)), shape, with_state=False)
    return seconds(lambda: windows.gather(rng.integers(len(windows), size=BATCH)), DURATION), count_bytes(
        directory
    )


def measure_readers(source: str) -> dict[str, tuple[float, int]]:
    """`source` has one stream."""
    from stable_worldmodel.data.formats.hdf5 import HDF5Dataset, HDF5Writer
    from stable_worldmodel.data.formats.lance import LanceDataset, LanceWriter

    configure_malloc()
    with create_scratch_directory() as scratch:
        shards = truejepa.load_episodes(source)
        results = {
            name: measure_own_reader(shards, codec, scratch / codec.name) for name, codec in CODECS.items()
        }
        for name, writer, dataset, path in [
            ("The peer's Lance", LanceWriter, LanceDataset, scratch / "data.lance"),
            ("The peer's HDF5", HDF5Writer, HDF5Dataset, scratch / "data.h5"),
        ]:
            with writer(path) as opened:
                opened.write_episodes(iterate_peer_episodes(shards))
            windows = dataset(path=path, num_steps=FRAMES, keys_to_cache=["action"])
            loader = DataLoader(windows, BATCH, shuffle=True, drop_last=True)
            batches = itertools.chain.from_iterable(itertools.repeat(loader))
            results[name] = seconds(batches.__next__, DURATION), count_bytes(path)
    return results


if __name__ == "__main__":
    rows = []
    for name, source in (SOURCES | {Path(path).name: path for path in sys.argv[1:]}).items():
        results = peer.call("loading.measure_readers", source)
        raw_size = results["raw"][1]
        rows.append(
            [name, *(f"{BATCH / time:,.0f}; {size / raw_size:.0%}" for time, size in results.values())]
        )
    print_table(
        f"Windows a second in batches of {BATCH} × {FRAMES} frames; size over raw", ["Data", *results], rows
    )
