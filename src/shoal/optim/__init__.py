"""Optimizers and learning-rate schedulers that torch lacks. They also work without an engine."""

# The rest of this folder runs an engine's optimizers on shards. It may import `comm` and below.
#
# To add an optimizer:
# 1. Write it as a plain torch optimizer in `algorithms.py`, and export it here.
# 2. Add its row to the table in `registry.py`, which says what its step needs at once: elements,
#    whole parameters or everything. Without a row, rank 0 runs the whole step.
# 3. For a fused kernel, add the loop to `csrc/kernels/` and a `FusedWrapper` to `fused.py`, and
#    name that in the row. Only fused optimizers are sharded by element and can be offloaded.

from shoal.optim.algorithms import Lamb, Lion, MuonWithAdam
from shoal.optim.schedules import LRRangeTest, OneCycle, WarmupCosineLR, WarmupDecayLR, WarmupLR

__all__ = [
    "LRRangeTest",
    "Lamb",
    "Lion",
    "MuonWithAdam",
    "OneCycle",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "WarmupLR",
]
