"""The rendezvous: how the launchers of a job find one another.

All hosts run the same command. The one that can listen at the job's address is the *first host*. It
serves the store that torchrun's agents and then the ranks use. Other hosts need the job's secret.
Under `--survive` no host is special, and `survival/peers.py` links them.
"""

import errno
import os
import re
import uuid
from functools import partial

from shoal._utils.polling import wait_for
from shoal.comm import routes, stores
from shoal.comm.stores import JobStore
from shoal.errors import ConfigError
from shoal.system import interfaces
from shoal.system.interfaces import LOOPBACK, interface_towards
from shoal.system.schedulers import DEFAULT_PORT, find_task
from shoal.system.secret import find_secret

JOIN_TIMEOUT = 600  # Seconds for all hosts to join.
RESTARTS_TO_SURVIVE = 3


class Rendezvous:
    def __init__(
        self,
        hosts: int | None = None,
        address: str | None = None,
        restarts: int | None = None,
        min_hosts: int | None = None,
        survives: bool = False,
    ) -> None:
        """By default the job has one host, or one for each task of a scheduler."""
        self.task = task = find_task()
        self.hosts = hosts or (task.size if task else 1)
        self.restarts = RESTARTS_TO_SURVIVE * survives if restarts is None else restarts
        self.min_hosts, self.survives = min_hosts or 1, survives
        if min_hosts and survives:
            raise ConfigError("--survive goes on with any quorum of hosts. Leave --min-hosts out.")
        if min_hosts and not restarts:
            raise ConfigError("--min-hosts is for restarts. Give --max-restarts too.")
        if self.min_hosts > self.hosts:
            raise ConfigError(f"--min-hosts is {min_hosts}, and the job has only {self.hosts}.")
        if self.hosts == 1 and address:
            raise ConfigError("--rendezvous is for a job on several hosts. Give --hosts too.")
        if self.hosts == 1:
            self.task, (self.host, self.port) = None, (LOOPBACK, 0)
        elif address:
            self.host, self.port = _parse_address(address)
        elif task:
            self.host, self.port = task.rendezvous_address()
        else:
            raise ConfigError(
                f"--hosts {hosts} needs --rendezvous HOST[:PORT], the address of the first host. "
                "Run the same command on every host."
            )
        self.secret = find_secret() if address or self.host != LOOPBACK else None
        self._settings = f"{self.hosts} hosts" + f" and {restarts} restarts" * bool(restarts)
        self._store = None if survives else self._try_to_serve()
        self.is_first = self._store is not None or self.hosts == 1

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def variables(self) -> dict[str, str]:
        """Variables for the ranks, whose MASTER_ADDR and MASTER_PORT are always on loopback."""
        if self.survives:  # Each view brings its own.
            return {}
        variables = {"SHOAL_MASTER_ADDR": self.host, "SHOAL_MASTER_PORT": str(self.port)}
        if not self.secret:
            return variables | interfaces.loopback_variables()
        if interface := os.environ.get("GLOO_SOCKET_IFNAME", interface_towards(self.host)):
            variables["GLOO_SOCKET_IFNAME"] = interface
        return variables

    def connect(self) -> JobStore:
        """Waits for the first host, and returns its store."""
        is_served = partial(stores.is_served, self.host, self.port, self.secret)
        message = f"Waiting for {self.address}."
        if not self._store and not wait_for(is_served, JOIN_TIMEOUT, message):
            raise ConfigError(
                f"No job has answered at {self.address} for {JOIN_TIMEOUT} s. Start the same "
                "command on that host, and check that no firewall blocks the port."
            )
        store = self._store or self.open_store(self.port)
        if (theirs := store.client.get("shoal/settings").decode()) != self._settings:
            raise ConfigError(
                f"The job at {self.address} is for {theirs}, and this one is for {self._settings}. "
                "Run the same command on every host, or give this job another port."
            )
        if not self.is_first:
            routes.announce(store.client, self.host)
        return store

    def is_listening(self) -> bool:
        return interfaces.is_listening(self.host, self.port)

    def open_store(self, port: int) -> JobStore:
        return stores.connect(self.host, port, self.secret, JOIN_TIMEOUT)

    def serve_store(self, port: int = 0) -> JobStore:
        """Listens only on the job's address. Torch's own store listens on every interface."""
        return stores.serve(interfaces.listen(self.host, port), self.secret, JOIN_TIMEOUT)

    def _try_to_serve(self) -> JobStore | None:
        try:
            store = self.serve_store(self.port)
        except OSError as error:
            if error.errno in (errno.EADDRNOTAVAIL, errno.EADDRINUSE):
                return None
            raise ConfigError(f"Cannot listen at {self.address}: {error}") from None
        self.port = store.port
        store.client.set("shoal/settings", self._settings)
        store.client.set("shoal/run", uuid.uuid4().hex)
        return store


def _parse_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([^\s:/\[\]]+))(?::([0-9]{1,5}))?", address)
    if not match or not 0 < int(match[3] or DEFAULT_PORT) < 1 << 16:
        raise ConfigError(f"--rendezvous takes HOST or HOST:PORT, not {address!r}.")
    return match[1] or match[2], int(match[3] or DEFAULT_PORT)
