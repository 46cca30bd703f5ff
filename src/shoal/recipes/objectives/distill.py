"""On-policy distillation (Agarwal et al., 2024).

The model completes each prompt, and at each token of that it is moved towards the teacher's
distribution. In self-distillation (OPSD; Zhao et al., 2026) the teacher is the model as it began,
and reads a prompt that also gives the answer.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shoal.recipes.objectives.objective import Loss, MicroBatches, Objective
from shoal.recipes.objectives.per_token import map_rows
from shoal.recipes.objectives.rollouts import roll_out


class Distillation(Objective):
    metrics = ("completion_length",)

    def prepare(self, micro_batches: MicroBatches) -> Iterator[Any]:
        assert self.frozen
        for rollouts in roll_out(self.engine, self.model, micro_batches, self.recipe):
            own = [each.after(each.sample.sequences[0]) for each in rollouts]
            told = [
                each.after((each.sample.paired or each.sample.sequences)[0]) for each in rollouts
            ]
            lengths = torch.tensor([len(each.completion) for each in rollouts])
            yield [own, lengths, self.frozen.logits(told)]

    def loss(self, prepared: Any) -> Loss:
        own, lengths = prepared[:2]
        # Popped, so that backward does not hold the teacher's logits.
        divergences = map_rows(self._divergence, self.packer.logits(own), prepared.pop())
        metrics = {"completion_length": lengths}
        return Loss(divergences.mean(), len(divergences), sum(map(len, own)), metrics)

    def _divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        tokens = min(student.shape[1], teacher.shape[1])  # Models pad one vocabulary differently.
        student, teacher = (
            (logits[:, :tokens].float() / self.recipe.temperature).log_softmax(1)
            for logits in (student, teacher)
        )
        if self.recipe.divergence == "reverse-kl":
            return _kl(student, teacher)
        if self.recipe.divergence == "forward-kl":
            return _kl(teacher, student)
        middle = torch.logaddexp(student, teacher) - math.log(2)
        return (_kl(student, middle) + _kl(teacher, middle)) / 2


def _kl(first: Tensor, second: Tensor) -> Tensor:
    """Of log-probabilities."""
    return (first.exp() * (first - second)).sum(1)
