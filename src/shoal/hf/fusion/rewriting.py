"""Compiles a copy of a class's `forward` in which some expressions call a `FusedForward`'s methods.

Only the source of Transformers is rewritten. The class itself is never changed.
"""

import ast
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, ClassVar, Self

from torch import nn

from shoal.hf.fusion.forward import FusedForward, NotFusable, is_defined_in

_FUSED = "_shoal_fused"  # The name by which the rewritten code knows its `FusedForward`.


class Rewriter(ast.NodeTransformer):
    """A subclass replaces expressions with the result of `call`."""

    def __init__(self) -> None:
        self.methods: set[str] = set()  # Those that the code now calls.

    def call(self, method: str, *args: ast.expr, keywords: Any = ()) -> ast.Call:
        self.methods.add(method)
        function = ast.Attribute(ast.Name(_FUSED, ast.Load()), method, ast.Load())
        return ast.Call(function, list(args), list(keywords))


def child_call(node: ast.AST) -> tuple[ast.Attribute, ast.expr] | None:
    """The callee and the argument of an expression like `self.child(x)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("self")) as callee, [argument], []):
            return None if isinstance(argument, ast.Starred) else (callee, argument)
    return None


def can_rewrite(module: nn.Module) -> bool:
    """A closure, such as a method that calls `super()`, cannot be compiled by itself."""
    original = inspect.unwrap(type(module).forward)
    return is_defined_in(original, "transformers.") and not original.__code__.co_freevars


class RewrittenForward(FusedForward):
    rewriter: ClassVar[Callable[[], Rewriter]]

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        original = inspect.unwrap(type(module).forward)
        make, self.methods = _rewrite(original, type(self).rewriter)
        self.body = body = make(self)
        body.__defaults__, body.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
        self._decorated = _redecorate(
            type(module).forward, lambda _, *a, **k: self.run_body(*a, **k)
        )

    @classmethod
    def if_it_calls(cls, module: nn.Module, method: str) -> Self | None:
        if not can_rewrite(module):
            return None
        original = inspect.unwrap(type(module).forward)
        return cls(module) if method in _rewrite(original, cls.rewriter)[1] else None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._decorated(self.module, *args, **kwargs)

    def run_body(self, *args: Any, **kwargs: Any) -> Any:
        """It is called inside the method's decorators, such as that of activation checkpointing."""
        return self.body(self.module, *args, **kwargs)


@functools.cache
def _rewrite(function: Any, kind: Any) -> tuple[Callable[[Any], Any], set[str]]:
    """Returns a function that makes the rewritten one for a `FusedForward`, and what that calls."""
    try:
        lines, first = inspect.getsourcelines(function)
        # The method keeps its indentation and its line numbers, so tracebacks show its source.
        tree: Any = ast.parse("\n" * (first - 2) + f"def make({_FUSED}):\n" + "".join(lines))
    except (OSError, SyntaxError):
        raise NotFusable("its source cannot be read") from None
    (method,) = (make := tree.body[0]).body
    method.decorator_list, method.returns, method.args.defaults = [], None, []
    method.args.kw_defaults = [None] * len(method.args.kwonlyargs)
    for argument in ast.walk(method.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    make.body.append(ast.Return(ast.Name(method.name, ast.Load())))

    def build() -> Any:
        scope: dict[str, Any] = {}
        code = compile(ast.fix_missing_locations(tree), function.__code__.co_filename, "exec")
        exec(code, function.__globals__, scope)
        return scope["make"]

    if build()(None).__code__.co_names != function.__code__.co_names:
        raise NotFusable("its source has changed since it was imported")
    (rewriter := kind()).visit(method)
    return build(), rewriter.methods


def _redecorate(function: Any, body: Callable[..., Any]) -> Any:
    """Copies the decorators' wrappers around `function`, with `body` at their core."""
    if not (inner := getattr(function, "__wrapped__", None)):
        return functools.update_wrapper(body, function, updated=())
    cells = function.__closure__ or ()
    is_inner = [cell == types.CellType(inner) for cell in cells]
    if not any(is_inner):
        raise NotFusable("its forward has a decorator that cannot be copied")
    replacement = types.CellType(_redecorate(inner, body))
    closure = tuple(replacement if found else c for c, found in zip(cells, is_inner, strict=True))
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, closure
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function, updated=())
