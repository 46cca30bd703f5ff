"""Embeddings with `max_norm`, whose forward pass shortens the rows that it looks up.

Ranks look up different rows. One process would have shortened them all, so the ranks exchange
theirs. That makes it an edit that they have all made alike.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from shoal.job import job


class _Rows(weakref.WeakKeyDictionary[nn.Module, Tensor]):
    """For each such embedding, a mask of the rows that it has looked up."""


class MaxNormSync:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.modules: list[Any] = [
            module
            for module in model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        ]
        self.hooks = [m.register_forward_pre_hook(_note, with_kwargs=True) for m in self.modules]
        for module in self.modules:
            job.state(_Rows)[module] = torch.zeros(len(module.weight), device=device).bool()

    def read_rows(self) -> list[list[Tensor]]:
        """This rank's rows and their values, for each embedding."""
        rows = [job.state(_Rows)[module].nonzero()[:, 0] for module in self.modules]
        pairs = zip(self.modules, rows, strict=True)
        return [[each, module.weight.detach()[each]] for module, each in pairs]

    @torch.no_grad()
    def write_rows(self, by_rank: list[list[list[Tensor]]]) -> None:
        """The lowest rank decides a row that several have shortened, once or more."""
        for module, *theirs in zip(self.modules, *reversed(by_rank), strict=True):
            device = job.state(_Rows)[module].zero_().device
            for rows, values in (each for each in theirs if len(each[0])):
                module.weight[rows.to(device)] = values.to(device)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (mask := job.state(_Rows).get(module)) is not None:
        mask[args[0] if args else kwargs["input"]] = True
