import gc
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal import ConfigError, MismatchError, ShoalError, symmetric
from tests.support import ROOT, commands, groups, ranks


@pytest.mark.parametrize("size", [1, 3])
def test_peers_see_one_anothers_tensors(size):
    def work(rank):
        right, left = (rank + 1) % size, (rank - 1) % size
        for shape, dtype in [((4, 5), torch.float32), (600_000, torch.int64), ((), torch.bfloat16)]:
            shared = symmetric.empty(shape, dtype)
            values = torch.arange(shared.local.numel()).view(shared.local.shape)
            assert shared.local.dtype == dtype and shared.peer(rank) is shared.local
            shared.put(right, (values + rank).to(dtype))
            shared.barrier()
            assert torch.equal(shared.local, (values + left).to(dtype))
            copy = shared.get(right)
            shared.barrier()
            shared.local.zero_()
            shared.barrier()
            assert torch.equal(copy, (values + rank).to(dtype)) and not shared.peer(right).any()
        assert symmetric.empty((0, 3)).peer(right).shape == (0, 3)

    groups.run(work, size)


def test_signals_count_per_sender_and_channel_and_order_the_data():
    def work(rank):
        shared = symmetric.empty((3, 200, 50))
        for row in range(200):
            if rank > 0:
                values = torch.arange(50.0) + row * rank
                shared.put_signal(0, values, (rank, row), channel=row % 2)
                continue
            for sender in (2, 1):
                shared.wait_signal(sender, channel=row % 2)
                assert torch.equal(shared.get(0, (sender, row)), torch.arange(50.0) + row * sender)

    groups.run(work, 3)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float64])
def test_atomics_lose_no_update(dtype):
    def work(rank):
        shared = symmetric.empty((2, 2), dtype)
        shared.local.zero_()
        shared.barrier()
        tickets = [shared.fetch_add(1, (1, 0), 1) for _ in range(3000)]
        won = shared.compare_swap(0, (0, 1), 0, rank + 5) == 0
        shared.barrier()
        return tickets, won, shared.get(0)[0, 1].item()

    tickets, won, winners = zip(*groups.run(work, 3), strict=True)
    assert sorted(sum(tickets, [])) == list(range(9000))  # noqa: RUF017
    assert sum(won) == 1 and set(winners) == {won.index(True) + 5}


def test_a_tensor_outlives_its_group_and_frees_its_memory_when_deleted():
    def work(rank):
        def mappings():
            with open("/proc/self/maps") as table:
                return table.read().count("memfd:shoal")

        before, group = mappings(), dist.new_group()
        shared = symmetric.empty(10, group=group)
        shared.local.fill_(rank)
        shared.barrier()
        theirs = shared.peer(1 - rank)
        dist.destroy_process_group(group)
        del shared, group
        gc.collect()
        assert (theirs == 1 - rank).all()
        del theirs
        assert mappings() == before

    groups.run(work, 2)


def test_plain_and_symmetric_tensors_mix_in_one_collective():
    def work(rank):
        first, second = symmetric.empty(50_000), symmetric.empty(50_000)
        for tensor in (first.local if rank else torch.empty(50_000), (first, second)[rank].local):
            tensor.copy_(torch.arange(50_000.0) * (rank + 1))
            dist.all_reduce(tensor)
            assert torch.equal(tensor, torch.arange(50_000.0) * 3)

    groups.run(work, 2)


@pytest.mark.parametrize("behaviour", ["died", "did not arrive"])
def test_a_signal_that_never_comes_names_the_rank(behaviour):
    def work(rank):
        shared = symmetric.empty(1)
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        if rank == 0:
            shared.wait_signal(1, channel=3)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL) if behaviour == "died" else time.sleep(2)

    error = groups.outcomes(work, 2)[0].error
    assert error.ranks == [1] and behaviour in str(error)
    assert "wait_signal(rank=1, channel=3) at " in str(error)


def test_invalid_arguments_raise():
    def work(rank):
        counts, halves = symmetric.empty(4, torch.int32), symmetric.empty(4, torch.float16)
        for mistake, message in [
            (lambda: counts.peer(2), "no rank 2"),
            (lambda: counts.peer(-1), "no rank -1"),
            (lambda: counts.wait_signal(0, channel=16), "no channel 16"),
            (lambda: counts.fetch_add(0, slice(2), 1), "one element"),
            (lambda: counts.fetch_add(0, [1], 1), "one element"),
            (lambda: counts.fetch_add(0, 1, 0.5), "not a valid int32"),
            (lambda: counts.fetch_add(0, 1, 2**31), "not a valid int32"),
            (lambda: halves.fetch_add(0, 1, 1), "tensor of float16"),
            (lambda: symmetric.empty(-1), "negative"),
            (lambda: symmetric.empty(1 << 50), "too little memory"),
            (lambda: symmetric.empty(1, device="meta"), "not for meta"),
            (lambda: symmetric.empty(1, group=dist.new_group(backend="gloo")), "not gloo"),
        ]:
            with pytest.raises(ShoalError, match=message):
                mistake()
        with pytest.raises(MismatchError, match=r"symmetric.empty\(float32\[3, 2\]\)"):
            symmetric.empty((2, 3) if rank else (3, 2))

    groups.run(work, 2)
    assert "init_process_group" in str(ranks.errors(lambda rank: shoal.symmetric.empty(1), 1)[0])


def test_symmetric_memory_needs_a_group_within_one_host():
    def work(rank):
        with pytest.raises(ConfigError, match="on one host"):
            symmetric.empty(1)
        ours = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
        shared = symmetric.empty(50_000, group=ours)
        shared.local.fill_(rank)
        dist.all_reduce(shared.local)
        shared.barrier()
        return shared.peer(1 - rank % 2).unique().tolist()

    assert groups.run(work, "0011") == [[6]] * 4


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_halo_example_matches_one_process():
    result = commands.shoal("run", "-n", 3, ROOT / "examples/halo.py")
    assert "3 ranks match one process: True" in result.stdout, result.stderr
