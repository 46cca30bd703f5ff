"""Tunes malloc to keep freed activations in huge pages, so that steps avoid page faults."""

import os
from pathlib import Path

from shoal import _native

_TUNED_BY_USER = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
    name.startswith(("MALLOC_TRIM", "MALLOC_MMAP")) for name in os.environ
)


def prepare_for_step(step: int) -> None:
    """Lets the heap grow for large blocks only in steps 1, 2, 3, 4, 8, 16 and so on.

    A small tensor that the user keeps, such as a loss, can split the gap that a large block left.
    If the heap could always grow, it would do so without end.
    """
    if _TUNED_BY_USER:
        return
    _native.keep_freed_memory(grow=_may_grow(step))
    if step > 1 and _may_grow(step - 1):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            if line.endswith(b"[heap]"):
                _native.use_huge_pages(*(int(edge, 16) for edge in line.split()[0].split(b"-")))


def _may_grow(step: int) -> bool:
    return step <= 4 or step.bit_count() == 1
