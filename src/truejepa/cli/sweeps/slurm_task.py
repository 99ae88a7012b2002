"""The entry point of each Slurm task. It has few imports, so that submitit installs its handlers early."""

import os
import pickle
import signal
import sys
from dataclasses import dataclass, field

from submitit.helpers import Checkpointable

from truejepa import signals


@dataclass
class SlurmTask(Checkpointable):
    job: bytes
    """A `SweepJob`, pickled by the launcher. Loading it imports PyTorch, during which a signal may come."""
    import_path: list[str] = field(default_factory=lambda: list(sys.path))

    def __call__(self) -> None:
        requeue, is_first = signal.getsignal(signal.SIGUSR2), os.environ["SLURM_PROCID"] == "0"
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        if cores := os.environ.get("SLURM_CPUS_PER_TASK"):
            os.environ.setdefault("OMP_NUM_THREADS", cores)
        with signals.defer_signals():
            try:
                pickle.loads(self.job).run()
            except signals.Stopped as stop:
                # The other ranks exit with 0, or srun would kill rank 0 before it is done.
                if not is_first:
                    return
                print(stop, file=sys.stderr)
                # After TERM, Slurm itself requeues a job that it pre-empted, but not a cancelled one.
                if max(stop.number, signals.get_pending_signal()) == signal.SIGUSR2 and callable(requeue):
                    requeue(signal.SIGUSR2, None)
                sys.exit(1)
