"""The learning-rate schedules, under DeepSpeed's import path."""

from shoal.compat.deepspeed.config.factories import SCHEDULES
from shoal.optim.schedules import LRRangeTest, OneCycle, WarmupCosineLR, WarmupDecayLR, WarmupLR

__all__ = ["LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]

VALID_LR_SCHEDULES = list(SCHEDULES)
