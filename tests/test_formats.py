"""What a release has stored must open in every later one. The files in `formats/` are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_envs  # noqa: F401 (registers the env of v4)
from support import read_report

import truejepa
from truejepa import bundle
from truejepa.cli.sweeps.sweep_index import SweepIndex
from truejepa.comparison.analysis import compare
from truejepa.comparison.schema import Comparison
from truejepa.comparison.sides import find_sides
from truejepa.data.device_loading import ResidentFrames
from truejepa.models.checkpoint import Checkpoint
from truejepa.protocols.benchmark.study import StudyResult, Trials
from truejepa.reporting.canvas import Media
from truejepa.reporting.comparison_figures import find_shared_rollouts
from truejepa.reporting.run_files import render_report_page
from truejepa.reporting.terminal import print_report

FORMATS = Path(__file__).with_name("formats")
VERSIONS = sorted(FORMATS.glob("v*"))


@pytest.fixture(params=VERSIONS, ids=lambda directory: directory.name)
def stored(request):
    return request.param


def test_a_uri_still_means_the_stored_episodes(stored):
    provenance = read_report(stored).provenance
    old, new = truejepa.load_episodes(stored / "shards"), truejepa.load_episodes(provenance.source)
    assert old.sha256 == new.sha256 == provenance.data_sha256
    np.testing.assert_equal(list(map(vars, old)), list(map(vars, new)))


def test_stored_compressed_shards_keep_their_frames_breaks_and_findings():
    shards = truejepa.load_episodes(FORMATS / "shards-v4")
    milliseconds = shards[0].streams["view"][:, :2, 0, 0] @ np.array([256, 1])
    assert milliseconds.tolist() == [0, 100, 200, 300, 500, 600, 700, 800, 900]
    assert (shards[0].breaks, shards.manifest.codec.name) == ((4,), "zstd")
    assert [(finding.kind, finding.episodes) for finding in shards.manifest.findings] == [
        ("gap", ("recordings",))
    ]


def test_estimated_references_can_be_copied_to_a_device(tmp_path):
    directory = shutil.copytree(VERSIONS[0] / "shards", tmp_path / "shards")
    manifest = directory / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"camera"', '"tactile"'))
    shards = truejepa.load_episodes(directory)
    reference = ResidentFrames(shards, torch.device("cpu")).read("references/view", np.array([1]))
    np.testing.assert_array_equal(reference[0], shards[1].references["view"])


def test_a_run_of_the_first_version_trains_on(cli, tmp_path):
    stored = VERSIONS[0]
    config = Checkpoint(stored / "last.ckpt").run.config
    recipe = [
        f"model.{key}={config['model'][key]}" for key in ("latent_dim", "depth", "num_heads", "patch_size")
    ]
    recipe += ["optimizer.lr=0.01", "loss.inverse_dynamics.hidden_dim=8", "trainer.max_steps=45"]
    given = f"ckpt_path={stored}/last.ckpt", f"data.source={stored}/shards"
    assert read_report(cli.train_full(tmp_path, *given, *recipe, "evaluator=[]")).training.steps == 45


def test_a_stored_checkpoint_still_gives_its_stored_report(cli, stored, tmp_path):
    again = cli.eval(
        tmp_path,
        f"ckpt_path={stored}/last.ckpt",
        f"data.source={stored}/shards",
        "evaluator=[latents,rollout,contact]",
    )
    old, new = read_report(stored), read_report(again)
    # All of these runs have too few episodes for a pass or a fail, which versions 1 to 4 still gave.
    assert (new.training, new.verdict.status) == (old.training, "inconclusive")
    assert new.federation == old.federation
    assert new.provenance.controls_sha256 == old.provenance.controls_sha256
    for name in old.metrics.keys() - (old.benchmark.metrics if old.benchmark else ()):
        value = old.metrics[name].value
        # Older reports give the miss penalty as the timing of a model that foresees no onset.
        if name in ("onset_error_ms", "onset_median_steps") and not old.metrics["onset_recall"].value:
            value = None
        assert new.metrics[name].value == (value and pytest.approx(value, abs=1e-3, rel=1e-4))


@pytest.mark.parametrize("stored", [*VERSIONS, FORMATS / "report-v5"], ids=lambda directory: directory.name)
def test_a_stored_report_keeps_its_verdict(stored, capsys):
    report, fields = read_report(stored), json.loads((stored / "report.json").read_text())
    assert report.verdict.model_dump(mode="json", exclude_unset=True) == fields["verdict"]
    assert bool(report.verdict.gates) == (report.schema_version >= 5)
    print_report(report)
    page = render_report_page(report, Media([], [], exportable=False))
    for text in capsys.readouterr().out, page:
        assert f"Verdict: {fields['verdict']['status']}" in text
        assert "state_probe_r2" in text


def test_a_stored_benchmark_opens_whole():
    stored = FORMATS / "v4"
    report, trials = read_report(stored), Trials([StudyResult.read(stored / "study.json")])
    assert (report.benchmark.metrics, len(report.benchmark.tests)) == (("performance_score",), 1)
    assert report.breakdowns["task"]["corridor"].metrics["return"].sample_size == 8
    assert trials["model", "corridor", "return"].shape == (1, 4)
    assert any(episode.terminated for episode in truejepa.load_episodes(stored / "shards"))


@pytest.mark.parametrize("stored", sorted(FORMATS.glob("bundle-v*")), ids=lambda directory: directory.name)
def test_a_stored_bundle_verifies_and_gives_its_report(cli, stored, tmp_path):
    assert bundle.verify_checksums(stored) in (stored / bundle.SUMS).read_text()
    again = read_report(cli.eval(tmp_path, f"ckpt_path={stored}", "evaluator=[latents]"))
    assert again.provenance.controls_sha256 == read_report(stored).provenance.controls_sha256
    for name, record in again.metrics.items():
        assert record.value == pytest.approx(read_report(stored).metrics[name].value, abs=1e-3, rel=1e-3)


def test_a_stored_sweep_and_its_comparison_open_whole():
    stored = FORMATS / "sweep-v1"
    old, new = Comparison.read(stored / "comparison.json"), compare(find_sides([stored]))
    assert (new.baseline, [c.delta for c in new.comparisons]) == (
        old.baseline,
        pytest.approx([c.delta for c in old.comparisons]),
    )
    assert [kept.arrays["paths"].shape for kept in find_shared_rollouts(new).values()] == [(3, 3, 2)] * 2
    assert len(SweepIndex(stored).entries) == 2
