"""Participants, and their local training in each round."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from truejepa.data.datamodule import EpisodeDataModule
from truejepa.errors import DataError, TrainingError
from truejepa.losses.anchor import AnchorLoss
from truejepa.protocols.federated.boundary import UPDATE, serialize_update
from truejepa.protocols.federated.session import FederatedSession
from truejepa.protocols.federated.settings import MAX_PARTICIPANTS, Method
from truejepa.report import Site
from truejepa.stats.sampling import derive_seed
from truejepa.training.module import ScheduleSegment


class RoundRequest(NamedTuple):
    """What a round asks of every participant of one method."""

    method: Method
    steps: range
    anchor: tuple[float, AnchorLoss] | None
    clip: float


@dataclass(frozen=True)
class Participant:
    site: Site
    data: EpisodeDataModule
    episodes: np.ndarray
    seed: int
    """The same under every method, so that all of them get the same batches."""
    step_multiplier: int = 1
    """Local steps per step of a round. For central training it is the number of participants."""

    def train(self, weights: Tensor, request: RoundRequest, session: FederatedSession) -> bytes:
        segment = ScheduleSegment(
            self.step_multiplier * request.steps.start, self.step_multiplier * session.job.trainer.max_steps
        )
        data, steps = (
            self.data.create_subset(self.episodes, self.seed, segment.first_step),
            self.step_multiplier * len(request.steps),
        )
        more_terms = {"anchor": request.anchor} if request.anchor else {}
        try:
            trained, scalars = session.fit_weights(weights, data, segment, steps, request.method, more_terms)
        except TrainingError as error:
            name = request.method.name
            own_rate = f" Its rates are also multiplied by protocol.rates.{name}." * (request.method.rate > 1)
            raise TrainingError(
                f"In this round of {name}, on {self.site.groups[0]}: {error}{own_rate}"
            ) from None
        update = trained - weights
        scalars["update_norm"] = _compute_norm(update)
        if level := request.method.noise_level:
            rng = np.random.default_rng([self.seed, segment.first_step, 3])
            update, scalars["noise_ratio"] = clip_and_add_noise(update, request.clip, level, rng)
        votes = len(self.site.groups) if self.data.settings.balance_groups else self.site.windows
        counts = {"votes": votes, "first_step": request.steps.start, "probe_sha256": session.probe.sha256}
        return serialize_update({UPDATE: update, **scalars, **counts}, len(weights))


def clip_and_add_noise(
    update: Tensor, clip: float, level: float, rng: np.random.Generator
) -> tuple[Tensor, float]:
    """The noise's norm is about `level` times `clip`. Also gives its ratio to the clipped update's."""
    clipped = update * (clip / norm) if (norm := _compute_norm(update)) > clip else update
    noise = torch.from_numpy(rng.standard_normal(len(update), np.float32))
    noise *= level * clip / math.sqrt(len(update))
    return clipped + noise, _compute_norm(noise) / max(_compute_norm(clipped), torch.finfo().tiny)


def create_participants(data: EpisodeDataModule, count: int | None) -> list[Participant]:
    """One for each group that trains, or `count` with groups assigned round-robin."""
    episode_groups = np.array([data.shards.entries[index].group for index in data.split.train])
    groups = sorted(set(episode_groups.tolist()))
    if len(groups) < (count or 2):
        raise DataError(
            f"{count or 2} participants need a group each, such as a site or a session, and the training "
            f"episodes have {len(groups)}. Give data with more groups. If some are held out, set "
            "data.split.by=episode so that all train."
        )
    if (count := count or len(groups)) > MAX_PARTICIPANTS:
        raise DataError(
            f"{count:,} groups are over the limit of {MAX_PARTICIPANTS} participants. "
            "Combine them with protocol.participants=N."
        )
    participants = []
    for index in range(count):
        is_member = np.isin(episode_groups, groups[index::count])
        site = Site(groups=tuple(groups[index::count]), windows=int(data.train.counts[is_member].sum()))
        if not site.windows:
            raise DataError(
                f"No episode of {', '.join(site.groups)} is long enough for a training window. "
                "Remove it, or lower protocol.participants."
            )
        seed = derive_seed(data.seed, index, 4)
        participants.append(Participant(site, data, data.split.train[is_member], seed))
    return participants


def pool_participants(participants: list[Participant]) -> Participant:
    """A single participant with all episodes, for the `central` control."""
    data = participants[0].data
    site = Site(groups=("all episodes",), windows=len(data.train))
    return Participant(site, data, data.split.train, data.seed, step_multiplier=len(participants))


def _compute_norm(values: Tensor) -> float:
    # NumPy's sum has one order, where PyTorch's changes with the number of threads.
    return math.sqrt(np.square(values.numpy(), dtype=np.float64).sum())
