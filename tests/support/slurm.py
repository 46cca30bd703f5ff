"""A private Slurm cluster: a head node and two compute nodes.

Each has namespaces of its own for the network, the host name, mounts and pids. So the daemons and
all jobs end with one process for each node, and that ends with this one.
"""

import os
import subprocess
import time
from contextlib import ExitStack, contextmanager

import psutil

from tests.support import namespaces

NODES = {"node1": "192.0.2.1", "node2": "192.0.2.2", "head": "192.0.2.3"}
GRACE_SECONDS = 60

CONFIG = """
ClusterName=shoal
SlurmctldHost=head({head})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10  # A requeued job waits that long.
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node1 NodeAddr={node1} CPUs=4
NodeName=node2 NodeAddr={node2} CPUs=4
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime={grace}
PartitionName=graceless Nodes=ALL PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Cluster:
    def __init__(self, folder):
        self.folder, self._inits = folder, {}
        # Nothing of a real cluster that this may run in, and the secret that a user would have.
        foreign = ("SLURM", "SBATCH_", "SRUN_", "SALLOC_", "OMPI_", "PMI", "SHOAL_", "GLOO_")
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(foreign)} | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "HOME": str(folder),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }

    def on_head(self, *command):
        """The command line that runs `command` on the head node."""
        enter = ["nsenter", f"--target={self._inits['head']}", "--net", "--uts", "--mount", "--pid"]
        return [*enter, f"--wd={self.folder}", *map(str, command)]

    def run(self, *command, limit=150):
        """Its output. Fails unless it succeeds."""
        result = subprocess.run(
            self.on_head(*command),
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=limit,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def submit(self, folder, commands, *options):
        """A batch job that runs in `folder`."""
        script = folder / f"job-{len(list(folder.glob('job-*.sh')))}.sh"
        script.write_text(f"#!/bin/bash\n{commands}\n")
        log = script.with_suffix(".log")
        log.touch()
        usual = ["--parsable", f"--chdir={folder}", f"--output={log}", "--open-mode=append"]
        return BatchJob(self, self.run("sbatch", *usual, *options, script).strip(), log)

    def cancel_all(self):
        self.run("scancel", "--user=root")
        _wait_until(lambda: not self.run("squeue", "--noheader"), 60, self._logs)

    def _start(self, name, namespace, daemons, stack):
        # As Debian installs it, a host's own name stands for a loopback address.
        addresses = {"localhost": "127.0.0.1"} | NODES | {name: "127.0.1.1"}
        hosts = self.folder / f"{name}.hosts"
        hosts.write_text("".join(f"{address} {host}\n" for host, address in addresses.items()))
        boot = f"hostname {name} && mount --bind {hosts} /etc/hosts && {{ {daemons} & wait; }}"
        tied = ["setpriv", "--pdeathsig=KILL", "nsenter", f"--net=/run/netns/{namespace}"]
        apart = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with open(self.folder / f"{name}.log", "w") as log:
            node = psutil.Popen(
                [*tied, *apart, "bash", "-c", boot],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        stack.callback(node.wait)
        stack.callback(node.kill)
        _wait_until(node.children, 20, self._logs)
        self._inits[name] = node.children()[0].pid

    def _logs(self):
        return "\n".join(f"{log}:\n{log.read_text()[-3000:]}" for log in self.folder.glob("*.log"))


class BatchJob:
    def __init__(self, cluster, number, log):
        self._cluster, self.number, self._log = cluster, number, log

    @property
    def output(self):
        return self._log.read_text()

    def field(self, name):
        words = self._cluster.run("scontrol", "show", "job", self.number).split()
        return dict(word.partition("=")[::2] for word in words)[name]

    def wait_until(self, condition, limit=150):
        """Fails if the job ends first."""
        _wait_until(lambda: condition() or self._has_ended(), limit, lambda: self.output)
        assert condition(), self.output

    def finish(self, state="COMPLETED", limit=200):
        _wait_until(self._has_ended, limit, lambda: self.output)
        assert self.field("JobState") == state, self.output
        return self.output

    def _has_ended(self):
        return self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING")


@contextmanager
def cluster(folder):
    slurm = Cluster(folder)
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, grace=GRACE_SECONDS, **NODES))
    (key := folder / "munge.key").write_bytes(os.urandom(128))
    key.chmod(0o600)
    files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
    socket = folder / "munge.socket"
    munge = f"munged --foreground --force --socket={socket} {' '.join(files)}"
    after_munge = f"until [ -S {socket} ]; do sleep 0.1; done;"
    with ExitStack() as stack:
        for name, namespace in zip(NODES, namespaces.make(len(NODES)), strict=True):
            head, node = f"{munge} & {after_munge} slurmctld -D", f"{after_munge} slurmd -D"
            slurm._start(name, namespace, head if name == "head" else node, stack)
        _wait_until(socket.exists, 20, slurm._logs)
        states = ["sinfo", "--noheader", "--partition=usual", "--format=%D %t"]
        _wait_until(lambda: slurm.run(*states) == "2 idle\n", 60, slurm._logs)
        yield slurm


def _wait_until(condition, limit, explain):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)
