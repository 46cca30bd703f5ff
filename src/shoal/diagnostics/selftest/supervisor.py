"""One rank of the self-test. It runs the checks in a worker process, which it can restart."""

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
from dataclasses import astuple, replace
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from shoal._utils.formatting import describe_by_rank
from shoal.diagnostics.selftest.checks import CHECKS, TIMEOUT, Check, Context, Skip, choose_device
from shoal.diagnostics.selftest.report import CheckResult, Report, RunResult, check_host
from shoal.errors import RankFailure, describe_error
from shoal.system.platform import die_with_parent

ATTEMPTS = 3
TIME_LIMIT = 2 * TIMEOUT  # Seconds for one run of a check.
_GRACE = 3  # Seconds for a worker to end by itself once another rank's has failed.


class _Supervisor:
    def __init__(self, checks: Mapping[str, Check], output: Path) -> None:
        self._checks, self._gathers = checks, 0
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timedelta(minutes=5)))
        self._store = dist.PrefixStore("selftest", store)
        self.scratch = output / self.all_gather(f".scratch-{uuid.uuid4().hex[:8]}")[0]
        self._worker: tuple[Any, Connection] | None = None

    def all_gather(self, value: Any) -> list[Any]:
        """Uses only the launcher's store, since Shoal's own communication is under test."""
        self._gathers += 1
        self._store.set(f"{self._gathers}/{self.rank}", json.dumps(value))
        keys = [f"{self._gathers}/{rank}" for rank in range(self.size)]
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def combine(self, own: RunResult) -> RunResult:
        """Merges all ranks' results. Aborted ranks are listed only if no other has failed."""
        results = [RunResult(*each) for each in self.all_gather(astuple(own))]
        seconds = max(each.seconds for each in results)
        for outcome in ("failed", "aborted"):
            details = {rank: r.detail for rank, r in enumerate(results) if r.outcome == outcome}
            if details:
                text = describe_by_rank(details).replace("  rank", "rank")
                return RunResult("failed", text, seconds)
        return replace(next((r for r in results if r.detail), results[0]), seconds=seconds)

    def run(self, name: str) -> CheckResult:
        attempts = []
        for _ in range(ATTEMPTS):
            started, own = time.perf_counter(), self._run_in_worker(name)
            attempts.append(self.combine(replace(own, seconds=time.perf_counter() - started)))
            if attempts[-1].outcome != "failed":
                break
            self.stop_worker(0)
        return CheckResult(name, attempts)

    def stop_worker(self, grace: float) -> None:
        if self._worker:
            (process, pipe), self._worker = self._worker, None
            pipe.close()
            process.join(grace)
            process.kill()
            process.join()

    def close(self) -> None:
        """Rank 0 returns last, since its launcher hosts the store."""
        self.all_gather(None)
        self._store.set(f"left/{self.rank}", "")
        if self.rank == 0:
            self._store.wait([f"left/{rank}" for rank in range(self.size)])

    def _run_in_worker(self, name: str) -> RunResult:
        if not self._worker:
            context = multiprocessing.get_context("fork")
            ours, theirs = context.Pipe()
            process = context.Process(target=self._worker_main, args=(theirs, ours))
            process.start()
            theirs.close()
            self._worker = process, ours
        (process, pipe), failure_key = self._worker, f"{self._gathers}/failure"
        deadline = time.monotonic() + TIME_LIMIT
        result = RunResult("failed", f"It did not end within {TIME_LIMIT:g} s.")
        try:
            pipe.send((name, self._gathers))
            while not pipe.poll(0.1) and time.monotonic() < deadline:
                if deadline > time.monotonic() + _GRACE and self._store.check([failure_key]):
                    deadline = time.monotonic() + _GRACE
                    result = RunResult("aborted", "It was stopped, since another rank had failed.")
            result = pipe.recv() if pipe.poll() else result
        except (EOFError, OSError):
            process.join(_GRACE)
            code = process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            result = RunResult("failed", f"Its process ended: {cause}.")
        if result.outcome in ("failed", "aborted"):
            self._store.set(failure_key, "")
        return result

    def _worker_main(self, pipe: Connection, parent_end: Connection) -> NoReturn:
        die_with_parent()
        parent_end.close()
        try:
            while True:
                pipe.send(self._run_check(*pipe.recv()))
        except EOFError:
            if dist.is_initialized():
                dist.destroy_process_group()
        finally:
            os._exit(0)

    def _run_check(self, name: str, number: int) -> RunResult:
        try:
            context = Context(self.rank, self.size, choose_device(), self.scratch / str(number))
            if not dist.is_initialized():
                limit, address = timedelta(seconds=TIMEOUT), os.environ["MASTER_ADDR"]
                own = dist.TCPStore(address, int(os.environ["MASTER_PORT"]), timeout=limit)
                store = dist.PrefixStore(f"selftest/worker {number}", own)
                dist.init_process_group(
                    "shoal", store=store, rank=self.rank, world_size=self.size, timeout=limit
                )
            return RunResult("passed", self._checks[name](context) or "")
        except Skip as reason:
            return RunResult("skipped", str(reason))
        except RankFailure as error:
            return RunResult("aborted", describe_error(error))
        except Exception as error:
            return RunResult("failed", describe_error(error))


def main(output: Path, checks: Mapping[str, Check] = CHECKS) -> int:
    # Optimizers import it, which each new worker would otherwise wait for again.
    importlib.import_module("torch._dynamo")
    supervisor = _Supervisor(checks, output)
    names = supervisor.all_gather(socket.gethostname())
    is_leader = names.index(socket.gethostname()) == supervisor.rank
    host, own = check_host() if is_leader else (None, RunResult("passed"))
    hosts = list(filter(None, supervisor.all_gather(host)))
    try:
        environment = CheckResult("environment", [supervisor.combine(own)])
        report = Report([environment, *map(supervisor.run, checks)], hosts, supervisor.size)
    finally:
        supervisor.stop_worker(_GRACE)
        shutil.rmtree(supervisor.scratch, ignore_errors=True)
    if supervisor.rank == 0:
        report.publish(output)
    supervisor.close()
    return int(report.has_failed)


if __name__ == "__main__":
    sys.exit("The self-test has failed." if main(Path(sys.argv[1])) else 0)
