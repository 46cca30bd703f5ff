"""One conformance suite for the backend, on every path that a call can take."""

import itertools
import math
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import shoal.symmetric
from shoal import _native
from shoal.comm import transport
from tests.support import collective_cases as cases
from tests.support import groups
from tests.support.collective_cases import assert_same_bits

ONE_HOST = [(1, "default"), (2, "default"), (3, "default")]
ONE_HOST += [(size, limits) for size in (2, 3, 5) for limits in ("staged", "direct")]
SEVERAL_HOSTS = [("0011", "default"), ("0011", "staged"), ("0001", "direct"), ("01", "staged")]
SEVERAL_HOSTS += [("1021", "staged")]
EACH_PATH = [(3, "default"), (3, "staged"), (3, "direct"), ("0011", "staged"), ("0001", "default")]


@pytest.mark.sweep
@pytest.mark.parametrize(("layout", "limits"), ONE_HOST + SEVERAL_HOSTS)
def test_random_calls_match_one_process_and_never_reach_gloos_collectives(layout, limits):
    def work(rank):
        native, gloo = groups.endpoint().native, groups.endpoint().gloo
        cases.check_random_calls(range(315 if isinstance(layout, int) else 126))
        if isinstance(layout, int):
            assert gloo._get_sequence_number_for_group() == 1  # From init.
        return native.path_counts() if native.direct or limits != "direct" else None

    counts = groups.run(work, layout, limits)[0]
    if counts is None:
        pytest.skip("this kernel does not let ranks read one another's memory")
    assert counts["small" if limits == "default" else limits] > 15


@pytest.mark.parametrize("size", [2, 3])
def test_calls_on_symmetric_tensors_skip_the_copies(size):
    def work(rank):
        pool, used = shoal.symmetric.empty(32 << 20, torch.uint8).local, 0

        def allocate(shape, dtype):
            nonlocal used
            start, length = used, math.prod(shape) * dtype.itemsize
            used += -(-length // 64) * 64 + 64 * rank
            return pool[start : start + length].view(dtype).view(shape)

        cases.check_random_calls(range(315), allocate=allocate)
        return groups.endpoint().native.path_counts()

    assert groups.run(work, size, "staged")[0]["mapped"] > 100


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [2, 3, "0011"])
def test_random_calls_at_real_sizes(layout):
    groups.run(lambda rank: cases.check_random_calls(range(42), longest=300_000), layout)


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize(("layout", "limits"), EACH_PATH)
def test_every_dtype_with_every_op_and_through_every_copy(layout, limits):
    def work(rank):
        for seed, dtype in enumerate(cases.REDUCIBLE):
            for op in cases.ops_for(dtype):
                for form in (cases.all_reduce, cases.reduce, cases.reduce_scatter_tensor):
                    cases.begin(form, seed, dtype, op).verify()
        for seed, dtype in enumerate(cases.COPYABLE):
            for form in (cases.broadcast, cases.all_gather, cases.scatter, cases.all_to_all):
                cases.begin(form, seed, dtype).verify()

    groups.run(work, layout, limits)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_low_precision_floats_round_as_torch_does_for_every_bit_pattern(instruction_set):
    def work(rank):
        _native.use_instruction_set(instruction_set)
        for dtype in (torch.float16, torch.bfloat16, *cases.FLOAT8):
            codes = torch.arange(1 << 16, dtype=torch.int32)
            if dtype.itemsize == 1:
                pair = [part.to(torch.uint8).view(dtype) for part in (codes % 256, codes // 256)]
            else:
                pair = [part.to(torch.int16).view(dtype) for part in (codes, codes * 257 + 3)]
            for op in ("SUM", "PRODUCT", "AVG", "MIN", "MAX"):
                tensor, expected = pair[rank].clone(), cases.reduced(pair, op, [[0, 1]]).float()
                if dtype is torch.float8_e4m3fn:  # Torch's versions differ on its overflow.
                    exact = cases.reduced([each.float() for each in pair], op, [[0, 1]])
                    expected[exact.abs() > 464] = math.nan
                dist.all_reduce(tensor, cases.reduce_op(op, rank))
                torch.testing.assert_close(tensor.float(), expected, rtol=0, atol=0, equal_nan=True)

    groups.run(work, 2)


@pytest.mark.medium
@pytest.mark.parametrize("layout", [4, "0011", "0001", "0121"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums_are_bit_identical_on_every_rank_at_every_size(layout, dtype):
    def work(rank):
        generator = torch.Generator().manual_seed(rank)
        values = (torch.randn(61, generator=generator) * 10.0 ** (rank - 2)).to(dtype)
        sums = []
        for repeats in (1, 100, 3_000, 40_000):
            tensor, part = values.repeat(repeats), torch.empty(61 * repeats, dtype=dtype)
            dist.reduce_scatter(part, [tensor] * 4)
            dist.all_reduce(tensor)
            sums += [tensor.view(-1, 61), part.view(-1, 61)]
        assert (torch.cat(sums) == sums[0]).all()
        return sums[0]

    results = groups.run(work, layout)
    for result in results:
        assert_same_bits(result, results[0])


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@pytest.mark.exhaustive
@pytest.mark.slow
def test_more_than_two_gibibytes_pass_through_bounded_staging():
    if psutil.virtual_memory().available < 7e9:
        pytest.skip("it needs 7 GB of memory")

    def work(rank):
        pattern = torch.arange(1, 1 + 4099, dtype=torch.int32)
        tensor = (pattern * (rank + 1)).repeat(2**31 // pattern.nbytes + 7, 1)
        before = peak_memory()
        dist.all_reduce(tensor)
        dist.all_reduce(tensor[:, ::2])
        if rank == 1:
            tensor.zero_()
        dist.broadcast(tensor, 0)
        if rank == 0:
            tensor.zero_()
        dist.send(tensor, 0) if rank else dist.recv(tensor, 1)
        if rank == 0:
            dist.all_gather([tensor, torch.empty(0, dtype=torch.int32)], tensor)
        else:
            dist.all_gather([tensor.zero_(), nothing := torch.empty(0, dtype=torch.int32)], nothing)
        assert peak_memory() - before < 20_000  # kB
        pattern[::2] *= 2
        assert all(torch.equal(part, (3 * pattern).expand_as(part)) for part in tensor.split(1024))

    groups.run(work, 2, limit=150)


@pytest.mark.medium
@pytest.mark.parametrize(("layout", "limits"), [(4, "staged"), (4, "direct"), ("0011", "staged")])
def test_overlapping_groups_on_threads_of_their_own(layout, limits):
    def work(rank):
        members = [[0, 1, 2], [1, 2, 3], [0, 3], [0, 1, 2, 3]]
        made = [dist.new_group(each) for each in members]
        with ThreadPoolExecutor(len(members)) as pool:
            jobs = [
                pool.submit(cases.check_random_calls, range(100 * i, 100 * i + 42), group=group)
                for i, group in enumerate(made)
                if rank in members[i]
            ]
        for job in jobs:
            job.result()

    groups.run(work, layout, limits)


@pytest.mark.medium
@pytest.mark.parametrize(("layout", "limits"), [(3, "default"), (3, "staged"), ("001", "staged")])
def test_several_threads_share_one_group(layout, limits):
    def work(rank):
        def reduce_often(thread):
            for number in range(50):
                tensor = torch.arange(300) * (rank + 1)
                dist.all_reduce(tensor, async_op=True).wait() if number % 2 else dist.all_reduce(
                    tensor
                )
                assert torch.equal(tensor, torch.arange(300) * 6)
                ours, theirs = torch.full((90,), thread), torch.empty(90, dtype=torch.int64)
                sent = dist.isend(ours, (rank + 1) % 3, tag=thread)
                dist.recv(theirs, (rank - 1) % 3, tag=thread)
                sent.wait()
                assert torch.equal(ours, theirs)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(reduce_often, range(4)))

    groups.run(work, layout, limits)


@pytest.mark.parametrize(("layout", "limits"), EACH_PATH)
def test_asynchronous_calls_return_at_once_and_progress_without_a_wait(layout, limits, tmp_path):
    def work(rank):
        size, returned = dist.get_world_size(), tmp_path / "returned"
        while rank > 0 and not returned.exists():
            time.sleep(0.01)
        tensors = [torch.arange(1.0, count) for count in (2, 5000, 9)]
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        dist.all_reduce(torch.ones(100_000), async_op=True)  # Nobody keeps this one.
        if rank == 0:
            assert not any(work.is_completed() for work in works)
            with pytest.raises(shoal.ShoalError, match="timed out"):
                works[0].wait(timedelta(milliseconds=20))
            future = works[1].get_future().then(lambda done: done.value()[0][-1].item())
            returned.touch()
            while tensors[2][-1] != 8 * size:
                time.sleep(0.01)
            assert future.wait() == 4999 * size
        for tensor, each in zip(tensors, works, strict=True):
            assert each.wait() and each.is_completed() and each.is_success()
            assert each.result()[0] is tensor
            assert torch.equal(tensor, torch.arange(1.0, len(tensor) + 1) * size)

    groups.run(work, layout, limits)


def test_a_lazy_group_finishes_the_calls_that_a_rank_never_waits_for(tmp_path):
    def work(rank):
        groups.endpoint().native.make_lazy()
        for count in (3, 100_000, 2_000_000):  # One round, a short call, and a long one.
            tensors, done = [torch.ones(count), torch.ones(count)], tmp_path / str(count)
            works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
            while rank == 0 and not done.exists():
                time.sleep(0.001)
            assert all(each.wait() for each in works) and all(t.eq(2).all() for t in tensors)
            done.touch()

    groups.run(work, 2)


def test_copies_of_any_alignment_and_length_are_exact():
    def work(rank):
        seeded = torch.Generator().manual_seed(0)
        values = torch.randint(256, (300_100,), dtype=torch.uint8, generator=seeded)
        for start, length in itertools.product((0, 1, 32), (2047, 2048, 16_449, 300_001)):
            # The second tensor of a coalesced call is staged at an odd address.
            sent = [values[:start], values[start : start + length]]
            gathered = [[torch.empty_like(each) for each in sent] for _ in range(2)]
            dist.group.WORLD.allgather_coalesced(gathered, sent).wait()
            assert torch.equal(torch.cat(gathered[1 - rank]), torch.cat(sent))
            whole = torch.zeros(2 * length, dtype=torch.uint8)
            dist.group.WORLD.all_gather_single(whole, sent[1]).wait()
            assert torch.equal(whole, sent[1].repeat(2))
            message = torch.zeros_like(sent[1])
            dist.send(sent[1], 1) if rank == 0 else dist.recv(message, 0)
            assert rank == 0 or torch.equal(message, sent[1])

    groups.run(work, 2)


def test_a_futures_callback_can_wait_for_collectives_of_its_own():
    def work(rank):
        def again(done):
            return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

        time.sleep(0.1 * rank)
        future = dist.all_reduce(torch.ones(3), async_op=True).get_future()
        return future.then(again).then(lambda done: done.value().tolist()).wait()

    assert groups.run(work, 2) == [[4, 4, 4]] * 2


@pytest.mark.parametrize(("layout", "limits"), EACH_PATH)
def test_messages_keep_their_order_by_tag_and_can_come_from_any_source(layout, limits):
    def message(sender, number):
        return torch.arange(1 + 97 * (number % 3)) + 1000 * sender + number

    def work(rank):
        size, numbers = dist.get_world_size(), range(40)
        if rank > 0:
            works = [dist.isend(message(rank, n), 0, tag=n % 3) for n in numbers]
            dist.barrier()  # The sends must make progress meanwhile.
            assert all(work.wait() for work in works)
            return
        for tag in (2, 0, 1):
            expected = {sender: list(numbers[tag::3]) for sender in range(1, size)}
            while any(expected.values()):
                tensor = torch.empty(1 + 97 * tag, dtype=torch.int64)
                sender = dist.recv(tensor, tag=tag)
                assert torch.equal(tensor, message(sender, expected[sender].pop(0)))
        dist.barrier()

    groups.run(work, layout, limits)


def test_unexpected_messages_take_bounded_memory():
    def work(rank):
        tensor = torch.empty(2000)
        if rank == 0:
            works = [dist.isend(tensor.fill_(n).clone(), 1) for n in range(500)]
            dist.send(tensor, 1, tag=1)
            sent = sum(work.is_completed() for work in works)
            assert 0 < sent * tensor.nbytes <= transport.LIMITS.ring
            dist.barrier()
            assert all(work.wait() for work in works)
        else:
            dist.recv(tensor, 0, tag=1)
            dist.barrier()
            assert [dist.recv(tensor, 0) + tensor[-1].item() for _ in range(500)] == [*range(500)]

    groups.run(work, 2)


@pytest.mark.parametrize("layout", ["0011", "0001"])
def test_shared_data_cross_the_network_once_per_host(layout):
    def work(rank):
        def received_by_host(call):
            def count():
                dist.barrier()
                with open("/proc/thread-self/net/dev") as table:
                    received = int(table.read().split("eth0:")[1].split()[0])
                dist.barrier()
                return received

            before = count()
            call()
            return (count() - before) / part.nbytes

        part, whole = torch.ones(1 << 18), torch.ones(4, 1 << 18)
        return [
            received_by_host(lambda: dist.all_reduce(part)),
            received_by_host(lambda: dist.all_gather(list(whole), part)),
            received_by_host(lambda: dist.reduce_scatter(part, list(whole))),
            received_by_host(lambda: dist.broadcast(part, 3)),
        ]

    here = layout.count("0")
    assert groups.run(work, layout)[0] == pytest.approx([1, 4 - here, here, 1], rel=0.15)


@pytest.mark.parametrize("layout", [2, "001"])
def test_idle_and_waiting_ranks_sleep(layout):
    def work(rank):
        tensor = torch.ones(100_000)
        dist.all_reduce(tensor, async_op=True).wait()
        receive = dist.irecv(tensor, 1) if rank == 0 else None
        before = time.process_time()
        if rank == 1:
            threading.Event().wait(1.5)
            dist.send(tensor, 0)
        dist.barrier()
        assert receive is None or receive.wait()
        return time.process_time() - before

    assert max(groups.run(work, layout)) < 0.15
