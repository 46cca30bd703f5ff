"""A *released* parameter has its shape, dtype and device, but its values are elsewhere.

For as long as that lasts, it has a class that asks a *keeper* for them whenever an operation needs
them. Code that gets past the class, as a C++ extension can, finds one NaN in place of all elements.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from shoal._utils.torch_internals import tree_map_only, without_subclasses
from shoal.errors import ShoalError

_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_WITHOUT_VALUES = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "get_device", "__len__"),
    *("is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "is_inference"),
    *("is_pinned", "is_shared", "is_same_size", "result_type", "has_names", "__dir__"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    "_has_compatible_shallow_copy_type",
}
_OF_THE_LAYOUT = {"stride", "is_contiguous", "storage_offset", "dim_order"}


class ValueSource(Protocol):
    def name_of(self, parameter: nn.Parameter) -> str: ...

    def unshard(self, parameter: nn.Parameter) -> Tensor:
        """Its values, through which gradients reach it."""

    def unsharded(self) -> AbstractContextManager[None]:
        """Wraps an operation on what was lent."""

    def assign(self, parameter: nn.Parameter, values: Tensor) -> None:
        """Hears of `parameter.data = values`."""


class Resharded(nn.Parameter):
    _source: ClassVar[ValueSource]
    _ordinary: ClassVar[type[nn.Parameter]]

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            field = getattr(function.__self__, "__name__", "__cuda_array_interface__")
            if (name, field) == ("__set__", "data"):
                return None if args[0] is args[1] else args[0]._source.assign(*args)
            needs_values = field in _WITH_VALUES
        else:
            needs_values = name not in _WITHOUT_VALUES
        if not needs_values:
            with without_subclasses():
                return function(*args, **kwargs)
        if function in (torch.autograd.grad, torch.autograd.backward):
            return _replacing(_edge_of, function, args, kwargs)
        if name == "data_ptr":
            raise ShoalError(
                f"Parameter {args[0]._source.name_of(args[0])!r} is sharded, so it has no address "
                "here. Use it inside its block's forward, or inside `with engine.gathered():`."
            )
        if name in _OF_THE_LAYOUT:
            return _replacing(_outline_of, function, args, kwargs)
        return _with_values(cls._source, function, args, kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        # Debuggers and loggers print on one rank, where gathering could wait for the others.
        name = self._source.name_of(self)
        return f"<parameter {name!r}, sharded: {self.dtype} of shape {tuple(self.shape)}>"

    def __format__(self, specification: str) -> str:
        return format(self.detach(), specification) if specification else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = self._as_ordinary()
        return memo.setdefault(id(self), type(twin).__deepcopy__(twin, {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_ordinary().__reduce_ex__(protocol)

    def _as_ordinary(self) -> nn.Parameter:
        twin = nn.Parameter(self.detach(), self.requires_grad)
        twin.__class__ = self._ordinary
        vars(twin).update(vars(self))
        return twin


def resharded_classes(
    source: ValueSource, parameters: Iterable[nn.Parameter]
) -> list[type[Resharded]]:
    """The class that each parameter has while `source` has its values."""
    kinds = [type(parameter) for parameter in parameters]
    made = {
        kind: type(kind.__name__, (Resharded, kind), {"_source": source, "_ordinary": kind})
        for kind in set(kinds)
    }
    return [made[kind] for kind in kinds]


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    value = torch.nan if dtype.is_floating_point or dtype.is_complex else 0
    return torch.full((), value, dtype=dtype, device=device).expand(shape)


def _with_values(source: ValueSource, function: Any, args: Any, kwargs: Any) -> Any:
    copies: dict[int, tuple[Resharded, Tensor]] = {}

    def borrow(parameter: Resharded) -> Tensor:
        if id(parameter) not in copies:
            copies[id(parameter)] = parameter, parameter._source.unshard(parameter)
        return copies[id(parameter)][1]

    with source.unsharded():
        result = _replacing(borrow, function, args, kwargs)
    # An edit in place returns the parameter itself, and so does a cast that changes nothing.
    return next((parameter for parameter, copy in copies.values() if copy is result), result)


def _replacing(replace: Callable[[Resharded], Any], function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Resharded, replace, (args, kwargs))
    return function(*args, **kwargs)


def _edge_of(parameter: Resharded) -> Any:
    with without_subclasses():
        return get_gradient_edge(parameter)


def _outline_of(parameter: Resharded) -> Tensor:
    return torch.empty(parameter.shape, device="meta")
