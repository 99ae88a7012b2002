"""The how-to pages, done as they are written."""

import os
import re
import subprocess
import sysconfig

import pytest
from support import ROOT, read_report

from truejepa.models.checkpoint import Checkpoint

pytestmark = pytest.mark.slow


def follow_section(page, heading, directory):
    """Saves each block that the line before it names a file for, and runs those for the shell."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for name, content in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", text, re.DOTALL):
        if "." in name:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(content, encoding="utf-8")
    commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run(["bash", "-ec", commands], cwd=directory, env=os.environ | {"PATH": path}, check=True)
    return directory / "run"


def test_add_a_loss(tmp_path):
    curves = Checkpoint(follow_section("extending.md", "Add a loss", tmp_path)).curves
    assert curves["share/slowness"][20] == pytest.approx(
        0.1 * curves["loss/slowness"][20] / curves["loss/total"][20]
    )


def test_add_a_metric(tmp_path):
    report = read_report(run := follow_section("extending.md", "Add a metric", tmp_path))
    for record in report.metrics["straightness"], report.controls["random_encoder"]["straightness"]:
        assert -1 < record.confidence_interval[0] < record.value < record.confidence_interval[1] < 1
    assert (run / "samples.csv").read_text().count("\nstraightness,") == 256


def test_add_an_environment(tmp_path):
    report = read_report(follow_section("extending.md", "Add an environment", tmp_path))
    assert report.metrics["return"].value > report.controls["random_actions"]["return"].confidence_interval[1]


def test_bring_your_recordings(tmp_path):
    report = read_report(follow_section("importing.md", "Bring your own recordings", tmp_path))
    assert (report.provenance.split.by, len(report.provenance.split.held_out_groups)) == ("group", 2)
    assert report.metrics["state_probe_r2"].value is not None
    assert (tmp_path / "sheet.png").exists()
