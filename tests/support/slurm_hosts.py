"""A real Slurm on hosts that are namespaces. It reads none of the machine's configuration."""

import os
import subprocess
import sys
from pathlib import Path

from support.network_hosts import INTERFACE, Network
from support.ray_nodes import ray_environment
from support.waiting import eventually

CONFIGURATION = """
ClusterName=test
SlurmctldHost=host1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
MpiDefault=none
# Neither of these touches the machine's cgroups.
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SlurmdParameters=config_overrides
ReturnToService=2
SchedulerParameters=sched_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{more}
NodeName=host[1-{count}] CPUs=1
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime={grace_seconds}
PartitionName=high Nodes=ALL PriorityTier=2
"""


class SlurmHosts:
    """A job in the partition `high` pre-empts one in `low`. Jobs get what a test's Ray needs."""

    def __init__(self, folder):
        assert os.getuid() == 0, "slurmd needs root"
        self.environment = ray_environment(folder, INTERFACE)
        self.environment["SLURM_CONF"] = str(folder / "slurm.conf")
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
        self._folder = folder
        self._network = Network(folder, 2)
        self._daemons = []

    def start(self, count, grace_seconds=0):
        """With `grace_seconds`, a job gets the signal that it asked for so long before it is pre-empted."""
        folder = self._folder
        more = "SlurmctldParameters=preempt_send_user_signal" if grace_seconds else ""
        text = CONFIGURATION.format(folder=folder, count=count, grace_seconds=grace_seconds, more=more)
        (folder / "slurm.conf").write_text(text)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "ray").mkdir()
        hosts = [self._network.boot(number) for number in range(1, count + 1)]
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._launch(hosts[0], "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        eventually((folder / "munge.socket").exists)
        self._launch(hosts[0], "slurmctld", "-D")
        for host in hosts:
            host.run("mount", "-t", "tmpfs", "ray", folder / "ray")
            self._launch(host, "slurmd", "-D")
        idle = f"{count} idle\n"
        eventually(lambda: self.run("sinfo", "--noheader", "--partition=low", "--format=%D %T") == idle)

    def run(self, *command):
        return self._network.hosts[1].run(*command, env=self.environment)

    def submit(self, *arguments):
        return self.run("sbatch", "--parsable", f"--chdir={self._folder}", *arguments).strip()

    def job(self, job_id):
        fields = self.run("scontrol", "--oneliner", "show", "job", job_id).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)

    def log(self, name):
        return (self._folder / name).read_text()

    def processes(self):
        return [process for host in self._network.hosts.values() for process in host.processes()]

    def close(self):
        self._network.close()
        for daemon in self._daemons:
            daemon.wait()

    def _launch(self, host, *command):
        with (self._folder / f"{command[0]}.log").open("a") as log:
            options = {"env": self.environment, "stdout": log, "stderr": log}
            self._daemons.append(subprocess.Popen([*host.prefix, *command], **options))
