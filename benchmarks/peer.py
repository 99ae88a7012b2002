"""Calling a benchmark's function in stable-worldmodel's venv, with this project's packages added to it.

Run as a script, this is the far end of that call.
"""

import importlib
import inspect
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
PYTHON = ROOT / ".venv-peer/bin/python"
# The allocator settings of `keep_freed_memory`, for timing the peer with them too.
OUR_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def build_command(function: str, *arguments: Any, python: str | Path = PYTHON) -> list[str | Path]:
    """`function` is `MODULE.NAME`, of a file in this directory. Arguments and results travel as JSON."""
    import_paths = ROOT / "src", sysconfig.get_path("purelib")
    return [python, "-W", "ignore", __file__, function, json.dumps(arguments, default=str), *import_paths]


def call(function: str, *arguments: Any, environment: dict[str, str] | None = None) -> Any:
    print("In the peer's venv:", function, file=sys.stderr)
    output = subprocess.check_output(
        build_command(function, *arguments), env=os.environ | (environment or {})
    )
    return json.loads(output)


if __name__ == "__main__":
    # Last, so that the peer's own versions come first.
    sys.path += sys.argv[3:]
    module, name = sys.argv[1].split(".")
    results, sys.stdout = sys.stdout, sys.stderr
    result = getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2]))
    # A generator pauses after each value, until the caller sends a line or closes the pipe.
    for value in result if inspect.isgenerator(result) else [result]:
        print(json.dumps(value), file=results, flush=True)
        if inspect.isgenerator(result):
            sys.stdin.readline()
