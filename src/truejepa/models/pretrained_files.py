"""Locates the files of a pretrained model, on the Hugging Face Hub or in a local directory."""

import os
from dataclasses import dataclass
from pathlib import Path

from truejepa.errors import ConfigError, DataError
from truejepa.progress import console

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
DIRECTORY_VARIABLE = "TRUEJEPA_ENCODER_DIRECTORY"


@dataclass(frozen=True)
class PretrainedFiles:
    """A local `directory`, or else the Hub repository `name` at the commit `revision`."""

    name: str | None
    revision: str | None
    directory: Path | None

    @property
    def label(self) -> str:
        return str(self.directory or self.name)

    def fetch_file(self, filename: str) -> Path:
        if self.directory is None:
            return _download_file(str(self.name), filename, self.revision)
        if not (path := self.directory / filename).is_file():
            raise DataError(
                f"{self.directory} has no {filename}. Set model.encoder.directory to a model that was saved "
                "in safetensors format, with its configuration files. Pickled weights are never loaded."
            )
        return path


def locate_files(name: str | None, revision: str | None, directory: str | None) -> PretrainedFiles:
    """Resolve `revision` to a commit, so that all files come from the same one."""
    if directory is not None:
        for candidate in directory, os.environ.get(DIRECTORY_VARIABLE):
            if candidate and (path := Path(candidate).expanduser()).is_dir():
                return PretrainedFiles(name, None, path)
        raise DataError(
            f"The encoder's pretrained files are not at model.encoder.directory={directory}. Correct that "
            f"setting or, for a stored model, set the environment variable {DIRECTORY_VARIABLE} to a copy."
        )
    if name is None:
        raise ConfigError("Set model.encoder.name to a Hugging Face repository, or model.encoder.directory.")
    if name.startswith(("/", ".", "~")):
        raise ConfigError(f"model.encoder.name={name} is a path. Set model.encoder.directory={name} instead.")
    # The Hub's cache names a snapshot's directory after its commit.
    return PretrainedFiles(name, _download_file(name, CONFIG_FILE, revision).parent.name, None)


def _download_file(name: str, filename: str, revision: str | None) -> Path:
    """A cached file is used without a request."""
    import huggingface_hub as hub

    try:
        if isinstance(cached := hub.try_to_load_from_cache(name, filename, revision=revision), str):
            return Path(cached)
        console.print(f"Downloading {filename} of {name} from Hugging Face, once.")
        return Path(hub.hf_hub_download(name, filename, revision=revision))
    # The errors of its HTTP library, which changes between versions, pass through.
    except Exception as error:
        raise DataError(
            f"Cannot download {filename} of {name} at revision {revision or 'main'} from Hugging Face "
            f"({type(error).__name__}). Check model.encoder.name and the connection, run `hf auth login` for "
            "a gated model, or set model.encoder.directory. Only safetensors weights are loaded."
        ) from error
