"""Reads from a module's source in which order its `forward` uses its children.

It is a guess that only places layers. If it is wrong, the pipeline is slower and still right.
"""

import ast
import functools
import inspect
import textwrap
from typing import NamedTuple

from torch import nn

_WEIGHTS, _METADATA = ("weight", "bias"), ("dtype", "device", "shape", "size", "requires_grad")


class Use(NamedTuple):
    name: str  # Of an attribute of `self`.
    reads_weights: bool  # As in `self.embedding.weight`.


@functools.cache
def find_uses(kind: type) -> tuple[Use, ...]:
    """There are none if the source is unknown."""
    visitor = _Visitor(kind)
    visitor.enter("forward")
    return tuple(visitor.uses)


class _Visitor(ast.NodeVisitor):
    def __init__(self, kind: type[nn.Module]) -> None:
        self._kind, self._entered = kind, set[str]()
        self.uses: list[Use] = []

    def enter(self, name: str) -> None:
        method = getattr(self._kind, name, None)
        if inspect.isfunction(method) and name not in self._entered:
            self._entered.add(name)
            try:
                tree = ast.parse("if True:\n" + textwrap.indent(inspect.getsource(method), " "))
            except (OSError, SyntaxError):
                return
            self.visit(tree)

    def visit_Call(self, node: ast.Call) -> None:
        for part in (*node.args, *node.keywords, node.func):
            self.visit(part)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        path, base = [node.attr], node.value
        while isinstance(base, ast.Attribute):
            path, base = [base.attr, *path], base.value
        if not (isinstance(base, ast.Name) and base.id == "self"):
            self.visit(base)
        elif path[-1] not in _METADATA:
            self.uses.append(Use(path[0], any(each in _WEIGHTS for each in path[1:])))
            if not hasattr(nn.Module, path[0]):
                self.enter(path[0])
