"""Allocates meta tensors, and initializes those that no file holds."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.tensors import replace_data, sentinel
from shoal._utils.torch_internals import own_buffers, own_children, own_parameters
from shoal.hf.models import is_pretrained, plain_lora_adapters


def materialize(model: nn.Module, names: Iterable[str]) -> list[Tensor]:
    """Allocates blank CPU tensors. A tied buffer stays tied if all its names are given."""
    allocated: dict[Tensor, Tensor] = {}
    for name in names:
        path, _, attribute = name.rpartition(".")
        tensor = getattr(model.get_submodule(path), attribute)
        values = sentinel(tuple(tensor.shape), tensor.dtype)
        if isinstance(tensor, nn.Parameter):
            replace_data(tensor, values)
            allocated[tensor] = tensor
        else:
            set_buffer(model, name, allocated.setdefault(tensor, values))
    return list(allocated.values())


def reinitialize(model: nn.Module, names: Collection[str]) -> None:
    """Runs the modules' own initializers for some meta tensors, such as rotary frequencies."""
    if not names:
        return
    owners = {name.rpartition(".")[0] for name in names}
    # Transformers may set a tensor while it initializes any module above it.
    above = {path.rsplit(".", n)[0] for path in owners for n in range(path.count(".") + 1)} | {""}
    adapters = plain_lora_adapters(model)

    def initialize(module: Any, path: str, pretrained: Any) -> None:
        pretrained = module if is_pretrained(module) else pretrained
        for name, child in own_children(module).items():
            if (inner := f"{path}.{name}".lstrip(".")) in above:
                initialize(child, inner, pretrained)
        if path in owners and hasattr(module, "reset_parameters"):
            module.reset_parameters()
        if pretrained is not None:
            pretrained._init_weights(module)
        if hasattr(type(module), "reset_lora_parameters"):
            for adapter, how in adapters.items():
                module.reset_lora_parameters(adapter, how)

    with torch.no_grad(), _meta_except(model, set(materialize(model, names))):
        initialize(model, "", None)


def set_buffer(model: nn.Module, name: str, value: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, value)


@contextmanager
def _meta_except(model: nn.Module, visible: set[Tensor]) -> Iterator[None]:
    """Swaps all other tensors for meta tensors, so that no initializer overwrites real values."""
    hidden = [
        (table, name, tensor)
        for module in model.modules()
        for table in (own_parameters(module), own_buffers(module))
        for name, tensor in table.items()
        if tensor is not None and tensor not in visible
    ]
    for table, name, tensor in hidden:
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        table[name] = nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
    try:
        yield
    finally:
        for table, name, tensor in hidden:
            table[name] = tensor
