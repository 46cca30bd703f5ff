"""Messages between the ranks of a pipeline: values that JSON can hold, with tensors of any shapes.

A send does not wait. A thread for each peer receives while the rank computes, since between hosts
a tensor travels only once its receive has been posted. It leaves an accelerator's tensors to the
rank's own thread, whose calls to NCCL keep one order.
"""

import json
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shoal import _native
from shoal._utils.phases import phase
from shoal.comm.control import exchange
from shoal.comm.control.channel import Channel
from shoal.comm.mesh import Axis, Mesh
from shoal.errors import MismatchError

T = TypeVar("T")

_HEAD_BYTES = 2048  # A longer header takes a second message.
_INLINE_BYTES = 16 << 10  # Smaller tensors on the CPU go in the header.
_TENSOR = "\0tensor"
_POLL_SECONDS, _LATE_SECONDS, _ANSWER_SECONDS = 0.05, 4.0, 20.0


class _Header(NamedTuple):
    text: str
    forms: list[Any]  # Each tensor's dtype, sizes in memory, order of dimensions, and device.
    tensors: list[Tensor | None]


class Links:
    def __init__(self, mesh: Mesh, channel: Channel, device: torch.device) -> None:
        """All ranks call it."""
        self._axis, self._reverse = mesh.links
        self._channel, self._device = channel, device
        rank, size = self._axis.rank, self._axis.size
        self.previous, self.next = (rank - 1) % size, (rank + 1) % size
        self._readers: dict[int, futures.Executor] = {}
        self._flusher = futures.ThreadPoolExecutor(1, "shoal-pipeline")
        self._reading: dict[int, deque[futures.Future[_Header]]] = {}
        self._arrived: dict[Hashable, tuple[Any, list[Any]]] = {}  # With unfinished receives.
        self._sends: deque[tuple[Any, Tensor]] = deque()

    def connect(self, pairs: set[tuple[int, int]]) -> None:
        """NCCL blocks a pair's first send until its receive, so each is made in one order."""
        for source, target in sorted(pairs) if self._device.type != "cpu" else ():
            if source == self._axis.rank:
                self.send(target, "", torch.zeros(1, device=self._device))
                self.flush()
            elif target == self._axis.rank:
                self.receive(source, "")

    def send(self, peer: int, key: str, value: Any) -> None:
        """Its tensors must not change until `flush`."""
        forms: list[Any] = []
        tensors: list[Tensor] = []

        def extract(tensor: Tensor) -> Any:
            order = tensor.dim_order()
            tensors.append(dense := tensor.detach().permute(order).contiguous())
            dtype = str(tensor.dtype).removeprefix("torch.")
            forms.append([dtype, dense.shape, order, tensor.is_cpu])
            return {_TENSOR: len(forms) - 1}

        text = json.dumps([key, value], default=extract)
        inline = [each if _is_inline(each) else None for each in tensors]
        header = bytearray(exchange.encode([text, forms, inline]).ljust(_HEAD_BYTES))
        head, tail = torch.frombuffer(header, dtype=torch.uint8).tensor_split([_HEAD_BYTES])
        large = sorted((t for t in tensors if not _is_inline(t)), key=lambda t: not t.is_cpu)
        axis = self._between(self._axis.rank, peer)
        with axis.guard():
            while self._sends and self._sends[0][0].is_completed():
                self._sends.popleft()
            for part in (head, *[tail] * bool(len(tail)), *large):
                self._sends.append((axis.group.send([part], peer, int(not part.is_cpu)), part))

    def expect(self, peer: int, count: int) -> None:
        """Starts to receive so many messages. Each must then be taken with `receive`."""
        if peer not in self._readers:
            self._readers[peer] = futures.ThreadPoolExecutor(1, "shoal-pipeline")
            self._reading[peer] = deque()
        self._reading[peer] += (self._readers[peer].submit(self._read, peer) for _ in range(count))

    def receive(self, peer: int, key: str, when_late: Callable[[], None] = lambda: None) -> Any:
        """`when_late` is called at growing intervals while it waits."""
        with self._axis.guard():
            while (peer, key) not in self._arrived:
                self.expect(peer, not self._reading.get(peer))
                self._accept(peer, self._wait(self._reading[peer].popleft(), when_late))
            for other, queue in self._reading.items():
                while queue and queue[0].done():
                    self._accept(other, queue.popleft().result())
            value, works = self._arrived.pop((peer, key))
            for work in works:
                work.wait()
        return value

    def flush(self) -> None:
        """Waits until this rank's messages have left. Their receivers must be on their way."""
        with self._axis.guard():
            on_host = [
                work for work, part in self._sends if part.is_cpu and not work.is_completed()
            ]
            if on_host:
                self._wait(self._flusher.submit(lambda: [each.wait() for each in on_host]))
            while self._sends:
                self._sends.popleft()[0].wait()

    def _between(self, source: int, target: int) -> Axis:
        return self._axis if source < target else self._reverse

    def _read(self, peer: int) -> _Header:
        group = self._between(peer, self._axis.rank).group

        def fill(dtype: torch.dtype, *sizes: int) -> Tensor:
            tensor = torch.empty(sizes, dtype=dtype, device="cpu")
            group.recv([tensor], peer, 0).wait()
            return tensor

        message = fill(torch.uint8, _HEAD_BYTES).numpy().tobytes()
        if (left := exchange.encoded_size(message) - _HEAD_BYTES) > 0:
            message += fill(torch.uint8, left).numpy().tobytes()
        header = _Header(*exchange.decode(message))
        for at, (dtype, sizes, _, is_cpu) in enumerate(header.forms):
            if is_cpu and header.tensors[at] is None:
                header.tensors[at] = fill(getattr(torch, dtype), *sizes)
        return header

    def _accept(self, peer: int, header: _Header) -> None:
        group, works, tensors = self._between(peer, self._axis.rank).group, [], []
        for (dtype, sizes, order, _), dense in zip(header.forms, header.tensors, strict=True):
            if dense is None:
                dense = torch.empty(sizes, dtype=getattr(torch, dtype), device=self._device)
                works.append(group.recv([dense], peer, 1))
            tensors.append(dense.permute([order.index(at) for at in range(len(order))]).detach())
        key, value = json.loads(
            header.text,
            object_hook=lambda each: tensors[each[_TENSOR]] if _TENSOR in each else each,
        )
        self._arrived[peer, key] = value, works

    def _wait(self, future: futures.Future[T], when_late: Callable[[], None] = lambda: None) -> T:
        """The peer may itself be waiting, so the late ranks are those that join no all-gather."""
        channel, started, late = self._channel, time.monotonic(), _LATE_SECONDS
        with phase("waiting"):
            while (waited := time.monotonic() - started) < channel.timeout:
                if futures.wait([future], _POLL_SECONDS).done:
                    return future.result()
                channel.control.check()
                if waited > late:
                    when_late()
                    late *= 2
        activity = "a wait for another pipeline stage"
        try:
            channel.control.all_gather(activity, "", None, min(channel.timeout, _ANSWER_SECONDS))
        except _native.Broken:
            raise channel.failure(activity) from None
        raise MismatchError(
            f"The stages of a pipeline have waited {channel.timeout:g} s for one another. All must "
            "make the same calls of the model, in the same order."
        )


def _is_inline(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.nbytes <= _INLINE_BYTES
