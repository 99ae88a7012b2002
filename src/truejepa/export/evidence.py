"""`truejepa export`: from a run's folder to a bundle that others can check, without resident data."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import yaml

from truejepa.bundle import MODEL_CARD, write_checksums
from truejepa.errors import CheckpointError, ConfigError, DataError, build_missing_extra_error
from truejepa.export.weights import write_weights
from truejepa.files import lock_directory, read_document, write_atomically, write_text
from truejepa.models.checkpoint import CHECKPOINT, Checkpoint, Run
from truejepa.models.image_means import list_missing_means
from truejepa.models.world_model import WorldModel
from truejepa.progress import console
from truejepa.redaction import REDACTED_PATH, PathRedactor
from truejepa.report import (
    CONFIG_YAML,
    EPISODES_CSV,
    METRICS_YAML,
    REPORT_HTML,
    REPORT_JSON,
    SAMPLES_CSV,
    Report,
)
from truejepa.reporting import terminal
from truejepa.reporting.canvas import Media
from truejepa.reporting.federation import build_method_table
from truejepa.reporting.overview import build_axis_rows, build_gate_rows
from truejepa.reporting.pages import render
from truejepa.reporting.run_files import draw_summary_pictures, render_report_page

ENCODER_ONNX, PREDICTOR_ONNX, PLAY_HTML = "encoder.onnx", "predictor.onnx", "play.html"


def export(run: Path, destination: Path, checkpoint_path: Path | None, *, onnx: bool, page: bool) -> str:
    """Returns the bundle's hash."""
    if not (run / REPORT_JSON).exists():
        raise DataError(f"{run} has no {REPORT_JSON}. Name the folder of a finished run.")
    if external := Report.read(run / REPORT_JSON).external:
        raise CheckpointError(
            f"{run} holds the report of the external model {external.name}, which has no checkpoint to "
            "export. Share its report.html and report.json instead."
        )
    if (onnx or page) and not all(map(find_spec, ["onnxscript", "onnxruntime"])):
        raise build_missing_extra_error("ONNX", "onnx")
    if not checkpoint_path and not (run / CHECKPOINT).exists():
        raise CheckpointError(
            f"{run} has a report but no checkpoint. Name the one it is of with --checkpoint."
        )
    report, checkpoint = Report.read(run / REPORT_JSON), Checkpoint(checkpoint_path or run / CHECKPOINT)
    if checkpoint.sha256 != report.provenance.checkpoint_sha256:
        raise CheckpointError(
            f"The report in {run} is not of {checkpoint.path}. Evaluate that checkpoint first."
        )
    if (destination := destination.resolve()) == Path.cwd():
        raise ConfigError("A bundle takes its folder's place. Name a new folder, and not the current one.")
    with lock_directory(destination, destination.with_name(f".{destination.name}.lock")):
        if destination.exists() and (destination.is_file() or any(destination.iterdir())):
            raise ConfigError(f"{destination} exists. Name a new or empty folder.")
        with write_atomically(destination) as temporary_path:
            temporary_path.mkdir()
            redactor = PathRedactor(
                checkpoint.run.config,
                checkpoint.run.model_dump(include={"source", "architecture"}),
                *(read_document(run / name) for name in (REPORT_JSON, CONFIG_YAML) if (run / name).exists()),
            )
            report = Report.model_validate(redactor.redact(report.model_dump(mode="json")))
            model, metadata = write_weights(checkpoint, redactor, temporary_path)
            errors = _write_graphs(model, checkpoint, report, temporary_path, page) if onnx or page else {}
            _write_reports(run, report, checkpoint, redactor, temporary_path)
            card = render(
                "card.md.jinja",
                __package__,
                report=report,
                run=Run.model_validate(metadata.run),
                withheld_means=metadata.withheld_means,
                needs_training_data=bool(list_missing_means(model)),
                redacted_path=REDACTED_PATH,
                parameters=sum(parameter.numel() for parameter in model.parameters()),
                encoder_origin=model.encoder.describe_origin(),
                touch=terminal.list_touch_metrics(report),
                gate_rows=build_gate_rows(report),
                axis_rows=build_axis_rows(report),
                get_controls=terminal.get_controls,
                methods=build_method_table(report, with_each_participant=False),
                onnx_errors=errors,
                files=sorted(path.name for path in temporary_path.iterdir()),
            )
            (temporary_path / MODEL_CARD).write_text(card, encoding="utf-8")
            return write_checksums(temporary_path)


def _write_reports(
    run: Path, report: Report, checkpoint: Checkpoint, redactor: PathRedactor, directory: Path
) -> None:
    """The run's own page shows frames, so it goes along only if they may leave."""
    for name in SAMPLES_CSV, *[EPISODES_CSV] * (run / EPISODES_CSV).exists():
        shutil.copyfile(run / name, directory / name)
    # Not through `Report`, which would add the fields of later schema versions to a stored report.
    document = redactor.redact(read_document(run / REPORT_JSON))
    write_text(directory / REPORT_JSON, json.dumps(document, indent=2, ensure_ascii=False) + "\n")
    for name in (name for name in (CONFIG_YAML, METRICS_YAML) if (run / name).exists()):
        document = redactor.redact(read_document(run / name))
        write_text(directory / name, yaml.safe_dump(document, sort_keys=False, allow_unicode=True))
    is_own_data = report.provenance.data_sha256 == checkpoint.run.data_sha256
    if checkpoint.run.spec.exportable and is_own_data:
        page = redactor.redact((run / REPORT_HTML).read_text(encoding="utf-8"))
    else:
        page = render_report_page(
            report, Media(draw_summary_pictures(report, checkpoint.curves), [], exportable=False)
        )
    write_text(directory / REPORT_HTML, page)


def _write_graphs(
    model: WorldModel, checkpoint: Checkpoint, report: Report, directory: Path, with_page: bool
) -> dict[str, float]:
    from truejepa.export import browser, graphs

    if with_page:
        browser.check_playable(model, checkpoint.run)
    console.print("Tracing the model for ONNX")
    made = {
        ENCODER_ONNX: graphs.export_encoder_graph(model),
        PREDICTOR_ONNX: graphs.export_predictor_graph(model),
    }
    for name, graph in made.items():
        (directory / name).write_bytes(graph.content)
    if with_page:
        (directory / PLAY_HTML).write_text(browser.render_page(checkpoint.model(), report), encoding="utf-8")
    return {name: graph.error for name, graph in made.items()}
