"""One rank of the self-test. It outlives a worker that crashes or hangs, and starts another."""

import importlib
import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from shoal._utils.formatting import describe_by_rank
from shoal.diagnostics.selftest.checks import CHECKS, TIMEOUT, Check, Setting, Skip, choose_device
from shoal.diagnostics.selftest.report import Attempt, Result, has_failed, publish
from shoal.diagnostics.selftest.survey import survey_host
from shoal.errors import RankFailure, describe_error
from shoal.launch.rank_main import die_with_parent

ATTEMPTS = 3
LIMIT = 2 * TIMEOUT  # Seconds for one check.
_GRACE = 3  # For a worker to end by itself once another has failed.
_ECHO = "It was ended, as another rank had failed."


class _Supervisor:
    def __init__(self, checks: Mapping[str, Check], output: Path) -> None:
        self._checks, self._meetings = checks, 0
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timedelta(minutes=5)))
        self._store = dist.PrefixStore("selftest", store)
        self.scratch = output / self.gather(f".scratch-{uuid.uuid4().hex[:8]}")[0]
        self._worker: tuple[Any, Connection] | None = None

    def gather(self, value: Any) -> list[Any]:
        self._meetings += 1
        self._store.set(f"{self._meetings}/{self.rank}", json.dumps(value))
        keys = [f"{self._meetings}/{rank}" for rank in range(self.size)]
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def agree(self, ours: Attempt) -> Attempt:
        """The ranks' attempts as one, with the causes of a failure and not its echoes."""
        everyones = [Attempt(**each) for each in self.gather(asdict(ours))]
        seconds = max(each.seconds for each in everyones)
        failed = {
            rank: each.detail for rank, each in enumerate(everyones) if each.outcome == "failed"
        }
        if not failed:
            told = next((each for each in everyones if each.detail), everyones[0])
            return Attempt(told.outcome, told.detail, seconds)
        echoes = (_ECHO, RankFailure.__name__)
        causes = {rank: detail for rank, detail in failed.items() if not detail.startswith(echoes)}
        return Attempt(
            "failed", describe_by_rank(causes or failed).replace("  rank", "rank"), seconds
        )

    def run(self, name: str) -> Result:
        attempts: list[Attempt] = []
        while len(attempts) < ATTEMPTS and (not attempts or attempts[-1].outcome == "failed"):
            started = time.perf_counter()
            outcome, detail = self._attempt(name)
            attempts.append(self.agree(Attempt(outcome, detail, time.perf_counter() - started)))
            if attempts[-1].outcome == "failed":
                self.end_worker(0)
        return Result(name, attempts)

    def end_worker(self, patience: float) -> None:
        if self._worker:
            (process, pipe), self._worker = self._worker, None
            pipe.close()
            process.join(patience)
            process.kill()
            process.join()

    def leave(self) -> None:
        """Rank 0 goes last, as its launcher holds the store."""
        self.gather(None)
        self._store.set(f"left/{self.rank}", "")
        if self.rank == 0:
            self._store.wait([f"left/{rank}" for rank in range(self.size)])

    def _attempt(self, name: str) -> tuple[Any, str]:
        if not self._worker:
            context = multiprocessing.get_context("fork")
            ours, theirs = context.Pipe()
            process = context.Process(target=self._work, args=(theirs, ours))
            process.start()
            theirs.close()
            self._worker = process, ours
        (process, pipe), alarm = self._worker, f"{self._meetings}/alarm"
        deadline, why = time.monotonic() + LIMIT, f"It did not end within {LIMIT:g} s."
        try:
            pipe.send((name, self._meetings))
            while not pipe.poll(0.1) and time.monotonic() < deadline:
                if deadline > time.monotonic() + _GRACE and self._store.check([alarm]):
                    deadline, why = time.monotonic() + _GRACE, _ECHO
            outcome, detail = pipe.recv() if pipe.poll() else ("failed", why)
        except (EOFError, OSError):
            process.join(_GRACE)
            code = process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            outcome, detail = "failed", f"Its process ended: {cause}."
        if outcome == "failed":
            self._store.set(alarm, "")
        return outcome, detail

    def _work(self, pipe: Connection, parents_end: Connection) -> NoReturn:
        die_with_parent()
        parents_end.close()
        try:
            while True:
                name, number = pipe.recv()
                pipe.send(self._run_check(name, number))
        except EOFError:
            if dist.is_initialized():
                dist.destroy_process_group()
        finally:
            os._exit(0)

    def _run_check(self, name: str, number: int) -> tuple[str, str]:
        try:
            device = choose_device()
            if not dist.is_initialized():
                limit, address = timedelta(seconds=TIMEOUT), os.environ["MASTER_ADDR"]
                own = dist.TCPStore(address, int(os.environ["MASTER_PORT"]), timeout=limit)
                store = dist.PrefixStore(f"selftest/worker {number}", own)
                dist.init_process_group(
                    "shoal", store=store, rank=self.rank, world_size=self.size, timeout=limit
                )
            return "passed", self._checks[name](
                Setting(self.rank, self.size, device, self.scratch / str(number))
            ) or ""
        except Skip as reason:
            return "skipped", str(reason)
        except Exception as error:
            return "failed", describe_error(error)


def main(output: Path, checks: Mapping[str, Check] = CHECKS) -> int:
    importlib.import_module("torch._dynamo")  # Optimizers do, and each new worker would again.
    supervisor = _Supervisor(checks, output)
    names = supervisor.gather(socket.gethostname())
    is_first_here = names.index(socket.gethostname()) == supervisor.rank
    host, verdict = survey_host() if is_first_here else (None, Attempt("passed"))
    hosts = list(filter(None, supervisor.gather(host)))
    try:
        results = [Result("environment", [supervisor.agree(verdict)]), *map(supervisor.run, checks)]
    finally:
        supervisor.end_worker(_GRACE)
        shutil.rmtree(supervisor.scratch, ignore_errors=True)
    if supervisor.rank == 0:
        publish(results, hosts, supervisor.size, output)
    supervisor.leave()
    return int(has_failed(results))


if __name__ == "__main__":
    sys.exit("The self-test has failed." if main(Path(sys.argv[1])) else 0)
