import csv
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats
from shortcuts import render_figures
from support import CHECKPOINT, ROOT, SMALL_TOUCH, read_report
from typer.testing import CliRunner

from truejepa.cli.main import app
from truejepa.comparison.contrast import compute_contrast
from truejepa.comparison.directions import CONTACT_METRICS, infer_direction
from truejepa.comparison.pairing import Pairs
from truejepa.comparison.schema import Comparison, Contrast
from truejepa.comparison.sides import find_recipes
from truejepa.report import ROLLOUTS
from truejepa.reporting.comparison_figures import format_labels
from truejepa.rollouts import StoredRollouts

HEADER = ["metric", "sample_id", "episode", "group", "seed", "value"]
PUBLIC_FIELDS = {"candidate", "metric", "delta", "confidence_interval", "p_value", "p_adjusted"}
PUBLIC_FIELDS |= {"wilcoxon_p", "sample_size", "conclusion"}


def rows(draw, shift=0.0, seeds=(0, 1, 2), metric="contact_mse", episodes=12, groups=2):
    difficulty, rng = np.random.default_rng(99).uniform(5, 50, (episodes, 10)), np.random.default_rng(draw)
    return [
        [metric, f"e{e}@{w}", f"e{e}", f"day {e % groups}", seed, round(value, 4)]
        for seed in seeds
        for (e, w), value in np.ndenumerate(
            difficulty + shift + rng.normal(0, 0.2) + rng.normal(size=(episodes, 10))
        )
    ]


def saved(path, table, header=HEADER, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *table])
    return path


@pytest.fixture
def compare(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, ["compare", *map(str, arguments), "--out", str(tmp_path / "out")])
        assert result.exit_code == 0, result.output or result.exception
        run.output = result.output
        return Comparison.read(tmp_path / "out/comparison.json")

    return run


@pytest.fixture
def refusal(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, ["compare", *map(str, arguments), "--out", str(tmp_path / "none")])
        assert (result.exit_code, type(result.exception)) == (1, SystemExit)
        assert not (tmp_path / "none").exists()
        return result.output

    return run


@pytest.fixture
def base(tmp_path):
    return saved(tmp_path / "base.csv", rows(0))


def test_conclusions_follow_each_metrics_direction(compare, tmp_path):
    def side(name, draw, shift):
        return saved(tmp_path / name, rows(draw, shift) + rows(draw + 10, shift, metric="mask_iou"))

    result = compare(side("base", 0, 0), side("less", 1, -3), side("more", 2, 3), side("same", 3, 0))
    assert [c.conclusion for c in result.comparisons] == [
        "better",
        "worse",
        "worse",
        "better",
        *["undecided"] * 2,
    ]
    decision, less, _, same, reach = result.recommendation.split("\n")
    assert decision.startswith(f"Use {tmp_path / 'less'}")
    assert decision.endswith("if you can accept that it is worse on mask_iou.")
    assert "It is worse on mask_iou" in less
    assert "smallest effect" in same
    assert compare.output.rstrip().endswith(reach)
    stored = json.loads((tmp_path / "out/comparison.json").read_text())["comparisons"]
    assert all(entry.keys() >= PUBLIC_FIELDS for entry in stored)
    for metric in "contact_mse", "mask_iou":
        family = sorted((c.p_value, c.p_adjusted) for c in result.comparisons if c.metric == metric)
        assert family[0][1] == pytest.approx(3 * family[0][0])


def test_the_window_table_agrees_with_scipy(compare, base, tmp_path):
    ours, theirs = rows(0), rows(1, 0.2, seeds=(7, 8))
    [contrast] = compare(base, saved(tmp_path / "b.csv", theirs[::-1])).comparisons
    means = [np.reshape([row[-1] for row in table], (-1, 120)).mean(axis=0) for table in (theirs, ours)]
    deltas = means[0] - means[1]
    assert (contrast.sample_size, contrast.seeds) == (120, (3, 2))
    assert (contrast.delta, contrast.wilcoxon_p) == pytest.approx(
        (deltas.mean(), stats.wilcoxon(*means).pvalue)
    )
    bootstrap = stats.bootstrap([deltas], np.mean, method="percentile", n_resamples=30_000, rng=0)
    assert contrast.window_interval == pytest.approx(bootstrap.confidence_interval, abs=0.005)
    by_day = {f"day {day}": deltas.reshape(12, 10)[day::2].mean() for day in (0, 1)}
    assert contrast.group_deltas == pytest.approx(by_day)


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("groups", [1, 6])
def test_false_conclusions_are_rare_where_wilcoxon_makes_many(seeds, groups):
    rng, episode = np.random.default_rng(seeds), np.arange(6 if groups == 1 else 18).repeat(20)
    blank = Contrast(
        candidate="", metric="", sample_size=1, direction=None, seeds=(seeds, seeds), unpaired=0, no_event=0
    )
    names, p_values = pa.array([""] * groups), []
    for _ in range(600):
        baseline, candidate = 0.5 * rng.normal(size=(2, seeds, 1)) + rng.normal(size=(2, seeds, len(episode)))
        candidate += 0.7 * rng.normal(size=18)[episode] + (groups > 1) * 0.7 * rng.normal(size=6)[episode % 6]
        contrast = compute_contrast(
            blank, Pairs(baseline, candidate, episode, episode % groups, 0, 0, True), names, 0.05, False
        )
        p_values.append((contrast.p_value, contrast.wilcoxon_p))
    ours, wilcoxon = np.less(p_values, 0.05).mean(axis=0)
    assert contrast.unit == ("episode" if groups == 1 else "group")
    assert ours <= 0.06
    assert wilcoxon >= 0.45


def test_each_claim_states_its_reach(compare, tmp_path):
    def reach(ours, theirs, groups):
        a, b = rows(0, seeds=range(ours), groups=groups), rows(1, -3, seeds=range(theirs), groups=groups)
        result = compare(saved(tmp_path / "a", a), saved(tmp_path / "b", b))
        return result.comparisons[0].reach + result.recommendation

    assert re.search("two checkpoints, not two recipes.*their 2 groups only.*seed variance", reach(1, 1, 2))
    assert "from 3 paired seeds" in reach(3, 3, 2)
    assert re.search("the recipes, from 3 and 2 seeds.*new groups like these 6\\.", reach(3, 2, 6))


def test_no_claim_is_made_of_new_groups_where_runs_were_split_by_episode(compare, small_run, tmp_path):
    for name, draw in ("a", 0), ("b", 1):
        shutil.copytree(small_run, tmp_path / name)
        table = [[*row[:4], row[5]] for row in rows(draw, seeds=[0], groups=6)]
        saved(tmp_path / name / "samples.csv", table, [*HEADER[:4], "value"])
    assert "like these 6 once trained on" in compare(tmp_path / "a", tmp_path / "b").recommendation


def test_windows_without_an_event_are_counted_apart_from_unpaired_ones(compare, tmp_path):
    def side(draw, absent):
        onsets = [
            row for row in rows(draw, metric="onset_error_ms") if row[1][-1] in "012" and row[1] != absent
        ]
        never = [[*row[:-1], "NaN"] for row in rows(draw, metric="onset_recall")]
        return saved(tmp_path / f"{draw}.csv", rows(draw) + onsets + never)

    _, onsets, never = compare(side(0, None), side(1, "e3@1")).comparisons
    assert (onsets.sample_size, onsets.no_event, onsets.unpaired) == (35, 84, 1)
    assert (never.sample_size, never.no_event, never.delta, never.conclusion) == (0, 120, None, "undecided")


def test_a_side_that_foresees_no_onset_has_no_timing_to_compare(compare, tmp_path):
    def save_side(name, foreseeing_seeds):
        table = rows(0)
        for _, *window, seed, _ in rows(0):
            table.append(["onset_recall", *window, seed, int(seed in foreseeing_seeds)])
            table.append(["onset_error_ms", *window, seed, 200 if seed in foreseeing_seeds else 800])
        return saved(tmp_path / f"{name}.csv", table)

    result = compare(save_side("all", [0, 1, 2]), save_side("some", [0, 1]), save_side("none", []))
    some, none = (contrast for contrast in result.comparisons if contrast.metric == "onset_error_ms")
    assert (some.sample_size, some.unpaired, some.delta) == (120, 0, pytest.approx(200))
    assert (none.delta, none.candidate_value, "foresees no onset" in none.reach) == (None, None, True)


def test_a_side_that_drops_windows_is_called_out(compare, base, tmp_path):
    spared = [[*row[:-1], "" if row[2] == "e0" and row[4] == 1 else row[-1]] for row in rows(1, -3)]
    advice = compare(base, saved(tmp_path / "b.csv", spared)).recommendation
    assert advice.startswith("Decide nothing yet")
    assert compare(tmp_path / "b.csv", base).recommendation.startswith("Decide nothing yet")
    assert "leaves out 10 of 120 windows" in advice


MESSY = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "title and blank rows": lambda text: "Results, final\n\n" + text.replace("\n", "\n,,,,,\n\n  \n", 3),
    "byte order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "upper case": str.upper,
    "spoken header": lambda text: text.replace("sample_id,episode", "Sample ID,Episode_ID"),
    "dates respelt": lambda text: text.replace("day 0", "5/10/24").replace("day 1", "5/11/24"),
    "padding": lambda text: text.replace(",", " , "),
    "an index and a note": lambda text: "".join(
        f"{i or ''},{x},é\n" for i, x in enumerate(text.splitlines())
    ),
    "commas and tabs": lambda text: text.replace(",", ",\t"),
    "an unnamed last column": lambda text: text.replace("\n", ",note\n").replace("value,note", "value,"),
    "two files joined": lambda text: text.replace("\n", "\n" + ",".join(HEADER) + "\n", 2),
}


@pytest.mark.parametrize("mess", MESSY)
def test_a_file_as_people_save_it_gives_the_clean_result(compare, base, tmp_path, mess):
    path = saved(tmp_path / "b.csv", rows(1, -1))
    clean = compare(base, path)
    path.write_bytes(MESSY[mess](path.read_text()).encode())
    assert compare(base, path) == clean


def test_a_folder_of_files_without_seeds_or_groups_is_a_folder_of_seeds(compare, base, tmp_path):
    table = rows(1, -1, seeds=(3, 4, 5))
    whole = compare(base, saved(tmp_path / "b.csv", table)).comparisons[0]
    for seed in 3, 4, 5:
        bare = [[*row[:3], row[5]] for row in table if row[4] == seed]
        saved(tmp_path / f"seeds/{seed}.csv", bare, [*HEADER[:3], "value"])
    parts = compare(base, tmp_path / "seeds").comparisons[0]
    assert parts.model_copy(update={"candidate": whole.candidate}) == whole


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda text: text.replace("episode", "trial"), "no column episode"),
        (lambda text: "", "no column metric"),
        (lambda text: text.partition("\n")[0] + "\n", "no rows"),
        (lambda text: text + "contact_mse,x,e0,day 0,0,inf\n", "no finite number"),
        (lambda text: text + "contact_mse,x,e0,day 0,0,1e200\n", "no finite number"),
        (lambda text: text + "contact_mse,x,e0,day 0,0,12%\n", "'12%'"),
        (lambda text: text + 'contact_mse,x,e0,day 0,0,"1,234"\n', "decimals or thousands"),
        (lambda text: text + "contact_mse,x,e0,day 0,0,1,5\n", "a cell for each column"),
        (lambda text: text + "\ncontact_mse,x,e0,day 0,0", "5 values for the 6 columns"),
        (lambda text: text + "contact_mse,x,,day 0,0,1\n", "has no episode"),
        (lambda text: text + "contact_mse,e0@0,e0,day 0,0,1\n", "second value"),
        (lambda text: text.replace("day 1", "day 0"), "Compare scores of the same data"),
        (lambda text: text.replace("@", "#"), "No sample_id"),
        (lambda text: text.replace("contact_mse", "other"), "share no metric"),
        (lambda text: text.replace("day", "\udcff"), "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(refusal, base, tmp_path, change, expected):
    (tmp_path / "b.csv").write_text(change(base.read_text()), errors="surrogateescape")
    assert expected in refusal(base, tmp_path / "b.csv")


def test_an_unknown_metric_needs_its_direction(compare, refusal, tmp_path):
    sides = [
        saved(tmp_path / f"{i}", rows(i, 3 * i, metric="Grip") + rows(i, metric="wobble")) for i in (0, 1)
    ]
    assert "--primary one of grip, wobble" in refusal(*sides)
    assert "--lower grip or --higher grip" in refusal(*sides, "--primary", "grip")
    result = compare(*sides, "--primary", "Grip", "--higher", "Grip")
    assert [(c.conclusion, c.direction) for c in result.comparisons] == [
        ("better", "higher"),
        ("undecided", None),
    ]
    names = "false_contact_rate", "lpips_view", "val/psnr", "reward_error", "steps_to_success", "contact_f1"
    assert list(map(infer_direction, names)) == ["lower", "lower", "higher", None, None, "higher"]


def test_a_metric_that_cannot_differ_does_not_decide(compare, tmp_path):
    probe = rows(0, metric="state_probe_error")
    sides = [
        saved(tmp_path / f"{i}", probe[: 360 - 120 * i] + rows(i, 3 * i, range(3 - i), "success_rate"))
        for i in (0, 1)
    ]
    assert compare(*sides).primary_metric == "success_rate"


@render_figures()
def test_names_stay_text(compare, tmp_path):
    def side(name, draw):
        table = [[row[0], *row[1:3], f"<i>|{row[3]}", *row[4:]] for row in rows(draw)]
        return saved(tmp_path / name, table + [["$x_^$ [b]error", *row[1:]] for row in table])

    compare(side("<script>$_^$.csv", 0), side("[red]|`x`.csv", 1))
    page, markdown = ((tmp_path / f"out/comparison.{kind}").read_text() for kind in ("html", "md"))
    assert not re.search('<script|<i>|(src|href)="(?!data:)', page)
    assert r"\[red\]\|\`x\`.csv" in markdown
    assert not re.search(r"(?<!\\)<", markdown)
    assert "[red]|`x`.csv" in compare.output


def test_a_shortened_label_keeps_the_setting_that_tells_the_sides_apart():
    labels = format_labels([f"a={value},b=0,c=0,d=0,e=0" for value in (1, 2)])
    assert labels == ["c=0\nd=0\ne=0\na=1", "c=0\nd=0\ne=0\na=2"]


@pytest.fixture(scope="module")
def sweep(cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    for weight, seed in (0.25, 0), (0.25, 1), (1, 2):
        varied = f"loss.tactile_contact_loss_weight={weight}", f"seed={seed}"
        cli.train(directory / str(seed), *SMALL_TOUCH, "evaluator.films.episodes=1", *varied)
    return directory


@render_figures()
def test_a_sweep_is_grouped_by_recipe_and_needs_its_baseline_named(compare, refusal, sweep, tmp_path):
    assert "\n  loss.tactile_contact_loss_weight=1" in refusal(sweep)
    assert "0 recipes have" in refusal(sweep, "--baseline", "tactile_contact_loss_weight=7")
    result = compare(sweep, "--baseline", "tactile_contact_loss_weight=2.5e-1")
    first = result.comparisons[0]
    assert (first.candidate, first.metric) == ("loss.tactile_contact_loss_weight=1", "contact_mse")
    assert first.seeds == (2, 1)
    reported = json.loads((sweep / "2/report.json").read_text())["metrics"]["contact_mse"]
    assert (first.candidate_value, first.sample_size) == pytest.approx(
        (reported["value"], reported["sample_size"])
    )
    persistence = read_report(sweep / "0").controls["persistence"]["contact_mse"].value
    assert (result.controls["persistence"], result.verdicts[first.candidate]) == (
        pytest.approx(persistence),
        ("fail",),
    )
    contrasts = {c.metric: c for c in result.comparisons if c.metric in CONTACT_METRICS}
    assert "foresees no onset" in contrasts.pop("onset_error_ms").reach
    assert {contrast.sample_size + contrast.no_event for contrast in contrasts.values()} == {48}
    page = (tmp_path / "out/comparison.html").read_text()
    assert (page.count("<video"), page.count("<img")) == (1, 2)
    kept = [StoredRollouts.read(sweep / f"{number}/{ROLLOUTS}").arrays for number in (0, 2)]
    assert not np.array_equal(*(arrays["predicted/tactile_left"] for arrays in kept))


def test_runs_on_other_data_or_another_horizon_are_not_paired(cli, refusal, sweep, small_run, tmp_path):
    assert "different data" in refusal(sweep / "0", small_run / "samples.csv")
    shorter = "evaluator=[contact]", "evaluator.contact.horizon=4"
    other = cli.eval(tmp_path / "short", f"ckpt_path={sweep / '2' / CHECKPOINT}", *shorter)
    assert "persistence control differs" in refusal(sweep / "0", other)


def test_a_run_against_its_copy_and_a_folder_with_gaps(compare, refusal, small_run, tmp_path):
    copy = shutil.copytree(small_run, tmp_path / "seeds/a")
    crashed = shutil.copytree(small_run, tmp_path / "crashed", ignore=shutil.ignore_patterns("report.*"))
    (tmp_path / "seeds/b").symlink_to(crashed)
    result = compare(small_run, tmp_path / "seeds")
    assert result.metrics == ["state_probe_error", "state_rollout_error", "success_rate"]
    assert "exactly the baseline's values" in result.recommendation
    assert "Runs without a report: 1" in result.recommendation
    assert "Planned paths" in (tmp_path / "out/comparison.html").read_text()
    assert "no per-window values" in refusal(small_run, copy, "--primary", "rollout_error")
    (tmp_path / "seeds/c").symlink_to(small_run)
    assert "same settings and seed" in refusal(small_run, tmp_path / "seeds")


def test_state_errors_of_other_axes_or_horizons_are_not_compared(cli, compare, refusal, small_run, tmp_path):
    def evaluate_with(override):
        return cli.eval(
            tmp_path / override[:17], f"ckpt_path={small_run}", "evaluator=[latents,rollout]", override
        )

    assert "differ in gated state axes" in refusal(
        small_run, evaluate_with("evaluator.latents.state_axes=[0]")
    )
    result = compare(small_run, evaluate_with("evaluator.rollout.horizon=2"))
    assert result.metrics == ["state_probe_error"]
    assert any("evaluator.rollout.horizon" in note for note in result.notes)


def test_a_collapse_warning_reaches_the_recommendation(compare, small_run, tmp_path):
    report = shutil.copytree(small_run, tmp_path / "run") / "report.json"
    content = json.loads(report.read_text())
    content["verdict"]["warnings"] = ["Collapse."]
    report.write_text(json.dumps(content))
    assert "1 of its runs warn: Collapse." in compare(small_run, tmp_path / "run").recommendation


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_reports_of_earlier_releases_are_read_as_sides(version):
    [side] = find_recipes(ROOT / "tests/formats" / version)
    assert side.reports[0].schema_version == int(version[1])


def test_neither_compare_nor_help_imports_torch(sweep, tmp_path):
    program = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    program += "from truejepa.cli.main import app; app()"
    for arguments in ["--help"], ["compare", sweep / "0", sweep / "2"]:
        done = subprocess.run(
            [sys.executable, "-c", program, *arguments], capture_output=True, text=True, cwd=tmp_path
        )
        assert (done.returncode, done.stdout.split()[-1]) == (0, "False")
    assert list(tmp_path.glob("outputs/*/*/comparison.html"))
