"""Maps jobs to numbers, so that a repeated or extended sweep finds each job's directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from truejepa.files import JsonFileModel, hash_json
from truejepa.frozen_model import FrozenModel
from truejepa.recipe import VARIANT, normalize_config

SWEEP_JSON = "sweep.json"


class SweepEntry(FrozenModel):
    recipe_sha256: str
    settings_sha256: str
    slurm_job: str | None = None


class _SweepIndexFile(JsonFileModel):
    format_version: Literal[1] = 1
    jobs: tuple[SweepEntry, ...] = ()
    choices: dict[str, str] = Field(default_factory=dict, description="`baseline` and `primary`, if named")


class SweepIndex:
    def __init__(self, directory: Path) -> None:
        self.path = directory / SWEEP_JSON
        stored = _SweepIndexFile.read(self.path) if self.path.exists() else _SweepIndexFile()
        self.entries, self.choices = list(stored.jobs), stored.choices
        self._taken: set[int] = set()

    def assign_numbers(self, requested: Sequence[SweepEntry]) -> list[int]:
        """A job gets the number of one with the same settings, or else of an unused one with the same recipe.

        So a job resumes after a change of hardware, logger or evaluation, yet a sweep over those has a
        directory for each value.
        """
        numbers = {entry.settings_sha256: number for number, entry in enumerate(self.entries)}
        self._taken |= {numbers[new.settings_sha256] for new in requested if new.settings_sha256 in numbers}
        for new in (entry for entry in requested if entry.settings_sha256 not in numbers):
            same_recipe = (n for n, old in enumerate(self.entries) if old.recipe_sha256 == new.recipe_sha256)
            number = next((n for n in same_recipe if n not in self._taken), len(self.entries))
            if number == len(self.entries):
                self.entries.append(new)
            self.entries[number] = new.model_copy(update={"slurm_job": self.entries[number].slurm_job})
            self._taken.add(number)
            numbers[new.settings_sha256] = number
        return [numbers[entry.settings_sha256] for entry in requested]

    def record_submission(self, number: int, slurm_job: str) -> None:
        self.entries[number] = self.entries[number].model_copy(update={"slurm_job": slurm_job})

    def save(self) -> None:
        _SweepIndexFile(jobs=tuple(self.entries), choices=self.choices).write(self.path)


def hash_settings(config: Mapping[str, Any]) -> str:
    """Hash all that a job's files depend on, which excludes the sweep's location."""
    unrecorded = (
        "optimized_metric",
        "baseline",
        "primary",
        "allow_code_change",
        "logger.save_dir",
        "logger.group",
        "logger.recipe",
        "logger.name",
    )
    return hash_json({key: value for key, value in normalize_config(config).items() if key not in unrecorded})


def build_entry(config: Mapping[str, Any], *, is_valid: bool) -> SweepEntry:
    """A job with invalid settings matches no other, so that it never reuses another job's directory."""
    variant = normalize_config(config, (*VARIANT, "data.source", "ckpt_path") if is_valid else ("",))
    return SweepEntry(recipe_sha256=hash_json(variant), settings_sha256=hash_settings(config))
