"""Collects the ranks' reports on rank 0, over plain sockets, since torch may be broken."""

import json
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

from shoal.diagnostics.doctor.report import MAX_REPORT_BYTES, Report, parse_report
from shoal.errors import ConfigError
from shoal.system import handshake, tunnel
from shoal.system.interfaces import LOOPBACK, is_loopback, listen
from shoal.system.schedulers import find_task, is_on_one_host
from shoal.system.secret import Secret, find_secret

TIMEOUT = 60.0
_PORTS = 8  # The launcher has the job's port, so rank 0 takes the first free one after it.


@dataclass(frozen=True)
class JobInfo:
    rank: int
    size: int
    host: str
    port: int

    @property
    def ports(self) -> range:
        first = self.port + 1 if self.port + _PORTS < 1 << 16 else self.port - _PORTS
        return range(first, first + _PORTS)

    @property
    def service(self) -> str:
        return f"doctor of {self.size} ranks from {self.port}"

    def find_secret(self) -> Secret:
        """On one host, the handshake only tells this job's port from those of other jobs."""
        return Secret(b"", "use") if is_loopback(self.host) else find_secret()


def find_job(environment: Mapping[str, str] = os.environ) -> JobInfo | None:
    """Returns None unless a launcher has started this process as one of several ranks."""
    prefix = "SHOAL_" * ("SHOAL_MASTER_ADDR" in environment)  # MASTER_ADDR is then a tunnel.
    numbers = [environment.get(name, "") for name in ("RANK", "WORLD_SIZE", f"{prefix}MASTER_PORT")]
    host = environment.get(f"{prefix}MASTER_ADDR")
    if host and all(re.fullmatch("[0-9]{1,6}", each) for each in numbers):
        rank, size, port = map(int, numbers)
        host = LOOPBACK if is_on_one_host(size, environment) else host
        return JobInfo(rank, size, host, port) if size > 1 else None
    task = find_task(environment)
    return JobInfo(task.rank, task.size, *task.rendezvous_address()) if task else None


@contextmanager
def collect_reports(job: JobInfo, own: Report) -> Iterator[dict[int, Report]]:
    """On rank 0, yields the reports that came in time. The senders wait until the block ends."""
    reports, deadline = {0: own}, time.monotonic() + TIMEOUT
    with ExitStack() as connections:
        secret, listener = job.find_secret(), connections.enter_context(listen(LOOPBACK, 0))
        proxy = tunnel.proxy(_listen(job), listener.getsockname()[1], job.service, secret)
        connections.enter_context(closing(proxy))
        while len(reports) < job.size and (remaining := deadline - time.monotonic()) > 0:
            listener.settimeout(remaining)
            with suppress(OSError, ValueError):
                peer = connections.enter_context(listener.accept()[0])
                peer.settimeout(min(remaining, 10))
                with peer.makefile("rb") as stream:
                    rank, _, text = stream.readline(MAX_REPORT_BYTES).partition(b" ")
                if 0 < int(rank) < job.size:
                    reports[int(rank)] = parse_report(text)
        yield dict(sorted(reports.items()))


def send_report(job: JobInfo, report: Report) -> None:
    """Returns once rank 0 has printed, since a launcher may stop the job when one rank exits."""
    secret, deadline = job.find_secret(), time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        secret_error = None
        for port in job.ports:
            try:
                with handshake.connect(job.host, port, job.service, secret, 2) as peer:
                    peer.settimeout(2 * TIMEOUT)
                    peer.sendall(f"{job.rank} {json.dumps(report.as_json())}\n".encode())
                    with suppress(ConnectionError):
                        peer.recv(1)
                    return
            except handshake.WrongSecret as error:
                secret_error = error  # Rank 0 may have found this port taken.
            except (OSError, handshake.OtherService):
                pass
        if secret_error:
            raise secret_error
        time.sleep(0.2)
    raise ConfigError(
        f"Rank {job.rank} could not reach rank 0 at {job.host}, ports {job.ports[0]} to "
        f"{job.ports[-1]}, in {TIMEOUT:g} s. Open them in the firewall, or run "
        "`shoal doctor --json` on each host and compare with --diff."
    )


def _listen(job: JobInfo) -> socket.socket:
    for port in job.ports:
        try:
            return listen(job.host, port)
        except OSError as error:
            reason = error.strerror
    raise ConfigError(f"Rank 0 cannot listen at {job.host}:{job.ports[0]} or after it: {reason}.")
