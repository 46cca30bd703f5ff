"""Storage for the state of fused optimizers: in memory, or in a file for disk offload."""

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.errors import ConfigError
from shoal.system import platform
from shoal.system.scratch_files import PAGE, ScratchFile

WINDOW = 4 << 20  # The bytes of one array that are read or written at a time.
MAX_ARRAYS = 3  # In one state.

_CACHE_LINE = 64


class Store(ABC):
    device = torch.device("cpu")  # Of the tensors that it yields.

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
        self.device = device

    def allocate(self, likes: Sequence[Tensor]) -> list[Tensor]:
        if self.device.type != "cpu" or not likes:
            return [torch.zeros_like(like, device=self.device) for like in likes]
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
    """Keeps the state in a file.

    While the caller works on one window, a thread writes back the one before and reads the next.
    """

    def __init__(self, folder: str | os.PathLike[str], expected_bytes: int) -> None:
        self._file = ScratchFile(folder, "optimizer state")
        self._file.reserve(expected_bytes, ConfigError)
        # Without direct I/O, the page cache would keep the offloaded state in memory.
        self._is_direct = platform.bypass_page_cache(self._file.descriptor)
        self._buffers = [[private_pages(WINDOW) for _ in range(MAX_ARRAYS)] for _ in range(2)]

    def allocate(self, likes: Sequence[Tensor]) -> list[_Extent]:
        return [_Extent(self._file.append(like.nbytes), len(like), like.dtype) for like in likes]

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

            pending = queue(self._file.read, 0)
            for at, (state, extents, part) in enumerate(windows):
                awaited, pending = pending, queue(self._file.read, at + 1)
                # The last write may still be under way. It uses the other set of buffers.
                awaited.pop(0).result()
                arrays = [
                    torch.frombuffer(buffer, dtype=extent.dtype, count=part.stop - part.start)
                    for extent, buffer in zip(extents, self._buffers[at % 2], strict=False)
                ]
                yield state, part, arrays
                for write in awaited:
                    write.result()
                pending += queue(self._file.write, at)
            for write in pending:
                write.result()
        if not self._is_direct:
            platform.evict_from_page_cache(self._file.descriptor, 0, 0)

    def read(self, array: _Extent, part: range) -> Iterator[Tensor]:
        step, buffers = WINDOW // array.dtype.itemsize, self._buffers[0]
        for start in range(part.start - part.start % step, part.stop, step):
            stop = min(start + step, part.stop)
            self._transfer(self._file.read, [array], slice(start, stop), buffers)
            window = torch.frombuffer(buffers[0], dtype=array.dtype, count=stop - start)
            yield window[max(part.start - start, 0) :]

    def close(self) -> None:
        self._file.close()

    def _transfer(
        self, transfer: Any, extents: Sequence[_Extent], part: slice, buffers: list[mmap.mmap]
    ) -> None:
        for extent, buffer in zip(extents, buffers, strict=False):
            width = extent.dtype.itemsize
            size = _round_up((part.stop - part.start) * width, PAGE)
            transfer(memoryview(buffer)[:size], extent.offset + part.start * width)


def private_pages(size: int) -> mmap.mmap:
    zeros = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # A forked data worker would otherwise keep a copy of every page that a step writes.
    platform.hide_from_children(zeros)
    platform.prefer_huge_pages(zeros)
    return zeros


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
