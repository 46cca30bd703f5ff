"""Direct preference optimisation (Rafailov et al., 2023).

A reply's reward is beta times the log of how much likelier the model finds it than the reference
does. The loss is that of a logistic model in which the chosen reply has the higher reward.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import logsigmoid

from shoal.recipes.datasets.encoder import count_targets
from shoal.recipes.objectives.objective import Loss, MicroBatches, Objective
from shoal.recipes.objectives.per_token import log_probabilities


class Dpo(Objective):
    metrics = ("accuracy", "margin")

    def prepare(self, micro_batches: MicroBatches) -> Iterator[Any]:
        assert self.frozen
        for samples in micro_batches:
            sides = [side for sample in samples for side in (sample.sequences, sample.paired)]
            sequences = [each for side in sides for each in side]
            yield sides, sequences, log_probabilities(self.frozen.logits(sequences), sequences)

    def loss(self, prepared: Any) -> Loss:
        sides, sequences, reference = prepared
        ratios = log_probabilities(self.packer.logits(sequences), sequences) - reference
        by_side = ratios.split([sum(map(count_targets, side)) for side in sides])
        rewards = self.recipe.beta * torch.stack([each.sum() for each in by_side])
        margins = rewards[0::2] - rewards[1::2]
        metrics = {"accuracy": margins > 0, "margin": margins}
        return Loss(-logsigmoid(margins).mean(), len(margins), sum(map(len, sequences)), metrics)
