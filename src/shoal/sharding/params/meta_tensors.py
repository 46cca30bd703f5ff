"""Gives memory to tensors from the meta device, and values to those that no file holds."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.tensors import blank, replace_data
from shoal._utils.torch_internals import own_buffers, own_children, own_parameters
from shoal.hf.models import is_pretrained, plain_lora_adapters


def materialise(model: nn.Module, names: Iterable[str]) -> list[Tensor]:
    """Leaves them blank, on the CPU. A buffer with several names stays one, if all are given."""
    fresh: dict[Tensor, Tensor] = {}
    for name in names:
        path, _, attribute = name.rpartition(".")
        tensor = getattr(model.get_submodule(path), attribute)
        values = blank(tuple(tensor.shape), tensor.dtype)
        if isinstance(tensor, nn.Parameter):
            replace_data(tensor, values)
            fresh[tensor] = tensor
        else:
            set_buffer(model, name, fresh.setdefault(tensor, values))
    return list(fresh.values())


def rebuild(model: nn.Module, names: Collection[str]) -> None:
    """Asks their modules for the values of meta tensors, such as rotary frequencies."""
    if not names:
        return
    homes = {name.rpartition(".")[0] for name in names}
    # Transformers may set a tensor when it comes to any module above it.
    above = {path.rsplit(".", n)[0] for path in homes for n in range(path.count(".") + 1)} | {""}
    adapters = plain_lora_adapters(model)

    def visit(module: Any, path: str, owner: Any) -> None:
        owner = module if is_pretrained(module) else owner
        for name, child in own_children(module).items():
            if (inner := f"{path}.{name}".lstrip(".")) in above:
                visit(child, inner, owner)
        if path in homes and hasattr(module, "reset_parameters"):
            module.reset_parameters()
        if owner is not None:
            owner._init_weights(module)
        if hasattr(type(module), "reset_lora_parameters"):
            for adapter, how in adapters.items():
                module.reset_lora_parameters(adapter, how)

    with torch.no_grad(), _hiding_all_but(model, set(materialise(model, names))):
        visit(model, "", None)


def set_buffer(model: nn.Module, name: str, value: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, value)


@contextmanager
def _hiding_all_but(model: nn.Module, shown: set[Tensor]) -> Iterator[None]:
    """Meta tensors stand in for the others, so that no initialiser overwrites real values."""
    tables: list[dict[str, Any]] = [
        t for m in model.modules() for t in (own_parameters(m), own_buffers(m))
    ]
    hidden = [
        (table, name, tensor)
        for table in tables
        for name, tensor in table.items()
        if tensor is not None and tensor not in shown
    ]
    for table, name, tensor in hidden:
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        table[name] = nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
    try:
        yield
    finally:
        for table, name, tensor in hidden:
            table[name] = tensor
