"""Installs into a new venv, used from outside the checkout.

`make install-check` has pip fetch every dependency, and runs the main job whole. Otherwise the venv
borrows the dependencies at hand, and the job is a small one.
"""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT, SMALL_RUN, read_report

pytestmark = pytest.mark.slow

IS_FULL = bool(os.environ.get("TRUEJEPA_FULL_INSTALL"))
PIP = sys.executable, "-m", "pip"


def wheel_of(checkout):
    subprocess.run([*PIP, "wheel", "-q", "--no-deps", "-w", checkout / "dist", checkout], check=True)
    return next(checkout.glob("dist/*.whl"))


def git_url_of(checkout):
    git = "git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"
    for step in ["init", "-q"], ["add", "."], ["commit", "-qm", "test"]:
        subprocess.run([*git, *step], check=True)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("python", [sys.executable, "python3.15"] if IS_FULL else [sys.executable])
@pytest.mark.parametrize("packed", [wheel_of, git_url_of] if IS_FULL else [git_url_of])
def test_an_install_trains_and_sweeps_from_any_folder(packed, python, tmp_path):
    if not shutil.which(python):
        pytest.skip(f"{python} is not on the path")
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "outputs", "multirun", "__pycache__")
    checkout, prefix = shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored), tmp_path / "venv"
    subprocess.run([python, "-m", "venv", "--without-pip", prefix], cwd=tmp_path, check=True)
    borrows = [] if IS_FULL else ["--no-deps"]
    subprocess.run([*PIP, "--python", prefix, "install", "-q", *borrows, packed(checkout)], check=True)
    shutil.rmtree(checkout)
    if borrows:
        # A path in a .pth file is not searched for more of them, so no editable install comes along.
        (next(prefix.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    train = prefix / "bin/truejepa", "train"
    subprocess.run([*train, *([] if IS_FULL else SMALL_RUN)], cwd=tmp_path, check=True)
    [page] = tmp_path.glob("outputs/*/*/report.html")
    report = read_report(page.parent)
    assert report.verdict.status == "pass" if IS_FULL else report.training.steps == 12
    subprocess.run([*train, "-m", *SMALL_RUN, "optimizer.lr=1e-3,1e-4"], cwd=tmp_path, check=True)
    assert list(tmp_path.glob("multirun/*/*/comparison.html"))
    shutil.rmtree(prefix)
