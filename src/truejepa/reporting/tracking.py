"""All that is sent to W&B passes through here. Of a source that is not exportable, only summaries do."""

import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import StringConstraints

from truejepa.comparison.schema import Comparison
from truejepa.errors import ConfigError
from truejepa.files import write_text
from truejepa.frozen_model import FrozenModel
from truejepa.report import MODEL, Record, Report, group_by_policy
from truejepa.reporting.canvas import Media

if TYPE_CHECKING:
    from wandb import Run

RUN_ID = "wandb/id"
STEP = "step"
LONGEST_NAME = 128
# Under Slurm's warning of two minutes, so that an outage cannot cost a job its requeue.
SECONDS_TO_UPLOAD = 60
RECORD_COLUMNS = ["value", "low", "high", "sample_size"]
CONTRAST_COLUMNS = [
    "candidate",
    "metric",
    "delta",
    "p_adjusted",
    "wilcoxon_p",
    "sample_size",
    "conclusion",
    "reach",
]


class Destination(FrozenModel):
    project: str
    entity: str | None = None
    group: str | None = None
    tags: tuple[Annotated[str, StringConstraints(min_length=1, max_length=64)], ...] = ()
    offline: bool = False

    @classmethod
    def named(cls, path: str) -> Self:
        entity, _, project = path.rpartition("/")
        return cls(project=project, entity=entity or None)

    def start(self, directory: Path, name: str, job_type: str) -> "Run":
        """The folder keeps the run's id, so a job that starts again goes on in the same run."""
        id_file = directory / RUN_ID
        with wrap_wandb_errors(f" If the run was deleted on W&B, delete {id_file}." * id_file.exists()):
            import wandb

            if not (is_known := id_file.exists()):
                write_text(id_file, uuid.uuid4().hex[:16])
            run = wandb.init(
                entity=self.entity,
                project=self.project,
                group=self.group and self.group[-LONGEST_NAME:],
                tags=self.tags or None,
                name=name[:LONGEST_NAME],
                job_type=job_type,
                id=id_file.read_text(encoding="utf-8"),
                resume="allow" if is_known else None,
                dir=directory,
                mode="offline" if self.offline else None,
                # Printed text, code and uncommitted changes could hold anything.
                settings=wandb.Settings(
                    console="off",
                    save_code=False,
                    disable_code=True,
                    # The record of the environment holds the command line and the working directory.
                    x_disable_meta=True,
                    quiet=True,
                    finish_timeout=SECONDS_TO_UPLOAD,
                ),
            )
        run.define_metric(STEP)
        for curve in "loss/*", "share/*", "val/*", "rounds/*", "collected/*":
            run.define_metric(curve, step_metric=STEP)
        return run


@contextmanager
def wrap_wandb_errors(advice: str = "") -> Iterator[None]:
    # Otherwise W&B's client reports on itself to a server, even when offline.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        yield
    except wandb.Error as error:
        raise ConfigError(
            f"W&B: {error} Check the project's name and `wandb login`, "
            f"or set WANDB_MODE=offline to upload later.{advice}"
        ) from error


def send_report(run: "Run", report: Report, media: Media) -> None:
    import wandb

    rows = [
        [model_name, name, *_get_value_and_interval(record), record.role, record.notes]
        for model_name, records in group_by_policy(report).items()
        for name, record in records.items()
    ]
    parts = [
        [axis, level, model_name, name, *_get_value_and_interval(record)]
        for axis, levels in report.breakdowns.items()
        # The names of recording sessions are the data's own.
        if media.exportable or axis != "session"
        for level, scores in levels.items()
        for model_name, records in group_by_policy(scores).items()
        for name, record in records.items()
    ]
    summary: dict[str, Any] = {
        f"{'eval' if model_name == MODEL else model_name}/{name}{suffix}": figure
        for model_name, name, value, low, high, *_ in rows
        for suffix, figure in (("", value), ("_low", low), ("_high", high))
        if figure is not None
    }
    summary |= {f"verdict/{key}": text for key, text in _summarize_verdict(report).items()}
    summary |= {f"training/{key}": value for key, value in report.training or ()}
    summary |= {f"provenance/{key}": value for key, value in report.provenance if key.endswith("sha256")}
    tables = {"tables/metrics": wandb.Table(["who", "metric", *RECORD_COLUMNS, "role", "notes"], rows)}
    if parts:
        tables["tables/breakdowns"] = wandb.Table(["axis", "level", "who", "metric", *RECORD_COLUMNS], parts)
    _send(run, summary | tables, media)


def send_comparison(destination: Destination, comparison: Comparison, media: Media, directory: Path) -> None:
    with destination.start(directory, f"against {comparison.baseline}", "comparison") as run:
        import wandb

        run.config.update(
            {"baseline": comparison.baseline, "primary_metric": comparison.primary_metric},
            allow_val_change=True,
        )
        rows = [
            [
                *(getattr(contrast, key) for key in CONTRAST_COLUMNS),
                *(contrast.confidence_interval or [None] * 2),
            ]
            for contrast in comparison.comparisons
        ]
        table = wandb.Table([*CONTRAST_COLUMNS, "low", "high"], rows)
        _send(run, {"tables/comparison": table, "recommendation": comparison.recommendation}, media)


def _send(run: "Run", values: dict[str, Any], media: Media) -> None:
    import wandb

    pictures = [p for p in media.pictures if media.exportable or not p.shows_data]
    videos = media.videos if media.exportable else []
    with tempfile.TemporaryDirectory() as scratch:
        for picture in pictures:
            key = re.sub(r"\W+", "_", picture.title.lower())
            (path := Path(scratch, f"{key}.png")).write_bytes(picture.png)
            values[f"figures/{key}"] = wandb.Image(str(path), caption=picture.caption)
        for index, video in enumerate(videos):
            (path := Path(scratch, f"{index}.mp4")).write_bytes(video.mp4)
            values[f"rollouts/{index}"] = wandb.Video(str(path), caption=video.title, format="mp4")
        run.log(values)


def _get_value_and_interval(record: Record) -> list[float | None]:
    return [record.value, *(record.confidence_interval or [None] * 2), record.sample_size]


def _summarize_verdict(report: Report) -> dict[str, str]:
    verdict = report.verdict
    return {
        "status": verdict.status,
        "reasons": " ".join(verdict.reasons),
        "warnings": " ".join(verdict.warnings),
    }
