"""Counts each sample of a stream once in a Trainer's evaluation.

Transformers repeats each loss for a full micro-batch, and leaves it to Accelerate to cut off what
is too much. That is right only for an indexed dataset.
"""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch.utils.data import IterableDataset
from transformers.trainer_pt_utils import find_batch_size

from shoal.compat.hf._accelerator import Accelerator
from shoal.compat.hf._last_batch import without_repeats


class Evaluation:
    """Its methods stand in for the Trainer's own, which it is given."""

    def __init__(
        self, accelerator: Accelerator, predict: Callable[..., Any], gather: Callable[[Any], Any]
    ) -> None:
        self._accelerator, self._predict, self._gather = accelerator, predict, gather
        self._samples: int | None = None  # Those that count, in the last micro-batch.
        self._is_loss_next = False

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        loader = self._accelerator.unpadded
        if self._accelerator.is_at_short_batch and isinstance(loader.dataset, IterableDataset):
            counted = without_repeats(loader, inputs)
            self._samples = 0 if counted is None else find_batch_size(counted)
            inputs = inputs if counted is None else counted
        loss, *outputs = self._predict(model, inputs, *args, **options)
        self._is_loss_next = loss is not None
        return loss, *outputs

    def gather_function(self, values: Any) -> Any:
        if self._is_loss_next or self._samples == 0:
            values = recursively_apply(lambda rows: torch.atleast_1d(rows)[: self._samples], values)
        self._is_loss_next = False
        return self._gather(values)
