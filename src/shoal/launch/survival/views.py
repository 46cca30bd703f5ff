"""Who is in the job. It is plain logic, which each host applies to the statuses that it has heard.

Note [Views]
------------
A *view* lists the job's ranks, its *members*. A failure *dissolves* it. Once the members that are
left all wait, the most senior host in reach, the *leader*, proposes the next. That is *installed*
when all of its *voters* have accepted it.

The voters must be a quorum of the installed view's hosts, and of every later proposal that any of
them has accepted, as that may have been installed unseen. So two sides of a partition never both go
on. This is dynamic linear voting (Jajodia and Mutchler, 1990): a quorum is more than half, or half
with the most senior. A host does not count if its launcher is known to have ended.
"""

import enum
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from shoal._utils.formatting import describe_count
from shoal.system.membership import View, Wait, host_of

_SUSPECTS = 64  # The latest so many are remembered.


class State(enum.StrEnum):
    NEW = enum.auto()  # It has yet to run the script.
    JOINING = enum.auto()
    RUNNING = enum.auto()
    WAITING = enum.auto()  # For the next view.
    FINISHED = enum.auto()


@dataclass
class RankStatus:
    state: State = State.NEW
    view: int = -1  # The latest that it was given.
    wait: Wait = field(default_factory=Wait)
    request: dict[str, Any] | None = None  # To join.


@dataclass
class HostStatus:
    id: str
    name: str
    seniority: list[float]  # Among hosts that no view has ordered. The lowest comes first.
    serial: int = 0  # It grows with each change.
    sees: list[str] = field(default_factory=list)
    leader: str = ""
    contacts: dict[str, list[Any]] = field(default_factory=dict)  # The hosts' addresses and ports.
    ended: list[str] = field(default_factory=list)  # Hosts.
    installed: View | None = None
    accepted: list[View] = field(default_factory=list)  # Since that one, oldest first.
    dissolved: int = -1
    ranks: dict[str, RankStatus] = field(default_factory=dict)
    losses: dict[str, list[str]] = field(default_factory=dict)  # By member: how, and where it was.
    lost_in_call: str = ""  # The latest rank 0 that has ended in a call of the engine.
    answers: dict[str, dict[str, Any]] = field(default_factory=dict)  # Rank 0's, to requests.
    is_interrupted: bool = False
    outcome: list[Any] | None = None  # Of the whole job.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        ranks = {
            name: RankStatus(
                State(each["state"]), each["view"], Wait(**each["wait"]), each["request"]
            )
            for name, each in fields["ranks"].items()
        }
        installed = fields["installed"] and View(**fields["installed"])
        accepted = [View(**each) for each in fields["accepted"]]
        fields.update(ranks=ranks, installed=installed, accepted=accepted)
        return cls(**fields)

    @property
    def latest(self) -> View | None:
        return self.accepted[-1] if self.accepted else self.installed


class Cluster:
    """What one host knows of the job, at one moment. It writes its conclusions to its status."""

    def __init__(self, own: HostStatus, others: Mapping[str, HostStatus]) -> None:
        """`others` has the last status of each host that was ever heard."""
        self.own, self.hosts = own, {**others, own.id: own}
        self.reachable = {name: self.hosts[name] for name in (own.id, *own.sees)}
        own.ended = sorted({name for each in self.hosts.values() for name in each.ended})
        self._install()
        own.leader = self._by_seniority(self.reachable)[0]
        self._accept()
        if (view := own.installed) and self._is_broken(view):
            own.dissolved = view.number

    @property
    def members(self) -> dict[str, RankStatus]:
        """Those of the installed view that are alive and in reach, in its order."""
        ranks = {
            name: each for host in self.reachable.values() for name, each in host.ranks.items()
        }
        names = self.own.installed.members if self.own.installed else []
        return {n: ranks[n] for n in names if n in ranks and ranks[n].state is not State.FINISHED}

    @property
    def has_quorum(self) -> bool:
        """Whether the hosts in reach could go on."""
        return self._is_quorum(self.reachable, math.inf)

    @property
    def most_calls(self) -> int:
        """The most collective calls that any member has finished, as far as they have said."""
        view = self.own.installed
        return max((each.wait.calls for _, each in self._ever_heard(view)), default=0)

    @property
    def has_succeeded(self) -> bool:
        """Rank 0 must have finished, since scripts leave it to write their result."""
        view = self.own.installed
        first = view and dict(self._ever_heard(view)).get(view.members[0])
        return bool(first and first.state is State.FINISHED and not self.members)

    def count_suspects(self) -> Counter[str]:
        """How many ranks were lost in each micro-batch."""
        counts = Counter(self.own.installed.suspects if self.own.installed else {})
        counts.update(place for _, place in self.list_losses(self.members) if place)
        return Counter(dict(list(counts.items())[-_SUSPECTS:]))

    def list_losses(self, kept: Collection[str]) -> list[list[str]]:
        """For each member but those: what has become of it, and in which micro-batch."""
        view, losses = self.own.installed, []
        for rank, name in enumerate(view.members[: view.size] if view else ()):
            host = self.hosts.get(host_of(name))
            if name in kept or not host:
                continue
            how = "is gone" if host.id in self.own.ended else "does not answer"
            text, place = host.losses.get(name, (f"was on {host.name}, which {how}.", ""))
            losses.append([f"Rank {rank} {text}", place])
        return losses

    def propose(self, hosts: int) -> None:
        """On the leader, once it is time. The first view needs `hosts` hosts."""
        own, voters = self.own, self._find_voters()
        if own.leader != own.id or self._may_be_installed(voters):
            return
        if not self._is_quorum(voters, math.inf) or (not own.installed and len(voters) < hosts):
            return
        ranks = {name: each for host in voters for name, each in self.hosts[host].ranks.items()}
        left = {name: each for name, each in self.members.items() if name in ranks}
        is_untold = any(
            own.installed and each.view < own.installed.number for each in left.values()
        )
        if is_untold and own.installed and own.dissolved < own.installed.number:
            return
        if not (chosen := _choose_members(left, ranks) if left else _choose_first_members(ranks)):
            return
        (members, size), before = chosen, own.installed
        latest = (each.latest for each in self.hosts.values())
        view = View(
            number=1 + max((each.number for each in latest if each), default=-1),
            base=before.number if before else -1,
            run=before.run if before else own.id,
            voters=voters,
            members=members,
            size=size,
            is_start=not left,
            restarts=before.restarts + (not left) if before else 0,
            changes=self._describe_changes(left, members[:size]),
            lacks_output=bool(left) and self._lacks_output(left),
            suspects=dict(self.count_suspects()),
        )
        own.accepted.append(view)

    def _describe_changes(self, left: Mapping[str, RankStatus], staying: list[str]) -> list[str]:
        view, changes = self.own.installed, [text for text, _ in self.list_losses(left)]
        for rank, name in enumerate(view.members[: view.size] if view else ()):
            if name in left and name not in staying:
                why = "leaves" if left[name].wait.is_leaving else "lacks the rest of its replica"
                changes.append(f"Rank {rank} {why}.")
        if left and (count := len(set(staying) - set(left))):
            changes.append(f"The job gains {describe_count(count, 'rank')}.")
        return changes

    def _lacks_output(self, left: Collection[str]) -> bool:
        assert self.own.installed
        first = self.own.installed.members[0]
        return first not in (*left, *(each.lost_in_call for each in self.hosts.values()))

    def _install(self) -> None:
        own = self.own
        views = [each.installed for each in self.hosts.values() if each.installed]
        if (view := own.latest) and all(
            name in self.hosts and view in self.hosts[name].accepted for name in view.voters
        ):
            views.append(view)
        own.installed = latest = max(views, key=lambda each: each.number, default=None)
        own.accepted = [each for each in own.accepted if not latest or each.number > latest.number]

    def _accept(self) -> None:
        own = self.own
        view = self.hosts[own.leader].latest
        is_new = view and view.number > (own.latest.number if own.latest else -1)
        if view and is_new and view.voters[0] == own.leader and self._is_valid(view):
            own.accepted += [view] if own.id in view.voters else []

    def _is_valid(self, view: View) -> bool:
        base = self.own.installed.number if self.own.installed else -1
        return view.base == base and self._is_quorum(view.voters, view.number)

    def _may_be_installed(self, voters: Sequence[str]) -> bool:
        """Whether the leader's own proposal still has a chance."""
        if not self.own.accepted or (view := self.own.accepted[-1]).voters[0] != self.own.id:
            return False
        latest = (self.hosts[name].latest for name in view.voters)
        has_rival = any(each and each != view and each.number >= view.number for each in latest)
        return set(view.voters) <= set(voters) and not has_rival and self._is_valid(view)

    def _is_quorum(self, voters: Collection[str], before: float) -> bool:
        """Of the installed view, and of the proposals since that are numbered below `before`."""
        installed = self.own.installed
        first = installed.number if installed else -1
        views = [view for each in self.hosts.values() for view in each.accepted]
        views = [view for view in views if first < view.number < before]
        for view in filter(None, [installed, *views]):
            hosts = [name for name in view.hosts if name not in self.own.ended]
            lead = 2 * sum(name in voters for name in hosts) - len(hosts)
            if hosts and (lead < 0 or (lead == 0 and hosts[0] not in voters)):
                return False
        return True

    def _is_broken(self, view: View) -> bool:
        if any(each.base < view.number for each in self.own.accepted):
            return True  # That proposal assumes that no rank has trained in this view.
        heard = dict(self._ever_heard(view))
        for name in view.members:
            if not (rank := heard.get(name)):
                if host_of(name) in self.hosts:
                    return True
            elif rank.state is not State.FINISHED:
                waits = rank.state is State.WAITING and rank.view == view.number
                if (waits and not rank.wait.is_planned) or host_of(name) not in self.reachable:
                    return True
        # Only its own hosts count. One that is coming back may not reach all of them yet.
        hosts = (self.reachable[name] for name in view.hosts if name in self.reachable)
        return any(each.dissolved >= view.number for each in hosts)

    def _find_voters(self) -> list[str]:
        """Those that follow this host, and that all see one another."""
        voters = [self.own.id]
        for host in map(self.hosts.__getitem__, self._by_seniority(self.own.sees)):
            is_linked = all(v in host.sees and host.id in self.hosts[v].sees for v in voters)
            voters += [host.id] if host.leader == self.own.id and is_linked else []
        return voters

    def _by_seniority(self, names: Collection[str]) -> list[str]:
        order = self.own.installed.hosts if self.own.installed else []
        others = sorted(set(names) - set(order), key=lambda n: (self.hosts[n].seniority, n))
        return [name for name in order if name in names] + others

    def _ever_heard(self, view: View | None) -> Iterator[tuple[str, RankStatus]]:
        for name in view.members if view else ():
            if (host := self.hosts.get(host_of(name))) and name in host.ranks:
                yield name, host.ranks[name]


def _choose_first_members(ranks: Mapping[str, RankStatus]) -> tuple[list[str], int] | None:
    are_new = all(each.state is State.NEW for each in ranks.values())
    return (list(ranks), len(ranks)) if ranks and are_new else None


def _choose_members(
    left: Mapping[str, RankStatus], ranks: Mapping[str, RankStatus]
) -> tuple[list[str], int] | None:
    """Those that stay, by host and seniority, and then those that only hand over.

    Also returns the number of the former. It is None until all wait, and at the same call.
    """
    if any(each.state in (State.NEW, State.RUNNING) for each in left.values()):
        return None
    waits = {name: each.wait for name, each in left.items() if each.wait.calls >= 0}
    if len({wait.calls for wait in waits.values()}) > 1:
        return None
    first = next(iter(waits.values()), Wait())
    admitted = [name for name in first.admitted if name in ranks and name not in left]
    senior = [name for name, wait in waits.items() if not wait.is_leaving]
    staying = [*senior, *(name for name in left if name not in waits), *admitted] if senior else []
    staying = staying[: len(staying) // first.replica_size * first.replica_size]
    hosts = list(dict.fromkeys(map(host_of, staying)))
    staying.sort(key=lambda name: hosts.index(host_of(name)))
    return [*staying, *(name for name in left if name not in staying)], len(staying)
