"""Errors that a user can fix. Each message names the cause and the remedy."""


class TrueJepaError(Exception):
    """The command line prints these without a traceback."""


class ConfigError(TrueJepaError):
    """A setting is unknown, out of range, or does not fit the data."""


class MissingDependencyError(ConfigError):
    """An optional library is not installed."""


def build_missing_extra_error(feature: str, extra: str) -> MissingDependencyError:
    command = f"pip install '.[{extra}]'"
    if extra == "onnx":
        return build_missing_library_error(feature, "onnxruntime and onnxscript", f"{command} onnxruntime")
    return MissingDependencyError(f"{feature} needs an extra. In the checkout, run: {command}")


def build_missing_library_error(feature: str, library: str, command: str) -> MissingDependencyError:
    """For the libraries that pyproject.toml installs only on Python 3.14."""
    return MissingDependencyError(
        f"{feature} needs {library}. In the checkout, run: {command}\n"
        "If pip finds no wheel, as on Python 3.15, use Python 3.14 for this command: "
        "`make setup` installs it with every library into .venv."
    )


class DataError(TrueJepaError):
    """A source, shard or recording is missing, damaged or inconsistent."""


class CheckpointError(TrueJepaError):
    """A checkpoint is missing, damaged, or belongs to another run."""


class TrainingError(TrueJepaError):
    """Training cannot continue."""


class ResidencyError(TrueJepaError):
    """Data that must stay with a federated participant was about to be sent."""
