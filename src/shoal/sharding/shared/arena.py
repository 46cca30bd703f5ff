"""An *arena* is a shared-memory segment that holds some buckets, one after another."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from shoal import _native
from shoal.comm.control.channel import Channel
from shoal.errors import ConfigError
from shoal.sharding.layout.buckets import Bucket, Role

# The arenas of an engine that has lost a rank, by name. Only rank 0 needs to have them.
Inherited = Mapping[str, _native.Segment]


class Arena:
    def __init__(
        self,
        channel: Channel,
        buckets: Iterable[Bucket],
        dtype_of: Callable[[Bucket], torch.dtype],
        old: _native.Segment | None = None,
    ) -> None:
        """All ranks call it. It is rank 0's `old` one, or else takes no memory until committed."""
        self._channel = channel
        self._places: dict[int, tuple[int, int, torch.dtype]] = {}
        self._committed: set[int] = set()
        self._huge_pages = 0
        size = 0
        for bucket in buckets:
            dtype = dtype_of(bucket)
            for slot in bucket.slots:
                offset = size + slot.offset * dtype.itemsize
                self._places[slot.index] = (offset, slot.spec.size, dtype)
            size += bucket.size * dtype.itemsize
        self.segment = channel.new_segment(size, old)

    def __contains__(self, index: int) -> bool:
        return index in self._places

    def array(self, index: int, segment: Any = None) -> Tensor:
        """A parameter's flat array. Its storage is its own, so it can be saved alone."""
        offset, count, dtype = self._places[index]
        if count == 0:
            return torch.empty(0, dtype=dtype, device="cpu")
        return torch.frombuffer(segment or self.segment, dtype=dtype, count=count, offset=offset)

    def part(self, bucket: Bucket, part: range) -> Tensor:
        """Some elements of a bucket."""
        start, _, dtype = self._places[bucket.slots[0].index]
        if not part:
            return torch.empty(0, dtype=dtype, device="cpu")
        offset = start + part.start * dtype.itemsize
        segment: Any = self.segment
        return torch.frombuffer(segment, dtype=dtype, count=len(part), offset=offset)

    def commit_through(self, buckets: Iterable[Bucket]) -> None:
        """Allocates the arena up to the end of `buckets`, in huge pages. All ranks call it.

        Ranks allocate the pages round-robin, which spreads them over the NUMA nodes.
        """
        places = (self._places[slot.index] for bucket in buckets for slot in bucket.slots)
        end = max((offset + count * dtype.itemsize for offset, count, dtype in places), default=0)
        pages = -(-end // _native.HUGE_PAGE)
        try:
            for page in range(self._huge_pages, pages):
                if page % self._channel.size == self._channel.rank:
                    self.segment.commit_huge_page(page * _native.HUGE_PAGE)
        except OSError as error:
            raise _out_of_memory_error(error) from None
        self._huge_pages = max(self._huge_pages, pages)

    def commit(self, index: int) -> None:
        """Allocates one array, unless it is allocated already."""
        offset, count, dtype = self._places[index]
        size = count * dtype.itemsize
        if offset + size > self._huge_pages * _native.HUGE_PAGE and index not in self._committed:
            try:
                self.segment.commit(offset, size)
            except OSError as error:
                raise _out_of_memory_error(error) from None
            self._committed.add(index)


def _out_of_memory_error(error: OSError) -> ConfigError:
    return ConfigError(
        f"The host has no memory left for the model ({error}). Free some, or train less of it."
    )


def trained_first(buckets: Iterable[Bucket]) -> list[Bucket]:
    """Sorts frozen buckets last, so that they can stay unallocated."""
    return sorted(buckets, key=lambda bucket: bucket.role is not Role.TRAINED)
