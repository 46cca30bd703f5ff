"""A Trainer's micro-batches up to the next step. A pipeline runs them together, with the last."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shoal._utils.patching import patched
from shoal.errors import ShoalError


class Accumulation:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._accelerator = trainer, trainer.accelerator
        self._runs: list[Callable[[Any], Any]] = []
        self._inputs: list[Any] = []
        self._results: list[Any] = []

    def add(self, run: Callable[[Any], Any], inputs: Any) -> list[Any]:
        """`run(inputs)` calls `training_step`. With a step's last, it returns all their results."""
        if self._accelerator.pipeline_size == 1:
            self._results.append(run(inputs))
        else:
            self._runs.append(run)
            self._inputs.append(inputs)
        if not self._accelerator.sync_gradients:
            return []
        results = self._run_pipeline() if self._runs else self._results
        self._runs, self._inputs, self._results = [], [], []
        return results

    def _run_pipeline(self) -> list[Any]:
        driver = self._accelerator.drivers[0]
        driver.sync_zero_grad()
        self._trainer.model.train()
        with patched(self._accelerator, stage_group=driver.data_axis):
            outcomes = driver.engine.forward_backward(enumerate(self._inputs), self._find_loss)
        return [each["result"] for each in outcomes]

    def _find_loss(self, numbered: tuple[int, Any]) -> dict[str, Any]:
        (number, inputs), losses = numbered, []

        def backward(loss: Tensor, **_: Any) -> None:
            losses.append({"loss": loss, "weight": self._accelerator.loss_weight(loss)})

        with patched(self._accelerator, backward=backward):
            result = self._runs[number](inputs)
        if len(losses) != 1:
            raise ShoalError(
                f"training_step has called accelerator.backward() {len(losses)} times, and a "
                "pipeline runs one backward pass for each micro-batch. Add the losses up."
            )
        return losses[0] | {"result": result}
