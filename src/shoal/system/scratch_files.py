"""The unnamed files that offload to disk uses. They are removed however the process ends."""

import errno
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shoal._utils.formatting import describe_bytes
from shoal.errors import ConfigError, ShoalError
from shoal.system import platform
from shoal.system.limits import explain_file_limit

PAGE = 4096  # Direct I/O needs offsets and lengths that it divides.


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
