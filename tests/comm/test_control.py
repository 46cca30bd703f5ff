"""One conformance suite for the control group, in shared memory and across hosts."""

import math
import random

import numpy as np
import pytest
import torch

import shoal
from shoal.comm.control import bootstrap, exchange, totals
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


def terms_of(rank):
    draw = random.Random(rank)
    wide = [math.ldexp(draw.uniform(-1, 1), draw.randint(-1074, 1000)) for _ in range(300)]
    return {
        "wide": wide,
        "close": [draw.gauss(0, 1) for _ in range(5000)],
        "cancelling": [[1e300, -5e-324, -1e300][rank], 0.0],
        "none": [],
        "infinite": [[1.0, -math.inf, 2.0][rank]],
        "overflowing": [1.7e308],
        "undefined": [[math.inf, -math.inf, 0.0][rank]],
    }


@each_transport
def test_totals_are_exact_and_tell_which_facts_differ(layout):
    def add(rank):
        channel, terms = Channel(bootstrap.join(30), 30), terms_of(rank)
        sums = {name: totals.fixed_sum(each) for name, each in terms.items()}
        assert sums == {k: totals.fixed_sum_of_array(np.array(v)) for k, v in terms.items()}
        return totals.all_reduce(channel, {"same": ["é", 1.5], "own": rank == 1}, sums)

    expected = {
        name: math.fsum(term for rank in range(3) for term in terms_of(rank)[name])
        for name in ("wide", "close", "cancelling", "none", "infinite")
    }
    for agreed, sums in groups.run(add, layout):
        assert math.isnan(sums.pop("undefined")) and sums.pop("overflowing") == math.inf
        assert (agreed, sums) == ({"same"}, expected)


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
    hybrid = Mesh(shoal.Config(tensor_parallel=2, replicas=2), rank=13, ranks=16)
    assert (hybrid.partition.ranks, hybrid.replicate.ranks) == ([9, 11, 13, 15], [5, 13])
    assert mesh.per_replica(range(16)) == [0, 4, 8, 12]
