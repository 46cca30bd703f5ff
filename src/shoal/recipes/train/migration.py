"""Resumes a run that a release without objectives began, on the samples that it had.

That release joined all texts into one stream, cut it into equal samples, and put the conversations
after them. It held all of them in memory, and so does this.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from shoal.hf.models import IGNORED_LABEL
from shoal.recipes.datasets.encoder import Kind, token_ids
from shoal.recipes.datasets.samples import Sample, Samples, read_entries
from shoal.recipes.datasets.splits import Mixture


def is_from_before_objectives(identity: Mapping[str, Any] | None) -> bool:
    return identity is not None and "--objective" not in identity


class JoinedSamples:
    def __init__(self, samples: Samples, length: int) -> None:
        spans = [span for _, span in read_entries(samples.corpus) if span.kind == Kind.TEXT]
        stream = np.concatenate([samples.tokens[0:0], *(samples.tokens[a:b] for a, b, *_ in spans)])
        self._samples = [
            Sample([stream[start : start + length]], [])
            for start in range(0, len(stream) - 1, length)
        ]
        others = map(samples.__getitem__, range(len(samples)))
        self._samples += [each for each in others if (each.sequences[0] < 0).any()]

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        return self._samples[index]

    def length(self, index: int) -> int:
        return len(self._samples[index].sequences[0])


def digest_as_before(training: Mixture) -> str:
    digest = xxhash.xxh3_64()
    for index in range(len(training)):
        (sequence,) = training[index].sequences
        labels = np.where(sequence < 0, IGNORED_LABEL, sequence)
        digest.update(np.stack([token_ids(sequence), labels]).tobytes() + b"end")
    return digest.hexdigest()
