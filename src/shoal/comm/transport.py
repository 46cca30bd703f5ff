"""What carries a process group's calls on CPU tensors: shared memory, and a network if need be."""

from collections.abc import Callable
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

    @property
    def run(self) -> Callable[[_native.Call], None]:
        """Makes a collective, and returns when it has finished."""

    @property
    def start(self) -> Callable[[_native.Call], None]:
        """Begins a collective or a message, without waiting for any peer."""

    @property
    def wait(self) -> Callable[[_native.Call, float], bool]:
        """False if so many seconds pass first. The call then goes on."""

    @property
    def is_busy(self) -> bool:
        """Whether some call is unfinished."""

    def failure(self) -> ShoalError: ...

    def close(self) -> None:
        """Finishes the collectives that were started, drops unfinished messages, and leaves."""


def connect(host: Host, timeout: float) -> _native.Communicator:
    """Seats the ranks of a host in a new segment."""
    names = [host.names[rank] for rank in host.ranks]
    check_segment_size(size := _native.Communicator.segment_size(len(names), LIMITS))
    native = _native.Communicator(host.new_segment(size), host.local_rank, names, LIMITS)
    try:
        native.connect(timeout)
    except _native.Broken:
        raise diagnosis.explain(diagnosis.read_statuses(native, names)) from None
    return native


class OneHost:
    def __init__(self, native: _native.Communicator, host: Host) -> None:
        self._native, self._names = native, host.names
        self.run, self.start, self.wait = native.run, native.start, native.wait

    @property
    def is_busy(self) -> bool:
        return self._native.busy

    def failure(self) -> ShoalError:
        return diagnosis.explain(diagnosis.read_statuses(self._native, self._names))

    def close(self) -> None:
        self._native.close()
