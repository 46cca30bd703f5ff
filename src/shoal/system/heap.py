"""Tunes malloc to keep freed activations in huge pages, so that steps avoid page faults."""

import os

from shoal import _native
from shoal.system import platform

# Bytes. Huge pages cost a copy of the heap, torch's own part included, which a tiny model never
# earns back.
_LEAST_GROWTH = 32 << 20
_TUNED_BY_USER = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
    name.startswith(("MALLOC_TRIM", "MALLOC_MMAP")) for name in os.environ
)


class HeapTuner:
    """One engine's. It is told of each step before that begins."""

    def __init__(self) -> None:
        self._step = self._resident_at_start = 0

    def prepare_for_step(self) -> None:
        """Lets the heap grow for large blocks only in steps 1, 2, 3, 4, 8, 16 and so on.

        A small tensor that the user keeps, such as a loss, can split the gap that a large block
        left. If the heap could always grow, it would do so without end.
        """
        if _TUNED_BY_USER:
            return
        self._step += 1
        _native.keep_freed_memory(grow=_may_grow(self._step))
        if self._step == 1:
            self._resident_at_start = platform.private_memory()
        elif (
            _may_grow(self._step - 1)
            and platform.private_memory() > self._resident_at_start + _LEAST_GROWTH
        ):
            _use_huge_pages()


def _may_grow(step: int) -> bool:
    return step <= 4 or step.bit_count() == 1


def _use_huge_pages() -> None:
    for begin, end in platform.heap_ranges():
        _native.use_huge_pages(begin, end)
