"""Linux's own NFS server and clients: python -m tests.support.nfs PYTEST_ARGUMENTS

It boots User-Mode Linux, a kernel that runs as a process, and runs pytest in there. So this
machine's kernel needs no NFS. The guest sees this machine's files, cannot change them, and has no
network to the outside. In it, each host is a network namespace with a mount, and so caches, of its
own. The caches have their default settings.

An NFSv3 client misses a change that leaves a folder's time as it was. Servers' clocks tick every
few milliseconds, so that is rare. This one's disk keeps whole seconds, which makes it common.
"""

import ctypes
import functools
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support import namespaces

EXPORT = Path("/run/nfs/export")  # What the server has, with no cache between.
SHARED = Path("/run/nfs/shared")  # Where a process that has called `enter` finds it.
VERSIONS = ["3", "4.2"]
HOSTS = 3
LIMIT_SECONDS = 3600
_SERVER = f"192.0.2.{HOSTS + 1}"
_CLONE_NEWNS, _CLONE_NEWUTS = 0x20000, 0x4000000

_INIT = """#!/bin/bash
trap 'echo o > /proc/sysrq-trigger; sleep 60' EXIT
set -e
export {variables}
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mkdir -p /dev/shm
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /var/lib/nfs
mount -t hostfs -o {folder} none {folder}
mkdir -p /run/tmp /run/lib {export} {shared}
ln -s /usr/lib/uml/modules /run/lib/modules
modprobe --dirname /run --all nfsd nfsv3 nfsv4 veth bridge
mount /dev/ubda {export}
ip link set lo up
cd {root}
{command} && touch {folder}/passed
"""


@functools.cache
def serve():
    """Starts the server, and mounts it on each host."""
    *hosts, server = namespaces.make(HOSTS + 1)
    start = f"""
        mount -t nfsd nfsd /proc/fs/nfsd
        touch /var/lib/nfs/etab /var/lib/nfs/rmtab
        rpcbind
        exportfs -i -o rw,sync,no_root_squash,no_subtree_check,fsid=0 192.0.2.0/24:{EXPORT}
        rpc.mountd
        rpc.nfsd --grace-time 10 4
    """
    _run_in(server, start)
    for version in VERSIONS:
        source = f"{_SERVER}:{EXPORT if version == '3' else '/'}"
        options = f"vers={version}" + ",nolock" * (version == "3")  # Shoal takes no locks.
        for number, host in enumerate(hosts):
            (path := view(version, number)).mkdir()
            _run_in(host, f"hostname host{number}; mount -t nfs -o {options} {source} {path}")


def view(version, host):
    """The export, through the caches of that host."""
    return EXPORT.with_name(f"host{host}-{version}")


def enter(version, host):
    """Gives this process that host's name and mount. The mount keeps its own network."""
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNS | _CLONE_NEWUTS) == 0
    socket.sethostname(f"host{host}")
    subprocess.run(["mount", "--bind", view(version, host), SHARED], check=True)


def _run_in(namespace, script):
    enter = ["nsenter", f"--net=/run/netns/{namespace}", "unshare", "--uts"]
    subprocess.run([*enter, "bash", "-ec", script], check=True, timeout=60)


def boot(command):
    """Runs `command` in a new guest, and returns whether it succeeded."""
    with tempfile.TemporaryDirectory(prefix="shoal-nfs-") as name:
        folder = Path(name)
        make_disk = ["mkfs.ext4", "-qF", "-I", "128", folder / "disk", "1G"]
        subprocess.run(make_disk, check=True, capture_output=True)
        variables = {"PATH": os.environ["PATH"], "HOME": "/run/tmp", "TMPDIR": "/run/tmp"}
        (init := folder / "init").write_text(
            _INIT.format(
                variables=shlex.join(f"{key}={value}" for key, value in variables.items()),
                folder=folder,
                export=EXPORT,
                shared=SHARED,
                root=shlex.quote(os.getcwd()),
                command=shlex.join(command),
            )
        )
        init.chmod(0o700)
        machine = [
            "mem=4G",
            f"ubd0={folder}/disk",
            f"uml_dir={folder}",
            "con=null",
            "con0=null,fd:1",
        ]
        system = ["root=/dev/root", "rootfstype=hostfs", "ro", f"init={init}", "quiet"]
        guest = subprocess.Popen(
            ["setpriv", "--pdeathsig=TERM", "linux.uml", *machine, *system],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # The guest cannot poll a file.
            start_new_session=True,
        )
        try:
            subprocess.run(["cat"], stdin=guest.stdout, timeout=LIMIT_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(guest.pid, signal.SIGKILL)
            guest.wait()
        return (folder / "passed").exists()


if __name__ == "__main__":
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--color=no"]
    sys.exit(not boot([*pytest, *sys.argv[1:]]))
