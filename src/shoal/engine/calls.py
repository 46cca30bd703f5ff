"""How every call of an engine begins: with a check that it may run, and the ranks' arrival."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from shoal.checkpoint.engine_state import EngineState
from shoal.checkpoint.load.loader import Loader
from shoal.errors import ShoalError
from shoal.parallel.parallel_model import ParallelModel
from shoal.sharding.grads.order import enter_collective


class Calls:
    def __init__(self, state: EngineState, parallel: ParallelModel | None, loader: Loader) -> None:
        self._state, self._loader = state, loader
        self._experts = parallel.expert_server if parallel else None
        self.is_closed = False
        self.backward_for_nothing: Callable[[Tensor], None] = lambda _: None

    def collective(
        self, name: str, purpose: str = "", ends_step: bool = False
    ) -> AbstractContextManager[None]:
        """The context of a call that all ranks make."""
        self.serve_experts()
        enter_collective()
        if ends_step:
            self._state.model.end_accumulation()
        return self._state.channel.collective(name, purpose)

    def all_gather(self, name: str, value: Any) -> list[Any]:
        with self.collective(name):
            return self._state.channel.all_gather(value)

    def serve_experts(self) -> None:
        if self._experts:
            self._experts.serve(self.backward_for_nothing)

    def check_open(self) -> None:
        if self.is_closed:
            raise ShoalError("This engine is closed. Make a new one.")

    def check_usable(self, call: str, needs_optimizer: bool = False, loads: bool = False) -> None:
        self.check_open()
        model = self._state.model
        if model.partial_update:
            self._state.channel.control.check()
            model.partial_update.raise_error()
        if self._loader.is_partially_updated and not loads:
            raise ShoalError(f"{call} cannot run, as a load failed halfway. Load again first.")
        if model.is_gathered:
            raise ShoalError(f"{call} cannot run inside gathered(). Leave that block first.")
        if needs_optimizer and not self._state.optimizers.wrappers:
            raise ShoalError(f"{call} needs an optimizer, and this engine was made without one.")
