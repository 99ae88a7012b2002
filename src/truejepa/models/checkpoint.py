"""Checkpoints: PyTorch archives of plain types, with an embedded SHA-256 checksum."""

import hashlib
import io
import mmap
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final, Literal

import numpy as np
import torch
from pydantic import ValidationError
from safetensors.torch import load_file

from truejepa import bundle
from truejepa.data.shards import Shards
from truejepa.data.sources import find_episodes, load_episodes
from truejepa.data.splits import SplitRule, TrainingDataIndex
from truejepa.episode import DataSpec
from truejepa.errors import CheckpointError, DataError
from truejepa.files import hash_file, hash_json, read_document, write_atomically
from truejepa.frozen_model import FrozenModel, format_validation_error
from truejepa.models.architecture import Architecture
from truejepa.models.image_means import compute_image_means, get_image_means, hash_tensor, list_missing_means
from truejepa.models.world_model import WorldModel
from truejepa.redaction import REDACTED_PATH
from truejepa.report import CONFIG_YAML, MODEL, RANDOM_ENCODER, Federation, Training

CHECKPOINT = Path("checkpoints/last.ckpt")
FORMAT_VERSION: Final = 5
# The checksum is stored in the zip archive's comment, which readers skip.
CHECKSUM_PREFIX = b"truejepa sha256 "
CHECKSUM_LENGTH = len(CHECKSUM_PREFIX) + 64

Curves = dict[str, dict[int, float]]
"""For each logged name, its value by step."""


class Run(FrozenModel):
    """Everything besides weights that evaluation needs to know of a training run."""

    format_version: Literal[1, 2, 3, 4, 5] = FORMAT_VERSION
    spec: DataSpec
    architecture: Architecture
    stride: int
    seed: int
    source: str
    data_sha256: str
    seen: TrainingDataIndex
    config: dict[str, Any]

    @property
    def is_fine_tuned(self) -> bool:
        """If so, `seen` also lists episodes of earlier runs, which `source` may lack."""
        return "init_from_sha256" in self.config


class Checkpoint:
    """Loaded from a checkpoint file, a run directory, or a bundle, which has no optimizer state.

    `training_source` locates the training data if it has moved, or if a bundle withholds its path.
    """

    def __init__(self, path: str | Path, training_source: str | Path | None = None) -> None:
        input_path = Path(path).expanduser()
        self.path = input_path / CHECKPOINT if (input_path / CHECKPOINT).is_file() else input_path
        self.contents = (
            _read_bundle(self.path) if bundle.is_bundle(self.path) else load_checkpoint_file(self.path)
        )
        record = self.contents["truejepa"]
        if (version := record["run"]["format_version"]) > FORMAT_VERSION:
            raise CheckpointError(f"{self.path} has format version {version}. Upgrade truejepa to read it.")
        try:
            self.run = Run.model_validate(record["run"])
            self.training = Training.model_validate(record["training"])
            self.federation = (
                Federation.model_validate(record["federation"]) if record.get("federation") else None
            )
        except ValidationError as error:
            raise CheckpointError(
                f"{self.path} is not valid ({format_validation_error(error)}). Use another."
            ) from error
        self.curves: Curves = record["curves"]
        self.rivals: list[str] = list(record.get("rivals", ()))
        """The names of the baseline models that a federated run also trained."""
        recorded_source = None if self.run.source == REDACTED_PATH else self.run.source
        self.training_source = recorded_source if training_source is None else str(training_source)
        self.withheld_means: dict[str, str] = record.get("withheld_means", {})
        """By stream, the SHA-256 of each mean image that a bundle omits."""
        self._restored_means: dict[str, torch.Tensor] = {}

    @property
    def sha256(self) -> str:
        return self.contents["truejepa"].get("checkpoint_sha256") or hash_file(self.path)

    @property
    def config_sha256(self) -> str:
        return self.contents["truejepa"].get("config_sha256") or hash_json(self.run.config)

    @property
    def requires_training_data(self) -> bool:
        """Whether the models cannot run until `restore_image_means` has been called."""
        return bool(self.withheld_means and not self._restored_means) and bool(
            list_missing_means(self.build_stored_model())
        )

    def build_model(self) -> WorldModel:
        return self._build_complete_model(MODEL)

    def build_baseline_model(self, name: str) -> WorldModel:
        return self._build_complete_model(name)

    def build_untrained_model(self) -> WorldModel:
        """The weights that this run started from, with seeded random ones in place of pretrained ones."""
        return self._build_complete_model(RANDOM_ENCODER)

    def build_stored_model(self, name: str = MODEL) -> WorldModel:
        """Build `MODEL`, `RANDOM_ENCODER` or a baseline as stored, with NaN for each withheld mean."""
        record = self.contents["truejepa"]
        if name == RANDOM_ENCODER:
            weights = record["initial_weights"]
        else:
            weights = extract_model_state(
                self.contents["state_dict"] if name == MODEL else record["rivals"][name]
            )
        with torch.device("meta"):
            model = WorldModel(self.run.spec, self.run.architecture)
        model.load_state_dict({key: tensor.clone() for key, tensor in weights.items()}, assign=True)
        if name == RANDOM_ENCODER:
            model.randomize_pretrained_weights(self.run.seed)
        return model.eval().requires_grad_(False)

    def read_report_config(self) -> dict[str, Any]:
        """The config of the report beside a run's checkpoint or in a bundle. Otherwise that of training."""
        is_in_run = self.path.match(str(CHECKPOINT))
        path = (self.path.parents[1] if is_in_run else self.path) / CONFIG_YAML
        config = read_document(path) if path.is_file() else None
        return config if isinstance(config, dict) else self.run.config

    def find_training_data(self) -> Shards | None:
        """Load `training_source`. None if it is unknown, cannot be loaded, or has changed since training."""
        shards = find_episodes(self.training_source)
        return shards if shards is not None and shards.sha256 == self.run.data_sha256 else None

    def find_seen_data(self, candidate: Shards) -> Shards | None:
        """`candidate` if it holds the episodes that the run has seen, or else the training data."""
        is_superset = candidate.sha256 == self.run.data_sha256 or self.run.seen.is_covered_by(
            candidate.entries
        )
        return candidate if is_superset else self.find_training_data()

    def recompute_image_means(self, shards: Shards, hashes: dict[str, str]) -> dict[str, torch.Tensor] | None:
        """Compute the mean images from the training data `shards`. None if they do not have `hashes`."""
        if any(self.run.spec.iterate_differences(shards.spec)):
            return None
        try:
            if self.federation:
                # Federated training fits the input scales on the public probe.
                held_out_groups = self.run.seen.list_held_out_groups(shards.entries)
                shards = load_episodes(self.federation.probe_source)
                episodes = np.flatnonzero([entry.group not in held_out_groups for entry in shards.entries])
            else:
                rule = SplitRule.model_validate(self.run.config["data"]["split"])
                episodes = rule.apply(shards.entries).train
        except DataError:
            return None
        means = compute_image_means(self.build_stored_model(), shards, episodes, self.run.stride)
        return means if all(hash_tensor(means[name]) == hashes[name] for name in hashes) else None

    def restore_image_means(self, shards: Shards) -> None:
        """Recompute the mean images that a bundle omits, for all models that are built afterwards."""
        means = self.recompute_image_means(shards, self.withheld_means)
        if means is None:
            raise self._build_missing_means_error(f", and {shards.directory} does not reproduce it")
        self._restored_means = {name: means[name] for name in self.withheld_means}

    def _build_complete_model(self, name: str) -> WorldModel:
        if self.requires_training_data:
            if self.training_source is None:
                raise self._build_missing_means_error()
            self.restore_image_means(load_episodes(self.training_source))
        model = self.build_stored_model(name)
        for stream, mean in self._restored_means.items():
            get_image_means(model)[stream].copy_(mean)
        return model

    def _build_missing_means_error(self, detail: str = "") -> DataError:
        return DataError(
            f"The bundle {self.path} omits the mean training image{detail}. Give the training data (hash "
            f"{self.run.data_sha256[:12]}) as load_model(BUNDLE, training_source=DATA), or as "
            "data.training_source=DATA to eval.py."
        )


def load_model(path: str | Path, training_source: str | Path | None = None) -> WorldModel:
    """The trained model in a checkpoint or a bundle: frozen, in float32, on the CPU.

    A bundle of recordings that are not exportable needs `training_source` to recompute its mean images.
    """
    checkpoint = Checkpoint(path, training_source)
    if training_source is not None and checkpoint.withheld_means:
        checkpoint.restore_image_means(load_episodes(training_source))
    return checkpoint.build_model()


def build_run_record(
    run: Run, training: Training, curves: Curves, initial_weights: dict[str, torch.Tensor]
) -> dict[str, Any]:
    """What every checkpoint holds under `truejepa`."""
    metadata = {"run": run.model_dump(mode="json"), "training": training.model_dump(mode="json")}
    return metadata | {"curves": curves, "initial_weights": initial_weights}


def iterate_by_step(curves: Curves) -> Iterator[tuple[int, dict[str, float]]]:
    for step in sorted({step for curve in curves.values() for step in curve}):
        yield step, {name: curve[step] for name, curve in curves.items() if step in curve}


def extract_model_state(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The model's part of the LightningModule's `state`, which also has the heads of loss terms."""
    return {name.removeprefix("model."): v for name, v in state.items() if name.startswith("model.")}


def hash_weights(model: WorldModel) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def _read_bundle(directory: Path) -> dict[str, Any]:
    bundle.verify_checksums(directory, allow_extra_files=True)
    record = bundle.Bundle.read(directory / bundle.BUNDLE_JSON).model_dump()

    def load_state(file: str) -> dict[str, torch.Tensor]:
        return {f"model.{name}": tensor for name, tensor in load_file(directory / file).items()}

    record["initial_weights"] = load_file(directory / bundle.get_control_filename(RANDOM_ENCODER))
    record["rivals"] = {name: load_state(bundle.get_control_filename(name)) for name in record["rivals"]}
    return {"state_dict": load_state(bundle.WEIGHTS), "truejepa": record}


def save_checkpoint_file(contents: dict[str, Any], path: Path) -> None:
    archive = io.BytesIO()
    torch.save(contents, archive)
    # An archive ends with the length of its comment, in two bytes.
    archive.seek(-2, io.SEEK_END)
    archive.write(CHECKSUM_LENGTH.to_bytes(2, "little"))
    archive.write(CHECKSUM_PREFIX + hashlib.sha256(archive.getbuffer()).hexdigest().encode())
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(archive.getbuffer())


def load_checkpoint_file(path: Path) -> dict[str, Any]:
    """Verify the checksum before parsing, and unpickle only tensors and plain types."""
    remedy = "Give the checkpoints/last.ckpt of a run, or copy it again."
    if not path.is_file():
        raise CheckpointError(f"No checkpoint file at {path}. Give the checkpoints/last.ckpt of a run.")
    if path.stat().st_size <= CHECKSUM_LENGTH:
        raise CheckpointError(f"Checkpoint {path} is empty or truncated. {remedy}")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raw:
        stored_checksum, digest = (
            raw[-CHECKSUM_LENGTH:],
            hashlib.sha256(memoryview(raw)[:-CHECKSUM_LENGTH]).hexdigest(),
        )
    if not stored_checksum.startswith(CHECKSUM_PREFIX):
        raise CheckpointError(f"Checkpoint {path} is truncated, or was not written by truejepa. {remedy}")
    if stored_checksum != CHECKSUM_PREFIX + digest.encode():
        raise CheckpointError(f"Checkpoint {path} was altered: it does not match its SHA-256 hash. {remedy}")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"Checkpoint {path} holds more than tensors and plain types. {remedy}"
        ) from None
