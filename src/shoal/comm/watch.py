"""Tells listeners just before this process starts any `torch.distributed` call.

A rank that waits in one serves no other rank, so a coordinator that has skipped negotiation rounds
must catch up first. See `sharding/partitioned/replay.py`.
"""

import weakref
from collections.abc import Callable
from typing import Any

from shoal._utils.torch_internals import before_c10d_operators
from shoal.job import job


class CollectiveWatch:
    def __init__(self) -> None:
        self.listeners: list[Callable[[bool], None]] = []  # Each is told if the call is a message.
        self.in_layer = False  # Whether the call is that of a model-parallel layer of ours.
        self._endpoints: weakref.WeakSet[Any] = weakref.WeakSet()
        self._registration: object = None

    def add_endpoint(self, endpoint: Any) -> None:
        """Shoal's own groups bypass torch's dispatcher, and call `notify` themselves."""
        self._endpoints.add(endpoint)
        endpoint.fast_path.enabled &= not self._registration

    def add_listener(self, listener: Callable[[bool], None]) -> None:
        """From the first on, each call takes a few microseconds longer."""
        self.listeners.append(listener)
        if not self._registration:
            self._registration = before_c10d_operators(self.notify)
            for endpoint in self._endpoints:
                endpoint.fast_path.enabled = False

    def notify(self, is_message: bool = False) -> None:
        for listener in self.listeners:
            listener(is_message)


def collective_watch() -> CollectiveWatch:
    return job.state(CollectiveWatch)
