"""A real Slurm for the tests: two nodes of two CPUs, in namespaces of their own that reach only loopback."""

import os
import secrets
import shutil
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass

from support import wait_until

PROGRAMS = "slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip"
NODES = {"node1": "127.0.0.1", "node2": "127.0.0.2"}
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd-%n.log
SlurmdParameters=config_overrides
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# Name resolution fails unless there is an address besides 127.0.0.1. The mount is private to the namespace.
START = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo && mount --bind hosts /etc/hosts || exit
munged --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munge.pid \
    --log-file=munge.log --seed-file=munge.seed
slurmctld
for node; do slurmd -N "$node"; done
touch started
sleep infinity & wait
"""


class UnavailableError(Exception):
    pass


@dataclass
class Cluster:
    network_namespace: str
    environment: dict[str, str]

    @property
    def prefix(self):
        """Runs a command where it can reach the cluster."""
        variables = (f"{name}={value}" for name, value in self.environment.items())
        return ["nsenter", f"--net={self.network_namespace}", "env", *variables]

    def __call__(self, *command, check=True):
        done = subprocess.run([*self.prefix, *command], capture_output=True, text=True, timeout=120)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def job(self, job_id):
        words = self("scontrol", "--oneliner", "show", "job", job_id).split()
        return dict(word.split("=", 1) for word in words if "=" in word)


@contextmanager
def cluster(directory):
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        raise UnavailableError(f"{missing[0]} is missing: install slurmctld, slurmd, munge and iproute2")
    if os.geteuid():
        raise UnavailableError("starting Slurm needs root")
    nodes = "\n".join(f"NodeName={name} NodeAddr={ip} Port=682{ip[-1]} CPUs=2" for name, ip in NODES.items())
    host = socket.gethostname().partition(".")[0]
    hosts = {"localhost": "127.0.0.1", host: "127.0.0.1", **NODES}
    (directory / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in hosts.items()))
    (directory / "slurm.conf").write_text(CONFIG.format(host=host, directory=directory, nodes=nodes))
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (directory / "munge.key").write_bytes(secrets.token_bytes(1024))
    (directory / "munge.key").chmod(0o600)
    environment = {"SLURM_CONF": f"{directory}/slurm.conf", "GLOO_SOCKET_IFNAME": "lo"}
    # Every daemon and job dies with the first process of a PID namespace.
    isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with (directory / "start.log").open("w") as log:
        command = [*isolated, "bash", "-c", START, "slurm", *NODES]
        daemons = subprocess.Popen(
            command, cwd=directory, env=os.environ | environment, stdout=log, stderr=log
        )
    try:
        wait_until(lambda: daemons.poll() is not None or (directory / "started").exists())
        if daemons.poll() is not None:
            raise UnavailableError(f"no namespace for Slurm: {(directory / 'start.log').read_text().strip()}")
        running = Cluster(f"/proc/{daemons.pid}/ns/net", environment)
        wait_until(
            lambda: running("sinfo", "-hNp", "normal", "-o%t", check=False).split() == ["idle"] * 2, 60
        )
        yield running
    finally:
        daemons.kill()
        daemons.wait()
