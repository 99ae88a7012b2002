"""Callbacks as a user would write them, for runs that name them in the config."""

import os
import signal

from lightning import Callback


class StepRecorder(Callback):
    """Counts optimizer steps in state that a checkpoint holds."""

    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps.append(trainer.global_step)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class TerminateAtBatch(Callback):
    """Sends SIGTERM to its own process during the given batch of this fit."""

    def __init__(self, batch_count):
        self.remaining = batch_count

    def on_train_batch_start(self, *_):
        self.remaining -= 1
        if not self.remaining:
            os.kill(os.getpid(), signal.SIGTERM)


class StopBySeed(Callback):
    """Stops at validation number `seed + 1`."""

    def on_validation_end(self, trainer, module):
        trainer.should_stop |= trainer.global_step == (module.seed + 1) * trainer.val_check_interval


class LogStep(Callback):
    def on_validation_epoch_end(self, trainer, module):
        module.log("step_count", float(trainer.global_step))
