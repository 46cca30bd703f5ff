"""The exceptions that Shoal raises, and their serialization for other ranks."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class ShoalError(RuntimeError):
    """The base class of Shoal's exceptions.

    It is raised directly for a misuse of the API, such as calls in the wrong order.
    """

    is_from_peer = False  # Whether it is a copy of an error that another rank raised.


class ConfigError(ShoalError):
    """A setting, model, optimizer or input file cannot be used, or there is too little memory."""


class MismatchError(ShoalError):
    """The ranks differ in something that must be equal, such as their settings or their calls.

    The message lists each rank's value. If the ranks are in different calls, the job must end.
    """


class CheckpointError(ShoalError):
    """A checkpoint cannot be written, is damaged, or does not match the model or optimizer."""


class Cause(enum.StrEnum):
    DIED = enum.auto()
    EXITED = enum.auto()
    LATE = enum.auto()
    RAISED = enum.auto()
    UNREACHABLE = enum.auto()


class RankFault(NamedTuple):
    """How one rank failed."""

    rank: int
    cause: Cause
    pid: int = 0  # 0 if it is not known.
    detail: str = ""  # The error that it raised, or why it cannot be reached.


class RankFailure(ShoalError):
    """A rank died, raised an exception, exited early, missed the timeout or is unreachable.

    Attributes:
        ranks: The global ranks that failed, in ascending order.
        faults: A named tuple `(rank, cause, pid, detail)` for each rank whose cause is known, and
            across hosts for the first 32. `cause` is `"died"`, `"raised"`, `"exited"`,
            `"late"` or `"unreachable"`.
    """

    def __init__(
        self, message: str, ranks: Iterable[int] = (), faults: Iterable[RankFault] = ()
    ) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)
        self.faults = list(faults)


def pack_error(error: BaseException) -> list[Any]:
    """The error's fields as JSON values, to send to another rank."""
    if type(error).__module__ != __name__:
        return ["", describe_error(error), [], []]
    ranks, faults = (error.ranks, error.faults) if isinstance(error, RankFailure) else ([], [])
    return [type(error).__name__, str(error), ranks, faults]


def unpack_error(
    kind: str, message: str, ranks: Sequence[int], faults: Sequence[Sequence[Any]]
) -> ShoalError:
    """The inverse of `pack_error`. An error that is not Shoal's becomes a `RankFailure`."""
    for each in (ShoalError, ConfigError, MismatchError, CheckpointError):
        if each.__name__ == kind:
            return each(message)
    return RankFailure(message, ranks, (RankFault(r, Cause(c), *rest) for r, c, *rest in faults))


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
