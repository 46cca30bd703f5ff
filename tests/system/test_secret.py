"""The secret of a job on several hosts: where it comes from, and whom it keeps out."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch.distributed as dist

from shoal import ConfigError
from shoal.comm import stores
from shoal.diagnostics.doctor import collector
from shoal.launch.rendezvous import Rendezvous
from shoal.system import handshake
from shoal.system.interfaces import listen
from shoal.system.secret import Secret, find_secret
from tests.support import groups, ranks, stacks, toys
from tests.support.commands import SHOAL, has_ended, on_hosts, printed, write
from tests.support.namespaces import FIRST
from tests.support.schedulers import mpirun, srun

OURS, THEIRS = Secret(b"the secret of this job", "ours"), Secret(b"that of another", "theirs")
WRONG = {"SHOAL_SECRET": "the secret of another job"}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SHOAL_SECRET")
    return tmp_path / ".shoal/secret"


def test_hosts_that_share_a_home_make_one_secret(file, monkeypatch):
    barrier, link = threading.Barrier(4, timeout=60), os.link
    monkeypatch.setattr(os, "link", lambda *paths: (barrier.wait(), link(*paths)))
    with ThreadPoolExecutor(4) as pool:
        (secret,) = set(pool.map(lambda _: find_secret(), range(4)))
    assert len(secret.key) == 64 and secret.key.decode() not in repr(secret)
    assert list(file.parent.iterdir()) == [file] and file.stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("SHOAL_SECRET", file.read_text())
    file.unlink()
    assert find_secret().key == secret.key and not file.exists()


@pytest.mark.parametrize(
    ("text", "mode", "words"),
    [
        ("x" * 64, 0o640, "chmod 600"),
        ("x" * 64, 0o602, "chmod 600"),
        ("\n", 0o600, "is empty.*Delete it"),
        ("hunter2", 0o600, "too short.*Delete it"),
        ("x" * 2000, 0o600, "too long.*Delete it"),
    ],
    ids=["readable", "writable", "empty", "short", "long"],
)
def test_a_bad_file_is_refused_and_left_alone(file, text, mode, words):
    file.parent.mkdir()
    file.write_text(text)
    file.chmod(mode)
    with pytest.raises(ConfigError, match=words) as refusal:
        Rendezvous(2, "127.0.0.1")
    assert str(file) in str(refusal.value) and text not in str(refusal.value)
    assert file.read_text() == text


def test_an_empty_variable_and_a_home_that_cannot_be_written(file, monkeypatch):
    file.parent.touch()
    with pytest.raises(ConfigError, match=r"cannot be read or made.*Set SHOAL_SECRET"):
        find_secret()
    monkeypatch.setenv("SHOAL_SECRET", "")
    with pytest.raises(ConfigError, match="SHOAL_SECRET is empty"):
        find_secret()


@pytest.fixture(scope="module")
def first():
    served = stores.serve(listen("127.0.0.1", 0), OURS, 60)
    with closing(served.tunnel):
        yield served


def dial(port):
    return socket.create_connection(("127.0.0.1", port), 60)


def read(peer, size=-1):
    data = b""
    with suppress(ConnectionResetError):
        while len(data) != size and (byte := peer.recv(1)):
            data += byte
    return data


def connect_to_mock(behave, port):
    """Connects to a server that is not the job's, but has the same port."""

    def serve():
        with listener.accept()[0] as peer:
            behave(peer)

    with listen("127.0.0.2", port) as listener, ThreadPoolExecutor() as pool:
        serving = pool.submit(serve)
        try:
            handshake.connect("127.0.0.2", port, "store", OURS).close()
        finally:
            serving.result()


def test_only_the_secret_opens_the_store(first):
    with dial(first.port), dial(first.port) as noisy:  # The first says nothing, and stays.
        noisy.sendall(bytes(range(256)))
        assert read(noisy)[64:].strip(b"\0") == b""
        with pytest.raises(ConfigError, match=r"has in theirs\. Copy ~/\.shoal/secret"):
            stores.is_served("127.0.0.1", first.port, THEIRS)
        with pytest.raises(dist.DistError):
            dist.TCPStore("127.0.0.1", first.port, timeout=timedelta(seconds=0.2)).set("a", "b")
        second = stores.connect("127.0.0.1", first.port, OURS, 60)
        second.client.set("large", large := os.urandom(1 << 20))
        assert second.client.get("large") == first.client.get("large") == large
    assert first.client.num_keys() == 2, "that, and the count of clients"


def test_a_proof_serves_once_and_in_one_direction(first):
    recorded = []

    def record(client):
        with dial(first.port) as server:
            steps = [(server, client, 64), (client, server, 64), (server, client, 32)]
            for source, target, size in steps:
                recorded.append(read(source, size))
                target.sendall(recorded[-1])

    connect_to_mock(record, first.port)
    challenge, response, proof = recorded
    assert OURS.key not in b"".join(recorded)
    with dial(first.port) as server:
        server.sendall(response)
        assert read(server)[64:] == bytes(32)
    for answer in (lambda theirs: proof, lambda theirs: theirs[32:]):

        def pretend(client, answer=answer):
            client.sendall(challenge)
            client.sendall(answer(read(client, 64)))

        with pytest.raises(handshake.WrongSecret):
            connect_to_mock(pretend, first.port)


def test_a_proof_is_not_given_for_another_job(first):
    def pass_on(client):
        with dial(first.port) as server:
            client.sendall(read(server, 64))
        assert read(client) == b""

    with pytest.raises(ConfigError, match="Another program listens"):
        connect_to_mock(pass_on, first.port + 1)


def listeners():
    """Those of this process and its children."""
    family = [psutil.Process(), *psutil.Process().children()]
    sockets = [each for process in family for each in process.net_connections()]
    return {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}


def start_without_launcher(host, variables):
    groups.enter(host)
    for name in (*by_hand(0, 0, ""), "GLOO_SOCKET_IFNAME", "TORCHELASTIC_USE_AGENT_STORE"):
        del os.environ[name]
    os.environ.update(variables)


def by_hand(rank, size, address):
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": address,
        "MASTER_PORT": "4000",
    }


ON_ONE_HOST = {
    "by hand": lambda rank: by_hand(rank, 2, "localhost"),
    "srun": lambda rank: srun(rank, 2, rank, hosts=1),
    "srun, with variables": lambda rank: srun(rank, 2, rank, hosts=1) | by_hand(rank, 2, FIRST),
    "mpirun": lambda rank: mpirun(rank, 2, rank, hosts=1) | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"},
}


@pytest.mark.sweep
@pytest.mark.parametrize("start", ON_ONE_HOST)
def test_a_job_on_one_host_has_no_secret_and_keeps_to_loopback(start, tmp_path):
    host = groups.namespaces()[0]
    variables = [ON_ONE_HOST[start](rank) | {"HOME": str(tmp_path)} for rank in range(2)]

    def work(rank):
        start_without_launcher(host, variables[rank])
        del os.environ["SHOAL_SECRET"]
        assert collector.find_job().host in ("127.0.0.1", "localhost")
        _, engine = toys.start()
        return engine.world_size, {address for address, _ in listeners()}

    assert ranks.run(work, 2) == [(2, {"127.0.0.1"})] * 2
    assert not (tmp_path / ".shoal").exists()


def test_launchers_that_slurm_starts_on_one_host_have_no_secret(file, monkeypatch):
    for name, value in (srun(0, 2, 0, hosts=1) | {"MASTER_PORT": "0"}).items():
        monkeypatch.setenv(name, value)
    before, launcher = listeners(), Rendezvous()
    assert listeners() - before == {("127.0.0.1", launcher.port)} and not file.parent.exists()


def test_an_engine_that_starts_the_store_waits_on_after_a_wrong_secret(tmp_path):
    hosts = groups.namespaces()

    def work(rank):
        start_without_launcher(hosts[rank], by_hand(min(rank, 1), 2, FIRST))
        if rank == 2:
            os.environ.update(WRONG)
            with pytest.raises(ConfigError, match="secret that this host has in SHOAL_SECRET"):
                toys.start()
            return (tmp_path / "refused").touch()
        if rank == 1:
            ranks.wait_until((tmp_path / "refused").exists, 60)
        sums = []
        for _ in range(2):
            _, engine = toys.start()
            sums.append(engine.all_reduce(rank + 1))
            (tunnel,) = psutil.Process().children()
            assert os.environ["SHOAL_SECRET"] not in str(tunnel.cmdline())
            tunnel.terminate()  # As Slurm does to every process, before the ranks' last save.
            engine.close()
            dist.destroy_process_group()
        assert sums == [3, 3]
        return tunnel.pid

    tunnels = ranks.run(work, 3, 100)[:2]
    for pid in tunnels:
        with suppress(psutil.NoSuchProcess):
            ranks.wait_until(partial(has_ended, psutil.Process(pid)))


@pytest.mark.sweep
@pytest.mark.parametrize("address", [FIRST, "127.0.0.1"])
def test_deepspeeds_init_method_needs_the_secret_too(address):
    hosts, is_spread = groups.namespaces(), address == FIRST

    def work(rank):
        from shoal.compat import deepspeed

        start_without_launcher(hosts[rank * is_spread], {"GLOO_SOCKET_IFNAME": "eth0"})
        deepspeed.init_distributed(init_method=f"tcp://{address}:4000", rank=rank, world_size=2)
        if is_spread:
            with pytest.raises(handshake.WrongSecret):
                stores.is_served(FIRST, 4000, THEIRS)
        else:
            assert {ip for ip, _ in listeners()} == {"127.0.0.1"}
        dist.barrier()

    ranks.run(work, 2)


# Torch's own rendezvous, as any script may use it. The first attempt fails.
PLAIN = """
import os, psutil, torch, torch.distributed as dist
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    exit(1)
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
stores = [s.laddr.ip for s in psutil.Process().parent().net_connections() if s.status == "LISTEN"]
print(int(total), os.environ["SHOAL_MASTER_ADDR"], set(stores) <= {"127.0.0.1"})
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_host_is_refused_until_it_has_the_file_that_the_first_made(tmp_path):
    command = [*SHOAL, "run", "-n", 1, "--hosts", 2, "--rendezvous", FIRST, "--max-restarts", 1]
    command.append(write(tmp_path, PLAIN))
    homes = [tmp_path / "first", tmp_path / "second"]
    variables = [{"HOME": str(home), "SHOAL_SECRET": None} for home in homes]
    for home in homes:
        home.mkdir()
    fixing = ["sh", "-c", '"$@" || cp ~/../first/.shoal/secret ~/.shoal/secret; exec "$@"', "sh"]
    results = on_hosts((0, command, variables[0]), (1, [*fixing, *command], variables[1]))
    assert printed(results) == [["3", FIRST, "True"]] * 2
    (_, _, first), (_, _, second) = results
    assert "shoal: Refused 192.0.2.2, which lacks this job's secret." in first
    assert f"this host has in {homes[1]}/.shoal/secret. Copy" in second
    assert "Traceback" not in first + second
    assert (homes[0] / ".shoal/secret").read_text().strip() not in str(results)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_doctor_takes_reports_only_from_hosts_with_the_secret(tmp_path):
    doctor = [*SHOAL, "doctor", "--python", stacks.Stack(tmp_path).python]
    wrong_first = ["sh", "-c", 'SHOAL_SECRET="the secret of another job" "$@"; exec "$@"', "sh"]
    (code, said, _), (_, _, refusal) = on_hosts(
        (0, doctor, by_hand(0, 2, FIRST)), (1, [*wrong_first, *doctor], by_hand(1, 2, FIRST))
    )
    assert code == 0 and said.startswith("2 of 2 ranks")
    assert refusal.count("does not have the secret that this host has in SHOAL_SECRET") == 1

    launch = [*SHOAL, "run", "-n", 1, "--hosts", 2, "--rendezvous", FIRST, "-m", *doctor[2:]]
    (code, said, _), other = on_hosts((0, launch, {}), (1, launch, {}))
    assert code == 0 and said.startswith("2 of 2 ranks") and other[:2] == (0, "")
