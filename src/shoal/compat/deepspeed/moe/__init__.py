"""What scripts import from DeepSpeed's mixture of experts even when they use none."""

from shoal.compat.deepspeed.moe import utils

__all__ = ["utils"]
