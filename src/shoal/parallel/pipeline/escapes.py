"""Finds a tensor that a block has left where outer code could use it, unseen by the tape.

A later stage skips the block, and would compute without the tensor: with a list of auxiliary losses
that is too short, say.
"""

import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shoal._utils.torch_internals import sequence_number
from shoal.errors import ShoalError
from shoal.parallel.pipeline.side_effects import as_cache
from shoal.parallel.pipeline.tape import Tape, is_tracked

_MOST_OBJECTS, _MOST_ITEMS = 300_000, 1000  # A larger collection is a dataset, or a log.
_OWN_STATE = {"_parameters", "_buffers"}  # It stays on its module's stage.
_NAMESPACES = nn.Module, SimpleNamespace, threading.local
_LIBRARIES = {*sys.stdlib_module_names, "torch", "shoal", "numpy"}


class EscapeSearch:
    """For the passes of one function. Searching is slow, so it does so ever more rarely."""

    def __init__(self, outermost: CodeType) -> None:
        """It searches what the frames that `outermost` calls can name."""
        self._outermost, self._passes = outermost, Counter[int]()
        self._sizes: dict[str, int] = {}  # Of the tensors of no graph that blocks left, by path.

    def begin(self, tape: Tape) -> None:
        self._passes[tape.stage] += 1
        passes = self._passes[tape.stage]
        if passes <= 2 or (self._sizes and passes.bit_count() == 1):
            tape.watch = self._watch_block

    def check_cut(self, tape: Tape) -> None:
        """A tensor's autograd node tells which module has made it."""
        if self._passes[tape.stage].bit_count() == 1:
            for path, _, tensor in _find_tensors(self._outermost):
                if not is_tracked(tensor) and (maker := _find_maker(tape, tensor)):
                    raise _escape_error(maker, path)

    def _watch_block(self) -> Callable[[str, list[Any]], None]:
        """It finds what a cut cannot: a block's own result, and tensors of no graph."""
        before = {(id(h), id(t)): (h, t) for _, h, t in _find_tensors(self._outermost)}

        def check(name: str, recorded: list[Any]) -> None:
            known = set(map(id, recorded))
            for path, holder, tensor in _find_tensors(self._outermost):
                is_new = (id(holder), id(tensor)) not in before and id(tensor) not in known
                if is_new and holder is not None and not self._may_be_cache(path, holder, tensor):
                    raise _escape_error(name, path)

        return check

    def _may_be_cache(self, path: str, holder: Any, tensor: Tensor) -> bool:
        """An entry of a cache, such as a table of positions, is replaced only by a larger one."""
        if is_tracked(tensor) or tensor.grad_fn or isinstance(holder, list | deque):
            return False
        before, self._sizes[path] = self._sizes.get(path, -1), tensor.numel()
        return tensor.numel() > before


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
    elif isinstance(value, BuiltinMethodType):  # Such as a list's `append`.
        yield "", value.__self__
    elif isinstance(value, partial):
        yield from (("", value.func), (".args", value.args), (".keywords", value.keywords))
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
    elif as_cache(value) is not None or isinstance(value, ProcessGroup):
        return  # Only the blocks that fill a cache read it, and a group only has what is in flight.
    elif isinstance(value, _NAMESPACES) or not _is_library(kind.__module__):
        members = [each for each in getattr(value, "__dict__", {}).items() if _may_hold(*each)]
        yield from (("" if name == "_modules" else f".{name}", each) for name, each in members)
        yield "", kind


def _may_hold(name: str, value: Any) -> bool:
    """Most of a module's attributes are empty dicts of hooks."""
    return name not in _OWN_STATE and not (isinstance(value, dict) and not value)


def _globals_of(code: CodeType, namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from ((name, namespace[name]) for name in code.co_names if name in namespace)
    for inner in code.co_consts:
        yield from _globals_of(inner, namespace) if isinstance(inner, CodeType) else ()


def _is_library(module: object, *others: str) -> bool:
    package = str(module).partition(".")[0]
    return package != "__main__" and (package in _LIBRARIES or package in others)
