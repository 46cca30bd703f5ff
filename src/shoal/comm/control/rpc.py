"""Remote procedure calls, by which one rank reads from all others without their taking part.

A script may save from rank 0 while the others wait in a barrier, train on, or have finished. So a
thread on each rank answers, over a Gloo group of its own. It never uses an accelerator's library.

Requests travel around a ring, so each rank listens to one peer. Replies go straight to the caller.
A *service* lasts until all ranks have released it, which a token finds out on its way around. The
ring itself is service 0, and a rank releases that as it exits.
"""

import itertools
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from shoal._utils.logs import log
from shoal.comm.control import exchange
from shoal.comm.network import wire
from shoal.comm.network.wire import LinkError, Transfer, Wire
from shoal.errors import RankFailure, pack_error, unpack_error

Handler = Callable[..., Any]  # Its arguments and result are values as in `exchange.py`.

_RING = 0  # The id of that service, and the tag of its messages.
_REQUEST_BYTES = 4096
_POLL_SECONDS, _QUIET_SECONDS = 0.001, 60.0


class Rpc:
    def __init__(self, gloo: Any, progress: Callable[[], int]) -> None:
        """A rank answers a call only once its `progress` has caught up with the caller's."""
        self.rank, self.size, self._pid = gloo.rank(), gloo.size(), os.getpid()
        self._wire, self._progress = Wire(gloo), progress
        self._services: dict[int, Handler] = {}
        self._ids, self._tags = itertools.count(_RING + 1), itertools.count()
        self._lock = threading.RLock()  # The garbage collector may release a service at any time.
        self._released: set[int] = set()
        self._tokens: set[int] = set()  # The services whose token waits for this rank.
        self._sends = queue.SimpleQueue[Transfer | None]()  # Gloo needs someone to wait for each.
        self._stopped = threading.Event()
        self._threads = [wire.spawn("rpc", task) for task in (self._listen, self._wait_for_sends)]

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def register(self, handler: Handler) -> int:
        """Returns the new service's id. All ranks call it in the same order."""
        self._services[service := next(self._ids)] = handler
        return service

    def release(self, service: int) -> None:
        """Promises that this rank will not call it again."""
        if os.getpid() == self._pid:
            with self._lock:
                self._released.add(service)
                self._pass_token(service)

    def call(self, service: int, arguments: list[Any], timeout: float) -> list[Any]:
        """The result of each other rank's handler."""
        tag, replies = 1 + next(self._tags) % (1 << 29), queue.SimpleQueue[Any]()
        peers = [(self.rank + hops) % self.size for hops in range(1, self.size)]
        self._forward("call", service, self.rank, tag, self._progress(), arguments)
        # Ctrl-C cannot interrupt a wait in Gloo.
        wire.spawn("rpc", partial(self._receive_replies, peers, tag, replies))
        results = []
        for peer in peers:
            try:
                reply = replies.get(timeout=timeout)
            except queue.Empty:
                cause = f"has not answered within {timeout:g} s"
                raise RankFailure(
                    f"Rank {peer} {cause}, so its shard is missing.", [peer]
                ) from None
            if isinstance(reply, LinkError):
                raise RankFailure(f"Rank {peer} has failed, so its shard is missing.", [peer])
            error, result = exchange.decode(reply)
            if error:
                raise unpack_error(*error)
            results.append(result)
        return results

    def notify_next(self, service: int, arguments: list[Any]) -> None:
        """Runs the handler on the next rank, and does not wait."""
        self._forward("notify", service, arguments)

    def let_others_exit(self) -> None:
        self.release(_RING)

    def finish(self) -> None:
        """Keeps answering until all ranks have called it, or one has failed."""
        self.let_others_exit()
        if not self._stopped.wait(_QUIET_SECONDS):
            log.warning(
                "Rank %d has finished, and stays until all have, as they may yet read its shards.",
                self.rank,
            )
            self._stopped.wait()
        self.close()

    def stop(self) -> None:
        """The next rank then loses its connection, and stops too."""
        if os.getpid() == self._pid:
            self._wire.disconnect()
            self._sends.put(None)
            self._stopped.set()

    def close(self) -> None:
        self.stop()
        wire.join(self._threads)

    def _listen(self) -> None:
        buffer = wire.empty(_REQUEST_BYTES)
        try:
            while True:
                self._wire.receive(buffer, (self.rank - 1) % self.size, _RING).wait()
                kind, *rest = exchange.decode(buffer.numpy().tobytes())
                getattr(self, f"_on_{kind}")(*rest)
        except LinkError:
            self.stop()

    def _on_call(
        self, service: int, caller: int, tag: int, progress: int, arguments: list[Any]
    ) -> None:
        if (self.rank + 1) % self.size != caller:
            self._forward("call", service, caller, tag, progress, arguments)
        while self._progress() < progress:
            if self._stopped.wait(_POLL_SECONDS):
                return
        try:
            encoded = exchange.encode([None, self._services[service](*arguments)])
        except Exception as error:
            encoded = exchange.encode([pack_error(error), None])
        self._send(len(encoded).to_bytes(8, "little"), caller, tag)
        self._send(encoded, caller, tag)

    def _on_notify(self, service: int, arguments: list[Any]) -> None:
        if handler := self._services.get(service):
            handler(*arguments)

    def _on_token(self, service: int) -> None:
        if self.rank == 0:
            self._on_drop(service)
        else:
            with self._lock:
                self._tokens.add(service)
                self._pass_token(service)

    def _on_drop(self, service: int) -> None:
        if service == _RING:
            self.stop()
        elif self._services.pop(service, None) and self.rank + 1 < self.size:
            self._forward("drop", service)

    def _pass_token(self, service: int) -> None:
        if service in self._released and (self.rank == 0 or service in self._tokens):
            self._released.remove(service)
            self._tokens.discard(service)
            self._forward("token", service)

    def _forward(self, *message: Any) -> None:
        encoded = exchange.encode(message)
        assert len(encoded) <= _REQUEST_BYTES
        self._send(encoded, (self.rank + 1) % self.size, _RING)

    def _receive_replies(self, peers: list[int], tag: int, replies: queue.SimpleQueue[Any]) -> None:
        try:
            for peer in peers:
                size = int.from_bytes(self._receive(8, peer, tag), "little")
                replies.put(self._receive(size, peer, tag))
        except LinkError as error:
            replies.put(error)

    def _receive(self, size: int, peer: int, tag: int) -> bytes:
        self._wire.receive(buffer := wire.empty(size), peer, tag).wait()
        return buffer.numpy().tobytes()

    def _send(self, message: bytes, peer: int, tag: int) -> None:
        """It does not wait, since two callers may read their replies in different orders."""
        buffer = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        with suppress(LinkError):
            self._sends.put(self._wire.send(buffer, peer, tag))

    def _wait_for_sends(self) -> None:
        while transfer := self._sends.get():
            with suppress(LinkError):
                transfer.wait()
            del transfer  # Or its buffer would live until the next one.
