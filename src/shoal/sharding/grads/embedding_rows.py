"""Sparse gradients for large embedding tables.

Torch gives an embedding a dense gradient: it zeroes a whole table to fill a few rows, and if the
weight is tied it adds two such tables. This module catches the lookup's gradient before that.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shoal._utils.autograd_graph import walk
from shoal._utils.torch_internals import (
    EMBEDDING_NODE,
    custom_function,
    saved,
    saved_packed,
    uncoalesced_indices,
    uncoalesced_values,
)
from shoal.optim.wrapper import master_dtype
from shoal.sharding.params import saved_tensors
from shoal.sharding.params.resharded import LinkToParameter
from shoal.sharding.placement import Gradient

LARGE_TABLE = 1 << 20  # Elements. For a smaller table, the search of the graph costs more.


@dataclass(frozen=True)
class Lookup:
    """The gradient of some rows, in any order and with repeats."""

    rows: Tensor
    values: Tensor


Catcher = Callable[[Lookup], None]


def combine(gradient: Tensor | None, lookups: list[Lookup], form: torch.memory_format) -> Gradient:
    """The sum of what autograd delivered, dense or sparse, and of what was caught."""
    if gradient is not None and gradient.layout != torch.strided:
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            sparse = Lookup(uncoalesced_indices(gradient)[0], uncoalesced_values(gradient))
            lookups, gradient = [*lookups, sparse], None
        else:
            gradient = gradient.to_dense()
    if gradient is not None and (gradient.requires_grad or gradient.is_neg()):
        gradient = gradient.detach().resolve_neg()
    dense = None if gradient is None else gradient.contiguous(memory_format=form)
    if not lookups:
        return Gradient(dense)
    rows, places = torch.cat([lookup.rows.long() for lookup in lookups]).unique(return_inverse=True)
    values = torch.cat([lookup.values.detach() for lookup in lookups])
    dtype = master_dtype(values.dtype)
    if dense is None:
        sums = values.new_zeros((len(rows), *values.shape[1:]), dtype=dtype)
    else:
        sums = dense.index_select(0, rows).to(dtype)
    return Gradient(dense, rows, sums.index_add_(0, places, values.to(dtype)).to(values.dtype))


@contextmanager
def catching_lookups(loss: Tensor, catchers: Mapping[Node, Catcher]) -> Iterator[None]:
    """Sends the lookups' gradients to `catchers`, which are keyed by the tables' accumulators."""
    handles = [
        node.register_prehook(partial(_divert, node, catchers[_table_of(node)]))
        for node in (walk(loss.grad_fn) if catchers else ())
        if type(node).__name__ == EMBEDDING_NODE
        if _table_of(node) in catchers and _can_divert(node)
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _table_of(node: Any) -> Any:
    """Its accumulator, also behind a gathered copy, so that the bits are alike in every stage."""
    table = node.next_functions[0][0]
    return table.next_functions[0][0] if custom_function(table) is LinkToParameter else table


def _can_divert(node: Any) -> bool:
    # Activation checkpointing lets a saved tensor be unpacked only once.
    repeatable = saved_packed(node, "indices").unpack_hook in (None, saved_tensors.unpack)
    return repeatable and not saved(node, "scale_grad_by_freq")


def _divert(node: Any, catch: Catcher, gradients: tuple[Tensor | None, ...]) -> tuple[None] | None:
    if gradients[0] is None:
        return None
    rows = saved(node, "indices").flatten()
    values = gradients[0].reshape(len(rows), gradients[0].shape[-1])
    # Torch shows the padding index -1, which means none, as an unsigned number.
    padding = saved(node, "padding_idx")
    kept = rows != (padding if padding < 1 << 63 else -1)
    catch(Lookup(rows[kept], values[kept]))
    return (None,)
