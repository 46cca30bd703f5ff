"""Torchelastic's agent starts and ends this host's ranks, and the supervisor has them between."""

import asyncio
import socket
import sys
from pathlib import Path
from subprocess import Popen
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from shoal.launch.agent import Agent
from shoal.launch.outcome import Outcome
from shoal.launch.rendezvous import Rendezvous
from shoal.launch.survival.supervisor import Supervisor


class SurvivingAgent(Agent):
    def __init__(self, ranks: int, folder: Path, rendezvous: Rendezvous, address: str) -> None:
        """The ranks call at that Unix `address`."""
        # Torchelastic's own rendezvous would end with the first host, so it gets only this one.
        super().__init__(ranks, folder, Rendezvous(hosts=1))
        self._job, self._outcome = rendezvous, Outcome(1)
        self._listener = socket.create_server(address, family=socket.AF_UNIX, backlog=ranks)

    def explain(self) -> Outcome:
        return self._outcome

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        context: Any = self._pcontext
        handlers = context.subprocess_handlers

        def restart(slot: int) -> Popen[Any]:
            arguments = context.args[slot], context.envs[slot], None, None, slot, None
            handlers[slot] = SubprocessHandler(sys.executable, *arguments)
            process: Popen[Any] = handlers[slot].proc
            worker_group.workers[slot].id = process.pid
            return process

        async def supervise() -> Outcome:
            processes = {slot: handler.proc for slot, handler in handlers.items()}
            supervisor = Supervisor(self._job, self._folder, processes, restart)
            return await supervisor.run(self._listener, self._signals)

        self._outcome = asyncio.run(supervise())
        return RunResult(state=WorkerState.FAILED)  # So that `explain` is asked.

    def signal_ranks(self, number: Any) -> None:
        """Not those that have ended, whose pids may have been reused."""
        handlers = getattr(self._pcontext, "subprocess_handlers", {})
        for worker in self.get_worker_group().workers:
            if (
                worker.local_rank in handlers
                and handlers[worker.local_rank].proc.returncode is not None
            ):
                worker.id = None
        super().signal_ranks(number)
