"""Low-level tensor helpers: replacing data, comparing and hashing bits, and sentinel values."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import xxhash
from torch import Tensor, nn

from shoal._utils.torch_internals import can_assign_data, swap_keeping_hooks, version

_FOLD, _FOLDED_FROM = 4096, 1 << 20  # Bytes.


def replace_data(parameter: nn.Parameter, data: Tensor) -> None:
    """Replaces a parameter's data. It stays the same object, so the optimizer still has it."""
    if not parameter.is_meta and not data.is_meta and can_assign_data(parameter, data):
        parameter.data = data
        return
    replacement = nn.Parameter(data, parameter.requires_grad)
    replacement.__class__ = type(parameter)
    vars(replacement).update(vars(parameter))
    swap_keeping_hooks(parameter, replacement)


def view_key(tensor: Tensor) -> tuple[object, ...]:
    """It is equal for two tensors that view the same memory in the same way."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def is_dense(tensor: Tensor) -> bool:
    return tensor.permute(tensor.dim_order()).is_contiguous()


def in_memory_order(values: Tensor, like: Tensor) -> Tensor:
    """Flattens `values` in the order in which the dense tensor `like` has its elements."""
    return (values if like.is_contiguous() else values.permute(like.dim_order())).reshape(-1)


def shaped_like(flat: Tensor, like: Tensor) -> Tensor:
    """The inverse of `in_memory_order`, as a view."""
    return flat.as_strided(like.shape, like.stride(), flat.storage_offset())


def bitwise_equal(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return not first.numel() or torch.equal(
        *(tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in (first, second))
    )


def digest(tensor: Tensor) -> str:
    """Hashes any tensor."""
    return hash_parts(tensor.shape, digest_parts(tensor))


def digest_parts(tensor: Tensor) -> list[Tensor]:
    """What `digest` hashes. A large tensor is reduced on its device, so that little is copied."""
    if tensor.layout != torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        return digest_parts(entries.indices()) + digest_parts(entries.values())
    values = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = values.as_strided((values.numel(),), (1,)).view(torch.uint8)
    if len(data) <= _FOLDED_FROM or data.storage_offset() % 8:
        return [data]
    folded = len(data) // _FOLD * _FOLD
    rows = data[:folded].view(torch.int64).view(-1, _FOLD // 8)
    return [torch.cat([rows.sum(0), rows.sum(1)]), data[folded:]]


def hash_parts(shape: torch.Size, parts: Iterable[Tensor]) -> str:
    state = xxhash.xxh3_64(str(shape).encode())
    for part in parts:
        state.update(part.cpu().numpy().tobytes())
    return state.hexdigest()


def sentinel(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Filled with a value that no initializer writes, so that a skipped tensor can be detected."""
    return torch.full(shape, _sentinel_value(dtype), dtype=dtype, device="cpu")


def has_sentinel(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((tensor == _sentinel_value(tensor.dtype)).all())


def _sentinel_value(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return float("nan")
    return False if dtype == torch.bool else torch.iinfo(dtype).max


@contextmanager
def training_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Sets train or eval mode for the block, and then restores each module's own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


class WriteWatcher:
    """Notices writes to tensors, also once they are gone, and holds none of their memory."""

    def __init__(self) -> None:
        self._watched: list[tuple[Tensor, int]] = []

    def add(self, values: Iterable[object]) -> None:
        for tensor in (each for each in values if isinstance(each, Tensor)):
            with torch.no_grad():
                local = getattr(tensor, "to_local", lambda each=tensor: each)()
            if type(local) is Tensor and not local.is_inference():
                alias = local.detach()  # It shares the version counter.
                alias.data = alias.new_empty(0)
                self._watched.append((alias, version(alias)))

    def clear(self) -> bool:
        """Returns whether any was written to."""
        watched, self._watched = self._watched, []
        return any(version(alias) != before for alias, before in watched)
