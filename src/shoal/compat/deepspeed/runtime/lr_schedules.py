"""The schedules, where DeepSpeed has them."""

from shoal.compat.deepspeed._missing import explain_others
from shoal.compat.deepspeed.config.factories import SCHEDULES
from shoal.optim.schedules import LRRangeTest, OneCycle, WarmupCosineLR, WarmupDecayLR, WarmupLR

__all__ = ["LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]

VALID_LR_SCHEDULES = list(SCHEDULES)

explain_others(globals())
