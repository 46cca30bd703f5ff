"""Flat buffers on disk, for ZeRO-Infinity (Rajbhandari et al., 2021).

They are mappings of a file, so kernels, collectives and checkpoints use them as any other tensor.
A step goes through them in windows. Threads read ahead of each, and write it back and drop its
pages afterwards. Any other use is slower but right, since the kernel pages it.
"""

import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from shoal._native import NORM_BLOCK
from shoal._utils.torch_internals import storage_address
from shoal.errors import ConfigError
from shoal.system import platform
from shoal.system.scratch_files import ScratchFile

WINDOW = 1024 * NORM_BLOCK  # Elements.
_AHEAD = 16 << 20  # Bytes.


class _Pages(NamedTuple):
    """A range of the file, in whole pages, and the mapping that it lies in."""

    mapping: mmap.mmap
    address: int  # These two are of the mapping's start.
    offset: int
    span: range  # In the mapping.

    def in_file(self, span: range) -> tuple[int, int]:
        return self.offset + span.start, len(span)


class DiskBuffers:
    def __init__(self, folder: str | os.PathLike[str], size: int, count: int) -> None:
        """It reserves `size` bytes, for up to `count` buffers."""
        self._file, size = (
            ScratchFile(folder, "weights and gradients"),
            size + count * mmap.PAGESIZE,
        )
        self._file.reserve(size + -size % mmap.PAGESIZE, ConfigError)
        self._free = self._map(size)  # Few mappings, as each takes a descriptor.
        self._buffers: dict[int, _Pages] = {}  # By the address of each one's storage.

    def allocate(self, length: int, dtype: torch.dtype) -> Tensor:
        if not (size := length * dtype.itemsize):
            return torch.empty(0, dtype=dtype, device="cpu")
        size += -size % mmap.PAGESIZE
        free = self._free if size <= len(self._free.span) else self._map(size)
        buffer = torch.frombuffer(free.mapping, dtype=dtype, count=length, offset=free.span.start)
        self._buffers[storage_address(buffer)] = free._replace(span=free.span[:size])
        self._free = free._replace(span=free.span[size:])
        return buffer

    def read_ahead(self, tensor: Tensor | None) -> None:
        """The start of a buffer. Like `using`, it ignores a tensor that is not on disk."""
        for buffer, span in self._find([tensor]):
            self._file.read_ahead(*buffer.in_file(span[:_AHEAD]))

    @contextmanager
    def using(
        self, read: Sequence[Tensor | None], written: Sequence[Tensor | None] = ()
    ) -> Iterator[None]:
        """The context of a use of some views. What follows them should be used next."""
        found = self._find([*read, *written])
        for buffer, span in found:
            first = span.start + _AHEAD * (span.start != buffer.span.start)
            self._file.read_ahead(
                *buffer.in_file(range(first, min(span.stop + _AHEAD, buffer.span.stop)))
            )
        # A file system that copies on write may be full by now, though the file was reserved.
        with self._file.translating_errors():
            for buffer, span in self._find(written):
                platform.map_for_writing(buffer.address + span.start, len(span))
        yield
        for buffer, span in found:
            buffer.mapping.madvise(mmap.MADV_DONTNEED, span.start, len(span))
            self._file.release(*buffer.in_file(span))

    def windows(self, source: Tensor, target: Tensor) -> Iterator[slice]:
        """Divides a pass that reads one flat tensor and writes another of its length."""
        for part in (slice(at, at + WINDOW) for at in range(0, len(source), WINDOW)):
            with self.using([source[part]], [target[part]]):
                yield part

    def copy(self, target: Tensor, source: Tensor) -> None:
        for part in self.windows(source, target):
            target[part] = source[part]

    def _map(self, size: int) -> _Pages:
        offset = self._file.append(size, mmap.PAGESIZE)
        with self._file.translating_errors():
            mapping = mmap.mmap(self._file.descriptor, self._file.size - offset, offset=offset)
        address = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
        return _Pages(mapping, address, offset, range(len(mapping)))

    def _find(self, tensors: Sequence[Tensor | None]) -> set[tuple[_Pages, range]]:
        """Each one's buffer, and its own pages."""
        found = set()
        for tensor in (each for each in tensors if each is not None and each.numel()):
            buffer = self._buffers.get(storage_address(tensor))
            # Another storage may have taken the place of a buffer's that was freed.
            if buffer and (start := tensor.data_ptr() - buffer.address) in buffer.span:
                stop = start + tensor.nbytes
                found.add(
                    (buffer, range(start - start % mmap.PAGESIZE, stop + -stop % mmap.PAGESIZE))
                )
        return found
