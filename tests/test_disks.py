"""Disks that are full or read-only: real ones, mounted where only the test's own process sees them."""

import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, SMALL_RUN, write_video

pytestmark = pytest.mark.slow

# The last line lists what was left, since the mount ends with the process.
ON_A_DISK = (
    'mount -t tmpfs -o "$0" none disk || exit 99; "$@"; code=$?; find disk -type f -size +0; exit $code'
)
TRUEJEPA = sys.executable, "-c", "from truejepa.cli.main import app; app()"
DISKS = {"size=8k": "Free some space", "ro": "Choose a folder that you may write"}


def refused_on(options, directory, *command):
    (directory / "disk").mkdir()
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c", ON_A_DISK, options]
    if subprocess.run(["sh", "-c", '"$@"', "sh", *isolated, "true"], cwd=directory).returncode:
        pytest.skip("needs unshare, and leave to mount in a namespace")
    done = subprocess.run([*isolated, *command], cwd=directory, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert DISKS[options] in done.stderr.splitlines()[-1]
    assert "disk" in done.stderr.splitlines()[-1]
    return done.stdout.split()


@pytest.mark.parametrize("options", DISKS)
def test_training_says_what_is_wrong_with_its_disk(options, tmp_path):
    left = refused_on(
        options, tmp_path, sys.executable, ROOT / "train.py", *SMALL_RUN, "hydra.run.dir=disk/run"
    )
    assert not [name for name in left if "ckpt" in name or "partial" in name]


@pytest.mark.parametrize("options", DISKS)
def test_an_import_says_what_is_wrong_with_its_disk(options, tmp_path):
    write_video(tmp_path / "videos/a.avi", np.zeros((4, 64, 64, 3), np.uint8))
    assert not refused_on(options, tmp_path, *TRUEJEPA, "import", "videos", "disk/shards")


def test_a_folder_without_leave_to_write_is_named_and_a_refused_run_leaves_no_folder(tmp_path):
    (tmp_path / "closed").mkdir(mode=0o555)
    # In a namespace of its own, root too is bound by permissions.
    if subprocess.run("unshare --user true", shell=True).returncode:
        pytest.skip("needs unshare")
    for override, output in ("hydra.run.dir=closed/run", "Change its permissions"), ("seed=-1", "Make seed"):
        command = "unshare", "--user", sys.executable, ROOT / "train.py", override
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 1
        assert output in done.stderr
        assert "Traceback" not in done.stderr
    assert list(tmp_path.rglob("*")) == [tmp_path / "closed"]
