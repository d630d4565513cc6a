"""A real Slurm on the hosts of run_hosts.py. It has no authentication, so it stays inside them."""

import os

from launching import PARAMD_RUN
from support import DEADLINE, wait_until

_CONFIG = """
ClusterName=test
SlurmctldHost={first.node.name}({first.address})
AuthType=auth/none
CredType=cred/none
SlurmUser=root
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MailProg=/bin/true
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
PartitionName=all Nodes=ALL Default=YES
"""
_NAMED = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'


class Slurm:
    def __init__(self, hosts, nodes):
        self._folder = folder = hosts.folder / "slurm"
        self.nodes = [hosts.add() for _ in range(nodes)]
        (folder / "state").mkdir(parents=True)
        config, names = _CONFIG.format(first=self.nodes[0], folder=folder), "127.0.0.1 localhost\n"
        for host in self.nodes:
            config += f"NodeName={host.node.name} NodeAddr={host.address} CPUs=2 RealMemory=4000\n"
            names += f"{host.address} {host.node.name}\n"
        (folder / "slurm.conf").write_text(config)
        (folder / "hosts").write_text(names)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # It needs no systemd.
        self._variables = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{PARAMD_RUN.parent}:{os.defpath}:/usr/sbin:/sbin",
        }
        self._daemons = [self._start(self.nodes[0], "slurmctld", "-D")]
        self._daemons += [self._start(host, "slurmd", "-D") for host in self.nodes]
        wait_until(lambda: self._idle_nodes() == nodes, DEADLINE)

    def call(self, *words):
        """Runs one of Slurm's commands on the first node, and returns what it prints."""
        return self._start(self.nodes[0], *words).ends_with(0).output

    def _idle_nodes(self):
        for daemon in self._daemons:
            assert daemon.process.poll() is None, daemon.output
        return self.call("sinfo", "--noheader", "--Node", "--format=%T").split().count("idle")

    def _start(self, host, *words):
        named = ["unshare", "--uts", "sh", "-c", _NAMED, host.node.name, self._folder / "hosts"]
        return host.start(*named, *words, **self._variables)
