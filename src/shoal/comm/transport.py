"""The *transport*, which executes a process group's calls on CPU tensors."""

from typing import Protocol

from shoal import _native
from shoal.comm import diagnosis
from shoal.comm.hosts import Host
from shoal.errors import ShoalError, describe_error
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


class HostTransport(_native.Communicator):
    """Connects the ranks of a host through a new shared-memory segment."""

    def __init__(self, host: Host, timeout: float) -> None:
        self.host, ranks = host, host.members
        check_segment_size(size := self.segment_size(len(ranks), LIMITS))
        super().__init__(host.new_segment(size), host.local_rank, ranks, LIMITS)
        try:
            self.connect(timeout)
        except _native.Broken:
            raise self.failure() from None

    def statuses(self) -> list[diagnosis.Status]:
        return diagnosis.read_statuses(self, self.host.members)

    def failure(self) -> ShoalError:
        return diagnosis.explain(self.statuses())

    def abort_with(self, error: BaseException) -> None:
        self.abort(describe_error(error).encode(errors="replace"))

    def give_up_on(self, awaited: list[int], cause: str) -> None:
        if not self.left:  # A rank that leaves closes its own connections.
            self.give_up(awaited, cause[:200])
