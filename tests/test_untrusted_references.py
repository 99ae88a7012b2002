"""Training, evaluation and reports on episodes whose references cannot be trusted."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from support import (
    CHECKPOINT,
    SMALL_TOUCH,
    ListSource,
    assert_same_weights,
    read_report,
    stored,
)

import truejepa
from truejepa.data.simulated.grasp import GraspSource
from truejepa.evaluation.base import EvaluationContext, EvaluationResults
from truejepa.evaluation.films import FilmEvaluator
from truejepa.findings import Finding
from truejepa.models.checkpoint import Checkpoint
from truejepa.reporting import video
from truejepa.reporting.terminal import print_report

FINGERS = "tactile_left", "tactile_right"
REASON = "The reference of tactile_left is not trusted: the sensor is black."
ALL_TERMS = "loss.tactile_false_contact_loss_weight=1", "loss.tactile_energy_match_loss_weight=0.5"


def store_grasps(directory, untrusted_step, **changes):
    """Simulated grasps, of which every `untrusted_step`-th has an untrusted reference."""
    source = GraspSource(n_episodes=20, steps=20, sessions=4, image_size=16)
    episodes = [replace(episode, **changes) for episode in source.iterate_episodes()]
    findings = (Finding(kind="untrusted_reference", message=REASON),)
    episodes[::untrusted_step] = [
        replace(episode, untrusted_references=FINGERS[:1], findings=findings)
        for episode in episodes[::untrusted_step]
    ]
    return stored(ListSource(source.spec, episodes), directory)


def train_on_shards(cli, directory, shards, *overrides):
    return cli.train(
        directory, *SMALL_TOUCH, f"data.source={shards.directory}", "trainer.precision=32", *overrides
    )


def read_rows(run, metric):
    return [
        row
        for row in csv.DictReader((run / "samples.csv").read_text().splitlines())
        if row["metric"] == metric
    ]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return store_grasps(tmp_path_factory.mktemp("data") / "mixed", untrusted_step=2)


@pytest.fixture(scope="module")
def run(cli, shards, tmp_path_factory):
    return train_on_shards(cli, tmp_path_factory.mktemp("runs") / "mixed", shards, *ALL_TERMS)


def test_untrusted_episodes_are_left_out_and_reported(run, shards, capsys):
    report, untrusted = read_report(run), {entry.id for entry in shards.entries[::2]}
    held_out, exclusions = set(report.provenance.split.held_out_episodes), report.contact_exclusions
    assert {row["episode"] for row in read_rows(run, "false_contact_rate")} == held_out - untrusted
    assert {row["episode"] for row in read_rows(run, "tactile_mse")} == held_out
    assert set() < held_out & untrusted <= exclusions.reasons.keys() <= untrusted
    assert list(exclusions.reasons.values()) == [REASON] * exclusions.episode_count
    print_report(report)
    summary = f"{exclusions.episode_count} of {exclusions.scored_count} episodes are left out"
    page = (run / "report.html").read_text()
    assert summary in capsys.readouterr().out
    assert summary in page
    assert ", ".join(exclusions.reasons) in page


def test_without_a_trusted_reference_no_mask_is_trained_on_or_scored(cli, tmp_path):
    shards = store_grasps(tmp_path / "data", untrusted_step=1)
    run = train_on_shards(cli, tmp_path / "on", shards, *ALL_TERMS)
    assert_same_weights(
        run,
        train_on_shards(cli, tmp_path / "off", shards, "loss.tactile_contact_loss_weight=0"),
        tolerance=1e-6,
    )
    assert not {"val/contact_mse", "val/mask_iou"} & Checkpoint(run / CHECKPOINT).curves.keys()
    report, errors = read_report(run), []
    for name in "contact_mse", "mask_iou", "onset_error_ms":
        assert report.metrics[name].value is None
        assert "no held-out episode has a trusted reference" in report.metrics[name].notes
    by_id = {episode.id: episode for episode in shards}
    for row in read_rows(run, "tactile_mse"):
        name, first = row["sample_id"].split("@")
        frames = np.stack([by_id[name].streams[finger][int(first) :][:9] for finger in FINGERS]).astype(float)
        errors.append(np.square(frames[:, 1:] - frames[:, :1]).mean())
    assert report.controls["persistence"]["tactile_mse"].value == pytest.approx(np.mean(errors))
    ratio = report.metrics["tactile_mse"].value / np.mean(errors)
    assert report.metrics["tactile_mse_ratio"].value == pytest.approx(ratio)


def test_two_ranks_train_as_one_does(cli, run, shards, tmp_path):
    assert_same_weights(
        train_on_shards(cli, tmp_path, shards, *ALL_TERMS, "trainer=ddp"), run, tolerance=5e-4
    )


def test_a_video_shows_the_longest_range_and_only_trusted_masks(run, tmp_path, monkeypatch):
    shards, results = store_grasps(tmp_path / "data", untrusted_step=1, breaks=(5, 18)), EvaluationResults()
    model, first = truejepa.load_model(run / CHECKPOINT), np.arange(1)
    context = EvaluationContext(model, None, 1, shards, first[:0], first, first[:0], by_group=True)
    FilmEvaluator(horizon=12).evaluate(context, results)
    [rollout] = results.exhibits
    truth = [frame["view"][0] for frame in rollout.iterate_frames()]
    np.testing.assert_array_equal(truth, shards[0].streams["view"][6:18])
    monkeypatch.setattr(video, "encode_mp4", lambda frames, _: next(iter(frames)))
    rows = np.split(video.encode(rollout)[-1], 3)
    assert [bool((np.split(row, 4, axis=1)[-1] < 255).any()) for row in rows] == [False, True, False]
