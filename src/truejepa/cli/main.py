"""The `truejepa` command. Each subcommand imports what it needs, so `--help` is instant."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from truejepa.cli.compare import compare
from truejepa.cli.failure import report_errors
from truejepa.cli.recordings import import_recordings
from truejepa.errors import ConfigError, build_missing_extra_error

app = typer.Typer(
    help="Train ViT JEPA world models on pixels and touch, and learn whether they are any good.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

FOR_HYDRA = {"allow_extra_args": True, "ignore_unknown_options": True}


@app.command(context_settings=FOR_HYDRA, add_help_option=False)
def train(context: typer.Context) -> None:
    """Train, then evaluate. Takes overrides such as experiment=swipe_dot seed=1."""
    from truejepa.cli.train import main

    sys.argv[1:] = context.args
    main()


@app.command("eval", context_settings=FOR_HYDRA, add_help_option=False)
def evaluate(context: typer.Context) -> None:
    """Evaluate ckpt_path=PATH, or an adapter +model._target_=CLASS. data.source selects other data."""
    from truejepa.cli.eval import main

    sys.argv[1:] = context.args
    main()


app.command("import")(import_recordings)
app.command()(compare)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="The directory of a finished run.")],
    dest: Annotated[Path | None, typer.Argument(help="A new directory. Default: RUN/bundle.")] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="For a directory that eval.py wrote.")] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Add the encoder and predictor as ONNX.")] = False,
    page: Annotated[
        bool, typer.Option("--page", help="Add those, and a page that plays swipe-dot. It runs npm once.")
    ] = False,
    env_module: Annotated[
        list[str] | None, typer.Option(help="A module to import, which registers the run's encoder.")
    ] = None,
) -> None:
    """Make a bundle of evidence that others can verify: weights, reports, hashes and a model card."""
    from omegaconf import OmegaConf

    from truejepa.cli.config import prepare_envs
    from truejepa.export import evidence
    from truejepa.reporting.terminal import out

    with report_errors():
        prepare_envs(OmegaConf.create({"env_modules": env_module or []}))
        dest = (dest or run / "bundle").expanduser()
        digest = evidence.export(run.expanduser(), dest, checkpoint, onnx=onnx, page=page)
        out.print(f"Bundle: {dest}\nIts hash, to publish separately: {digest}", soft_wrap=True)


@app.command()
def dashboard(project: Annotated[str, typer.Argument(metavar="ENTITY/PROJECT")]) -> None:
    """Save truejepa's dashboard as a new view of a W&B project."""
    from truejepa.reporting.tracking import Destination, wrap_wandb_errors

    with report_errors(), wrap_wandb_errors():
        if not (destination := Destination.from_path(project)).entity or not destination.project:
            raise ConfigError(f"Name the project as ENTITY/PROJECT, unlike {project}.")
        if not find_spec("wandb_workspaces"):
            raise build_missing_extra_error("The dashboard", "dashboard")
        from truejepa.reporting.dashboard import build_dashboard

        build_dashboard(destination.entity, destination.project).save()


@app.command()
def inspect(
    source: Annotated[str, typer.Argument(help="A directory of shards, a source URI, or a bundle.")],
    sheet: Annotated[
        Path | None,
        typer.Option(help="Where to save the contact sheet. Default: contact-sheet-HASH.png, here."),
    ] = None,
) -> None:
    """Check a source's hashes, list its spec and groups, and draw a contact sheet. Or verify a bundle."""
    from truejepa import bundle
    from truejepa.data.sources import load_episodes
    from truejepa.files import write_atomically
    from truejepa.report import REPORT_JSON, Report
    from truejepa.reporting.contact_sheet import contact_sheet
    from truejepa.reporting.terminal import out, print_report, print_shards

    with report_errors():
        if bundle.is_bundle(directory := Path(source).expanduser()):
            digest = bundle.verify_checksums(directory)
            print_report(Report.read(directory / REPORT_JSON))
            out.print(f"\nEvery file matches its SHA-256 hash. Bundle: {digest}", soft_wrap=True)
            return
        if sheet and sheet.suffix.lower() != ".png":
            raise ConfigError(f"The contact sheet is a PNG file. End --sheet with .png, unlike {sheet}.")
        shards = load_episodes(source, rehashes=True)
        print_shards(shards)
        sheet = sheet or Path(f"contact-sheet-{shards.sha256[:8]}.png")
        with write_atomically(sheet) as temporary_path:
            contact_sheet(shards).savefig(temporary_path, format="png")
        out.print(f"\nContact sheet: {sheet}", soft_wrap=True)
