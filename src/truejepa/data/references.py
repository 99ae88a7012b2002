"""Chooses each episode's reference for one tactile stream, and decides whether it can be trusted.

The evidence is the episode's later frames, the look of bare gel, and the other episodes of the sensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from truejepa.data.gel_images import GelImage, compute_colour_distance, compute_median_frame, is_still
from truejepa.data.lead_in import DARK_BRIGHTNESS_RATIO, REFERENCE_FRAMES, find_untouched_frames, read_lead_in
from truejepa.episode import Episode
from truejepa.frames import Frames
from truejepa.progress import track
from truejepa.stats.sampling import select_evenly

# Frames sampled from an episode: if its lead-in looks bare, and if it does not.
SAMPLE_COUNT, SUSPECT_SAMPLE_COUNT = 8, 64
# Peers are chosen among this many episodes, the nearest in import order, so that time stays linear.
NEIGHBOUR_COUNT, PEER_COUNT = 256, 3
# A later frame that matches the lead-in in less of the pad is corrupt, or differently lit.
MIN_LATER_AREA = 0.25
# A reference is lent only if half of the pad is within this colour distance, which is about sensor noise.
MAX_DONOR_DISTANCE = 5
# A state that this many other episodes rest in is bare gel. One may merely continue the same grasp.
MIN_WITNESS_COUNT = 2
# After a release the markers settle slightly off, so bare gel may match bare gel in only this area.
MIN_BARE_AREA = 0.98
# Real bare gel scored at most 0.75.
MAX_CONFIRMED_IMPRINT_SCORE = 0.8

BLACK = "the sensor is black"
PRESSED = "the episode seems to be in contact throughout, and no other episode shows its gel bare"
UNCONFIRMED = "most episodes start in contact, and nothing shows that this one does not"


@dataclass(frozen=True)
class Reference:
    """The median of `frames` of the episode at `episode_index`."""

    episode_index: int
    frames: slice
    origin: Literal["lead_in", "later", "borrowed"] = "lead_in"
    doubt: str = ""
    """Why it cannot be trusted. Empty if it can."""


@dataclass(frozen=True)
class _Candidate:
    """An episode's barest frames, and what the episode alone shows about them."""

    lead_in: slice
    frames: slice
    thumbnail: np.ndarray
    relief_energy: float
    gains_imprint: bool
    recovers: bool
    """Whether the gel returns to this state after it has gained an imprint."""


class ReferenceFinder:
    """It keeps a thumbnail of each episode and a bounded cache of images, and reads the rest on demand."""

    def __init__(self, episodes: Sequence[Episode], stream: str, rate: float | None) -> None:
        self._episodes, self._stream = episodes, stream
        self._candidates: dict[int, _Candidate] = {}
        self._images: dict[int, GelImage] = {}
        for index in track(range(len(episodes)), f"Finding references for {stream}", len(episodes)):
            if stream not in (episode := episodes[index]).references:
                self._candidates[index], image = _find_candidate(episode.streams[stream], rate)
                self._cache_image(index, image)

    def find_references(self) -> dict[int, Reference]:
        """By episode index, for the episodes that have no given reference."""
        indices = np.array(list(self._candidates), int)
        references = {index: self._check_candidate(index, indices) for index in self._candidates}
        # Where contact is the rule, the absence of a clear imprint is too little evidence of bare gel.
        if 2 * sum(reference.doubt == PRESSED for reference in references.values()) > len(references):
            for index, reference in references.items():
                if not reference.doubt and not self._is_confirmed(index, indices):
                    references[index] = Reference(index, self._candidates[index].lead_in, doubt=UNCONFIRMED)
        donors = np.array(
            [i for i, r in references.items() if not r.doubt and r.frames == self._candidates[i].frames], int
        )
        for index, reference in references.items():
            if reference.doubt == PRESSED and (donor := self._find_donor(index, donors)) is not None:
                is_same = self._load_image(index).matches(self._load_image(donor))
                references[index] = (
                    self._accept_candidate(index)
                    if is_same
                    else replace(references[donor], origin="borrowed")
                )
        return references

    def _check_candidate(self, index: int, indices: np.ndarray) -> Reference:
        candidate, image = self._candidates[index], self._load_image(index)
        if image.is_black:
            return Reference(index, candidate.lead_in, doubt=BLACK)
        peers = list(map(self._load_image, self._select_peers(index, indices)))
        if not candidate.recovers and (frames := self._find_shared_state(index, peers)):
            return Reference(index, frames, "later")
        is_pressed = not image.looks_bare or any(
            image.is_pressed_relative_to(peer) and image.shows_same_gel(peer) for peer in peers
        )
        # Relief that stays while contact comes and goes is a scratch, or the look of an unfamiliar sensor.
        if is_pressed and not (
            candidate.recovers or (candidate.gains_imprint and any(map(image.has_same_relief, peers)))
        ):
            return Reference(index, candidate.lead_in, doubt=PRESSED)
        return self._accept_candidate(index)

    def _accept_candidate(self, index: int) -> Reference:
        candidate = self._candidates[index]
        return Reference(
            index, candidate.frames, "lead_in" if candidate.frames == candidate.lead_in else "later"
        )

    def _find_shared_state(self, index: int, peers: list[GelImage]) -> slice | None:
        """Later frames that equal the bare gel of other episodes, if this episode's candidate equals none.

        A flat object leaves no imprint, but it displaces the markers.
        """
        image, witnesses = self._load_image(index), [peer for peer in peers if peer.looks_bare]
        if (
            len(witnesses) < MIN_WITNESS_COUNT
            or max(map(image.compute_matching_area, witnesses)) > MIN_BARE_AREA
        ):
            return None
        frames = self._episodes[index].streams[self._stream]
        for frame, sample in reversed(_sample_frames(frames, self._candidates[index].lead_in, image).items()):
            witness_count = sum(map(sample.matches, witnesses))
            if witness_count >= MIN_WITNESS_COUNT and not sample.is_pressed_relative_to(image):
                return _extend_still_frames(frames, frame)
        return None

    def _is_confirmed(self, index: int, indices: np.ndarray) -> bool:
        image, peers = self._load_image(index), map(self._load_image, self._select_peers(index, indices))
        return (
            self._candidates[index].recovers
            or image.imprint_score <= MAX_CONFIRMED_IMPRINT_SCORE
            or any(map(image.matches, peers))
        )

    def _find_donor(self, index: int, donors: np.ndarray) -> int | None:
        """The best match among the `donors` that show the gel of episode `index`."""
        image, areas = self._load_image(index), {}
        for donor in self._select_peers(index, donors):
            bare = self._load_image(donor)
            if image.shows_same_gel(bare) and image.compute_matching_area(bare, MAX_DONOR_DISTANCE) > 0.5:
                areas[donor] = image.compute_matching_area(bare)
        return max(areas, key=areas.__getitem__, default=None)

    def _select_peers(self, index: int, indices: np.ndarray) -> list[int]:
        """Of the sorted `indices`, those most like episode `index`, then the barest in the same lighting."""
        first = np.clip(
            indices.searchsorted(index) - NEIGHBOUR_COUNT // 2, 0, max(len(indices) - NEIGHBOUR_COUNT, 0)
        )
        neighbours = [other for other in indices[first : first + NEIGHBOUR_COUNT].tolist() if other != index]
        if not neighbours:
            return []
        thumbnails = np.array([self._candidates[other].thumbnail for other in neighbours])
        distances = np.median(
            compute_colour_distance(thumbnails, self._candidates[index].thumbnail), axis=(1, 2)
        )
        energies = [self._candidates[other].relief_energy for other in neighbours]
        barest = np.lexsort([energies, distances > MAX_DONOR_DISTANCE])
        positions = *distances.argsort(kind="stable")[:PEER_COUNT], *barest[:PEER_COUNT]
        return list(dict.fromkeys(neighbours[position] for position in positions))

    def _load_image(self, index: int) -> GelImage:
        if index not in self._images:
            frames = self._episodes[index].streams[self._stream][self._candidates[index].frames]
            self._cache_image(index, GelImage(compute_median_frame(frames)))
        return self._images[index]

    def _cache_image(self, index: int, image: GelImage) -> None:
        if len(self._images) == 2 * NEIGHBOUR_COUNT:
            del self._images[next(iter(self._images))]
        self._images[index] = image


def _find_candidate(frames: Frames, rate: float | None) -> tuple[_Candidate, GelImage]:
    initial = read_lead_in(frames, rate)
    chosen = lead_in = find_untouched_frames(initial)
    image = GelImage(compute_median_frame(initial[lead_in]))
    samples = _sample_frames(frames, lead_in, image)
    changed = [index for index, sample in samples.items() if not sample.matches(image)]
    if barer := [i for i in changed if image.is_black or image.is_pressed_relative_to(samples[i])]:
        barest = min((samples[index] for index in barer), key=lambda sample: sample.relief_energy)
        # The latest, since the frames leave the windows, and a release is worth more than what follows it.
        chosen = _extend_still_frames(frames, max(i for i in barer if samples[i].has_same_relief(barest)))
        image = GelImage(compute_median_frame(frames[chosen]))
        changed = [index for index, sample in samples.items() if not sample.matches(image)]
    onset = next((i for i in changed if i >= chosen.stop and samples[i].adds_new_imprint_to(image)), None)
    recovers = onset is not None and any(index > onset and index not in changed for index in samples)
    candidate = _Candidate(lead_in, chosen, image.thumbnail, image.relief_energy, onset is not None, recovers)
    return candidate, image


def _sample_frames(frames: Frames, lead_in: slice, image: GelImage) -> dict[int, GelImage]:
    """Frames after `lead_in` by index. Dark and corrupt ones are omitted, since they are as smooth as gel."""
    count = SAMPLE_COUNT if image.looks_bare else SUSPECT_SAMPLE_COUNT
    indices = select_evenly(len(frames), count + 1, lead_in.stop - 1)[1:]
    samples = {index: sample for index in indices if not (sample := GelImage(frames[index])).is_black}
    if image.is_black:
        brightness = max((sample.brightness for sample in samples.values()), default=0)
    else:
        brightness = image.brightness
        samples = {i: s for i, s in samples.items() if s.compute_matching_area(image) > MIN_LATER_AREA}
    return {
        i: sample for i, sample in samples.items() if sample.brightness >= DARK_BRIGHTNESS_RATIO * brightness
    }


def _extend_still_frames(frames: Frames, index: int) -> slice:
    """Up to `REFERENCE_FRAMES` consecutive frames that equal frame `index`, as late as possible."""
    frame, start, stop = frames[index], index, index + 1
    while stop - start < REFERENCE_FRAMES:
        if stop < len(frames) and is_still(frames[stop], frame):
            stop += 1
        elif start and is_still(frames[start - 1], frame):
            start -= 1
        else:
            break
    return slice(start, stop)
