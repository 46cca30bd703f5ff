"""The optimizer that `prepare` returns."""

from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from shoal.compat.driver import Driver, local_optimizer_state
from shoal.errors import ShoalError


class EngineOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """It owns the engine, and so the state lasts as long as it does."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer, device_placement=False)
        self.driver: Driver | None = None
        self.usual_limit: float | None = None
        self.limit: float | None = None  # For the coming step alone.

    def step(self, closure: Any = None) -> None:
        if closure:
            raise ShoalError("A sharded step cannot evaluate the loss again. Give it no closure.")
        if self.gradient_state.sync_gradients and self.driver and self.driver.has_gradients:
            limit, self.limit = self.limit or self.usual_limit, None
            self._is_overflow = self.driver.step(limit, None).skipped

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients and self.driver:
            self.driver.zero_grad()
            self.limit = None

    def state_dict(self) -> Any:
        return local_optimizer_state(self.driver) if self.driver else super().state_dict()
