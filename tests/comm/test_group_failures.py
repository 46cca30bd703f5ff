"""What the backend says when ranks disagree, die or are absent."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from shoal import MismatchError, RankFailure, ShoalError
from shoal._native import Fault
from shoal.comm.diagnosis import Status
from shoal.comm.network import liveness, wire
from tests.support import groups, ranks

ones = torch.ones

# What the last rank calls, what the others call, and words that the table must have.
DISAGREEMENTS = {
    "size": (
        lambda t, n: dist.all_reduce(t(1001)),
        lambda t, n: dist.all_reduce(t(1000)),
        ["all_reduce(float32[1001], SUM)", "all_reduce(float32[1000], SUM)"],
    ),
    "path": (
        lambda t, n: dist.all_reduce(t(3, 400_000)),
        lambda t, n: dist.all_reduce(t(0)),
        ["float32[3, 400000]", "float32[0]"],
    ),
    "dtype": (
        lambda t, n: dist.all_reduce(t(8).view(torch.int32)),
        lambda t, n: dist.all_reduce(t(8)),
        ["int32[8]", "float32[8]"],
    ),
    "op": (
        lambda t, n: dist.all_reduce(t(8), ReduceOp.MAX),
        lambda t, n: dist.all_reduce(t(8), async_op=True).wait(),
        ["MAX", "SUM"],
    ),
    "root": (
        lambda t, n: dist.broadcast(t(8), 1),
        lambda t, n: dist.broadcast(t(8), 0),
        ["src=1", "src=0"],
    ),
    "collective": (
        lambda t, n: dist.barrier(),
        lambda t, n: dist.all_gather([t(2) for _ in range(n)], t(2)),
        ["barrier()", "all_gather(float32[2])"],
    ),
    "splits": (
        lambda t, n: dist.all_to_all_single(t(n + 1), t(n), [2] + [1] * (n - 1)),
        lambda t, n: dist.all_to_all_single(t(n), t(n)),
        ["expecting [8, 4, 4", "expecting [4, 4, 4"],
    ),
    "coalesced": (
        lambda t, n: dist.group.WORLD.allreduce_coalesced([t(2), t(3)]).wait(),
        lambda t, n: dist.group.WORLD.allreduce_coalesced([t(3), t(2)]).wait(),
        ["float32[2] and 1 more", "float32[3] and 1 more"],
    ),
}


def disagree(kind, rank):
    size, made = dist.get_world_size(), []

    def tensor(*shape):
        made.append(torch.full(shape, rank + 1.0))
        return made[-1]

    try:
        DISAGREEMENTS[kind][rank < size - 1](tensor, size)
    finally:
        assert all((each == rank + 1).all() for each in made)


@pytest.mark.parametrize("layout", [3, "0011"])
@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_ranks_that_disagree_all_get_a_table_and_nothing_is_written(kind, layout):
    odd, usual, words = DISAGREEMENTS[kind]
    errors = groups.errors(lambda rank: disagree(kind, rank), layout)
    assert all(isinstance(error, MismatchError) for error in errors), errors
    assert len(set(map(str, errors))) == 1
    rows = str(errors[0]).splitlines()[1:3]
    assert rows[1].startswith(f"  rank {len(errors) - 1}: ")
    for row, word, call in zip(rows[::-1], words, (odd, usual), strict=True):
        assert word in row
        assert row.endswith(f"at test_group_failures.py:{call.__code__.co_firstlineno}")


@pytest.mark.parametrize("layout", [2, "01", "001"])
@pytest.mark.parametrize("sent", [ones(3), ones(5), ones(100_000), ones(4, dtype=torch.int32)])
def test_a_message_that_does_not_fit_is_an_error_on_both_ranks(sent, layout):
    def work(rank):
        if rank < 2:
            dist.recv(ones(4), 0, tag=7) if rank else dist.send(sent, 1, tag=7)
        dist.barrier()

    for error in groups.errors(work, layout):
        assert isinstance(error, MismatchError), error
        assert f"[{len(sent)}], dst=1, tag=7) at " in str(error)
        assert "rank 1: recv(float32[4], src=0, tag=7) at " in str(error)


def test_a_subgroups_errors_use_the_jobs_ranks_and_spare_other_groups():
    def work(rank):
        pair = dist.new_group([1, 2])
        if rank > 0:
            with pytest.raises(MismatchError, match=r"rank 1: .*src=1.*\n  rank 2: .*src=2"):
                dist.broadcast(ones(1), rank, pair)
        dist.all_reduce(total := ones(1))
        return total.item()

    assert groups.run(work, 3) == [3, 3, 3]


BUSY = {
    "small": lambda rank, size: dist.all_reduce(ones(4)),
    "large": lambda rank, size: dist.all_reduce(ones(2_000_000)),
    "gather": lambda rank, size: dist.all_gather(list(ones(size, 1_000_000)), ones(1_000_000)),
    "async": lambda rank, size: dist.all_reduce(ones(500_000), async_op=True).wait(),
    "ring": lambda rank, size: [
        work.wait()
        for work in (
            dist.isend(ones(500_000), (rank + 1) % size),
            dist.irecv(ones(500_000), (rank - 1) % size),
        )
    ],
}


@pytest.mark.medium
@pytest.mark.parametrize(
    ("layout", "victim", "call"),
    [(3, victim % 3, call) for victim, call in enumerate(BUSY)]
    + [("0011", 0, "small"), ("0011", 2, "large"), ("0011", 3, "ring"), ("0001", 1, "async")]
    + [("0001", 3, "gather"), ("012", 1, "ring")],
)
def test_a_rank_killed_in_the_middle_is_named_at_once(layout, victim, call, tmp_path):
    def work(rank):
        def die():
            (tmp_path / "killed").write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)

        dist.barrier()
        if rank == victim:
            threading.Timer(0.2, die).start()
        with pytest.raises(RankFailure) as raised:
            while True:
                BUSY[call](rank, dist.get_world_size())
        return raised.value, time.monotonic() - float((tmp_path / "killed").read_text())

    before = set(os.listdir("/dev/shm"))
    results = groups.outcomes(work, layout)
    assert results.pop(victim) is None
    for error, delay in results:
        assert error.ranks == [victim], error
        assert "died" in str(error)
        assert delay < (1 if isinstance(layout, int) else 5)
    assert set(os.listdir("/dev/shm")) <= before


@pytest.mark.parametrize("reaction", ["exits", "raises"])
def test_a_rank_that_detected_a_death_in_another_group_is_not_blamed(reaction):
    def work(rank):
        other = dist.new_group()
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 2:
            time.sleep(0.5)
            dist.barrier(other)
        with pytest.raises(RankFailure) as raised:
            dist.barrier()
        if reaction == "raises":
            sys.excepthook(RankFailure, raised.value, None)

    assert groups.outcomes(work, 3)[2].error.ranks == [1]


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [4, "0011", "0001"])
@pytest.mark.parametrize("behaviour", ["sleeps", "exits", "raises", "destroys"])
def test_an_absent_rank_is_named_with_its_last_call(behaviour, layout):
    def work(rank):
        dist.broadcast(ones(5), 0)
        if rank != 2:
            dist.group.WORLD.set_timeout(timedelta(seconds=1 if behaviour == "sleeps" else 60))
            dist.all_reduce(ones(2, 3))
        elif behaviour == "raises":
            sys.excepthook(ValueError, ValueError("no data"), None)
        elif behaviour != "exits":
            if behaviour == "destroys":
                dist.destroy_process_group()
            time.sleep(60)

    with groups.in_group(work, layout) as (joined, size), ranks.Job(joined, size) as job:
        for rank in (0, 1, 3):
            error = job.result(rank, 20).error
            assert isinstance(error, RankFailure) and error.ranks == [2], error
            words = {"sleeps": "did not arrive in time", "raises": "raised ValueError: no data"}
            assert words.get(behaviour, "exited while others waited") in str(error)
            assert "broadcast(float32[5], src=0) at " in str(error)
            if behaviour == "sleeps":
                assert "ranks 0, 1, 3: all_reduce(float32[2, 3], SUM) at " in str(error)


@pytest.mark.medium
@pytest.mark.parametrize("layout", [3, "001", "011"])
@pytest.mark.parametrize("source", [2, None])
def test_a_message_that_never_comes_names_its_sender(source, layout):
    def work(rank):
        dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
        dist.recv(ones(1), source) if rank == 0 else time.sleep(60)

    with groups.in_group(work, layout) as (joined, size), ranks.Job(joined, size) as job:
        error = job.result(0, 20).error
    assert error.ranks == ([2] if source else [1, 2])
    assert f"rank 0: recv(float32[1], src={source or 'any'})" in str(error)


@pytest.mark.parametrize("layout", [3, "012"])
def test_a_rank_that_has_finished_does_not_fail_the_others(layout):
    def work(rank):
        tensor = ones(100_000) * rank
        if rank > 0:
            time.sleep(0.5 * (rank - 1))
            return dist.send(tensor, 0)
        return sorted((dist.recv(tensor), tensor[-1].item()) for _ in range(2))

    assert groups.run(work, layout)[0] == [(1, 1), (2, 2)]


@pytest.mark.medium
@pytest.mark.sweep
@pytest.mark.parametrize("fault", ["stopped", "unplugged"])
def test_a_host_that_goes_silent_is_named_at_the_timeout(fault):
    def work(rank):
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        if rank >= 2 and fault == "stopped":
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.2)
        if rank == 2:
            groups.ip("link set eth0 down")
        time.sleep(0.2)
        dist.all_reduce(ones(3))

    try:
        with groups.in_group(work, "0011") as (joined, size), ranks.Job(joined, size) as job:
            for rank in range(2 if fault == "stopped" else 4):
                error = job.result(rank, 30).error
                assert error.ranks == ([2, 3] if rank < 2 else [0, 1]), error
                assert "its host does not answer" in str(error)
    finally:
        groups.plug_in()


@pytest.mark.sweep
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
def test_a_transfer_that_is_cut_in_half_ends_in_an_error(ending):
    def work(rank):
        wire.WINDOW, tensor = 1 << 30, torch.zeros(50_000_000)
        dist.broadcast(pid := torch.tensor(os.getpid()), 1)
        if rank == 1:
            dist.broadcast(tensor.fill_(1), 1, async_op=True)
            time.sleep(60)
        dist.group.WORLD.set_timeout(timedelta(seconds=3))
        work = dist.broadcast(tensor, 1, async_op=True)
        while not tensor[0]:
            pass
        os.kill(pid.item(), ending)
        try:
            work.wait()
        except RankFailure as failure:
            dist.destroy_process_group()
            return failure.ranks
        return "too late to cut" if tensor.all() else "half, and no error"

    for _ in range(4):
        with groups.in_group(work, "01") as (joined, size), ranks.Job(joined, size) as job:
            if (outcome := job.result(0, 30)) != "too late to cut":
                break
    assert outcome == [1]


def test_a_late_rank_is_not_called_unreachable_for_the_connection_that_it_then_closes():
    """Rank 3 times out, their host gives up, and rank 0 loses rank 2 before its own timeout."""

    def status(rank, collectives, awaited=(), reason=""):
        fault = Fault.NONE if awaited == () else Fault.GAVE_UP
        return Status(rank, fault, reason=reason, collectives=collectives, awaited=awaited)

    everyone = [status(0, 2, [2], "Connection closed"), status(1, 2), status(2, 1)]
    error = liveness._diagnose(dict(enumerate([*everyone, status(3, 2, None, "")])))
    assert error.ranks == [2] and "Rank 2 did not arrive in time" in str(error)

    everyone = [status(0, 2, [2], "Connection closed"), status(1, 2), status(2, 2)]
    assert "Rank 2 cannot be reached" in str(liveness._diagnose(dict(enumerate(everyone))))


def test_a_backend_string_that_shoal_would_not_honour_is_refused():
    def work(rank):
        with pytest.raises(ShoalError, match="cannot leave cpu to gloo"):
            dist.new_group(backend="cpu:gloo,cuda:shoal")

    groups.run(work, 1)


def test_a_rank_that_never_joins_or_dies_while_joining_is_named():
    def absent(rank):
        if rank != 1:
            dist.init_process_group("shoal", timeout=timedelta(seconds=1))

    outcomes = ranks.outcomes(absent, 3)
    for outcome in outcomes[::2]:
        assert outcome.error.ranks == [1]
        assert "Rank 1 did not arrive at init_process_group() within 1 s" in str(outcome.error)

    def killed(rank):
        if rank == 1:
            threading.Timer(1, os.kill, [os.getpid(), signal.SIGKILL]).start()
        if rank < 2:
            dist.init_process_group("shoal")

    assert "Rank 1 died in init_process_group()" in str(ranks.outcomes(killed, 3, 20)[0].error)


@pytest.mark.parametrize("layout", [2, "01"])
@pytest.mark.parametrize("call", ["blocking", "queued", "recv"])
def test_ctrl_c_ends_a_wait_and_the_peers_are_told(call, layout, tmp_path):
    def work(rank):
        if rank == 1:
            ranks.wait_until((tmp_path / "interrupted").exists)
            return dist.barrier()
        try:
            if call == "queued":
                dist.all_reduce(ones(1_000_000), async_op=True)
                time.sleep(0.05)
            ranks.signal_when_blocked(signal.default_int_handler)
            return dist.recv(ones(1), 1) if call == "recv" else dist.all_reduce(ones(1))
        finally:
            (tmp_path / "interrupted").touch()

    interrupted, peer = groups.errors(work, layout)
    assert isinstance(interrupted, KeyboardInterrupt)
    assert peer.ranks == [0] and "raised KeyboardInterrupt" in str(peer)


@pytest.mark.parametrize(("layout", "connections"), [(3, 1), ("012", 2)])
def test_no_rank_leaves_init_while_another_is_still_connecting(layout, connections, tmp_path):
    def join(rank):
        class Slow(dist.ProcessGroupGloo):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                time.sleep(0.3)
                (tmp_path / str(id(self))).touch()

        if rank == 2:
            dist.ProcessGroupGloo = Slow
        return function(rank)

    with groups.in_group(lambda _: len(os.listdir(tmp_path)), layout, timeout=10) as (function, n):
        assert ranks.run(join, n) == [connections] * 3
