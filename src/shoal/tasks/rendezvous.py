"""How the launchers of a job find one another.

All run the same command. The one that can listen at the job's address is the first, and holds the
store in which torchrun's agents, and then the ranks, meet.
"""

import errno
import re
import socket
import time
import uuid
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from shoal.errors import ConfigError
from shoal.stack.interfaces import interface_towards, listen
from shoal.stack.schedulers import DEFAULT_PORT, find_task

PATIENCE = 600  # Seconds for all hosts to come.
_POLL_SECONDS = 0.1


class Rendezvous:
    def __init__(
        self,
        hosts: int | None = None,
        address: str | None = None,
        restarts: int = 0,
        min_hosts: int | None = None,
    ) -> None:
        """By default the job is on this host alone, or on each task of a scheduler."""
        self.task = task = find_task()
        self.hosts = hosts or (task.size if task else 1)
        self.restarts, self.min_hosts = restarts, min_hosts or 1
        if min_hosts and not restarts:
            raise ConfigError("--min-hosts is for restarts. Give --max-restarts too.")
        if self.min_hosts > self.hosts:
            raise ConfigError(f"--min-hosts is {min_hosts}, and the job has only {self.hosts}.")
        if self.hosts == 1 and address:
            raise ConfigError("--rendezvous is for a job on several hosts. Give --hosts too.")
        if self.hosts == 1:
            self.task, (self.host, self.port) = None, ("127.0.0.1", 0)
        elif address:
            self.host, self.port = _parse(address)
        elif task:
            self.host, self.port = task.meeting_point()
        else:
            raise ConfigError(
                f"--hosts {hosts} needs --rendezvous HOST[:PORT], the address of the first host. "
                "Run the same command on every host."
            )
        self._store = self._listen()
        self.is_first = self._store is not None

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def interface(self) -> str | None:
        return interface_towards(self.host)

    def connect(self, say: Callable[[str], None]) -> dist.TCPStore:
        """Waits for the first host, and returns its store."""
        if not self._store and not wait_for(self.is_listening, f"Waiting for {self.address}.", say):
            raise ConfigError(
                f"Nothing has listened at {self.address} for {PATIENCE} s. Start the same command "
                "on that host, and check that no firewall blocks the port."
            )
        store = self._store or self.open_store(self.port)
        if (agreed := store.get("shoal/terms").decode()) != self._terms:
            raise ConfigError(
                f"The job at {self.address} is for {agreed}, and this one is for {self._terms}. "
                "Run the same command on every host, or give this job another port."
            )
        return store

    def is_listening(self) -> bool:
        # The store's own attempts are deaf to Ctrl-C, and log every failure.
        try:
            socket.create_connection((self.host, self.port), timeout=5).close()
        except OSError:
            return False
        return True

    def open_store(self, port: int) -> dist.TCPStore:
        return dist.TCPStore(self.host, port, timeout=_limit())

    def serve_store(self, port: int = 0) -> dist.TCPStore:
        """On the job's address alone, where torch's own would listen on every interface."""
        listener = listen(self.host, port)
        port = listener.getsockname()[1]
        return dist.TCPStore(self.host, port, 1, True, _limit(), master_listen_fd=listener.detach())

    @property
    def _terms(self) -> str:
        return f"{self.hosts} hosts" + f" and {self.restarts} restarts" * bool(self.restarts)

    def _listen(self) -> dist.TCPStore | None:
        try:
            store = self.serve_store(self.port)
        except OSError as error:
            if error.errno in (errno.EADDRNOTAVAIL, errno.EADDRINUSE):
                return None
            raise ConfigError(f"Cannot listen at {self.address}: {error}") from None
        self.port = store.port
        store.set("shoal/terms", self._terms)
        store.set("shoal/run", uuid.uuid4().hex)
        return store


def lost(error: Exception) -> ConfigError:
    return ConfigError(
        "The hosts lost one another before the ranks began. See what the others printed. "
        f"({str(error).splitlines()[0]})"
    )


def _limit() -> timedelta:
    return timedelta(seconds=PATIENCE)


def _parse(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([^\s:/\[\]]+))(?::([0-9]{1,5}))?", address)
    if not match or not 0 < int(match[3] or DEFAULT_PORT) < 1 << 16:
        raise ConfigError(f"--rendezvous takes HOST or HOST:PORT, not {address!r}.")
    return match[1] or match[2], int(match[3] or DEFAULT_PORT)


def wait_for(
    condition: Callable[[], bool], news: str, say: Callable[[str], None], limit: float | None = None
) -> bool:
    start = time.monotonic()
    while not condition():
        if time.monotonic() - start > (limit or PATIENCE):
            return False
        if news and time.monotonic() - start > 10:
            say(news)
            news = ""
        time.sleep(_POLL_SECONDS)
    return True
