"""The *transport*, which executes a process group's calls on CPU tensors."""

from typing import Protocol

from shoal import _native
from shoal.comm import diagnosis
from shoal.comm.hosts import Host
from shoal.errors import ShoalError
from shoal.system.limits import check_segment_size

LIMITS = _native.Limits()
MESSAGES = (_native.Kind.SEND, _native.Kind.RECV)


class Transport(Protocol):
    """Its calls raise `_native.Broken` once a rank has failed, and `failure` then says why."""

    def run(self, call: _native.Call, /) -> None:
        """Runs a collective, and returns when it has finished."""

    def start(self, call: _native.Call, /) -> None:
        """Starts a collective or a message, without waiting for any peer."""

    def wait(self, call: _native.Call, seconds: float, /) -> bool:
        """Returns False if `seconds` pass first. The call then continues."""

    @property
    def is_busy(self) -> bool:
        """Whether some call is unfinished."""

    def failure(self) -> ShoalError: ...

    def close(self) -> None:
        """Finishes the collectives that were started, drops unfinished messages, and leaves."""


def connect(host: Host, timeout: float) -> _native.Communicator:
    """Connects the ranks of a host through a new shared-memory segment."""
    ranks = host.members
    check_segment_size(size := _native.Communicator.segment_size(len(ranks), LIMITS))
    native = _native.Communicator(host.new_segment(size), host.local_rank, ranks, LIMITS)
    try:
        native.connect(timeout)
    except _native.Broken:
        raise diagnosis.explain(diagnosis.read_statuses(native, ranks)) from None
    return native


class SingleHostTransport:
    def __init__(self, native: _native.Communicator, host: Host) -> None:
        self._native, self._ranks = native, host.members
        self.run, self.start, self.wait = native.run, native.start, native.wait

    @property
    def is_busy(self) -> bool:
        return self._native.busy

    def failure(self) -> ShoalError:
        return diagnosis.explain(diagnosis.read_statuses(self._native, self._ranks))

    def close(self) -> None:
        self._native.close()
