"""A tensor and its views cross a cut as separate copies, so an edit of one misses the others."""

import weakref
from collections import defaultdict

import torch
from torch import Tensor

from shoal._utils.torch_internals import version, without_subclasses


class Aliases:
    """Tensors that shared memory where they were made have one *base*, the name of the first."""

    def __init__(self) -> None:
        self._bases = weakref.WeakKeyDictionary[torch.UntypedStorage, str]()
        self._copies = defaultdict[str, list[tuple[Tensor, int]]](list)

    def find_base(self, tensor: Tensor, name: str) -> str:
        with without_subclasses():
            if tensor.layout is not torch.strided:
                return name
            return self._bases.setdefault(tensor.untyped_storage(), name)

    def add_copy(self, tensor: Tensor, base: str) -> None:
        with without_subclasses():
            if tensor.layout is torch.strided and not tensor.is_inference():
                self._bases[tensor.untyped_storage()] = base
                self._copies[base].append((tensor.detach(), version(tensor)))

    def has_copies(self, base: str) -> bool:
        return len(self._copies.get(base, ())) > 1

    def has_missed_edit(self, tensor: Tensor, base: str) -> bool:
        with without_subclasses():
            return self.has_copies(base) and any(
                version(copy) != before and copy.untyped_storage() is not tensor.untyped_storage()
                for copy, before in self._copies[base]
            )
