import os
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from fault_injection import FaultController
from processes import ForkedCommand
from shortcuts import render_figures
from support import (
    CHECKPOINT,
    QUICK_EVALUATION,
    ROOT,
    SMALL_FEDERATION,
    SMALL_ROUNDS,
    SMALL_RUN,
    SMALL_SITES,
    SMALL_SOURCE,
    SMALL_TOUCH,
    ListSource,
    assert_same_weights,
    read_metrics,
    read_report,
    read_weights,
    stored,
    wait_until,
)
from typer.testing import CliRunner

import truejepa
from truejepa.cli.main import app
from truejepa.losses.anchor import AnchorLoss
from truejepa.losses.base import LossTerm
from truejepa.models.checkpoint import Checkpoint, hash_weights
from truejepa.protocols.federated import participant
from truejepa.protocols.federated.boundary import deserialize_update
from truejepa.report import NOT_PRIVATE
from truejepa.training.module import WorldModelModule

MODEL_ALONE = "protocol.controls=[]", "protocol.noise.levels=[]"
PLAIN = "protocol.anchor.weight=0", "protocol.pin_heads=false", "protocol.outer={lr:1,momentum:0}"


@pytest.fixture(scope="module")
def federate(cli):
    return lambda directory, *overrides: cli.train(directory, *SMALL_FEDERATION, *overrides)


@pytest.fixture
def train(federate):
    """Without the evaluation, which takes longer than these runs."""

    def unevaluated(directory, *overrides):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("truejepa.cli.train.evaluate_and_write_results", lambda *_, **__: None)
            return federate(directory, *overrides)

    return unevaluated


@pytest.fixture(scope="module")
@render_figures()
def run(federate, tmp_path_factory):
    return federate(tmp_path_factory.mktemp("federated") / "run")


def states_of(directory):
    """Of every method, by name."""
    return {
        "model": read_weights(directory),
        **Checkpoint(directory / CHECKPOINT).contents["truejepa"]["rivals"],
    }


def assert_equal(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def rounds_of(directory):
    return [
        {name: value for name, value in done.to_log_metrics().items() if not name.endswith("seconds")}
        for done in Checkpoint(directory / CHECKPOINT).federation.rounds
    ]


def copy_of(source, directory, change=lambda episode: episode, **spec):
    episodes = truejepa.load_episodes(source)
    return stored(
        ListSource(episodes.spec.model_copy(update=spec), list(map(change, episodes))), directory
    ).directory


def test_sites_see_the_same_episodes_through_their_own_cameras():
    query = "n_episodes=6&steps=3&image_size=16&distractors=2"
    plain = truejepa.load_episodes(f"synthetic-dynamic://swipe-dot?{query}")
    sites = truejepa.load_episodes(f"synthetic-dynamic://swipe-dot-sites?{query}&sites=3&hues=360&mounts=2")
    for index, (world, seen) in enumerate(zip(plain, sites, strict=True)):
        # A third of the circle of hues moves each colour to the next channel.
        expected = np.roll(world.streams["view"], index % 3, axis=1)
        expected = expected.swapaxes(2, 3)[:, :, ::-1] if index % 3 == 1 else expected
        np.testing.assert_equal(
            (seen.streams["view"], seen.state, seen.actions), (expected, world.state, world.actions)
        )
        assert seen.group == f"site_{index % 3}"


def test_the_report_has_every_control_and_every_round(run):
    report = read_report(run)
    federation, methods = report.federation, report.breakdowns["method"]
    assert (report.verdict.scope, report.verdict.reasons[-1]) == ("full", NOT_PRIVATE)
    r2 = {
        name: records["state_probe_r2"].value
        for name, records in report.controls.items()
        if name not in ("random_actions", "shuffled_actions")
    }
    assert r2["local_only"] == max(
        methods[f"local_only_{i}"].metrics["state_probe_r2"].value for i in range(3)
    )
    strongest = max(r2[name] for name in ("random_encoder", "naive_fedavg", "local_only"))
    assert report.metrics["state_probe_margin"].value == report.metrics["state_probe_r2"].value - strongest
    assert (
        report.controls["configured_noise"]["state_probe_margin"].value == r2["configured_noise"] - strongest
    )
    for name in (
        "val/state_probe_r2",
        "val/latent_std_mean",
        "val/latent_rms",
        "frame_drift_deg",
        "bytes_sent",
    ):
        for method in "model", "noise_1.1", "naive_fedavg":
            assert list(federation.get_series(method, name)) == [1, 2, 3]
    assert report.metrics["frame_drift_deg"].value == federation.get_series("model", "frame_drift_deg")[3] > 0
    assert 1.05 < federation.compute_min_noise_ratio("noise_1.1") < 1.15
    checkpoint = Checkpoint(run)
    for name in checkpoint.rivals:
        assert report.provenance.controls_sha256[name] == hash_weights(checkpoint.build_baseline_model(name))
    # Each participant reads 8 windows of 3 frames a step, and 4 landmarks after the first round.
    assert (report.training.steps, report.training.frames) == (12, 3 * (12 * 24 + 8 * 4))
    assert "Round by round" in (page := (run / "report.html").read_text())
    assert "Configured noise" in page


def test_each_participant_trains_on_its_own_episodes_and_only_the_boundary_speaks(
    federate, tmp_path, monkeypatch
):
    batches, sent = [], []
    step, release = WorldModelModule.training_step, participant.serialize_update

    def spy(module, batch, index):
        episodes = module.trainer.datamodule.train.episodes[batch.episode]
        batches.append((episodes.tolist(), batch.frame.tolist()))
        assert batch.state is None
        return step(module, batch, index)

    monkeypatch.setattr(WorldModelModule, "training_step", spy)
    monkeypatch.setattr(
        participant, "serialize_update", lambda *given: sent.append(release(*given)) or sent[-1]
    )
    report = read_report(federate(tmp_path, "protocol.rounds=1"))
    # Five methods, three participants, twelve steps.
    model, noised, fedavg, alone, central = (batches[first : first + 36] for first in range(0, 180, 36))
    assert len(batches) == 180
    assert model == noised == fedavg == alone
    for site in range(3):
        assert {index % 3 for episodes, _ in model[12 * site :][:12] for index in episodes} == {site}
    met = {f"episode_{index:06d}" for episodes, _ in batches for index in episodes}
    assert met.isdisjoint(report.provenance.split.held_out_episodes)
    assert {index % 3 for episodes, _ in central for index in episodes} == {0, 1, 2}
    assert report.federation.get_series("model", "bytes_sent") == {1: sum(map(len, sent[:3]))}

    # After one round, plain averaging is the mean of the models that the participants train alone.
    states, windows = states_of(tmp_path), [deserialize_update(message)[1]["votes"] for message in sent[:3]]
    for name, averaged in states["naive_fedavg"].items():
        own = [states[f"local_only_{index}"][name] for index in range(3)]
        np.testing.assert_allclose(averaged, np.average(own, axis=0, weights=windows), atol=1e-6, rtol=1e-6)


def test_with_its_parts_off_the_method_is_naive_fedavg(federate, run, tmp_path):
    assert_equal(read_weights(federate(tmp_path, *MODEL_ALONE, *PLAIN)), states_of(run)["naive_fedavg"])
    assert "lacks" in read_report(tmp_path).verdict.reasons[0]


def test_a_controls_rate_is_its_own(train, run, tmp_path):
    halved = "protocol.rates.naive_fedavg=2", "optimizer.lr=1e-3", "optimizer.muon_lr=0.015"
    states = states_of(train(tmp_path, *MODEL_ALONE, "protocol.controls=[naive_fedavg]", *halved))
    assert_equal(states["naive_fedavg"], states_of(run)["naive_fedavg"])


def test_only_the_anchored_method_pins_the_heads(train, run, tmp_path):
    head = "objective.terms.inverse_dynamics.head.0.weight"
    barely = read_weights(train(tmp_path, *MODEL_ALONE, *PLAIN, "optimizer.lr=1e-30", "optimizer.muon_lr=0"))
    assert_equal(states_of(run)["model"][head], barely[head])
    assert not torch.equal(states_of(run)["naive_fedavg"][head], barely[head])


@pytest.mark.parametrize(("targets", "at_rest"), [("current", [0, 4, 8]), ("initial", [0])])
def test_the_anchor_holds_to_the_shared_model(train, tmp_path, monkeypatch, targets, at_rest):
    losses, forward = [], AnchorLoss.forward
    monkeypatch.setattr(AnchorLoss, "forward", lambda *given: losses.append(forward(*given)) or losses[-1])
    anchor = f"protocol.anchor.targets={targets}", "protocol.anchor.first_round=1"
    train(tmp_path, *MODEL_ALONE, *anchor, "trainer.precision=32-true")
    by_participant = torch.tensor([loss.item() for loss in losses]).view(3, 3, 4).transpose(0, 1).flatten(1)
    for own in by_participant:
        assert (own < 1e-10).nonzero().flatten().tolist() == at_rest


def test_a_strong_anchor_lessens_drift(train, tmp_path):
    free, held = (
        Checkpoint(
            train(tmp_path / str(w), *MODEL_ALONE, f"protocol.anchor.weight={w}", "trainer.max_steps=45")
        )
        for w in (0, 100)
    )
    drifts = [run.federation.get_series("model", "frame_drift_deg") for run in (free, held)]
    assert drifts[0][1] == drifts[1][1]
    assert drifts[1][2] < drifts[0][2] / 2


def test_true_state_and_the_other_sites_data_stay_out_of_training(federate, run, tmp_path):
    def altered(episode):
        view = episode.streams["view"] if episode.group == "site_0" else 255 - episode.streams["view"]
        return replace(episode, state=None, streams={"view": view})

    data = copy_of(SMALL_SITES, tmp_path / "data", altered, state_axes=())
    probe = copy_of(read_report(run).federation.probe_source, tmp_path / "probe", exportable=True)
    given = f"data.source={data}", f"protocol.probe.source={probe}", "protocol.controls=[local_only]"
    other = federate(tmp_path / "run", *MODEL_ALONE, *given)
    assert_equal(states_of(other)["local_only_0"], states_of(run)["local_only_0"])
    assert read_report(other).federation.probe_sha256 == read_report(run).federation.probe_sha256
    assert read_report(other).verdict.status == "inconclusive"


def test_a_stopped_run_resumes_at_its_round(cli, train, run_expecting_error, run, tmp_path, monkeypatch):
    step = WorldModelModule.training_step

    def interrupted(module, *given):
        if module.step == 9 and module.segment.total_steps == 12:
            signal.raise_signal(signal.SIGTERM)
        return step(module, *given)

    with monkeypatch.context() as patch:
        patch.setattr(WorldModelModule, "training_step", interrupted)
        assert "Stopped by SIGTERM in round 3" in run_expecting_error(train, tmp_path / "run")
    unfinished = cli.eval(tmp_path / "eval", f"ckpt_path={tmp_path / 'run'}", "evaluator=[]")
    assert "it has 2 of 3 rounds" in " ".join(read_report(unfinished).verdict.reasons)
    assert "rounds was 3" in run_expecting_error(train, tmp_path / "run", "protocol.rounds=4")
    assert "longer" not in run_expecting_error(train, tmp_path / "run", "trainer.max_steps=24")
    other_probe = f"protocol.probe.source={SMALL_SITES}&seed=5"
    assert "another probe" in run_expecting_error(train, tmp_path / "run", other_probe)
    assert "different run" in run_expecting_error(cli.train, tmp_path / "run")

    train(tmp_path / "run")
    assert_equal(states_of(tmp_path / "run"), states_of(run))
    assert rounds_of(tmp_path / "run") == rounds_of(run)
    assert_same_weights(train(tmp_path / "copy", f"ckpt_path={run}"), run)


def test_a_bundle_holds_the_controls_and_gives_the_verdict_again(cli, run, tmp_path):
    for command in ["export", run, tmp_path / "bundle"], ["inspect", tmp_path / "bundle"]:
        result = CliRunner().invoke(app, list(map(str, command)))
        assert result.exit_code == 0
    assert NOT_PRIVATE in result.output
    again = cli.eval(tmp_path / "again", f"ckpt_path={tmp_path / 'bundle'}", *QUICK_EVALUATION)
    assert read_metrics(again) == read_metrics(run)
    for part in "provenance", "federation", "verdict":
        assert getattr(read_report(again), part) == getattr(read_report(run), part)
    card = (tmp_path / "bundle/README.md").read_text()
    assert NOT_PRIVATE in card
    assert "| naive_fedavg |" in card
    public = truejepa.load_episodes(read_report(run).federation.probe_source)
    mean_frame = np.concatenate([episode.streams["view"][:-1] for episode in public]).mean(axis=0)
    checkpoint = Checkpoint(tmp_path / "bundle")
    for model in (
        checkpoint.build_model(),
        checkpoint.build_untrained_model(),
        *map(checkpoint.build_baseline_model, checkpoint.rivals),
    ):
        np.testing.assert_allclose(model.encoder.by_stream["view"].standardize.mean, mean_frame, rtol=1e-5)


def test_sessions_of_touch_take_part(cli, tmp_path):
    federated = "protocol=federated", *SMALL_ROUNDS, "protocol.rounds=2", "protocol.participants=2"
    report = read_report(cli.train(tmp_path, *SMALL_TOUCH, *federated, "trainer.max_steps=4"))
    groups = [group for site in report.federation.participants for group in site.groups]
    assert len(groups) == len(set(groups) - set(report.provenance.split.held_out_groups)) == 3
    for control in "naive_fedavg", "local_only", "central", "configured_noise", "persistence":
        theirs, ours = report.controls[control]["contact_mse"], report.metrics["contact_mse"]
        assert theirs.sample_size == ours.sample_size > 0
        assert theirs.value != ours.value
    excess, theirs = (report.controls["local_only"][name] for name in ("contact_mse_excess", "contact_mse"))
    assert excess.value == pytest.approx(theirs.value - ours.value)
    assert np.ptp(excess.confidence_interval) < np.ptp(theirs.confidence_interval) / 2


def test_noise_that_does_not_outweigh_the_updates_is_not_judged(federate, tmp_path):
    levels = "protocol.noise={clip:0.01,levels:[3,0.5,1.2]}"
    report = read_report(federate(tmp_path, *MODEL_ALONE, levels, "protocol.rounds=1"))
    ratios = [report.federation.compute_min_noise_ratio(name) for name in report.federation.noise_levels]
    assert ratios == pytest.approx([0.5, 1.2, 3], rel=0.05)
    hashes = report.provenance.controls_sha256
    assert hashes["configured_noise"] == hashes["noise_1.2"] != hashes["noise_0.5"]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("protocol.probe.landmarks=15", "cannot pin 16 dimensions"),
        ("protocol.rounds=13", "too few for protocol.rounds=13"),
        ("protocol.rounds=0", "Bad setting under protocol: rounds"),
        ("protocol.controls=[fedprox]", "naive_fedavg"),
        ("+protocol.anchor.wieght=1", "anchor.wieght"),
        ("protocol.participants=4", "4 participants need a group each"),
        (f"data.source={SMALL_SOURCE}", "2 participants need a group each"),
        (f"protocol.probe.source={SMALL_SITES}", "shows the footage of episode_000000"),
        ("protocol.probe.source=synthetic-dynamic://swipe-dot?seed=1", "has view 3×48×48"),
        (
            "protocol.probe.source=synthetic-dynamic://swipe-dot?seed=1&steps=2&n_episodes=2&image_size=16",
            "needs 24 frames",
        ),
        (f"protocol.probe.sha256='{'0' * 64}'", "not protocol.probe.sha256"),
        ("protocol.outer.lr=1e30", "model became non-finite in averaging"),
        ("protocol.noise.levels=[1e30]", "noise_1e+30 became non-finite"),
        ("protocol.rates.central=1e30", "protocol.rates.central"),
        ("optimizer.lr=1e30", "In this round of model, on site_0"),
    ],
)
def test_bad_settings_are_refused_and_leave_no_checkpoint(
    federate, run_expecting_error, tmp_path, override, expected
):
    assert expected in run_expecting_error(federate, tmp_path, override)
    assert not (tmp_path / CHECKPOINT).exists()


def test_nothing_that_the_probe_shows_counts_as_unseen(cli, train, run_expecting_error, tmp_path):
    source = SMALL_SITES.replace("sites=3", "sites=6")
    given = f"data.source={source}", "data.split.by=group", "protocol.rounds=1"
    first = Checkpoint(train(tmp_path / "first", *MODEL_ALONE, *given))
    probe, met = first.federation.probe_source, first.run.seen.groups
    assert len(met) == 4

    def darkened_unless_met(episode):
        return (
            episode
            if episode.group in met
            else replace(episode, streams={"view": episode.streams["view"] // 2})
        )

    other = copy_of(probe, tmp_path / "probe", darkened_unless_met, exportable=True)
    second = train(tmp_path / "second", *MODEL_ALONE, *given, f"protocol.probe.source={other}")
    assert_same_weights(second, tmp_path / "first")

    by_episode = train(tmp_path / "third", *MODEL_ALONE, "protocol.rounds=1")
    on_probe = f"ckpt_path={by_episode}", f"data.source={Checkpoint(by_episode).federation.probe_source}"
    assert "No episode is left to score" in run_expecting_error(cli.eval, tmp_path / "eval", *on_probe)


class Remembering(LossTerm):
    def setup(self, model):
        self.register_buffer("mean", torch.zeros(model.architecture.latent_dim))

    def forward(self, outputs, batch):
        self.mean.lerp_(outputs.pooled.detach().float().mean(dim=(0, 1)), 0.5)
        return (outputs.pooled - self.mean).square().mean()


def test_a_terms_running_statistics_stay_with_their_participant(train, tmp_path):
    term = "+loss.memory_loss_weight=1", f"+loss.memory._target_={__name__}.Remembering"
    alone = train(tmp_path / "alone", *MODEL_ALONE, *term)
    assert_same_weights(alone, train(tmp_path / "beside", *MODEL_ALONE, *term, "protocol.controls=[central]"))


def test_balanced_groups_count_alike_in_the_mean(train, tmp_path):
    plain = *MODEL_ALONE, *PLAIN, "protocol.rounds=1", "protocol.controls=[local_only]"
    states = states_of(train(tmp_path, *plain, "data.balance_groups=true"))
    assert len({site.windows for site in Checkpoint(tmp_path).federation.participants}) > 1
    for name, averaged in states.pop("model").items():
        torch.testing.assert_close(averaged, sum(own[name] for own in states.values()) / 3)


def test_its_settings_are_refused_under_central_training(cli, run_expecting_error, tmp_path):
    assert "Add protocol=federated" in run_expecting_error(cli.train, tmp_path, "+protocol.rounds=3")


def test_resident_recordings_never_serve_as_the_probe(federate, run_expecting_error, tmp_path):
    data, other = (
        copy_of(SMALL_SITES, tmp_path / "data"),
        copy_of(f"{SMALL_SITES}&seed=5", tmp_path / "other"),
    )
    assert "protocol.probe.source=DIRECTORY" in run_expecting_error(
        federate, tmp_path / "run", f"data.source={data}"
    )
    assert "is resident data" in run_expecting_error(
        federate, tmp_path / "run", f"protocol.probe.source={other}"
    )


@pytest.mark.slow
def test_ranks_give_the_same_bits_through_a_stop_and_a_kill(federate, tmp_path):
    remote, directory = FaultController(tmp_path, "slowly"), tmp_path / "ranks"
    overrides = *remote.overrides, "protocol.controls=[local_only,central]"
    command = *SMALL_RUN, *SMALL_FEDERATION, *overrides, "trainer.devices=2", f"hydra.run.dir={directory}"
    job = ForkedCommand(*command)
    wait_until(lambda: len(set(remote.steps())) == 2)
    job.terminate()
    code, output = job.wait(timeout=120)
    assert (code, "Traceback" in output) == (1, False)
    assert "Stopped by SIGTERM in round 1" in output

    remote.release()
    job = ForkedCommand(*command)
    wait_until((directory / CHECKPOINT).exists)
    job.kill()
    assert len(Checkpoint(directory).federation.rounds) < 3
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([*torchrun, ROOT / "train.py", *command], check=True, timeout=300, env=environment)

    alone = federate(tmp_path / "alone", *overrides)
    assert_equal(states_of(directory), states_of(alone))
    assert rounds_of(directory) == rounds_of(alone)
    assert read_report(directory).training.ranks == 2
