"""Flat buffers on disk, for ZeRO-Infinity (Rajbhandari et al., 2021).

They are mappings of a file, so kernels, collectives and checkpoints use them as any other tensor.
Whoever is about to use one says so, and a thread reads it ahead. Afterwards that thread starts to
write it back, and drops its pages. Any other use is slower but right, since the kernel pages it.
"""

import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from shoal._utils.torch_internals import storage_address
from shoal.errors import ConfigError
from shoal.system import platform
from shoal.system.scratch_files import ScratchFile


class _Mapping(NamedTuple):
    pages: mmap.mmap
    address: int
    offset: int  # In the file.


class _Pages(NamedTuple):
    mapping: _Mapping
    start: int
    size: int


class DiskBuffers:
    def __init__(self, folder: str | os.PathLike[str], size: int, count: int) -> None:
        """It reserves `size` bytes, for up to `count` buffers."""
        self._file, size = (
            ScratchFile(folder, "weights and gradients"),
            size + count * mmap.PAGESIZE,
        )
        self._file.reserve(size + -size % mmap.PAGESIZE, ConfigError)
        self._latest, self._used = self._map(size), 0  # Each mapping takes a descriptor.
        self._mappings: dict[int, _Mapping] = {}  # By the address of each buffer's storage.
        self._thread = ThreadPoolExecutor(1, "shoal-disk")

    def allocate(self, length: int, dtype: torch.dtype) -> Tensor:
        if not (size := length * dtype.itemsize):
            return torch.empty(0, dtype=dtype, device="cpu")
        if self._used + size > len(self._latest.pages):
            self._latest, self._used = self._map(size), 0
        buffer = torch.frombuffer(self._latest.pages, dtype=dtype, count=length, offset=self._used)
        self._used += size + -size % mmap.PAGESIZE
        self._mappings[storage_address(buffer)] = self._latest
        return buffer

    def read_ahead(self, *tensors: Tensor | None) -> None:
        """Like the next two, it ignores the tensors that are not views of its buffers."""
        for mapping, start, size in self._find(tensors):
            self._thread.submit(
                platform.read_ahead, self._file.descriptor, mapping.offset + start, size
            )

    def release(self, *tensors: Tensor | None) -> None:
        for pages in self._find(tensors):
            self._thread.submit(self._drop, pages)

    @contextmanager
    def writing(self, *tensors: Tensor | None) -> Iterator[None]:
        """A file system that copies on write may be full by now, though the file was reserved."""
        with self._file.translating_errors():
            for mapping, start, size in self._find(tensors):
                platform.map_for_writing(mapping.address + start, size)
        yield
        self.release(*tensors)

    def _map(self, size: int) -> _Mapping:
        offset = self._file.append(size, mmap.PAGESIZE)
        with self._file.translating_errors():
            pages = mmap.mmap(self._file.descriptor, self._file.size - offset, offset=offset)
        return _Mapping(pages, torch.frombuffer(pages, dtype=torch.uint8).data_ptr(), offset)

    def _find(self, tensors: tuple[Tensor | None, ...]) -> set[_Pages]:
        found = set()
        for tensor in (each for each in tensors if each is not None and each.numel()):
            if mapping := self._mappings.get(storage_address(tensor)):
                start = tensor.data_ptr() - mapping.address
                before = start % mmap.PAGESIZE
                found.add(_Pages(mapping, start - before, before + tensor.nbytes))
        return found

    def _drop(self, pages: _Pages) -> None:
        mapping, start, size = pages
        mapping.pages.madvise(mmap.MADV_DONTNEED, start, size)
        platform.evict_from_page_cache(self._file.descriptor, mapping.offset + start, size)
