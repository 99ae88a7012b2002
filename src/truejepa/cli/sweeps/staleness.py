"""Refuses to continue a sweep whose stored jobs ran on other data or code."""

from collections.abc import Iterable
from pathlib import Path

from truejepa.cli.sweeps.inputs import JobInputs, read_stored_inputs
from truejepa.errors import ConfigError

RUN_AGAIN = "To run the jobs again and keep the stored ones, give a new hydra.sweep.dir."


def check_stored_jobs(directories: Iterable[Path], current: JobInputs, *, allow_code_change: bool) -> None:
    stored = {directory: inputs for directory in directories if (inputs := read_stored_inputs(directory))}
    for directory, inputs in stored.items():
        if changed := inputs.list_changed_data(current):
            raise ConfigError(
                f"The data at {changed[0]} has changed since the job in {directory} ran. {RUN_AGAIN}"
            )
    for directory, inputs in stored.items():
        if (changed := inputs.list_changed_code(current)) and not allow_code_change:
            raise ConfigError(
                f"The code of {', '.join(changed)} has changed since the job in {directory} ran. {RUN_AGAIN} "
                "If the change does not affect the training done so far, add allow_code_change=true: "
                "the jobs of this command then keep their weights, and are resumed and evaluated again. "
                "A benchmark also keeps its finished studies."
            )
