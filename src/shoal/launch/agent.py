"""Torchrun's elastic agent, changed to give ranks time to report a failure or to save."""

import os
import signal
import sys
import time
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
from shoal._utils.polling import wait_for
from shoal.launch import rank_main
from shoal.launch.outcome import Outcome, explain_failure, explain_stop
from shoal.launch.rank_main import ErrorReport
from shoal.launch.rendezvous import Rendezvous
from shoal.launch.restarts import RestartHandler
from shoal.system import platform

_GRACE_SECONDS = 3.0  # After a failure, for the other ranks to detect it and clean up.
_STOP_SECONDS = 600.0  # After a signal, for a final checkpoint. Torchrun allows only 30.
_POLL_SECONDS = 0.05
_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}


class Agent(LocalElasticAgent):
    def __init__(self, ranks: int, folder: Path, rendezvous: Rendezvous) -> None:
        self._handler = RestartHandler(rendezvous)
        spec = WorkerSpec(
            role="shoal",
            local_world_size=ranks,
            rdzv_handler=self._handler,
            entrypoint=sys.executable,
            args=("-P", "-m", rank_main.__name__, str(folder)),
            max_restarts=rendezvous.restarts,
            monitor_interval=_POLL_SECONDS,
        )
        super().__init__(spec, DefaultLogsSpecs(log_dir=str(folder / "logs")))
        self._folder = folder
        self.exit_codes: dict[int, int] = {}  # By rank, if it exited without our signal.
        self._signals: list[int] = []  # The stop signals that the launcher has received.
        self._is_starting = False
        self._is_interrupted = False  # By a Ctrl-C that this launcher did not get.

    def explain(self) -> Outcome:
        if self._is_interrupted:
            return explain_stop(signal.SIGINT, self.reports())
        return explain_failure(self.exit_codes, self.reports())

    def reports(self) -> dict[int, ErrorReport]:
        ranks = (worker.global_rank for worker in self.get_worker_group().workers)
        return {rank: report for rank in ranks if (report := ErrorReport.read(self._folder, rank))}

    def suspend(self, *_: object) -> None:
        """Forwards Ctrl-Z. The ranks have their own sessions, so the terminal cannot send it."""
        self.signal_ranks(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        self.signal_ranks(signal.SIGCONT)

    def signal_ranks(self, number: signal.Signals) -> None:
        for worker in self.get_worker_group().workers:
            if worker.id is not None:
                platform.signal_group(worker.id, number)

    def _invoke_run(self, *arguments: Any, **options: Any) -> RunResult:
        try:
            result: RunResult = super()._invoke_run(*arguments, **options)
        except SignalException as stop:
            self._stop_ranks(stop.sigval)
            raise
        return result

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self._is_starting = False
        if self._signals:  # It arrived while the ranks were starting.
            raise SignalException("The launcher was stopped.", signal.Signals(self._signals[0]))
        # After a failure, torchrun would kill the other ranks before they could raise RankFailure.
        have_exited = self._poll_exits()
        # A rank that has raised may never exit, if one of its threads does not.
        has_failed = any(self.exit_codes.values()) or self.reports()
        if has_failed or (self._remaining_restarts and self._handler.has_ended_elsewhere()):
            wait_for(self._poll_exits, _GRACE_SECONDS)
            own_exit_codes = dict(self.exit_codes)
            self.signal_ranks(signal.SIGTERM)
            self.signal_ranks(signal.SIGCONT)
            wait_for(self._poll_exits, _GRACE_SECONDS)
            self.signal_ranks(signal.SIGKILL)
            self.exit_codes = own_exit_codes
            # A first host that got Ctrl-C may have exited, and then only exit codes show it.
            if 128 + signal.SIGINT in self.exit_codes.values() or self._handler.is_interrupted():
                self._is_interrupted, self._remaining_restarts = True, 0
            return RunResult(state=WorkerState.FAILED)
        if not have_exited:
            return RunResult(state=worker_group.state)
        result: RunResult = super()._monitor_workers(worker_group)
        return result

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        super()._rendezvous(worker_group)
        assert worker_group.group_rank is not None and worker_group.group_world_size
        self._handler.confirm(worker_group.group_rank, worker_group.group_world_size)
        # A spare has skipped some attempts.
        self._remaining_restarts = worker_group.spec.max_restarts - self._handler.attempt

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        count = f"{self._handler.attempt + 1} of {worker_group.spec.max_restarts}"
        log.warning(f"{self.explain().explanation}\nshoal: Restarting ({count}).")
        super()._restart_workers(worker_group)

    def _stop_workers(self, worker_group: WorkerGroup, *_: object, **__: object) -> None:
        super()._shutdown()
        for worker in worker_group.workers:
            worker.id = None  # The pid may be reused.

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self.exit_codes, self._is_starting = {}, True
        ErrorReport.clear(self._folder)
        os.environ[rank_main.TORCHRUN_SIGNALS] = ""  # Or torchrun would replace our handlers.
        for number in (signal.SIGTERM, *_FROM_KEYBOARD):
            signal.signal(number, self._on_signal)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # It is ignored under nohup.
            signal.signal(signal.SIGHUP, self._on_signal)
        pids: dict[int, Any] = super()._start_workers(worker_group)
        return pids

    def _on_signal(self, number: int, _: object) -> None:
        """Raises only for the first signal, so that a second cannot abort a final checkpoint.

        It does not raise while ranks are starting, as we cannot signal them without their pids.
        """
        self._signals.append(number)
        if len(self._signals) == 1 and not self._is_starting:
            raise SignalException("The launcher was stopped.", signal.Signals(number))

    def _stop_ranks(self, number: signal.Signals) -> None:
        """Forwards the signal once, and waits for the ranks to exit or for another Ctrl-C."""
        handlers = getattr(self._pcontext, "subprocess_handlers", {})
        ranks = [handler.proc for handler in handlers.values()]
        time.sleep(_POLL_SECONDS)  # Wrappers such as `timeout` deliver one signal twice.
        self._signals[:] = [number]
        if ranks and number in _FROM_KEYBOARD:  # A spare leaves without ending the job.
            self._handler.interrupt()
        if number == signal.SIGTERM:
            for rank in ranks:  # Not their data workers, whose death would abort a checkpoint.
                rank.terminate()
        else:
            self.signal_ranks(number)  # With their children, as a terminal does.

        def is_over() -> bool:
            is_urgent = not _FROM_KEYBOARD.isdisjoint(self._signals[1:])
            return is_urgent or all(rank.poll() is not None for rank in ranks)

        message = "Waiting for the ranks to end. Ctrl-C stops them at once." * sys.stderr.isatty()
        wait_for(is_over, _STOP_SECONDS, message)
        self.signal_ranks(signal.SIGKILL)

    def _exit_barrier(self) -> None:
        """Ranks need the store only to start, so a host can exit before the others."""

    def _poll_exits(self) -> bool:
        """Records new exit codes, and returns whether all ranks have exited."""
        handlers = getattr(self._pcontext, "subprocess_handlers", {})
        for worker in self.get_worker_group().workers:
            if worker.global_rank not in self.exit_codes:
                process = handlers[worker.local_rank].proc
                if (code := platform.exit_code(process)) is not None:
                    self.exit_codes[worker.global_rank] = code
        return len(self.exit_codes) == len(self.get_worker_group().workers)
