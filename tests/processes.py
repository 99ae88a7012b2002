"""`train.py` in other processes.

A new interpreter spends about ten seconds on imports, and a small run about one on its work. So most
tests fork their processes from a server that has the imports done.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch.multiprocessing as mp
from shortcuts import shorten_supervised_check, skip_rendering
from support import ROOT

from truejepa.cli.sweeps import local
from truejepa.cli.train import main

multiprocessing.set_forkserver_preload(["truejepa.cli.sweeps.forkserver"])


def fork_ranks(monkeypatch, start_method):
    def start_ranks(function, arguments=(), nprocs=1, join=True):
        function = partial(_call_with_environment, dict(os.environ), function)
        return mp.start_processes(function, arguments, nprocs, join, start_method=start_method)

    monkeypatch.setattr(mp, "spawn", start_ranks)


def _call_with_environment(environment, function, *arguments):
    # The server has the environment of whichever test started it.
    os.environ.clear()
    os.environ.update(environment)
    skip_rendering(pytest.MonkeyPatch())
    shorten_supervised_check(pytest.MonkeyPatch())
    function(*arguments)


class ForkedCommand:
    """`train.py` in a process group of its own, as a terminal starts it. Its jobs and ranks are forks."""

    def __init__(self, *arguments, cwd=".", cluster=None):
        descriptor, path = tempfile.mkstemp(suffix=".log")
        os.close(descriptor)
        self._log_path = Path(path)
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        environment |= cluster.environment if cluster else {}
        given = list(map(str, arguments)), Path(cwd).absolute(), path, cluster and cluster.network_namespace
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_call_with_environment, args=(environment, _run_command, *given)
        )
        self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate

    @property
    def output(self):
        """Both streams so far."""
        return self._log_path.read_text()

    def wait(self, timeout=600):
        """The exit code and the output."""
        self._process.join(timeout)
        if self._process.is_alive():
            self.kill()
            raise TimeoutError(f"still running after {timeout} s: {self.output}")
        return self._process.exitcode, self.output

    def kill(self):
        if self._process.is_alive():
            os.killpg(self.pid, signal.SIGKILL)
        self._process.join()


def _run_command(arguments, directory, log_path, network_namespace):
    os.setsid()
    os.chdir(directory)
    if network_namespace:
        os.setns(os.open(network_namespace, os.O_RDONLY), os.CLONE_NEWNET)
    for stream in sys.stdout, sys.stderr:
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(line_buffering=True)
    fork_ranks(pytest.MonkeyPatch(), "fork")
    local.CONTEXT = multiprocessing.get_context("fork")
    sys.argv = [str(ROOT / "train.py"), *arguments]
    main()


def start_interpreter(*arguments, prefix=(), **options):
    """`train.py` as `ForkedCommand` starts it, but with nothing replaced."""
    return subprocess.Popen(
        [*prefix, sys.executable, ROOT / "train.py", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )
