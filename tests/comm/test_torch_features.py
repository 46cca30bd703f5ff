"""Torch's own distributed features over the backend, each against one plain process."""

import copy
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import shoal
from tests.support import groups, ranks

LAYOUTS = [2, 3, "0011"]


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 24), nn.Tanh(), nn.Linear(24, 7))


def train(network, share=lambda batch: batch):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    for step in range(3):
        batch = torch.randn(12, 7, generator=torch.Generator().manual_seed(step))
        network(share(batch)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in network.parameters()]


def own_rows(batch):
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def run_without_gloo(work, layout):
    def checked(rank):
        work(rank)
        for group in dist.distributed_c10d._world.pg_map:
            if isinstance(layout, int):
                assert group.endpoint.gloo._get_sequence_number_for_group() == 1  # From init.

    groups.run(checked, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ddp(layout):
    def work(rank):
        for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}, None):
            wrapped = nn.parallel.DistributedDataParallel(
                model(), bucket_cap_mb=1e-4, **options or {}
            )
            if options is None:
                wrapped.register_comm_hook(None, default_hooks.allreduce_hook)
            assert_close(train(wrapped, own_rows), train(model()))

    run_without_gloo(work, layout)


def test_ddp_raises_when_a_peer_has_gone():
    def work(rank):
        wrapped = nn.parallel.DistributedDataParallel(model())
        if rank == 0:
            wrapped(torch.ones(1, 7)).sum().backward()

    assert "Rank 1 (pid" in str(groups.outcomes(work, 2)[0].error)


@pytest.mark.medium
@pytest.mark.parametrize("layout", LAYOUTS)
def test_fsdp2_and_distributed_checkpoint(layout, tmp_path):
    def sharded():
        network, mesh = model(), init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (network[0], network[2], network):
            fully_shard(module, mesh=mesh)
        return network

    def work(rank):
        warnings.filterwarnings("ignore", "FSDP2-wrapped module")
        trained, loaded = sharded(), sharded()
        assert_close(train(trained, own_rows), expected := train(model()))
        dcp.save(trained.state_dict(), checkpoint_id=tmp_path)
        dcp.load(loaded.state_dict(), checkpoint_id=tmp_path)
        assert_close([p.full_tensor() for p in loaded.parameters()], expected)

    run_without_gloo(work, layout)


@pytest.mark.medium
@pytest.mark.parametrize("layout", [4, "0011"])
def test_dtensor_and_tensor_parallelism_on_a_two_dimensional_mesh(layout):
    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        whole = torch.arange(35.0).view(5, 7)
        distributed = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
        assert_close((distributed @ distributed.T).full_tensor(), whole @ whole.T)
        assert_close(distributed.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        assert_close(train(parallelize_module(model(), mesh["tensor"], plan)), train(model()))

    run_without_gloo(work, layout)


@pytest.mark.parametrize("layout", [3, "001"])
def test_pipelining(layout):
    def work(rank):
        warnings.simplefilter("ignore")
        whole = nn.Sequential(*(copy.deepcopy(model()) for _ in range(3)))
        part, batch, target = copy.deepcopy(whole[rank]), torch.randn(12, 7), torch.randn(12, 7)
        stage = PipelineStage(part, rank, 3, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
        schedule.step(*[batch][: rank == 0], **({"target": target} if rank == 2 else {}))
        nn.functional.mse_loss(whole(batch), target).backward()
        assert_close(
            [p.grad for p in part.parameters()], [p.grad for p in whole[rank].parameters()]
        )

    run_without_gloo(work, layout)


def test_functional_collectives_objects_and_compiled_code():
    def work(rank):
        warnings.simplefilter("ignore")
        world, ours = dist.group.WORLD, torch.arange(4.0) + rank
        total = 2 * torch.arange(4.0) + 1
        pending = functional.all_reduce(ours, "sum", world)
        dist.all_reduce(pending)  # It arrives wrapped, and must be waited for.
        assert_close(pending + 0, 2 * total)
        assert_close(functional.all_gather_tensor(ours, 0, world)[4:], torch.arange(1.0, 5))
        assert_close(
            functional.reduce_scatter_tensor(ours, "avg", 0, world) + 0, own_rows(total) / 2
        )
        swapped = functional.all_to_all_single(ours, None, None, world) + 0
        assert swapped.tolist() == [2 * rank, 2 * rank + 1, 2 * rank + 1, 2 * rank + 2]

        @torch.compile(backend="aot_eager", fullgraph=True)
        def compiled(tensor):
            doubled = tensor * 2
            dist.all_reduce(doubled)
            return doubled

        assert_close(compiled(ours), 2 * total)
        dist.all_gather_object(found := [None, None], {"rank": "é" * rank})
        assert found == [{"rank": ""}, {"rank": "é"}]

    run_without_gloo(work, 2)


def test_the_groups_short_overloads():
    def work(rank):
        world, timeout = dist.group.WORLD, timedelta(seconds=30)
        fresh = lambda: torch.tensor([rank + 1.0])  # noqa: E731
        pair = [fresh(), fresh()]
        for call, expected in [
            (lambda t: world.allreduce(t), 3),
            (lambda t: world.allreduce([t], dist.ReduceOp.MAX, timeout), 2),
            (lambda t: world.allreduce(t, op=dist.ReduceOp.MIN), 1),
            (lambda t: world.broadcast(t, 1), 2),
            (lambda t: world.reduce(t, root=0, timeout=timeout), 2 if rank else 3),
            (lambda t: world.reduce_scatter(t, [fresh(), fresh() * 2]), 3 * (rank + 1)),
            (lambda t: world.scatter(t, [] if rank else [fresh() * 5, fresh() * 6], 0), 5 + rank),
            (lambda t: world.barrier(), rank + 1),
            (lambda t: world.gather(pair if rank else [], t, 1), rank + 1),
            (lambda t: world.allgather(pair, t), rank + 1),
        ]:
            call(tensor := fresh()).wait()
            assert tensor.item() == expected
        assert torch.cat(pair).tolist() == [1, 2]
        assert dist.get_backend() == world.name() == "shoal"

    run_without_gloo(work, 2)


def test_unusual_tensors():
    class Tagged(torch.Tensor):
        pass

    def work(rank):
        values = torch.tensor([1 + 2j, 3 - 1j]) * (rank + 1)
        total = torch.tensor([1 + 2j, 3 - 1j]) * 3
        for tensor, expected in [
            (nn.Parameter(values.real.clone()), total.real),
            (values.real.clone().as_subclass(Tagged), total.real),
            (values.clone().conj(), total.conj()),
            (values.clone().conj().imag, -total.imag),
            (values.real.to_sparse(), total.real),
        ]:
            dist.group.WORLD.allreduce(tensor).wait()
            assert tensor.to_dense().tolist() == expected.tolist()

    groups.run(work, 2)


def test_other_devices_are_staged_through_the_host():
    def work(rank):
        from torch._lazy import ts_backend

        ts_backend.init()
        on_device = lambda *values: torch.tensor(values).to("lazy")  # noqa: E731
        tensor, outputs = on_device(1.0 + rank, 5.0), [on_device(0.0, 0.0) for _ in range(2)]
        dist.all_gather(outputs, tensor)
        dist.all_reduce(tensor, async_op=True).wait()
        dist.broadcast(shared := on_device(7.0 + rank), 1)
        return [each.cpu().tolist() for each in (*outputs, tensor, shared)]

    assert groups.run(work, 2) == [[[1, 5], [2, 5], [3, 10], [8]]] * 2


def test_the_profiler_sees_each_call():
    def work(rank):
        warnings.simplefilter("ignore")
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(2, 3))
            dist.broadcast(torch.ones(4), 0, async_op=True).wait()
        return [(e.name, e.input_shapes) for e in profile.events() if e.name.startswith("shoal:")]

    assert groups.run(work, 2)[0] == [
        ("shoal:all_reduce", [[2, 3]]),
        ("shoal:broadcast", [[4]]),
        ("shoal:wait", []),
    ]


def test_an_engine_starts_this_backend():
    def alone(rank):
        shoal.Engine(model())
        return dist.get_backend()

    assert ranks.run(alone, 2) == ["shoal"] * 2


@pytest.mark.gpu
def test_cuda_tensors_go_to_nccl_and_symmetric_ones_to_torch():
    size = min(torch.cuda.device_count(), 2)

    def work(rank):
        torch.cuda.set_device(rank)
        tensor = torch.arange(4.0, device="cuda")
        dist.all_reduce(tensor)
        dist.all_gather(gathered := list(torch.empty(size, 4, device="cuda")), tensor)
        dist.barrier()
        assert gathered[-1].tolist() == [0, size, 2 * size, 3 * size]
        assert groups.endpoint().native.path_counts()["small"] == 3  # Two to join, and the barrier.
        shared = shoal.symmetric.empty(4, device="cuda")
        shared.put((rank + 1) % size, tensor)
        shared.barrier()
        assert torch.equal(shared.local, tensor)

    groups.run(work, size)
