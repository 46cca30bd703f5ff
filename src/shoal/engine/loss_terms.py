"""Finds, in a loss's autograd graph, the count that the loss is a mean over.

A loss is decomposed, through additions and scalings, into *terms*. Each term is the node that
reduced many values to one, and such a node has saved its divisor for backward.
"""

import enum
import itertools
import math
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from shoal._utils.autograd_graph import inputs_of, operation_of, walk
from shoal._utils.torch_internals import custom_function, gradient_metadata, saved, saved_packed
from shoal.engine.label_counts import count_saved
from shoal.sharding.grads.order import MicroBatch
from shoal.sharding.params import saved_tensors

_MEAN, _SUM = 1, 2  # Torch's numbers for a loss's `reduction`.
_ATOL = 1e-3  # A divisor often has an epsilon added.
_VIEWS = {"Alias", "Clone", "Expand", "Squeeze", "ToCopy", "Unsqueeze", "View", "ReshapeAlias"}
_LINEAR = _VIEWS | {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Stack", "Cat", "Select"}
_LINEAR |= {"NanToNum", "Where"}
_SUMS = {"Sum", "Nansum"}
_BY_ROW = {"MultiMarginLoss", "MultilabelMarginLoss"}
# The operations in which samples meet weights.
_LAYERS = re.compile(
    r"NllLoss|Conv|Embedding|Index|Linear|Rnn|Lstm|(Batch|Layer|Group)Norm|Receive"
)
_PRODUCTS = re.compile(r"[Mm][mv]$")  # Or these, with an operand that has no gradient.


class Reduction(enum.Enum):
    MEAN = enum.auto()
    SUM = enum.auto()
    OTHER = enum.auto()  # Such as a root, or a product of two means.
    OPAQUE = enum.auto()  # Inside torch.compile's graph, or a custom autograd function.
    PENALTY = enum.auto()  # Depends only on the weights, in a loss where another term has samples.


@dataclass(frozen=True)
class Term:
    node: Any
    reduction: Reduction
    size: float = 1.0  # What a mean was divided by.
    factor: float = 1.0  # What a sum was multiplied by. It is NaN if that may have made it a mean.
    is_count: bool = True  # Whether `size` is known to count what was summed.
    divisors: tuple[float, ...] = ()  # Those applied after the reduction. `size` includes them.
    is_accumulated: bool = False  # Whether Python's `sum` or `torch.stack` added it to the loss.
    share: float | None = None  # For a sum over labels divided by more: the fraction of one mean.
    unread: Tensor | None = None  # A count on an accelerator, which `size` leaves out.

    @property
    def name(self) -> str:
        return operation_of(self.node)


class SentNode(NamedTuple):
    """Stands for a term's node on an earlier stage of a pipeline, with what is asked of it."""

    operation: str
    has_samples: bool
    counts: list[float]  # Its possible divisors.
    is_normalised: bool

    def name(self) -> str:
        return f"{self.operation}Backward"


def describe_terms(tensor: Tensor, batch: MicroBatch | None) -> list[Any]:
    """Those of a scalar that crosses a pipeline's cut, in a form that can be sent with it."""
    described = []
    for term, *scalings in _reach_terms(tensor.grad_fn, batch.samples if batch else None):
        term, node = _with_count_read(term), term.node
        if not isinstance(node, SentNode):
            is_sum = term.reduction is Reduction.SUM
            counts = _possible_counts(node) if is_sum else []
            counts += saved_counts([term], batch) if batch else []
            node = SentNode(term.name, has_samples(node), counts, is_sum and _is_normalised(node))
        described.append([node, term.reduction.name, term.size, *scalings])
    return described


def find_terms(loss: Tensor, samples: int | None = None) -> list[Term]:
    terms = [
        replace(_apply_scalings(term, divisors, factor), divisors=divisors, is_accumulated=is_added)
        for term, divisors, factor, is_added in _reach_terms(loss.grad_fn, samples)
    ]
    if len(terms) > 1:
        terms = [_with_count_read(term) for term in terms]
    from_samples = [len(terms) < 2 or has_samples(term.node) for term in terms]
    return [
        term if is_from_samples or not any(from_samples) else Term(term.node, Reduction.PENALTY)
        for term, is_from_samples in zip(terms, from_samples, strict=True)
    ]


def saved_counts(terms: list[Term], batch: MicroBatch) -> list[float]:
    """The possible divisors of those that are opaque."""
    nodes = (term.node for term in terms if term.reduction is Reduction.OPAQUE)
    found = (n.counts if isinstance(n, SentNode) else count_saved(n, batch.contents) for n in nodes)
    return list(itertools.chain(*found))


def are_per_sample_means(means: list[Term], samples: int) -> bool:
    """Whether `means` look like the terms of `sum(mean_loss(sample) for sample in batch)`."""
    nodes = [term.node for term in means if not isinstance(term.node, SentNode)]
    if not len(nodes) == len(means) == samples or not means[0].is_accumulated:
        return False
    if samples == 1:  # `total = 0; total += loss` has nearly the same graph.
        return 1 in means[0].divisors or _is_in_loop_over_rows(nodes[0], 1)
    may_be_time_steps = {term.size / math.prod(term.divisors) for term in means} == {samples}
    return not may_be_time_steps and all(
        _has_row_as_target(node, samples) or _is_in_loop_over_rows(node, samples) for node in nodes
    )


def _with_count_read(term: Term) -> Term:
    count = 1 if term.unread is None else term.unread.item()
    return replace(term, size=term.size * count, unread=None)


def _reach_terms(
    root: Any, samples: int | None
) -> Iterator[tuple[Term, tuple[float, ...], float, bool]]:
    """Each with the divisors and the factor above it, and whether it `is_accumulated`."""
    # Not recursive, since a sum over many time steps would overflow Python's stack.
    seen, pending = {None}, [(root, tuple[float, ...](), 1.0, False)]
    while pending:
        node, divisors, factor, is_accumulated = pending.pop()
        if node in seen or hasattr(node, "variable"):
            continue
        seen.add(node)
        if sent := _sent_terms(node):
            for facts, reduction, size, its_divisors, its_factor, is_added in sent:
                term = Term(SentNode(*facts), Reduction[reduction], size)
                scalings = (*divisors, *its_divisors), factor * its_factor
                yield term, *scalings, is_accumulated or is_added
            continue
        name, constant = operation_of(node), _constant_of(node)
        if name == "Div" and constant is not None and len(constant.shape) <= 1 == constant.numel():
            divisors += (abs(constant.item()),)
        elif name == "Mul" and constant is not None and constant.numel() == 1:
            factor *= constant.item()
        elif name == "Mean" and _combines_losses(node):
            divisors += (math.prod(saved(node, "self_sym_sizes")),)
        elif name not in _LINEAR and not (name in _SUMS and _combines_losses(node)):
            yield _read_term(node, samples), divisors, factor, is_accumulated
            continue
        # Python's `sum` begins by adding 0.
        is_accumulated |= name == "Stack" or (name == "Add" and len(inputs_of(node)) == 1)
        pending += [(each, divisors, factor, is_accumulated) for each in reversed(inputs_of(node))]


def _sent_terms(node: Any) -> list[Any] | None:
    """A tensor that an earlier stage has edited in place is copied from what it has sent."""
    is_copy = node.name().endswith("CopyBackwards")
    return getattr(inputs_of(node)[-1] if is_copy else node, "sent_terms", None)


def _apply_scalings(term: Term, divisors: tuple[float, ...], factor: float) -> Term:
    size = math.prod(divisors)
    if term.reduction is not Reduction.SUM:
        return replace(term, size=term.size * size)
    if not divisors:
        return replace(term, factor=math.nan if _is_normalised(term.node) else factor)
    counts = _possible_counts(term.node)
    if size == 1 and 0 in counts:  # `clamp(min=1)` is the usual guard against an empty mask.
        size = 0
    is_count = any(abs(size - count) <= _ATOL for count in counts)
    is_share = term.name.startswith("NllLoss") and size > max(counts[:2])
    share = counts[0] * factor / size if is_share else None
    if is_share and not is_count:
        return replace(term, factor=factor, share=share)
    return Term(term.node, Reduction.MEAN, size, is_count=is_count, share=share)


def _is_normalised(node: Any) -> bool:
    if isinstance(node, SentNode):
        return node.is_normalised
    is_divided = any(operation_of(each) == "Div" for each in _scalings_under(node))
    return is_divided or any(map(_adds_up_to_one, _constants_under(node)))


def _possible_counts(node: Any) -> list[float]:
    """The counts that a sum may be taken over: of its labels, rows, elements or mask."""
    if isinstance(node, SentNode):
        return node.counts
    shape = saved(node, "self_sym_sizes", None)
    counts: list[float] = []
    for each in (node, *_scalings_under(node)):
        if operation_of(each).startswith("NllLoss"):
            ignored = saved(each, "ignore_index")
            ignored -= (ignored >> 63) << 64  # Torch shows it as an unsigned number.
            counts.append(int((saved(each, "target") != ignored).sum()))
            counts += [saved(each, "total_weight").item()] * (each is node)
            shape = shape or saved(each, "target").shape
    counts += itertools.accumulate(
        saved(node, "self").shape if shape is None else shape, operator.mul
    )
    return counts + [mask.sum().item() for mask in _constants_under(node) if mask.ndim]


def _read_term(node: Any, samples: int | None) -> Term:
    name, reduction = operation_of(node), saved(node, "reduction", None)
    if _is_opaque(node):
        return Term(node, Reduction.OPAQUE)
    if name == "Mean":
        return _read_mean(node, samples)
    if reduction == _MEAN and name.startswith("NllLoss"):  # It leaves out ignored labels.
        term = Term(node, Reduction.MEAN, unread=saved(node, "total_weight").detach())
        return _with_count_read(term) if term.unread is not None and term.unread.is_cpu else term
    if reduction == _MEAN:
        shape = saved(node, "self").shape
        return Term(node, Reduction.MEAN, math.prod(shape[:-1] if name in _BY_ROW else shape))
    if reduction == _SUM or (name in _SUMS and not any(map(_averages_rows, _scalings_under(node)))):
        return Term(node, Reduction.SUM)
    return Term(node, Reduction.OTHER)


def _read_mean(node: Any, samples: int | None) -> Term:
    """The node may average over positions, each of which is a mean or a sum over the samples."""
    size, below = math.prod(saved(node, "self_sym_sizes")), list(_scalings_under(node))
    for inner in filter(_reduces_rows, below):
        rows, *others = saved(inner, "self_sym_sizes")
        is_over_heads = operation_of(inputs_of(inner)[0]) == "Stack"
        if operation_of(inner) == "Mean":
            size *= rows
        elif rows == samples and samples not in others and not is_over_heads:
            is_divided = any(operation_of(each) == "Div" for each in below)
            return Term(node, Reduction.OTHER if is_divided else Reduction.SUM)
    fraction = min(map(_kept_fraction, _constants_under(node)), default=1.0)
    return Term(node, Reduction.MEAN, fraction * size)


def _reduces_rows(node: Any) -> bool:
    return operation_of(node) in ("Mean", "Sum") and 0 in (saved(node, "dim", None) or ())


def _has_row_as_target(node: Any, rows: int) -> bool:
    packed = saved_packed(node, "target")
    if packed is None or (target := saved_tensors.peek(packed)) is None:
        return False
    return target.is_contiguous() and target.untyped_storage().nbytes() == rows * target.nbytes


def _is_in_loop_over_rows(node: Any, rows: int) -> bool:
    above_model = walk(node, lambda each: each is node or not _consumes_samples(each))
    loops = (each for each in above_model if operation_of(each) == "Unbind")
    return any(saved(each, "dim") == 0 and len(gradient_metadata(each)) == rows for each in loops)


def _constant_of(node: Any) -> Tensor | None:
    """The operand of a product or quotient that needs no gradient."""
    if operation_of(node) not in ("Mul", "Div") or len(inputs_of(node)) != 1:
        return None
    if node.next_functions[0][0] is None:
        value = saved(node, "self") if operation_of(node) == "Mul" else None
    else:
        value = saved(node, "other")
    return value if isinstance(value, Tensor | None) else Tensor([value])


def _combines_losses(node: Any) -> bool:
    """Whether each input value of a reduction is already a reduced loss."""
    sizes = saved(node, "self_sym_sizes", None)
    if sizes is None or len(sizes) != 1:
        return bool(sizes == ())
    stack = inputs_of(node)[0]
    return operation_of(stack) == "Stack" and sizes[0] > 1


def _scalings_under(node: Any) -> Iterator[Any]:
    """The nodes below a reduction that are reached through only views, sums and scalings."""
    scalings = _VIEWS | _SUMS | {"Mul", "Div", "Neg"}
    nodes = walk(node, lambda each: each is node or operation_of(each) in scalings)
    return itertools.islice(nodes, 1, None)


def _averages_rows(node: Any) -> bool:
    """Whether a sum over its values is no longer one over samples."""
    name = operation_of(node)
    is_by_column = name == "Div" and getattr(_constant_of(node), "ndim", 1) > 0
    is_mean = name == "Mean" and 0 in (saved(node, "dim", None) or [0])
    return is_by_column or is_mean or (name == "Div" and _averages_routing(node))


def _averages_routing(node: Any) -> bool:
    """A router's loss adds up all layers' probabilities, and then divides them by their rows."""
    added = walk(node, lambda each: each is node or operation_of(each) == "Add")
    sums = [each for each in added if each is not node and operation_of(each) != "Add"]
    for each in sums:
        is_by_column = operation_of(each) == "Sum" and _reduces_rows(each)
        if not is_by_column or "Softmax" not in map(operation_of, _scalings_under(each)):
            return False
    divisor, totals = _constant_of(node), map(sum, zip(*map(_possible_counts, sums), strict=False))
    return divisor is not None and any(abs(divisor.item() - each) <= _ATOL for each in totals)


def _constants_under(node: Any) -> list[Tensor]:
    constants = map(_constant_of, _scalings_under(node))
    return [constant for constant in constants if constant is not None]


def _kept_fraction(mask: Tensor) -> float:
    """The non-zero fraction of a mask that was divided by its mean. 1 for any other constant."""
    if mask.numel() < 2 or not mask.is_floating_point():
        return 1.0
    fraction = mask.count_nonzero() / mask.numel()
    is_scaled = ((mask.mean() - 1).abs() < _ATOL) & ((mask.max() * fraction - 1).abs() < _ATOL)
    return float(fraction.where(is_scaled, 1.0))


def _adds_up_to_one(weights: Tensor) -> bool:
    return weights.numel() > 1 and abs(weights.sum().item() - 1) < _ATOL < 1 - weights.max().item()


def _is_opaque(node: Any) -> bool:
    function = custom_function(node)
    return function is not None and not function.__module__.startswith("shoal.")


def has_samples(root: Any) -> bool:
    """Whether a node's value comes from samples, and not from the weights alone."""
    if isinstance(root, SentNode):
        return root.has_samples
    return any(map(_consumes_samples, walk(root)))


def _consumes_samples(node: Any) -> bool:
    name, has_constant = operation_of(node), len(inputs_of(node)) < len(node.next_functions)
    return bool(
        _is_opaque(node) or _LAYERS.search(name) or (has_constant and _PRODUCTS.search(name))
    )
