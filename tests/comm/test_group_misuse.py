"""Invalid calls to a process group, and its teardown."""

import inspect
import operator
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.multiprocessing.reductions import StorageWeakRef

from shoal import MismatchError, ShoalError
from tests.support import groups, ranks

ones = torch.ones


@pytest.mark.parametrize("layout", [2, "001"])
def test_a_failed_group_refuses_calls_and_can_be_made_again(layout):
    def work(rank):
        store, size = dist.distributed_c10d._get_default_store(), dist.get_world_size()
        resources = []
        for _ in range(3):
            work = dist.all_reduce(ones(rank + 1), async_op=True)
            with pytest.raises(RuntimeError, match="do not match"):
                work.get_future().wait()
            assert isinstance(work.exception(), MismatchError) and not work.is_success()
            for call in (work.wait, dist.barrier, lambda: dist.isend(ones(1), 0)):
                with pytest.raises(MismatchError, match="do not match"):
                    call()
            dist.destroy_process_group()
            dist.init_process_group("shoal", store=store, rank=rank, world_size=size)
            dist.all_reduce(total := ones(1))
            assert total == size
            resources.append(threading.active_count())
        assert resources[2] <= resources[0] + 1
        old = dist.group.WORLD
        dist.destroy_process_group()
        with pytest.raises(ShoalError, match="has been destroyed"):
            old.barrier().wait()

    groups.run(work, layout)


def test_destroying_a_group_finishes_its_calls_and_frees_what_it_held():
    def work(rank):
        def held():
            return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]

        counts = []
        for _ in range(4):
            group, tensor = dist.new_group(), ones(1_000_000)
            time.sleep(0.05 * rank)
            dist.all_reduce(tensor, group=group, async_op=True)
            dist.irecv(ones(1), 1 - rank, group)
            dist.destroy_process_group(group)
            del group
            assert (tensor == 2).all()
            time.sleep(0.05)
            counts.append(held())
        # A thread may take a moment to end.
        ranks.wait_until(lambda: all(map(operator.le, held(), counts[1])))

    groups.run(work, 2)


def test_a_group_can_be_destroyed_while_futures_complete():
    def work(rank):
        for _ in range(10):
            group = dist.new_group()
            time.sleep(0.02 * rank)
            works = [dist.all_reduce(ones(9), group=group, async_op=True) for _ in range(40)]
            futures = [work.get_future() for work in works]
            dist.destroy_process_group(group)
            assert all(future.value()[0].eq(2).all() for future in futures)

    groups.run(work, 2)


def test_a_coalescing_block_that_raised_defers_nothing():
    def work(rank):
        with pytest.raises(KeyError), dist._coalescing_manager(device=torch.device("cpu")):
            raise KeyError
        time.sleep(0.2 * rank)
        dist.group.WORLD.allreduce([total := ones(3)], blocking())
        return total.tolist()

    def blocking():
        options = dist.AllreduceOptions()
        options.asyncOp = False
        return options

    assert groups.run(work, 2) == [[2, 2, 2]] * 2


@pytest.mark.parametrize("ending", ["died", "exited"])
def test_polling_a_message_notices_that_its_sender_has_ended(ending):
    def work(rank):
        dist.barrier()
        if rank == 1:
            return ending == "died" and os.kill(os.getpid(), signal.SIGKILL)
        work = dist.irecv(ones(3), 1)
        while not work.is_completed():
            time.sleep(0.01)
        return work.exception()

    error = groups.outcomes(work, 2, limit=20)[0]
    assert error.ranks == [1] and ending in str(error)


def test_an_exit_is_noticed_though_it_waits_for_a_call_in_another_group():
    def work(rank):
        other = dist.new_group()
        dist.barrier() if rank else dist.all_reduce(ones(3), group=other, async_op=True)

    assert "exited while others waited" in str(groups.outcomes(work, 2, limit=20)[1].error)


def test_threads_may_use_a_group_after_the_main_one_has_returned(tmp_path):
    def work(rank):
        def finish():
            time.sleep(0.3)
            dist.all_reduce(total := ones(1))
            (tmp_path / str(rank)).write_text(str(total.item()))

        threading.Thread(target=finish).start()

    with groups.in_group(work, 2) as (joined, size), ranks.Job(joined, size) as job:
        for process in job.processes:
            process.join(20)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["2.0", "2.0"]


def test_a_call_keeps_its_memory_for_as_long_as_it_needs_it():
    def work(rank):
        tensor = ones(10_000_000)
        memory = StorageWeakRef(tensor.untyped_storage())
        time.sleep(0.3 * rank)
        dist.all_reduce(tensor, async_op=True)
        tensor.data = ones(1)
        assert rank or not memory.expired()
        dist.barrier()
        assert memory.expired()

    groups.run(work, 2)


def freed(start):
    tensor = ones(4)[start:]
    tensor.untyped_storage().resize_(0)
    return tensor


MISTAKES = [
    (lambda: dist.all_reduce(ones(2), ReduceOp.BAND), "no BAND for float32"),
    (lambda: dist.all_reduce(ones(2, dtype=torch.bool), ReduceOp.AVG), "no AVG for bool"),
    (lambda: dist.all_reduce(ones(2).to(torch.float8_e8m0fnu)), "no SUM for float8_e8m0fnu"),
    (lambda: dist.reduce(ones(2, dtype=torch.cfloat), 0, ReduceOp.MAX), "no MAX for complex64"),
    (lambda: dist.all_reduce(ones(1).expand(4)), "elements share memory"),
    (lambda: dist.all_reduce(freed(0)), "storage has been freed"),
    (lambda: dist.all_reduce(freed(1)), "storage has been freed"),
    (lambda: dist.broadcast(ones(2), group_src=2), "src=2, but the group's ranks are 0 to 1"),
    (lambda: dist.isend(ones(2), group_dst=-1), "dst=-1, but the group's ranks are 0 to 1"),
    (lambda: dist.all_gather([ones(2)], ones(2)), "needs 2 output tensors for 2 ranks, and got 1"),
    (lambda: dist.all_gather([ones(3)] * 2, ones(2)), "8 bytes of float32, and expects 12"),
    (lambda: dist.all_to_all_single(ones(3, 2), ones(3, 2)), "evenly .* input has 3 rows"),
    (lambda: dist.all_to_all_single(ones(4), ones(4), [1, 2], [2, 2]), "split sizes"),
    (lambda: dist.all_to_all_single(ones(4), ones(4), [5, -1], [2, 2]), "split sizes"),
    (lambda: dist.group.WORLD._allgather_base(ones(4).int(), ones(2)), "bytes of int32"),
    (lambda: dist.group.WORLD.allreduce([ones(1), ones(1)]), "one tensor per rank"),
    (lambda: dist.group.WORLD.allreduce([3]), "takes tensors"),
    (lambda: dist.group.WORLD.allreduce_coalesced([ones(1), ones(1).int()]), "float32 and int32"),
]


@pytest.mark.parametrize("layout", [2, "01"])
def test_bad_arguments_raise_at_once_and_leave_the_group_usable(layout):
    def work(rank):
        for mistake, message in MISTAKES if rank == 0 else []:
            with pytest.raises(ShoalError, match=message):
                mistake()
        dist.all_reduce(total := ones(1))
        return total.item()

    assert groups.run(work, layout) == [2, 2]


def test_the_timeout_is_ten_minutes_unless_chosen_and_a_call_may_have_its_own():
    def work(rank):
        dist.init_process_group("shoal")
        chosen = dist.new_group(timeout=timedelta(minutes=30))
        assert (groups.endpoint().builder.timeout, chosen.endpoint.builder.timeout) == (600, 1800)
        if rank == 1:
            time.sleep(2)
        elif "timeout" in inspect.signature(dist.barrier).parameters:
            dist.barrier(timeout=timedelta(seconds=0.2))
        else:
            dist.group.WORLD.barrier(timedelta(seconds=0.2)).wait()

    assert ranks.outcomes(work, 2)[0].error.ranks == [1]


def test_a_forked_child_is_refused_and_its_exit_leaves_the_group_usable():
    def work(rank):
        dist.all_reduce(ones(100_000), async_op=True).wait()
        if (child := os.fork()) == 0:
            try:
                dist.barrier()
            except ShoalError as error:
                dist.group.WORLD.endpoint.leave()
                os._exit(0 if "forked child" in str(error) else 1)
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        time.sleep(0.2 * rank)
        dist.barrier()

    groups.run(work, 2)


def test_a_signal_handler_cannot_start_a_collective_inside_another(tmp_path):
    def work(rank):
        if rank == 1:
            ranks.wait_until((tmp_path / "interrupted").exists)
        else:
            ranks.signal_when_blocked(lambda *_: dist.barrier())
        try:
            dist.barrier()
        finally:
            (tmp_path / "interrupted").touch()

    ours, theirs = groups.errors(work, 2)
    assert "signal handler" in str(ours) and theirs.ranks == [0]
