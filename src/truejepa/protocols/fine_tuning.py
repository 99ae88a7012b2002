"""`init_from=RUN`: start from an earlier run's weights, and inherit what that run has seen."""

from torch import nn

from truejepa.data.copies import add_fingerprints
from truejepa.data.shards import Shards
from truejepa.data.splits import TrainingDataIndex
from truejepa.errors import CheckpointError
from truejepa.losses.base import Objective
from truejepa.models.checkpoint import Checkpoint
from truejepa.models.world_model import WorldModel
from truejepa.progress import track

MAX_NAMES_SHOWN = 3
# They change what the weights mean, but not their shapes.
SHAPE_PRESERVING_KEYS = "num_heads", "subtract_reference", "white_balance"
OBJECTIVE_PREFIX = "objective."


def load_initial_weights(checkpoint: Checkpoint, model: WorldModel, objective: Objective) -> None:
    """Parameters only: the input scales stay those of the new data.

    A decoder, a head or a loss term's layers that only one of the two runs has is left as it is.
    """
    expected_streams, actual_streams = (sorted(spec.streams) for spec in (checkpoint.run.spec, model.spec))
    if expected_streams != actual_streams:
        raise CheckpointError(
            f"init_from={checkpoint.path} reads the streams {', '.join(expected_streams)}, but "
            f"data.source has {', '.join(actual_streams)}. Import the data with the same stream names."
        )
    earlier, mismatches = checkpoint.build_stored_model(), []
    for key in SHAPE_PRESERVING_KEYS:
        if (value := getattr(earlier.architecture, key)) != getattr(model.architecture, key):
            mismatches.append(f"model.{key} was {value}")
    for part in "encoder", "predictor", "decoder", "head":
        source, destination = getattr(earlier, part), getattr(model, part)
        if source is not None and destination is not None:
            mismatches += [
                f"{part}.{text}" for text in _copy_parameters(dict(source.named_parameters()), destination)
            ]
    if mismatches:
        settings = (
            f"model.{key} was {value}"
            for key, value in earlier.architecture
            if isinstance(value, int) and value != getattr(model.architecture, key)
        )
        mismatches = list(dict.fromkeys([*settings, *mismatches]))
        raise CheckpointError(
            f"init_from={checkpoint.path} does not fit this model: "
            f"{'; '.join(mismatches[:MAX_NAMES_SHOWN])}. "
            "Repeat its `model` settings, on data of the same image and action sizes."
        )
    stored = checkpoint.contents["state_dict"]
    for name, term in objective.terms.items():
        prefix = f"{OBJECTIVE_PREFIX}terms.{name}."
        _copy_parameters({k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}, term)


def get_inherited_footage(checkpoint: Checkpoint, current_data: Shards) -> TrainingDataIndex:
    """The earlier run's index of episodes. Fingerprints that it lacks are computed from its data."""
    run, seen, digests = checkpoint.run, checkpoint.run.seen, set(checkpoint.run.seen.digests)
    if seen.fingerprints is not None or not run.spec.images:
        return seen
    shards = checkpoint.find_seen_data(current_data)
    if shards is None or (run.is_fine_tuned and not seen.is_covered_by(shards.entries)):
        raise CheckpointError(
            f"init_from={checkpoint.path} stores no fingerprints of its episodes, and not all of its "
            "data was found, so copies of it could be scored as unseen. Start from the run's own checkpoint "
            "in place of a bundle, or give a data.source that includes those episodes."
        )
    episodes = [shards[index] for index, entry in enumerate(shards.entries) if entry.digest in digests]
    return add_fingerprints(seen, track(episodes, "Fingerprinting the earlier run's episodes", len(episodes)))


def _copy_parameters(source: dict[str, nn.Parameter], destination: nn.Module) -> list[str]:
    """Copies all, or none if any differs in name or shape. Returns the differences."""
    parameters = dict(destination.named_parameters())
    source_shapes, destination_shapes = (
        {name: tuple(p.shape) for name, p in part.items()} for part in (source, parameters)
    )
    differences = [
        f"{name} was {source_shapes.get(name, 'absent')} and is {destination_shapes.get(name, 'absent')}"
        for name in source_shapes | destination_shapes
        if source_shapes.get(name) != destination_shapes.get(name)
    ]
    if not differences:
        for name, parameter in parameters.items():
            parameter.data.copy_(source[name])
    return differences
