import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from playwright.sync_api import sync_playwright
from support import (
    CHECKPOINT,
    QUICK_EVALUATION,
    SMALL_SOURCE,
    SMALL_TOUCH,
    ListSource,
    build_random_source,
    flip_byte,
    read_metrics,
    read_report,
    stored,
)
from typer.testing import CliRunner

import truejepa
from truejepa import bundle
from truejepa.cli.main import app
from truejepa.envs.swipe_dot import SwipeDotWorld
from truejepa.errors import DataError
from truejepa.export.browser import RUNTIME_VERSION
from truejepa.files import get_cache_directory
from truejepa.models.image_means import get_image_means

# Before the tests get a cache of their own.
RUNTIME = get_cache_directory() / f"onnxruntime-web-{RUNTIME_VERSION}.tgz"


def command(*arguments, fails=False):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == fails, result.output or result.exception
    assert isinstance(result.exception, SystemExit | None)
    return result.output


@pytest.fixture(scope="module")
def exported(small_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "bundle"
    output = command("export", small_run, directory)
    assert (
        output.split()[-1] == command("inspect", directory).split()[-1] == bundle.verify_checksums(directory)
    )
    return directory


def test_a_bundle_gives_the_runs_figures_and_hashes_again(
    cli, run_expecting_error, small_run, exported, tmp_path
):
    again = cli.eval(tmp_path / "again", f"ckpt_path={exported}", *QUICK_EVALUATION)
    assert read_metrics(again) == read_metrics(small_run)
    assert read_report(again).provenance == read_report(small_run).provenance
    assert "no optimiser state" in run_expecting_error(cli.train, tmp_path / "run", f"ckpt_path={exported}")
    assert "exactly the baseline's values" in command("compare", small_run, exported, "--out", tmp_path)


def test_one_changed_byte_names_its_file_and_no_other(exported, tmp_path):
    directory, rng = shutil.copytree(exported, tmp_path / "copy"), np.random.default_rng(0)
    names = [path.name for path in directory.iterdir()]
    for path in directory.iterdir():
        size = path.stat().st_size
        for position in range(size) if path.name == bundle.SUMS else (0, rng.integers(size), size - 1):
            flip_byte(path, position)
            with pytest.raises(DataError) as error:
                bundle.verify_checksums(directory)
            assert [name for name in names if name in str(error.value)] == [path.name]
            flip_byte(path, position)
    subprocess.run(["sha256sum", "--check", "--strict", "--quiet", bundle.SUMS], cwd=directory, check=True)
    (directory / "samples.csv").rename(directory / "other.csv")
    assert "samples.csv is missing; other.csv was added" in command("inspect", directory, fails=True)
    with pytest.raises(DataError, match="does not match"):
        truejepa.load_model(directory)


def test_the_card_has_the_hierarchy_and_the_limits(exported):
    card, report = (exported / "README.md").read_text(), read_report(exported)
    order = "Gate.*state_probe_r2.*random_encoder.*Diagnostics.*latent_rms.*Supporting.*success_rate.*Limits"
    assert re.search(order + ".*one checkpoint.*toy simulator", card, re.DOTALL)
    assert card.partition("\n")[0].endswith(report.verdict.status)
    assert all(
        digest in card for digest in (report.provenance.data_sha256, report.provenance.checkpoint_sha256)
    )


def test_a_bundle_holds_no_resident_data(small_run, exported):
    content = b"".join(path.read_bytes() for path in exported.iterdir())
    for episode in truejepa.load_episodes(SMALL_SOURCE):
        for array in *episode.streams["view"][:3], episode.actions[1], episode.state[1]:
            assert array.tobytes() not in content
        assert f"{episode.state[0, 0]:.9f}"[:-1].encode() not in content
    page = (exported / "report.html").read_text()
    assert re.findall('<img alt="(.*?)"', page) == ["Learning curves"]
    assert "Held-out data" in (small_run / "report.html").read_text()


def test_a_shared_reference_stays_behind_and_the_card_tells_other_data(cli, tmp_path):
    sources = build_random_source([20] * 8), build_random_source([20] * 8, seed=1)
    references = sources[0].items[0].references
    for name, source in zip("ab", sources, strict=True):
        stored(
            ListSource(source.spec, [replace(e, references=references) for e in source.items]),
            tmp_path / name,
        )
    scaling = "model.subtract_reference=true", "model.white_balance=true"
    run = cli.train(tmp_path / "run", f"data.source={tmp_path}/a", *scaling)
    scored = cli.eval(tmp_path / "scored", f"ckpt_path={run}", f"data.source={tmp_path}/b")
    command("export", scored, directory := tmp_path / "bundle", "--checkpoint", run)
    image = references["tactile_left"].astype(np.float32).tobytes()
    assert image in (run / CHECKPOINT).read_bytes()
    assert not any(image in path.read_bytes() for path in directory.iterdir())
    card = (directory / "README.md").read_text()
    assert re.search("of other data.*data.training_source.*trained on .*scored on", card, re.DOTALL)

    (directory / "notes.txt").touch()
    # Only references are withheld from this model, so it runs without the training data.
    again = cli.eval(tmp_path / "again", f"ckpt_path={directory}", f"data.source={tmp_path}/b")
    assert read_metrics(again) == read_metrics(scored)
    streams = {name: torch.tensor(frames[None]) for name, frames in sources[0].items[0].streams.items()}
    with pytest.raises(DataError, match="Pass `references`"):
        truejepa.load_model(directory).encode(streams)
    torch.testing.assert_close(
        truejepa.load_model(directory, tmp_path / "a").encode(streams),
        truejepa.load_model(run).encode(streams),
    )


def test_an_exportable_sources_page_goes_along(cli, tmp_path):
    source = build_random_source([20] * 8)
    shards = stored(
        ListSource(source.spec.model_copy(update={"exportable": True}), source.items), tmp_path / "data"
    )
    run = cli.train(tmp_path / "run", f"data.source={shards.directory}", "trainer.max_steps=0")
    command("export", run)
    assert "Held-out data" in (run / "bundle/report.html").read_text()
    assert "runs swipe-dot" in command("export", run, tmp_path / "page", "--page", fails=True)
    assert not list(tmp_path.glob("*page*"))


def test_what_cannot_be_exported_is_refused(cli, small_run, exported, tmp_path):
    assert "finished run" in command("export", tmp_path, fails=True)
    assert "new or empty directory" in command("export", small_run, exported, fails=True)
    scored = cli.eval(tmp_path / "scored", f"ckpt_path={small_run}", "evaluator=[]")
    assert "--checkpoint" in command("export", scored, fails=True)
    other = Path(__file__).with_name("formats") / "v1/last.ckpt"
    assert "is not of" in command("export", scored, "--checkpoint", other, fails=True)
    command("export", scored, "--checkpoint", small_run / CHECKPOINT)
    assert "None was measured" in (scored / "bundle/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        SMALL_TOUCH,
        ["model/predictor=transformer", "model.predictor.history=3", "model.num_frames=2", "model.tubelet=2"],
        ["model/predictor=transformer", "model.predictor.pooled=false", "model.predictor.history=1"],
    ],
    ids=["touch", "history and clips", "tokens"],
)
def test_onnx_agrees_with_pytorch_on_real_frames(cli, tmp_path, overrides):
    run = cli.train(tmp_path / "run", *overrides, "optimizer.lr=0.01")
    command("export", run, "--onnx")
    model, episodes = (
        truejepa.load_model(run),
        list(truejepa.load_episodes(read_report(run).provenance.source))[:2],
    )
    streams = {
        n: torch.tensor(np.stack([e.streams[n][:6] for e in episodes])) / 255 for n in model.spec.streams
    }
    references = {
        n: torch.tensor(np.stack([e.references[n] for e in episodes])) / 255 for n in model.spec.tactile
    }
    actions = torch.tensor(np.stack([episode.actions[: model.history] for episode in episodes]))

    def onnx(name, inputs):
        content = (run / f"bundle/{name}.onnx").read_bytes()
        assert b"site-packages" not in content
        return onnxruntime.InferenceSession(content).run(None, {k: v.numpy() for k, v in inputs.items()})[0]

    tokens = model.encode(streams, references or None)
    inputs = streams | {f"reference/{name}": image for name, image in references.items()}
    if not references:
        mean = get_image_means(model)["view"]
        assert not any(mean.numpy().tobytes() in path.read_bytes() for path in (run / "bundle").iterdir())
        inputs["mean/view"] = mean / 255
    theirs = onnx("encoder", inputs)
    np.testing.assert_allclose(theirs, tokens, atol=1e-4)
    context = tokens[:, : model.history].contiguous()
    ours = model.predict(context, actions)
    assert (ours - model.to_latents(context)).abs().max() > 1e-2
    np.testing.assert_allclose(onnx("predictor", {"latents": context, "actions": actions}), ours, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="install chromium")
@pytest.mark.skipif(
    not RUNTIME.exists(), reason="run `truejepa export --page` once, to fetch ONNX Runtime Web"
)
@pytest.mark.xdist_group("plain_run")
def test_in_a_browser_the_dot_goes_where_it_is_sent(plain_run, tmp_path):
    run = shutil.copytree(plain_run, tmp_path / "run")
    (get_cache_directory() / RUNTIME.name).symlink_to(RUNTIME)
    command("export", run, "--page")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests, errors = browser.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
        page.on("pageerror", errors.append)
        page.goto((run / "bundle/play.html").as_uri())
        page.get_by_text("Ready.").wait_for(timeout=120_000)

        position, world = np.array([[0.3, 0.8]]), SwipeDotWorld(distractors=2)
        distractors = np.random.default_rng(0).uniform(size=(2, 2)).tolist()
        image = world.render(position, np.random.default_rng(0))
        drawn = page.evaluate(
            "given => Array.from(world.render(...given))", [position[0].tolist(), distractors]
        )
        np.testing.assert_allclose(drawn, image.ravel(), atol=1e-6)
        tokens = page.evaluate(
            "async image => Array.from((await world.encode(Float32Array.from(image))).data)", drawn
        )
        expected = truejepa.load_model(run).encode({"view": torch.tensor(image[None])})
        np.testing.assert_allclose(tokens, expected.ravel(), atol=1e-4)

        for x, y in (0.85, 0.7), (0.15, 0.85), (0.6, 0.12):
            page.click("#world", position={"x": 5 + 470 * x, "y": 5 + 470 * y})
            page.wait_for_function("x => Math.abs(world.position[0] - x) < 0.05", arg=x, timeout=60_000)
            page.get_by_text("Reached in").wait_for(timeout=60_000)
            assert np.linalg.norm(np.subtract(page.evaluate("world.position"), (x, y))) < 0.053
        browser.close()
    assert (set(requests) - {"file", "blob"}, errors) == (set(), [])
