"""Moves the gradient sums around a ring of hosts, during backward. See csrc/shm/sum_ring.h.

Each host's leader has a thread that sends and one that receives. A message is a header that lists
runs of tokens, and then the values of those that have any, straight from the sums and into them.
"""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shoal import _native
from shoal.comm import exit_hooks
from shoal.comm.network import wire
from shoal.comm.network.wire import LinkError, Transfer, Wire

MESSAGE_BYTES = 8 << 20  # The next host can add to one message's chunks while another travels.
_RUNS, _RUN_WORDS = 255, 8
_HEADER_TAG, _VALUES_TAG = range(2)

Run = Sequence[int]


class Relay:
    def __init__(
        self,
        ring: _native.SumRing,
        link: Wire,
        host: int,
        hosts: int,
        find_sum: Callable[[int], Tensor],
    ) -> None:
        """`find_sum` gives a target's sum, which it allocates if need be."""
        self.ring, self._wire, self._find_sum = ring, link, find_sum
        self._before, self._next = (host - 1) % hosts, (host + 1) % hosts
        self._threads: list[threading.Thread] = []
        self._is_closed = False
        # It matters only to a step. A peer may close its engine whenever it has taken its last.
        self.error: Exception | None = None
        exit_hooks.watch(self)

    def start(self) -> None:
        """Begins a step, once this host's ranks have all finished with the last one's sums."""
        self._threads = [
            wire.spawn("relay", lambda task=task: self._run(task))  # type: ignore[misc]
            for task in (self._send, self._receive)
        ]

    def finish(self, seconds: float) -> bool:
        """Whether the sums have become final within that time."""
        wire.join(self._threads, seconds)
        return not self.error and not any(thread.is_alive() for thread in self._threads)

    def abort(self, error: BaseException) -> None:
        self.leave()

    def leave(self) -> None:
        exit_hooks.forget(self)
        self._is_closed = True
        self._wire.disconnect()
        if threading.current_thread() not in self._threads:  # As in a garbage collection.
            wire.join(self._threads)

    def _run(self, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            self.error = self.error or error

    def _send(self) -> None:
        earlier: list[Transfer] = []
        while not self.ring.has_sent_all() and not self._is_closed:
            runs = self.ring.take(_RUNS, MESSAGE_BYTES, 0.05)
            transfers = []
            if runs:
                rows = [[len(runs)] * _RUN_WORDS, *runs]
                header = torch.tensor(rows, dtype=torch.uint64, device="cpu").view(torch.uint8)
                transfers = [self._wire.send(header, self._next, _HEADER_TAG)]
                transfers += [
                    self._wire.send(v, self._next, _VALUES_TAG) for v in self._parts(runs)
                ]
            self._wait(earlier)
            earlier = transfers
        self._wait(earlier)

    def _receive(self) -> None:
        header = wire.empty((_RUNS + 1) * _RUN_WORDS * 8)
        rows = header.numpy().view("u8").reshape(-1, _RUN_WORDS)
        while not self.ring.has_received_all():
            self._wait([self._wire.receive(header, self._before, _HEADER_TAG)])
            runs = rows[1 : 1 + int(rows[0, 0])].tolist()
            self._wait(
                [self._wire.receive(v, self._before, _VALUES_TAG) for v in self._parts(runs)]
            )
            self.ring.give(runs)

    def _parts(self, runs: Sequence[Run]) -> list[Tensor]:
        return [self._find_sum(target)[begin:end] for *_, target, begin, end in runs if begin < end]

    def _wait(self, transfers: Sequence[Transfer]) -> None:
        try:
            for transfer in transfers:
                transfer.wait()
        except LinkError:
            self._wire.disconnect()  # Or the other transfers could continue into freed memory.
            raise
