"""Torchrun's agent, changed to give ranks the time to report a failure, or to save."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.distributed.elastic.agent.server.api import (
    RunResult,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException

from shoal._utils.logs import log
from shoal.launch import rank_main
from shoal.launch.outcome import Outcome, explain_failure, explain_stop
from shoal.launch.rank_main import Report
from shoal.launch.rendezvous import Rendezvous, wait_for
from shoal.launch.restarts import Rounds

_GRACE_SECONDS = 3.0  # After a failure, for the other ranks to hear of it and clean up.
_STOP_SECONDS = 600.0  # After a signal, for a last save. Torchrun's 30 are too few.
_POLL_SECONDS = 0.05
_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}


class Agent(LocalElasticAgent):
    def __init__(self, ranks: int, folder: Path, rendezvous: Rendezvous) -> None:
        self._rounds = Rounds(rendezvous, log.warning)
        spec = WorkerSpec(
            role="shoal",
            local_world_size=ranks,
            rdzv_handler=self._rounds,
            entrypoint=sys.executable,
            args=("-P", "-m", rank_main.__name__, str(folder)),
            max_restarts=rendezvous.restarts,
            monitor_interval=_POLL_SECONDS,
        )
        super().__init__(spec, DefaultLogsSpecs(log_dir=str(folder / "logs")))
        self._folder = folder
        self.exit_codes: dict[int, int] = {}  # Of the ranks that ended by themselves.
        self._signals: list[int] = []  # Those that have asked the launcher to stop.
        self._is_interrupted = False  # By a Ctrl-C that this launcher did not get.

    def explain(self) -> Outcome:
        if self._is_interrupted:
            return explain_stop(signal.SIGINT, self.reports())
        return explain_failure(self.exit_codes, self.reports())

    def reports(self) -> dict[int, Report]:
        ranks = (worker.global_rank for worker in self.get_worker_group().workers)
        return {rank: report for rank in ranks if (report := Report.read(self._folder, rank))}

    def suspend(self, *_: object) -> None:
        """Passes on Ctrl-Z. The ranks are in sessions of their own, out of the terminal's reach."""
        self.signal_ranks(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        self.signal_ranks(signal.SIGCONT)

    def signal_ranks(self, number: signal.Signals) -> None:
        for worker in self.get_worker_group().workers:
            if worker.id is not None:
                with suppress(ProcessLookupError):
                    os.killpg(worker.id, number)

    def _invoke_run(self, *arguments: Any, **options: Any) -> RunResult:
        try:
            result: RunResult = super()._invoke_run(*arguments, **options)
        except SignalException as stop:
            self._stop_ranks(stop.sigval)
            raise
        return result

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        # Torchrun would end the others at once, before they could raise RankFailure.
        self._note_exits()
        # A rank that has raised may never exit, if one of its threads does not.
        has_failed = any(self.exit_codes.values()) or self.reports()
        if has_failed or (self._remaining_restarts and self._rounds.has_ended_elsewhere()):
            self._wait_for_ranks()
            ended_by_themselves = dict(self.exit_codes)
            self.signal_ranks(signal.SIGTERM)
            self.signal_ranks(signal.SIGCONT)
            self._wait_for_ranks()
            self.signal_ranks(signal.SIGKILL)
            self.exit_codes = ended_by_themselves
            # If the Ctrl-C was on the first host, that may have gone, and only the ranks can tell.
            if 128 + signal.SIGINT in self.exit_codes.values() or self._rounds.is_interrupted():
                self._is_interrupted, self._remaining_restarts = True, 0
            return RunResult(state=WorkerState.FAILED)
        if len(self.exit_codes) < len(worker_group.workers):
            return RunResult(state=worker_group.state)
        result: RunResult = super()._monitor_workers(worker_group)
        return result

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        super()._rendezvous(worker_group)
        assert worker_group.group_rank is not None and worker_group.group_world_size
        self._rounds.confirm(worker_group.group_rank, worker_group.group_world_size)
        # A spare has missed some.
        self._remaining_restarts = worker_group.spec.max_restarts - self._rounds.number

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        count = f"{self._rounds.number + 1} of {worker_group.spec.max_restarts}"
        log.warning(f"{self.explain().explanation}\nshoal: Restarting ({count}).")
        super()._restart_workers(worker_group)

    def _stop_workers(self, worker_group: WorkerGroup, *_: object, **__: object) -> None:
        super()._shutdown()
        for worker in worker_group.workers:
            worker.id = None  # Another process may get it.

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self.exit_codes = {}
        Report.clear(self._folder)
        pids: dict[int, Any] = super()._start_workers(worker_group)
        for number in (signal.SIGTERM, signal.SIGHUP, *_FROM_KEYBOARD):
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._on_signal)
        return pids

    def _on_signal(self, number: int, _: object) -> None:
        """Raises only once, where torchrun's handler would break off the wait for a last save."""
        self._signals.append(number)
        if len(self._signals) == 1:
            raise SignalException("The launcher was stopped.", signal.Signals(number))

    def _stop_ranks(self, number: signal.Signals) -> None:
        """Passes the signal on once, and waits for the ranks to end or for another Ctrl-C."""
        handlers = getattr(self._pcontext, "subprocess_handlers", {})
        ranks = [handler.proc for handler in handlers.values()]
        time.sleep(_POLL_SECONDS)  # Wrappers such as `timeout` deliver one signal twice.
        self._signals[:] = [number]
        if ranks and number in _FROM_KEYBOARD:  # A spare leaves without ending the job.
            self._rounds.interrupt()
        if number == signal.SIGTERM:
            for rank in ranks:  # Not their data workers, whose death would break off a save.
                rank.terminate()
        else:
            self.signal_ranks(number)  # With their children, as a terminal does.

        def is_over() -> bool:
            is_urgent = not _FROM_KEYBOARD.isdisjoint(self._signals[1:])
            return is_urgent or all(rank.poll() is not None for rank in ranks)

        news = "Waiting for the ranks to end. Ctrl-C stops them at once." * sys.stderr.isatty()
        wait_for(is_over, news, log.warning, _STOP_SECONDS)
        self.signal_ranks(signal.SIGKILL)

    def _exit_barrier(self) -> None:
        """Ranks need the store only to begin, so no host need wait for another to end."""

    def _wait_for_ranks(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        while len(self.exit_codes) < len(self.get_worker_group().workers):
            if time.monotonic() > deadline:
                return
            time.sleep(_POLL_SECONDS)
            self._note_exits()

    def _note_exits(self) -> None:
        for worker in self.get_worker_group().workers:
            if worker.global_rank not in self.exit_codes:
                # WNOWAIT leaves the process for torchrun to reap.
                ending = os.waitid(os.P_PID, worker.id, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                if ending:
                    sign = 1 if ending.si_code == os.CLD_EXITED else -1
                    self.exit_codes[worker.global_rank] = sign * ending.si_status
