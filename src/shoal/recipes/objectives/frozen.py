"""A model that is not trained: the reference of DPO and GRPO, or a teacher."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoal.engine import Engine
from shoal.recipes.datasets.encoder import Tokens
from shoal.recipes.datasets.packing import Packer


@dataclass(frozen=True)
class FrozenModel:
    engine: Engine  # It keeps the model sharded.
    packer: Packer
    # Under LoRA the trained model serves, with its adapters turned off.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext

    def logits(self, sequences: Sequence[Tokens]) -> Tensor:
        with torch.no_grad(), self.context():
            return self.packer.logits(sequences)
