"""The gradient sums of the shared placement. csrc/shm/gradient_sum.h says how turns are kept.

Each parameter has two sums. The *late* one takes all but a turn's first gradient, has memory only
once it is used, and is added to the other at the end of the step.
"""

import itertools
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shoal import _native
from shoal._utils.torch_internals import version
from shoal.comm.control.channel import Channel
from shoal.comm.control.transports import ShmControlGroup
from shoal.errors import ShoalError
from shoal.optim.rule import NATIVE_DTYPES, master_dtype
from shoal.sharding.layout.buckets import Layout, Role
from shoal.sharding.placement import Gradient
from shoal.sharding.shared.arena import Arena, trained_first

CHUNK = 256 << 10  # Elements. Ranks follow one another through a parameter this far apart.
DEFERRED_BYTES = 64 << 20  # With more than this parked, backward waits for its turn,
PATIENCE = 0.5  # at first for these seconds without progress.


class SharedReducer:
    def __init__(self, channel: Channel, layout: Layout, ordered: bool) -> None:
        self._channel, self._specs = channel, layout.specs
        buckets = trained_first(b for b in layout.buckets if b.role.updated)
        self._arenas = [Arena(channel, buckets, lambda b: b.master_dtype) for _ in range(2)]
        with channel.sync_errors():
            self._arenas[0].commit_through(b for b in buckets if b.role is Role.TRAINED)

        held = [index for index, spec in enumerate(self._specs) if index in self._arenas[0]]
        self.sums, self._late_sums = ({i: arena.array(i) for i in held} for arena in self._arenas)
        self._keys = [(index, late) for late in (False, True) for index in held]
        self._targets = {key: target for target, key in enumerate(self._keys)}
        targets = [self._describe_target(index, late) for index, late in self._keys]
        turns = channel.new_segment(_native.GradientSum.segment_size(targets, CHUNK, channel.size))
        assert isinstance(channel.control, ShmControlGroup)
        self._native = _native.GradientSum(channel.control.native, turns, targets, CHUNK, ordered)

        # In the model's order, so that the norm does not depend on the layout.
        edges = [0, *itertools.accumulate(self._specs[index].blocks for index in held)]
        self._first_block = dict(zip(held, edges, strict=False))
        segment: Any = channel.new_segment(8 * (edges[-1] + 1))
        self._squares = torch.frombuffer(segment, dtype=torch.float64)

        self._gradient_bytes = sum(self.sums[index].nbytes for index in held)
        self._stalls = 0  # In this step.
        self._deferred: dict[int, tuple[int, Gradient, int]] = {}
        channel.barrier()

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
            self._wait_for_room(threads)
        except _native.Broken:
            raise self._channel.control.failure("backward()") from None
        self._release_added()

    def advance(self, micro_step: int) -> None:
        self._native.advance(micro_step)
        if self._deferred:
            self._native.drain(torch.get_num_threads())
            self._release_added()

    def gather_reports(self, report: Any) -> list[Any]:
        self._native.finish()
        return self._channel.all_gather(report, draining=self._native)

    def complete(self) -> set[tuple[int, bool]]:
        """Waits until all is added. Returns the sums that got a gradient, as (index, late)."""
        self._native.flush(self._channel.timeout, torch.get_num_threads())
        self._release_added()
        self._channel.barrier()
        return {self._keys[target] for target in self._native.filled()}

    def total(self, filled: set[tuple[int, bool]], spans: Mapping[int, range]) -> float:
        """Folds in the late sums, each rank over its `spans`, and returns the whole's norm."""
        threads = torch.get_num_threads()
        for index, span in spans.items():
            first = self._first_block[index] + span.start // _native.BLOCK
            if (index, False) not in filled:
                self._squares[first : first + -(-len(span) // _native.BLOCK)] = 0
                continue
            total = self.sums[index]
            dtype, skip = NATIVE_DTYPES[total.dtype], span.start * total.itemsize
            start = total.data_ptr() + skip
            if (index, True) in filled:
                late = self._late_sums[index].data_ptr() + skip
                _native.accumulate(dtype, start, late, 1.0, False, len(span), threads)
            squares = self._squares.data_ptr() + 8 * first
            _native.square_blocks(dtype, start, squares, len(span), threads)
        self._channel.barrier()
        return math.sqrt(_native.sum_in_order(self._squares.data_ptr(), len(self._squares)))

    def reset(self) -> None:
        """Ranks must have met since the last of them read or added to the sums' flags."""
        self._native.reset()
        self._native.take_added()
        self._deferred.clear()
        self._stalls = 0
        self._channel.barrier()

    def _wait_for_room(self, threads: int) -> None:
        """A peer that holds us up may be slow, or may be waiting for us: we cannot tell which.

        So each wait in vain buys room for one more whole gradient, and makes the next wait four
        times as long. The waits end well before the peer's could time out.
        """
        while (patience := PATIENCE * 4**self._stalls) <= self._channel.timeout / 4:
            limit = DEFERRED_BYTES + self._stalls * self._gradient_bytes
            if self._native.relieve(limit, patience, threads):
                return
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
        total = (self._late_sums if late else self.sums)[index]
        arriving = master_dtype(spec.dtype) if late else spec.dtype
        return total.data_ptr(), spec.size, NATIVE_DTYPES[arriving]

    def _release_added(self) -> None:
        for ticket in self._native.take_added():
            index, gradient, version = self._deferred.pop(ticket)
            if _version(gradient) != version:
                raise ShoalError(
                    f"The gradient of {self._specs[index].name!r} was overwritten after autograd "
                    "delivered it. A custom backward or hook must not write to the gradients "
                    "that it gets or has returned: clone them first."
                )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _version(gradient: Gradient) -> int:
    return 0 if gradient.dense is None else version(gradient.dense)
