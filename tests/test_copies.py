"""Re-encoded copies of training episodes are never scored, and episodes that only look alike are."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import CHECKPOINT, ListSource, stored, write_video

import truejepa
from truejepa.data.copies import find_copies, index_footage
from truejepa.data.fingerprints import compute_fingerprint, decode_fingerprint, encode_fingerprint
from truejepa.data.importers.images import ImageConverter, ImageSettings
from truejepa.data.importers.media import decode_file
from truejepa.data.splits import SplitRule, TrainingDataIndex
from truejepa.episode import ActionSpec, DataSpec, Episode, StreamSpec
from truejepa.evaluation.dataset import UNCHECKED_COPIES
from truejepa.evaluation.suite import evaluate
from truejepa.export.evidence import export
from truejepa.models.checkpoint import Checkpoint, load_checkpoint_file, save_checkpoint_file

IMAGE_SIZE = 32
SPEC = DataSpec(
    streams={"view": StreamSpec(kind="camera", shape=(3, IMAGE_SIZE, IMAGE_SIZE))},
    action=ActionSpec(dim=1),
    state_axes=("x",),
)


def render_disc(positions, background_seed=0, size=IMAGE_SIZE):
    """Return `(T, H, W, 3)`: a disc at `positions` in [0, 1], over a static background."""
    cells = np.random.default_rng(background_seed).integers(40, 140, (8, 8, 3))
    background = cells.repeat(size // 8, axis=0).repeat(size // 8, axis=1)
    grid = (np.indices((size, size)) + 0.5) / size
    distances = np.linalg.norm(grid - positions[:, :, None, None], axis=1)
    return (background + 100 * np.clip((0.12 - distances) * size, 0, 1)[..., None]).astype(np.uint8)


def sample_walk(seed, length=40):
    rng = np.random.default_rng(seed)
    positions = rng.uniform(0, 2, 2) + rng.uniform(-0.08, 0.08, (length, 2)).cumsum(axis=0)
    return np.abs(positions % 2 - 1)


def build_episode(name, frames):
    """`frames` is `(T, 3, H, W)`."""
    state = np.arange(len(frames), dtype=np.float32)[:, None]
    return Episode(name, "all", {"view": np.ascontiguousarray(frames)}, np.sin(state[1:]), state)


def build_clip(name, positions, background_seed=0):
    return build_episode(name, render_disc(positions, background_seed).transpose(0, 3, 1, 2))


def build_reencoded_clip(name, positions, directory):
    """Rendered at twice the size, encoded with H.264, and resized as an import does."""
    frames = render_disc(positions, size=2 * IMAGE_SIZE)
    write_video(path := directory / f"{name}.mp4", frames, "libx264", pixel_format="yuv420p")
    converter = ImageConverter(ImageSettings(IMAGE_SIZE), "view", str(path))
    return build_episode(name, np.stack(list(converter.convert_pictures(p.frame for p in decode_file(path)))))


def list_copies(training_episodes, queries, directory):
    seen = index_footage(
        TrainingDataIndex(by="episode", digests=(), groups=()), training_episodes, is_recorded=True
    )
    shards = stored(ListSource(SPEC, queries), directory / "queries")
    return [entry.id for entry in find_copies(seen, shards, range(len(shards)))]


def evaluate_checkpoint(checkpoint, source=None):
    """Return the indices in the names of the scored episodes, and whether copies were ruled out."""
    report = evaluate(checkpoint, [], torch.device("cpu"), source and str(source)).report
    indices = [int(name.split("_")[1]) for name in report.provenance.split.held_out_episodes]
    return indices, UNCHECKED_COPIES not in report.verdict.reasons


def write_version_4(run, path, **changes):
    """Write the checkpoint of `run` without the results of fingerprinting, as release 0.6.0 did."""
    contents = load_checkpoint_file(run / CHECKPOINT)
    del contents["truejepa"]["run"]["seen"]["fingerprints"]
    contents["truejepa"]["run"] |= {"format_version": 4, **changes}
    save_checkpoint_file(contents, path)
    return path


@pytest.fixture(scope="module")
def trained(cli, tmp_path_factory):
    """A run, its data, a re-encoded, trimmed and renamed copy of the data, and the held-out indices."""
    root = tmp_path_factory.mktemp("copies")
    originals = [build_clip(f"original_{seed}", sample_walk(seed)) for seed in range(20)]
    copies = [build_reencoded_clip(f"copy_{seed}", sample_walk(seed)[7:-5], root) for seed in range(20)]
    data = stored(ListSource(SPEC, originals), root / "data")
    run = cli.train(root / "run", f"data.source={data.directory}", "trainer.max_steps=0")
    held_out = SplitRule().apply(data.entries).held_out.tolist()
    return run, data.directory, stored(ListSource(SPEC, copies), root / "copy").directory, held_out


def test_only_held_out_episodes_of_a_reencoded_copy_are_scored(trained, tmp_path):
    run, _, copy, held_out = trained
    assert len(held_out) == 4
    checkpoint = Checkpoint(run, training_source=tmp_path / "deleted")
    assert evaluate_checkpoint(checkpoint, copy) == (held_out, True)


def test_version_4_checkpoint_is_checked_against_its_training_data(trained, tmp_path):
    run, data, copy, held_out = trained
    assert evaluate_checkpoint(Checkpoint(write_version_4(run, tmp_path / "a")), copy) == (held_out, True)
    moved = write_version_4(run, tmp_path / "b", source=str(tmp_path / "deleted"))
    assert not evaluate_checkpoint(Checkpoint(moved), copy)[1]
    assert evaluate_checkpoint(Checkpoint(moved, training_source=data), copy) == (held_out, True)


def test_bundle_omits_fingerprints_and_recomputes_them(trained, tmp_path):
    run, data, copy, held_out = trained
    export(run, tmp_path / "bundle", None, onnx=False, page=False)
    fingerprint = Checkpoint(run).run.seen.fingerprints[0].encode()
    assert not any(fingerprint in path.read_bytes() for path in (tmp_path / "bundle").iterdir())
    checkpoint = Checkpoint(tmp_path / "bundle", training_source=data)
    assert evaluate_checkpoint(checkpoint, copy) == (held_out, True)


def test_held_out_copy_within_one_source_is_not_scored(cli, trained, tmp_path):
    held_out = trained[3]
    training_seed = min(set(range(20)) - set(held_out))
    episodes = [build_clip(f"original_{seed}", sample_walk(seed)) for seed in range(20)]
    name = episodes[held_out[0]].id
    episodes[held_out[0]] = build_reencoded_clip(name, sample_walk(training_seed)[3:], tmp_path)
    data = stored(ListSource(SPEC, episodes), tmp_path / "data")
    run = cli.train(tmp_path / "run", f"data.source={data.directory}", "trainer.max_steps=0")
    assert evaluate_checkpoint(Checkpoint(run)) == (held_out[1:], True)
    seen = SplitRule().apply(data.entries).seen.model_dump(mode="json", exclude={"fingerprints"})
    path = write_version_4(run, tmp_path / "version_4.ckpt", seen=seen)
    assert evaluate_checkpoint(Checkpoint(path)) == (held_out[1:], True)


def test_same_motion_in_another_scene_is_no_copy(tmp_path):
    queries = [build_clip(f"scene_{seed}", sample_walk(0), seed) for seed in range(8)]
    assert list_copies(queries[:1], queries, tmp_path) == ["scene_0"]


def test_static_clips_with_the_same_flash_are_no_copies(tmp_path):
    clips = []
    for seed in range(10):
        frames = render_disc(np.full((40, 2), 0.5)).transpose(0, 3, 1, 2)
        frames = frames + np.random.default_rng(seed).integers(4, size=frames.shape, dtype=np.uint8)
        frames[0] //= 8
        clips.append(build_episode(f"static_{seed}", frames))
    assert list_copies(clips[:5], clips[4:], tmp_path) == ["static_4"]


def test_grid_world_episodes_that_share_excerpts_are_no_copies(tmp_path):
    cells = np.random.default_rng(0).integers(2, size=(40, 40, 2))
    clips = [build_clip(f"grid_{index}", 0.25 + positions / 2) for index, positions in enumerate(cells)]
    assert clips[0].hash_excerpts() & clips[30].hash_excerpts()
    assert list_copies(clips[:30], clips[29:], tmp_path) == ["grid_29"]


def test_fingerprint_ignores_scale_and_brightness_and_survives_encoding():
    frames = np.random.default_rng(0).integers(200, size=(5, 3, 16, 16), dtype=np.uint8)
    fingerprint = compute_fingerprint(frames)
    assert len(np.unique(fingerprint)) > 100
    np.testing.assert_array_equal(compute_fingerprint(frames.repeat(3, 2).repeat(5, 3) + 50), fingerprint)
    extremes = np.array([[32640] * 32, [-32640] * 32], np.int16)
    for values in fingerprint, extremes:
        np.testing.assert_array_equal(decode_fingerprint(encode_fingerprint(values)), values)


def test_stored_fingerprints_match_those_computed_today():
    directory = Path(__file__).with_name("formats") / "checkpoint-v5"
    seen = Checkpoint(directory / "last.ckpt").run.seen
    episodes = {episode.compute_digest(): episode for episode in truejepa.load_episodes(directory / "shards")}
    actual = {compute_fingerprint(episodes[digest].streams["view"]).tobytes() for digest in seen.digests}
    assert len(actual) == 4
    assert actual == {decode_fingerprint(encoded).tobytes() for encoded in seen.fingerprints}
