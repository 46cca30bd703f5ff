"""The optimizer that `prepare` returns."""

from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from shoal.compat.hf._driver import OptimizerDriver
from shoal.errors import ShoalError


class EngineOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """It owns the engine, and so the state lasts as long as it does."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer, device_placement=False)
        self.driver: OptimizerDriver | None = None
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
        self._require_unsharded()
        return super().state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._require_unsharded()
        super().load_state_dict(state_dict)

    def _require_unsharded(self) -> None:
        if self.driver:
            raise ShoalError(
                "This optimizer's state is spread over the ranks. Use the accelerator's "
                "save_state() and load_state(), or load a whole state dict before prepare()."
            )
