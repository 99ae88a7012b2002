"""References of episodes that start in contact, on simulated gels and on cuts of real recordings."""

import numpy as np
import pytest
from PIL import Image

import truejepa
from truejepa.data.calibration import CalibratedSource
from truejepa.data.gel_images import compute_colour_distance, is_still
from truejepa.data.simulated.grasp import GraspSource
from truejepa.episode import DataSpec, Episode, StreamSpec
from truejepa.markers import fill_markers

PAD = "tactile_left"
OTHER_SESSION = np.array([1.15, 0.9, 0.85])[:, None, None]


def calibrate_clips(*clips, references=None, threshold=20):
    """Each clip is alone in its group."""
    spec = DataSpec(streams={PAD: StreamSpec(kind="tactile", shape=clips[0].shape[1:], rate=25)})
    episodes = [
        Episode(f"e{i}", f"g{i}", {PAD: clip}, references=references or {}) for i, clip in enumerate(clips)
    ]
    source = CalibratedSource(episodes, spec, {PAD: threshold})
    return list(source.iterate_episodes()) if threshold else source.spec.thresholds[PAD]


def build_clip(*segments):
    """Noisy frames from `(image, frame count)` pairs."""
    clip = np.concatenate([[image] * count for image, count in segments])
    return (clip + np.random.default_rng(0).normal(size=clip.shape)).round().clip(0, 255).astype(np.uint8)


def add_imprint(gel, x=24, y=24, strength=1.0):
    rows, columns = np.mgrid[: gel.shape[1], : gel.shape[2]]
    disc = np.clip((8 - np.hypot(columns - x, rows - y)) / 2, 0, 1)
    return gel + strength * disc * np.array([60, -35, 40])[:, None, None]


def render_gel(markers):
    source = GraspSource(n_episodes=1, steps=1, markers=markers, noise=0, drift=0)
    return next(source.iterate_episodes()).references[PAD].astype(float)


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "markers"])
def gel(request):
    return render_gel(request.param)


def assert_trusted(episode, gel):
    assert not episode.untrusted_references
    assert compute_colour_distance(episode.references[PAD], gel).max() < 6


def assert_untrusted(episode, reason):
    [finding] = episode.findings
    assert (episode.untrusted_references, finding.kind) == ((PAD,), "untrusted_reference")
    assert reason in finding.message


@pytest.mark.parametrize("strength", [1, 0.1], ids=["firm", "light"])
@pytest.mark.parametrize("episode_count", [1, 3])
def test_later_frames_repair_episodes_that_start_in_contact(gel, strength, episode_count):
    clip = build_clip((add_imprint(gel, strength=2.5 * strength), 40), (gel, 30))
    for episode in calibrate_clips(*[clip] * episode_count):
        assert_trusted(episode, gel)
        assert (episode.start, episode.dropouts) == (0, (65, 66, 67, 68, 69))
        np.testing.assert_array_equal(episode.references[PAD], np.median(clip[65:], axis=0))
        assert "frames 65 to 69" in episode.findings[0].message


def test_a_brief_release_is_found(gel):
    [episode] = calibrate_clips(build_clip((add_imprint(gel), 50), (gel, 3), (add_imprint(gel, 12), 50)))
    assert_trusted(episode, gel)
    assert episode.dropouts == (50, 51, 52)


def test_contact_throughout_borrows_only_from_the_same_gel(gel):
    drifted = gel * OTHER_SESSION
    clips = [
        build_clip((gel, 20), (add_imprint(gel, 12), 20)),
        *(build_clip((add_imprint(g), 40)) for g in (gel, drifted)),
    ]
    sound, borrower, foreign = calibrate_clips(*clips)
    assert_trusted(sound, gel)
    assert_trusted(borrower, gel)
    assert "takes the reference of e0" in borrower.findings[0].message
    assert_untrusted(foreign, "in contact throughout")


def test_contact_that_changes_but_never_ends_is_untrusted(gel):
    light, firm, moved = add_imprint(gel, strength=0.5), add_imprint(gel), add_imprint(gel, 10, 10, 1.5)
    clips = [build_clip((light, 35), (other, 20), (light, 20)) for other in (firm, moved, light)]
    for episode in calibrate_clips(*clips):
        assert_untrusted(episode, "in contact throughout")
        assert (episode.start, episode.dropouts) == (4, ())


def test_sound_episodes_of_drifting_sessions_keep_their_own_references(gel):
    gels = gel, gel * OTHER_SESSION, gel / OTHER_SESSION, 1.04 * gel
    clips = [build_clip((bare, 20), (add_imprint(bare), 30)) for bare in gels]
    pressed = [build_clip((add_imprint(gel, x), 40)) for x in range(10, 40, 6)]
    for episode, bare in zip(calibrate_clips(*clips, *pressed), gels, strict=False):
        assert_trusted(episode, bare)
        assert not episode.findings


def test_a_gel_with_markers_is_not_an_imprint_on_one_without():
    gels = render_gel(markers=False), render_gel(markers=True)
    for episode, gel in zip(calibrate_clips(*(build_clip((gel, 40)) for gel in gels)), gels, strict=True):
        assert_trusted(episode, gel)


def test_a_faint_imprint_is_untrusted_where_most_episodes_are_in_contact():
    gel = render_gel(markers=False)
    faint = build_clip((add_imprint(gel * OTHER_SESSION, strength=0.2), 40))
    assert not calibrate_clips(faint)[0].untrusted_references
    episode, *_ = calibrate_clips(faint, *(build_clip((add_imprint(gel, x), 40)) for x in (12, 36)))
    assert_untrusted(episode, "most episodes start in contact")


def test_a_stain_that_outlasts_contact_is_part_of_the_gel(gel):
    stained = add_imprint(gel, 12, 12, 0.5)
    clips = (
        build_clip((stained, 20), (add_imprint(stained, 32, 32), 20), (stained, 20)),
        build_clip((stained, 40)),
    )
    for episode in calibrate_clips(*clips):
        assert_trusted(episode, stained)
        assert not episode.findings


def test_displaced_markers_are_repaired_from_the_state_that_other_episodes_share():
    gel = render_gel(markers=True)
    sheared = fill_markers(gel) * np.roll(gel / fill_markers(gel), 1, axis=2)
    *_, episode = calibrate_clips(*[build_clip((gel, 40))] * 2, build_clip((sheared, 40), (gel, 20)))
    assert_trusted(episode, gel)


def test_dark_and_blank_frames_are_not_taken_for_bare_gel(gel):
    [episode] = calibrate_clips(build_clip((add_imprint(gel), 40), (0 * gel, 10), (0 * gel + 255, 10)))
    assert episode.untrusted_references == (PAD,)


def test_a_black_sensor_is_untrusted_unless_it_comes_on(gel):
    off, late = calibrate_clips(build_clip((0 * gel, 40)), build_clip((0 * gel, 40), (gel, 30)))
    assert_untrusted(off, "black")
    assert_trusted(late, gel)
    assert late.dropouts == (*range(40), *range(65, 70))


def test_a_given_reference_is_always_trusted(gel):
    clip = build_clip((add_imprint(gel), 40), (gel, 20))
    [episode] = calibrate_clips(clip, references={PAD: clip[0]})
    assert_trusted(episode, clip[0])
    assert (episode.findings, episode.dropouts) == ((), ())


def test_the_threshold_ignores_untrusted_episodes(gel):
    sound, drifted = build_clip((gel, 20), (add_imprint(gel), 40)), gel * OTHER_SESSION
    pressed = build_clip((add_imprint(drifted, 12, 12, 2), 31), (add_imprint(drifted, 34, 34, 2), 200))
    assert (
        calibrate_clips(sound, pressed, pressed, threshold=None)
        == calibrate_clips(sound, threshold=None)
        > 15
    )


def test_real_presses_are_never_taken_for_bare_gel(public_data):
    paths = sorted((public_data / "gelsight_presses").glob("*.png"))
    images = [Image.open(path).convert("RGB").resize((64, 64), Image.Resampling.BOX) for path in paths]
    *presses, bare = np.stack(images).transpose(0, 3, 1, 2)
    for press in presses:
        assert_untrusted(*calibrate_clips(press[None].repeat(4, axis=0)), "in contact throughout")
        assert_trusted(*calibrate_clips(np.stack([press] * 8 + [bare] * 2)), bare)


@pytest.mark.slow
def test_real_grasps_that_are_cut_to_start_in_contact(grasps):
    episodes = truejepa.load_episodes(grasps)
    is_repaired, is_untrusted = [], []
    for episode in episodes:
        frames, bare = episode.streams[PAD][episode.start :], episode.references[PAD]
        energy = compute_colour_distance(fill_markers(frames), fill_markers(bare))
        pressed = np.flatnonzero((energy > episodes.spec.thresholds[PAD]).mean(axis=(1, 2)) > 0.005)
        if len(pressed) >= 36:
            is_untrusted.append(bool(calibrate_clips(frames[pressed[2:-2]])[0].untrusted_references))
            if is_still(frames[-1], bare):
                [cut] = calibrate_clips(frames[pressed[2] :])
                is_repaired.append(not cut.untrusted_references and is_still(cut.references[PAD], bare))
    assert min(len(is_repaired), len(is_untrusted)) >= 5
    assert min(np.mean(is_repaired), np.mean(is_untrusted)) >= 0.75
