"""Downloads the data set that an `hf://` address names."""

import glob
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub.constants import HF_PROTOCOL, HF_URI_TYPE_PREFIXES

from truejepa.errors import ConfigError, DataError


def download_data_set(address: str) -> Path:
    """Download into the Hugging Face cache, so that a second attempt reuses what the first fetched."""
    uri = _parse_address(address)
    # The client reads these as wildcard patterns, and a name may contain brackets.
    pattern = glob.escape(uri.path_in_repo.rstrip("/"))
    try:
        directory = huggingface_hub.snapshot_download(
            uri.id,
            repo_type="dataset",
            revision=uri.revision,
            allow_patterns=[pattern, f"{pattern}/*"] if pattern else None,
        )
    # The errors of its HTTP library, which changes between versions, pass through.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise DataError(
            f"Cannot download {address} ({cause}). Check the name and the connection, "
            "and for private data, set HF_TOKEN."
        ) from error
    if not (path := Path(directory, uri.path_in_repo)).exists():
        raise DataError(f"The data set {uri.id} has no {uri.path_in_repo or 'files'}. Correct the address.")
    return path


def _parse_address(address: str) -> huggingface_hub.HfUri:
    usage = f"Write a Hugging Face data set as hf://OWNER/NAME[@REVISION][/PATH], not {address}."
    location = address.removeprefix(HF_PROTOCOL)
    # The client would take an address without a type for a model's.
    if location.partition("/")[0] not in HF_URI_TYPE_PREFIXES:
        location = f"datasets/{location}"
    try:
        uri = huggingface_hub.parse_hf_uri(HF_PROTOCOL + location)
    except ValueError as error:
        raise ConfigError(usage) from error
    if uri.type != "dataset" or ".." in PurePosixPath(uri.path_in_repo).parts:
        raise ConfigError(usage)
    return uri
