"""The *wire*: Gloo's sends and receives. Its sums are unused, as their order depends on size."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal._native import Buffer
from shoal._utils.torch_internals import loopback_gloo_options
from shoal.system.membership import is_dissolved, unless_dissolved

WINDOW = 4 << 20  # The most bytes in one transfer, which bounds the staging memory.

# Far from the tags of any caller that uses this Gloo group through torch.ops.
COLLECTIVE_TAG, ENVELOPE_TAG, _UNUSED_TAG, FIRST_PAYLOAD_TAG = range(1 << 30, (1 << 30) + 4)
# Gloo's timeout closes every connection and names no rank, so the watchdog enforces deadlines.
_FOREVER = timedelta(days=3650)
_POLL_SECONDS = 0.02
_SHORT_ADDRESSES = "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER"


class LinkError(Exception):
    def __init__(self, peer: int, cause: Exception) -> None:
        super().__init__(str(cause).splitlines()[0])
        self.peer = peer


class Transfer:
    """A send or receive in progress."""

    def __init__(self, post: Callable[..., dist.Work], tensor: Tensor, peer: int, tag: int) -> None:
        self._peer = peer
        try:
            self._work = post([tensor], peer, tag)
        except RuntimeError as error:
            raise LinkError(peer, error) from None

    def wait(self, timeout: timedelta = _FOREVER) -> None:
        try:
            self._work.wait(timeout)
        except RuntimeError as error:
            raise LinkError(self._peer, error) from None


def connect_gloo(store: dist.Store, rank: int, size: int, timeout: float, is_local: bool) -> Any:
    """If the ranks are all on this host, Gloo listens on loopback only."""
    limit = timedelta(seconds=timeout)
    options = loopback_gloo_options(limit) if is_local else limit

    def connect() -> Any:
        gloo: Any = dist.ProcessGroupGloo(store, rank, size, options)
        gloo.barrier().wait()  # A rank that ended at once would break a peer that still connects.
        return gloo

    with nullcontext() if is_local else _short_addresses():
        return unless_dissolved(connect)


@contextmanager
def _short_addresses() -> Iterator[None]:
    """Without this, each rank publishes a number for every peer, and reads every peer's list."""
    is_ours = _SHORT_ADDRESSES not in os.environ
    os.environ.setdefault(_SHORT_ADDRESSES, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_SHORT_ADDRESSES]


class Wire:
    def __init__(self, gloo: dist.ProcessGroupGloo) -> None:
        self._gloo = gloo

    def send(self, tensor: Tensor, peer: int, tag: int) -> Transfer:
        return Transfer(self._gloo.send, tensor, peer, tag)  # type: ignore[attr-defined]

    def receive(self, tensor: Tensor, peer: int, tag: int) -> Transfer:
        return Transfer(self._gloo.recv, tensor, peer, tag)  # type: ignore[attr-defined]

    def exchange(
        self, sends: Mapping[int, Buffer], receives: Mapping[int, Buffer], tag: int = COLLECTIVE_TAG
    ) -> None:
        """Sends to some peers and receives from some, all at once, a window at a time."""
        longest = max((each.size for each in (*sends.values(), *receives.values())), default=0)
        for offset in range(0, longest, WINDOW):
            transfers, staged = [], []
            try:
                for peer, whole in receives.items():
                    if (part := whole.slice(offset, WINDOW)).size:
                        tensor = as_tensor(part)
                        if tensor is None:
                            staged.append((tensor := empty(part.size), part))
                        transfers.append(self.receive(tensor, peer, tag))
                for peer, whole in sends.items():
                    if (part := whole.slice(offset, WINDOW)).size:
                        transfers.append(self.send(packed(part), peer, tag))
                for transfer in transfers:
                    transfer.wait()
            except LinkError:
                self.disconnect()  # Or the other transfers could continue into freed memory.
                raise
            for tensor, part in staged:
                as_buffer(tensor).copy_to(part)

    def disconnect(self) -> None:
        """Closes every connection. A timeout is Gloo's only way to do so.

        That ends all waits, except for a partly completed transfer, which Gloo loses track of.
        """
        for peer in range(self._gloo.size()):
            if peer != self._gloo.rank():
                with suppress(LinkError):
                    self.receive(empty(1), peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def empty(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def as_buffer(tensor: Tensor) -> Buffer:
    """The bytes of a contiguous tensor, which the caller keeps alive."""
    return Buffer(tensor.data_ptr(), tensor.nbytes)


def as_tensor(buffer: Buffer) -> Tensor | None:
    """The same memory, if it is contiguous."""
    memory = buffer.memory()
    return None if memory is None else torch.frombuffer(memory, dtype=torch.uint8)


def packed(buffer: Buffer) -> Tensor:
    """The same memory if it is contiguous, or else a copy."""
    tensor = as_tensor(buffer)
    if tensor is None:
        buffer.copy_to(as_buffer(tensor := empty(buffer.size)))
    return tensor


def encode(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode() + b"\0"), dtype=torch.uint8)


def decode(tensor: Tensor) -> str:
    """A receive may be longer than its message, which ends at the first zero."""
    return tensor.numpy().tobytes().partition(b"\0")[0].decode()


def spawn(name: str, task: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=task, name=f"shoal-{name}", daemon=True)
    thread.start()
    return thread


def join(threads: Iterable[threading.Thread], seconds: float = 1.0) -> None:
    """Waits for threads, with a limit: even after a disconnect, one may be stuck in Gloo."""
    deadline = time.monotonic() + seconds
    for thread in threads:
        while thread.is_alive() and (left := deadline - time.monotonic()) > 0:
            thread.join(min(left, _POLL_SECONDS))
            deadline = 0 if is_dissolved() else deadline
