"""Reads from a loss's autograd graph what it is the mean of.

A loss is taken apart, through additions and scalings, into *terms*. Each ends in the node that
reduced many values to one, and such a node has kept its divisor for backward.
"""

import enum
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

_MEAN, _SUM = 1, 2  # Torch's numbers for a loss's `reduction`.
_VIEWS = {"Alias", "Clone", "Expand", "Squeeze", "ToCopy", "Unsqueeze", "View", "ReshapeAlias"}
_LINEAR = _VIEWS | {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Stack", "Cat", "Select"}
_SUMS = {"Sum", "Nansum"}
_BY_ROW = {"MultiMarginLoss", "MultilabelMarginLoss"}
# Samples reach the weights through one of these.
_LAYERS = re.compile(
    r"mm$|Mm$|mv$|Mv$|Conv|Embedding|Index|Linear|Rnn|Lstm|(Batch|Layer|Group)Norm"
)


class Reduction(enum.Enum):
    MEAN = enum.auto()
    SUM = enum.auto()
    OTHER = enum.auto()  # Such as a root, or a product of two means.
    HIDDEN = enum.auto()  # Inside torch.compile's graph, or a custom autograd function.


@dataclass(frozen=True)
class Term:
    node: Any
    reduction: Reduction
    size: float = 1.0  # What a mean was divided by.
    factor: float = 1.0  # What a sum was multiplied by.

    @property
    def name(self) -> str:
        return operation_of(self.node)


def find_terms(loss: Tensor) -> list[Term]:
    """Terms of the weights alone, such as an L2 penalty, are left out if there are others."""
    terms = _terms_under(loss.grad_fn) if loss.grad_fn else []
    return terms if len(terms) < 2 else [term for term in terms if has_samples(term.node)] or terms


def operation_of(node: Any) -> str:
    return str(node.name()).rpartition("::")[2].rpartition("Backward")[0]


def inputs_of(node: Any) -> list[Any]:
    return [following for following, _ in node.next_functions if following is not None]


def _terms_under(root: Any) -> list[Term]:
    # A loop, since a sum over many time steps is deeper than Python's stack.
    terms, seen, pending = [], set(), [(root, [1.0], 1.0)]
    while pending:
        node, divisors, factor = pending.pop()
        if node in seen or hasattr(node, "variable"):
            continue
        seen.add(node)
        name, constant = operation_of(node), _constant_of(node)
        if name == "Div" and constant is not None and len(constant.shape) <= 1 == constant.numel():
            divisors = [*divisors, abs(constant.item())]
        elif name == "Mul" and constant is not None and constant.numel() == 1:
            factor *= constant.item()
        elif name == "Mean" and _joins_losses(node):
            divisors = [*divisors, math.prod(node._saved_self_sym_sizes)]
        elif name not in _LINEAR and not (name in _SUMS and _joins_losses(node)):
            terms.append(_divide(replace(_read(node), factor=factor), divisors))
            continue
        pending += [(each, divisors, factor) for each in reversed(inputs_of(node))]
    return terms


def _divide(term: Term, divisors: list[float]) -> Term:
    if term.reduction is Reduction.SUM and len(divisors) > 1:
        # `clamp(min=1)` is the usual guard of a masked mean against a mask of zeros.
        is_empty = divisors[-1] == 1 and _is_masked_out(term.node)
        return Term(term.node, Reduction.MEAN, 0.0 if is_empty else math.prod(divisors))
    return replace(term, size=term.size * math.prod(divisors))


def _read(node: Any) -> Term:
    name, reduction = operation_of(node), getattr(node, "_saved_reduction", None)
    if _is_hidden(node):
        return Term(node, Reduction.HIDDEN)
    if name == "Mean":
        return Term(node, Reduction.MEAN, math.prod(node._saved_self_sym_sizes))
    if reduction == _MEAN and name.startswith("NllLoss"):  # It leaves out ignored labels.
        return Term(node, Reduction.MEAN, node._saved_total_weight.item())
    if reduction == _MEAN:
        shape = node._saved_self.shape
        return Term(node, Reduction.MEAN, math.prod(shape[:-1] if name in _BY_ROW else shape))
    if reduction == _SUM or (name in _SUMS and not any(map(_normalises, _scalings_under(node)))):
        return Term(node, Reduction.SUM)
    return Term(node, Reduction.OTHER)


def _constant_of(node: Any) -> Tensor | None:
    """The operand of a product or quotient that needs no gradient."""
    if operation_of(node) not in ("Mul", "Div") or len(inputs_of(node)) != 1:
        return None
    if node.next_functions[0][0] is None:
        value = node._saved_self if operation_of(node) == "Mul" else None
    else:
        value = node._saved_other
    return value if isinstance(value, Tensor | None) else Tensor([value])


def _joins_losses(node: Any) -> bool:
    """Whether a reduction is of values that are each a loss already."""
    sizes = getattr(node, "_saved_self_sym_sizes", None)
    if sizes is None or len(sizes) != 1:
        return sizes == ()
    stack = inputs_of(node)[0]
    return operation_of(stack) == "Stack" and sizes[0] > 1


def _scalings_under(node: Any) -> Iterator[Any]:
    """The nodes that a sum's values come from, as far as they have only been scaled."""
    nodes = inputs_of(node)
    for each in nodes:
        yield each
        if operation_of(each) in _VIEWS | _SUMS | {"Mul", "Div", "Neg"}:
            nodes += [following for following in inputs_of(each) if following not in nodes]


def _normalises(node: Any) -> bool:
    """Whether a sum over its values may well be a mean."""
    name = operation_of(node)
    return name == "Div" or (name == "Mean" and 0 in (getattr(node, "_saved_dim", None) or [0]))


def _is_masked_out(node: Any) -> bool:
    masks = map(_constant_of, _scalings_under(node))
    return any(mask is not None and not mask.any() for mask in masks)


def _is_hidden(node: Any) -> bool:
    function = getattr(node, "_forward_cls", None)
    return function is not None and not function.__module__.startswith("shoal.")


def has_samples(root: Any) -> bool:
    """Whether a node's value comes from samples, and not from the weights alone."""
    nodes, seen = [root] if root else [], {root}
    for node in nodes:
        if _is_hidden(node) or _LAYERS.search(operation_of(node)):
            return True
        fresh = [each for each in inputs_of(node) if each not in seen]
        seen.update(fresh)
        nodes += fresh
    return False
