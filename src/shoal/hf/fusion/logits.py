"""Logits that are computed only if the script reads them.

Inside the model's `forward` they are a `LazyLogits`, which notes any scaling or capping that the
model applies. The script's output object turns that into a real tensor on first access.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shoal._utils.torch_internals import (
    make_wrapper_subclass,
    tree_map_only,
    version,
    without_subclasses,
)
from shoal.errors import ShoalError
from shoal.hf.fusion.forward import autocast, values_of
from shoal.hf.fusion.padding import KeptTokens
from shoal.job import job
from shoal.kernels.cross_entropy import Head
from shoal.kernels.linear import linear

_METADATA = {"size", "dim", "numel", "is_floating_point", "__len__", "shape", "dtype", "device"}
_METADATA |= {"ndim", "grad_fn"}
_MULTIPLY, _DIVIDE = {"mul", "__mul__", "__rmul__"}, {"div", "__truediv__", "true_divide"}
Steps = tuple[tuple[Any, tuple[Any, ...]], ...]  # Functions, each with its further arguments.


class HeadInputs:
    """What the logits of one forward pass are made from."""

    def __init__(self, hidden: Tensor, layer: Any, kept: KeptTokens | None) -> None:
        # A copy, as the script may get the hidden states, and edit them.
        self.hidden, self.kept = autocast(hidden)[0].clone(), kept
        self.weight_id = id(layer.weight)
        self._parameters = [layer.weight, layer.bias]
        self._versions = self._read_versions()
        self._has_graph, self.is_copied = torch.is_grad_enabled(), False
        self.is_trained = any(each is not None and each.requires_grad for each in self._parameters)
        self.logits: Tensor | None = None
        job.state(_Unread).add(self)

    def parameters(self) -> list[Any]:
        if self._read_versions() != self._versions:
            raise ShoalError(
                "These logits are computed when they are first read, and the head's weights have "
                "been edited since the forward pass. Read the logits before the edit."
            )
        values = map(values_of, self._parameters)
        return [each if each is None else each.to(self.hidden.dtype) for each in values]

    def compute(self) -> Tensor:
        if self.logits is None:
            with torch.set_grad_enabled(self._has_graph):
                self.logits = self._compute()
            if (
                self.is_copied
                and self._has_graph
                and (self.is_trained or self.hidden.requires_grad)
            ):
                self.logits.requires_grad_().register_hook(_refuse_stale)
            self._parameters = []
            job.state(_Unread).discard(self)
        return self.logits

    def keep_parameters(self, copies: dict[int, Tensor]) -> None:
        """The head is about to change. A copy of it costs far less time than the logits would."""
        if self.is_copied:  # The script keeps its outputs, and would keep a copy for each.
            self.compute()
            return
        for each in self._parameters:
            if each is not None and id(each) not in copies:
                copies[id(each)] = each.detach().clone()
        self._parameters = [copies.get(id(each)) for each in self._parameters]
        self._versions, self.is_copied = self._read_versions(), True

    def _compute(self) -> Tensor:
        if not self.kept:
            return linear(self.hidden, *self.parameters())
        rows, places = self.hidden.flatten(0, 1), self.kept.places
        kept = linear(rows.index_select(0, places), *self.parameters())
        batch, tokens = self.hidden.shape[:2]
        logits = kept.new_zeros(batch, tokens, kept.shape[1])
        logits.index_put_((places // tokens, places % tokens), kept)
        if logits.requires_grad:
            logits.register_hook(functools.partial(_refuse_padding, ~self.kept.is_kept))
        return logits

    def _read_versions(self) -> list[int]:
        with without_subclasses():
            tracked = [
                each for each in self._parameters if each is not None and not each.is_inference()
            ]
            return list(map(version, tracked))


def _refuse_padding(is_padding: Tensor, grad: Tensor | None) -> None:
    if grad is not None and (grad[is_padding].abs() > 0).any():
        raise ShoalError(
            "The loss depends on the logits of padding. A call with labels does not compute "
            "padding that has no label, and its logits are 0. Mask them out of the loss, call the "
            "model without labels, or use Config(kernels='torch')."
        )


def _refuse_stale(_: Tensor) -> None:
    raise ShoalError(
        "The loss depends on logits from before a step or a load changed the model's weights. Run "
        "the forward pass again, or detach them."
    )


class _Unread(weakref.WeakSet[HeadInputs]):
    """The passes whose outputs the script still holds, without having read their logits."""


def before_weights_change(parameters: Iterable[Tensor], only_trained: bool) -> None:
    """Lets logits that are read later come from the weights of their own forward pass."""
    unread = [each for each in job.state(_Unread) if each.is_trained or not only_trained]
    changing = set(map(id, parameters)) if unread else ()
    copies: dict[int, Tensor] = {}
    for inputs in unread:
        if inputs.weight_id in changing:
            inputs.keep_parameters(copies)


class LazyLogits(Tensor):
    inputs: HeadInputs
    steps: Steps
    _computed: Tensor | None

    def __new__(cls, inputs: HeadInputs, classes: int, steps: Steps = ()) -> "LazyLogits":
        hidden, is_upcast = inputs.hidden, any(each is Tensor.float for each, _ in steps)
        dtype = torch.float32 if is_upcast else hidden.dtype
        shape = *hidden.shape[:-1], classes
        self = make_wrapper_subclass(cls, shape, dtype=dtype, device=hidden.device)
        self.inputs, self.steps, self._computed = inputs, steps, None
        return self

    def as_head(self) -> Head | None:
        """None if they have been computed, and so perhaps edited."""
        if self.inputs.logits is not None:
            return None
        inner, outer = 1.0, None  # They are inner * x, or outer * tanh(inner * x).
        for function, operands in self.steps:
            if function.__name__ == "tanh":
                outer = 1.0
            elif operands:
                factor = operands[0] if function.__name__ in _MULTIPLY else 1 / operands[0]
                inner, outer = (inner * factor, None) if outer is None else (inner, outer * factor)
        weight, bias = self.inputs.parameters()
        return Head(weight, bias, inner * (outer or 1), abs(outer or 0))

    def compute(self) -> Tensor:
        if self._computed is None:
            values = self.inputs.compute()
            with torch.set_grad_enabled(values.requires_grad):
                for function, operands in self.steps:
                    values = function(values, *operands)
            self._computed = values
        return self._computed

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if (function.__self__.__name__ if name == "__get__" else name) in _METADATA:
            with without_subclasses():
                return function(*args, **kwargs or {})
        if (
            args
            and isinstance(first := args[0], LazyLogits)
            and not kwargs
            and first._can_defer(name, args[1:])
        ):
            return LazyLogits(first.inputs, first.shape[-1], (*first.steps, (function, args[1:])))
        args, kwargs = tree_map_only(LazyLogits, LazyLogits.compute, (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *details: Any, **_: Any) -> Any:
        raise ShoalError(
            f"{details[0]} got logits that are not yet computed. Use Config(kernels='torch')."
        )

    def _can_defer(self, name: str, operands: tuple[Any, ...]) -> bool:
        if self.inputs.logits is not None:
            return False
        if name in _MULTIPLY | _DIVIDE:
            return len(operands) == 1 and type(operands[0]) in (int, float) and operands[0] != 0
        is_capped = any(function.__name__ == "tanh" for function, _ in self.steps)
        return not operands and (name == "float" or (name == "tanh" and not is_capped))


def hide_lazy_logits(output: Any) -> Any:
    """Gives a model's output the logits that it seems to have, now or when they are read."""
    lazy = (
        [key for key, each in output.items() if isinstance(each, LazyLogits)]
        if isinstance(output, OrderedDict)
        else None
    )
    if lazy == ["logits"] and hasattr(output, "to_tuple"):
        output.__class__ = _lazy_class(output.__class__)
        return output
    return output if lazy == [] else tree_map_only(LazyLogits, LazyLogits.compute, output)


def show_lazy_logits(output: Any) -> Any:
    """Undoes `hide_lazy_logits`, for code of ours that passes an output on."""
    if kind := vars(type(output)).get("eager_class"):
        output.__class__ = kind
    return output


@functools.cache
def _lazy_class(kind: Any) -> type:
    """A subclass of a `ModelOutput`, whose instances return to that class when logits are read."""

    def resolve(output: Any) -> Any:
        output.__class__ = kind
        if isinstance(logits := output.logits, LazyLogits):
            output["logits"] = logits.compute()
        return output

    def get_item(output: Any, key: Any) -> Any:
        name = list(output)[key] if isinstance(key, int) else key
        is_other = isinstance(name, str) and name != "logits" and name in list(output)
        return OrderedDict.__getitem__(output, name) if is_other else resolve(output)[key]

    def get(output: Any, key: Any, default: Any = None) -> Any:
        return kind.get(resolve(output) if key == "logits" else output, key, default)

    def resolving(name: str) -> Any:
        return lambda output, *args: getattr(resolve(output), name)(*args)

    names = "items", "values", "copy", "to_tuple", "__repr__", "__eq__", "__reduce_ex__"
    members = {name: resolving(name) for name in names} | {"__getitem__": get_item, "get": get}
    members["logits"] = property(
        lambda output: resolve(output).logits,
        lambda output, value: vars(output).update(logits=value),
    )
    return type(kind.__name__, (kind,), members | {"eager_class": kind})
