"""When `ulimit -f` causes a failure, the error names it on every rank."""

import resource

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shoal
from shoal import CheckpointError, ConfigError, symmetric
from tests.support import ranks

LIMIT = 8_000_000
NAMED = "`ulimit -f` limits a file to 8 MB"


def set_limit(size=LIMIT):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def start(width, **settings):
    model = nn.Linear(width, 2000)
    return shoal.Engine(model, torch.optim.Adam(model.parameters()), shoal.Config(**settings))


@pytest.mark.sweep
@pytest.mark.parametrize("size", [2, 1, 3])
def test_the_engine_the_offload_file_and_a_checkpoint_name_the_limit(tmp_path, size):
    def work(rank):
        set_limit()
        with pytest.raises(ConfigError, match=f"shared memory.*{NAMED}"):
            start(4000, placement="shared")
        with pytest.raises(CheckpointError, match=NAMED):
            start(4000, placement="partitioned").save(tmp_path)
        start(10).save(tmp_path)
        with pytest.raises(ConfigError, match=f"optimizer state.*{NAMED}"):
            offload = shoal.Offload(optimizer="disk", folder=tmp_path)
            start(4000, placement="partitioned", offload=offload)

    ranks.run(work, size)


def test_a_limit_below_the_control_groups_segment_is_named():
    for error in ranks.errors(lambda rank: (set_limit(1000), start(10)), 2):
        assert isinstance(error, ConfigError) and "`ulimit -f` limits a file to 1.0 kB" in str(
            error
        )


def test_a_process_group_names_the_limit():
    def work(rank):
        set_limit(1_000_000)
        dist.init_process_group("shoal")
        dist.barrier()

    for error in ranks.errors(work, 2):
        assert isinstance(error, ConfigError) and "`ulimit -f` limits a file to 1 MB" in str(error)


def test_symmetric_memory_names_the_limit():
    def work(rank):
        dist.init_process_group("shoal")
        set_limit()
        with pytest.raises(ConfigError, match=NAMED):
            symmetric.empty(LIMIT)
        assert symmetric.empty(5).local.shape == (5,)

    ranks.run(work, 2)
