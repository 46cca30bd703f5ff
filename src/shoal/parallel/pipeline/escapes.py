"""Finds a tensor that a block has left where outer code could use it, unseen by the tape.

A later stage skips the block, and would compute without the tensor: with a list of auxiliary losses
that is too short, say.
"""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from shoal._utils.torch_internals import sequence_number
from shoal.errors import ShoalError
from shoal.parallel.pipeline.side_effects import as_cache
from shoal.parallel.pipeline.tape import Tape, is_tracked

_MOST_OBJECTS, _MOST_ITEMS = 300_000, 1000  # A larger collection is a dataset, or a log.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "shoal", "numpy"}


def check_nothing_escapes(tape: Tape, outermost: CodeType) -> None:
    """Searches all that the running code can name, in the frames that `outermost` has called."""
    pending: deque[tuple[str, Any]] = deque()
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not outermost:
        if not _is_library(frame.f_globals.get("__name__")):
            pending += [*frame.f_locals.items(), *_globals_of(frame.f_code, frame.f_globals)]
        frame = frame.f_back
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        path, value = pending.popleft()
        if isinstance(value, str | int | float | None) or id(value) in seen:
            continue
        seen[id(value)] = value
        if not isinstance(value, Tensor):
            pending += ((path + step, part) for step, part in _parts_of(value))
        elif not is_tracked(value) and (maker := _find_maker(tape, value)):
            raise ShoalError(
                f"{maker!r} has left a tensor with a gradient in `{path}`, where the pipeline's "
                "later stages would not find it. Return it from the block, keep it in an attribute "
                "of the module that makes it, or add it to a list that the block takes as an "
                "argument. If the loss does not use it, detach it."
            )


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
    elif isinstance(value, nn.Module | SimpleNamespace) or not _is_library(kind.__module__):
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
