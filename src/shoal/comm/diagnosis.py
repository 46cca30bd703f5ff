"""Turns what is known of each rank into the error that all ranks raise."""

import re
from dataclasses import dataclass, field

from shoal import _native
from shoal._native import Fault
from shoal.errors import MismatchError, RankFailure, ShoalError, describe_by_rank

_CALLS_SHOWN = 4
_PATIENCE = "the timeout of init_process_group() or new_group()"


@dataclass
class Status:
    """One rank of a process group. For a rank on a silent host, only `name` is known."""

    name: int
    fault: Fault = Fault.NONE
    pid: int = 0
    alive: bool = True
    left: bool = False
    reason: str = ""
    note: str = ""
    collectives: int | None = None  # How many it has begun.
    recent: list[str] = field(default_factory=list)


def read_statuses(native: _native.Communicator, names: list[int]) -> list[Status]:
    return [Status(name, *native.status(peer)) for peer, name in enumerate(names)]


def describe_fault(name: int, pid: int, fault: Fault, reason: str, patience: str) -> str:
    """A sentence on a rank that failed. `patience` says where the timeout is set."""
    what = {
        Fault.DIED: "died: it was killed, crashed or ran out of memory.",
        Fault.EXITED: "exited while others waited for it. Every rank must make the same calls.",
        Fault.LATE: f"did not arrive in time. If it is only slow, raise {patience}.",
        Fault.RAISED: f"raised {reason.rstrip('.')}.",
        Fault.GAVE_UP: f"cannot be reached: {reason.rstrip('.')}.",
    }[fault]
    return f"Rank {name} (pid {pid}) {what}" if pid else f"Rank {name} {what}"


def explain(statuses: list[Status]) -> ShoalError:
    faulty = [status for status in statuses if status.fault is not Fault.NONE]
    if not faulty:
        return ShoalError("This process group has been destroyed.")
    if any(status.fault is Fault.MISMATCHED for status in faulty):
        table = describe_by_rank({s.name: s.note for s in statuses if s.note})
        if "\n" not in table:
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

    lines = []
    for status in faulty:
        lines.append(
            describe_fault(status.name, status.pid, status.fault, status.reason, _PATIENCE)
        )
        if len(faulty) == 1 and len(status.recent) > 1:
            lines.append("Its latest calls, oldest first:")
            lines += [f"  {call}" for call in status.recent[-_CALLS_SHOWN:]]
    lines.append("The last call of each rank in this group:")
    lines.append(describe_by_rank({status.name: _last_call(status) for status in statuses}))
    if any(s.fault is Fault.LATE and _last_call(s).startswith(("send", "recv")) for s in faulty):
        lines.append(
            "A late rank may still be in that call. Then the cause is the rank that it waits for, "
            "or a deadlock, if they wait for each other."
        )
    return RankFailure("\n".join(lines), [status.name for status in faulty])


def causes_in(explanation: str, patience: str) -> str:
    """What `explain` said without the group's calls, for those who set its timeout elsewhere."""
    causes = re.split(r"\n(?:Its latest calls|The last call of each rank)", explanation)[0]
    return causes.replace(_PATIENCE, patience)


def _last_call(status: Status) -> str:
    if not status.recent:
        return "unknown" if status.collectives is None else "none yet"
    return f"{status.recent[-1]} [collectives so far: {status.collectives}]"
