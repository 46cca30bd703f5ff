"""DeepSpeed's mixture-of-experts layer."""

from shoal.compat.deepspeed.moe import layer, utils

__all__ = ["layer", "utils"]
