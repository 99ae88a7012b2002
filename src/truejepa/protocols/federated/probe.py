"""The public probe: frames that every participant and the server may see, pinned by their hash."""

import hashlib
import math
from collections.abc import Collection
from typing import Self

import numpy as np
import torch
from torch import Tensor

from truejepa.data.datamodule import EpisodeDataModule
from truejepa.data.shards import Shards
from truejepa.data.sources import build_simulator, is_uri, load_episodes, resolve_source_name
from truejepa.data.windows import Windows, WindowShape, sample_for_scaling
from truejepa.errors import ConfigError, DataError
from truejepa.models.world_model import WorldModel
from truejepa.protocols.experiment_config import ExperimentConfig
from truejepa.protocols.federated.settings import ProbeSettings

SIMULATED_EPISODES = 128


class PublicProbe:
    """Input scales are fitted on it too, since those of any participant's data would reveal its frames."""

    def __init__(
        self, source: str, count: int, job: ExperimentConfig, unseen_groups: Collection[str]
    ) -> None:
        self.source, self.shards = resolve_source_name(source), load_episodes(source)
        indices = np.flatnonzero([entry.group not in unseen_groups for entry in self.shards.entries])
        self.episodes, stride = [self.shards[index] for index in indices.tolist()], job.data.window.stride
        shape = WindowShape(num_frames=job.architecture.num_frames)
        windows = Windows(self.shards, indices, shape, with_state=False)
        if len(windows) < count or not len(Windows(self.shards, indices, job.data.window, with_state=False)):
            raise DataError(
                f"The probe {source} needs {count:,} frames, in episodes as long as a training window and "
                "of no held-out group. Give it more, or lower protocol.probe.landmarks."
            )
        self.landmarks = windows.gather(windows.sample_stratified_indices(count))
        self.scale_sample = sample_for_scaling(self.shards, indices, stride)
        self._batches = torch.arange(count).split(windows.get_batch_size(1))
        digest = hashlib.sha256()
        for batch in self.landmarks, self.scale_sample:
            for _, values in [*sorted(batch.streams.items()), *sorted(batch.references.items())]:
                digest.update(values.contiguous().numpy().data)
        if self.scale_sample.actions is not None:
            digest.update(self.scale_sample.actions.contiguous().numpy().data)
        self.sha256 = digest.hexdigest()

    @classmethod
    def from_settings(cls, data: EpisodeDataModule, settings: ProbeSettings, job: ExperimentConfig) -> Self:
        source = settings.source or _derive_probe_source(job.data.source, settings.landmarks)
        private = data.shards
        probe = cls(source, settings.landmarks, job, data.split.seen.list_held_out_groups(private.entries))
        if not (is_uri(source) or probe.shards.spec.exportable):
            raise DataError(
                f"Every participant sees the probe, and {source} is resident data. If its recordings are "
                "public, import them with --exportable."
            )
        if difference := next(private.spec.iterate_differences(probe.shards.spec), None):
            name, expected, actual = difference
            raise DataError(
                f"The data has the {name} {expected}, but the probe {source} has {actual}. "
                "Build or import both in the same way."
            )
        if shared := probe._find_copied_episode(private):
            raise DataError(
                f"The probe {source} shows the footage of {shared}, an episode of data.source. "
                "Give protocol.probe.source other recordings, or another seed."
            )
        if settings.sha256 not in (None, probe.sha256):
            raise DataError(
                f"The probe {source} has the hash {probe.sha256}, not protocol.probe.sha256. "
                "Restore the probe and its settings, or pin the new hash."
            )
        return probe

    @torch.no_grad()
    def encode(self, model: WorldModel) -> Tensor:
        """The landmarks' tokens `(L, 1, N, D)`, in float32 on the CPU."""
        batches = (self.landmarks.take(rows).to(model.device) for rows in self._batches)
        return torch.cat([model.encoder(batch.streams, batch.references).cpu() for batch in batches])

    def _find_copied_episode(self, private: Shards) -> str | None:
        digests = {entry.digest for entry in self.shards.entries}
        excerpts = set().union(*(episode.hash_excerpts() for episode in self.shards))
        for entry, episode in zip(private.entries, private, strict=True):
            if entry.digest in digests or episode.hash_excerpts(sample_count=1) & excerpts:
                return entry.id
        return None


def _derive_probe_source(source: str, landmarks: int) -> str:
    """Anyone can run a simulator, so its episodes under another seed are public."""
    if not is_uri(source):
        raise ConfigError(
            "Federated training needs a few public recordings that all participants may see. Import them "
            "like the data, but with --exportable, and give protocol.probe.source=DIRECTORY."
        )
    private = build_simulator(source)
    episodes = max(SIMULATED_EPISODES, math.ceil(landmarks / private.steps))
    changes = {"seed": (private.seed + 2**31) % 2**32, "n_episodes": episodes, "long_episodes": 0}
    return private.model_copy(update={k: v for k, v in changes.items() if hasattr(private, k)}).uri
