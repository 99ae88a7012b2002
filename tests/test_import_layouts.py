"""The same episodes, saved in every layout. `benchmarks/imports.py` uses the writers too."""

import io
import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from PIL import Image
from scipy.spatial.transform import Rotation
from support import write_video
from typer.testing import CliRunner

import truejepa
from truejepa.cli.main import app
from truejepa.data.importers import arrays
from truejepa.data.importers.options import ImportOptions
from truejepa.data.importers.spool import import_recordings
from truejepa.data.shards import Shards

RATE = 30
IMAGES = "view", "tactile_left"
LOSSLESS = {"codec": "png", "pixel_format": "rgb24"}
STEP, TURN = np.array([0.01, -0.02, 0.03]), np.array([0.1, 0.2, -0.3])


def take(seed=0, frames=8, size=16):
    """Random images and actions, and a pose that moves by STEP and turns by TURN in the world each frame."""
    rng, time = np.random.default_rng(seed), np.arange(frames)[:, None]
    rotations = Rotation.from_rotvec(time * TURN) * Rotation.from_rotvec(rng.normal(size=3))
    return {
        **{name: rng.integers(256, size=(frames, size, size, 3), dtype=np.uint8) for name in IMAGES},
        "action": rng.normal(size=(frames, 2)).astype(np.float32),
        # A quaternion and its negative are the same rotation.
        "pose": np.hstack([time * STEP, rotations.as_quat() * (-1.0) ** time]).astype(np.float32),
    }


def takes():
    return [take(seed, frames) for seed, frames in enumerate([8, 11, 9])]


def joined(episodes):
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}


def encoded(frame, kind="png"):
    Image.fromarray(frame).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({key: list(values) for key, values in columns.items()}), path, **options)


def write_folders(src, episodes, video=LOSSLESS):
    for index, episode in enumerate(episodes):
        for name in IMAGES:
            write_video(src / f"{index:03d}/{name}.mp4", episode[name], rate=RATE, **video)
        np.save(src / f"{index:03d}/action.npy", episode["action"])
        np.save(src / f"{index:03d}/pose.npy", episode["pose"])
    return [*(f"--stream={name}={name}.mp4" for name in IMAGES), "--actions=action.npy"]


def write_lerobot_info(src, version, data_path, video_path, dtype="video"):
    features = {f"observation.images.{name}": {"dtype": dtype} for name in IMAGES}
    features["action"] = {"dtype": "float32", "names": {"motors": ["Left", "right"]}}
    info = {"codebase_version": version, "fps": RATE, "chunks_size": 2, "features": features}
    (src / "meta").mkdir(parents=True, exist_ok=True)
    (src / "meta/info.json").write_text(
        json.dumps({**info, "data_path": data_path, "video_path": video_path})
    )


def write_lerobot_v2(src, episodes, video=LOSSLESS):
    data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    write_lerobot_info(src, "v2.1", data_path, video_path)
    records = [{"episode_index": index, "tasks": [f"task {index % 2}"]} for index in range(len(episodes))]
    (src / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, records)))
    for index, episode in enumerate(episodes):
        place = {"episode_chunk": index // 2, "episode_index": index}
        columns = {"action": episode["action"], "pose": episode["pose"]}
        write_parquet(src / data_path.format(**place), {**columns, "site": ["lab"] * len(episode["pose"])})
        for name in IMAGES:
            path = src / video_path.format(video_key=f"observation.images.{name}", **place)
            write_video(path, episode[name], rate=RATE, **video)
    return []


def write_lerobot_v3(src, episodes, video=LOSSLESS):
    """Without `video`, the images are stored in the Parquet file."""
    data_path = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    write_lerobot_info(src, "v3.0", data_path, video_path, "video" if video else "image")
    count, whole = len(episodes), joined(episodes)
    lengths = [len(episode["pose"]) for episode in episodes]
    edges = np.cumsum([0, *lengths]) / RATE
    columns = {
        "action": whole["action"],
        "pose": whole["pose"],
        "episode_index": np.repeat(range(count), lengths),
    }
    records = {"episode_index": range(count), "tasks": [[f"task {index % 2}"] for index in range(count)]}
    records |= {"data/chunk_index": [0] * count, "data/file_index": [1] * count}
    for name in IMAGES:
        key = f"observation.images.{name}"
        if not video:
            columns[key] = [{"bytes": encoded(frame), "path": "frame.png"} for frame in whole[name]]
            continue
        path = src / video_path.format(video_key=key, chunk_index=0, file_index=2)
        write_video(path, whole[name], rate=RATE, **video)
        records |= {f"videos/{key}/chunk_index": [0] * count, f"videos/{key}/file_index": [2] * count}
        records |= {f"videos/{key}/from_timestamp": edges[:-1], f"videos/{key}/to_timestamp": edges[1:]}
    write_parquet(
        src / data_path.format(chunk_index=0, file_index=1), columns, row_group_size=len(whole["pose"]) // 4
    )
    write_parquet(src / "meta/episodes/chunk-000/file-000.parquet", records)
    return []


def write_aloha(src, episodes, convert=np.asarray):
    src.mkdir(parents=True, exist_ok=True)
    for index, episode in enumerate(episodes):
        with h5py.File(src / f"episode_{index:03d}.hdf5", "w") as file:
            for key, values in episode.items():
                file[f"observations/images/{key}" if key in IMAGES else key] = (
                    convert(values) if key in IMAGES else values
                )
    return []


def write_robomimic(src, episodes, video=None):
    src.mkdir(parents=True, exist_ok=True)
    with h5py.File(src / "lift.h5", "w") as file:
        for index, episode in enumerate(episodes):
            # From 9, so that alphabetical order would be wrong.
            demo = file.create_group(f"data/demo_{index + 9}")
            demo.attrs["operator"] = f"operator {index % 2}"
            demo["actions"], demo["pose"] = episode["action"], episode["pose"]
            demo["obs/eef_pos"], demo["obs/eef_quat"] = episode["pose"][:, :3], episode["pose"][:, 3:]
            for name in IMAGES:
                demo[f"next_obs/{name}"] = demo[f"obs/{name}"] = demo.create_dataset(None, data=episode[name])
    return []


def write_zarr(src, episodes, video=None, name="buffer.zarr", version=2):
    src.mkdir(parents=True, exist_ok=True)
    with (zarr.storage.ZipStore if name.endswith(".zip") else zarr.storage.LocalStore)(
        src / name, **({"mode": "w"} if name.endswith(".zip") else {})
    ) as store:
        root = zarr.create_group(store, zarr_format=version)
        for key, values in joined(episodes).items():
            root.create_array(f"data/{key}", data=values, chunks=(25, *values.shape[1:]))
        root.create_array("meta/episode_ends", data=np.cumsum([len(episode["pose"]) for episode in episodes]))
    return []


def write_react_tensors(src, episodes, video=None):
    for index, episode in enumerate(episodes):
        view, touch = (torch.from_numpy(episode[name]).permute(0, 3, 1, 2).contiguous() for name in IMAGES)
        contents = {"view_middle": view.flip(1), "tactile_left": touch}
        contents |= {"sensor_left_pose": torch.from_numpy(episode["pose"])}
        contents["_contact_meta"] = {"ref_p01_left": touch[3].clone(), "tau": 8.0, "active_sensors": ["left"]}
        (directory := src / f"motherboard/2026-05-{10 + index // 2}").mkdir(parents=True, exist_ok=True)
        torch.save(contents, directory / f"episode_{index:03d}.pt")
        Image.fromarray(episode["tactile_left"][3]).save(directory / f"episode_{index:03d}.gs_ref_left.png")
    return []


def write_react_videos(src, episodes, video=LOSSLESS):
    for index, episode in enumerate(episodes):
        name = f"2026-05-{10 + index // 2}/episode_{index:03d}"
        write_parquet(src / f"data/pushT/meta/{name}.parquet", {"sensor_left_pose": episode["pose"]})
        for stream, file in zip(IMAGES, ["view_middle", "tactile_left"], strict=True):
            write_video(src / f"data/pushT/videos/{name}/{file}.mp4", episode[stream], rate=RATE, **video)
    return []


def padded(frames, kind="png"):
    rows = [encoded(frame, kind) for frame in frames]
    return np.array([list(row.ljust(max(map(len, rows)) + 9, b"\0")) for row in rows], np.uint8)


def ragged(frames):
    return np.array(
        [np.frombuffer(encoded(frame), np.uint8) for frame in frames] + [None], h5py.vlen_dtype("u1")
    )[:-1]


WRITERS = {
    "folders": write_folders,
    "LeRobot v2": write_lerobot_v2,
    "LeRobot v3": write_lerobot_v3,
    "HDF5": write_robomimic,
    "zarr": write_zarr,
    "React .pt": write_react_tensors,
    "React video": write_react_videos,
}
VARIANTS = {
    "LeRobot images": lambda *given: write_lerobot_v3(*given, video=None),
    "ALOHA": write_aloha,
    "CHW in 0..1": lambda *given: write_aloha(*given, lambda x: x.transpose(0, 3, 1, 2) / 255),
    "floats in 0..255": lambda *given: write_aloha(*given, np.float32),
    "RGBA": lambda *given: write_aloha(*given, lambda x: np.concatenate([x, x[..., :1]], axis=-1)),
    "padded bytes": lambda *given: write_aloha(*given, padded),
    "ragged bytes": lambda *given: write_aloha(*given, ragged),
    "byte strings": lambda *given: write_aloha(*given, lambda x: np.array([encoded(frame) for frame in x])),
    "zipped zarr 3": lambda *given: write_zarr(*given, name="buffer.zarr.zip", version=3),
}


def attempt(src, dest, *options):
    return CliRunner().invoke(app, ["import", str(src), str(dest), "--size=16", *map(str, options)])


def imported(src, *options, dest=None):
    """The episodes, with what the command said as `.said`."""
    dest = dest or src.with_name("data")
    result = attempt(src, dest, *options)
    assert result.exit_code == 0, result.output
    data = truejepa.load_episodes(dest)
    data.output = result.output
    return data


def rejected(src, *options):
    result = attempt(src, src.with_name("refused"), *options)
    assert (result.exit_code, type(result.exception)) == (1, SystemExit), result.output
    assert not src.with_name("refused").exists()
    return result.stderr


def assert_shows(stream, frames):
    np.testing.assert_array_equal(stream, np.moveaxis(frames, -1, -3))


@pytest.mark.parametrize("layout", [*WRITERS, *VARIANTS])
def test_every_layout_gives_the_same_episodes(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 3000)
    options = (WRITERS | VARIANTS)[layout](tmp_path / "src", takes())
    data = imported(tmp_path / "src", *options)
    assert {name: stream.kind for name, stream in data.spec.streams.items()} == {
        "view": "camera",
        "tactile_left": "tactile",
    }
    assert (data.spec.state_axes, list(data.spec.thresholds)) == ((), ["tactile_left"])
    for episode, truth in zip(data, takes(), strict=True):
        for name in IMAGES:
            assert_shows(episode.streams[name], truth[name])
        actions = np.tile([*STEP, *TURN], (episode.frames, 1)) if "React" in layout else truth["action"]
        np.testing.assert_allclose(episode.actions, actions[:-1], atol=1e-6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "src"]


@pytest.mark.parametrize(
    ("layout", "options", "last", "rate"),
    [
        ("LeRobot v2", [], ("episode_000002", "task 0"), RATE),
        ("LeRobot v2", ["--group-by=site"], ("episode_000002", "lab"), RATE),
        ("LeRobot v3", ["--group-by=episode_index"], ("episode_000002", "2"), RATE),
        ("HDF5", [], ("lift/demo_11", "lift"), None),
        ("HDF5", ["--group-by=@operator", "--rate=20"], ("lift/demo_11", "operator 0"), 20),
        ("ALOHA", [], ("episode_002", "src"), None),
        ("zarr", [], ("buffer/episode_000002", "buffer"), None),
        ("React .pt", [], ("motherboard/2026-05-11/episode_002", "2026-05-11"), RATE),
        ("React video", [], ("data/pushT/2026-05-11/episode_002", "2026-05-11"), RATE),
        ("React video", ["--group-depth=2"], ("data/pushT/2026-05-11/episode_002", "data/pushT"), RATE),
    ],
)
def test_ids_groups_and_rates(tmp_path, layout, options, last, rate):
    (WRITERS | VARIANTS)[layout](tmp_path / "src", takes())
    data = imported(tmp_path / "src", *options)
    assert ((data[2].id, data[2].group), data.spec.streams["view"].rate) == (last, rate)


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [("HDF5", "*.h5"), ("zarr", "*.zarr"), ("zipped zarr 3", "*.zip"), ("React .pt", "**/*000.pt")],
)
def test_a_single_file_is_a_source(tmp_path, layout, pattern):
    (WRITERS | VARIANTS)[layout](tmp_path, takes())
    assert_shows(imported(next(tmp_path.glob(pattern)))[0].streams["view"], take()["view"])


def test_arrays_are_resized_as_videos_are(tmp_path):
    episodes = [take(size=48)]
    options = write_folders(tmp_path / "a/src", episodes)
    write_aloha(tmp_path / "b/src", episodes)
    assert (
        imported(tmp_path / "a/src", *options)[0].compute_digest()
        == imported(tmp_path / "b/src")[0].compute_digest()
    )


def test_padded_jpeg_is_decoded(tmp_path):
    episode = take()
    episode["view"][:] = [200, 40, 90]
    write_aloha(tmp_path / "src", [episode], lambda frames: padded(frames, "jpeg"))
    view = imported(tmp_path / "src")[0].streams["view"]
    np.testing.assert_allclose(view.transpose(0, 2, 3, 1), episode["view"], atol=3)


@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
def test_episodes_are_cut_from_a_shared_video_at_the_exact_frame(tmp_path, codec):
    episodes = [take(seed, frames, 64) for seed, frames in enumerate([37, 171, 53, 29])]
    for episode in episodes:
        episode["view"][:] = episode["tactile_left"][:] = (np.arange(len(episode["view"])) % 7 * 40).reshape(
            -1, 1, 1, 1
        )
    write_lerobot_v3(tmp_path / "src", episodes, {"codec": codec, "pixel_format": "yuv420p"})
    for episode, truth in zip(imported(tmp_path / "src"), episodes, strict=True):
        np.testing.assert_allclose(
            episode.streams["view"].mean((1, 2, 3)), truth["view"][:, 0, 0, 0], atol=12
        )


def test_lerobots_own_irregularities_give_the_regular_result(tmp_path):
    episodes = takes()
    for name in "regular", "converted":
        write_lerobot_v3(tmp_path / name, episodes)
    src, last = tmp_path / "converted", pc.field("episode_index") == len(episodes) - 1
    rows = pq.read_table(src / "data/chunk-000/file-001.parquet")
    pq.write_table(rows.filter(~last), src / "data/chunk-000/file-001.parquet")
    pq.write_table(rows.filter(last), src / "data/chunk-000/file-002.parquet")
    records = pq.read_table(path := src / "meta/episodes/chunk-000/file-000.parquet").to_pydict()
    write_parquet(path, records | {"tasks": [["wipe", *tasks] for tasks in records["tasks"]]})
    info = json.loads((src / "meta/info.json").read_text())
    info["features"]["action"]["names"] = {"right": 1, "Left": 0}
    (src / "meta/info.json").write_text(json.dumps(info))
    for name in "regular", "converted":
        options = ImportOptions(size=8, actions="action:right,Left")
        import_recordings(str(tmp_path / name), tmp_path / f"{name} shards", options)
    assert Shards(tmp_path / "converted shards").sha256 == Shards(tmp_path / "regular shards").sha256


def test_the_lerobot_sample_imports_and_trains(public_data, tmp_path, cli):
    sample = public_data / "lerobot_v2_sample"
    data = imported(sample, dest=tmp_path / "data")
    assert "declares the video observation.images.egoview, but" in data.manifest.findings[0].message
    assert "Left out: observation.state" in data.output
    assert data.lengths.tolist() == [416, 470, 470, 412, 328]
    assert (data.spec.action.axes[43], data.spec.state_axes) == ("motor_43", ())
    last = pq.read_table(sample / "data/chunk-000/episode_000004.parquet")["action"].to_pylist()
    np.testing.assert_array_equal(data[4].actions, np.float32(last[:-1]))
    named = imported(sample, "--stream", "view=observation.images.ego_view", dest=tmp_path / "named")
    assert named.sha256 == data.sha256
    run = cli.train(
        tmp_path / "run", "experiment=recordings", f"data.source={data.directory}", "trainer.max_steps=4"
    )
    assert (run / "report.json").is_file()
