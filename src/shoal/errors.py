"""The exceptions that Shoal raises, and the wording that their messages share."""

import enum
from collections.abc import Iterable, Mapping, Sequence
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


def describe_ranks(ranks: Iterable[int]) -> str:
    """Like "rank 2" or "ranks 0-3, 7"."""
    numbers = sorted(ranks)
    runs: list[list[int]] = []
    for rank in numbers:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(parts)}"


def describe_by_rank(values: Iterable[object] | Mapping[int, object]) -> str:
    """A table with a line for each distinct value, naming the ranks that have it."""
    holders: dict[str, list[int]] = {}
    for rank, value in values.items() if isinstance(values, Mapping) else enumerate(values):
        holders.setdefault(str(value), []).append(rank)
    return "\n".join(f"  {describe_ranks(ranks)}: {value}" for value, ranks in holders.items())


def describe_names(names: Iterable[str], most: int = 3) -> str:
    listed = [repr(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def describe_bytes(count: float) -> str:
    if count < 1e6:
        return f"{count / 1e3:,.1f} kB"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def describe_needs(needs: Mapping[str, int]) -> str:
    """`needs` are bytes by purpose."""
    parts = ", ".join(f"{name} {describe_bytes(size)}" for name, size in needs.items() if size)
    return f"It needs {describe_bytes(sum(needs.values()))} of memory before activations ({parts})"
