"""Looks at folders that other hosts change, past the caches of an NFS client.

For up to a minute, a client remembers what a folder held, that it existed, and that a name was
missing from it. Opening the folder makes the client ask the server for the folder's time, and
forget the rest if that has changed. A change within one tick of the server's clock leaves the time
as it was, so the cached listing is dropped too.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.system import platform


def list_folder(path: Path) -> list[str]:
    """Like `os.listdir`. Afterwards, this host also finds the names that it returns."""
    with stale_as_missing():
        _refresh(path)
        return os.listdir(path)


def is_folder(path: Path) -> bool:
    try:
        _refresh(path)
    except PermissionError:
        return path.is_dir()
    except OSError:
        return False
    return True


@contextmanager
def stale_as_missing() -> Iterator[None]:
    """What another host removes while it is open here gives ESTALE."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from error


def _refresh(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        if not _is_listed(path):
            raise
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    with suppress(OSError):  # A file system that refuses this has no such cache.
        platform.evict_from_page_cache(descriptor, 0, 0)
    os.close(descriptor)


def _is_listed(path: Path) -> bool:
    with suppress(OSError):
        return path != path.parent and path.name in list_folder(path.parent)
    return False
