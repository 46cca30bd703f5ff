"""A *resharded* parameter has its shape, dtype and device, but no values on this rank.

Its class is then `Resharded`, which asks a *value source* for the values whenever an operation
needs them. Code that bypasses the class, as a C++ extension can, reads NaN for every element.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from shoal._utils.autograd_graph import walk
from shoal._utils.tensors import replace_data
from shoal._utils.torch_internals import (
    SHALLOW_COPY_CHECK,
    is_dynamo_at_work,
    is_saving_state_dict,
    tree_leaves,
    tree_map_only,
    without_subclasses,
)
from shoal.errors import ShoalError
from shoal.sharding.layout.buckets import ParameterSpec

_VALUE_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_METADATA_FUNCTIONS = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "get_device", "__len__"),
    *("is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "is_inference"),
    *("is_pinned", "is_shared", "is_same_size", "result_type", "has_names", "__dir__"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    SHALLOW_COPY_CHECK,
}
_STRIDE_FUNCTIONS = {"stride", "is_contiguous", "storage_offset", "dim_order"}
_WHY_NOT_COMPILED = (
    "In stage 3, a graph has a parameter only while its own block runs. Use it there, or drop "
    "fullgraph=True"
)


class GraphAnchor:
    """Marks the autograd node that stands for resharded parameters in a compiled graph."""


class ValueSource(ABC):
    def __init__(self, parameters: Sequence[nn.Parameter], specs: Sequence[ParameterSpec]) -> None:
        self._parameters, self._specs = parameters, specs
        self._indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        kinds = [p._ordinary if isinstance(p, Resharded) else type(p) for p in parameters]
        subclasses = {
            kind: type(kind.__name__, (Resharded, kind), {"_source": self, "_ordinary": kind})
            for kind in set(kinds)
        }
        self._classes: list[type[Resharded]] = [subclasses[kind] for kind in kinds]

    @abstractmethod
    def unshard(self, parameter: nn.Parameter) -> Tensor:
        """The parameter's full values, whose gradient goes to the parameter."""

    @abstractmethod
    def assign(self, parameter: nn.Parameter, values: Tensor) -> None:
        """Handles `parameter.data = values`."""

    def unshard_alone(self, parameter: nn.Parameter) -> Tensor:
        """Its values with no gradient, for a copy or a save that other ranks may not be making."""
        return self.unshard(parameter).detach()

    def address_of(self, parameter: nn.Parameter) -> int:
        raise ShoalError(
            f"Parameter {self.spec_of(parameter).name!r} is sharded, so it has no address here. "
            "Use it in its block's forward, or inside `with engine.gathered():`."
        )

    def operation(self) -> AbstractContextManager[object]:
        """The context of each operation that needs values."""
        return nullcontext()

    def spec_of(self, parameter: nn.Parameter) -> ParameterSpec:
        return self._specs[self._indices[id(parameter)]]

    def _reshard(self, index: int, data: Tensor) -> None:
        parameter, kind = self._parameters[index], self._classes[index]
        parameter.__class__ = kind._ordinary  # Another source would intercept the next line.
        replace_data(parameter, data)
        parameter.__class__ = kind


class Resharded(nn.Parameter):
    _source: ClassVar[ValueSource]
    _ordinary: ClassVar[type[nn.Parameter]]  # The class that it has when it is not resharded.

    @classmethod
    @torch.compiler.disable(reason=_WHY_NOT_COMPILED)  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            field = getattr(function.__self__, "__name__", "__cuda_array_interface__")
            if (name, field) == ("__set__", "data"):
                return None if args[0] is args[1] else args[0]._source.assign(*args)
            needs_values = field in _VALUE_ATTRIBUTES
        else:
            needs_values = name not in _METADATA_FUNCTIONS
        # Dynamo must see the placeholder itself: its guards do, and no rank expects a gather now.
        if not needs_values or is_dynamo_at_work():
            with without_subclasses():
                return function(*args, **kwargs)
        if function in (torch.autograd.grad, torch.autograd.backward):
            if function is torch.autograd.grad or kwargs.get("inputs") is not None:
                _refuse_compiled(args[0])
            return _call_replacing(_gradient_edge, function, args, kwargs)
        if name == "data_ptr":
            return cls._source.address_of(args[0])
        if name == "detach" and is_saving_state_dict():
            return cls._source.unshard_alone(args[0])
        if name in _STRIDE_FUNCTIONS:
            return _call_replacing(_meta_like, function, args, kwargs)
        return _call_unsharded(cls._source, function, args, kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        # Debuggers and loggers print on one rank, where gathering could wait for the others.
        name = self._source.spec_of(self).name
        return f"<parameter {name!r}, sharded: {self.dtype} of shape {tuple(self.shape)}>"

    def __format__(self, specification: str) -> str:
        return format(self.detach(), specification) if specification else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        clone = self._as_ordinary()
        return memo.setdefault(id(self), type(clone).__deepcopy__(clone, {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_ordinary().__reduce_ex__(protocol)

    def _as_ordinary(self) -> nn.Parameter:
        clone = nn.Parameter(self._source.unshard_alone(self), self.requires_grad)
        clone.__class__ = self._ordinary
        vars(clone).update(vars(self))
        return clone


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of this shape that stores one element."""
    value = torch.nan if dtype.is_floating_point or dtype.is_complex else 0
    return torch.full((), value, dtype=dtype, device=device).expand(shape)


def _call_unsharded(source: ValueSource, function: Any, args: Any, kwargs: Any) -> Any:
    copies: dict[int, tuple[Resharded, Tensor]] = {}

    def unshard(parameter: Resharded) -> Tensor:
        if id(parameter) not in copies:
            copies[id(parameter)] = parameter, parameter._source.unshard(parameter)
        return copies[id(parameter)][1]

    with source.operation():
        result = _call_replacing(unshard, function, args, kwargs)
    # An in-place operation returns the parameter itself, and so does a cast that changes nothing.
    return next((parameter for parameter, copy in copies.values() if copy is result), result)


def _call_replacing(
    replace: Callable[[Resharded], Any], function: Any, args: Any, kwargs: Any
) -> Any:
    args, kwargs = tree_map_only(Resharded, replace, (args, kwargs))
    return function(*args, **kwargs)


def _refuse_compiled(outputs: Any) -> None:
    roots = [each.grad_fn for each in tree_leaves(outputs) if type(each) is Tensor]
    if any(GraphAnchor in node.metadata for root in roots for node in walk(root)):
        raise ShoalError(
            "A compiled graph sends the gradients of stage 3 straight to the engine, so it cannot "
            "return them. Read them with parameter.register_hook(), or use Config(compile=True) "
            "in place of torch.compile."
        )


def _gradient_edge(parameter: Resharded) -> Any:
    with without_subclasses():
        return get_gradient_edge(parameter)


def _meta_like(parameter: Resharded) -> Tensor:
    return parameter._source.spec_of(parameter).like


def link_to_parameter(parameter: Tensor, copy: Tensor) -> Tensor:
    """Returns the copy, connected so that its gradient goes to the parameter."""
    if not (parameter.requires_grad and torch.is_grad_enabled()):
        return copy
    linked: Tensor = LinkToParameter.apply(parameter, [copy])  # type: ignore[no-untyped-call]
    return linked


class LinkToParameter(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameter: Tensor, copy: list[Tensor]) -> Tensor:
        context.set_materialize_grads(False)  # An embedding's gradient may go around it, as rows.
        return copy[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None
