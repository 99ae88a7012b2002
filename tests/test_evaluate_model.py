"""`truejepa.evaluate_model` and its command line, on models that truejepa did not train."""

import copy
import re
import shlex
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from shortcuts import shorten_supervised_check
from support import ROOT, SMALL_SOURCE, build_random_source, read_metrics, read_report, stored
from torch import nn

import truejepa
from truejepa.comparison.analysis import compare
from truejepa.comparison.sides import find_sides
from truejepa.data.splits import SplitRule
from truejepa.errors import ConfigError, DataError, TrueJepaError
from truejepa.evaluation.closed_loop import ClosedLoopEvaluator
from truejepa.evaluation.latents import LatentEvaluator
from truejepa.evaluation.rollout import RolloutEvaluator
from truejepa.export.evidence import export
from truejepa.files import read_document
from truejepa.models.architecture import Architecture
from truejepa.models.checkpoint import Checkpoint
from truejepa.models.world_model import WorldModel
from truejepa.planning.planners import CEM
from truejepa.reporting import run_files

SOURCE = "synthetic-dynamic://swipe-dot?n_episodes=30&steps=16&image_size=16"
PAGE = (ROOT / "docs/evaluate-any-model.md").read_text(encoding="utf-8")


class CentroidEncoder:
    """Reads the dot's position from the red channel, in which the background is 0."""

    def encode(self, streams):
        red = streams["view"][:, :, 0]
        profiles = torch.stack([red.sum(dim=-2), red.sum(dim=-1)], dim=-2)
        return (profiles @ torch.linspace(0, 1, red.shape[-1]) / profiles.sum(dim=-1))[:, :, None]


class CentroidModel(CentroidEncoder):
    """Its predictor is the simulator's own step."""

    def rollout(self, context, actions, steps):
        latents = [context[:, -1]]
        for action in actions.unbind(dim=1):
            latents.append((latents[-1] + 0.12 * action[:, None]).clamp(0, 1))
        return torch.stack(latents[-steps:], dim=1)


class RandomProjection(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 2), *layers)

    def encode(self, streams):
        return self.layers(streams["view"][:, 0])[:, None, None]


def hide_internals(model):
    """Only the public interface of a `WorldModel`, so that it is adapted like any other model."""
    return SimpleNamespace(
        encode=model.encode,
        rollout=model.rollout,
        history=model.history,
        num_frames=model.architecture.num_frames,
    )


@pytest.fixture(autouse=True)
def _skip_figures(request, monkeypatch):
    """Drawing takes most of the time of these evaluations. The how-to's test draws."""
    torch.manual_seed(0)
    if "how_to" not in request.node.name:
        monkeypatch.setattr(run_files, "_build_media", lambda _: run_files.Media([], [], exportable=False))


@pytest.fixture
def evaluate(tmp_path):
    def evaluate_with_defaults(model, **options):
        defaults = {"source": SOURCE, "output_directory": tmp_path / "report", "trained_on": []}
        return truejepa.evaluate_model(model, **defaults | {"control": RandomProjection()} | options)

    return evaluate_with_defaults


@pytest.mark.parametrize("adapt", [lambda model: model, hide_internals], ids=["native", "adapted"])
def test_a_loaded_run_gets_the_figures_of_its_own_report(small_run, tmp_path, adapt):
    model, control = truejepa.load_model(small_run), Checkpoint(small_run).build_untrained_model()
    expected, entries = read_report(small_run), truejepa.load_episodes(SMALL_SOURCE).entries
    trained_on = {entry.id for entry in entries}.difference(expected.provenance.split.held_out_episodes)
    evaluators = [LatentEvaluator(), RolloutEvaluator()]
    is_native = adapt(model) is model
    if is_native:
        planner = CEM.model_validate(
            {k: v for k, v in Checkpoint(small_run).run.config["planner"].items() if k != "_target_"}
        )
        evaluators.append(ClosedLoopEvaluator(planner=planner, episodes=5, steps=4))
    report = truejepa.evaluate_model(
        adapt(model), SMALL_SOURCE, tmp_path, adapt(control), trained_on=trained_on, evaluators=evaluators
    )
    assert report == read_report(tmp_path)
    assert report.provenance.split == expected.provenance.split
    assert report.provenance.controls_sha256 == expected.provenance.controls_sha256
    assert [gate.result for gate in report.verdict.gates] == [gate.result for gate in expected.verdict.gates]
    figures, expected_figures = read_metrics(tmp_path), read_metrics(small_run)
    if is_native:
        assert (figures, report.verdict) == (expected_figures, expected.verdict)
        assert (tmp_path / "samples.csv").read_bytes() == (small_run / "samples.csv").read_bytes()
    assert {("model", "state_rollout_skill"), ("random_encoder", "state_probe_r2")} <= figures.keys()
    # The adapted model encodes in other batch sizes, which changes the rounding.
    for key, (value, _, sample_size) in figures.items():
        assert (value, sample_size) == pytest.approx(expected_figures[key][::2], rel=1e-3, abs=1e-4), key
    comparison = compare(find_sides([small_run, tmp_path]), "state_rollout_error")
    assert {contrast.unpaired for contrast in comparison.comparisons} == {0}
    assert comparison.comparisons[0].delta == pytest.approx(0, abs=1e-4)


def test_clips_references_history_and_stride_reach_an_adapter_as_they_reach_a_world_model(evaluate, tmp_path):
    shards = stored(build_random_source([14] * 10), tmp_path / "data")
    predictor = {"kind": "transformer", "history": 2}
    architecture = Architecture(
        latent_dim=8, depth=1, patch_size=8, num_frames=2, subtract_reference=True, predictor=predictor
    )
    model = WorldModel(shards.spec, architecture)
    nn.init.normal_(model.predictor.change.weight)
    options = {"source": shards.directory, "control": None, "stride": 2}
    native = evaluate(model, output_directory=tmp_path / "native", **options)
    adapted = evaluate(hide_internals(model), batch_size=5, **options)
    assert native.metrics["skill_vs_identity"].value > 1
    for name, record in native.metrics.items():
        assert adapted.metrics[name].value == pytest.approx(record.value, rel=1e-3), name


def test_a_true_model_passes_and_plans(evaluate):
    planning = ClosedLoopEvaluator(planner=CEM(), episodes=10, tolerance=0.1)
    report = evaluate(CentroidModel(), evaluators=[LatentEvaluator(), RolloutEvaluator(), planning])
    assert (report.verdict.status, report.verdict.scope, report.verdict.warnings) == (
        "pass",
        "single_site",
        (),
    )
    assert report.metrics["state_rollout_skill"].value > 0.9
    assert report.metrics["success_rate"].value == 1 > report.controls["random_actions"]["success_rate"].value
    assert (report.training, report.external.name) == (None, "CentroidModel")


def test_a_model_without_rollout_has_the_encoder_scope(evaluate):
    verdict = evaluate(CentroidEncoder()).verdict
    assert (verdict.status, verdict.scope, len(verdict.gates)) == ("pass", "encoder", 3)
    assert "its encoder alone" in verdict.reasons[-1]


def test_a_diverging_rollout_fails(evaluate):
    model = CentroidModel()
    model.rollout = lambda context, actions, steps: context.expand(-1, steps, -1, -1) * torch.nan
    verdict = evaluate(model).verdict
    assert verdict.status == "fail"
    assert "dynamics gate" in " ".join(verdict.reasons)


def test_nothing_passes_without_a_control(evaluate):
    verdict = evaluate(CentroidModel(), control=None).verdict
    assert verdict.status == "fail"
    assert [gate.name for gate in verdict.gates if gate.result != "pass"] == ["state_probe_margin"]
    assert "untrained weights as `control`" in verdict.reasons[0]


def test_unknown_training_episodes_withhold_a_pass_but_not_a_fail(evaluate, tmp_path, capsys):
    verdict = evaluate(CentroidModel(), trained_on=None).verdict
    assert (verdict.status, {gate.result for gate in verdict.gates}) == ("inconclusive", {"pass"})
    header = (tmp_path / "report/report.html").read_text().partition("</header>")[0]
    for first_screen in header, capsys.readouterr().out.partition("state_probe_r2")[0]:
        assert "The training episodes are unknown" in first_screen
    options = {"control": CentroidEncoder(), "trained_on": None, "output_directory": tmp_path / "weak"}
    assert evaluate(RandomProjection(), **options).verdict.status == "fail"
    recommendation = compare(find_sides([tmp_path / "weak", tmp_path / "report"])).recommendation
    assert recommendation.startswith("Review")
    assert "The training episodes are unknown" in recommendation


def test_training_episodes_are_never_scored(evaluate, tmp_path):
    entries = truejepa.load_episodes(SOURCE).entries
    standard = [entries[index].id for index in SplitRule().apply(entries).held_out]
    trained_on = [*standard[:2], *(entry.id for entry in entries[:15] if entry.id not in standard)]
    (tmp_path / "ids.txt").write_text("\n".join(trained_on) + "\n\n")
    report = evaluate(CentroidEncoder(), trained_on=tmp_path / "ids.txt")
    scored = set(report.provenance.split.held_out_episodes)
    assert scored.isdisjoint(trained_on)
    assert scored > set(standard[2:])
    assert len(scored) == len(standard)
    assert report.external.training_episodes == tuple(sorted(trained_on))


def test_the_groups_and_copies_of_training_episodes_are_never_scored(evaluate, tmp_path):
    source = build_random_source([24] * 20, groups=10)
    entries = stored(source, tmp_path / "original").entries
    held_out = SplitRule().apply(entries).held_out
    trained, _, copied, kept = sorted(held_out, key=lambda index: entries[index].group)
    source.items[copied] = replace(source.items[copied], streams=source.items[trained].streams)
    model = SimpleNamespace(encode=lambda streams: streams["values"][:, :, None])
    options = {"source": stored(source, tmp_path / "data").directory, "control": None}
    result = evaluate(model, trained_on=[entries[trained].id], **options).provenance.split
    assert entries[trained].group not in result.held_out_groups
    assert entries[copied].id not in result.held_out_episodes
    assert entries[kept].id in result.held_out_episodes
    with pytest.raises(DataError, match=r"covers every group.*split by episode"):
        evaluate(model, trained_on=[entry.id for entry in entries[:10]], **options)


def test_a_model_in_training_mode_is_evaluated_in_eval_mode_and_left_unchanged(evaluate, tmp_path):
    class CachingAdapter:
        def __init__(self, module):
            self.modules, self.offset = {"encoder": module}, None

        def encode(self, streams):
            self.offset = torch.zeros(2) if self.offset is None else self.offset
            tokens = self.modules["encoder"].encode(streams) + self.offset
            streams["view"].zero_()
            return tokens

    module, control = RandomProjection(nn.BatchNorm1d(2), nn.Dropout(0.5)), CentroidEncoder()
    module.layers[1].eval()
    modes, state = [each.training for each in module.modules()], copy.deepcopy(module.state_dict())
    adapter = CachingAdapter(module)
    rng_state = torch.get_rng_state()
    truejepa.evaluate_model(adapter, SOURCE, tmp_path / "training", control)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert [each.training for each in module.modules()] == modes
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert all(parameter.requires_grad and parameter.grad is None for parameter in module.parameters())
    assert not adapter.offset.is_inference()
    evaluate(module.eval(), control=control)
    assert read_metrics(tmp_path / "training") == read_metrics(tmp_path / "report")


def build_faulty(transform=lambda tokens: tokens, **attributes):
    return SimpleNamespace(encode=lambda streams: transform(CentroidEncoder().encode(streams)), **attributes)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(2, 2), {}, r"model must be an object with a method encode"),
        (CentroidModel, {}, r"its type is type"),
        (build_faulty(lambda tokens: tokens[:, :, 0]), {}, r"shape \(4, 1, 2\), expected \(B, T, N, D\)"),
        (build_faulty(lambda tokens: tokens.transpose(0, 1)), {}, r"shape \(1, 4, 1, 2\)"),
        (build_faulty(lambda tokens: {"emb": tokens}), {}, r"model.encode returned a dict"),
        (build_faulty(lambda tokens: tokens / 0), {}, r"NaN or infinity"),
        (build_faulty(lambda tokens: tokens + torch.rand(2)), {}, r"encode is not deterministic"),
        (build_faulty(lambda tokens: tokens - tokens.mean(dim=0)), {}, r"other frames of the batch"),
        (build_faulty(lambda tokens: tokens.expand(-1, -1, len(tokens), -1)), {"control": None}, r"after"),
        (build_faulty(rollout=lambda context, actions, steps: context), {}, r"expected \(4, 2, 1, 2\)"),
        (build_faulty(rollout=lambda *_: torch.rand(4, 2, 1, 2)), {}, r"rollout is not deterministic"),
        (build_faulty(rollout=print, history=0), {}, r"model.history is 0"),
        (build_faulty(), {"control": build_faulty(lambda tokens: tokens[..., :1])}, r"same architecture"),
        (build_faulty(), {"control": build_faulty(torch.zeros_like)}, r"same tokens for different frames"),
        (build_faulty(), {"trained_on": ["nope", 3]}, r"2 ids in trained_on are not episodes"),
        (build_faulty(), {"trained_on": "no-such-file"}, r"Cannot read trained_on"),
        (build_faulty(), {"trained_on": False}, r"Give a list of episode ids"),
        (build_faulty(), {"stride": 0}, r"stride: Input should be greater than 0"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(evaluate, tmp_path, model, options, message):
    with pytest.raises(TrueJepaError, match=message):
        evaluate(model, **options)
    assert not list(tmp_path.glob("report/*"))


def test_an_exception_in_the_adapter_names_its_inputs_and_restores_the_mode(evaluate):
    model = RandomProjection()
    model.encode = lambda streams: streams["pixels"]
    with pytest.raises(KeyError, match=r"model.encode\({'view': \(4, 1, 3, 16, 16\)}\)"):
        evaluate(model)
    assert model.training


def test_only_a_report_of_the_same_weights_and_data_is_replaced(evaluate, small_run, tmp_path):
    model, directory = RandomProjection(), tmp_path / "report"
    evaluate(model, control=None, evaluators=[])
    assert "random_encoder" in evaluate(model, control=CentroidEncoder()).controls
    contents = (directory / "report.json").read_bytes(), (small_run / "report.json").read_bytes()
    for other, options in [
        (RandomProjection(), {}),
        (model, {"source": SMALL_SOURCE}),
        (model, {"output_directory": small_run}),
        (model, {"output_directory": tmp_path}),
    ]:
        with pytest.raises(ConfigError, match="already holds"):
            evaluate(other, **options)
    assert contents == ((directory / "report.json").read_bytes(), (small_run / "report.json").read_bytes())
    with pytest.raises(TrueJepaError, match="no checkpoint"):
        export(directory, tmp_path / "bundle", None, onnx=False, page=False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+model._target_=nowhere.Model", f"data.source={SOURCE}"], "under model"),
        (["+model._target_=torch.nn.Identity"], "data.source=DATA"),
        (["+model.size=56", f"data.source={SOURCE}"], "+model._target_="),
        (["+model._target_=torch.nn.Identity", "ckpt_path=run"], "Remove one"),
        (["+model._target_=torch.nn.Identity", f"data.source={SOURCE}", "+data.split.by=day"], "split.by"),
        (["ckpt_path=run", "trained_on=[]"], "trained_on applies to an adapter only"),
    ],
)
def test_the_command_line_refuses_bad_settings(cli, run_expecting_error, tmp_path, overrides, message):
    assert message in run_expecting_error(cli.eval, tmp_path / "report", *overrides)


def test_a_config_of_the_user_names_the_adapter(cli, tmp_path):
    (tmp_path / "mine/adapter").mkdir(parents=True)
    (tmp_path / "mine/adapter/centroid.yaml").write_text(
        "# @package _global_\n"
        f"model: {{_target_: {__name__}.CentroidModel}}\n"
        f"control: {{_target_: {__name__}.RandomProjection}}\n"
        "trained_on: []\n"
    )
    overrides = ["+adapter=centroid", f"data.source={SOURCE}", "evaluator=[latents,rollout]", "seed=3"]
    overrides += ["data.stride=2", "+data.split.held_out=0.3"]
    directory = cli.eval(tmp_path / "report", "--config-dir", str(tmp_path / "mine"), *overrides)
    report = read_report(directory)
    assert (report.provenance.seed, len(report.provenance.split.held_out_episodes)) == (3, 9)
    assert (report.verdict.scope, report.external.training_episodes) == ("single_site", ())
    assert read_document(directory / "config.yaml")["data"]["window"] == {"stride": 2}


class TinyVit(nn.Module):
    """Stands in for a model of the transformers package."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 4, 14, stride=14)

    def forward(self, pixels):
        return SimpleNamespace(last_hidden_state=self.patches(pixels).flatten(2).mT.tanh())


class TrueLeWM(nn.Module):
    """The interface of stable-worldmodel's LeWM, with the simulator's own state and step."""

    predictor = SimpleNamespace(num_frames=3)

    def encode(self, info):
        return {"emb": CentroidEncoder().encode({"view": 0.25 * info["pixels"] + 0.5})[:, :, 0]}

    def action_encoder(self, actions):
        return 0.12 * (2 * actions + 1)

    def predict(self, latents, actions):
        assert latents.shape[1] <= self.predictor.num_frames
        return (latents + actions).clamp(0, 1)


def test_the_how_to(cli, evaluate, tmp_path, monkeypatch):
    def load_pretrained(name):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            return TinyVit()

    transformers = SimpleNamespace(
        AutoConfig=SimpleNamespace(from_pretrained=str),
        AutoModel=SimpleNamespace(from_pretrained=load_pretrained, from_config=lambda config: TinyVit()),
    )
    monkeypatch.setitem(sys.modules, "transformers", transformers)
    # As `cli.eval` does, whose verdict must equal that of the Python call.
    shorten_supervised_check(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    page = re.sub(r"synthetic-dynamic://[^\"']+", SOURCE, PAGE)
    for name, code in re.findall(r"`(\w+\.py)`:\n\n```python\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code, encoding="utf-8")
    exec(re.search(r"```python\n(import truejepa.*?)```", page, re.DOTALL)[1], {})
    command = shlex.split(re.search(r"```sh\ntruejepa eval (.*?)```", page, re.DOTALL)[1].replace("\\\n", ""))
    directory = cli.eval(tmp_path / "dinov2_cli", *command[:-1])
    assert read_report(directory).verdict == read_report(tmp_path / "dinov2").verdict
    assert read_report(directory).verdict.scope == "encoder"
    assert read_report(directory).metrics["success_rate"].notes == "The model has no predictor."
    assert read_metrics(tmp_path / "dinov2").items() <= read_metrics(directory).items()

    from lewm_adapter import LeWMAdapter

    report = evaluate(LeWMAdapter(TrueLeWM(), [0.5] * 3, [0.25] * 3, [1.0, 1.0], [2.0, 2.0]))
    assert report.verdict.status == "pass"
    assert report.metrics["state_rollout_skill"].value > 0.9
