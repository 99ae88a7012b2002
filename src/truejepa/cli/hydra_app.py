"""Starting Hydra for `train` and `eval`, alone or as a sweep."""

import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from truejepa.cli.command import Command
from truejepa.cli.config import get_base_whitelist
from truejepa.cli.failure import report_errors
from truejepa.cli.sweeps.local import LocalLauncher
from truejepa.cli.sweeps.slurm import SlurmLauncher

TEXT_KEYS = (
    "baseline",
    "ckpt_path",
    "data.training_source",
    "hydra.run.dir",
    "hydra.sweep.dir",
    "init_from",
)


class RunFolder(Callback):
    """Creates the run directory, since Hydra would report a failure to do so with a traceback."""

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        directory = Path(str(config.hydra.run.dir)).absolute()
        with report_errors():
            new = [path for path in (directory, *directory.parents) if not path.exists()]
            atexit.register(_remove_if_empty, new)
            directory.mkdir(parents=True, exist_ok=True)


def _remove_if_empty(directories: list[Path]) -> None:
    """Remove the directories that were created for a rejected run."""
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()


def run(command: Command) -> None:
    is_sweep = not {"-m", "--multirun"}.isdisjoint(sys.argv)
    sys.argv[1:] = [quote_override(argument, is_sweep) for argument in sys.argv[1:]]
    for launcher in LocalLauncher, SlurmLauncher:
        Plugins.instance().register(launcher)
    hydra.main("pkg://truejepa.conf", command.name, execution_whitelist=get_base_whitelist())(command)()
    if command.after_sweep:
        command.after_sweep()


def quote_override(argument: str, is_sweep: bool) -> str:
    """Quote a URI or path. Hydra's grammar rejects `=` and accents, and reads 2024_01 as a number."""
    key, _, value = argument.partition("=")
    if key not in TEXT_KEYS and not key.endswith(".source"):
        return argument
    if key.endswith(".dir"):
        # A shell leaves this tilde as it is, and Hydra would make a directory of that name.
        value = os.path.expanduser(value)  # noqa: PTH111 (a Path would rewrite the rest)
        argument = f"{key}={value}"
    with suppress(HydraException):
        [override] = OverridesParser.create().parse_overrides([argument])
        if isinstance(override.value(), str | QuotedString | None) or (
            is_sweep and override.is_sweep_override()
        ):
            return argument
    values = value.split(",") if is_sweep and key != "baseline" else [value]
    return f"{key}=" + ",".join('"{}"'.format(text.replace('"', r"\"")) for text in values)
