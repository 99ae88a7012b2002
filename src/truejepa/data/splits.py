"""The training, validation and held-out splits. They do not depend on the training seed."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from truejepa.data.manifest import EpisodeEntry
from truejepa.errors import DataError
from truejepa.frozen_model import FrozenModel


class TrainingDataIndex(FrozenModel):
    """Identifies a model's training and validation episodes, so that it is never scored on them."""

    by: Literal["episode", "group"]
    digests: tuple[str, ...]
    groups: tuple[str, ...]
    familiar: tuple[str, ...] = Field(default=(), description="digests never trained on, of groups that were")
    excerpts: tuple[str, ...] = Field(default=(), description="hashes sampled from each episode")
    fingerprints: tuple[str, ...] | None = Field(
        default=None, description="one per episode and image stream; None if they are not stored"
    )

    def with_digests(self, digests: Iterable[str]) -> Self:
        return self.model_copy(update={"digests": (*self.digests, *digests)})

    def with_groups(self, groups: Iterable[str]) -> Self:
        return self.model_copy(update={"groups": (*self.groups, *groups)})

    def merge(self, earlier: Self, entries: Sequence[EpisodeEntry]) -> Self:
        """Add what another run has seen, and each group of `entries` of which it has seen an episode.

        Its own group names count only if it was split by group, since they may otherwise be placeholders.
        """
        digests = set(earlier.digests)
        groups = {entry.group for entry in entries if entry.digest in digests}
        groups |= set(earlier.groups if earlier.by == "group" else ())
        merged = self.with_digests(earlier.digests).with_groups(sorted(groups.difference(self.groups)))
        fingerprints = (*(self.fingerprints or ()), *(earlier.fingerprints or ()))
        update = {
            "familiar": tuple(sorted(set(self.familiar).difference(earlier.digests))),
            "excerpts": tuple(sorted({*self.excerpts, *earlier.excerpts})),
            "fingerprints": tuple(dict.fromkeys(fingerprints)) or None,
        }
        return merged.model_copy(update=update)

    def is_covered_by(self, entries: Iterable[EpisodeEntry]) -> bool:
        """Whether `entries` include every episode that was seen."""
        return set(self.digests).issubset(entry.digest for entry in entries)

    def mark_seen(self, entries: Sequence[EpisodeEntry]) -> np.ndarray:
        """For each entry, whether it or, in a split by group, its group was seen."""
        digests, groups = set(self.digests), set(self.groups if self.by == "group" else ())
        return np.array([entry.digest in digests or entry.group in groups for entry in entries])

    def list_held_out_groups(self, entries: Iterable[EpisodeEntry]) -> set[str]:
        """Return the groups of `entries` that a split by group has held out."""
        return {entry.group for entry in entries}.difference(self.groups) if self.by == "group" else set()

    def split_for_evaluation(
        self, entries: Sequence[EpisodeEntry], *, needs_fit: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the episodes to fit a probe on, and of the unseen ones to score.

        On the training data, the second part is the held-out split. On other data with `needs_fit`,
        unseen episodes are added to the first part until it is half of the data.
        """
        is_fit = self.mark_seen(entries)
        if needs_fit and not self.is_covered_by(entries):
            unseen = list(itertools.compress(entries, ~is_fit))
            by_group = self.by == "group" and len({entry.group for entry in unseen}) > 1
            units = np.array([entry.group if by_group else entry.digest for entry in entries])
            order = _sort_by_hash(units[~is_fit].tolist())
            is_fit |= np.isin(units, order[: max(0, (len(order) - len(set(units[is_fit])) + 1) // 2)])
        if is_fit.all():
            raise DataError(
                f"No episode is left to score: each is from some {self.by} that the model has seen, or is "
                f"needed to fit the probe. Give a data.source with more {self.by}s that are new to the model."
            )
        return np.flatnonzero(is_fit), np.flatnonzero(~is_fit)


class Split(NamedTuple):
    """Indices into the source's list of episodes."""

    train: np.ndarray
    validation: np.ndarray
    held_out: np.ndarray
    seen: TrainingDataIndex


class SplitRule(FrozenModel):
    """`auto` keeps groups whole if there are three or more, and otherwise splits by episode.

    With `stratify`, validation takes episodes from every group that trains, in place of whole groups.
    """

    by: Literal["auto", "episode", "group"] = "auto"
    validation: float = Field(default=0.05, gt=0, lt=1)
    held_out: float = Field(default=0.2, gt=0, lt=1)
    stratify: bool = False

    def apply(self, entries: Sequence[EpisodeEntry]) -> Split:
        by = self.by
        if by == "auto":
            by = "group" if len({entry.group for entry in entries}) >= 3 else "episode"
        units = [entry.group if by == "group" else entry.id for entry in entries]
        order = _sort_by_hash(units)
        # An interval needs two held-out units, so take two where the data can spare them.
        held_out = max(round(self.held_out * len(order)), 2 if len(order) >= 5 else 1)
        validation = max(round(self.validation * len(order)), 1)
        if held_out + validation >= len(order):
            other = ", or set data.split.by=episode" if by == "group" else ""
            raise DataError(
                f"Of {len(order)} {by}s, {held_out} would be held out and {validation} kept for "
                f"validation, which leaves none to train on. Add {by}s{other}."
            )
        rank_by_unit = {unit: position for position, unit in enumerate(order)}
        split_ids = np.digitize([rank_by_unit[unit] for unit in units], [held_out, held_out + validation])
        familiar = (
            self._split_stratified(entries, np.flatnonzero(split_ids))
            if self.stratify and by == "group"
            else []
        )
        if familiar:
            split_ids[split_ids == 1] = 2
            split_ids[familiar] = 1
        seen_entries = list(itertools.compress(entries, split_ids))
        seen = TrainingDataIndex(
            by=by,
            digests=tuple(entry.digest for entry in seen_entries),
            groups=tuple(sorted({entry.group for entry in seen_entries})),
            familiar=tuple(entries[index].digest for index in familiar),
        )
        return Split(
            np.flatnonzero(split_ids == 2),
            np.flatnonzero(split_ids == 1),
            np.flatnonzero(split_ids == 0),
            seen,
        )

    def _split_stratified(self, entries: Sequence[EpisodeEntry], available: np.ndarray) -> list[int]:
        """Select validation episodes round-robin by group, leaving each group at least one.

        Up to a quarter of the episodes are selected if that is needed to cover every group.
        """
        index_by_id = {entries[index].id: index for index in available.tolist()}
        groups: dict[str, list[int]] = defaultdict(list)
        for name in _sort_by_hash(index_by_id):
            groups[entries[index_by_id[name]].group].append(index_by_id[name])
        rounds = itertools.zip_longest(*(members[1:] for members in groups.values()))
        count = max(round(self.validation * len(index_by_id)), min(len(groups), len(index_by_id) // 4), 1)
        return [index for selection in rounds for index in selection if index is not None][:count]


def _sort_by_hash(names: Iterable[str]) -> list[str]:
    """Distinct names in the order of their hashes, which no library version or file order changes."""
    return sorted(set(names), key=lambda name: hashlib.sha256(name.encode()).digest())
