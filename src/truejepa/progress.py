"""Progress of long work, on standard error: a bar in a terminal, plain lines in a log."""

import time
from collections.abc import Generator, Iterable

from rich.console import Console
from rich.progress import track as rich_track

LOG_INTERVAL_SECONDS = 15

# Paths and names from users pass through here, so nothing is read as markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def track[Item](items: Iterable[Item], description: str, total: int) -> Generator[Item]:
    if console.is_terminal:
        yield from rich_track(items, description, total, console=console, transient=True)
        return
    last_line = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if time.monotonic() - last_line > LOG_INTERVAL_SECONDS:
            console.print(f"{description}: {done} of {total}")
            last_line = time.monotonic()
