"""Builds the optimizer and scheduler for Accelerate's `DummyOptim` and `DummyScheduler`."""

from typing import Any

from torch import nn

from shoal.compat.deepspeed.config import factories
from shoal.compat.deepspeed.config.settings import Settings
from shoal.errors import ConfigError


def build_optimizer(settings: Settings | None, models: nn.Module, dummy: Any) -> Any:
    if not settings or not settings.has_section("optimizer"):
        raise ConfigError("A DummyOptim needs a DeepSpeed config with an optimizer section.")
    given = {"lr": dummy.lr, "weight_decay": dummy.weight_decay, **dummy.kwargs}
    settings.fill({f"optimizer.params.{name}": (given[name], name) for name in given})
    return factories.build_optimizer(settings, models, dummy.params)


def build_scheduler(settings: Settings | None, optimizer: Any, dummy: Any) -> Any:
    if dummy.lr_scheduler_callable:
        return dummy.lr_scheduler_callable(optimizer)
    if not settings or not settings.has_section("scheduler"):
        raise ConfigError("A DummyScheduler needs a DeepSpeed config with a scheduler section.")
    given = {
        "warmup_min_lr": 0,
        "warmup_max_lr": optimizer.param_groups[0]["lr"],
        "warmup_num_steps": max(dummy.warmup_num_steps, 1),
        "total_num_steps": dummy.total_num_steps,
    }
    settings.fill({f"scheduler.params.{name}": (given[name], name) for name in given})
    return factories.build_scheduler(settings, optimizer)
