"""The optimizer that `Accelerator.prepare` returns, its driver, and what replaces dummies."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer

from shoal.comm.mesh import Axis
from shoal.compat.deepspeed._logs import StepLogs
from shoal.compat.deepspeed.config import factories
from shoal.compat.deepspeed.config.settings import Settings
from shoal.compat.driver import Driver
from shoal.errors import ConfigError


class OptimizerDriver(Driver):
    @property
    def data_axis(self) -> Axis:
        return self._state.mesh.data

    def gather_replicas(self, local: list[Any]) -> list[Any]:
        """Concatenates one list of plain values from each replica. All ranks call it."""
        with self.engine._collective("the weighting of the losses"):
            lists = self._state.channel.all_gather(local)
        return [value for theirs in self._state.mesh.per_replica(lists) for value in theirs]


class EngineOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """It owns the engine, so the optimizer state lives as long as it does."""

    def __init__(self, optimizer: Optimizer, frozen: list[Driver]) -> None:
        """`frozen` models keep at each step what all ranks have done to their weights."""
        super().__init__(optimizer, device_placement=False)
        self._frozen = frozen
        self.driver: OptimizerDriver | None = None
        self.clip_norm: float | None = None  # From the config.
        self.logs: StepLogs | None = None  # If there is a DeepSpeed config.
        self.batch_size = 1  # Over all ranks, for the logs.

    def step(self, closure: Any = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        if closure:
            with torch.enable_grad():
                closure()
        if self.driver and (self.driver.has_gradients or self.driver.has_assigned_gradients):
            with self.timing("step"):  # Under DeepSpeed, the step clears the gradients.
                stats = self.driver.step(self.clip_norm, {}, clears=bool(self.logs))
            self._is_overflow = stats.skipped
            for driver in self._frozen:
                driver.commit_edits("step()")
            if self.logs:
                self.logs.after_step(stats, self.batch_size, stats.step * self.batch_size)

    def timing(self, phase: str) -> AbstractContextManager[None]:
        return self.logs.timing(phase) if self.logs else nullcontext()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients and self.driver:
            self.driver.zero_grad()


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
