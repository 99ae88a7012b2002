"""One static page that runs swipe-dot, the model and the planner. It makes no network request."""

import base64
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from truejepa.data.sources import is_uri
from truejepa.envs.swipe_dot import REPORTED_TOLERANCE, SwipeDotTask
from truejepa.errors import ConfigError, DataError
from truejepa.export.graphs import export_cost_graph, export_encoder_graph
from truejepa.files import get_cache_directory, hash_file, write_atomically
from truejepa.models.checkpoint import Run
from truejepa.models.world_model import WorldModel
from truejepa.planning.planners import CEM
from truejepa.progress import console
from truejepa.report import Report
from truejepa.reporting.pages import render

RUNTIME_VERSION = "1.31.1"
RUNTIME_SHA256 = "bdccdb9fbb9ab537247c0c734e9b1d2b1b338b4f2a09faa58f0dc1cfa27c312c"
RUNTIME_FILES = {"script": "ort.wasm.bundle.min.mjs", "wasm": "ort-wasm-simd-threaded.wasm"}


def check_playable(model: WorldModel, run: Run) -> None:
    if not (model.spec.env or "").startswith(SwipeDotTask.address):
        raise ConfigError("The page runs swipe-dot, and this model has other data. Export without --page.")
    task = SwipeDotTask.from_uri(model.spec.env or "")
    if task.wall or task.inertia or task.turn or task.hue:
        raise ConfigError(
            "The page has no wall, inertia, turn or hue, and this model's env has. Export without --page."
        )
    if model.head:
        raise ConfigError(
            "The page plans by latent distance, and this model has a head. Export without --page."
        )
    if (model.history, model.architecture.num_frames, run.stride) != (1, 1, 1):
        raise ConfigError(
            "The page plans from one frame, a step at a time, but this model has a history, num_frames or "
            "stride above 1. Export without --page."
        )
    # A URI reproduces every frame, so the mean image discloses nothing beyond it.
    if not (is_uri(run.source) or run.spec.exportable):
        raise ConfigError(
            "The page embeds the mean training image, and data.source is neither a simulator URI nor "
            "exportable. Export without --page."
        )


def render_page(model: WorldModel, report: Report) -> str:
    planner = CEM()
    task = SwipeDotTask.from_uri(model.spec.env or "").model_dump() | {"tolerance": REPORTED_TOLERANCE}
    files = {
        "encoder": export_encoder_graph(model).content,
        "cost": export_cost_graph(model, planner).content,
    }
    with tarfile.open(fetch_runtime_archive()) as archive:
        for key, name in RUNTIME_FILES.items():
            member = archive.extractfile(f"package/dist/{name}")
            assert member
            files[key] = member.read()
    return render(
        "play.html.jinja",
        __package__,
        report=report,
        version=RUNTIME_VERSION,
        settings={"task": task, "planner": planner.model_dump()},
        files={key: base64.b64encode(content).decode() for key, content in files.items()},
    )


def fetch_runtime_archive() -> Path:
    """ONNX Runtime Web, fetched once by the user's own npm, which knows their registry."""
    path = get_cache_directory() / f"onnxruntime-web-{RUNTIME_VERSION}.tgz"
    if not path.exists():
        if not shutil.which("npm"):
            raise ConfigError(f"The page needs ONNX Runtime Web. Install npm, or put its package at {path}.")
        console.print(f"Fetching ONNX Runtime Web {RUNTIME_VERSION} with npm")
        with tempfile.TemporaryDirectory() as working_directory, write_atomically(path) as temporary_path:
            command = ["npm", "pack", "--loglevel=error", f"onnxruntime-web@{RUNTIME_VERSION}"]
            if (
                result := subprocess.run(command, cwd=working_directory, capture_output=True, text=True)
            ).returncode:
                raise DataError(f"npm failed: {result.stderr.strip()[:300]}\nPut the package at {path}.")
            shutil.move(Path(working_directory, path.name), temporary_path)
    if hash_file(path) != RUNTIME_SHA256:
        raise DataError(f"{path} is not the published package. Delete it, and export again.")
    return path
