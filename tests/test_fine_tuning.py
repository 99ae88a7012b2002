"""`init_from`: which weights a new run starts from, and which episodes it may be scored on."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import SMALL_SOURCE, ListSource, assert_same_weights, read_report, read_weights, stored
from typer.testing import CliRunner

from truejepa.cli.main import app
from truejepa.comparison.sides import find_recipes
from truejepa.data.simulated.swipe_dot import SwipeDotSource
from truejepa.data.splits import TrainingDataIndex
from truejepa.evaluation.dataset import UNCHECKED_INHERITED_COPIES, load_evaluation_data
from truejepa.models.checkpoint import Checkpoint

OTHER_SOURCE = f"data.source={SMALL_SOURCE}&seed=5"


def test_a_run_starts_from_the_earlier_weights_and_keeps_an_untrained_control(cli, small_run, tmp_path):
    tuned = cli.train(tmp_path / "tuned", OTHER_SOURCE, f"init_from={small_run}", "trainer.max_steps=0")
    untrained = cli.train(tmp_path / "untrained", OTHER_SOURCE, "trainer.max_steps=0")
    for name, parameter in Checkpoint(small_run).build_stored_model().named_parameters():
        assert torch.equal(read_weights(tuned)[f"model.{name}"], parameter)
    control = read_report(tuned).controls["random_encoder"]["state_probe_r2"]
    assert control.value == read_report(untrained).metrics["state_probe_r2"].value


def test_episodes_that_the_earlier_run_saw_are_not_scored(cli, small_run, tmp_path):
    overrides = (
        f"data.source={SMALL_SOURCE.replace('n_episodes=20', 'n_episodes=60')}",
        "data.split.held_out=0.6",
    )
    fresh = set(read_report(cli.train(tmp_path / "fresh", *overrides)).provenance.split.held_out_episodes)
    tuned = cli.train(tmp_path / "tuned", *overrides, f"init_from={small_run}")
    unseen = set(read_report(small_run).provenance.split.held_out_episodes)
    seen = {f"episode_{index:06d}" for index in range(20)} - unseen
    assert fresh & seen
    assert set(read_report(tuned).provenance.split.held_out_episodes) == fresh - seen

    # The second fine-tuning has never read the first run's data.
    second = cli.train(tmp_path / "second", OTHER_SOURCE, f"init_from={tuned}", "evaluate=false")
    assert set(Checkpoint(second).run.seen.digests) >= set(Checkpoint(small_run).run.seen.digests)


def test_fine_tuning_resumes_exactly_with_a_moving_average_target(cli, small_run, tmp_path):
    overrides = OTHER_SOURCE, f"init_from={small_run}", "model/target=ema", "evaluate=false"
    with pytest.raises(SystemExit):
        cli.train(
            tmp_path / "resumed",
            *overrides,
            "+callbacks.stop={_target_:custom_callbacks.TerminateAtBatch,batch_count:5}",
        )
    assert Checkpoint(tmp_path / "resumed").training.steps == 5
    assert_same_weights(*(cli.train(tmp_path / name, *overrides) for name in ("resumed", "straight")))


def test_weights_from_private_data_stay_private(cli, run_expecting_error, tmp_path):
    source = SwipeDotSource(n_episodes=20, steps=16, image_size=16, distractors=1)
    source = ListSource(source.spec, list(source.iterate_episodes()))
    source.spec = source.spec.model_copy(update={"exportable": False})
    stored(source, tmp_path / "private")
    first = cli.train(tmp_path / "first", f"data.source={tmp_path}/private", "evaluate=false")
    tuned = cli.train(tmp_path / "tuned", OTHER_SOURCE, f"init_from={first}")
    assert not Checkpoint(tuned).run.spec.exportable
    assert CliRunner().invoke(app, ["export", str(tuned), str(tmp_path / "bundle")]).exit_code == 0
    for path in filter(lambda path: path.is_file(), (tmp_path / "bundle").rglob("*")):
        assert str(tmp_path).encode() not in path.read_bytes(), path.name

    # The bundle has no fingerprints of the first run's episodes, and must not pass for having searched.
    recordings, bundle = str(tmp_path / "recordings"), Checkpoint(tmp_path / "bundle")
    stored(SwipeDotSource(n_episodes=20, steps=16, image_size=16, distractors=1, seed=9), Path(recordings))
    assert load_evaluation_data(Checkpoint(tuned), recordings).doubts == []
    assert load_evaluation_data(bundle, recordings).doubts == [UNCHECKED_INHERITED_COPIES]
    message = run_expecting_error(
        cli.train, tmp_path / "third", f"data.source={recordings}", f"init_from={bundle.path}"
    )
    assert "could be scored as unseen" in " ".join(message.split())


def test_a_group_is_seen_if_the_earlier_run_saw_one_of_its_episodes():
    entries = [SimpleNamespace(digest=digest, group=digest[0]) for digest in ("a1", "b1", "b2", "c1")]
    earlier = TrainingDataIndex(by="episode", digests=("b1",), groups=("c",))
    merged = TrainingDataIndex(by="group", digests=("a1",), groups=("a",)).merge(earlier, entries)
    assert merged.mark_seen(entries).tolist() == [True, True, True, False]


def test_the_names_of_a_comparison_hold_no_path(cli, small_run, tmp_path):
    shutil.copytree(small_run, tmp_path / "runs/scratch")
    cli.train(tmp_path / "runs/tuned", f"init_from={small_run}")
    names = " ".join(side.name for side in find_recipes(tmp_path / "runs"))
    assert "init_from=small#" in names
    assert "/" not in names


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.latent_dim=32", "does not fit this model: model.latent_dim was 16; encoder."),
        ("model.num_heads=1", "model.num_heads was"),
        ("model.white_balance=true", "model.white_balance was False"),
        ("init_from=/nowhere", "/nowhere"),
    ],
)
def test_weights_that_do_not_fit_are_refused(
    override, message, cli, run_expecting_error, small_run, tmp_path
):
    assert message in " ".join(
        run_expecting_error(cli.train, tmp_path / "run", f"init_from={small_run}", override).split()
    )
