"""The engine and what it returns."""

from shoal.compat.deepspeed._missing import explain_others
from shoal.compat.deepspeed.runtime import dataloader, engine, lr_schedules

__all__ = ["dataloader", "engine", "lr_schedules"]

explain_others(globals())
