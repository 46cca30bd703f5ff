"""Reads from a module's source in which order its `forward` uses its children.

It is a guess that only places layers. If it is wrong, the pipeline is slower and still right.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from torch import nn

_METADATA = ["dtype"], ["device"], ["shape"], ["size"], ["requires_grad"]


class Use(NamedTuple):
    name: str  # Of a child.
    reads_weights: bool  # As in `self.embedding.weight`.


def find_uses(module: nn.Module) -> Iterator[Use]:
    """There are none if the source is unknown. Reading a setting or a dtype is no use."""
    children = dict(module.named_children())
    for name, *path in _find_paths(type(module)):  # type: ignore[arg-type]
        if name not in children or path[-1:] in _METADATA:
            continue
        child: object = children[name]
        parts = list(accumulate(path, lambda a, b: getattr(a, b, None), initial=child))
        reads_weights = any(isinstance(each, nn.Parameter) for each in parts)
        if reads_weights or callable(parts[-1]):
            yield Use(name, reads_weights)


@functools.cache
def _find_paths(kind: type) -> list[list[str]]:
    visitor = _Visitor(kind)
    visitor.enter("forward")
    return visitor.paths


class _Visitor(ast.NodeVisitor):
    def __init__(self, kind: type[nn.Module]) -> None:
        self._kind, self._entered = kind, set[str]()
        self.paths: list[list[str]] = []  # Of the attributes of `self`, in the order of their use.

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
        else:
            self.paths.append(path)
            if not hasattr(nn.Module, path[0]):
                self.enter(path[0])
