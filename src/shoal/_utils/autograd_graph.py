"""Walks an autograd graph."""

from collections.abc import Callable, Iterator
from typing import Any


def operation_of(node: Any) -> str:
    """Such as "Mean" for a `MeanBackward0`."""
    return str(node.name()).rpartition("::")[2].rpartition("Backward")[0]


def inputs_of(node: Any) -> list[Any]:
    return [following for following, _ in node.next_functions if following is not None]


def walk(root: Any, enters: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Each node once, nearest first, going on only from those that it `enters`."""
    nodes, seen = [root] if root else [], {None, root}
    for node in nodes:
        yield node
        for following, _ in node.next_functions if not enters or enters(node) else ():
            if following not in seen:
                seen.add(following)
                nodes.append(following)
