"""Finds the episodes that repeat training footage, by exact excerpts and by fingerprints."""

import itertools
from collections.abc import Collection, Iterable

import numpy as np

from truejepa.data.fingerprints import (
    FingerprintIndex,
    compute_fingerprints,
    decode_fingerprint,
    encode_fingerprint,
)
from truejepa.data.manifest import EpisodeEntry
from truejepa.data.shards import Shards
from truejepa.data.splits import TrainingDataIndex
from truejepa.episode import Episode
from truejepa.progress import console, track

EXCERPTS_PER_RECORDING = 7
# The sample that decides whether identical frames occur by chance.
SAMPLE_EPISODE_COUNT = 15
SAMPLE_FRAME_COUNT = 64


def index_footage(
    seen: TrainingDataIndex, episodes: Iterable[Episode], *, is_recorded: bool
) -> TrainingDataIndex:
    """Add the excerpts and fingerprints of `episodes`. A simulator's fingerprints follow from its URI."""
    excerpts: set[str] = set()
    fingerprints: list[str] = []
    for episode in episodes:
        excerpts |= episode.hash_excerpts(EXCERPTS_PER_RECORDING if is_recorded else 1)
        if is_recorded:
            fingerprints += _encode_fingerprints(episode)
    return seen.model_copy(
        update={"excerpts": tuple(sorted(excerpts)), "fingerprints": tuple(fingerprints) or None}
    )


def add_fingerprints(seen: TrainingDataIndex, episodes: Iterable[Episode]) -> TrainingDataIndex:
    fingerprints = itertools.chain.from_iterable(map(_encode_fingerprints, episodes))
    return seen.model_copy(update={"fingerprints": tuple(fingerprints)})


def find_copies(seen: TrainingDataIndex, shards: Shards, indices: Collection[int]) -> list[EpisodeEntry]:
    """Return the entries of the episodes at `indices` that share footage with those of `seen`."""
    excerpts = set() if _has_discrete_frames(shards) else set(seen.excerpts)
    encoded = seen.fingerprints or ()
    fingerprint_index = FingerprintIndex(
        map(decode_fingerprint, track(encoded, "Indexing fingerprints", len(encoded)))
    )

    def is_copy(episode: Episode) -> bool:
        if encoded and any(map(fingerprint_index.contains_copy, compute_fingerprints(episode))):
            return True
        return bool(excerpts) and not excerpts.isdisjoint(episode.hash_excerpts())

    searched = track(indices, "Searching for copies of training episodes", len(indices))
    copies = [shards.entries[index] for index in searched if is_copy(shards[index])]
    if copies:
        console.print(
            f"Not scored, as copies of training footage: {len(copies):,} of {len(indices):,} episodes."
        )
    return copies


def _encode_fingerprints(episode: Episode) -> list[str]:
    return [encode_fingerprint(fingerprint) for fingerprint in compute_fingerprints(episode)]


def _has_discrete_frames(shards: Shards) -> bool:
    """Whether distinct episodes share excerpts by chance, as in a grid world.

    An import does not declare its actions discrete, so it also counts if most episodes revisit a frame.
    """
    if shards.spec.action and shards.spec.action.discrete:
        return True
    sample = np.argsort(-shards.lengths, kind="stable")[:SAMPLE_EPISODE_COUNT]
    return 2 * sum(_revisits_frame(shards[index]) for index in sample.tolist()) > len(sample)


def _revisits_frame(episode: Episode) -> bool:
    frames = zip(*(values[:SAMPLE_FRAME_COUNT] for values in episode.streams.values()), strict=True)
    contents = (b"".join(values.tobytes() for values in frame) for frame in frames)
    changes = [content for content, _ in itertools.groupby(contents)]
    return len(set(changes)) < len(changes)
