"""The exceptions that Shoal raises, and the wording that their messages share."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class ShoalError(RuntimeError):
    """The base of Shoal's exceptions. Raised as it is for a call that cannot work as made."""

    is_from_peer = False  # Whether it repeats an error that another rank raised.


class ConfigError(ShoalError):
    """A setting, model, optimizer or input file that cannot be used."""


class MismatchError(ShoalError):
    """The ranks disagree on something that they must share."""


class CheckpointError(ShoalError):
    """A checkpoint that cannot be written, is damaged, or does not fit the engine."""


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
    """Some ranks died, raised or came too late. `ranks` lists them."""

    def __init__(
        self, message: str, ranks: Iterable[int] = (), faults: Iterable[RankFault] = ()
    ) -> None:
        super().__init__(message)
        self.ranks, self.faults = sorted(ranks), list(faults)


def pack_error(error: BaseException) -> list[Any]:
    """Its fields as plain values, for another rank."""
    if type(error).__module__ != __name__:
        return ["", describe_error(error), [], []]
    ranks, faults = (error.ranks, error.faults) if isinstance(error, RankFailure) else ([], [])
    return [type(error).__name__, str(error), ranks, faults]


def unpack_error(
    kind: str, message: str, ranks: Sequence[int], faults: Sequence[Sequence[Any]]
) -> ShoalError:
    """The error that `pack_error` packed. One that is not Shoal's becomes a `RankFailure`."""
    for each in (ShoalError, ConfigError, MismatchError, CheckpointError):
        if each.__name__ == kind:
            return each(message)
    return RankFailure(message, ranks, (RankFault(r, Cause(c), *rest) for r, c, *rest in faults))


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
