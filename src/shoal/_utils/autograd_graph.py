"""Traversal of an autograd graph."""

from collections.abc import Callable, Iterator
from typing import Any


def operation_of(node: Any) -> str:
    """The operator's name, such as "Mean" for a `MeanBackward0`."""
    return str(node.name()).rpartition("::")[2].rpartition("Backward")[0]


def inputs_of(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def walk(root: Any, expand: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Yields each node once, breadth first, and expands only those for which `expand` is true."""
    nodes, seen = [root] if root else [], {None, root}
    for node in nodes:
        yield node
        for child, _ in node.next_functions if not expand or expand(node) else ():
            if child not in seen:
                seen.add(child)
                nodes.append(child)
