"""Runs a command, and prints its seconds and the peak resident and private bytes of its largest process.

It is a process of its own, and imports little, since a child's peak starts at its parent's size.
"""

import resource
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

# Each look takes a core from the command.
SECONDS_BETWEEN_LOOKS = 0.05


def private_bytes(pid: int | str) -> int:
    """The most that it or a descendant holds. Mapped shards do not count: the system may drop them."""
    with suppress(OSError, IndexError):
        own = 1024 * int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0])
        return max([own, *map(private_bytes, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())])
    return 0


if __name__ == "__main__":
    started, private = time.perf_counter(), 0
    with subprocess.Popen(sys.argv[1:], stdout=sys.stderr) as process:
        while process.poll() is None:
            private = max(private, private_bytes(process.pid))
            time.sleep(SECONDS_BETWEEN_LOOKS)
    resident = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(time.perf_counter() - started, resident, private or "nan")
    sys.exit(process.returncode)
