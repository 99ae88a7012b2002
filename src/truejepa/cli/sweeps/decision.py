"""The comparison that a sweep over recipes ends with."""

from collections.abc import Callable, Sequence
from typing import Any

from omegaconf import DictConfig

from truejepa.cli.config import instantiate_target
from truejepa.cli.sweeps.sweep_index import SweepIndex
from truejepa.comparison import analysis, sides
from truejepa.comparison.schema import COMPARISON_JSON
from truejepa.errors import DataError
from truejepa.progress import console
from truejepa.recipe import list_differing_keys
from truejepa.reporting.comparison_output import (
    COMPARISON_HTML,
    COMPARISON_MD,
    FOREST_PNG,
    print_comparison,
    write_comparison,
)
from truejepa.reporting.tracker import WandbTracker
from truejepa.reporting.tracking import send_comparison

Defaults = Callable[[Sequence[str]], dict[str, Any]]
"""The config that some overrides give."""


def compare_sweep(sweep_index: SweepIndex, config: DictConfig, defaults: Defaults) -> None:
    """Compare all runs in the directory, which several commands may have added. `config` is any job's."""
    directory = sweep_index.path.parent
    choices = sweep_index.choices | {key: str(config[key]) for key in ("baseline", "primary") if config[key]}
    try:
        recipes = sides.find_recipes(directory)
        if len(recipes) < 2:
            return
        recipes = sides.order_by_baseline(
            recipes, [choices.get("baseline") or _find_nearest_recipe(recipes, defaults).name]
        )
        comparison = analysis.compare(
            recipes, choices.get("primary"), unfinished=sides.list_unfinished_runs([directory])
        )
    except DataError as error:
        # A sweep over data or horizons is valid, though its runs cannot be paired.
        for name in COMPARISON_JSON, COMPARISON_HTML, COMPARISON_MD, FOREST_PNG:
            (directory / name).unlink(missing_ok=True)
        console.print(f"No comparison: {error}")
        return
    sweep_index.choices = choices
    sweep_index.save()
    media = write_comparison(comparison, directory)
    print_comparison(comparison, directory / COMPARISON_HTML)
    if config.get("logger") and isinstance(logger := instantiate_target(config, "logger"), WandbTracker):
        send_comparison(logger.destination, comparison, media, directory)


def _find_nearest_recipe(recipes: list[sides.Side], defaults: Defaults) -> sides.Side:
    """The first recipe with the fewest swept settings that differ from their defaults."""
    runs = [side.members[0] for side in recipes]
    unswept = defaults([o for o in runs[0].overrides if all(o in run.overrides for run in runs)])
    swept = (
        {key for run in runs for key in list_differing_keys(runs[0].settings, run.settings)}
        if unswept
        else set()
    )
    return min(
        recipes, key=lambda side: len(swept & {*list_differing_keys(unswept, side.members[0].settings)})
    )
