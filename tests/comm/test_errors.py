"""Errors carry their facts as fields, whatever their messages say."""

import json
import os

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal.errors import Cause, RankFault, pack_error, unpack_error
from tests.support import groups, ranks, toys


@pytest.mark.parametrize(
    "error",
    [
        shoal.ShoalError("a"),
        shoal.ConfigError("b"),
        shoal.MismatchError("c"),
        shoal.CheckpointError("d"),
        shoal.RankFailure("e", [3, 1], [RankFault(1, Cause.RAISED, 7, "KeyError: 'x'")]),
    ],
)
def test_an_error_reaches_another_rank_with_its_type_and_fields(error):
    copy = unpack_error(*json.loads(json.dumps(pack_error(error))))
    assert (type(copy), copy.args, vars(copy)) == (type(error), error.args, vars(error))


@pytest.mark.parametrize("layout", [2, "01"])
def test_a_peers_message_is_not_mistaken_for_a_diagnosis(layout):
    text = "the parcel did not arrive\nIts latest calls were to the courier"

    def train(rank):
        _, engine = toys.start(toys.Net, placement="partitioned")
        if rank == 1:
            with pytest.raises(ValueError), engine._collective("barrier()"):
                raise ValueError(text)
            return os.getpid()
        with pytest.raises(shoal.RankFailure) as caught:
            engine.barrier()
            engine.barrier()
        return caught.value

    failure, pid = groups.run(train, layout)
    assert failure.faults == [RankFault(1, Cause.RAISED, pid, f"ValueError: {text}")]
    assert text in str(failure) and "engine.barrier()" not in str(failure)


def test_the_native_core_raises_shoals_own_error_for_a_wrong_call():
    def call(rank):
        dist.group.WORLD.allgather([[torch.ones(1)]], [torch.ones(1)])

    with groups.in_group(call, 2) as (function, size):
        assert {type(error) for error in ranks.errors(function, size)} == {shoal.ShoalError}
