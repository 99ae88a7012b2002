"""For recorded touch: each episode's no-contact reference, and each sensor's contact threshold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from truejepa.data.gel_images import compute_colour_distance, compute_median_frame
from truejepa.data.lead_in import find_settled_frame, read_lead_in
from truejepa.data.references import Reference, ReferenceFinder
from truejepa.episode import DataSpec, Episode
from truejepa.findings import Finding
from truejepa.frames import iterate_blocks
from truejepa.stats.sampling import select_evenly

UNTRUSTED_REFERENCE = "untrusted_reference"
"""The kind of the findings that say why an episode has no contact masks."""

# Below this fraction of the reference's brightness, a frame is a dropout. Contact never darkens it so much.
DROPOUT_BRIGHTNESS_RATIO = 0.3

# Contact fades out gradually. Labelled outlines lie near this fraction of its peak energy.
PEAK_ENERGY_FRACTION = 0.2
NOISE_MARGIN, MIN_THRESHOLD = 2, 8.0
EPISODES_SAMPLED, FRAMES_SAMPLED = 64, 32


class CalibratedSource:
    """A source: `episodes` with references and thresholds, estimated where they are not given.

    It keeps a few numbers for each episode, so `episodes` should read its arrays from disk on demand.
    """

    def __init__(
        self, episodes: Sequence[Episode], spec: DataSpec, thresholds: Mapping[str, float] | None = None
    ) -> None:
        self._episodes, self.spec = episodes, spec
        self._references = {
            name: ReferenceFinder(episodes, name, spec.streams[name].rate).find_references()
            for name in spec.tactile
        }
        streams = dict(spec.streams)
        for name in spec.tactile:
            threshold = (thresholds or {}).get(name) or self._compute_threshold(name)
            streams[name] = streams[name].model_copy(update={"threshold": threshold})
        self.spec = spec.model_copy(update={"streams": streams})

    def __len__(self) -> int:
        return len(self._episodes)

    def iterate_episodes(self) -> Iterator[Episode]:
        return map(_add_dropouts, map(self._calibrate_episode, range(len(self))))

    def _calibrate_episode(self, index: int) -> Episode:
        episode = self._episodes[index]
        images, start = dict(episode.references), episode.start
        dropouts, untrusted, findings = set(episode.dropouts), [], list(episode.findings)
        for name, references in self._references.items():
            if reference := references.get(index):
                source = (
                    self._episodes[reference.episode_index] if reference.origin == "borrowed" else episode
                )
                images[name] = compute_median_frame(source.streams[name][reference.frames])
                findings += _describe_reference(name, reference, source.id)
                if reference.doubt:
                    untrusted.append(name)
                if reference.origin == "later":
                    # No frame that a model predicts may be part of its reference.
                    dropouts.update(range(reference.frames.start, reference.frames.stop))
            if reference and reference.origin == "lead_in":
                start = max(start, reference.frames.stop - 1)
            elif not episode.start:
                lead_in = read_lead_in(episode.streams[name], self.spec.streams[name].rate)
                start = max(start, find_settled_frame(lead_in, images[name]))
        return replace(
            episode,
            references=images,
            start=start,
            dropouts=tuple(sorted(dropouts)),
            untrusted_references=tuple(untrusted),
            findings=tuple(findings),
        )

    def _compute_threshold(self, name: str) -> float:
        """A fixed fraction of the median peak contact energy, but above the noise floor."""
        doubted = {index for index, reference in self._references[name].items() if reference.doubt}
        trusted = [index for index in range(len(self)) if index not in doubted]
        if not trusted:
            # No mask is ever computed, but a calibrated stream has a threshold.
            return MIN_THRESHOLD
        peaks, noise = [], []
        for position in select_evenly(len(trusted), EPISODES_SAMPLED):
            episode = self._calibrate_episode(trusted[position])
            frames, reference = episode.streams[name], episode.references[name]
            for index in select_evenly(episode.frames, FRAMES_SAMPLED, episode.start):
                frame = frames[index]
                peaks.append(compute_colour_distance(frame, reference).max())
                # Most of a pad is unchanged from one frame to the next, so the median change is noise.
                noise.append(np.median(compute_colour_distance(frame, frames[index - 1])))
        # The peak of noise over a frame is about twice the median of its change between frames.
        floor = max(NOISE_MARGIN * 2 * float(np.median(noise)), MIN_THRESHOLD)
        touched = [peak for peak in peaks if peak > 2 * floor]
        return round(max(floor, PEAK_ENERGY_FRACTION * float(np.median(touched or [0]))), 1)


def _describe_reference(name: str, reference: Reference, source_id: str) -> Iterator[Finding]:
    if reference.doubt:
        message = (
            f"The reference of {name} is not trusted: {reference.doubt}. The episode is left out of contact "
            "metrics and contact losses, unless it is imported with --reference."
        )
        yield Finding(kind=UNTRUSTED_REFERENCE, message=message)
    elif reference.origin == "borrowed":
        yield Finding(
            kind="reference", message=f"{name} starts in contact, so it takes the reference of {source_id}."
        )
    elif reference.origin == "later":
        message = (
            f"{name} does not start with bare gel, so its reference is the median of frames "
            f"{reference.frames.start} to {reference.frames.stop - 1}, which no window includes."
        )
        yield Finding(kind="reference", message=message)


def _add_dropouts(episode: Episode) -> Episode:
    """Exclude frames that are far darker than their reference. The whole pad would count as contact."""
    dropouts, findings = set(episode.dropouts), list(episode.findings)
    for name, reference in episode.references.items():
        blocks = iterate_blocks(episode.streams[name])
        brightness = np.concatenate([b[..., ::4, ::4].mean(axis=(1, 2, 3)) for b in blocks])[episode.start :]
        if dark := (
            episode.start + np.flatnonzero(brightness < DROPOUT_BRIGHTNESS_RATIO * reference.mean())
        ).tolist():
            message = f"{name} goes dark from frame {dark[0]}. Frames left unused: {len(dark)}."
            findings.append(Finding(kind="dropout", message=message))
            dropouts.update(dark)
        if not reference.any() and name not in episode.untrusted_references:
            findings.append(Finding(kind="reference", message=f"The given reference of {name} is black."))
    return replace(episode, dropouts=tuple(sorted(dropouts)), findings=tuple(findings))
