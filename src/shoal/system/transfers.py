"""Copies between the host and an accelerator that overlap with computation.

Each direction has a side stream, as the bus carries both at once. A `Copy` behaves as an
asynchronous collective does: it follows the work that is on the current stream, and keeps its
tensors alive until `wait`. `record_stream` would do that too, but then the allocator could not
reuse the memory until the device had caught up with the host, which is what offload is to avoid.

Pinned memory comes from torch's pool, which reuses a buffer only once the copies that were queued
on it have finished. On a device with one stream, every copy blocks.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from shoal._utils.background import Background
from shoal.job import job
from shoal.system import devices


class _SideStreams(dict[tuple[torch.device, bool], torch.Stream | None]):
    """By device, and by whether they copy to the host."""


def _side_stream(device: torch.device, to_host: bool) -> torch.Stream | None:
    streams = job.state(_SideStreams)
    if (device, to_host) not in streams:
        streams[device, to_host] = devices.new_stream(device)
    return streams[device, to_host]


class Copy:
    """Starts to copy between a tensor on a device and one from `devices.host_buffer`."""

    _held: tuple[torch.Stream, Tensor] | None = None  # The stream that uses the device's tensor.
    _event: torch.Event | None = None

    def __init__(self, target: Tensor, source: Tensor) -> None:
        on_device = source if target.is_cpu else target
        self.stream = _side_stream(on_device.device, target.is_cpu)
        if self.stream is None:
            target.copy_(source)
            return
        current = torch.accelerator.current_stream(on_device.device)
        self.stream.wait_stream(current)
        with devices.on_stream(self.stream):
            target.copy_(source, non_blocking=True)
        self._event, self._held = self.stream.record_event(), (current, on_device)

    @contextmanager
    def followed(self) -> Iterator[None]:
        """A collective that starts inside follows the copy, and computation waits for neither."""
        with devices.on_stream(self.stream):
            yield

    def wait(self) -> None:
        """Makes the current stream wait for the copy, and not the host."""
        if self.stream and self._event:
            torch.accelerator.current_stream(self.stream.device).wait_event(self._event)
            self._release()

    def is_completed(self) -> bool:
        return not self._event or self._event.query()

    def block(self) -> None:
        """Makes this thread of the host wait for the copy."""
        if self._event and not self._event.query():
            self._event.synchronize()

    def drop(self) -> None:
        """After `block`, lets go of the device's tensor."""
        self._held = None

    def finish(self) -> None:
        self.block()
        self.drop()

    def _release(self) -> None:
        if self._held and self._event:
            self._held[0].wait_event(self._event)
            self._held = None

    __del__ = _release


def finish_uploads(device: torch.device) -> None:
    """Makes the host wait until no `Copy` reads its memory, so that it may write to that."""
    if (stream := _side_stream(device, to_host=False)) and not stream.query():
        stream.synchronize()


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Like `values.to(device)`, for which the host would wait until the device is idle."""
    is_plain = type(values) is Tensor and values.layout == torch.strided and not values.is_nested
    if not (is_plain and values.is_cpu and devices.has_streams(device)) or values.requires_grad:
        return values.to(device)
    pinned = torch.empty_like(values, pin_memory=True).copy_(values)
    return pinned.to(device, non_blocking=True)


class Download:
    """Starts to read a small tensor. They arrive in order, so get the latest first to wait once."""

    def __init__(self, values: Tensor) -> None:
        self._values, self._copy = values, None
        if not values.is_cpu:
            self._values = devices.host_buffer(values.shape, values.dtype, values.device)
            self._copy = Copy(self._values, values)

    def get(self) -> Tensor:
        if self._copy:
            self._copy.finish()
        return self._values


MAX_HELD = 2  # The downloads whose sources still take the device's memory.
MAX_STAGED = 1 << 30  # Bytes of pinned memory. With more, the host waits for the oldest download.


class Downloads:
    """Hands tensors of a device to functions on the host, in order, as their copies arrive.

    The functions run in later calls, or else on a thread. That needs no later call, and so also
    works while the host waits for the device.
    """

    def __init__(self, in_background: bool = False) -> None:
        self._queue: list[_Queued] = []
        self._thread = Background("shoal-host") if in_background else None

    def add(self, values: Tensor, use: Callable[[Tensor], None]) -> None:
        """`values` must not change until `finish`."""
        staged = devices.host_buffer(values.shape, values.dtype, values.device)
        self._enqueue(Copy(staged, values), staged.nbytes, lambda: use(staged))
        copies = [each.copy for each in self._queue if each.copy]
        if len(copies) > MAX_HELD:
            copies[-1 - MAX_HELD].wait()
        while self._queue and (self._queue[0].is_ready() or self._is_full()):
            self._use_oldest()

    def then(self, work: Callable[[], object]) -> "Future[object] | None":
        """Runs `work` after all that has been added."""
        self._enqueue(None, 0, work)
        return self._queue[-1].future

    def finish(self) -> None:
        """The host waits once at most, as they arrive in order."""
        stream = next((each.copy.stream for each in reversed(self._queue) if each.copy), None)
        if stream and not stream.query():
            stream.synchronize()  # For any `Download` that has begun since, too.
        while self._queue:
            self._use_oldest()

    def discard(self) -> None:
        """Drops the downloads that have not been used. What is on the thread runs to its end."""
        if not self._thread:
            self._queue.clear()

    def _enqueue(self, copy: Copy | None, size: int, work: Callable[[], object]) -> None:
        def run() -> None:
            if copy:
                copy.block()
            work()

        future = self._thread.submit(run) if self._thread else None
        self._queue.append(_Queued(copy, size, run, future))

    def _is_full(self) -> bool:
        return sum(each.size for each in self._queue[:-MAX_HELD]) > MAX_STAGED

    def _use_oldest(self) -> None:
        copy, _, run, future = self._queue.pop(0)
        future.result() if future else run()
        if copy:
            copy.drop()


class _Queued(NamedTuple):
    copy: Copy | None
    size: int  # Bytes.
    run: Callable[[], None]
    future: "Future[object] | None"

    def is_ready(self) -> bool:
        return self.future.done() if self.future else not self.copy or self.copy.is_completed()


class HostCopy:
    """A storage that is offloaded to the host. The device keeps it until `wait`."""

    def __init__(self, tensor: Tensor) -> None:
        self._device = tensor.device
        flat = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self._values = devices.host_buffer(flat.shape, flat.dtype, flat.device)
        self._download = Copy(self._values, flat)
        self._fetched: tuple[Tensor, Copy] | None = None

    def wait(self) -> None:
        self._download.wait()

    def prefetch(self) -> tuple[Tensor, Copy]:
        """After `wait`, starts to copy it back, unless that has been done since `evict`."""
        if not self._fetched:
            flat = torch.empty_like(self._values, device=self._device, pin_memory=False)
            self._fetched = flat, Copy(flat, self._values)
        return self._fetched

    def fetch(self, dtype: torch.dtype) -> Tensor:
        flat, copy = self.prefetch()
        copy.wait()
        return flat[: len(flat) - len(flat) % dtype.itemsize].view(dtype)

    def evict(self) -> None:
        self._fetched = None


class SideReader:
    """Copies to the host from any thread, without waiting for what was queued after `mark`.

    That may be a collective which waits for the very rank that wants the values.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, devices.new_stream(device)
        self._event: torch.Event | None = None

    def mark(self) -> None:
        if self._stream:
            self._event = torch.accelerator.current_stream(self._device).record_event()

    def read(self, values: Tensor, copy: bool = False) -> Tensor:
        if values.is_cpu:
            return values.clone() if copy else values
        if self._stream and self._event:
            self._stream.wait_event(self._event)
        with devices.on_stream(self._stream):
            return values.cpu()
