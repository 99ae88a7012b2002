"""Handles the signals that stop a job.

INT is Ctrl-C. USR2 is Slurm's warning of a time limit. TERM is a pre-emption or a cancellation. Where
several arrive the highest number counts, which is TERM, so a job that was cancelled is never requeued.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker

SIGNALS = signal.SIGINT, signal.SIGUSR2, signal.SIGTERM
WORKER_EXIT_DELAY_SECONDS = 60

_received: list[int] = []
_depth = 0


class Stopped(BaseException):
    """Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, number: int, detail: str = "") -> None:
        super().__init__(number, detail)
        self.number, self.detail = number, detail

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.number).name}{self.detail}."


def get_pending_signal() -> int:
    """The signal that asks this process to stop, or 0."""
    return max(_received, default=0)


@contextmanager
def defer_signals(then: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Record signals and call `then`, so that work can stop at a safe point. A second Ctrl-C raises."""

    def record_signal(number: int, _: object) -> None:
        is_repeated_interrupt = number == signal.SIGINT and number in _received
        _received.append(number)
        then()
        if is_repeated_interrupt:
            raise Stopped(number)

    with _install_handler(record_signal):
        yield


@contextmanager
def raise_on_signal() -> Iterator[None]:
    """Raise `Stopped` immediately on a signal. For work that has no state to save."""

    def stop(number: int, _: object) -> None:
        _received.append(number)
        raise Stopped(number)

    with _install_handler(stop):
        if get_pending_signal():
            raise Stopped(get_pending_signal())
        yield


@contextmanager
def block_signals_in_children() -> Iterator[None]:
    """Child processes inherit blocked signals until they install handlers, so imports are not interrupted."""
    # Starting the resource tracker later would unblock the signals.
    resource_tracker.ensure_running()
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def ignore_signals_in_worker(_worker: int) -> None:
    """Loader workers get the job's signals too, and their exit would abort the checkpoint save."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # SIGTERM is also how the parent terminates a worker, so it is delayed instead of ignored.
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(WORKER_EXIT_DELAY_SECONDS))


@contextmanager
def _install_handler(handler: Callable[[int, object], None]) -> Iterator[None]:
    global _depth
    previous = {number: signal.signal(number, handler) for number in SIGNALS}
    _depth += 1
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)
        _depth -= 1
        if not _depth:
            _received.clear()
