"""Loads the data that a checkpoint is evaluated on, and identifies the episodes that it was trained on."""

from pathlib import Path
from typing import NamedTuple

from truejepa.data.copies import add_fingerprints, find_copies
from truejepa.data.shards import Shards
from truejepa.data.sources import find_episodes, is_uri, load_episodes
from truejepa.data.splits import TrainingDataIndex
from truejepa.episode import DataSpec, Episode
from truejepa.errors import DataError
from truejepa.models.checkpoint import Checkpoint
from truejepa.progress import track

FIRST_VERSION_WITH_FINGERPRINTS = 5
UNCHECKED_COPIES = (
    "The scored episodes may include re-encoded copies of training episodes: the checkpoint stores no "
    "fingerprints, and its training data is missing or has changed. Give data.training_source=DATA."
)
UNCHECKED_INHERITED_COPIES = (
    "The scored episodes may include re-encoded copies of episodes that the run of init_from has seen: the "
    "bundle stores no fingerprints of them. Evaluate the run's own checkpoint."
)


class EvaluationData(NamedTuple):
    source: str
    shards: Shards
    seen: TrainingDataIndex
    """The index of the episodes that must not be scored, extended by their copies in `shards`."""
    doubts: list[str]
    """Reasons why the remaining episodes may still overlap the training data."""


def load_evaluation_data(checkpoint: Checkpoint, source: str | None) -> EvaluationData:
    """Load `source`, or the checkpoint's training data if it is None."""
    run = checkpoint.run
    is_default_source, source = source is None, source or checkpoint.training_source
    if source is None:
        raise DataError(
            f"The bundle {checkpoint.path} omits the path of its training data. Give data.source=DATA, "
            f"where DATA has the hash {run.data_sha256[:12]}."
        )
    if is_default_source and not is_uri(source) and not Path(source).expanduser().is_dir():
        raise DataError(
            f"The training data is not at {source}. Give its directory as data.training_source=DATA."
        )
    shards = load_episodes(source)
    if is_default_source and shards.sha256 != run.data_sha256:
        raise DataError(
            f"{source} has changed since the model was trained on it. Restore it, or name it as "
            "data.source to evaluate on it as it is now."
        )
    check_spec(run.spec, shards, source)
    is_only_candidate = checkpoint.training_source is None and checkpoint.requires_training_data
    if checkpoint.withheld_means and (shards.sha256 == run.data_sha256 or is_only_candidate):
        checkpoint.restore_image_means(shards)
    return EvaluationData(source, shards, *_exclude_copies(checkpoint, shards, source))


def check_spec(training_spec: DataSpec, shards: Shards, source: str) -> None:
    if difference := next(training_spec.iterate_differences(shards.spec), None):
        name, expected, actual = difference
        raise DataError(
            f"The model was trained with the {name} {expected}, but {source} has {actual}. "
            "Build or import the data in the same way."
        )


def _exclude_copies(
    checkpoint: Checkpoint, shards: Shards, source: str
) -> tuple[TrainingDataIndex, list[str]]:
    run, seen = checkpoint.run, checkpoint.run.seen
    doubts: list[str] = []
    is_training_data = shards.sha256 == run.data_sha256
    if is_training_data and (is_uri(run.source) or run.format_version >= FIRST_VERSION_WITH_FINGERPRINTS):
        # Training has searched the held-out episodes already.
        return seen, doubts
    # Simulators do not encode their frames, so the hashes identify every copy between two of them.
    if seen.fingerprints is None and run.spec.images and not (is_uri(run.source) and is_uri(source)):
        training_data = checkpoint.find_seen_data(shards)
        if training_data is None:
            doubts.append(UNCHECKED_COPIES)
        else:
            episodes = _list_training_episodes(checkpoint, training_data)
            seen = add_fingerprints(seen, track(episodes, "Fingerprinting episodes", len(episodes)))
            if run.is_fine_tuned and not seen.is_covered_by(training_data.entries):
                doubts.append(UNCHECKED_INHERITED_COPIES)
    digests = set(seen.digests)
    indices = [index for index, entry in enumerate(shards.entries) if entry.digest not in digests]
    copies = find_copies(seen, shards, indices)
    seen = seen.with_digests(copy.digest for copy in copies)
    return seen if is_training_data else seen.with_groups(copy.group for copy in copies), doubts


def _list_training_episodes(checkpoint: Checkpoint, training_data: Shards) -> list[Episode]:
    """Return the episodes of training and validation, and those of a federation's probe."""
    run, digests = checkpoint.run, set(checkpoint.run.seen.digests)
    episodes = [training_data[i] for i, entry in enumerate(training_data.entries) if entry.digest in digests]
    if checkpoint.federation and (probe := find_episodes(checkpoint.federation.probe_source)):
        held_out_groups = run.seen.list_held_out_groups(training_data.entries)
        episodes += [episode for episode in probe if episode.group not in held_out_groups]
    return episodes
