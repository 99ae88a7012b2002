"""An evidence bundle: a directory whose files are all covered by the hashes in `SHA256SUMS`."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from truejepa.errors import DataError
from truejepa.files import JsonFileModel, hash_file
from truejepa.report import Federation, Training

SUMS, BUNDLE_JSON, MODEL_CARD = "SHA256SUMS", "bundle.json", "README.md"
WEIGHTS = "model.safetensors"
MAX_SUMS_BYTES = 2**20
# Files that git and file managers create. Verification ignores them.
IGNORED_PREFIXES = ".git", ".DS_Store", "._", "Thumbs.db", "desktop.ini"


class Bundle(JsonFileModel):
    """What the checkpoint held besides weights, so that the model can be evaluated again from the bundle."""

    format_version: Literal[1, 2, 3] = 3
    checkpoint_sha256: str
    config_sha256: str | None = None
    """The hash of the config before its local paths were redacted."""
    withheld_means: dict[str, str] = Field(default_factory=dict)
    """By stream, the SHA-256 of the mean training image, which is NaN in every weights file."""
    run: dict[str, Any]
    training: Training
    curves: dict[str, dict[int, float]]
    federation: Federation | None = None
    rivals: tuple[Annotated[str, StringConstraints(pattern=r"^[\w.+-]+$")], ...] = ()


def get_control_filename(control: str) -> str:
    return f"control-{control}.safetensors"


def is_bundle(directory: Path) -> bool:
    """True even if one file is missing. `SHA256SUMS` alone is not enough: a dataset may have one too."""
    return sum((directory / name).exists() for name in (SUMS, BUNDLE_JSON, WEIGHTS)) > 1


def write_checksums(directory: Path) -> str:
    """Write `SHA256SUMS` in `sha256sum` format. Return the listing's hash, which identifies the bundle."""
    listing = "".join(f"{hash_file(path)}  {path.name}\n" for path in sorted(directory.iterdir())).encode()
    (directory / SUMS).write_bytes(listing + _build_checksum_footer(listing))
    return hashlib.sha256(listing).hexdigest()


def verify_checksums(directory: Path, *, allow_extra_files: bool = False) -> str:
    """Return the bundle's hash. Raise `DataError` if a file was changed, removed or added."""
    remedy, checksums_path = "Get the bundle again from its source.", directory / SUMS
    content = (
        checksums_path.read_bytes()
        if checksums_path.is_file() and checksums_path.stat().st_size < MAX_SUMS_BYTES
        else b""
    )
    listing = content[: -len(_build_checksum_footer(b""))]
    if content != listing + _build_checksum_footer(listing):
        raise DataError(f"{checksums_path} is missing or was changed. {remedy}")
    expected = {line[66:]: line[:64] for line in listing.decode(errors="replace").splitlines()}
    # Only directory entries are read, so a path in the listing cannot escape the directory.
    present = {path.name: path for path in directory.iterdir() if path.name != SUMS}
    mismatches = [f"{name} is missing" for name in expected if name not in present]
    mismatches += [
        f"{name} was changed"
        for name in expected
        if name in present and not (present[name].is_file() and hash_file(present[name]) == expected[name])
    ]
    added = (
        []
        if allow_extra_files
        else sorted(n for n in present.keys() - expected if not n.startswith(IGNORED_PREFIXES))
    )
    if mismatches or added:
        remedy = remedy if mismatches else "Remove the added files."
        mismatches += [f"{name} was added" for name in added]
        raise DataError(
            f"The bundle {directory} does not match its hashes: {'; '.join(mismatches)}. {remedy}"
        )
    return hashlib.sha256(listing).hexdigest()


def _build_checksum_footer(listing: bytes) -> bytes:
    """A comment line with the listing's hash, so that a corrupt listing is not reported as a corrupt file."""
    return f"# bundle {hashlib.sha256(listing).hexdigest()}\n".encode()
