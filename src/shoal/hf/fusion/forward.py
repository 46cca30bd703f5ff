"""The `forward` that a fused layer gets, and the checks that all kinds of them share."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import (
    is_checkpointing,
    is_dispatch_observed,
    module_hooks,
    without_dispatch_modes,
)
from shoal.job import job
from shoal.kernels.ops import DEVICES

T = TypeVar("T")
UNSUPPORTED = "its tensors are not plain floats of one dtype, with 16 or 32 bits"
COMPILED = "torch.compile was tracing it"
# "kernels" is Hugging Face's.
_LIBRARIES = ("torch.", "transformers.", "peft.", "kernels.", "shoal.hf.quantized")
# Hooks that only watch, or only cast, and that no kernel's shortcut can mislead.
_HARMLESS_HOOKS = ("shoal.", "transformers.utils.output_capturing", "transformers.utils.generic")
# Wrappers that change no result in place, and hand none to the script.
_HARMLESS_WRAPPERS = ("shoal.parallel.sequence",)


class NotFusable(Exception):
    """A layer looks like one that can be fused, and is not. The message says why."""


class ForwardWrapper:
    """A wrapper of ours around a module's `forward`. A fused one is set inside it."""

    forward: Callable[..., Any]


def holder_of(module: nn.Module) -> Any:
    """The object whose `forward` attribute fusion sets."""
    return module.forward if isinstance(module.forward, ForwardWrapper) else module


@functools.cache
def _dispatcher(original: Any) -> Any:
    """A plain method that a class's instances share, so that Dynamo compiles like blocks once."""

    @functools.wraps(original, updated=())
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._shoal_forward(*args, **kwargs)

    return forward


class FusedForward:
    """What a fused module's `forward` calls. A copy or a pickle of the module is not fused."""

    kind: ClassVar[str]  # What the profile calls it.

    def __init__(self, module: Any) -> None:
        self.module, self._original = module, type(module).forward
        self.dispatcher = _dispatcher(self._original)
        self.reasons: set[str] = set()  # Why calls have not used a kernel.

    @classmethod
    def for_module(cls, module: Any) -> Self | None:
        """None if the module is of another kind. Raises `NotFusable` if it only seems to fit."""
        raise NotImplementedError

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """None leaves the call to the module's own `forward`."""
        raise NotImplementedError

    def decline(self, reason: str) -> Any:
        if not torch.compiler.is_compiling():
            self.reasons.add(reason)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_current:
            self.decline("its class has been patched")
        elif (result := self.run(*args, **kwargs)) is not None:
            return result
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def is_current(self) -> bool:
        return type(self.module).forward is self._original

    def install(self) -> None:
        self.module._shoal_forward = self
        vars(holder_of(self.module))["forward"] = MethodType(self.dispatcher, self.module)

    @contextmanager
    def diverted_to(self, function: Callable[..., Any]) -> Iterator[None]:
        """In the block, the module's `forward` calls `function` instead."""
        self.module._shoal_forward = function
        try:
            yield
        finally:
            self.module._shoal_forward = self

    def remove(self) -> None:
        """A wrapper that was set on top of it stays, and reaches the module's own `forward`."""
        self._original, holder = None, holder_of(self.module)
        if fused_forward(self.module) is self:
            del self.module._shoal_forward, holder.forward
            if holder is not self.module:
                holder.forward = MethodType(type(self.module).forward, self.module)

    def __reduce__(self) -> tuple[Any, ...]:
        # The module is rebuilt before its attributes are, so this finds its class's method.
        return getattr, (self.module, "forward")


def fused_forward(module: Any) -> Any:
    """The module's `FusedForward`, or None if it has none or a wrapper hides that."""
    fused = getattr(module, "_shoal_forward", None)
    if not isinstance(fused, FusedForward):
        return None
    return (
        fused if getattr(holder_of(module).forward, "__func__", None) is fused.dispatcher else None
    )


def fused_as(module: Any, kind: type[T]) -> T | None:
    """The module's fused forward, if nothing would notice that the module itself is not called."""
    fused = fused_forward(module)
    is_fused = fused is not None and fused.is_current and not has_hooks(module)
    return fused if is_fused and isinstance(fused, kind) else None


def has_hooks(module: nn.Module) -> bool:
    for hook in module_hooks(module):
        function = hook.func if isinstance(hook, functools.partial) else hook
        if not (getattr(function, "__module__", None) or "").startswith(_HARMLESS_HOOKS):
            return True
    return False


def has_own_forward(module: nn.Module, trusted: tuple[str, ...] = ()) -> bool:
    """Whether a `forward` is set on the instance, other than by fusion or `trusted` packages."""
    if "forward" not in vars(module) or fused_forward(module):
        return False
    forward, original = holder_of(module).forward, type(module).forward
    while isinstance(forward, functools.partial) and is_defined_in(forward.func, *trusted):
        forward = vars(forward)["__wrapped__"]
    is_method = getattr(forward, "__func__", None) in (original, _dispatcher(original))
    return not (is_method and forward.__self__ is module)


def find_foreign_code(
    modules: Iterable[tuple[str, nn.Module]], trusted: tuple[str, ...] = ()
) -> str | None:
    """Names a module whose call runs code of the script's, which may keep state or do anything."""
    for name, module in modules:
        if (
            not is_from_libraries(type(module).forward)
            or has_hooks(module)
            or has_own_forward(module, trusted)
        ):
            return f"{name} has hooks or its own forward"
    return None


def may_recompute_in(module: nn.Module | None) -> bool:
    """Whether results that stay inside the module are out of the reach of the script's code."""
    if module is None or torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    if is_checkpointing():  # Nothing is kept for long anyway.
        return False
    is_sealed = job.state(_Running).is_sealed
    return is_sealed or not find_foreign_code(module.named_modules(), _HARMLESS_WRAPPERS)


class _Running(threading.local):
    is_sealed = False  # Whether a block is running that has none of the script's code in it.


def run_block(block: nn.Module, body: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Answers `may_recompute_in` once for all of the block's layers."""
    if not may_recompute_in(block):
        return body(block, *args, **kwargs)
    running = job.state(_Running)
    before, running.is_sealed = running.is_sealed, True
    try:
        return body(block, *args, **kwargs)
    finally:
        running.is_sealed = before


def is_from_libraries(function: Any) -> bool:
    """Whether the function and all of its decorators are."""
    inner = getattr(function, "__wrapped__", None)
    return is_defined_in(function, *_LIBRARIES) and (not inner or is_from_libraries(inner))


def is_defined_in(function: Any, *packages: str) -> bool:
    """Looks at the code's globals, since `functools.wraps` disguises a patch's `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(packages)


def values_of(parameter: Any) -> Any:
    """A parameter as a plain tensor, if it has one. A sharded one is gathered."""
    is_special = isinstance(parameter, nn.Parameter) and type(parameter) is not nn.Parameter
    if not is_special:
        return parameter
    if torch.compiler.is_compiling() or not is_dispatch_observed():
        return parameter.view_as(parameter)
    # Selective checkpointing wants the same operators in both passes, and one may find it sharded.
    with without_dispatch_modes():
        return parameter.view_as(parameter)


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a matrix product, as `torch.autocast` would cast them."""
    device = tensors[0].device.type
    if device not in DEVICES or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(each.to(dtype) if _is_castable(each) else each for each in tensors)


def _is_castable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
