"""Builds the error that all ranks raise, from the status of each rank."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from shoal import _native
from shoal._native import Fault
from shoal._utils.formatting import describe_by_rank
from shoal.errors import Cause, MismatchError, RankFailure, RankFault, ShoalError
from shoal.system.membership import find_membership

_CALLS_SHOWN = 4
_TIMEOUT_SETTING = "the timeout of init_process_group() or new_group()"


@dataclass
class Status:
    """One rank of a process group. If its host does not answer, only `rank` is known."""

    rank: int  # In the whole job.
    fault: Fault = Fault.NONE
    pid: int = 0
    alive: bool = True
    left: bool = False
    reason: str = ""
    note: str = ""
    collectives: int | None = None  # How many it has started.
    recent: list[str] = field(default_factory=list)
    is_in_message: bool = False  # Whether its latest call is a send or a receive.
    awaited: list[int] | None = None  # The peers that it gave up on, or None in a collective.

    def as_fault(self) -> RankFault:
        cause = Cause.UNREACHABLE if self.fault is Fault.GAVE_UP else Cause[self.fault.name]
        return RankFault(self.rank, cause, self.pid, self.reason)


def read_statuses(
    native: _native.Communicator | _native.ControlGroup, ranks: list[int]
) -> list[Status]:
    return [Status(rank, **native.status(peer)) for peer, rank in enumerate(ranks)]


def describe_faults(faults: Iterable[RankFault], timeout_setting: str) -> str:
    """A sentence for each rank. `timeout_setting` says where the user sets the timeout."""
    lines = []
    for rank, cause, pid, detail in faults:
        what = {
            Cause.DIED: "died: it was killed, crashed or ran out of memory",
            Cause.EXITED: "exited while others waited for it. Every rank must make the same calls",
            Cause.LATE: f"did not arrive in time. If it is only slow, raise {timeout_setting}",
            Cause.RAISED: f"raised {detail.rstrip('.')}",
            Cause.UNREACHABLE: f"cannot be reached: {detail.rstrip('.')}",
        }[cause]
        lines.append(f"Rank {rank} (pid {pid}) {what}." if pid else f"Rank {rank} {what}.")
    return "\n".join(lines)


def explain(statuses: list[Status]) -> ShoalError:
    faulty = [status for status in statuses if status.fault is not Fault.NONE]
    if not faulty:
        # Under --survive, ranks give a group up without waiting to learn whose fault it is.
        kind = RankFailure if find_membership() else ShoalError
        return kind("This process group has been destroyed.")
    if any(status.fault is Fault.MISMATCHED for status in faulty):
        notes = {status.rank: status.note for status in statuses if status.note}
        table = describe_by_rank(notes)
        if len(set(notes.values())) < 2:
            table += "\nThey differ in the size or dtype of a tensor after the first."
        return MismatchError(
            f"The ranks are in calls that do not match:\n{table}\nEvery rank must make the same "
            "collectives in the same order, with sizes and dtypes that agree."
        )
    for status in faulty:
        if status.fault is Fault.UNMATCHED:
            return MismatchError(
                f"A message does not fit its receive:\n{status.reason}\nThe two need the same "
                "dtype and size. Messages with one tag arrive in the order they were sent."
            )

    faults = [status.as_fault() for status in faulty]
    lines = [describe_faults(faults, _TIMEOUT_SETTING)]
    if len(faulty) == 1 and len(faulty[0].recent) > 1:
        lines.append("Its latest calls, oldest first:")
        lines += [f"  {call}" for call in faulty[0].recent[-_CALLS_SHOWN:]]
    lines.append("The last call of each rank in this group:")
    lines.append(describe_by_rank({status.rank: _last_call(status) for status in statuses}))
    if any(s.fault is Fault.LATE and s.is_in_message for s in faulty):
        lines.append(
            "A late rank may still be in that call. Then the cause is the rank that it waits for, "
            "or a deadlock, if they wait for each other."
        )
    return RankFailure("\n".join(lines), [fault.rank for fault in faults], faults)


def _last_call(status: Status) -> str:
    if not status.recent:
        return "unknown" if status.collectives is None else "none yet"
    return f"{status.recent[-1]} [collectives so far: {status.collectives}]"
