"""The unnamed files that offload to disk uses. They are removed however the process ends."""

import errno
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from shoal._utils.background import Background
from shoal._utils.formatting import describe_bytes
from shoal.errors import ConfigError, ShoalError
from shoal.system import platform
from shoal.system.limits import explain_file_limit

PAGE = 4096  # Direct I/O needs offsets and lengths that it divides.
MOST_LEAVING = 64 << 20  # The bytes that may wait to be written, beside the latest range.


class ScratchFile:
    def __init__(self, folder: str | os.PathLike[str], contents: str) -> None:
        """`contents` says what it holds, for errors."""
        self._folder, self._contents = os.path.expanduser(folder), contents
        self.size = self._reserved = 0
        try:
            os.makedirs(self._folder, exist_ok=True)
            file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise ConfigError(
                f"Cannot offload to {self._folder}: {error.strerror}. Give Offload another folder."
            ) from None
        self.descriptor, self.close = file.fileno(), weakref.finalize(self, file.close)
        self._reader, self._writer = (Background("shoal-disk") for _ in range(2))
        self._leaving: deque[tuple[Future[object], int]] = deque()  # With their bytes.

    def reserve(self, size: int, kind: type[ShoalError] = ShoalError) -> None:
        """Preallocates, so that a full disk fails now and not during an update."""
        if size > self._reserved:
            with self.translating_errors(kind, size):
                platform.extend_file(self.descriptor, self._reserved, size - self._reserved)
            self._reserved = size

    def append(self, size: int, alignment: int = PAGE) -> int:
        """Makes room for so many bytes of zeros, and returns their offset."""
        offset = self.size + -self.size % alignment
        self.reserve(end := offset + size + -size % alignment)
        self.size = end
        return offset

    def read(self, memory: memoryview, offset: int) -> None:
        self._transfer(os.preadv, memory, offset)

    def write(self, memory: memoryview, offset: int) -> None:
        self._transfer(os.pwritev, memory, offset)

    def read_ahead(self, offset: int, size: int) -> None:
        """Has a thread read a range into the page cache."""
        if size:
            self._reader.submit(lambda: platform.read_ahead(self.descriptor, offset, size))

    def release(self, offset: int, size: int) -> None:
        """Has a thread write a range back, and drop it from the page cache. It must not be mapped.

        This waits if the disk is too far behind, and raises if an earlier write has failed.
        """
        self._leaving.append((self._writer.submit(self._release, offset, size), size))
        while self._leaving and (
            self._leaving[0][0].done()
            or sum(size for _, size in self._leaving) - size > MOST_LEAVING
        ):
            with self.translating_errors():
                self._leaving.popleft()[0].result()

    def _release(self, offset: int, size: int) -> None:
        platform.write_back(self.descriptor, offset, size)
        platform.evict_from_page_cache(self.descriptor, offset, size)

    @contextmanager
    def translating_errors(
        self, kind: type[ShoalError] = ShoalError, size: int = 0
    ) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            otherwise = f"{error.strerror}. Free some space, or give Offload another folder"
            raise kind(
                f"Cannot keep {describe_bytes(size or self._reserved)} of this rank's "
                f"{self._contents} in {self._folder}: {explain_file_limit(error) or otherwise}."
            ) from None

    def _transfer(self, transfer: Callable[..., int], memory: memoryview, offset: int) -> None:
        done = 0
        with self.translating_errors():
            while done < len(memory):
                if not (count := transfer(self.descriptor, [memory[done:]], offset + done)):
                    raise OSError(errno.EIO, "the file has been cut short")
                done += count
