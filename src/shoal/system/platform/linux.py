"""The platform's calls on Linux."""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import secrets
import signal
import socket
import struct
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from subprocess import Popen
from typing import TYPE_CHECKING, Any

from shoal.system.platform.linux_resources import available_memory as available_memory
from shoal.system.platform.linux_resources import cores_by_node as cores_by_node
from shoal.system.platform.linux_resources import cpu_quota as cpu_quota

if TYPE_CHECKING:
    from numpy.typing import NDArray

assert sys.platform == "linux"

LOOPBACK_INTERFACE = "lo"

_PR_SET_PDEATHSIG = 1
_MADV_POPULATE_WRITE = 23
_WRITE_AND_WAIT = 7  # All three flags of sync_file_range.
_READ_AHEAD = 128 << 10  # Bytes.
_SIOCGIFADDR = 0x8915
# From the kernel's Documentation/admin-guide/mm/pagemap.rst: the top three bits of a page's entry.
_PRESENT, _SWAPPED, _SHARED = 4, 2, 1

# Sockets


def unix_socket() -> socket.socket:
    """A connection-oriented socket. It may be a stream, so give each message a known size."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


@contextmanager
def unix_address() -> Iterator[str]:
    """A new address to bind such a socket to. It is abstract, so nothing is left on disk."""
    yield f"\0shoal-{secrets.token_hex(8)}"


def is_own_user(link: socket.socket) -> bool:
    """Whether the other end of a connection belongs to this process's user."""
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    _, user, _ = struct.unpack("iII", credentials)
    return bool(user == os.geteuid())


def interface_with(address: str) -> str | None:
    """The name of the network interface that has an IPv4 address."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None


# Files


def sync(descriptor: int) -> None:
    """Returns once a file or folder would survive a power cut."""
    os.fsync(descriptor)


def extend_file(descriptor: int, end: int, size: int) -> None:
    """Allocates `size` zero bytes at `end`, the file's present size, or raises OSError."""
    os.posix_fallocate(descriptor, end, size)


def bypass_page_cache(descriptor: int) -> bool:
    """Turns on direct I/O, which needs aligned transfers. False if the file system has none."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    except OSError:
        return False
    return True


def evict_from_page_cache(descriptor: int, offset: int, size: int) -> None:
    """Drops a range's clean pages, and starts writing its dirty ones. Size 0 means the rest."""
    os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def read_ahead(descriptor: int, offset: int, size: int) -> None:
    """Starts to read a range into the page cache. From then on, the kernel guesses no others."""
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    # The kernel reads no more than the device's readahead window for one call.
    for start in range(offset, offset + size, _READ_AHEAD):
        length = min(_READ_AHEAD, offset + size - start)
        os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_WILLNEED)


def write_back(descriptor: int, offset: int, size: int) -> None:
    """Returns once a range's pages are clean, which is less than `sync` promises."""
    limits, library = map(ctypes.c_int64, (offset, size)), ctypes.CDLL(None, use_errno=True)
    if library.sync_file_range(descriptor, *limits, _WRITE_AND_WAIT):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def map_for_writing(address: int, size: int) -> None:
    """Faults in a file's mapping at once. Raises OSError where a write would get SIGBUS."""
    # Not by `mmap.madvise`, which holds the GIL for as long as the disk takes.
    madvise = ctypes.CDLL(None, use_errno=True).madvise
    if madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_POPULATE_WRITE):
        number = errno.ENOSPC if ctypes.get_errno() == errno.EFAULT else ctypes.get_errno()
        if number != errno.EINVAL:  # Before Linux 5.14.
            raise OSError(number, os.strerror(number))


def is_ram_disk(path: Path) -> bool:
    device = path.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    return any(
        mount.split()[2] == number and (" - tmpfs " in mount or " - ramfs " in mount)
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    )


def raise_open_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


# Memory


def prefer_huge_pages(pages: mmap.mmap) -> None:
    with suppress(OSError):  # A kernel built without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)


def hide_from_children(pages: mmap.mmap) -> None:
    """Saves memory, by leaving the mapping out of forked processes."""
    pages.madvise(mmap.MADV_DONTFORK)


def written_pages(segment: Any, address: int) -> "NDArray[Any] | None":
    """Whether this process may have written each page of a private `Segment` at `address`.

    None if the kernel does not tell.
    """
    import numpy as np  # The doctor must work where NumPy is broken.

    pages = -(-segment.size // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb") as file:
            file.seek(address // mmap.PAGESIZE * 8)
            flags = np.frombuffer(file.read(pages * 8), np.uint64, pages) >> np.uint64(61)
    except (OSError, ValueError):
        return None
    written: NDArray[Any] = (flags & (_PRESENT | _SWAPPED) != 0) & (flags & _SHARED == 0)
    return written


def private_memory() -> int:
    """The resident bytes of this process's private, anonymous memory."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    return (resident - shared) * mmap.PAGESIZE


def peak_memory() -> int:
    """This process's peak resident set, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def heap_ranges() -> Iterator[tuple[int, int]]:
    """The addresses at which the parts of malloc's heap begin and end."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        if line.endswith(b"[heap]"):
            begin, end = line.split()[0].split(b"-")
            yield int(begin, 16), int(end, 16)


def can_read_parent_memory() -> bool:
    """Call it in a forked child."""
    word = ctypes.c_long()
    ours, theirs = ((ctypes.c_size_t * 2)(at, 8) for at in (ctypes.addressof(word), id(None)))
    one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return bool(ctypes.CDLL(None).process_vm_readv(os.getppid(), ours, one, theirs, one, flags) > 0)


# CPUs


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0)


def bind_to_cpus(cpus: Iterable[int]) -> None:
    os.sched_setaffinity(0, cpus)


@cache
def cpu_model() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("model name", "CPU part")):
                return line.partition(":")[2].strip()
    return os.uname().machine


# Processes


def die_with_parent() -> None:
    """Has this process killed when its parent ends, unless that has already happened."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def exit_code(child: Popen[Any]) -> int | None:
    """As `child.poll()`, but it may leave the child unreaped, so that its pid is not reused."""
    if status := os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status
    return None


def is_stopped(child: Popen[Any]) -> bool:
    """Whether a signal has suspended it. A debugger's stops do not count."""
    flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
    return bool(
        (status := os.waitid(os.P_PID, child.pid, flags)) and status.si_code == os.CLD_STOPPED
    )


def end_only_on_parents_sigterm() -> None:
    """Ignores that signal from any other process. Call it before any thread is started."""

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=wait, name="shoal-sigterm", daemon=True).start()


def signal_group(group: int, number: int) -> None:
    """Signals a process group, unless all of it has ended."""
    with suppress(ProcessLookupError):
        os.killpg(group, number)


def boot_id() -> str:
    """It is equal for the processes of one running kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def pid_space() -> str:
    """It is equal for the processes that mean the same by `own_pid`: one boot and namespace."""
    return f"{boot_id()} {os.readlink('/proc/self/ns/pid')}"


def own_pid() -> str:
    """This process's pid, as `start_time` takes it."""
    return os.readlink("/proc/self")


def start_time(pid: str) -> str | None:
    """Digits that tell a process from others with its pid, or None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] in (b"Z", b"X") else fields[19].decode()
