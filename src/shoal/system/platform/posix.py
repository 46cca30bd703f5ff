"""The platform's calls on macOS, in a form that also runs on Linux. `linux` documents them.

Where POSIX lacks a call that only gives speed, such as the advice to use huge pages, the function
does nothing.
"""

import errno
import fcntl
import mmap
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from subprocess import Popen
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from numpy.typing import NDArray

LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"

_OPEN_MAX = 10240  # The limit that macOS grants when its hard limit reads "unlimited".
_WATCH_SECONDS = 0.2
_ZEROS = 4 << 20  # The bytes of one write.

# Sockets


def unix_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)


@contextmanager
def unix_address() -> Iterator[str]:
    for stale in Path("/tmp").glob("shoal-socket-*-*"):  # Of ranks that were killed meanwhile.
        with suppress(OSError, ValueError, OverflowError):
            is_ours = stale.lstat().st_uid == os.geteuid()
            if is_ours and not psutil.pid_exists(int(stale.name.split("-")[2])):
                shutil.rmtree(stale)
    # Not in TMPDIR, since an address has at most 103 bytes on macOS. The folder's mode is 700.
    with tempfile.TemporaryDirectory(prefix=f"shoal-socket-{os.getpid()}-", dir="/tmp") as folder:
        yield f"{folder}/socket"


def is_own_user(link: socket.socket) -> bool:
    # Only its owner, and root, can enter the folder of the listening end.
    try:
        address = link.getsockname() or link.getpeername()
        return os.lstat(os.path.dirname(address)).st_uid == os.geteuid()
    except OSError:
        return False


def interface_with(address: str) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return str(name)
    return None


# Files


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # Its fsync leaves the data in the drive's cache.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            # Network mounts lack the call. After any other error, fsync could wrongly succeed.
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


def extend_file(descriptor: int, end: int, size: int) -> None:
    zeros, stop = memoryview(bytes(min(size, _ZEROS))), end + size
    while end < stop:
        end += os.pwrite(descriptor, zeros[: stop - end], end)


def bypass_page_cache(descriptor: int) -> bool:
    if sys.platform == "darwin":
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
            return True
    return False


def evict_from_page_cache(descriptor: int, offset: int, size: int) -> None:
    pass


def read_ahead(descriptor: int, offset: int, size: int) -> None:
    pass


def write_back(descriptor: int, offset: int, size: int) -> None:
    pass


def map_for_writing(address: int, size: int) -> None:
    pass


def is_ram_disk(path: Path) -> bool:
    device = path.stat().st_dev
    return any(
        mount.fstype in ("tmpfs", "ramfs") and os.stat(mount.mountpoint).st_dev == device
        for mount in psutil.disk_partitions(all=True)
    )


def raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, _OPEN_MAX) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


# Memory


def available_memory(root: Path) -> int:
    return int(psutil.virtual_memory().available + psutil.swap_memory().free)


def prefer_huge_pages(pages: mmap.mmap) -> None:
    pass


def hide_from_children(pages: mmap.mmap) -> None:
    pass


def written_pages(segment: Any, address: int) -> "NDArray[Any] | None":
    import numpy as np  # The doctor must work where NumPy is broken.

    return np.full(-(-segment.size // mmap.PAGESIZE), segment.is_written())


def private_memory() -> int:
    return int(psutil.Process().memory_info().rss)  # An upper bound: it counts shared pages too.


def peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10


def heap_ranges() -> Iterator[tuple[int, int]]:
    return iter(())


def can_read_parent_memory() -> bool:
    return False


# CPUs


def allowed_cpus() -> set[int]:
    # Only the performance cores count, as every rank would wait for one on an efficiency core.
    count = _sysctl("hw.perflevel0.physicalcpu") or psutil.cpu_count(logical=False) or 1
    return set(range(int(count)))


def cores_by_node(cpus: set[int], root: Path) -> list[list[tuple[int, ...]]]:
    return [[(cpu,) for cpu in sorted(cpus)]]


def cpu_quota(root: Path) -> float | None:
    return None


def bind_to_cpus(cpus: Iterable[int]) -> None:
    pass


def cpu_model() -> str:
    return _sysctl("machdep.cpu.brand_string") or os.uname().machine


# Processes


def die_with_parent() -> None:
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="shoal-parent", daemon=True).start()


def exit_code(child: Popen[Any]) -> int | None:
    return child.poll()


def is_stopped(child: Popen[Any]) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)
    return False


def end_only_on_parents_sigterm() -> None:
    """Does nothing, as Python cannot learn the sender on macOS."""


def signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives EPERM for only zombies.
        os.killpg(group, number)


def boot_id() -> str:
    return ""  # The time of the boot may differ between processes, as the clock is set.


def pid_space() -> str:
    return _sysctl("kern.bootsessionuuid") or str(psutil.boot_time())


def own_pid() -> str:
    return str(os.getpid())


def start_time(pid: str) -> str | None:
    # Psutil corrects this time for changes of the clock, so two processes could disagree on it.
    command = ["/bin/ps", "-o", "stat=", "-o", "lstart=", "-p", pid]
    answer = subprocess.run(command, env={"TZ": "UTC"}, capture_output=True, text=True)
    state, _, started = answer.stdout.strip().partition(" ")
    if not state and psutil.pid_exists(int(pid)):
        raise OSError(f"ps does not show process {pid}. {answer.stderr.strip()}")
    return None if state[:1] in ("", "Z") else "".join(filter(str.isdigit, started))


@cache
def _sysctl(name: str) -> str:
    """A setting of the macOS kernel, or an empty string."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", name]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return ""
