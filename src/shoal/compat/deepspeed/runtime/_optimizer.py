"""The optimizer that `initialize` returns."""

from typing import Any, NoReturn

from torch.optim import Optimizer

from shoal._utils.torch_internals import STEPPED_FLAG
from shoal.compat.driver import Driver
from shoal.errors import ShoalError


class EngineOptimizer(Optimizer):
    """A view of the engine's optimizer, on which schedulers can be built."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self.optimizer = driver, driver.optimizer
        setattr(self, STEPPED_FLAG, True)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def overflow(self) -> bool:
        return bool(self._driver.last_step and self._driver.last_step.skipped)

    @property
    def loss_scale(self) -> float:
        return self._driver.loss_scale.value

    cur_scale = loss_scale

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._driver.zero_grad()

    def step(self, closure: Any = None) -> NoReturn:
        raise ShoalError("Call the engine's step(), which also clips and advances the scheduler.")

    def state_dict(self) -> dict[str, Any]:
        """Torch's layout, with only this rank's shard of each tensor. It cannot be loaded."""
        state, groups, start = dict[int, Any](), [], 0
        for group in self.param_groups:
            shards = dict(enumerate(map(self._driver.state_shard, group["params"]), start))
            groups.append(group | {"params": list(shards)})
            state |= {index: shard for index, shard in shards.items() if shard}
            start += len(shards)
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise ShoalError(
            "This optimizer's state is sharded over the ranks. Use the engine's save_checkpoint() "
            "and load_checkpoint(), or load a full state dict before initialize()."
        )
