"""The gradient sums of the shared placement. csrc/shm/gradient_sum.h does the ordered additions.

A gradient that arrives before those of earlier micro-steps is *deferred*: it stays alive until it
can be added. Each parameter also has a late sum (`grads/order.py`), allocated on first use.
"""

import math
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from shoal import _native
from shoal._utils.torch_internals import version
from shoal.comm.control.channel import Channel
from shoal.comm.control.transports import ShmControlGroup
from shoal.errors import ShoalError
from shoal.kernels.linear import AddGradient
from shoal.optim import flat_ops
from shoal.optim.wrapper import NATIVE_DTYPES
from shoal.sharding.grads.order import SECTION_LENGTH
from shoal.sharding.layout.buckets import Bucket, Layout, Role
from shoal.sharding.placement import Gradient
from shoal.sharding.shared.arena import Arena, trained_first
from shoal.sharding.shared.replicas import Replicas
from shoal.system.memory import available_memory

CHUNK = 256 << 10  # Elements. The ranks add to a large parameter in a pipeline of such chunks.
DEFERRED_BYTES = 64 << 20  # With more than this deferred, backward waits for the other ranks.
DEALT_AHEAD = 3  # How many whole gradients may be deferred too, if micro-batches are dealt.
FIRST_WAIT_SECONDS = 0.5  # Seconds without progress after which the first such wait ends.


class SharedReducer:
    def __init__(
        self,
        channel: Channel,
        layout: Layout,
        ordered: bool,
        replicas: Replicas | None,
        old: _native.Segment | None,
    ) -> None:
        """`channel` has the ranks that share the sums. They travel around `replicas`, if given."""
        self._channel, self._specs, self._replicas = channel, layout.specs, replicas
        buckets = trained_first(b for b in layout.buckets if b.role.is_updatable)
        self._arenas = [
            Arena(channel, buckets, lambda b: b.master_dtype, each) for each in (old, None)
        ]
        self.segment = self._arenas[0].segment
        with channel.sync_errors():
            self._arenas[0].commit_through(b for b in buckets if b.role is Role.TRAINED)

        held = [index for index, spec in enumerate(self._specs) if index in self._arenas[0]]
        self._all_sums = [{i: arena.array(i) for i in held} for arena in self._arenas]
        self.sums = self._all_sums[False]
        self._keys = [(index, late) for late in (False, True) for index in held]
        self._targets = {key: target for target, key in enumerate(self._keys)}
        targets = [self._describe_target(index, late) for index, late in self._keys]
        progress = channel.new_segment(
            _native.GradientSum.segment_size(targets, CHUNK, channel.size)
        )
        assert isinstance(channel.control, ShmControlGroup)
        self._native = _native.GradientSum(
            channel.control.native, progress, targets, CHUNK, ordered
        )

        self._gradient_bytes = sum(self.sums[index].nbytes for index in held)
        self._is_complete = False  # Whether the sums have all of the step's gradients.
        self._capacity = 0
        self._stalls = 0  # How many waits have ended without progress in this step.
        self._deferred: dict[int, tuple[int, Gradient, int]] = {}
        if replicas:
            replicas.connect_ring(self._native, self._find_sum)
        self.reset()

    def add(self, index: int, gradient: Gradient, weight: float, late: bool) -> None:
        self._arenas[late].commit(index)
        threads, spec = torch.get_num_threads(), self._specs[index]
        try:
            ticket = self._native.submit(
                self._targets[index, late],
                _address(gradient.dense),
                _address(gradient.rows),
                _address(gradient.row_values),
                0 if gradient.rows is None else len(gradient.rows),
                math.prod(spec.shape[1:]),
                weight,
                threads,
            )
            self._deferred[ticket] = (index, gradient, _version(gradient))
            self._limit_deferred(threads)
        except _native.Broken:
            raise self._channel.failure("backward()") from None
        self._release_added()

    def add_in_place(self, index: int, add: AddGradient, weight: float) -> bool:
        self._arenas[False].commit(index)
        target = self._targets[index, False]
        try:
            overwrite = self._native.acquire(target, torch.get_num_threads())
        except _native.Broken:
            raise self._channel.failure("backward()") from None
        if overwrite is not None:
            try:
                add(self.sums[index].view(self._specs[index].shape), weight, overwrite)
            finally:
                self._native.commit(target)
        self._release_added()
        return overwrite is not None

    def advance(self, micro_step: int) -> None:
        self._native.advance(micro_step)
        if self._deferred:
            self._native.drain(torch.get_num_threads())
            self._release_added()

    def set_dealt(self, is_dealt: bool) -> None:
        """For steps whose micro-batches go to whichever rank is free.

        A fast rank then finishes whole ones while a slow one is in its forward pass.
        """
        self._native.set_dealt(is_dealt)
        spare = available_memory() // 2 // self._channel.size
        self._capacity = DEFERRED_BYTES + is_dealt * min(DEALT_AHEAD * self._gradient_bytes, spare)

    def keep_progress(self) -> None:
        self._native.keep_progress(SECTION_LENGTH * self._channel.size)

    def read_progress(self) -> tuple[int, list[int]] | None:
        """None also if there are late sums, which no later engine takes over."""
        has_late = any(self._keys[target][1] for target in self._native.filled())
        return None if has_late else self._native.read_progress()

    def resume(self, counts: list[int]) -> None:
        self._native.resume(counts)

    def end(self) -> None:
        self._native.finish()

    def wait_for_all(self) -> None:
        """Returns once all gradients are in the sums. All ranks call it, after `end`."""
        if self._is_complete:
            return
        if replicas := self._replicas:
            with replicas.adding_deferred(self._native, bool(self._deferred)):
                replicas.channel.barrier()
            replicas.finish_ring(self._native)
        elif any(self._channel.all_gather(bool(self._deferred), grad_sum=self._native)):
            self._native.flush(self._channel.timeout, torch.get_num_threads())
            self._channel.barrier()
        self._is_complete = True
        self._release_added()

    def finish(self, spans: Mapping[int, range]) -> int:
        """Completes the sums in `spans`. Returns a bit for each parameter that has a gradient."""
        self.wait_for_all()
        filled = [self._keys[target] for target in self._native.filled()]
        for index, late in filled:
            if late and (span := spans.get(index)):
                total, values = (each[index][span.start : span.stop] for each in self._all_sums)
                flat_ops.accumulate(total, values, 1.0, fresh=False)
        return sum(1 << index for index, late in filled if not late)

    def clear(self, index: int, span: range) -> None:
        """Zeros a span of a sum that has no gradient here, but will get other ranks' sums."""
        self._find_sum(self._targets[index, False])[span.start : span.stop] = 0

    def part(self, bucket: Bucket, part: range) -> Tensor:
        return self._arenas[False].part(bucket, part)

    def reset(self) -> None:
        """Begins a step. A barrier must separate it from every rank's last addition."""
        relay = self._replicas and self._replicas.relay
        self._native.reset()
        self._native.take_added()
        self._deferred.clear()
        self._stalls, self._is_complete = 0, False
        if relay:
            relay.ring.reset()
        self._channel.barrier()
        if relay:
            relay.start()

    def _find_sum(self, target: int) -> Tensor:
        index, late = self._keys[target]
        self._arenas[late].commit(index)
        return self._all_sums[late][index]

    def _limit_deferred(self, threads: int) -> None:
        """Waits while too much is deferred, but never forever: the peer may be waiting for us.

        Each wait that ends without progress raises the limit by one full gradient, and makes the
        next wait four times as long. The waits end well before the peer's could time out.
        """
        while (seconds := FIRST_WAIT_SECONDS * 4**self._stalls) <= self._channel.timeout / 4:
            limit = (self._capacity or DEFERRED_BYTES) + self._stalls * self._gradient_bytes
            if self._native.wait_for_capacity(limit, seconds, threads):
                return
            self._channel.root.control.check()
            self._stalls += 1
            if self._stalls == 3:
                warnings.warn(
                    f"Rank {self._channel.rank}'s gradients are piling up behind a rank that is "
                    "making no backward call. If that one is in a collective of your own, call "
                    "engine.barrier() first.",
                    stacklevel=1,
                )

    def _describe_target(self, index: int, late: bool) -> tuple[int, int, _native.Dtype]:
        spec = self._specs[index]
        total = self._all_sums[late][index]
        arriving = spec.precise_dtype if late else spec.dtype
        return total.data_ptr(), spec.size, NATIVE_DTYPES[arriving]

    def _release_added(self) -> None:
        for ticket in self._native.take_added():
            index, gradient, expected = self._deferred.pop(ticket)
            if _version(gradient) != expected:
                raise ShoalError(
                    f"The gradient of {self._specs[index].name!r} was overwritten after autograd "
                    "delivered it. A custom backward or hook must not write to the gradients "
                    "that it gets or has returned: clone them first."
                )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _version(gradient: Gradient) -> int:
    return 0 if gradient.dense is None else version(gradient.dense)
