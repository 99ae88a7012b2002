"""`train` or `eval`, as the function that Hydra calls for each job."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig
from omegaconf.errors import OmegaConfBaseException

from truejepa import signals
from truejepa.cli.config import resolve_config
from truejepa.cli.failure import exit_with_error
from truejepa.errors import ConfigError, TrueJepaError
from truejepa.models.checkpoint import CHECKPOINT, Checkpoint
from truejepa.report import REPORT_JSON, Report

USER_ERRORS = TrueJepaError, OSError, OmegaConfBaseException

Value = float | list[float] | None


@dataclass
class Command:
    name: str
    check: Callable[[DictConfig, Path], object]
    """Validates the settings, and does no other work."""
    perform: Callable[[DictConfig, Path], None]
    after_sweep: Callable[[], None] | None = None
    """Called after `hydra.main` returns, because `Launcher` has no end-of-sweep hook."""

    def __call__(self, config: DictConfig) -> Value:
        """For a single run, or a job of one of Hydra's own launchers."""
        state = HydraConfig.get()
        try:
            if state.mode == RunMode.RUN and state.runtime.choices["hydra/launcher"] == "slurm":
                raise ConfigError("Hydra submits only sweeps. Add -m, even for one job.")
            self.execute_job(config)
            return read_optimized_metric(config, Path(state.runtime.output_dir))
        except signals.Stopped as stop:
            exit_with_error(
                f"{stop} To resume, repeat the command with hydra.run.dir={state.runtime.output_dir}"
            )
        except USER_ERRORS as error:
            if state.mode == RunMode.MULTIRUN:
                # The other jobs continue. Hydra then prints this without a traceback, and exits with 1.
                raise CompactHydraException(f"Error: {error}") from None
            exit_with_error(error)

    def execute_job(self, config: DictConfig) -> None:
        with signals.defer_signals():
            resolve_config(config)
            self.perform(config, Path(HydraConfig.get().runtime.output_dir))


def get_result_file(config: Mapping[Any, Any]) -> str | Path:
    """The file that a complete job writes."""
    return REPORT_JSON if config.get("evaluate", True) else CHECKPOINT


def read_optimized_metric(config: DictConfig, directory: Path) -> Value:
    """What a sweeper optimises. Ranks that did not evaluate have no report to read yet."""
    if not (requested := config.optimized_metric) or not (directory / get_result_file(config)).exists():
        return None
    metrics = Report.read(directory / REPORT_JSON).metrics if (directory / REPORT_JSON).exists() else {}
    values = {name: record.value for name, record in metrics.items()}
    if (directory / CHECKPOINT).exists():
        curves = Checkpoint(directory / CHECKPOINT).curves
        values |= {name: curve[max(curve)] for name, curve in curves.items() if name.startswith("val/")}
    defined = {name: value for name, value in values.items() if value is not None}
    names = list(map(str, requested)) if isinstance(requested, ListConfig) else [str(requested)]
    if missing := [name for name in names if name not in defined]:
        raise ConfigError(
            f"The run in {directory} is complete, but has no value of {missing[0]}. "
            f"Make optimized_metric one of {', '.join(defined)}."
        )
    return [defined[name] for name in names] if isinstance(requested, ListConfig) else defined[names[0]]
