"""Finds a tensor that a block has left where outer code could use it, unseen by the tape.

A later stage skips the block, and would compute without the tensor: with a list of auxiliary losses
that is too short, say.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import sequence_number
from shoal.errors import ShoalError
from shoal.parallel.pipeline.side_effects import as_cache
from shoal.parallel.pipeline.tape import Tape, is_tracked

_MOST_OBJECTS, _MOST_ITEMS = 300_000, 1000  # A larger collection is a dataset, or a log.
_NAMESPACES = nn.Module, SimpleNamespace, threading.local
_LIBRARIES = {*sys.stdlib_module_names, "torch", "shoal", "numpy"}


def check_nothing_escapes(tape: Tape, outermost: CodeType) -> None:
    """At a cut. A tensor's autograd node tells which module has made it."""
    for path, _, tensor in _find_tensors(outermost):
        if not is_tracked(tensor) and (maker := _find_maker(tape, tensor)):
            raise _escape_error(maker, path)


def watch_block(outermost: CodeType) -> Callable[[str, list[Any]], None]:
    """Before a block. It finds what a cut cannot: the block's own result, and tensors of no graph.

    Of the latter only those in lists count, since a dict or an attribute is usually a cache.
    """
    before = {(id(h), id(tensor)): (h, tensor) for _, h, tensor in _find_tensors(outermost)}

    def check(name: str, recorded: list[Any]) -> None:
        known = set(map(id, recorded))
        for path, holder, tensor in _find_tensors(outermost):
            if holder is None or (id(holder), id(tensor)) in before or id(tensor) in known:
                continue
            is_listed = isinstance(holder, list | deque) and not torch.is_grad_enabled()
            if is_listed or is_tracked(tensor):
                raise _escape_error(name, path)

    return check


def _escape_error(maker: str, path: str) -> ShoalError:
    return ShoalError(
        f"{maker!r} has left a tensor in `{path}`, where the pipeline's later stages would not "
        "find it. Return it from the block, keep it in an attribute of the module that makes it, "
        "or add it to a list that the block takes as an argument. To log it, use item()."
    )


def _find_tensors(outermost: CodeType) -> Iterator[tuple[str, Any, Tensor]]:
    """All that the frames which `outermost` has called can name, each with its path and holder."""
    pending: deque[tuple[str, Any, Any]] = deque()
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not outermost:
        if not _is_library(frame.f_globals.get("__name__")):
            named = [*frame.f_locals.items(), *_globals_of(frame.f_code, frame.f_globals)]
            pending += ((name, None, value) for name, value in named)
        frame = frame.f_back
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        path, holder, value = pending.popleft()
        if isinstance(value, Tensor):
            yield path, holder, value
        elif not isinstance(value, str | int | float | None) and id(value) not in seen:
            seen[id(value)] = value
            pending += ((path + step, value, part) for step, part in _parts_of(value))


def _find_maker(tape: Tape, tensor: Tensor) -> str | None:
    number = sequence_number(tensor.grad_fn) if tensor.grad_fn else -1
    return next((name for numbers, name in tape.made_by if number in numbers), None)


def _parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if isinstance(value, dict | list | tuple | set | deque):
        items: Any = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"[{k!r:.40}]", v) for k, v in (items if len(value) <= _MOST_ITEMS else ()))
    elif isinstance(value, MethodType):
        yield from (("", value.__self__), ("", value.__func__))
    elif isinstance(value, FunctionType):
        if not _is_library(value.__module__, "transformers"):
            named = _globals_of(value.__code__, value.__globals__)
            yield from ((f"(): {name}", each) for name, each in named)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield from [(f"(): {name}", cell.cell_contents)] if "empty" not in repr(cell) else ()
    elif isinstance(value, type | ModuleType):
        name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if not _is_library(name, "transformers", "peft"):
            members = list(vars(value).items())
            yield from ((f".{n}", e) for n, e in members if not isinstance(e, ModuleType))
    elif as_cache(value) is not None:  # Only the blocks that fill a cache read it.
        return
    elif isinstance(value, _NAMESPACES) or not _is_library(kind.__module__):
        members = list(getattr(value, "__dict__", {}).items())
        yield from (("" if name == "_modules" else f".{name}", each) for name, each in members)
        yield "", kind


def _globals_of(code: CodeType, namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from ((name, namespace[name]) for name in code.co_names if name in namespace)
    for inner in code.co_consts:
        yield from _globals_of(inner, namespace) if isinstance(inner, CodeType) else ()


def _is_library(module: object, *others: str) -> bool:
    package = str(module).partition(".")[0]
    return package != "__main__" and (package in _LIBRARIES or package in others)
