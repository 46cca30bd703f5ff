"""Compiling in tests. It is slow, so where the ranks may differ, only rank 0 compiles."""

import warnings

import torch
import torch.distributed as dist

from shoal.sharding.compiled import graphs


def prepare(block_backend="aot_eager"):
    warnings.filterwarnings("default", "The .grad attribute")  # Dynamo hides it itself.
    warnings.filterwarnings("ignore", "Offload to the host saves nothing")
    graphs.BACKEND = block_backend
    # Transformers' layers need this to be checkpointed in one graph, with or without Shoal.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def whole(function, backend="aot_eager", fullgraph=True):
    prepare()
    if dist.get_rank():
        return function
    return torch.compile(function, backend=backend, fullgraph=fullgraph)


def graph_count():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
