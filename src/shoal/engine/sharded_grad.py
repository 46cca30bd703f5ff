"""`ShardedGrad`, the tensor that a parameter has in `.grad` under an engine. It has no memory.

Scaling, clamping and zeroing are only noted, and the L2 norm comes from the ranks' partial sums.
Any other operation gets the whole gradient, which the rank then keeps until the update.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from numbers import Real
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shoal._utils.torch_internals import (
    UNSCALE_GRADIENTS,
    make_wrapper_subclass,
    tree_map_only,
    without_subclasses,
)
from shoal.errors import ShoalError
from shoal.optim.wrapper import master_dtype

_VALUE_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_METADATA = {
    *("size", "dim", "ndimension", "numel", "nelement", "get_device", "__len__", "stride"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_same_size", "is_inference"),
    *("is_view", "is_conj", "is_neg", "storage_offset", "untyped_storage"),  # Dynamo asks these.
}
_UNCHANGED = {"detach", "detach_", "requires_grad_", "to_dense"}
_CASTS = {"to", "cpu", "cuda", "float", "double", "type"}
_NORMS = {"norm", "linalg_vector_norm"}
_FOREACH = "_foreach_"


class Scale(NamedTuple):
    factor: float

    def apply(self, values: Tensor) -> Tensor:
        return values.mul_(self.factor)


class Clamp(NamedTuple):
    least: float | None
    most: float | None

    def apply(self, values: Tensor) -> Tensor:
        return values.clamp_(self.least, self.most)


class Zero(NamedTuple):
    def apply(self, values: Tensor) -> Tensor:
        return values.zero_()


Operation = Scale | Clamp | Zero


class Owner(Protocol):
    methods: dict[str, Callable[[Tensor], Tensor]]

    def read(self, index: int, keeps: bool = True) -> Tensor: ...
    def apply(self, index: int, operation: Operation) -> None: ...
    def norm(self, indices: Sequence[int]) -> float: ...


class ShardedGrad(Tensor):
    owner: Owner | None
    place: int  # Its parameter's index.
    _like: Tensor
    _dtype: torch.dtype
    _aliases: weakref.WeakSet["_Alias"]

    def __new__(
        cls, like: Tensor, dtype: torch.dtype, device: torch.device, owner: Owner, index: int
    ) -> "ShardedGrad":
        self = make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        self.owner, self.place, self._like = owner, index, like
        self._dtype, self._aliases = dtype, weakref.WeakSet()
        return self

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        """It may be fp32 for a 16-bit parameter, though torch needs to see the parameter's."""
        return self._dtype

    def __getattr__(self, name: str) -> Any:
        if (owner := vars(self).get("owner")) and name in owner.methods:
            return lambda: owner.methods[name](self.values_here())
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def require_owner(self) -> Owner:
        if self.owner is None:
            raise ShoalError(
                "This `.grad` is from an earlier step, and the engine has reused its memory. To "
                "keep a gradient, clone() it."
            )
        return self.owner

    def as_norm(self, norm: float) -> Tensor:
        return torch.full((), norm, dtype=master_dtype(self.dtype), device=self.device)

    def values_here(self) -> Tensor:
        return self.require_owner().read(self.place)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        first = args[0] if args and isinstance(args[0], ShardedGrad) else None
        if name in ("__get__", "__set__") and first is not None:
            field = getattr(function.__self__, "__name__", "__cuda_array_interface__")
            if field == "data":
                return first._alias() if name == "__get__" else first._assign(args[1])
            name = "size" if field not in _VALUE_ATTRIBUTES else name
        if name in _METADATA or name.removeprefix("_") in _METADATA:
            with without_subclasses():
                return function(*args, **kwargs)
        if function is UNSCALE_GRADIENTS:
            return _unscale(*args)
        if name.startswith(_FOREACH) and (results := _for_each(name, args, kwargs)) is not None:
            return results
        if (
            first is not None
            and (result := first._shortcut(function, name, args[1:], kwargs)) is not None
        ):
            return result
        return _call_with_values(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **__: Any) -> Any:
        function, _, args, *kwargs = call
        return _call_with_values(function, args, next(filter(None, kwargs), {}))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.values_here()) if self.owner else "<a gradient of an earlier step>"

    def __format__(self, specification: str) -> str:
        return format(self.values_here(), specification)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.values_here().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_here().__reduce_ex__(protocol)

    def _alias(self) -> "ShardedGrad":
        self._aliases.add(alias := _Alias(self))
        return ShardedGrad(self._like, self.dtype, self.device, alias, self.place)

    def _assign(self, values: Tensor) -> None:
        if values is self or (isinstance(values, ShardedGrad) and values.owner in self._aliases):
            return
        while self._aliases:
            self._aliases.pop().values = self.values_here().clone()
        self.values_here().copy_(values)

    def _shortcut(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result, if it needs no whole gradient to be kept."""
        if name in _UNCHANGED:
            return self
        if name in _CASTS:
            probe = torch.empty(0, dtype=self.dtype, device=self.device)
            return self if function(probe, *args, **kwargs) is probe else None
        if (operation := _as_operation(name, args, kwargs)) is not None:
            self.require_owner().apply(self.place, operation)
            return self
        if name not in _NORMS or kwargs.get("out") is not None:
            return None
        options = dict(zip(("p", "dim"), args, strict=False)) | kwargs
        order, owner = options.pop("p", options.pop("ord", 2)), self.require_owner()
        if order in (2, "fro") and all(each is None or each is False for each in options.values()):
            return self.as_norm(owner.norm([self.place]))
        return function(owner.read(self.place, keeps=False), *args, **kwargs)


class _Alias:
    """The owner of a gradient's `.data`, which keeps its values if the gradient is given others."""

    def __init__(self, gradient: ShardedGrad) -> None:
        self._gradient, self.methods = gradient, gradient.require_owner().methods
        self.values: Tensor | None = None

    def read(self, index: int, keeps: bool = True) -> Tensor:
        if self.values is None:
            return self._gradient.require_owner().read(index, keeps)
        return self.values

    def apply(self, index: int, operation: Operation) -> None:
        if self.values is None:
            self._gradient.require_owner().apply(index, operation)
        else:
            operation.apply(self.values)

    def norm(self, indices: Sequence[int]) -> float:
        if self.values is None:
            return self._gradient.require_owner().norm(indices)
        return math.sqrt(len(indices)) * float(self.values.norm())


def _as_operation(name: str, args: Any, kwargs: dict[str, Any]) -> Operation | None:
    if name == "zero_":
        return Zero()
    build: Callable[..., Operation] | None = _OPERATIONS.get(name)
    given = [*args, *kwargs.values()]
    if not build or not kwargs.keys() <= {"min", "max", "other"} or not all(map(_is_number, given)):
        return None
    numbers = [each if each is None else float(each) for each in given]
    return build(*numbers[: len(args)], **dict(zip(kwargs, numbers[len(args) :], strict=True)))


def _is_number(value: object) -> bool:
    return (
        value is None or isinstance(value, Real) or (type(value) is Tensor and value.numel() == 1)
    )


_OPERATIONS: dict[str, Callable[..., Operation]] = {
    **dict.fromkeys(("mul_", "__imul__"), lambda other: Scale(other)),
    **dict.fromkeys(
        ("div_", "__itruediv__", "__idiv__"), lambda other: Scale(1 / other if other else math.inf)
    ),
    **dict.fromkeys(("clamp_", "clip_"), lambda min=None, max=None: Clamp(min, max)),
    "clamp_min_": lambda min: Clamp(min, None),
    "clamp_max_": lambda max: Clamp(None, max),
}


def _for_each(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor] | None:
    """Takes a `_foreach` operator apart, if its parts may have shortcuts."""
    (tensors, *rest), name = args or [()], name.removeprefix(_FOREACH)
    if not tensors or name not in (*_OPERATIONS, "zero_", "norm") or not all(map(_is_number, rest)):
        return None
    numbers = list(map(float, rest))  # One wait for a device, and not one for each.
    if name == "norm":
        return [torch.linalg.vector_norm(each, *numbers, **kwargs) for each in tensors]
    return [getattr(each, name)(*numbers, **kwargs) for each in tensors]


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    if plain := [each for each in gradients if not isinstance(each, ShardedGrad)]:
        UNSCALE_GRADIENTS(plain, found_inf, inverse)
    if not math.isfinite(total_norm(ours := [g for g in gradients if isinstance(g, ShardedGrad)])):
        found_inf.fill_(1)
    scale_all(ours, float(inverse))


def total_norm(gradients: Sequence[ShardedGrad]) -> float:
    by_owner: dict[Owner, list[int]] = {}
    for each in gradients:
        by_owner.setdefault(each.require_owner(), []).append(each.place)
    return math.hypot(*(owner.norm(indices) for owner, indices in by_owner.items()))


def scale_all(gradients: Sequence[ShardedGrad], factor: float) -> None:
    for each in gradients if factor != 1 else ():
        each.require_owner().apply(each.place, Scale(factor))


def _call_with_values(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    pairs: list[tuple[ShardedGrad, Tensor]] = []

    def read(gradient: ShardedGrad) -> Tensor:
        pairs.append((gradient, gradient.values_here()))
        return pairs[-1][1]

    args, kwargs = tree_map_only(ShardedGrad, read, (args, kwargs))
    with without_subclasses() if not pairs else nullcontext():
        result = function(*args, **kwargs)
    # An in-place operation returns the gradient itself, which `p.grad += x` then assigns.
    return next((gradient for gradient, values in pairs if values is result), result)
