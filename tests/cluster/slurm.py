"""A real Slurm cluster: the controller on the switch, and a daemon on each of two machines."""

import os
import tempfile
import time
from pathlib import Path

from cluster.machines import SWITCH
from jobs import need, wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost=switch({switch})
SlurmUser=root
AuthInfo=socket={state}/munge
StateSaveLocation={state}
SlurmctldPidFile={state}/controller.pid
SlurmdSpoolDir={state}/%n
SlurmdPidFile={state}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=gpu[08-09] NodeHostname=node-a,node-b NodeAddr={addresses} CPUs=2
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# proctrack/linuxproc picks the processes to kill by their parent's pid in /proc, so each slurmd sees only its own.
OWN_PIDS = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit $?', "init")


class Slurm:
    """Its names for the nodes resolve nowhere, as on clusters where they differ from the host names."""

    def __init__(self, network):
        need("munged", "slurmctld", "slurmd", "srun")
        self._switch = network.switch
        self._state = tempfile.TemporaryDirectory(prefix="slurm")  # a socket's path must be short
        state, nodes = Path(self._state.name), network.nodes[:2]
        state.chmod(0o755)
        (state / "key").write_bytes(os.urandom(64))
        (state / "key").chmod(0o600)
        addresses = ",".join(node.address for node in nodes)
        (state / "slurm.conf").write_text(CONFIGURATION.format(switch=SWITCH, state=state, addresses=addresses))
        self._env = {"SLURM_CONF": str(state / "slurm.conf")}
        files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        self.spawn("munged", "--foreground", "--force", *(f"--{flag}={state / name}" for flag, name in files.items()))
        wait_until((state / "munge").exists, "munge")
        self.spawn("slurmctld", "-D")
        for name, node in zip(("gpu08", "gpu09"), nodes, strict=True):
            node.spawn(*OWN_PIDS, "slurmd", "-D", "-N", name, env=self._env)
        self.wait_until(self.is_idle, "the cluster")

    def spawn(self, *command, env=None):
        return self._switch.spawn(*command, env=self._env | (env or {}))

    def ask(self, *command):
        return self.spawn(*command).wait().out.strip()

    def wait_until(self, condition, what):
        """Each question costs a process."""
        wait_until(lambda: condition() or time.sleep(0.3), what, 90)

    def is_idle(self):
        return self.ask("sinfo", "--noheader", "--partition=normal", "--format=%D %t") == "2 idle"

    def close(self):
        self._state.cleanup()
