"""The two kinds of control group: in shared memory on one host, and over the backend on several."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shoal import _native
from shoal._utils.torch_internals import c10d
from shoal.comm import exit_hooks
from shoal.comm.backend.endpoint import Endpoint
from shoal.comm.control import exchange
from shoal.comm.control.group import ControlGroup, Words, describe_fault
from shoal.comm.diagnosis import read_statuses
from shoal.comm.hosts import Host
from shoal.errors import RankFailure
from shoal.system.limits import check_segment_size


class ShmControlGroup(ControlGroup):
    """It does not use the backend, as a waiting rank must keep adding deferred gradients."""

    native: _native.ControlGroup

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        check_segment_size(size := _native.ControlGroup.segment_size(self.size))
        self.native = _native.ControlGroup(host.new_segment(size), self.rank, self.size)

    def leave(self) -> None:
        if os.getpid() == self._pid:
            self.native.leave()

    def _all_gather(
        self, label: str, value: Any, timeout: float, grad_sum: _native.GradientSum | None
    ) -> list[tuple[str, Any]]:
        message, width = exchange.encode(value), _native.MESSAGE_BYTES
        call, threads = label.encode(errors="replace"), torch.get_num_threads()

        def send(start: int) -> list[tuple[str, bytes]]:
            chunk = message[start : start + width]
            return self.native.all_gather(call, chunk, timeout, grad_sum, threads)

        first = send(0)
        longest = max(exchange.encoded_size(part) for _, part in first)
        return [
            (parts[0][0], exchange.decode(b"".join(part for _, part in parts)))
            for parts in zip(first, *map(send, range(width, longest, width)), strict=True)
        ]

    def _sum(self, label: str, words: Words, timeout: float) -> Words:
        call = label.encode(errors="replace")
        replies = self.native.all_gather(call, words.tobytes(), timeout, None, 1)
        self._compare_labels([theirs for theirs, _ in replies])
        joined = np.frombuffer(b"".join(part for _, part in replies), np.int64)
        total: Words = joined.reshape(self.size, -1).sum(0)
        return total

    def _diagnose(self) -> RankFailure:
        statuses = enumerate(read_statuses(self.native, self.host.global_ranks))
        faults = {peer: s.as_fault() for peer, s in statuses if s.fault is not _native.Fault.NONE}
        lines = (describe_fault(each, self.native.last_call(peer)) for peer, each in faults.items())
        return RankFailure("\n".join(lines), (f.rank for f in faults.values()), faults.values())


class NetworkControlGroup(ControlGroup):
    """It uses the backend, which also diagnoses its failures.

    Ranks first compare digests, and send their labels and values only where those differ.
    """

    def __init__(self, host: Host, store: dist.Store, timeout: float) -> None:
        super().__init__(host)
        self._endpoint = Endpoint(store, self.rank, self.size, timeout)
        self._endpoint.serve_engine()
        self.native = self._endpoint.native
        exit_hooks.forget(self._endpoint)  # It ends with this group.

    def leave(self) -> None:
        self._endpoint.leave()

    def _all_gather(
        self, label: str, value: Any, timeout: float, grad_sum: _native.GradientSum | None
    ) -> list[tuple[str, Any]]:
        messages = exchange.encode(label), exchange.encode(value)
        with self._guard(timeout):
            widths = exchange.Comparison(partial(self._reduce, dist.ReduceOp.MAX), *messages).wait()
            labels, values = (
                [exchange.decode(message)] * self.size
                if width is None
                else exchange.AllGather(self._launch, self.size, message, width).wait()
                for message, width in zip(messages, widths, strict=True)
            )
        return list(zip(labels, values, strict=True))

    def _sum(self, label: str, words: Words, timeout: float) -> Words:
        with self._guard(timeout):
            self._reduce(dist.ReduceOp.SUM, torch.from_numpy(total := words.copy()))
        self._labels = [label] * self.size
        return total

    @contextmanager
    def _guard(self, timeout: float) -> Iterator[None]:
        self._endpoint.builder.timeout = timeout
        try:
            yield
        except RankFailure as failure:
            self.adopt_failure(failure)
            raise _native.Broken from None

    def _reduce(self, op: Any, words: Tensor) -> Any:
        options, tensors = c10d.AllreduceOptions(), [words]
        options.reduceOp, options.asyncOp = op, False
        return self._endpoint.launch(_native.Kind.ALL_REDUCE, tensors, tensors, options)

    def _launch(self, outputs: list[Tensor], ours: Tensor) -> Any:
        options = exchange.blocking_options()
        return self._endpoint.launch(_native.Kind.ALL_GATHER, [ours], outputs, options)

    def _diagnose(self) -> RankFailure:
        error = self._endpoint.transport.failure()
        failure = error if isinstance(error, RankFailure) else RankFailure(str(error))
        return self.adopt_failure(failure)
