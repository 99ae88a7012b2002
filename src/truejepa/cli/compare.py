"""`truejepa compare`. The work is imported late, so that `--help` is instant."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from truejepa.cli.failure import report_errors
from truejepa.errors import ConfigError


def compare(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="BASELINE CANDIDATE",
            help="Each is a run, a directory of seeds or a samples CSV. Or one sweep, with --baseline.",
        ),
    ],
    baseline: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE", help="The settings of the recipe that the others are compared with."
        ),
    ] = None,
    primary: Annotated[
        str | None,
        typer.Option(
            metavar="METRIC",
            help="The primary metric. Default: contact_mse, state_probe_error, success_rate or return.",
        ),
    ] = None,
    lower: Annotated[list[str] | None, typer.Option(metavar="METRIC", help="Lower is better here.")] = None,
    higher: Annotated[list[str] | None, typer.Option(metavar="METRIC", help="Higher is better here.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write. Default: outputs/DATE/TIME.")
    ] = None,
    wandb: Annotated[
        str | None, typer.Option(metavar="[ENTITY/]PROJECT", help="Also send the result to W&B.")
    ] = None,
) -> None:
    """Say whether each candidate is really better than the baseline, over episodes and seeds."""
    from truejepa.comparison import analysis, sides
    from truejepa.comparison.directions import Direction
    from truejepa.comparison.schema import COMPARISON_JSON, Comparison
    from truejepa.reporting.comparison_output import COMPARISON_HTML, print_comparison, write_comparison

    with report_errors():
        if conflicting := {*(lower or ())} & {*(higher or ())}:
            raise ConfigError(f"Give {min(conflicting)} to --lower or to --higher, not to both.")
        directions: dict[str, Direction] = dict.fromkeys(lower or (), "lower")
        directions.update(dict.fromkeys(higher or (), "higher"))
        found_sides = sides.find_sides(paths, baseline or ())
        if len(paths) == 1 and not primary and (stored_path := paths[0] / COMPARISON_JSON).exists():
            primary = Comparison.read(stored_path).primary_metric
        comparison = analysis.compare(found_sides, primary, directions, sides.list_unfinished_runs(paths))
        directory = out.expanduser() if out else Path(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S-%f}")
        media = write_comparison(comparison, directory)
        print_comparison(comparison, directory / COMPARISON_HTML)
        if wandb:
            from truejepa.reporting.tracking import Destination, send_comparison

            send_comparison(Destination.from_path(wandb), comparison, media, directory)
