"""The part of library_files.py that runs in a format's own venv. It imports nothing from truejepa.

    python library_writers.py FUNCTION DIRECTORY

Beside each data set NAME it saves NAME.written.npz and NAME.read.npz: the values that the library's writer
was given, and those that its reader returns. Their keys are `EPISODE/COLUMN`, and images are uint8 HWC.
"""

import sys
from pathlib import Path

import numpy as np

IMAGE_SIZE, RATE = 64, 30
LENGTHS = 23, 7, 41, 12

Episode = dict[str, np.ndarray]


def generate_episodes(*image_keys: str, state_key: str) -> list[Episode]:
    """Each frame is a random grid of 4 × 4 colours, so it is far from all others even after lossy coding."""
    rng = np.random.default_rng(0)

    def generate_frames(length: int) -> np.ndarray:
        cells = rng.integers(40, 216, (length, 4, 4, 3), np.uint8)
        return cells.repeat(IMAGE_SIZE // 4, axis=1).repeat(IMAGE_SIZE // 4, axis=2)

    return [
        {key: generate_frames(length) for key in image_keys}
        | {key: rng.normal(size=(length, 3)).astype(np.float32) for key in ("action", state_key)}
        for length in LENGTHS
    ]


def save_episodes(path: Path, origin: str, episodes: list[Episode]) -> None:
    arrays = {f"{index}/{key}": values for index, e in enumerate(episodes) for key, values in e.items()}
    np.savez(f"{path}.{origin}.npz", **arrays)


def write_stable_worldmodel(directory: Path) -> None:
    import h5py
    import hdf5plugin
    from stable_worldmodel.data.format import get_format

    episodes = generate_episodes("pixels", "goal", state_key="state")
    # An unused last action is finite or NaN. LanceDB accepts NaN only in the call that creates the table.
    episodes[1]["action"][-1] = np.nan
    lists = [{key: list(values) for key, values in episode.items()} for episode in episodes]
    for name, file_format in ("swm.h5", "hdf5"), ("swm.lance", "lance"):
        with get_format(file_format).open_writer(directory / name) as writer:
            # In Lance, each call adds a fragment.
            writer.write_episodes(lists[:3])
            writer.write_episode(lists[3])
    # The library reads Blosc, but its writer does not compress.
    with h5py.File(directory / "swm.h5") as source, h5py.File(directory / "swm_blosc.h5", "w") as target:
        for key, array in source.items():
            chunks = min(len(array), 16), *array.shape[1:]
            target.create_dataset(key, data=array, chunks=chunks, **hdf5plugin.Blosc())
    for name, file_format in ("swm.h5", "hdf5"), ("swm_blosc.h5", "hdf5"), ("swm.lance", "lance"):
        dataset = get_format(file_format).open_reader(directory / name)
        loaded = map(dataset.load_episode, range(len(dataset.lengths)))
        read = [
            {"pixels": e["pixels"].permute(0, 2, 3, 1), "action": e["action"], "state": e["state"]}
            for e in loaded
        ]
        save_episodes(directory / name, "written", episodes)
        save_episodes(directory / name, "read", read)


def write_lerobot(directory: Path) -> None:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot_lancedb.convert import convert

    root, state_key = directory / "lerobot", "observation.state"
    dtypes = {"observation.images.front": "video", "observation.images.wrist": "image"}
    # The depth keys do not have "depth" in their names, so only the flag identifies them.
    depth_dtypes = {"observation.images.range": "video", "observation.images.lidar": "image"}
    sides, names = (IMAGE_SIZE, IMAGE_SIZE), ["height", "width", "channels"]
    features = {key: {"dtype": "float32", "shape": (3,), "names": None} for key in ("action", state_key)}
    for key, dtype in dtypes.items():
        features[key] = {"dtype": dtype, "shape": (*sides, 3), "names": names}
    for key, dtype in depth_dtypes.items():
        features[key] = {"dtype": dtype, "shape": (*sides, 1), "names": names, "info": {"is_depth_map": True}}
    episodes = generate_episodes(*dtypes, state_key=state_key)
    dataset = LeRobotDataset.create("local/check", RATE, features=features, root=root)
    for episode in episodes:
        for row in range(len(episode["action"])):
            frame = {key: np.full((*sides, 1), 500 + 10 * row, np.uint16) for key in depth_dtypes}
            dataset.add_frame(
                frame | {key: values[row] for key, values in episode.items()} | {"task": "push"}
            )
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()

    dataset = LeRobotDataset("local/check", root=root, video_backend="pyav")
    rows = [dataset[index] for index in range(len(dataset))]
    columns = {key: np.stack([row[key] for row in rows]) for key in (*episodes[0], "episode_index")}
    for key in dtypes:
        columns[key] = np.rint(255 * columns[key]).astype(np.uint8).transpose(0, 2, 3, 1)
    masks = (columns["episode_index"] == index for index in range(dataset.num_episodes))
    save_episodes(root, "written", episodes)
    save_episodes(root, "read", [{key: values[mask] for key, values in columns.items()} for mask in masks])
    convert(directory / "lerobot_lance", root=root)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
