"""The driver of a prepared optimizer, whose script has a say between the clipping and the step."""

from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shoal.compat.driver import Driver
from shoal.config import Config
from shoal.engine.step import StepStats
from shoal.errors import ShoalError
from shoal.sharding.grads.capture import GradPlaceholder

_WAY_OUT = (
    "To see or change a gradient, use parameter.register_hook(), and to leave a parameter alone, "
    "use requires_grad_(False). The norm is in the Trainer's log, or comes from clip_grad_norm_()."
)


class OptimizerDriver(Driver):
    """Once the norm has been read, `.grad` has a placeholder, so that no edit of it is lost."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, config: Config) -> None:
        super().__init__(model, optimizer, config)
        self.divisor = 1.0  # Of the coming step's gradient.
        self._placeholders: dict[int, _Summed] = {}
        self._shown: list[int] = []

    def norm(self) -> float:
        self._divide()
        norm, model = super().norm(), self._state.model
        self._shown = [
            index
            for index, spec in enumerate(model.specs)
            if spec.role.updated and model.parameters[index].requires_grad
        ]
        for index in self._shown:
            if index not in self._placeholders:
                self._placeholders[index] = _Summed(model.parameters[index])
            model.parameters[index].grad = self._placeholders[index]
        return norm

    def step(self, clip_norm: float | None, schedule: dict[str, Any] | None) -> StepStats:
        self._divide()
        self._hide_placeholders()
        return super().step(clip_norm, schedule)

    def zero_grad(self) -> None:
        self._hide_placeholders()
        self.divisor = 1.0
        super().zero_grad()

    def notice_clearing(self) -> None:
        model = self._state.model
        if self._shown and all(model.parameters[index].grad is None for index in self._shown):
            self.zero_grad()
        for index in self._shown:
            if model.parameters[index].grad is not self._placeholders[index]:
                raise ShoalError(
                    f"The `.grad` of {model.specs[index].name!r} was set before the optimizer's "
                    f"step, which does not read it. {_WAY_OUT}"
                )
        super().notice_clearing()

    def of_all_replicas(self, own: list[Any]) -> list[Any]:
        """Their lists of plain values, joined. All ranks call it."""
        with self.engine._collective("the weighing of the losses"):
            lists = self._state.channel.all_gather(own)
        return [value for theirs in self._state.mesh.per_replica(lists) for value in theirs]

    def _divide(self) -> None:
        self.notice_clearing()
        divisor, self.divisor = self.divisor, 1.0
        if divisor != 1:
            summed = self.engine._finish_reduction()
            self._state.model.gradients.final = replace(
                summed, divisor=divisor, norm=summed.norm / divisor, loss=summed.loss / divisor
            )

    def _hide_placeholders(self) -> None:
        while self._shown:
            self._state.model.parameters[self._shown.pop()].grad = None


class _Summed(GradPlaceholder):
    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise ShoalError(
            f"`.grad` has no values, as each rank holds only a shard of the gradient. {_WAY_OUT}"
        )
