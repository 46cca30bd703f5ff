"""`DeepSpeedEngine`, and the optimizer, data loader and schedulers that come with it."""

from shoal.compat.deepspeed.runtime import dataloader, engine, lr_schedules, pipe, utils

__all__ = ["dataloader", "engine", "lr_schedules", "pipe", "utils"]
