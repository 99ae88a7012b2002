"""Builds the `EvaluationInput` of a model that has no checkpoint: its adapter, its control and its split."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt

from truejepa.data.copies import find_copies, index_footage
from truejepa.data.shards import Shards
from truejepa.data.sources import is_uri, load_episodes, resolve_source_name
from truejepa.data.splits import SplitRule, TrainingDataIndex
from truejepa.data.windows import Batch, Windows, WindowShape
from truejepa.errors import ConfigError, DataError
from truejepa.evaluation.dataset import EvaluationData, check_spec
from truejepa.evaluation.suite import EvaluationInput
from truejepa.frozen_model import FrozenModel
from truejepa.models.external_model import ExternalModel, compute_weights_sha256, get_size, is_close
from truejepa.models.latent_model import EvaluableModel, LatentModel
from truejepa.models.world_model import WorldModel
from truejepa.progress import console, track
from truejepa.report import RANDOM_ENCODER, ExternalSummary

SAMPLE_WINDOW_COUNT = 4

TrainedOn = Iterable[str] | str | Path | None
"""Episode ids, a text file with one id on each line, or None if they are unknown."""


class ExternalSettings(FrozenModel):
    """See `truejepa.evaluate_model`."""

    name: str
    source: str
    seed: NonNegativeInt = 0
    stride: PositiveInt = 1
    split: SplitRule = SplitRule()
    batch_size: PositiveInt = 64


def build_external_input(
    model: LatentModel,
    control: LatentModel | None,
    trained_on: TrainedOn,
    settings: ExternalSettings,
    device: torch.device,
    config_sha256: str,
) -> EvaluationInput:
    """Both models must be in eval mode, since this calls them to validate their outputs."""
    shards = load_episodes(settings.source)
    training_ids = _read_episode_ids(trained_on, shards)
    adapted = _adapt_model(model, "model", shards, settings, device)
    untrained = None if control is None else _adapt_model(control, "control", shards, settings, device)
    if untrained is not None:
        _check_control(adapted, untrained, _sample_batch(shards, adapted.architecture.num_frames, device))
    seen = _index_unscored_episodes(shards, training_ids or set(), settings)
    return EvaluationInput(
        model=adapted,
        untrained=untrained,
        data=EvaluationData(resolve_source_name(settings.source), shards, seen, []),
        stride=settings.stride,
        seed=settings.seed,
        model_sha256=compute_weights_sha256(model),
        controls_sha256={} if control is None else {RANDOM_ENCODER: compute_weights_sha256(control)},
        config_sha256=config_sha256,
        external=ExternalSummary(
            name=settings.name,
            training_episodes=None if training_ids is None else tuple(sorted(training_ids)),
        ),
    )


def _adapt_model(
    model: LatentModel, label: str, shards: Shards, settings: ExternalSettings, device: torch.device
) -> EvaluableModel:
    if isinstance(model, type) or not callable(getattr(model, "encode", None)):
        raise ConfigError(
            f"{label} must be an object with a method encode(streams), but its type is "
            f"{type(model).__name__}. Wrap it in an adapter, as in docs/evaluate-any-model.md."
        )
    # A subclass may override `encode`, which `WorldModel.encoder` would bypass.
    if type(model) is WorldModel:
        check_spec(model.spec, shards, settings.source)
        return model
    sample = _sample_batch(shards, get_size(model, label, "num_frames"), device)
    return ExternalModel(model, label, shards.spec, sample, settings.batch_size)


def _sample_batch(shards: Shards, num_frames: int, device: torch.device) -> Batch:
    windows = Windows(shards, np.arange(len(shards)), WindowShape(num_frames=num_frames), with_state=False)
    return windows.gather(windows.sample_stratified_indices(SAMPLE_WINDOW_COUNT)).to(device)


@torch.no_grad()
def _check_control(model: EvaluableModel, control: EvaluableModel, sample: Batch) -> None:
    """A control that is smaller than the model, or constant, would make any margin meaningless."""
    remedy = "Give the same architecture with its random initial weights."
    expected, actual = (
        (candidate.architecture.num_frames, candidate.encoder.num_tokens, candidate.architecture.latent_dim)
        for candidate in (model, control)
    )
    if actual != expected:
        raise ConfigError(f"control has (num_frames, N, D) = {actual}, but model has {expected}. {remedy}")
    tokens, control_tokens = (
        candidate.encoder(sample.streams, sample.references) for candidate in (model, control)
    )
    if (control_tokens == control_tokens[0]).all() and not is_close(tokens, tokens[:1]):
        raise ConfigError(f"control.encode returns the same tokens for different frames. {remedy}")


def _read_episode_ids(trained_on: TrainedOn, shards: Shards) -> set[str] | None:
    if trained_on is None:
        return None
    if isinstance(trained_on, str | Path):
        path = Path(trained_on).expanduser()
        try:
            trained_on = filter(None, map(str.strip, path.read_text(encoding="utf-8-sig").splitlines()))
        except (OSError, UnicodeDecodeError) as error:
            raise DataError(
                f"Cannot read trained_on={path} as a text file. Give a file with one episode id on each "
                "line, or a list of ids."
            ) from error
    if not isinstance(trained_on, Iterable):
        raise ConfigError(f"trained_on is {trained_on!r}. Give a list of episode ids, or [] for none.")
    episode_ids = set(map(str, trained_on))
    if unknown := episode_ids.difference(entry.id for entry in shards.entries):
        raise DataError(
            f"{len(unknown):,} ids in trained_on are not episodes of the source, such as {min(unknown)!r}. "
            f"Use ids like {shards.entries[0].id!r}, from truejepa.load_episodes(source).entries."
        )
    return episode_ids


def _index_unscored_episodes(
    shards: Shards, training_ids: set[str], settings: ExternalSettings
) -> TrainingDataIndex:
    """The episodes that fit the probe. The others are those that a run with the same split holds out.

    Where the model was trained on a held-out episode or group, an unseen one replaces it.
    """
    entries, split = shards.entries, settings.split.apply(shards.entries)
    by = split.seen.by
    units = [entry.group if by == "group" else entry.id for entry in entries]
    trained_units = {unit for unit, entry in zip(units, entries, strict=True) if entry.id in training_ids}
    standard_units = dict.fromkeys(units[index] for index in split.held_out)
    unseen_units = [unit for unit in standard_units | dict.fromkeys(units) if unit not in trained_units]
    scored_units = set(unseen_units[: len(standard_units)])
    if not scored_units:
        alternative = ", or split by episode" if by == "group" else ""
        raise DataError(
            f"trained_on covers every {by} of the source, so none is left to score. "
            f"Give a source with {by}s that the model has not seen{alternative}."
        )
    if overlap := trained_units.intersection(standard_units):
        console.print(
            f"Warning: the model was trained on {len(overlap):,} of the {len(standard_units):,} {by}s that "
            "truejepa's runs hold out. They are not scored, so a comparison leaves them unpaired.",
            style="yellow",
        )
    is_scored = np.array([unit in scored_units for unit in units])
    fit_indices = np.flatnonzero(~is_scored).tolist()
    seen = TrainingDataIndex(
        by=by,
        digests=tuple(entries[index].digest for index in fit_indices),
        groups=tuple(sorted({entries[index].group for index in fit_indices})),
        familiar=tuple(
            entry.digest
            for entry in entries
            if entry.digest in split.seen.familiar and entry.id not in training_ids
        ),
    )
    if is_uri(settings.source):
        return seen
    # As in training: recordings may be cut into overlapping clips.
    episodes = track((shards[index] for index in fit_indices), "Fingerprinting episodes", len(fit_indices))
    seen = index_footage(seen, episodes, is_recorded=True)
    copies = find_copies(seen, shards, np.flatnonzero(is_scored).tolist())
    return seen.with_digests(copy.digest for copy in copies)
