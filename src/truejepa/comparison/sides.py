"""From the paths that a user names to the sides of a comparison: one for each recipe, with its seeds."""

import json
import shlex
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from truejepa.comparison.schema import COMPARISON_JSON, Comparison
from truejepa.errors import ConfigError, DataError
from truejepa.files import hash_json
from truejepa.recipe import (
    ADDED_KEYS,
    VARIANT,
    flatten_config,
    get_implied_value,
    list_differing_keys,
    normalize_config,
)
from truejepa.report import CONFIG_YAML, REPORT_JSON, SAMPLES_CSV, STATUS_JSON, JobStatus, Report

# Overrides that do not distinguish recipes.
NON_RECIPE_OVERRIDES = "seed=", "ckpt_path=", "logger", "baseline=", "primary=", "optimized_metric="


class Member(NamedTuple):
    """A samples file, with the report, settings and overrides of its run, if it has one."""

    samples: Path
    report: Report | None = None
    settings: dict[str, Any] = {}  # noqa: RUF012
    overrides: tuple[str, ...] = ()


@dataclass(frozen=True)
class Side:
    name: str
    members: tuple[Member, ...]

    @property
    def reports(self) -> list[Report]:
        return [member.report for member in self.members if member.report]


def find_sides(paths: Sequence[Path], baseline: Sequence[str] = ()) -> list[Side]:
    """The baseline first: the first path, or its recipe that has the settings in `baseline`."""
    sides = find_recipes(paths[0].expanduser())
    if not baseline and len(sides) > 1 and (stored_path := paths[0].expanduser() / COMPARISON_JSON).exists():
        baseline = [Comparison.read(stored_path).baseline]
    if baseline:
        sides = order_by_baseline(sides, baseline)
    elif len(sides) > 1:
        raise ConfigError(f"{paths[0]} holds several recipes. {_format_choices(sides)}")
    for path in paths[1:]:
        recipes = find_recipes(path.expanduser())
        sides += (
            [replace(side, name=f"{path}: {side.name}") for side in recipes] if len(recipes) > 1 else recipes
        )
    if len(sides) < 2:
        raise ConfigError(
            f"{paths[0]} holds seeds of one recipe. Name two sides: compare BASELINE CANDIDATE."
        )
    if len({side.name for side in sides}) < len(sides):
        raise ConfigError("A path is named twice. Name each side once.")
    return sides


def order_by_baseline(sides: list[Side], baseline: Sequence[str]) -> list[Side]:
    """`baseline` is a side's name, or settings that only one side has."""
    requested = ",".join(baseline)
    matches = [side for side in sides if side.name == requested] or [
        side
        for side in sides
        if all(_has_settings(side.members[0], setting) for setting in requested.split(","))
    ]
    if len(matches) != 1:
        raise ConfigError(f"{len(matches)} recipes have {requested}. {_format_choices(matches or sides)}")
    return sorted(sides, key=lambda side: side is not matches[0])


def list_unfinished_runs(paths: Sequence[Path]) -> list[Path]:
    """The directories of runs that have no report."""
    directories = (
        directory
        for path in paths
        if path.expanduser().is_dir()
        for directory in list_run_directories(path.expanduser())
    )
    return [directory for directory in directories if not (directory / REPORT_JSON).exists()]


def find_recipes(path: Path) -> list[Side]:
    if path.is_file():
        if path.suffix in (".ckpt", ".html"):
            raise DataError(f"{path} holds no samples. Name the run's directory.")
        is_runs_own = path.name in (SAMPLES_CSV, REPORT_JSON) and path.with_name(REPORT_JSON).exists()
        return [Side(str(path), (_read_run(path.parent) if is_runs_own else Member(path),))]
    if not path.is_dir():
        raise DataError(f"Nothing is at {path}. Name a run, a directory of runs, or a samples CSV.")
    runs = [
        _read_run(directory) for directory in list_run_directories(path) if (directory / REPORT_JSON).exists()
    ]
    if not runs:
        files = sorted(path.rglob(SAMPLES_CSV)) or sorted(path.rglob("*.[cCtT][sS][vV]"))
        if not files or list_unfinished_runs([path]):
            raise DataError(f"{path} holds no finished run and no samples CSV. Finish the run first.")
        return [Side(str(path), tuple(map(Member, files)))]
    # Runs of one recipe may differ in hardware or evaluation. If a seed repeats, those keys count too.
    groups = _group_runs(runs, VARIANT)
    if any(map(_find_repeated_seed, groups)):
        groups = _group_runs(runs, ("",))
    for group in groups:
        if pair := _find_repeated_seed(group):
            raise DataError(f"{pair} have the same settings and seed, so they count once. Move one away.")
    return [Side(name, tuple(group)) for name, group in zip(_name_recipes(path, groups), groups, strict=True)]


def list_run_directories(directory: Path) -> list[Path]:
    """Follows symlinks, since a directory of seeds often consists of them. Jobs are in numeric order."""
    if (directory / REPORT_JSON).exists() or (directory / "checkpoints/last.ckpt").exists():
        return [directory]
    if (status := directory / STATUS_JSON).exists():
        # A job whose settings were rejected is not a result of any recipe.
        return [] if JobStatus.read(status).state == "refused" else [directory]
    children = sorted(directory.iterdir(), key=lambda child: (len(child.name), child.name))
    inner = (c for c in children if c.is_dir() and not directory.resolve().is_relative_to(c.resolve()))
    return [run for child in inner for run in list_run_directories(child)]


def _read_run(directory: Path) -> Member:
    config, status, settings = directory / CONFIG_YAML, directory / STATUS_JSON, {}
    if config.exists():
        try:
            settings = flatten_config(dict(yaml.load(config.read_bytes(), yaml.CSafeLoader)))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise DataError(f"{config} is damaged. Restore it, or evaluate the run again.") from error
    report = Report.read(directory / REPORT_JSON)
    if report.training and report.training.selection is None:
        # The checkpoint may be of a run that was interrupted.
        settings["trainer.max_steps"] = report.training.steps
    elif report.training and report.training.selection == "callback":
        # Seeds differ in their best step, yet form one recipe, apart from that of their last checkpoints.
        settings["trainer.max_steps"] = f"best of {settings.get('trainer.max_steps')}"
    settings.pop("seed", None)
    overrides = JobStatus.read(status).overrides if status.exists() else ()
    recipe_overrides = tuple(
        override for override in overrides if not override.lstrip("+~").startswith(NON_RECIPE_OVERRIDES)
    )
    return Member(directory / SAMPLES_CSV, report, settings, recipe_overrides)


def _group_runs(runs: list[Member], prefixes: tuple[str, ...]) -> list[list[Member]]:
    groups = defaultdict(list)
    for run in runs:
        groups[json.dumps(normalize_config(run.settings, prefixes), sort_keys=True, default=str)].append(run)
    return list(groups.values())


def _find_repeated_seed(runs: list[Member]) -> str | None:
    first: dict[int, Member] = {}
    for run in runs:
        assert run.report
        if (other := first.setdefault(run.report.provenance.seed, run)) is not run:
            return f"{other.samples.parent} and {run.samples.parent}"
    return None


def _name_recipes(path: Path, groups: list[list[Member]]) -> list[str]:
    """Name each recipe by its distinguishing overrides, or else by the settings that differ."""
    if len(groups) == 1:
        return [str(path)]
    runs = [group[0] for group in groups]
    keys = {key for run in runs for key in list_differing_keys(runs[0].settings, run.settings)}

    def is_distinguishing(override: str) -> bool:
        key = override.partition("=")[0].lstrip("+~")
        return (key in keys or key not in runs[0].settings) and not all(override in r.overrides for r in runs)

    typed = [
        ",".join(map(_shorten_path, filter(is_distinguishing, run.overrides))) or "defaults" for run in runs
    ]
    if len(set(typed)) == len(runs) and typed.count("defaults") == sum(not run.overrides for run in runs):
        return typed
    return [
        ",".join(
            _shorten_path(f"{key}={run.settings.get(key, get_implied_value(key))}") for key in sorted(keys)
        )
        for run in runs
    ]


def _shorten_path(override: str) -> str:
    """A sweep sends its side names to W&B, so they hold a path's last component and a hash of the rest."""
    key, _, value = override.partition("=")
    path = Path(value.strip("'\""))
    is_shortened = key.endswith(("init_from", "encoder.directory")) and len(path.parts) > 1
    return f"{key}={path.name}#{hash_json(str(path))[:4]}" if is_shortened else override


def _has_settings(run: Member, setting: str) -> bool:
    """A key may leave out its leading parts, and 1e-3 is 0.001."""
    key, _, text = setting.partition("=")
    values = [value for name, value in (ADDED_KEYS | run.settings).items() if f".{name}".endswith(f".{key}")]
    with suppress(ValueError):
        if float(text) in values:
            return True
    is_typed = any(
        f".{typed}".replace("/", ".").endswith(f".{setting}".replace("/", ".")) for typed in run.overrides
    )
    return is_typed or any(str(value).lower() == text.lower() for value in values)


def _format_choices(sides: list[Side]) -> str:
    return "Give --baseline, or a sweep's baseline=, one of these:" + "".join(
        f"\n  {shlex.quote(side.name)}" for side in sides
    )
