"""What the training loop asks of an objective."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from shoal.engine import Engine
from shoal.recipes.datasets.packing import Packer
from shoal.recipes.datasets.samples import Sample
from shoal.recipes.objectives.frozen import FrozenModel
from shoal.recipes.train.recipe import Recipe

MicroBatches = Iterable[list[Sample]]  # This rank's. It can be looped over more than once.


class Loss(NamedTuple):
    loss: Tensor
    weight: int  # The count that it is the mean of.
    tokens: int  # That the trained model has read.
    metrics: Mapping[str, Tensor] = {}  # Values for each sample, of which the mean is logged.


@dataclass
class Objective:
    engine: Engine
    model: Any
    packer: Packer
    frozen: FrozenModel | None  # The reference or the teacher.
    tokenizer: Any
    recipe: Recipe

    metrics: ClassVar[tuple[str, ...]] = ()

    def losses(self, micro_batches: MicroBatches) -> list[Loss]:
        """Collective. With gradients on, it also runs their backward passes."""
        inputs = self.prepare(micro_batches)
        results = self.engine.forward_backward(inputs, lambda each: self.loss(each)._asdict())
        return [Loss(**each) for each in results]

    def prepare(self, micro_batches: MicroBatches) -> Iterable[Any]:
        """Runs all but the trained model's pass, such as a teacher's. Collective.

        It yields from inside a loop over the micro-batches, which orders the gradients' sum.
        """
        return micro_batches

    def loss(self, prepared: Any) -> Loss:
        raise NotImplementedError

    def held_out_loss(self, means: Mapping[str, float]) -> float:
        """What tells a better model from a worse one, from the loss and the metrics."""
        return means["loss"]
