"""Reads the files of one checkpoint, on a thread pool. Every error names the file."""

import os
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from shoal._utils.formatting import describe_bytes
from shoal.checkpoint.format.folders import is_folder, list_folder
from shoal.errors import CheckpointError, ShoalError, describe_error

_MAX_READ = 1 << 30  # macOS refuses a read of 2 GiB, where Linux cuts it short.

T = TypeVar("T")

MAX_METADATA_BYTES = 256 << 20
_MAX_OPEN = 256
_BLOCKS_PER_CHECK = 8  # Enough blocks for the kernel to read ahead.
# What parsing raises when data has an unexpected structure.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Files:
    def __init__(self, folder: Path, advice: str) -> None:
        """`advice` ends the message of every error."""
        self.folder, self.advice = folder, advice
        # They stay open, so that a checkpoint can still be read while another job prunes it.
        self._open: dict[str, int] = {}
        self._lock = threading.Lock()
        self._threads = torch.get_num_threads()
        # Twice the cores, so that half can wait for the disk.
        self._pool = ThreadPoolExecutor(2 * self._threads, "shoal-read")
        self._checks: list[Future[None]] | None = None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        while self._open:
            os.close(self._open.popitem()[1])

    def damaged(self, name: str, problem: str) -> CheckpointError:
        if self._is_removed():
            return CheckpointError(
                f"{self.folder} was removed while it was being read, as happens when a running job "
                "keeps only its latest checkpoints. Try again, or have that job keep more."
            )
        return CheckpointError(f"{self.folder / name} {problem}. {self.advice}")

    @contextmanager
    def parsing(self, name: str) -> Iterator[None]:
        try:
            yield
        except ShoalError:
            raise
        except _MALFORMED as error:
            raise self.damaged(name, f"is malformed ({describe_error(error)[:200]})") from error

    def size(self, name: str) -> int:
        with self._descriptor(name) as descriptor:
            return os.fstat(descriptor).st_size

    def read_whole(self, name: str) -> bytes:
        return self.read(name, 0, self.size(name))

    def read(self, name: str, offset: int, size: int) -> bytes:
        """For metadata only: the size is limited."""
        if size > MAX_METADATA_BYTES:
            limit = describe_bytes(MAX_METADATA_BYTES)
            raise self.damaged(name, f"has more than {limit} of metadata")
        buffer = bytearray(size)
        self.read_into(name, offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        with self._descriptor(name) as descriptor:
            while buffer:
                if not (count := os.preadv(descriptor, [buffer[:_MAX_READ]], offset)):
                    raise self.damaged(name, "has been cut short")
                buffer, offset = buffer[count:], offset + count

    def run_parallel(self, function: Callable[[Sequence[T]], None], items: Sequence[T]) -> None:
        """Calls `function` on each of the rank's threads with a part of `items`, and waits."""
        if self._threads == 1 or len(items) < 2:
            return function(items)
        step = -(-len(items) // self._threads)
        parts = (items[start : start + step] for start in range(0, len(items), step))
        futures = [self._pool.submit(function, part) for part in parts]
        wait(futures)  # For all, even if one fails.
        for future in futures:
            future.result()
        return None

    def check(self, function: Callable[[Sequence[T]], None], items: Sequence[T]) -> None:
        """Like `run_parallel`, but within `deferred_checks` it returns without waiting."""
        if self._checks is None:
            return self.run_parallel(function, items)
        for start in range(0, len(items), _BLOCKS_PER_CHECK):
            self._checks.append(self._pool.submit(function, items[start:][:_BLOCKS_PER_CHECK]))
        return None

    @contextmanager
    def deferred_checks(self) -> Iterator[None]:
        """Overlaps checks to keep the disk busy. On exit it waits, and raises the first error."""
        self._checks = []
        try:
            yield
            for check in self._checks:
                check.result()
        finally:
            self._checks = None

    @contextmanager
    def _descriptor(self, name: str) -> Iterator[int]:
        try:
            with self._lock:
                descriptor = self._open[name] if name in self._open else self._open_file(name)
                if is_kept := name in self._open or len(self._open) < _MAX_OPEN:
                    self._open[name] = descriptor
            try:
                yield descriptor
            finally:
                if not is_kept:
                    os.close(descriptor)
        except FileNotFoundError:
            raise self.damaged(name, "is missing") from None
        except OSError as error:
            raise self.damaged(name, f"cannot be read: {error.strerror}") from None

    def _is_removed(self) -> bool:
        """Also while only some files have gone, which the marker of the removal shows."""
        marker = f".{self.folder.name}.trash-"
        with suppress(OSError):
            if any(name.startswith(marker) for name in list_folder(self.folder.parent)):
                return True
        return not (is_folder(self.folder) or self.folder.is_file() or self.folder.is_symlink())

    def _open_file(self, name: str) -> int:
        if "/" in name or "\0" in name:
            raise self.damaged("", f"refers to {name!r}, which is not one of its own files")
        descriptor = os.open(self.folder / name, os.O_RDONLY | os.O_NONBLOCK)  # It may be a pipe.
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise self.damaged(name, "is not a regular file")
        return descriptor


def memory_of(flat: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU."""
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")
