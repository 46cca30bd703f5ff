"""One conformance suite for the control group, in shared memory and across hosts."""

import math

import pytest
import torch

import shoal
from shoal.comm.control import bootstrap, exchange
from shoal.comm.control.channel import Channel
from shoal.comm.mesh import Mesh
from tests.support import groups

each_transport = pytest.mark.parametrize("layout", [3, "001"])


def values_of(rank):
    draw = torch.Generator().manual_seed(rank)
    return [
        None,
        {"text": f"é\0\udc80{rank}", "big": 10**30 + rank, "infinite": -math.inf},
        [torch.randn(3, 5, generator=draw).T, {"inside": torch.tensor(rank == 1)}, 7],
        torch.randn(2, generator=draw).bfloat16(),
        torch.empty(0, rank),
        "x" * (1010 + rank),  # Around the size that one all-gather takes.
        torch.randn(70_000 * rank, dtype=torch.complex64, generator=draw),
    ]


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
    elif isinstance(expected, dict):
        assert_same(*([*each, *each.values()] for each in (found, expected)))
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


@each_transport
def test_every_rank_gets_every_value(layout):
    def gather(rank):
        channel, by_rank = Channel(bootstrap.join(30), 30), list(map(values_of, range(3)))
        for values in map(list, zip(*by_rank, strict=True)):
            assert_same(channel.all_gather(values[rank]), values)
            assert_same(channel.broadcast(values[rank], source=2), values[2])
            assert_same(exchange.all_gather(torch.distributed.group.WORLD, values[rank]), values)
        tensors = [torch.full((2,), rank + 0.5)] * rank
        assert_same(channel.broadcast_tensors(tensors, source=2), [torch.full((2,), 2.5)] * 2)

    groups.run(gather, layout)


@each_transport
def test_ranks_that_disagree_are_named_and_may_continue(layout):
    def compare(rank):
        channel = Channel(bootstrap.join(30), 30)
        channel.require_same({"rate": "1"}, "settings", "")
        with pytest.raises(shoal.MismatchError, match="rate is\n  ranks 0, 2: 0\n  rank 1: 1"):
            channel.require_same({"seed": "0", "rate": str(rank % 2)}, "settings", "")
        with pytest.raises(shoal.ConfigError, match="no space") as caught, channel.sync_errors():
            if rank == 1:
                raise shoal.ConfigError("no space")
        return channel.all_gather(caught.value.is_from_peer)

    assert groups.run(compare, layout) == [[True, False, True]] * 3


def test_the_axes_of_a_mesh():
    config = shoal.Config(tensor_parallel=2, sequence_parallel=2, expert_parallel=4)
    mesh = Mesh(config, rank=13, ranks=16)
    axes = {name: getattr(mesh, name) for name in ("data", "sequence", "tensor", "expert")}
    assert {name: (axis.ranks, axis.rank) for name, axis in axes.items()} == {
        "data": ([1, 5, 9, 13], 3),
        "sequence": ([13, 15], 0),
        "tensor": ([12, 13], 1),
        "expert": ([9, 11, 13, 15], 2),
    }
    assert (mesh.replica.ranks, mesh.shard.ranks) == ([12, 13, 14, 15], [5, 13])
    assert mesh.per_replica(range(16)) == [0, 4, 8, 12]
