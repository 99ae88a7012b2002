"""How weights reach the ranks, and how messages reach the server, which is rank 0."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import ClusterEnvironment
from torch import Tensor

from truejepa.errors import TrainingError

# A rank may wait for another's long round. A rank that has died closes its connection immediately.
COMMUNICATION_TIMEOUT = timedelta(days=7)


class FederatedTransport:
    """It has a process group of its own. Under the default one, SIGReg and the metrics would add up
    their sums over the ranks, and so over participants."""

    def __init__(self, cluster: ClusterEnvironment) -> None:
        self.rank, self.world_size = cluster.global_rank(), cluster.world_size()
        if self.world_size > 1:
            address = f"tcp://{cluster.main_address}:{cluster.main_port}"
            store, *_ = next(dist.rendezvous(address, self.rank, self.world_size))
            self._group: Any = dist.ProcessGroupGloo(store, self.rank, self.world_size, COMMUNICATION_TIMEOUT)

    def is_hosted(self, participant: int) -> bool:
        return participant % self.world_size == self.rank

    def broadcast(self, weights: Tensor) -> None:
        """Overwrite `weights` on every rank with the server's."""
        if self.world_size > 1:
            _wait_for_work(self._group.broadcast(weights, 0))

    def gather(self, hosted: Mapping[int, bytes], participants: int) -> list[bytes]:
        """For the server, every participant's message in order. For other ranks, none."""
        if self.rank:
            for message in hosted.values():
                for part in (
                    torch.tensor([len(message)]),
                    torch.frombuffer(bytearray(message), dtype=torch.uint8),
                ):
                    _wait_for_work(self._group.send([part], 0, 0))
            return []
        return [hosted.get(index) or self._receive(index % self.world_size) for index in range(participants)]

    def _receive(self, sender: int) -> bytes:
        _wait_for_work(self._group.recv([size := torch.tensor([0])], sender, 0))
        _wait_for_work(self._group.recv([content := torch.empty(int(size), dtype=torch.uint8)], sender, 0))
        return content.numpy().tobytes()


def _wait_for_work(work: Any) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise TrainingError(f"A rank has exited ({error}). Repeat the command to resume.") from None
