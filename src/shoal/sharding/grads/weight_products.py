"""Lets a fused layer add its weight's gradient to the sum as it computes it.

That saves writing the gradient and reading it back. It is only for a weight that the graph uses
once, where the bits are those of the usual way, so that timing may decide between the two.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor
from torch.autograd.graph import Node

from shoal._utils.autograd_graph import inputs_of, walk
from shoal._utils.torch_internals import custom_function
from shoal.kernels.linear import AddGradient, WeightProduct

# Elements. A smaller gradient stays in the cache anyway, and saves less than finding it costs.
LEAST_SIZE = 1 << 16

Sink = Callable[[AddGradient], bool]


@contextmanager
def sinking(loss: Tensor, sinks: Mapping[Node, Sink]) -> Iterator[None]:
    """Gives the graph's nodes their `sinks`, which are keyed by the weights' accumulators."""
    nodes = list(walk(loss.grad_fn)) if sinks else []
    products = [n for n in nodes if issubclass(custom_function(n) or object, WeightProduct)]
    uses = Counter(each for node in nodes for each in inputs_of(node)) if products else Counter()
    for node in products:
        edges = enumerate(each for each, _ in node.next_functions)
        node.sinks = {i: sinks[each] for i, each in edges if uses[each] == 1 and each in sinks}
    try:
        yield
    finally:
        for node in products:
            del node.sinks
