"""Storage for the state of fused optimizers: in memory, or in a file for disk offload."""

import errno
import mmap
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal._utils.formatting import describe_bytes
from shoal.errors import ConfigError, ShoalError
from shoal.system import platform
from shoal.system.limits import explain_file_limit

WINDOW = 4 << 20  # The bytes of one array that are read or written at a time.
PAGE = 4096  # Direct I/O needs offsets and lengths that it divides.

_CACHE_LINE = 64
_MAX_ARRAYS = 3


class Store(ABC):
    @abstractmethod
    def allocate(self, likes: Sequence[Tensor]) -> list[Any]:
        """Returns an array of zeros with the size and dtype of each of these flat tensors."""

    @abstractmethod
    def windows(self, states: Sequence[Sequence[Any]]) -> Iterator[tuple[int, slice, list[Tensor]]]:
        """Yields (state index, element range, tensors) for all arrays. Writes to them persist."""

    @abstractmethod
    def read(self, array: Any, part: range) -> Iterator[Tensor]:
        """Yields the elements of `part` in chunks. Each is valid until the next is requested."""

    def close(self) -> None:  # noqa: B027
        """Frees what the garbage collector would not."""


class MemoryStore(Store):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, likes: Sequence[Tensor]) -> list[Tensor]:
        if self._device.type != "cpu" or not likes:
            return [torch.zeros_like(like, device=self._device) for like in likes]
        sizes = [_round_up(like.nbytes, _CACHE_LINE) for like in likes]
        zeros, arrays, offset = private_pages(sum(sizes)), [], 0
        for like, size in zip(likes, sizes, strict=True):
            arrays.append(torch.frombuffer(zeros, dtype=like.dtype, count=len(like), offset=offset))
            offset += size
        return arrays

    def windows(self, states: Sequence[Sequence[Any]]) -> Iterator[tuple[int, slice, list[Tensor]]]:
        for number, arrays in enumerate(states):
            yield number, slice(None), list(arrays)

    def read(self, array: Tensor, part: range) -> Iterator[Tensor]:
        yield array[part.start : part.stop]


class _Extent(NamedTuple):
    offset: int
    length: int
    dtype: torch.dtype


class DiskStore(Store):
    """Keeps the state in an unnamed file, which is removed however the process ends.

    While the caller works on one window, a thread writes back the one before and reads the next.
    """

    def __init__(self, folder: str | os.PathLike[str], expected_bytes: int) -> None:
        self._folder = os.path.expanduser(folder)
        self._used = self._reserved = 0
        try:
            os.makedirs(self._folder, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise ConfigError(
                f"Cannot offload to {self._folder}: {error.strerror}. Give Offload another folder."
            ) from None
        try:
            self._reserve(expected_bytes, ConfigError)
        except ConfigError:
            self._file.close()
            raise
        # Without direct I/O, the page cache would keep the offloaded state in memory.
        self._is_direct = platform.bypass_page_cache(self._file.fileno())
        self._buffers = [[private_pages(WINDOW) for _ in range(_MAX_ARRAYS)] for _ in range(2)]

    def allocate(self, likes: Sequence[Tensor]) -> list[_Extent]:
        extents = []
        for like in likes:
            extents.append(_Extent(self._used, len(like), like.dtype))
            self._used += _round_up(like.nbytes, PAGE)
        self._reserve(self._used, ShoalError)
        return extents

    def windows(self, states: Sequence[Sequence[Any]]) -> Iterator[tuple[int, slice, list[Tensor]]]:
        yield from ((number, slice(None), []) for number, each in enumerate(states) if not each)
        windows = [
            (number, extents, slice(start, min(start + step, extents[0].length)))
            for number, extents in enumerate(states)
            if extents and (step := WINDOW // extents[0].dtype.itemsize)
            for start in range(0, extents[0].length, step)
        ]
        with ThreadPoolExecutor(1, "shoal-disk") as disk:

            def queue(transfer: Any, at: int) -> list[Future[None]]:
                if at == len(windows):
                    return []
                _, extents, part = windows[at]
                return [disk.submit(self._transfer, transfer, extents, part, self._buffers[at % 2])]

            pending = queue(os.preadv, 0)
            for at, (state, extents, part) in enumerate(windows):
                awaited, pending = pending, queue(os.preadv, at + 1)
                # The last write may still be under way. It uses the other set of buffers.
                awaited.pop(0).result()
                arrays = [
                    torch.frombuffer(buffer, dtype=extent.dtype, count=part.stop - part.start)
                    for extent, buffer in zip(extents, self._buffers[at % 2], strict=False)
                ]
                yield state, part, arrays
                for write in awaited:
                    write.result()
                pending += queue(os.pwritev, at)
            for write in pending:
                write.result()
        if not self._is_direct:
            platform.evict_from_page_cache(self._file.fileno(), 0, 0)

    def read(self, array: _Extent, part: range) -> Iterator[Tensor]:
        step, buffers = WINDOW // array.dtype.itemsize, self._buffers[0]
        for start in range(part.start - part.start % step, part.stop, step):
            stop = min(start + step, part.stop)
            self._transfer(os.preadv, [array], slice(start, stop), buffers)
            window = torch.frombuffer(buffers[0], dtype=array.dtype, count=stop - start)
            yield window[max(part.start - start, 0) :]

    def close(self) -> None:
        self._file.close()

    def _transfer(
        self, transfer: Any, extents: Sequence[_Extent], part: slice, buffers: list[mmap.mmap]
    ) -> None:
        for extent, buffer in zip(extents, buffers, strict=False):
            width = extent.dtype.itemsize
            offset = extent.offset + part.start * width
            size, done = _round_up((part.stop - part.start) * width, PAGE), 0
            with self._translating_errors(ShoalError):
                while done < size:
                    memory = [memoryview(buffer)[done:size]]
                    if not (count := transfer(self._file.fileno(), memory, offset + done)):
                        raise OSError(errno.EIO, "the file has been cut short")
                    done += count

    def _reserve(self, size: int, kind: type[ShoalError]) -> None:
        """Preallocates, so that a full disk fails at the start and not during an update."""
        if size > self._reserved:
            self._reserved, start = size, self._reserved
            with self._translating_errors(kind):
                platform.extend_file(self._file.fileno(), start, size - start)

    @contextmanager
    def _translating_errors(self, kind: type[ShoalError]) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            otherwise = f"{error.strerror}. Free some space, or give Offload another folder"
            raise kind(
                f"Cannot keep {describe_bytes(self._reserved)} of this rank's optimizer state in "
                f"{self._folder}: {explain_file_limit(error) or otherwise}."
            ) from None


def private_pages(size: int) -> mmap.mmap:
    zeros = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # A forked data worker would otherwise keep a copy of every page that a step writes.
    platform.hide_from_children(zeros)
    platform.prefer_huge_pages(zeros)
    return zeros


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
