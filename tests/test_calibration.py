import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support import ListSource, stored

import truejepa
from truejepa.data.calibration import MIN_THRESHOLD, CalibratedSource
from truejepa.data.simulated.grasp import GraspSource
from truejepa.data.windows import Windows, WindowShape
from truejepa.episode import DataSpec, Episode, StreamSpec

PAD = "tactile_left"


def calibrated(*clips, groups=None):
    spec = DataSpec(streams={PAD: StreamSpec(kind="tactile", shape=clips[0].shape[1:], rate=25)})
    episodes = [Episode(f"e{i}", groups[i] if groups else "day", {PAD: clip}) for i, clip in enumerate(clips)]
    source = CalibratedSource(episodes, spec)
    return source.spec.thresholds[PAD], list(source.iterate_episodes())


def energy(frames, reference):
    return np.linalg.norm(frames.astype(float) - reference, axis=-3)


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "markers"])
def gel(request):
    """The true reference, and makers of noisy bare frames and noisy pressed ones."""
    episode = next(GraspSource(markers=request.param, noise=0).iterate_episodes())
    reference, press = episode.references[PAD], episode.streams[PAD][episode.contact[:, 0].argmax()]
    rng = np.random.default_rng(0)

    def frames(**counts):
        images = {"bare": reference, "dark": reference // 2, "pressed": press}
        clip = np.concatenate([[images[kind.rstrip("_")]] * count for kind, count in counts.items()])
        return (clip + rng.normal(size=clip.shape)).round().clip(0, 255).astype(np.uint8)

    return reference, frames


@pytest.mark.parametrize(
    ("counts", "start"),
    [
        ({"bare": 20, "pressed": 60}, 4),
        ({"dark": 3, "bare": 20, "pressed": 60}, 7),
        ({"dark": 1, "pressed": 14, "bare": 6, "pressed_": 60}, 19),
        ({"bare": 1, "pressed": 60}, 0),
    ],
)
def test_dark_and_stale_frames_do_not_spoil_the_reference(gel, counts, start):
    reference, frames = gel
    _, [episode] = calibrated(frames(**counts))
    assert energy(episode.references[PAD], reference).max() < 6
    assert episode.start == start


def test_no_frame_that_is_predicted_enters_the_reference(gel, tmp_path):
    clip = gel[1](dark=2, bare=40, pressed=30)
    _, [episode] = calibrated(clip)
    altered = clip.copy()
    altered[episode.start + 1 :] += 1
    np.testing.assert_array_equal(calibrated(altered)[1][0].references[PAD], episode.references[PAD])
    spec = DataSpec(streams={PAD: StreamSpec(kind="tactile", shape=clip.shape[1:], threshold=20)})
    shards = stored(ListSource(spec, [episode]), tmp_path / "data")
    windows = Windows(shards, np.arange(1), WindowShape(horizon=8), with_state=False)
    frames = windows.gather(np.arange(len(windows))).frame
    assert (frames.min(), frames.max()) == (episode.start, len(clip) - 1)


def test_a_given_reference_also_skips_dark_and_stale_frames(gel):
    reference, frames = gel
    spec = DataSpec(streams={PAD: StreamSpec(kind="tactile", shape=reference.shape)})
    clips = frames(dark=1, bare=3, pressed=4, bare_=15, pressed_=40), frames(dark=2, pressed=60)
    episodes = [
        Episode(f"e{i}", "day", {PAD: clip}, references={PAD: reference}) for i, clip in enumerate(clips)
    ]
    assert [episode.start for episode in CalibratedSource(episodes, spec).iterate_episodes()] == [8, 2]


def test_no_window_reaches_across_a_dropout(gel, tmp_path):
    clip = gel[1](bare=20, pressed=20)
    clip[[15, 16, 30]] = 0
    _, [episode] = calibrated(clip)
    assert [finding.message for finding in episode.findings] == [
        f"{PAD} goes dark from frame 15. Frames left unused: 3."
    ]
    spec = DataSpec(streams={PAD: StreamSpec(kind="tactile", shape=clip.shape[1:], threshold=20)})
    shards = stored(ListSource(spec, [episode]), tmp_path / "data")
    windows = Windows(shards, np.arange(1), WindowShape(horizon=8, num_frames=3), with_state=False)
    batch = windows.gather(np.arange(len(windows)))
    assert batch.frame[:, 0].tolist() == [4, 5, 6, 17, 18, 19, 20, 21, 31]
    assert batch.streams[PAD].flatten(3).any(dim=3).all()


def test_noise_alone_is_never_contact(gel):
    reference, frames = gel
    assert calibrated(frames(bare=60))[0] >= MIN_THRESHOLD
    noisy = (reference + np.random.default_rng(0).normal(0, 6, (60, *reference.shape))).clip(0, 255)
    threshold, [episode] = calibrated(noisy.astype(np.uint8))
    assert (energy(noisy, episode.references[PAD]) > threshold).mean() < 1e-3


def test_shards_without_references_get_those_of_an_import(tmp_path):
    source = GraspSource(n_episodes=3, steps=20, image_size=16)
    bare = {
        name: stream.model_copy(update={"threshold": None}) for name, stream in source.spec.streams.items()
    }
    spec = source.spec.model_copy(update={"streams": bare})
    episodes = [replace(episode, references={}) for episode in source.iterate_episodes()]
    episodes[1].streams[PAD][:] = 0
    old = stored(ListSource(spec, episodes), tmp_path / "old")
    new = stored(CalibratedSource(episodes, spec), tmp_path / "new")
    assert (
        json.loads((old.directory / "manifest.json").read_text())["spec"]["streams"][PAD]["threshold"] is None
    )
    assert (old.spec, old.manifest.findings) == (new.spec, new.manifest.findings)
    assert old.entries[1].untrusted_references == (PAD,)
    np.testing.assert_equal(list(map(vars, old)), list(map(vars, new)))


def test_the_automatic_threshold_outlines_real_presses(public_data):
    directory = public_data / "gelsight_presses"
    circles = list(csv.DictReader((directory / "circles.csv").read_text().splitlines()))
    names = ["reference.png", *(circle["file"] for circle in circles)]
    images = [
        Image.open(directory / name).convert("RGB").resize((64, 64), Image.Resampling.BOX) for name in names
    ]
    clip = np.stack(images).transpose(0, 3, 1, 2)
    threshold, [episode] = calibrated(clip)
    y, x = (np.mgrid[:64, :64] + 0.5) * np.array([240, 320])[:, None, None] / 64
    true = np.stack([np.hypot(x - float(c["x"]), y - float(c["y"])) < float(c["radius"]) for c in circles])
    masks = energy(clip[1:], episode.references[PAD]) > threshold
    assert np.mean((masks & true).sum(axis=(1, 2)) / (masks | true).sum(axis=(1, 2))) >= 0.55


@pytest.mark.slow
def test_real_grasps_show_no_contact_where_there_is_none(grasps):
    episodes = truejepa.load_episodes(grasps)
    # Frames 12 to 16 are known to be free, but most references are made of some. Those just after are not.
    for frames in lambda _: slice(12, 17), lambda episode: slice(episode.start + 1, episode.start + 6):
        rates = [
            (energy(episode.streams[name][frames(episode)], episode.references[name]) > threshold).mean()
            for episode in episodes
            for name, threshold in episodes.spec.thresholds.items()
        ]
        assert np.mean(rates) < 0.01
    assert all(episode.start < 20 and not episode.dropouts for episode in episodes)
    assert not any(episode.untrusted_references for episode in episodes)
