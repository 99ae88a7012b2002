"""A loss term that adds nothing, and lets a test slow a job down, watch it train, or break it."""

import os
import signal
import time
from pathlib import Path

from truejepa.losses.base import LossTerm


class FaultInjectionLoss(LossTerm):
    def __init__(self, directory, fault=None):
        super().__init__()
        self.directory, self.fault = Path(directory), fault

    def forward(self, outputs, batch):
        if (self.directory / "slowly").exists():
            with (self.directory / "steps").open("a") as steps:
                steps.write(f"{os.getpid()}\n")
            time.sleep(0.3)
        if (self.directory / "break").exists() and self.fault == "raise":
            raise ZeroDivisionError("a bug in a loss")
        if (self.directory / "break").exists() and self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return outputs.pooled.sum() * 0


class FaultController:
    """The test's end."""

    def __init__(self, directory, *switches):
        self.directory = directory
        self.overrides = [
            "+loss.fault_injection_loss_weight=1",
            "+loss.fault_injection._target_=fault_injection.FaultInjectionLoss",
            f"+loss.fault_injection.directory='{directory}'",
        ]
        for name in "steps", *switches:
            (directory / name).touch()

    def release(self):
        for name in "slowly", "break":
            (self.directory / name).unlink(missing_ok=True)

    def steps(self):
        """The process that took each slow step, since this was last cleared."""
        return (self.directory / "steps").read_text().split()

    def clear(self):
        (self.directory / "steps").write_text("")
