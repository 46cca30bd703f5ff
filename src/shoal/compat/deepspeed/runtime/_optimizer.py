"""The optimizer that `initialize` returns."""

from typing import Any, NoReturn

from torch.optim import Optimizer

from shoal.compat.driver import Driver, local_optimizer_state
from shoal.errors import ShoalError


class EngineOptimizer(Optimizer):
    """A view of the engine's optimizer, on which schedulers can be built."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self.optimizer = driver, driver.optimizer
        self._opt_called = True  # Torch's schedulers would warn that it has taken no step.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def overflow(self) -> bool:
        return bool(self._driver.latest and self._driver.latest.skipped)

    @property
    def loss_scale(self) -> float:
        return self._driver.loss_scale.value

    cur_scale = loss_scale

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._driver.zero_grad()

    def step(self, closure: Any = None) -> NoReturn:
        raise ShoalError("Call the engine's step(), which also clips and advances the scheduler.")

    def state_dict(self) -> dict[str, Any]:
        """This rank's part, to look at."""
        return local_optimizer_state(self._driver)

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise ShoalError(
            "This optimizer's state is spread over the ranks. Use the engine's save_checkpoint() "
            "and load_checkpoint(), or load a whole state dict before initialize()."
        )
