"""A rank's copy-on-write mapping of shared memory, and the search for pages that it wrote."""

import mmap
import os
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal import _native

# From the kernel's Documentation/admin-guide/mm/pagemap.rst: the top three bits of a page's entry.
_PRESENT, _SWAPPED, _SHARED = 4, 2, 1


class CopyOnWriteView:
    """It shows every change to the segment, except in pages that this process has written."""

    def __init__(self, shared: _native.Segment) -> None:
        self.segment: Any = _native.Segment(os.dup(shared.fd))
        self._start = torch.frombuffer(self.segment, dtype=torch.uint8).data_ptr()
        self.drop_writes()

    def drop_writes(self) -> None:
        self.segment.remap(shared=False)

    def written(self, arrays: list[Tensor]) -> list[int]:
        """The positions in `arrays` of those that lie in this view and have a written page."""
        pages = -(-self.segment.size // mmap.PAGESIZE)
        try:
            with open("/proc/self/pagemap", "rb") as file:
                file.seek(self._start // mmap.PAGESIZE * 8)
                flags = np.frombuffer(file.read(pages * 8), np.uint64, pages) >> np.uint64(61)
        except (OSError, ValueError):
            warnings.warn(
                "This kernel has no /proc/self/pagemap, so each step is slower: it compares all "
                "weights to find edits.",
                stacklevel=1,
            )
            return list(range(len(arrays)))
        copied = (flags & (_PRESENT | _SWAPPED) != 0) & (flags & _SHARED == 0)
        if not copied.any():
            return []
        return [i for i, array in enumerate(arrays) if copied[self._pages_of(array)].any()]

    def _pages_of(self, array: Tensor) -> slice:
        offset = array.data_ptr() - self._start
        if not array.nbytes or not 0 <= offset < self.segment.size:
            return slice(0)
        return slice(offset // mmap.PAGESIZE, (offset + array.nbytes - 1) // mmap.PAGESIZE + 1)
