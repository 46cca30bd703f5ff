"""Supervised training: the cross-entropy of the trained tokens."""

from shoal.recipes.datasets.encoder import count_targets
from shoal.recipes.datasets.samples import Sample
from shoal.recipes.objectives.objective import Loss, Objective


class Supervised(Objective):
    def loss(self, samples: list[Sample]) -> Loss:
        sequences = [each for sample in samples for each in sample.sequences]
        targets, tokens = sum(map(count_targets, sequences)), sum(map(len, sequences))
        return Loss(self.packer.mean_loss(sequences), targets, tokens)
