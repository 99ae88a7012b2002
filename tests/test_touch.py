"""The tactile world model, from the decoder and its losses to the report."""

import base64
import csv
import io
import re
import shutil
from collections import defaultdict
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from shortcuts import render_figures
from support import (
    CHECKPOINT,
    SMALL_TOUCH,
    ListSource,
    assert_same_weights,
    build_random_source,
    read_metrics,
    read_report,
    read_weights,
    stored,
)

import truejepa
from truejepa import metrics
from truejepa.data.datamodule import _StepSampler
from truejepa.data.windows import Windows, WindowShape
from truejepa.evaluation.decoded import Rollouts
from truejepa.losses.base import Decoded, Outputs
from truejepa.losses.pixels import ContactLoss, EnergyMatchLoss, FalseContactLoss, ReconstructionLoss
from truejepa.models.architecture import Architecture
from truejepa.models.checkpoint import Checkpoint
from truejepa.models.decoder import SHIFT_UNIT, _warp_image
from truejepa.models.world_model import WorldModel
from truejepa.training.augmentation import Augmentation
from truejepa.training.muon import orthogonalize_matrices
from truejepa.training.optimizer import OptimizerSettings

FINGERS = "tactile_left", "tactile_right"


@pytest.fixture(scope="module")
@render_figures()
def run(cli, tmp_path_factory):
    return cli.train(tmp_path_factory.mktemp("runs") / "touch", *SMALL_TOUCH)


@pytest.fixture(scope="module")
def shards(run):
    return truejepa.load_episodes(read_report(run).provenance.source)


def rows_of(directory):
    rows = defaultdict(dict)
    for row in csv.DictReader((directory / "samples.csv").read_text().splitlines()):
        rows[row["metric"]][row["sample_id"]] = float(row["value"])
    return rows


def test_the_pixel_losses_against_values_worked_out_by_hand():
    # Four pixels. The first two are truly in contact, and the third is wrongly predicted to be.
    def grey(*levels):
        return torch.tensor(levels).expand(1, 1, 3, 1, 4)

    finger = Decoded(grey(0.2, 0.0, 0.1, 0.01), grey(0.3, 0.2, 0.0, 0.0), torch.zeros(1, 3, 1, 4), 0.08)
    camera = Decoded(grey(0.5, 0.5, 0.5, 0.5), grey(0.5, 0.5, 0.5, 0.9))
    outputs = Outputs(None, None, None, None, 0, {"tactile": finger, "view": camera})
    for term, expected in [
        (ReconstructionLoss(delta=0), 0.41 / 4 + 0.4 / 4),
        (ContactLoss(delta=0), 0.15),
        (ContactLoss(delta=1), (0.1**2 + 0.2**2) / 4),
        (FalseContactLoss(), (0.1 * 3**0.5 - 0.05) / 2),
        (EnergyMatchLoss(), 0.41 / 4 * 3**0.5),
    ]:
        assert term(outputs, None).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("term", [ContactLoss(), FalseContactLoss(), EnergyMatchLoss()], ids=repr)
def test_contact_losses_ignore_untrusted_windows(term):
    prediction, truth = torch.rand(2, 3, 2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    prediction.requires_grad_()

    def compute_loss(rows, is_trusted=None):
        finger = Decoded(prediction[rows], truth[rows], truth[rows, 0], 0.5, is_trusted)
        loss = term(Outputs(None, None, None, None, 0, {"t": finger}), None)
        return loss, *torch.autograd.grad(loss, prediction)

    rows = [0, 1, 2]
    torch.testing.assert_close(compute_loss(rows, torch.tensor([True, False, True])), compute_loss([0, 2]))
    torch.testing.assert_close(compute_loss(rows, torch.ones(3).bool()), compute_loss(rows), rtol=0, atol=0)
    loss, gradient = compute_loss(rows, torch.zeros(3).bool())
    assert (loss, gradient.any()) == (0, False)


def test_a_batch_without_contact_has_a_loss_of_zero_and_finite_gradients():
    prediction = torch.zeros(1, 1, 3, 2, 2, requires_grad=True)
    outputs = Outputs(
        None,
        None,
        None,
        None,
        0,
        {"t": Decoded(prediction, 0 * prediction.detach(), torch.zeros(1, 3, 2, 2), 0.1)},
    )
    total = sum(term(outputs, None) for term in (ContactLoss(), FalseContactLoss(), EnergyMatchLoss()))
    total.backward()
    assert total == 0
    assert not prediction.grad.any()


def test_motion_shifts_the_last_frame_by_whole_pixels():
    image, shift = torch.rand(2, 1, 3, 8, 10), torch.zeros(2, 3, 2, 8, 10)
    shift[1, 2, 0] = 2 * 2 / 10 / SHIFT_UNIT
    moved = _warp_image(image, shift)
    torch.testing.assert_close(moved[:, :2], image.expand(-1, 2, -1, -1, -1))
    torch.testing.assert_close(moved[1, 2, ..., :-2], image[1, 0, ..., 2:])


@pytest.mark.parametrize("predictor", [{"kind": "mlp"}, {"kind": "transformer", "history": 2}])
def test_a_rollout_never_sees_a_later_frame(tmp_path, predictor):
    source, decoded = build_random_source([14]), []
    shape = Architecture(latent_dim=16, depth=1, patch_size=4, camera_stem=6, decoder={}, predictor=predictor)
    model = WorldModel(source.spec, shape)
    for attempt in "ab":
        windows = Windows(
            stored(source, tmp_path / attempt),
            np.arange(1),
            WindowShape(history=model.history, horizon=11),
            with_state=False,
        )
        stretches = list(Rollouts(model, windows, np.arange(1)).iterate_chunks(source.spec.images))
        decoded.append([stretch.predictions for stretch in stretches])
        truth = torch.cat([stretch.truth["view"][0] for stretch in stretches])
        np.testing.assert_array_equal(truth, source.items[0].streams["view"][model.history :][:11])
        for frames in source.items[0].streams.values():
            frames[model.history :] = 0
    torch.testing.assert_close(*decoded, rtol=0, atol=0)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_history_that_is_cut_short_predicts_as_a_shorter_window_does(tmp_path, stride):
    data = stored(build_random_source([14]), tmp_path / "data")
    shape = Architecture(
        latent_dim=16, depth=1, patch_size=4, predictor={"kind": "transformer", "history": 3}
    )
    model = WorldModel(data.spec, shape)
    torch.nn.init.normal_(model.predictor.change.weight)

    def rolled_out(history, indices, **options):
        window = WindowShape(history=history, horizon=2, stride=stride)
        return Rollouts(model, Windows(data, np.arange(1), window, with_state=False, **options), indices)

    ours = rolled_out(3, np.arange(14 - 2 * stride), short_history=True)
    assert ours.context.frame[:, -1].tolist() == list(range(14 - 2 * stride))
    for last, latents in enumerate(ours.latents["model"]):
        history = min(3, 1 + last // stride)
        alone = rolled_out(history, np.array([last - (history - 1) * stride]))
        torch.testing.assert_close(latents, alone.latents["model"][0], atol=1e-3, rtol=1e-3)


def test_models_with_other_histories_are_scored_on_the_same_windows(cli, run, tmp_path):
    longer = cli.train(tmp_path, *SMALL_TOUCH, "model.predictor.history=3", "trainer.max_steps=0")
    assert rows_of(longer)["persistence/contact_mse"] == pytest.approx(
        rows_of(run)["persistence/contact_mse"]
    )
    assert rows_of(longer)["contact_mse"].keys() == rows_of(run)["contact_mse"].keys()


def augment_batch(augmentation, batch, spec):
    return augmentation.apply(batch, spec, augmentation.sample_noise(spec, len(batch.episode), [0]))


def test_the_remedies_cancel_a_change_of_gain_and_tint(shards):
    batch = Windows(shards, np.arange(8), WindowShape(horizon=15), with_state=False).gather(np.arange(8))
    tinted = augment_batch(Augmentation(gain=0.2, tint=0.15), batch, shards.spec)
    for name in shards.spec.images:
        changes = []
        for remedies in False, True:
            shape = Architecture(patch_size=8, subtract_reference=remedies, white_balance=remedies)
            model = WorldModel(shards.spec, shape)
            model.fit_input_scales(batch)
            scale = model.encoder.by_stream[name].standardize
            before, after = (scale(b.streams[name], b.references.get(name)) for b in (batch, tinted))
            changes.append((after - before).std())
        assert changes[1] < changes[0] / 5


def test_one_augmentation_holds_for_a_whole_window_and_touch_stays_in_place(shards):
    batch = Windows(shards, np.arange(8), WindowShape(horizon=1), with_state=False).gather(np.arange(4))
    still = batch._replace(streams={n: clips[:, :1].expand_as(clips) for n, clips in batch.streams.items()})
    moved = augment_batch(Augmentation(shift=0.2, roll=10), still, shards.spec).streams
    assert moved["view"][:, 0].equal(moved["view"][:, 1])
    assert (moved["view"] - still.streams["view"]).abs().mean() > 5
    assert moved["tactile_left"].equal(still.streams["tactile_left"])


@pytest.mark.parametrize(("balance", "share"), [(False, 0.1), (True, 0.5)])
def test_balanced_draws_give_each_group_its_share(tmp_path, balance, share):
    shape = WindowShape(history=2, horizon=4, far_gap=2, targets=2)
    windows = Windows(
        stored(build_random_source([17, 97], groups=2), tmp_path / "d"), np.arange(2), shape, with_state=False
    )
    groups = np.arange(2) if balance else None
    indices, observations = next(iter(_StepSampler(windows, 4000, groups, seed=0, first_step=0)))
    part, whole = windows.gather(indices, observations), windows.gather(indices)
    assert (part.episode == 0).float().mean() == pytest.approx(share, abs=0.03)
    assert {tuple(row) for row in observations} == {
        (0, 1, a, b, 6) for a in range(2, 6) for b in range(a + 1, 6)
    }
    assert part.frame.equal(whole.frame.gather(1, part.step))
    assert part.plan.equal(whole.actions)


def test_muon_levels_singular_values_and_agrees_with_pytorch():
    torch.manual_seed(0)
    matrices = torch.randn(2, 24, 8) * torch.logspace(0, -1, 8)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize_matrices(matrices, False) - left @ right, 2).max() < 0.35
    ours, theirs = torch.nn.Linear(8, 24), torch.nn.Linear(8, 24)
    theirs.load_state_dict(ours.state_dict())
    start = ours.weight.detach().clone()
    optimizers = (
        OptimizerSettings(muon_lr=0.02, warmup=0).build(ours, 10, True)[0],
        torch.optim.Muon([theirs.weight], 0.02, weight_decay=0.01, momentum=0.9),
    )
    for gradient in torch.randn(3, 24, 8):
        for layer, optimizer in zip((ours, theirs), optimizers, strict=True):
            layer.weight.grad = gradient.clone()
            optimizer.step()
    assert (ours.weight - theirs.weight).norm() < 0.05 * (theirs.weight - start).norm()


def test_the_report_can_be_reproduced_from_the_public_api(run, shards):
    model, rows = truejepa.load_model(run / CHECKPOINT), rows_of(run)
    by_id, found = {episode.id: episode for episode in shards}, []
    for sample_id in rows["contact_mse"]:
        name, first = sample_id.split("@")
        episode, first = by_id[name], int(first)
        frames = {name: torch.tensor(v[None, first : first + 9]) / 255 for name, v in episode.streams.items()}
        references = {name: torch.tensor(image[None]) / 255 for name, image in episode.references.items()}
        seen = {name: clip[:, :1] for name, clip in frames.items()}
        context = model.encode(seen, references)
        latents = model.rollout(context, torch.tensor(episode.actions[None, first : first + 8]), steps=8)
        decoded = model.decode(latents, seen, references)
        # Both fingers side by side are one image with one threshold.
        images = decoded, {name: frames[name][:, 1:] for name in FINGERS}, references
        found.append(
            metrics.ContactMSE(16)(*(torch.cat([x[name] for name in FINGERS], dim=-1) for x in images))
        )
    np.testing.assert_allclose(found, list(rows["contact_mse"].values()), rtol=0.02)
    assert read_report(run).metrics["contact_mse"].value == pytest.approx(np.mean(found), rel=1e-3)


def test_every_control_is_scored_on_the_same_windows(run):
    report, rows = read_report(run), rows_of(run)
    for name in "contact_mse", "mask_iou", "false_contact_rate", "contact_spearman", "onset_recall":
        for control in "persistence", "no_contact", "shuffled_actions":
            assert rows[f"{control}/{name}"].keys() == rows[name].keys()
            expected = np.mean(list(rows[f"{control}/{name}"].values()))
            assert report.controls[control][name].value == pytest.approx(expected)
    assert rows["shuffled_actions/contact_mse"] != rows["contact_mse"]
    nothing = report.controls["no_contact"]
    assert nothing["mask_iou"].value == nothing["false_contact_rate"].value == 0
    for name in "onset_error_ms", "onset_median_steps":
        assert (nothing[name].value, "no onset was foreseen" in nothing[name].notes) == (None, True)
    assert rows["no_contact/onset_error_ms"] == dict.fromkeys(rows["onset_recall"], 800)
    ratio = report.metrics["contact_mse"].value / report.controls["persistence"]["contact_mse"].value
    assert report.metrics["contact_mse_ratio"].value == pytest.approx(ratio)
    assert 0 < report.metrics["onset_events"].value < report.metrics["onset_recall"].sample_size
    assert report.controls["random_encoder"]["state_probe_r2"].value is not None


def test_the_drift_table_sets_seen_sessions_beside_unseen_ones(run):
    report = read_report(run)
    assert list(report.breakdowns["step"]) == list("12345678")
    assert list(report.breakdowns["finger"]) == list(FINGERS)
    sessions, drift = report.breakdowns["session"], report.breakdowns["drift"]
    unseen = {level.removesuffix(" (unseen)") for level in sessions if "(unseen)" in level}
    assert unseen == set(report.provenance.split.held_out_groups)
    assert {level.split()[0] for level in sessions if "(seen)" in level} == {
        f"session_0{i}" for i in range(5)
    } - unseen
    rows = csv.DictReader((run / "samples.csv").read_text().splitlines())
    scored = [(row["group"], float(row["value"])) for row in rows if row["metric"] == "mask_iou"]
    for session in unseen:
        expected = np.mean([value for group, value in scored if group == session])
        assert sessions[f"{session} (unseen)"].metrics["mask_iou"].value == pytest.approx(expected)
    errors = {side: scores.metrics["contact_mse"].value for side, scores in drift.items()}
    assert errors["unseen"] == report.metrics["contact_mse"].value
    assert report.metrics["contact_mse_drift"].value == pytest.approx(errors["unseen"] / errors["seen"])


def test_shares_of_the_loss_add_up(run):
    shares = {
        name: curve[12] for name, curve in Checkpoint(run / CHECKPOINT).curves.items() if "share/" in name
    }
    assert {"share/reconstruction", "share/tactile_contact"} < shares.keys()
    assert sum(shares.values()) == pytest.approx(1, abs=1e-4)


def test_the_page_holds_videos_of_up_to_forty_seconds(cli, run, tmp_path):
    source = "data.source=synthetic-tactile://grasp?image_size=16&seed=1&sessions=8&steps=450"
    again = cli.eval(
        tmp_path,
        f"ckpt_path={run / CHECKPOINT}",
        source,
        "evaluator=[films]",
        "evaluator.films.episodes=1",
        "evaluator.films.horizon=400",
    )
    [encoded] = re.findall(r"data:video/mp4;base64,([^\"]+)", (again / "report.html").read_text())
    with av.open(io.BytesIO(base64.b64decode(encoded))) as container:
        assert (container.duration / av.time_base, container.streams.video[0].frames) == (40, 400)


def test_lpips_without_weights_is_null_with_the_remedy(cli, run, tmp_path):
    again = cli.eval(
        tmp_path, f"ckpt_path={run / CHECKPOINT}", "evaluator=[lpips]", f"evaluator.lpips.weights={tmp_path}"
    )
    for name in "view", *FINGERS:
        record = read_report(again).metrics[f"lpips_{name}"]
        assert record.value is None
        assert "evaluator.lpips.weights=DIRECTORY" in record.notes


def test_lpips_of_persistence_matches_the_metric(cli, run, shards, vgg_weights, tmp_path):
    options = "evaluator=[lpips]", "evaluator.lpips.horizon=1", "evaluator.lpips.max_windows=3"
    rows = rows_of(cli.eval(tmp_path, f"ckpt_path={run / CHECKPOINT}", *options))
    lpips, by_id = metrics.LPIPS(vgg_weights), {episode.id: episode for episode in shards}
    assert len(rows["lpips_view"]) == 3
    for sample_id, value in rows["persistence/lpips_view"].items():
        name, first = sample_id.split("@")
        pair = torch.tensor(by_id[name].streams["view"][int(first) :][:2, None, None]) / 255
        assert value == pytest.approx(lpips(*pair).item(), rel=1e-3)


def test_a_detached_decoder_leaves_the_jepa_as_it_would_be_alone(cli, run, tmp_path):
    detached = read_weights(cli.train(tmp_path / "a", *SMALL_TOUCH, "model.decoder.detach=true"))
    alone = read_weights(
        cli.train(
            tmp_path / "b",
            *SMALL_TOUCH,
            "loss.reconstruction_loss_weight=0",
            "loss.tactile_contact_loss_weight=0",
        )
    )
    for name, attached in read_weights(run).items():
        if name.endswith("weight") and "decoder" in name:
            assert not detached[name].equal(alone[name])
        elif name.endswith("weight") and name.startswith("model."):
            torch.testing.assert_close(detached[name], alone[name], atol=2e-3, rtol=0)
            assert not attached.equal(alone[name])


def test_a_restart_and_a_later_evaluation_change_nothing(cli, run, tmp_path, monkeypatch):
    def stop(self, trainer, module):
        self.save(trainer)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("truejepa.training.checkpoint_callback.CheckpointCallback.on_validation_end", stop)
        with pytest.raises(SystemExit):
            cli.train(tmp_path, *SMALL_TOUCH)
    assert_same_weights(cli.train(tmp_path, *SMALL_TOUCH), run)
    assert read_metrics(tmp_path) == read_metrics(run)


def test_a_run_does_not_go_on_under_another_threshold(cli, run_expecting_error, run, shards, tmp_path):
    other = shutil.copytree(shards.directory, tmp_path / "data") / "manifest.json"
    other.write_text(other.read_text().replace('"threshold": 16.0', '"threshold": 30.0'))
    given = f"ckpt_path={run / CHECKPOINT}", f"data.source={other.parent}"
    assert "contact threshold" in run_expecting_error(cli.train, tmp_path / "on", *SMALL_TOUCH, *given)
    provenance = read_report(cli.eval(tmp_path / "eval", *given, "evaluator=[]")).provenance
    assert provenance.contact_thresholds == dict.fromkeys(FINGERS, 30)


def test_a_stride_does_not_multiply_the_onsets(cli, tmp_path):
    source = "data.source=synthetic-tactile://grasp?n_episodes=6&steps=20&sessions=3&image_size=16"
    quick = (
        *SMALL_TOUCH,
        source,
        "trainer.max_steps=0",
        "data.window.horizon=2",
        "evaluator.contact.horizon=3",
    )
    runs = (cli.train(tmp_path / f"{n}", *quick, f"data.window.stride={n}") for n in (1, 3))
    one, three = (read_report(run).metrics["onset_events"].value for run in runs)
    assert one == three > 0


def test_a_rollout_that_overflows_is_scored_on_every_window(cli, run, tmp_path, monkeypatch):
    monkeypatch.setattr(WorldModel, "predict", lambda _, latents, actions, **__: 1e10 * latents)
    options = "evaluator=[contact,films]", "evaluator.contact.max_windows=48", "evaluator.films.episodes=1"
    ours, before = (
        read_report(cli.eval(tmp_path, f"ckpt_path={run / CHECKPOINT}", *options)),
        read_report(run),
    )
    assert ours.metrics["contact_mse"].sample_size == before.metrics["contact_mse"].sample_size
    assert ours.metrics["contact_mse_ratio"].value > 1


def test_a_detached_decoder_needs_another_term_for_the_predictor(cli, run_expecting_error, tmp_path):
    overrides = "model.decoder.detach=true", "loss.prediction_loss_weight=0"
    assert "Raise loss.prediction" in run_expecting_error(cli.train, tmp_path, *SMALL_TOUCH, *overrides)


def test_footage_that_trained_is_not_scored_after_another_import(cli, run, shards, tmp_path):
    def recut(episode):
        streams = {name: frames[1:-2, ::-1] for name, frames in episode.streams.items()}
        rest = {name: getattr(episode, name)[1:-2] for name in ("actions", "state", "contact")}
        return replace(episode, group=f"renamed {episode.group}", streams=streams, **rest)

    again = stored(ListSource(shards.spec, list(map(recut, shards))), tmp_path / "data").directory
    options = f"ckpt_path={run / CHECKPOINT}", f"data.source={again}", "evaluator=[]"
    before, after = (
        read_report(directory).provenance.split for directory in (run, cli.eval(tmp_path / "eval", *options))
    )
    assert after.held_out_episodes == before.held_out_episodes
