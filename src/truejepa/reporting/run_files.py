"""The files that an evaluation leaves: the report in its three forms, and a few rollouts."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from truejepa.envs.swipe_dot import Paths
from truejepa.evaluation.closed_loop import PATHS_DRAWN
from truejepa.evaluation.films import Film
from truejepa.evaluation.suite import Evaluation
from truejepa.files import write_text
from truejepa.models.checkpoint import Curves
from truejepa.report import (
    CONFIG_YAML,
    EPISODES_CSV,
    METRICS_YAML,
    MODEL,
    REPORT_HTML,
    REPORT_JSON,
    ROLLOUTS,
    SAMPLES_CSV,
    Report,
    write_samples,
)
from truejepa.reporting import overview, terminal, video
from truejepa.reporting.benchmark import draw_benchmark
from truejepa.reporting.canvas import TILE, Media, Picture, encode_png
from truejepa.reporting.contact_sheet import contact_sheet
from truejepa.reporting.federation import build_method_table, draw_federation
from truejepa.reporting.figures import draw, draw_learning_curves, draw_touch_by_horizon
from truejepa.reporting.pages import render
from truejepa.rollouts import KeptRollouts, Scene
from truejepa.training.checkpoint_callback import discard_results

STEPS_KEPT = 48


def write_results(evaluation: Evaluation, config: dict[str, Any], directory: Path) -> Media:
    """`report.json` goes first and comes last, so where it exists the other files belong to it."""
    report, media, rollouts = evaluation.report, _build_media(evaluation), _select_rollouts(evaluation)
    page = render_report_page(report, media)
    discard_results(directory)
    write_samples(
        ((report.provenance.seed, sample) for sample in evaluation.results.samples), directory / SAMPLES_CSV
    )
    if report.benchmark:
        write_samples(evaluation.episode_rows, directory / EPISODES_CSV)
        fields = {
            name: report.metrics[name].model_dump(mode="json", exclude={"role"})
            for name in report.benchmark.metrics
        }
        write_text(
            directory / METRICS_YAML,
            yaml.safe_dump(fields, sort_keys=False, allow_unicode=True),
        )
    if rollouts.arrays:
        rollouts.write(directory / ROLLOUTS)
    write_text(directory / CONFIG_YAML, yaml.safe_dump(config, sort_keys=False))
    write_text(directory / REPORT_HTML, page)
    report.write(directory / REPORT_JSON)
    return media


def render_report_page(report: Report, media: Media) -> str:
    return render(
        "report.html.jinja",
        report=report,
        data_facts=overview.describe_data(report),
        gate_rows=overview.build_gate_rows(report),
        axis_rows=overview.build_axis_rows(report),
        get_direction=overview.get_direction,
        touch=terminal.list_touch_metrics(report),
        methods=build_method_table(report, with_each_participant=True),
        video_columns=video.COLUMNS,
        get_controls=terminal.get_controls,
        **media._asdict(),
    )


def draw_summary_pictures(report: Report, curves: Curves) -> list[Picture]:
    """Those that need no data."""
    pictures = (
        draw_benchmark(report) + draw_federation(report) + ([draw_learning_curves(curves)] if curves else [])
    )
    return pictures + (
        [draw_touch_by_horizon(report.breakdowns["step"])] if "step" in report.breakdowns else []
    )


def _build_media(evaluation: Evaluation) -> Media:
    context, exhibits = evaluation.context, evaluation.results.exhibits
    videos = [video.encode(exhibit) for exhibit in exhibits if isinstance(exhibit, Film)]
    pictures = draw_summary_pictures(evaluation.report, evaluation.curves)
    pictures += [draw(exhibit) for exhibit in exhibits if not isinstance(exhibit, Film)]
    sheet = contact_sheet(context.shards, limit=4, among=context.held_out)
    pictures.append(
        Picture("Held-out data", "Frames from the first to the last of each episode.", encode_png(sheet))
    )
    return Media(pictures, videos, evaluation.exportable)


def _select_rollouts(evaluation: Evaluation) -> KeptRollouts:
    """The start of the first film, and the first planned paths."""
    shards, exhibits = evaluation.context.shards, evaluation.results.exhibits
    scene: dict[str, Any] = {"exportable": evaluation.exportable}
    arrays = {}
    if film := next((exhibit for exhibit in exhibits if isinstance(exhibit, Film)), None):
        frames = [
            {name: _build_thumbnails(np.stack(pair)) for name, pair in frame.items()}
            for frame in itertools.islice(film.frames(), STEPS_KEPT)
        ]
        for name in frames[0]:
            arrays[f"truth/{name}"], arrays[f"predicted/{name}"] = np.stack([f[name] for f in frames], axis=1)
        episode = shards.entries[film.episode].id
        scene |= {"episode": episode, "streams": tuple(frames[0]), "horizon": film.horizon, "rate": film.rate}
    if paths := next((exhibit for exhibit in exhibits if isinstance(exhibit, Paths)), None):
        arrays |= {"paths": paths.positions[MODEL][:PATHS_DRAWN], "goals": paths.goals[:PATHS_DRAWN]}
        scene["tolerance"] = paths.tolerance
    return KeptRollouts(Scene(**scene), arrays)


def _build_thumbnails(images: np.ndarray) -> np.ndarray:
    """`(B, 3, H, W)` as uint8 `(B, H', W', 3)`, no larger than they are shown."""
    step = math.ceil(max(images.shape[2:]) / TILE)
    return images[:, :, ::step, ::step].transpose(0, 2, 3, 1).round().astype(np.uint8)
