"""Small data, small runs, and ways to compare them."""

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import torch

from truejepa.data.shard_writer import write_shards
from truejepa.data.shards import Shards
from truejepa.episode import ActionSpec, DataSpec, Episode, StreamSpec
from truejepa.models.checkpoint import Checkpoint
from truejepa.report import JobStatus, Report

ROOT = Path(__file__).parent.parent
CHECKPOINT = "checkpoints/last.ckpt"
SMALL_SOURCE = "synthetic-dynamic://swipe-dot?n_episodes=20&steps=16&image_size=16&distractors=1"
QUICK_EVALUATION = ["evaluator.closed_loop.episodes=5", "evaluator.closed_loop.steps=4"]
SMALL_RUN = [
    f"data.source={SMALL_SOURCE}",
    "data.batch_size=8",
    "data.validation_windows=7",
    "model.latent_dim=16",
    "model.depth=1",
    "model.patch_size=8",
    "trainer.max_steps=12",
    "trainer.val_check_interval=4",
    "trainer.log_every_n_steps=2",
    "trainer.accelerator=cpu",
    *QUICK_EVALUATION,
]
# On top of SMALL_RUN.
SMALL_TOUCH = [
    "experiment=tactile",
    "data.source=synthetic-tactile://grasp?n_episodes=25&steps=20&sessions=5&image_size=16",
    "model.camera_stem=6",
    "model.decoder.width=16",
    "evaluator.contact.max_windows=48",
    "evaluator.lpips.max_windows=0",
    "evaluator.films.episodes=0",
]
SMALL_SITES = "synthetic-dynamic://swipe-dot-sites?sites=3&n_episodes=36&steps=16&image_size=16&distractors=1"
SMALL_ROUNDS = ["protocol.rounds=3", "protocol.probe.landmarks=24", "protocol.anchor.per_step=4"]
SMALL_FEDERATION = [
    "experiment=federated",
    f"data.source={SMALL_SITES}",
    "protocol.noise.clip=null",
    "protocol.rates.naive_fedavg=1",
    *SMALL_ROUNDS,
]
SMALL_TASKS = {
    "clutter": "",
    "plain": "&seed=1",
    "wall": "&wall=true",
    "inertia": "&inertia=0.5",
    "turn_0": "&step_scale=0.5",
    "turn_90": "&step_scale=0.5&turn=90",
}
SMALL_BENCHMARK = [
    "experiment=vision_action",
    *(f"tasks.{name}.source={SMALL_SOURCE}{query}" for name, query in SMALL_TASKS.items()),
    *(
        f"{steps}.max_steps=4"
        for steps in ["trainer", *(f"tasks.{name}.recipe.trainer" for name in ("wall", "turn_0", "turn_90"))]
    ),
    "planner={samples:8,iterations:1,elites:2,horizon:1}",
    "protocol.seeds=2",
    "protocol.episodes=4",
    "protocol.studies.continual={tasks:[turn_0,turn_90],delays:[1,2]}",
    "protocol.studies.blackout.steps=[1,2]",
    "protocol.studies.generalization.variations=['hue=90']",
    "protocol.studies.scaling={widths:[8,16],episodes:[2,4,8],left_out:{width:24,episodes:12},epochs:0.2}",
]


@dataclass
class ListSource:
    """A source that yields the episodes it was given."""

    spec: DataSpec
    items: list

    def __len__(self):
        return len(self.items)

    def iterate_episodes(self):
        return iter(self.items)


def build_random_source(lengths, groups=1, seed=0):
    """Two image streams and a vector, with actions, state and reward."""
    rng = np.random.default_rng(seed)
    spec = DataSpec(
        streams={
            "view": StreamSpec(kind="camera", shape=(3, 8, 16)),
            "tactile_left": StreamSpec(kind="tactile", shape=(3, 8, 8), rate=25, threshold=20),
            "values": StreamSpec(kind="vector", shape=(5,)),
        },
        action=ActionSpec(dim=3),
        state_axes=("a", "b"),
        has_reward=True,
    )

    def floats(*shape):
        return rng.normal(size=shape).astype(np.float32)

    def episode(index, frames):
        streams = {
            name: rng.integers(256, size=(frames, *stream.shape), dtype=np.uint8)
            if stream.is_image
            else floats(frames, *stream.shape)
            for name, stream in spec.streams.items()
        }
        group = f"group {index % groups}"
        references = {"tactile_left": rng.integers(256, size=(3, 8, 8), dtype=np.uint8)}
        per_step = floats(frames - 1, 3), floats(frames, 2), floats(frames - 1)
        return Episode(f"e{index}", group, streams, *per_step, references=references)

    return ListSource(spec, [episode(index, frames) for index, frames in enumerate(lengths)])


def stored(source, directory, **options):
    write_shards(source, directory, **options)
    return Shards(directory)


def write_video(path, frames, codec="ffv1", rate=25, pixel_format="bgr0", rotation=0):
    """Frames `(T, H, W, 3)`. The default codec is lossless."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        height, width = frames.shape[1:3]
        stream = container.add_stream(codec, rate=rate, height=height, width=width, pix_fmt=pixel_format)
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())


def read_report(directory):
    return Report.read(directory / "report.json")


def read_metrics(directory):
    """Every value and interval of a report, without the timings."""
    report = read_report(directory)
    return {
        (model_name, name): (record.value, record.confidence_interval, record.sample_size)
        for model_name, records in {"model": report.metrics, **report.controls}.items()
        for name, record in records.items()
    }


def read_weights(directory):
    return Checkpoint(directory / CHECKPOINT).contents["state_dict"]


def assert_same_weights(first, second, tolerance=0):
    both = read_weights(first), read_weights(second)
    for weights in both if tolerance else ():
        # Distances ignore an offset, so this bias is like the one below.
        weights.pop("model.head.place.4.bias", None)
        for name in filter(lambda name: name.endswith("qkv.bias"), weights):
            # Softmax ignores the keys' bias. Its gradient is pure rounding, which Adam scales up.
            weights[name].view(3, -1)[1] = 0
    torch.testing.assert_close(*both, atol=tolerance, rtol=0)


def run_script(name, *arguments, **options):
    command = [sys.executable, ROOT / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s: {condition}")
        time.sleep(0.05)
    return result


def read_status(directory):
    return JobStatus.read(directory / "status.json")


def flip_byte(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
