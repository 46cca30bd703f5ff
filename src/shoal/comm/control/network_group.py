"""A team that spans hosts. It meets in all-gathers of the backend, which also finds its faults."""

import struct

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions

from shoal import _native
from shoal._native import Kind
from shoal.comm import exit_hooks
from shoal.comm.backend.endpoint import Endpoint
from shoal.comm.control.group import ControlGroup
from shoal.comm.hosts import Host
from shoal.errors import RankFailure

_SIZES = struct.Struct("QQ")  # Of the label and the payload.
_FIRST_BYTES = 1024  # Most messages fit, and then take one all-gather.


class NetworkControlGroup(ControlGroup):
    def __init__(self, host: Host, store: dist.Store, timeout: float) -> None:
        super().__init__(host)
        self._endpoint = Endpoint(store, self.rank, self.size, timeout)
        exit_hooks.forget(self._endpoint)  # It ends with the team.
        self._blocking = AllgatherOptions()
        self._blocking.asyncOp = False

    def leave(self) -> None:
        self._endpoint.leave()

    def _exchange(
        self, label: bytes, payload: bytes, timeout: float, draining: _native.GradientSum | None
    ) -> list[tuple[bytes, bytes]]:
        self._endpoint.maker.timeout = timeout
        message = _SIZES.pack(len(label), len(payload)) + label + payload
        firsts = self._gather(message[:_FIRST_BYTES], [_FIRST_BYTES] * self.size)
        sizes = [_SIZES.unpack_from(first) for first in firsts]
        left = [max(_SIZES.size + sum(pair) - _FIRST_BYTES, 0) for pair in sizes]
        rests = self._gather(message[_FIRST_BYTES:], left) if any(left) else [b""] * self.size
        replies = []
        for first, rest, (label_size, payload_size) in zip(firsts, rests, sizes, strict=True):
            body = first[_SIZES.size :] + rest
            replies.append((body[:label_size], body[label_size:][:payload_size]))
        return replies

    def _gather(self, ours: bytes, sizes: list[int]) -> list[bytes]:
        parts = list(torch.zeros(sum(sizes), dtype=torch.uint8, device="cpu").split(sizes))
        parts[self.rank].numpy().data[: len(ours)] = ours
        try:
            self._endpoint.launch(Kind.ALL_GATHER, [parts[self.rank]], parts, self._blocking)
        except RankFailure as failure:
            self.lose(failure)
            raise _native.Broken from None
        return [part.numpy().tobytes() for part in parts]

    def _check(self) -> None:
        self._endpoint.native.check()

    def _abort(self, error: BaseException) -> None:
        self._endpoint.abort(error)

    def _diagnose(self) -> RankFailure:
        failure = self._endpoint.transport.failure()
        self.lose(failure if isinstance(failure, RankFailure) else RankFailure(str(failure)))
        assert self._lost
        return self._lost
