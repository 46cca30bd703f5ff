"""The weight of each backward call, which makes the accumulated gradient the whole batch's.

The mean over a batch is the mean of its micro-batches' means, each weighted by its divisor. Ranks
accumulate weighted gradients and divide once, in the step. So each call has a single weight, and
the step checks that a single weight was correct for the loss.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from shoal.comm.control.values import exact_sum
from shoal.engine.label_counts import count_labels
from shoal.engine.loss_terms import Reduction, Term, are_per_sample_means, find_terms, saved_counts
from shoal.errors import ShoalError
from shoal.sharding.grads.order import MicroBatch

GIVEN, SUM, UNKNOWN = "a loss with a weight", "a sum", "a loss of unknown size"
_MIXED = "a sum over samples plus a mean or a penalty"
_SCALED = "a sum with a factor that may make it a mean"
_ZERO = "a sum times zero"
_ADVICE = (
    "Pass each call the count that its loss is the mean of, as in "
    "engine.backward(loss, weight=labelled_tokens) or weight=len(samples)."
)


class Weight(NamedTuple):
    """The weight of one backward call, and what it was inferred from."""

    value: float
    kind: str = GIVEN
    sizes: Sequence[float] = ()  # The counts that the loss's terms grow with.
    call: int = 0  # How many calls of its micro-batch came before.
    is_count: bool = True  # If not, `value` may be a constant by which a sum was divided.
    saved_counts: Sequence[float] = ()  # Possible divisors of opaque terms. Constants are ignored.
    # If the loss may add up per-sample means: one sample's count, or 0 if their sum is not divided.
    per_sample: float | None = None
    share: float | None = None  # As a term's, if the loss is like one with `num_items_in_batch`.
    # A count on an accelerator, by which the numbers above are yet to be multiplied. Reading it
    # between forward and backward would leave the device idle.
    unread: Tensor | None = None

    @property
    def counts(self) -> bool:
        """Whether the step must know of it. A mean over nothing has sizes for it to check."""
        return bool(self.value or self.sizes)

    def read(self) -> "Weight":
        return self if self.unread is None else self.times(self.unread.item())

    def times(self, count: float) -> "Weight":
        """With `unread` read as `count`."""
        if self.kind != GIVEN and not math.isfinite(count):  # Nor is the loss.
            count = 1.0
        return self._replace(
            value=self.value * count,
            sizes=[size * count for size in self.sizes],
            per_sample=self.per_sample and self.per_sample * count,
            unread=None,
        )


def infer_weight(loss: Tensor, micro_batch: MicroBatch | None, previous: Weight | None) -> Weight:
    """`previous` is the weight of the micro-batch's last call, since all its calls share one."""
    terms = find_terms(loss, micro_batch.samples if micro_batch else None)
    # A term that is multiplied by zero only serves to keep parameters in the graph.
    if terms and not (terms := [each for each in terms if each.factor != 0]):
        return Weight(1.0, _ZERO)
    kind, sizes = _kind_and_sizes(terms, micro_batch)
    if not all(map(math.isfinite, sizes)):  # Nor is the loss, so the step will be skipped.
        sizes = [1.0]
    share = terms[0].share if len(terms) == 1 else None
    unread = terms[0].unread if terms else None
    weight = Weight(sizes[0] if all(sizes) else 0.0, kind, sizes, share=share, unread=unread)
    if not micro_batch:
        return weight
    weight = weight._replace(saved_counts=saved_counts(terms, micro_batch))
    if previous and (previous := previous.read()).value and all((weight := weight.read()).sizes):
        return weight._replace(value=previous.value, call=previous.call + 1)
    means = [term for term in terms if term.reduction is Reduction.MEAN]
    if are_per_sample_means(means, micro_batch.samples):
        is_divided = micro_batch.samples in means[0].divisors
        weight = weight._replace(per_sample=is_divided * sizes[0] / micro_batch.samples)
    return weight._replace(is_count=not means or any(term.is_count for term in means))


def counted(weights: Sequence[Weight]) -> list[Weight]:
    """Those that count in the divisor."""
    weights = [each for each in weights if (each.value or any(each.sizes)) and each.kind != _ZERO]
    # If one micro-batch has all of the batch's labels, its share is read as a mean.
    return [each for each in weights if (each.kind, each.share) != (SUM, 0)]


def find_divisor(weights: Sequence[Weight], total: float | None = None) -> float:
    """The divisor of the summed gradient. Raises if none gives the whole batch's gradient.

    If `total` is the sum of all ranks' weights, and they have one plain form, any of them will do.
    """
    weights = counted(weights)
    kinds = sorted({weight.kind for weight in weights})
    if len(weights) > 1 or not all(weight.value for weight in weights):
        _check_kinds(weights, kinds)
        _check_proportions(weights)
        _check_per_sample_means(weights)
    if kinds in ([], [SUM]):
        return 1.0
    return exact_sum(weight.value for weight in weights) if total is None else total


def plain_form(weights: Sequence[Weight]) -> object:
    """All that the checks see of a rank's weights, if that is simple and they pass. Or else None.

    So if it is the same on all ranks, they need not gather their weights.
    """
    if len({weight.kind for weight in weights}) != 1 or any(
        not (each.value and each.is_count) or each.share is not None for each in weights
    ):
        return None
    try:
        find_divisor([*weights, *weights])
    except ShoalError:
        return None
    forms = (
        (w.kind, w.call, w.per_sample, [size / w.value for size in w.sizes])
        + ((w.value, w.saved_counts) if w.saved_counts else ())
        for w in weights
    )
    return sorted(set(map(repr, forms)))


class ShareCheck:
    """Refuses losses that the script has divided by a count of labels that the step would undo."""

    def __init__(self) -> None:
        self._is_constant = False  # A divisor that has once been no such count is one by chance.

    def check(self, by_replica: Sequence[Sequence[Weight]]) -> None:
        weights = [each for theirs in by_replica for each in theirs]
        if self._is_constant or len(weights) < 2 or any(each.share is None for each in weights):
            return
        totals = [sum(each.share or 0 for each in theirs) for theirs in by_replica if theirs]
        if weights[0].kind != SUM and _is_close(sum(totals), 1):
            raise ShoalError(
                "The losses are divided by the whole batch's labels, as with num_items_in_batch, "
                "and the step would average them again. Leave that out, as the engine weights "
                "each loss by its labels, or use Config(reduce='sum'). If the divisor is that "
                "count by chance, pass it as in engine.backward(loss, weight=divisor)."
            )
        if len(totals) > 1 and all(_is_close(total, 1) for total in totals):
            raise ShoalError(
                "The losses are divided by their own rank's labels, as with num_items_in_batch, "
                "so the gradient would depend on the ranks. Leave that out, as the engine weights "
                "each loss by its labels."
            )
        self._is_constant = any(totals) and not _is_close(sum(totals), 1)


def _kind_and_sizes(terms: list[Term], micro_batch: MicroBatch | None) -> tuple[str, list[float]]:
    means, sums, opaque = (
        [term for term in terms if term.reduction is reduction]
        for reduction in (Reduction.MEAN, Reduction.SUM, Reduction.OPAQUE)
    )
    kind = "a mean from " + " and ".join(sorted({term.name for term in means}))
    sizes = [term.size for term in means]
    if not micro_batch:
        return (kind, sizes) if means else (UNKNOWN, [1.0])
    penalties = sum(term.reduction is Reduction.PENALTY for term in terms)
    if sums and len(sums) + penalties == len(terms):
        is_plain = not all(_may_be_reciprocal(term.factor, micro_batch.samples) for term in sums)
        return _MIXED if penalties else SUM if is_plain else _SCALED, [1.0]
    if means and not opaque:
        return _MIXED if sums else kind, sizes
    # It is a mean over samples or over labels, which is the same while those are in proportion.
    sizes += [micro_batch.samples, *count_labels(micro_batch.contents)]
    return kind if means else UNKNOWN, sizes


def _may_be_reciprocal(factor: float, samples: int) -> bool:
    multiple = abs(1 / factor) / samples if 0 < abs(factor) < 1 else 0.5
    return math.isnan(factor) or math.isclose(multiple, round(multiple), rel_tol=1e-6)


def _check_kinds(weights: Sequence[Weight], kinds: list[str]) -> None:
    is_constant = len({each.value for each in weights}) == 1
    is_constant &= not all(each.is_count for each in weights)
    for kind in {_MIXED, _SCALED}.intersection([*kinds, *[_SCALED] * is_constant]):
        raise ShoalError(
            f"The loss is {kind}, so its micro-batches cannot be combined into the whole batch's. "
            "Write each term as a mean, or all as sums with Config(reduce='sum'). Or choose a "
            "weight yourself, as in engine.backward(loss, weight=len(samples))."
        )
    firsts = [weight for weight in weights if not weight.call]
    is_uneven = len({weight.value for weight in firsts}) > 1
    was_inferred = any(weight.kind != GIVEN and weight.value != 1 for weight in firsts)
    is_mixed = len({weight.kind for weight in firsts}) > 1 and is_uneven and was_inferred
    if is_mixed or (SUM in kinds and len(kinds) > 1):
        raise ShoalError(
            f"The step's backward calls have losses of different kinds ({'; '.join(kinds)}), and "
            f"it is unclear how much each should count. {_ADVICE} For equal parts, pass weight=1."
        )


def _check_proportions(weights: Sequence[Weight]) -> None:
    firsts: dict[tuple[str, int], Weight] = {}
    for weight in weights:
        first = firsts.setdefault((weight.kind, weight.call), weight)
        if weight.kind == GIVEN or (weight.value and _are_in_proportion(first, weight)):
            continue
        cause = (
            "Its size cannot be read from the autograd graph, as under torch.compile or in a "
            "custom function, and the micro-batches differ in their labels per sample"
            if weight.kind == UNKNOWN
            else "It has means over different counts, whose ratio differs between micro-batches"
        )
        counts = " against ".join(dict.fromkeys(map(_describe_sizes, (first, weight))))
        raise ShoalError(
            f"No weight is known to give the whole batch's gradient of this loss. {cause} "
            f"({counts}). {_ADVICE}"
        )


def _check_per_sample_means(weights: Sequence[Weight]) -> None:
    """Raises only if all micro-batches match, as one may have as many terms as rows by chance."""
    counts = {weight.per_sample for weight in weights if not weight.call}
    if None not in counts and (0 in counts or len(counts) > 1):
        raise ShoalError(
            "The loss adds up a mean for each sample, so it is unclear whether samples or labels "
            "should count alike. If it divides by the samples, pass weight=len(samples) to "
            "engine.backward. If it does not, use Config(reduce='sum') with weight=1."
        )


def _are_in_proportion(first: Weight, second: Weight) -> bool:
    counts = zip(first.saved_counts, second.saved_counts, strict=False)
    if not all(a == b or _is_close(a / first.value, b / second.value) for a, b in counts):
        return False
    ours, theirs = (
        [size / each.value for size, _ in itertools.groupby(each.sizes)] for each in (first, second)
    )
    return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5)


def _describe_sizes(weight: Weight) -> str:
    return ":".join(f"{size:g}" for size in [*weight.sizes[:4], *weight.saved_counts[-1:]])
