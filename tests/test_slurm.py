import os
import signal
import sys

import pytest
import slurm
from fault_injection import FaultController
from processes import ForkedCommand, start_interpreter
from support import (
    CHECKPOINT,
    SMALL_FEDERATION,
    SMALL_RUN,
    assert_same_weights,
    read_report,
    read_status,
    wait_until,
)
from wandb_files import offline_runs

from truejepa.cli.sweeps.sweep_index import SweepIndex
from truejepa.models.checkpoint import Checkpoint

# In one process, so that they share one cluster.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]

ON_SLURM = ["-m", *SMALL_RUN, "trainer.precision=32-true", "hydra/launcher=slurm"]
ON_SLURM += ["hydra.launcher.cpus_per_task=1"]
LONG = [
    "trainer=ddp",
    "trainer.max_steps=160",
    "trainer.val_check_interval=150",
    "trainer.log_every_n_steps=1",
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    try:
        with slurm.cluster(tmp_path_factory.mktemp("slurm")) as running:
            yield running
    except slurm.UnavailableError as reason:
        pytest.skip(str(reason))


@pytest.fixture
def sweep(cluster, tmp_path):
    launchers = []

    def start(*overrides):
        command = *ON_SLURM, *overrides, "hydra.sweep.dir=sweep"
        launchers.append(ForkedCommand(*command, cluster=cluster, cwd=tmp_path))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.kill()
    cluster("scancel", "--me")


def slurm_id(directory, number=0):
    return wait_until(lambda: (entries := SweepIndex(directory).entries) and entries[number].slurm_job)


def test_a_sweep_with_two_ranks_a_job_completes(cli, cluster, sweep, tmp_path):
    overrides = "trainer=ddp", "loss.sigreg_loss_weight=0.001,0.1"
    code, output = sweep(*overrides).wait()
    assert code == 0, output
    for number in 0, 1:
        assert read_report(tmp_path / f"sweep/{number}").training.ranks == 2
        assert cluster.job(slurm_id(tmp_path / "sweep", number))["JobState"] == "COMPLETED"
    assert "Recommendation" in output
    alone = cli.train(tmp_path / "alone", "trainer.precision=32-true")
    assert_same_weights(tmp_path / "sweep/0", alone, tolerance=1e-4)
    code, output = sweep(*overrides).wait()
    assert (code, "0 to run, 2 finished" in output) == (0, True)


def test_jobs_of_one_node_and_of_two_agree(sweep, tmp_path):
    python = f"env TRUEJEPA_MARKER=1 {sys.executable}"
    options = "hydra.launcher.srun_args=['--label']", f"hydra.launcher.python='{python}'"
    code, output = sweep("trainer.num_nodes=1,2", *options).wait()
    assert code == 0, output
    script = next(tmp_path.glob("sweep/.submitit/*/*.sh")).read_text()
    assert all(part in script for part in ("--kill-on-bad-exit=1", "--label", python))
    assert [read_report(tmp_path / f"sweep/{number}").training.ranks for number in (0, 1)] == [1, 2]
    assert_same_weights(tmp_path / "sweep/0", tmp_path / "sweep/1", tolerance=1e-4)


def test_a_plain_srun_is_one_job_on_its_tasks(cluster, tmp_path):
    srun = *cluster.prefix, "srun", "--nodes=1", "--ntasks=2"
    job = start_interpreter(*SMALL_RUN, "trainer=ddp", "hydra.run.dir=run", prefix=srun, cwd=tmp_path)
    output = job.communicate(timeout=300)[0]
    assert (job.returncode, output.count("Verdict")) == (0, 1), output
    assert read_report(tmp_path / "run").training.ranks == 2


def test_a_job_preempted_twice_and_warned_twice_ends_as_if_undisturbed(cluster, sweep, tmp_path):
    remote, job = FaultController(tmp_path, "slowly"), tmp_path / "sweep/0"
    launcher = sweep(*LONG, *remote.overrides, "data.num_workers=1", "logger=wandb", "logger.offline=true")
    job_id, saved = slurm_id(tmp_path / "sweep"), [0]

    def is_importing():
        logs = (tmp_path / "sweep/.submitit").rglob("*_log.out")
        return sum("Loading pickle" in log.read_text() for log in logs) == 2

    for restarts, event in enumerate(
        ["warning in imports", "pre-emption", "pre-emption", "warning"], start=1
    ):
        if event == "warning in imports":
            wait_until(is_importing)
        else:
            wait_until(lambda: len(remote.steps()) > 6)
        if event == "pre-emption":
            cluster("sbatch", "--partition=urgent", "--ntasks=4", "--output=/dev/null", "--wrap=true")
        else:
            cluster("scancel", "--signal=USR2", job_id)
        wait_until(lambda: cluster.job(job_id)["JobState"] == "PENDING")
        assert cluster.job(job_id)["Restarts"] == str(restarts)
        saved.append(Checkpoint(job / CHECKPOINT).training.steps)
        assert saved[-2] < saved[-1] < 150
        remote.clear()
        if restarts == 4:
            remote.release()
        cluster("scontrol", "update", f"jobid={job_id}", "StartTime=now")
    code, output = launcher.wait()
    assert code == 0, output
    starts = offline_runs(job)
    assert (len(starts), len({start.id for start in starts})) == (5, 1)
    logged = {row["step"] for start in starts for row in start.history if "loss/total" in row}
    # TERM ends W&B's helper at once, so the step that is under way is not logged.
    assert len(set(range(1, 161)) - logged) <= 2

    (tmp_path / "sweep").rename(tmp_path / "disturbed")
    assert sweep(*LONG, *remote.overrides).wait()[0] == 0
    assert_same_weights(tmp_path / "disturbed/0", job)


def test_a_federation_on_two_nodes_outlives_its_time_limit(cli, cluster, sweep, tmp_path):
    remote, job = FaultController(tmp_path, "slowly"), tmp_path / "sweep/0"
    overrides = *SMALL_FEDERATION, "protocol.controls=[]", "protocol.noise.levels=[]", *remote.overrides
    launcher = sweep(*overrides, "trainer.num_nodes=2")
    job_id = slurm_id(tmp_path / "sweep")
    wait_until((job / CHECKPOINT).exists)
    cluster("scancel", "--signal=USR2", job_id)
    wait_until(lambda: cluster.job(job_id)["JobState"] == "PENDING")
    assert len(set(remote.steps())) == 2
    remote.release()
    cluster("scontrol", "update", f"jobid={job_id}", "StartTime=now")
    code, output = launcher.wait()
    assert code == 0, output
    assert_same_weights(job, cli.train(tmp_path / "alone", "trainer.precision=32-true", *overrides))


def test_a_cancelled_job_saves_and_stays_cancelled(cluster, sweep, tmp_path):
    remote, job = FaultController(tmp_path, "slowly"), tmp_path / "sweep/0"
    # Long enough that the job outlasts three starts of the launcher on a loaded machine.
    overrides = *LONG, *remote.overrides, "trainer.max_steps=9000", "trainer.val_check_interval=9000"
    launcher = sweep(*overrides)
    job_id = slurm_id(tmp_path / "sweep")
    wait_until(lambda: len(remote.steps()) > 6)

    os.killpg(launcher.pid, signal.SIGINT)
    assert f"scancel {job_id}" in launcher.wait()[1]
    assert "with other settings" in sweep(*overrides, "data.num_workers=1").wait()[1]
    launcher = sweep(*overrides)
    wait_until(lambda: "in the queue already" in launcher.output)

    cluster("scancel", job_id)
    code, output = launcher.wait()
    assert (code, "CANCELLED" in output) == (1, True)
    assert (cluster.job(job_id)["JobState"], cluster.job(job_id)["Restarts"]) == ("CANCELLED", "0")
    assert not cluster("squeue", "--noheader")
    assert read_status(job).state == "stopped"
    assert 2 < Checkpoint(job / CHECKPOINT).training.steps < 9000


def test_an_exception_shows_in_slurm_the_folder_and_the_exit_status(cluster, sweep, tmp_path):
    remote = FaultController(tmp_path, "break")
    code, output = sweep("trainer=ddp", *remote.overrides, "+loss.fault_injection.fault=raise,null").wait()
    assert (code, "a bug in a loss" in output) == (1, True)
    states = [cluster.job(slurm_id(tmp_path / "sweep", number))["JobState"] for number in (0, 1)]
    assert states == ["FAILED", "COMPLETED"]
    assert "ZeroDivisionError" in read_status(tmp_path / "sweep/0").message
    assert read_status(tmp_path / "sweep/1").state == "finished"


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("hydra.launcher.partition=nowhere", "invalid partition"),
        ("trainer.accelerator=cuda", "Slurm refused"),
    ],
)
def test_what_slurm_refuses_is_a_short_error(sweep, override, expected):
    code, output = sweep(override).wait()
    assert (code, expected in output, "Traceback" in output) == (1, True, False), output
