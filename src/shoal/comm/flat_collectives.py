"""The collectives that move an engine's flat buffers. All are asynchronous.

A buffer is divided at `bounds`, and rank r's *part* of it is from bounds[r] to bounds[r + 1]. If
the bounds are a `range`, the parts are equal, and a call takes no longer with more ranks.
"""

import itertools
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from shoal._native import NORM_BLOCK
from shoal.comm.backend.work import BaseWork
from shoal.comm.control.channel import Channel
from shoal.system import devices


class FlatCollectives:
    def __init__(self, channel: Channel, members: Sequence[int]) -> None:
        self._control, self._aborted = channel.control, threading.Event()
        self._group = channel.control.new_group(channel.timeout, members)
        self.rank, self.size = self._group.rank(), self._group.size()
        self._has_obstacle = False
        self._latest: Any = None  # The work of the latest call to the device's library.

    @property
    def group(self) -> dist.ProcessGroup:
        return self._group

    def connect(self, device: torch.device, has_library: bool) -> None:
        """Sends the device's tensors to its own library, such as NCCL, or through the host."""
        endpoint = self._group.endpoint
        self._has_obstacle |= device.type != "cpu" and not has_library
        if self._has_obstacle:
            endpoint.library_device = None
        elif has_library and not endpoint.library_device:
            endpoint.library_device = device.type
            self._aborted = self._group.watch(self._control.check)

    def is_stuck(self) -> bool:
        """Whether the device has yet to finish a collective. Any thread may ask."""
        return bool((latest := self._latest) and not latest.is_completed())

    def to_host(self, result: Tensor) -> Tensor:
        """A collective's result, on the CPU. Raises if a failure has cut the collective short."""
        values, self._latest = result.cpu(), None
        if self._aborted.is_set():
            raise self._control.failure()
        return values

    def all_gather(self, whole: Tensor, bounds: Sequence[int], part: Tensor | None = None) -> Any:
        """Fills `whole` with every rank's `part`, which by default is already in `whole`."""
        part = whole[bounds[self.rank] : bounds[self.rank + 1]] if part is None else part
        if isinstance(bounds, range):
            return self._note(self._group.all_gather_single(whole, part))
        return self._note(self._group.allgather([_parts(whole, bounds)], [part]))

    def reduce_scatter(self, whole: Tensor, bounds: Sequence[int]) -> Any:
        """Leaves in each rank's part the sum of that part over all ranks."""
        part = whole[bounds[self.rank] : bounds[self.rank + 1]]
        if isinstance(bounds, range):
            return self._note(self._group.reduce_scatter_single(part, whole))
        return self._note(self._group.reduce_scatter([part], [_parts(whole, bounds)]))

    def scatter_parts(
        self,
        whole: Tensor | None,
        bounds: Sequence[int],
        order: Sequence[int],
        senders: Sequence[int],
        scratch: Tensor,
    ) -> tuple[Any, Mapping[int, Tensor]]:
        """Each of `senders` sends every rank r the part `order[r]`. Returns the parts by sender.

        `scratch` has a row for each sender except this rank, whose own part stays where it is.
        """
        empty, rows = scratch.new_empty(0), iter(scratch.unbind())
        pieces = [empty] * self.size if whole is None else _parts(whole, bounds)
        sends = [pieces[position] for position in order]
        parts = {r: sends[r] if r == self.rank else next(rows) for r in senders}
        receives = [parts.get(rank, empty) for rank in range(self.size)]
        sends[self.rank] = receives[self.rank] = empty
        return self.all_to_all(receives, sends), parts

    def all_to_all(self, receives: list[Tensor], sends: list[Tensor]) -> Any:
        return self._note(self._group.alltoall(receives, sends))

    def broadcast(self, whole: Tensor) -> Any:
        """From rank 0."""
        return self._group.broadcast([whole], 0)

    def all_reduce(self, whole: Tensor) -> Any:
        return self._note(self._group.allreduce([whole]))

    def _note(self, work: Any) -> Any:
        if not isinstance(work, BaseWork):  # Shoal's own backend has its own deadlines.
            self._latest = work
        return work


def find_collectives(channel: Channel, members: Sequence[int]) -> FlatCollectives:
    """Those of some global ranks, which all call it. They end with the channel's control group."""
    known, key = channel.control.flat_collectives, tuple(members)
    if key not in known:
        known[key] = FlatCollectives(channel, members)
    found: FlatCollectives = known[key]
    return found


def can_use_library(device: torch.device, channel: Channel) -> bool:
    """Whether an accelerator's own library can connect these ranks. They all call it."""
    if device.type == "cpu":
        return False
    libraries = channel.all_gather(devices.collective_library(device.type))
    identities = channel.all_gather(xxhash.xxh3_64_hexdigest(devices.identity(device).encode()))
    if not all(libraries):
        obstacle = f"Torch has no collective library for {device.type}"
        advice = "use one rank, or a build of torch that has one"
    elif len(set(identities)) < channel.size:
        obstacle = f"Some ranks share a GPU, which {libraries[0].upper()} refuses"
        advice = "start one rank for each GPU"
    else:
        return True
    if channel.rank == 0 and channel.size > 1:
        warnings.warn(
            f"{obstacle}, so weights and gradients travel through the host. That is slow: "
            f"{advice}.",
            stacklevel=1,
        )
    return False


def _parts(whole: Tensor, bounds: Sequence[int]) -> list[Tensor]:
    return list(
        whole.split_with_sizes([stop - start for start, stop in itertools.pairwise(bounds)])
    )


def divide_blocks(blocks: int, parts: int) -> Sequence[int]:
    """The bounds, in elements, of parts that differ by one norm block at most."""
    if blocks and not blocks % parts:
        return range(0, blocks * NORM_BLOCK + 1, blocks // parts * NORM_BLOCK)
    return tuple(blocks * part // parts * NORM_BLOCK for part in range(parts + 1))
