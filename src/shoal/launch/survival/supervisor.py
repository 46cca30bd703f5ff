"""A launcher's decisions under `--survive`. After each event, it takes all of them afresh."""

import asyncio
import os
import secrets
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from subprocess import Popen
from typing import Any

from shoal._utils.formatting import describe_count
from shoal._utils.logs import log
from shoal.errors import ConfigError
from shoal.launch.outcome import Outcome, explain_failure, explain_stop, name_signal
from shoal.launch.rendezvous import JOIN_TIMEOUT, Rendezvous
from shoal.launch.survival.peers import Peers
from shoal.launch.survival.ranks import Exit, Rank, Ranks
from shoal.launch.survival.views import Cluster, HostStatus, RankStatus, State
from shoal.system import interfaces, platform
from shoal.system.membership import View, describe_suspect

HEALTHY_SECONDS = 600.0  # A rank that has lived so long has all its tries again.
STOP_SECONDS = 600.0  # After a signal, to hand over or to save.
_GRACE_SECONDS, _PATIENCE_SECONDS, _TICK_SECONDS = 3.0, 10.0, 0.25
_INTERRUPTED = 128 + signal.SIGINT
_MEMBERS = State.RUNNING, State.WAITING


class Supervisor:
    def __init__(
        self,
        rendezvous: Rendezvous,
        folder: Path,
        processes: dict[int, Popen[Any]],
        restart: Callable[[int], Popen[Any]],
    ) -> None:
        self._job, self._slots, self._event = rendezvous, list(processes), asyncio.Event()
        self._own = own = HostStatus(secrets.token_hex(6), socket.gethostname(), [])
        self._peers = Peers(rendezvous, own, self._event.set)
        self._ranks = Ranks(own.id, folder, processes, restart, self._event.set)
        self._deaths = Counter[int]()  # In a row, by slot.
        self._idle: set[int] = set()  # The slots that only a restart of the job fills again.
        self._finished: dict[str, RankStatus] = {}
        self._view: View | None = None  # The one whose store is open.
        self._port = 0
        self._failure = Outcome(1, "No rank is left.")  # Of the latest that was lost.
        self._signal: signal.Signals | None = None
        self._keepers: list[int] = []
        self._since: dict[str, float] = {}  # When each condition that has a time limit began.
        self._logged: set[str] = set()

    async def run(self, listener: socket.socket, signals: list[int]) -> Outcome:
        """`signals` are those that have come while the ranks were starting."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, self._event.set)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                loop.add_signal_handler(number, self._on_signal, number)
        for each in signals:
            self._on_signal(signal.Signals(each))
        await self._peers.start()
        server = await self._ranks.serve(listener)
        try:
            while not (outcome := await self._decide()):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._event.wait(), _TICK_SECONDS)
                self._event.clear()
            return outcome
        finally:
            for rank in self._ranks.live.values():
                rank.kill("")
            server.close()
            await self._peers.close()

    async def _decide(self) -> Outcome | None:
        own = self._own
        for each in self._ranks.reap():
            self._note_exit(each)
        self._peers.refresh()
        while True:
            own.ranks = {each.name: each.status for _, each in sorted(self._ranks.live.items())}
            own.ranks |= self._finished
            before, cluster = own.latest, Cluster(own, self._peers.statuses)
            if outcome := self._find_outcome(cluster):
                return outcome
            if not (self._is_ending or self._keepers):
                self._fill_slots(cluster)
                if len(own.ranks) == len(self._ranks.live) + len(self._finished):
                    cluster.propose(self._job.hosts)
            if own.latest == before:
                break
        await self._direct_ranks(cluster)
        self._peers.publish()
        return None

    @property
    def _is_ending(self) -> bool:
        statuses = (self._own, *self._peers.statuses.values())
        return any(each.outcome or each.is_interrupted for each in statuses)

    def _note_exit(self, exit: Exit) -> None:
        rank, own, said = exit.rank, self._own, exit.rank.said
        view, report = own.installed, exit.report
        is_member = rank.status.state in _MEMBERS
        number = view.members.index(rank.name) if view and rank.name in view.members else rank.slot
        failure = explain_failure({number: exit.code}, {number: report} if report else {})
        has_raised = report and not report.is_secondary
        self._keepers += filter(None, [said.get("keeper")])
        if exit.was_in_call and view and rank.name == view.members[0]:
            own.lost_in_call = rank.name
        if "stop" in said:
            own.outcome = own.outcome or said["stop"]
        elif is_member and own.is_interrupted and exit.code:
            own.outcome = own.outcome or [_INTERRUPTED, f"The job was interrupted on {own.name}."]
        elif is_member and has_raised and exit.code:
            own.outcome = own.outcome or [failure.exit_code, failure.explanation]
            self._failure = failure
        elif is_member and not exit.code and "restart" not in said:
            rank.status.state, self._finished[rank.name] = State.FINISHED, rank.status
            own.losses[rank.name] = ["has exited.", ""]
            self._idle.add(rank.slot)
        elif "restart" in said:
            self._failure = Outcome(1, said["restart"])
            own.losses[rank.name] = ["has asked for a restart.", ""]
        elif "refused" in said:
            log.warning(said["refused"])
            own.losses[rank.name] = ["was turned away.", ""]
            self._failure = Outcome(1, "No rank of this host could join the job.")
            self._idle.add(rank.slot)
        elif "left" in said or rank.why_killed == "" or self._signal:
            own.losses[rank.name] = ["has left.", ""]
        elif has_raised or not exit.code:
            cause = failure.explanation if exit.code else "Its script has ended."
            log.warning(f"A rank could not join the job. {cause}")
            self._failure = Outcome(1, "No rank of this host could join the job.")
            self._idle.add(rank.slot)
        else:
            how = rank.why_killed or _describe_end(exit)
            own.losses[rank.name], self._failure = [how, exit.place], failure
            self._count_death(rank)

    def _count_death(self, rank: Rank) -> None:
        was_healthy = time.monotonic() - rank.started_at > HEALTHY_SECONDS
        self._deaths[rank.slot] = deaths = 1 if was_healthy else self._deaths[rank.slot] + 1
        if deaths > self._job.restarts:
            self._idle.add(rank.slot)
            log.warning(
                f"Local rank {rank.slot} of {self._own.name} is given up, as it was lost "
                f"{describe_count(deaths, 'time')} in a row (--max-restarts {self._job.restarts})."
            )

    def _find_outcome(self, cluster: Cluster) -> Outcome | None:
        """It is None for as long as this launcher has anything to do."""
        own, ranks, view = self._own, self._ranks.live.values(), self._own.installed
        self._keepers = [pid for pid in self._keepers if platform.start_time(str(pid))]
        has_members = any(each.status.state in _MEMBERS for each in ranks)
        if view and not (cluster.members or cluster.has_succeeded) and cluster.has_quorum:
            own.outcome = own.outcome or self._explain_why_not_restart(cluster, view)
        own.outcome = next(filter(None, (each.outcome for each in cluster.hosts.values())), None)
        if self._keepers:
            return None
        is_cut_off = self._lasts("cut off", not cluster.has_quorum, _GRACE_SECONDS)
        may_hand_over = has_members and not is_cut_off
        if self._signal and (not may_hand_over or self._lasts("signal", True, STOP_SECONDS)):
            stop = explain_stop(self._signal, {})
            cause = own.outcome[1] if own.outcome and own.outcome[0] != _INTERRUPTED else ""
            if own.is_interrupted and not own.outcome:
                own.outcome = [stop.exit_code, stop.explanation]
            return Outcome(stop.exit_code, f"{cause}\n{stop.explanation}".strip())
        if own.outcome and (not has_members or self._lasts("end", True, _GRACE_SECONDS)):
            return Outcome(own.outcome[0], own.outcome[1], self._failure.is_out_of_memory)
        if cluster.has_succeeded:
            return Outcome(0)
        if cluster.members and not (ranks or self._finished) and self._idle == set(self._slots):
            return self._failure
        if self._peers.error and not self._peers.statuses:
            raise self._peers.error
        self._check_hosts(cluster)
        return None

    def _explain_why_not_restart(self, cluster: Cluster, view: View) -> list[Any] | None:
        for place, count in cluster.count_suspects().items():
            if count > 1 and any(place == each for _, each in cluster.list_losses(())):
                return [1, f"{self._failure.explanation}\n{describe_suspect(place, count)}"]
        if view.restarts >= self._job.restarts or self._is_ending:
            used = f"It has had the {describe_count(view.restarts, 'restart')} of --max-restarts."
            return [self._failure.exit_code, f"{self._failure.explanation}\nThe job ends. {used}"]
        return None

    def _check_hosts(self, cluster: Cluster) -> None:
        job, count = self._job, len(cluster.reachable)
        if self._own.installed:
            is_short = not cluster.has_quorum
            lack = "This host reaches too few of the others to be sure that they have not gone on"
        else:
            is_short = count < job.hosts
            lack = f"{job.hosts - count} of the {job.hosts} hosts have not joined {job.address}"
        if self._lasts("short", is_short, _PATIENCE_SECONDS if not self._own.installed else 0):
            self._log_once(f"{lack}. Waiting.")
        if self._lasts("short", is_short, JOIN_TIMEOUT):
            raise ConfigError(f"{lack}, after {JOIN_TIMEOUT} s. Start the same command on each.")

    def _fill_slots(self, cluster: Cluster) -> None:
        if self._own.installed and not cluster.members and cluster.has_quorum:
            self._finished.clear()
            self._idle.clear()
            for rank in self._ranks.live.values():
                if rank.status.state is State.JOINING:  # It has not loaded the checkpoint.
                    rank.kill("")
        for slot in () if self._signal else set(self._slots) - self._idle - set(self._ranks.live):
            self._ranks.start(slot)
            self._event.set()

    async def _direct_ranks(self, cluster: Cluster) -> None:
        own, view = self._own, self._own.installed
        if not view:
            return
        if view != self._view:
            self._view, self._port = view, await self._peers.forward_store(view.hosts[0])
            own.losses = {name: each for name, each in own.losses.items() if name in view.members}
            if view.is_start and view.restarts:
                count = f"{view.restarts} of {self._job.restarts}"
                log.warning(f"{self._failure.explanation}\nshoal: Restarting ({count}).")
        if is_dissolved := own.dissolved == view.number:
            self._peers.drop_store()
        waits = [each.wait for each in cluster.members.values() if each.state is State.WAITING]
        limit = min((wait.timeout for wait in waits), default=0)
        is_overdue = self._lasts("change", bool(waits), limit)
        late = {name for wait in waits for name in wait.late}
        for rank in list(self._ranks.live.values()):
            status = rank.status
            if rank.name not in view.members:
                self._direct_outsider(rank, cluster, view)
            elif status.state is State.RUNNING:
                if rank.name in late or is_overdue:
                    rank.kill("did not arrive within Config(timeout=...).")
                elif (is_dissolved or status.view < view.number) and "has_state" not in rank.said:
                    rank.kill("")
                elif is_dissolved or status.view < view.number:
                    rank.tell("dissolve", status.view)
            elif status.state is State.WAITING and 0 <= status.wait.calls < cluster.most_calls:
                status.state = State.RUNNING
                rank.send(proceed=True)
            elif rank.link and status.view < view.number:
                status.state, status.view, status.request = State.RUNNING, view.number, None
                variables = self._variables(view.members.index(rank.name), view.size, view)
                rank.send(view=asdict(view), port=self._port, variables=variables)
                if is_dissolved:
                    self._event.set()
        self._relay_requests(cluster, view)

    def _direct_outsider(self, rank: Rank, cluster: Cluster, view: View) -> None:
        if rank.status.state in _MEMBERS:  # The others have gone on without it.
            rank.kill("")
        elif rank.status.state is State.NEW and rank.link and cluster.members:
            rank.status.state, size = State.JOINING, max(view.size, 1)
            rank.send(variables=self._variables(size, size + 1, view))

    def _relay_requests(self, cluster: Cluster, view: View) -> None:
        """Between the ranks that want to join and rank 0, which answers at the edge of a step."""
        own, hosts = self._own, cluster.reachable.values()
        requests = {
            name: each.request | {"host": host.name}
            for host in hosts
            for name, each in host.ranks.items()
            if each.request and each.state is State.JOINING
        }
        answers = {name: answer for host in hosts for name, answer in host.answers.items()}
        own.answers = {}
        for rank in self._ranks.live.values():
            if rank.name == view.members[0]:
                rank.tell("requests", requests)
                own.answers = rank.said.get("answers", {})
            answer, request = (answers | own.answers).get(rank.name), rank.status.request
            if answer and request and answer["request"] == request["number"]:
                rank.status.request = None
                rank.send(answer=answer)
        if own.answers.keys() - answers.keys():
            self._event.set()

    def _variables(self, rank: int, size: int, view: View) -> dict[str, str]:
        variables = {"RANK": str(rank), "WORLD_SIZE": str(size)}
        if self._job.hosts == 1:
            return variables | interfaces.loopback_variables()
        interface = platform.interface_with(self._peers.address) or platform.LOOPBACK_INTERFACE
        return variables | {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", interface)}

    def _on_signal(self, number: signal.Signals) -> None:
        """Ctrl-C stops the job. The others only take this host out of it, if there are more."""
        is_interrupt = number in (signal.SIGINT, signal.SIGQUIT)
        is_urgent = is_interrupt and self._lasts("signal", bool(self._signal), _TICK_SECONDS)
        for rank in self._ranks.live.values():
            if is_urgent or "has_state" not in rank.said:
                rank.kill("")
            elif is_interrupt and not self._signal:
                platform.signal_group(rank.process.pid, number)
            elif not self._signal:
                rank.tell("leave", True)
                rank.process.terminate()
        self._signal = self._signal or number
        self._own.is_interrupted |= is_interrupt
        self._event.set()

    def _lasts(self, condition: str, holds: bool, seconds: float) -> bool:
        if not holds:
            self._since.pop(condition, None)
            return False
        return time.monotonic() - self._since.setdefault(condition, time.monotonic()) >= seconds

    def _log_once(self, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            log.warning(text)


def _describe_end(exit: Exit) -> str:
    if exit.report:
        return f"could not recover from this: {exit.report.summary}"
    if exit.code > 0:
        return f"exited with code {exit.code}."
    return f"was killed by {name_signal(-exit.code)}."
