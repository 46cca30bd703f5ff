"""A rank's copy-on-write mapping of shared memory, and the search for pages that it wrote."""

import mmap
import os
import warnings
from typing import Any

import torch
from torch import Tensor

from shoal import _native
from shoal.system import platform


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
        copied = platform.written_pages(self.segment, self._start)
        if copied is None:
            warnings.warn(
                "This kernel has no /proc/self/pagemap, so each step is slower: it compares all "
                "weights to find edits.",
                stacklevel=1,
            )
            return list(range(len(arrays)))
        if not copied.any():
            return []
        return [i for i, array in enumerate(arrays) if copied[self._pages_of(array)].any()]

    def _pages_of(self, array: Tensor) -> slice:
        offset = array.data_ptr() - self._start
        if not array.nbytes or not 0 <= offset < self.segment.size:
            return slice(0)
        return slice(offset // mmap.PAGESIZE, (offset + array.nbytes - 1) // mmap.PAGESIZE + 1)
