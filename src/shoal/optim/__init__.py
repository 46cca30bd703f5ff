"""Turns summed gradients into new weights. It exports optimizers and schedules that torch lacks."""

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
