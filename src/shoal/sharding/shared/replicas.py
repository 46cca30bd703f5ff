"""Hybrid sharding in shared memory: each partition group has a copy, and only one crosses hosts.

Ordered sums travel around the groups once for each round of micro-batches (`relay.py`). Unordered
ones are all-reduced once, at the step. Either way all groups get the same gradient, and update
their own copy.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal import _native
from shoal.comm.control import bootstrap
from shoal.comm.control.channel import Channel
from shoal.comm.flat_collectives import find_collectives
from shoal.comm.hosts import unique_store
from shoal.comm.mesh import Mesh
from shoal.comm.network.wire import LinkError, Wire, connect_gloo
from shoal.errors import RankFailure
from shoal.sharding.shared.relay import Relay

_POLL_SECONDS = 0.05
_ALL_REDUCES_IN_FLIGHT = 2


class Replicas:
    def __init__(self, channel: Channel, mesh: Mesh) -> None:
        """All ranks call it. `channel` is the shard group's."""
        self.channel, self._axis = channel, mesh.replicate
        self.is_first = mesh.replicate.rank == 0
        group = bootstrap.form_subgroup(channel.root.control, mesh.partition.ranks, channel.timeout)
        self.local = channel.subchannel(group)  # The ranks that share this copy.
        self._collectives = find_collectives(channel, mesh.replicate.ranks)
        self.relay: Relay | None = None
        self._adder = ThreadPoolExecutor(1, "shoal-adder")

    def follow_first(self, values: Tensor) -> None:
        """Gives all groups the first one's values. Each rank of a replication group calls it."""
        self._collectives.broadcast(values).wait()

    def all_reduce(self, sums: Sequence[Tensor], dtype: torch.dtype | None) -> None:
        started: list[tuple[Any, Tensor, Tensor]] = []
        for count, total in enumerate(sums, 1):
            sent = total.to(dtype or total.dtype)
            started.append((self._collectives.all_reduce(sent), total, sent))
            while len(started) > (_ALL_REDUCES_IN_FLIGHT if count < len(sums) else 0):
                work, target, received = started.pop(0)
                work.wait()
                target.copy_(received)

    def connect_ring(self, sums: _native.GradientSum, find_sum: Callable[[int], Tensor]) -> None:
        if not self.is_first:
            sums.keep_strict_order()
        if self.local.rank == 0:
            host, hosts = self._axis.rank, self._axis.size
            assert dist.group.WORLD
            purpose = f"ring from {self._axis.ranks[:2]}"
            store = unique_store(dist.group.WORLD.get_group_store(), purpose, host, hosts)
            is_local = len(self.channel.control.host.hosts) == 1
            link = Wire(connect_gloo(store, host, hosts, self.channel.timeout, is_local))
            self.relay = Relay(_native.SumRing(sums, host, hosts), link, host, hosts, find_sum)

    @contextmanager
    def adding_deferred(self, sums: _native.GradientSum, has_deferred: bool) -> Iterator[None]:
        """While this rank waits for other hosts, they may be waiting for its deferred gradients."""
        threads, is_waiting = torch.get_num_threads(), True

        def add() -> None:
            while is_waiting and not sums.wait_for_capacity(0, _POLL_SECONDS / 10, threads):
                pass

        adding = self._adder.submit(add) if has_deferred else None
        try:
            yield
        finally:
            is_waiting = False
            if adding:
                adding.exception()  # The caller's next wait finds a failure again.

    def finish_ring(self, sums: _native.GradientSum) -> None:
        """Waits until this host has the final sums. All ranks must have ended the step."""
        threads, deadline = torch.get_num_threads(), time.monotonic() + self.channel.timeout
        while not sums.wait_for_capacity(0, _POLL_SECONDS, threads) or (
            self.relay and not self.relay.finish(_POLL_SECONDS)
        ):
            self.channel.root.control.check()
            if self.relay and (self.relay.error or time.monotonic() > deadline):
                raise self._explain(self.relay.error)
        self.local.barrier()

    def close(self) -> None:
        self._adder.shutdown(wait=False)
        if self.relay:
            self.relay.leave()

    def _explain(self, error: Exception | None) -> Exception:
        if error and not isinstance(error, LinkError):
            return error
        time.sleep(1)  # If a rank has died, the control group is about to say which.
        self.channel.root.control.check()
        peer = self._axis.ranks[error.peer if isinstance(error, LinkError) else self._axis.rank - 1]
        cause = f"failed ({error})" if error else f"took over {self.channel.timeout:g} s"
        return RankFailure(f"The exchange of gradients with rank {peer} {cause}.", [peer])
