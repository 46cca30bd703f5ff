"""The collectives that move an engine's flat buffers. All are asynchronous.

A buffer is divided at `bounds`, and rank r's *part* of it is from bounds[r] to bounds[r + 1].
"""

import itertools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.comm.backend.library import abort_on_failure
from shoal.comm.control.channel import Channel
from shoal.system import devices

# Torch 2.13 renamed these.
_all_gather: Callable[..., Any] = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter: Callable[..., Any] = getattr(
    dist, "reduce_scatter_single", dist.reduce_scatter_tensor
)


class FlatCollectives:
    def __init__(self, channel: Channel) -> None:
        """All ranks call it."""
        self.rank, self.size = channel.rank, channel.size
        self._cpu_group = channel.control.new_group(channel.timeout)
        self._device_groups: dict[torch.device, Any] = {}
        self._control, self._aborted = channel.control, list[threading.Event]()

    def connect(self, device: torch.device, channel: Channel) -> None:
        """Creates a group of an accelerator's own library, such as NCCL. All ranks call it."""
        if device.type == "cpu":
            return
        groups, library = self._device_groups, devices.collective_library(device.type)
        ours = [devices.identity(device), library, device in groups]
        identities, libraries, known = zip(*channel.all_gather(ours), strict=True)
        if not all(libraries):
            obstacle = f"Torch has no collective library for {device.type}"
            advice = "use one rank, or a build of torch that has one"
        elif len(set(identities)) < self.size:
            obstacle = f"Some ranks share a GPU, which {libraries[0].upper()} refuses"
            advice = "start one rank for each GPU"
        else:
            if not all(known):
                group = channel.control.new_backend_group(libraries[0], channel.timeout)
                groups[device] = group
                self._aborted.append(abort_on_failure(channel.control.check, group))
            return
        groups.pop(device, None)
        if self.rank == 0 and self.size > 1:
            warnings.warn(
                f"{obstacle}, so weights and gradients travel through the host. That is slow: "
                f"{advice}.",
                stacklevel=1,
            )

    def to_host(self, result: Tensor) -> Tensor:
        """A collective's result, on the CPU. Raises if a failure has cut the collective short."""
        values = result.cpu()
        if any(event.is_set() for event in self._aborted):
            raise self._control.failure()
        return values

    def all_gather(self, whole: Tensor, bounds: Sequence[int], part: Tensor | None = None) -> Any:
        """Fills `whole` with every rank's `part`, which by default is already in `whole`."""
        group = self._group(whole)
        part = whole[bounds[self.rank] : bounds[self.rank + 1]] if part is None else part
        if not _are_even(bounds):
            return dist.all_gather(_parts(whole, bounds), part, group, async_op=True)
        if group is self._cpu_group:  # Torch's wrapper takes longer than a small block's call.
            return group.all_gather_single(whole, part)
        return _all_gather(whole, part, group, async_op=True)

    def reduce_scatter(self, whole: Tensor, bounds: Sequence[int]) -> Any:
        """Leaves in each rank's part the sum of that part over all ranks."""
        parts, group = _parts(whole, bounds), self._group(whole)
        if _are_even(bounds):
            return _reduce_scatter(parts[self.rank], whole, group=group, async_op=True)
        return dist.reduce_scatter(parts[self.rank], parts, group=group, async_op=True)

    def scatter_parts(
        self, whole: Tensor | None, bounds: Sequence[int], senders: Sequence[int], scratch: Tensor
    ) -> tuple[Any, Mapping[int, Tensor]]:
        """Each of `senders` sends every rank its part of `whole`. Returns the parts by sender.

        `scratch` has a row for each sender except this rank, whose own part stays where it is.
        """
        empty, rows = scratch.new_empty(0), iter(scratch.unbind())
        sends = [empty] * self.size if whole is None else _parts(whole, bounds)
        parts = {r: sends[r] if r == self.rank else next(rows) for r in senders}
        receives = [parts.get(rank, empty) for rank in range(self.size)]
        sends[self.rank] = receives[self.rank] = empty
        if (group := self._group(scratch)) is self._cpu_group:
            return group.alltoall(receives, sends), parts
        return dist.all_to_all(receives, sends, group, async_op=True), parts

    def broadcast(self, whole: Tensor) -> Any:
        """From rank 0."""
        return dist.broadcast(whole, group=self._group(whole), async_op=True, group_src=0)

    def all_reduce(self, whole: Tensor) -> Any:
        return dist.all_reduce(whole, group=self._group(whole), async_op=True)

    def _group(self, tensor: Tensor) -> Any:
        return self._device_groups.get(tensor.device, self._cpu_group)


def _parts(whole: Tensor, bounds: Sequence[int]) -> list[Tensor]:
    return list(
        whole.split_with_sizes([stop - start for start, stop in itertools.pairwise(bounds)])
    )


def _are_even(bounds: Sequence[int]) -> bool:
    return len({stop - start for start, stop in itertools.pairwise(bounds)}) == 1
