"""The platform's calls on macOS, in a form that also runs on Linux. `linux` documents them."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


def unix_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)


@contextmanager
def unix_address() -> Iterator[str]:
    # Not in TMPDIR, since an address has at most 103 bytes on macOS. The folder's mode is 700.
    with tempfile.TemporaryDirectory(prefix="shoal-", dir="/tmp") as folder:
        yield f"{folder}/socket"


def is_own_user(link: socket.socket) -> bool:
    # Only its owner, and root, can enter the folder of the listening end.
    try:
        address = link.getsockname() or link.getpeername()
        return os.lstat(os.path.dirname(address)).st_uid == os.geteuid()
    except OSError:
        return False
