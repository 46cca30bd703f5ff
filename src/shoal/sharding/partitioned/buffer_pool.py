"""Memory for flat buffers.

On the CPU it does not come from malloc. There, a buffer would split the gap that a gradient or
another buffer has left, and the heap would grow by a unit at a time.
"""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

from shoal._utils.torch_internals import is_held_elsewhere
from shoal.job import job

_SMALLEST = 256 << 10  # Bytes.
_MOST = 16


class _Pool(list[Tensor]):
    """The most recently taken is last."""


def allocate(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised buffer that is to last."""
    if device.type != "cpu" or length * dtype.itemsize < _SMALLEST:
        return torch.empty(length, dtype=dtype, device=device)
    pages = mmap.mmap(-1, length * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel built without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)


def take(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One for a while. It returns to a pool when no tensor uses its memory any more."""
    size = length * dtype.itemsize
    if device.type != "cpu" or size < _SMALLEST:
        return torch.empty(length, dtype=dtype, device=device)
    pool = job.state(_Pool)
    for position in reversed(range(len(pool))):
        if len(pool[position]) == size and not is_held_elsewhere(pool[position]):
            pool.append(pool.pop(position))
            break
    else:
        pool.append(allocate(size, torch.uint8, device))
        del pool[:-_MOST]
    return pool[-1].data.view(dtype)


def empty_pool() -> None:
    job.state(_Pool).clear()
