"""Optimizers and learning-rate schedulers that torch lacks. They also work without an engine."""

# The rest of this folder runs an engine's optimizers on shards. It may import `comm` and below.
#
# To add an optimizer:
# 1. Write it as a plain torch optimizer in `algorithms.py`, and export it here.
# 2. Add its row to `registry.py`. Without a fused kernel it needs `WHOLE_SLICES` if it is
#    elementwise, and otherwise `WHOLE_PARAMETERS`.
# 3. For a fused kernel, add the loop to `csrc/kernels/`, its binding to `csrc/python/module.cpp`,
#    and a `FusedWrapper` to `fused.py`. Its row then names that, and needs only `ELEMENTS`.
# 4. Add it to `tests/optim/`, to `docs/reference/api.md` and, if DeepSpeed configs may name it, to
#    `compat/deepspeed/config/factories.py`.

from shoal.optim.algorithms import Lamb, Lion, MuonWithAdam
from shoal.optim.one_bit import OneBitAdam, OneBitLamb
from shoal.optim.schedules import LRRangeTest, OneCycle, WarmupCosineLR, WarmupDecayLR, WarmupLR

__all__ = [
    "LRRangeTest",
    "Lamb",
    "Lion",
    "MuonWithAdam",
    "OneBitAdam",
    "OneBitLamb",
    "OneCycle",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "WarmupLR",
]
