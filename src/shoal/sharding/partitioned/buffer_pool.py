"""Allocates flat buffers, and pools the temporary ones.

On the CPU they are mapped directly. From malloc, a buffer would split the gap that a freed gradient
or another buffer has left, and the heap would grow by a unit at a time.
"""

import mmap

import torch
from torch import Tensor

from shoal._utils.torch_internals import has_other_references
from shoal.job import job
from shoal.system import platform

_MIN_MAPPED = 256 << 10  # Bytes.
_MAX_POOLED = 16  # Buffers, unless all together are within the next.
_ALWAYS_POOLED = 32 << 20  # Bytes.


class _Pool(list[Tensor]):
    """The pooled buffers. The most recently used is last."""


def allocate(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A long-lived, uninitialized buffer."""
    if device.type != "cpu" or length * dtype.itemsize < _MIN_MAPPED:
        return torch.empty(length, dtype=dtype, device=device)
    pages = mmap.mmap(-1, length * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    platform.prefer_huge_pages(pages)
    return torch.frombuffer(pages, dtype=dtype)


def take(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A temporary buffer, which returns to the pool when no tensor uses its memory any more."""
    size = length * dtype.itemsize
    if device.type != "cpu" or size < _MIN_MAPPED:
        return torch.empty(length, dtype=dtype, device=device)
    pool = job.state(_Pool)
    for position in reversed(range(len(pool))):
        if pool[position].numel() == size and not has_other_references(pool[position]):
            pool.append(pool.pop(position))
            break
    else:
        pool.append(allocate(size, torch.uint8, device))
        while len(pool) > _MAX_POOLED and sum(map(Tensor.numel, pool)) > _ALWAYS_POOLED:
            del pool[0]
    return pool[-1].data.view(dtype)


def empty_pool() -> None:
    job.state(_Pool).clear()
