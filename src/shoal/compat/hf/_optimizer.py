"""The optimizer that `Accelerator.prepare` returns, its driver, and what replaces dummies."""

from dataclasses import replace
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer

from shoal.compat.deepspeed.config import factories
from shoal.compat.deepspeed.config.settings import Settings
from shoal.compat.driver import Driver
from shoal.config import Config
from shoal.engine.step import StepStats
from shoal.errors import ConfigError, ShoalError
from shoal.sharding.grads.capture import GradPlaceholder

_REMEDY = (
    "To see or change a gradient, use parameter.register_hook(), and to leave a parameter alone, "
    "use requires_grad_(False). The norm is in the Trainer's log, or comes from clip_grad_norm_()."
)


class OptimizerDriver(Driver):
    """Callbacks run between the clipping and the step. Placeholders catch edits of `.grad`."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, config: Config) -> None:
        super().__init__(model, optimizer, config)
        self.divisor = 1.0  # The next step's gradient is divided by it.
        self._placeholders: dict[int, _ReducedGrad] = {}
        self._installed: list[int] = []  # The parameters whose `.grad` is a placeholder now.

    def norm(self) -> float:
        self._apply_divisor()
        norm, model = super().norm(), self._state.model
        self._installed = [
            index
            for index, spec in enumerate(model.specs)
            if spec.role.is_updatable and model.parameters[index].requires_grad
        ]
        for index in self._installed:
            if index not in self._placeholders:
                self._placeholders[index] = _ReducedGrad(model.parameters[index])
            model.parameters[index].grad = self._placeholders[index]
        return norm

    def step(self, clip_norm: float | None, schedule: dict[str, Any] | None) -> StepStats:
        self._apply_divisor()
        self._remove_placeholders()
        return super().step(clip_norm, schedule)

    def zero_grad(self) -> None:
        self._remove_placeholders()
        self.divisor = 1.0
        super().zero_grad()

    def sync_zero_grad(self) -> None:
        model = self._state.model
        gradients = [model.parameters[index].grad for index in self._installed]
        if gradients and all(gradient is None for gradient in gradients):
            self.zero_grad()
        for index in self._installed:
            if model.parameters[index].grad is not self._placeholders[index]:
                raise ShoalError(
                    f"The `.grad` of {model.specs[index].name!r} was set before the optimizer's "
                    f"step, which does not read it. {_REMEDY}"
                )
        super().sync_zero_grad()

    def gather_replicas(self, local: list[Any]) -> list[Any]:
        """Concatenates one list of plain values from each replica. All ranks call it."""
        with self.engine._collective("the weighting of the losses"):
            lists = self._state.channel.all_gather(local)
        return [value for theirs in self._state.mesh.per_replica(lists) for value in theirs]

    def _apply_divisor(self) -> None:
        self.sync_zero_grad()
        divisor, self.divisor = self.divisor, 1.0
        if divisor != 1:
            reduced = self.engine._finish_reduction()
            self._state.model.gradients.final = replace(
                reduced, divisor=divisor, norm=reduced.norm / divisor, loss=reduced.loss / divisor
            )

    def _remove_placeholders(self) -> None:
        while self._installed:
            self._state.model.parameters[self._installed.pop()].grad = None


class _ReducedGrad(GradPlaceholder):
    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise ShoalError(
            f"`.grad` has no values, as each rank holds only a shard of the gradient. {_REMEDY}"
        )


class EngineOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """It owns the engine, so the optimizer state lives as long as it does."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, device_placement=False)
        self.driver: OptimizerDriver | None = None
        self.clip_norm: float | None = None  # From the config.
        self.next_clip_norm: float | None = None  # From clip_grad_norm_(), for the next step only.

    def step(self, closure: Any = None) -> None:
        if closure:
            raise ShoalError("A sharded step cannot evaluate the loss again. Give it no closure.")
        if self.gradient_state.sync_gradients and self.driver and self.driver.has_gradients:
            limit, self.next_clip_norm = self.next_clip_norm or self.clip_norm, None
            self._is_overflow = self.driver.step(limit, None).skipped

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients and self.driver:
            self.driver.zero_grad()
            self.next_clip_norm = None

    def state_dict(self) -> Any:
        self._require_unsharded()
        return super().state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._require_unsharded()
        super().load_state_dict(state_dict)

    def _require_unsharded(self) -> None:
        if self.driver:
            raise ShoalError(
                "This optimizer's state is sharded over the ranks. Use the accelerator's "
                "save_state() and load_state(), or load a full state dict before prepare()."
            )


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
