"""Supervised training: the cross-entropy of the trained tokens."""

from collections.abc import Iterator

from shoal.recipes.datasets.encoder import count_targets
from shoal.recipes.objectives.objective import Loss, MicroBatches, Objective


class Supervised(Objective):
    def losses(self, micro_batches: MicroBatches) -> Iterator[Loss]:
        for samples in micro_batches:
            sequences = [each for sample in samples for each in sample.sequences]
            targets, tokens = sum(map(count_targets, sequences)), sum(map(len, sequences))
            yield Loss(self.packer.mean_loss(sequences), targets, tokens)
