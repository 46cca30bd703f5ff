"""The operators by which a graph of `torch.compile` gathers weights and reduces gradients.

Note [Stage 3 inside a graph]
-----------------------------
When Dynamo traces a block's hooks, they replace its resharded parameters with the results of
`gather_unit` until the block returns. The operators call the same cache and reducer as eager code,
so ranks may still diverge, and a compiled rank may work beside one that is not.

- `enter_unit` takes the block's inputs, so no compiler can move a gather before the previous block.
  It returns a *ticket*, which names the unit and the version of its weights.
- `gather_unit` runs under activation checkpointing. So backward keeps only the ticket, and gathers
  again. It returns copies, because Inductor reuses the memory of an operator's results.
- Its backward, `reduce_unit`, hands the gradients to the parameters' accumulators in the middle of
  the graph. As outputs, they would all be alive at its end. The graph's input in place of the
  parameters is the unit's *anchor*: a scalar whose value is its key, and whose gradient is zero.
"""

import itertools
import json
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from shoal._utils.torch_internals import (
    ORDERED_EFFECT,
    comptime,
    has_storage,
    in_backward,
    outside_modes,
    own_children,
    own_parameters,
    storage_address,
    tree_leaves,
    version,
    will_execute,
    without_subclasses,
)
from shoal.errors import ShoalError
from shoal.job import job
from shoal.sharding.params.resharded import GraphAnchor, Resharded
from shoal.sharding.partitioned.sharded_weights import ShardedWeights


class _Units(weakref.WeakValueDictionary[int, "GraphUnit"]):
    def __init__(self) -> None:
        super().__init__()
        self.keys_to_come = itertools.count()


class GraphUnit:
    """The parameters of a unit that lie under one module. Dynamo traces `unshard` and `reshard`."""

    def __init__(self, module: nn.Module, unit: str, weights: ShardedWeights) -> None:
        found = [
            (name.split("."), parameter)
            for name, parameter in module.named_parameters(remove_duplicate=False)
            if weights.spec_of(parameter).block == unit
        ]
        self.weights, self.parameters = weights, list(dict.fromkeys(p for _, p in found))
        positions = {parameter: at for at, parameter in enumerate(self.parameters)}
        self._places = tuple((tuple(path[:-1]), path[-1], positions[p]) for path, p in found)
        # It is equal for blocks of one shape, which can therefore share a graph.
        self._signature = json.dumps(
            [[p.shape, str(p.dtype).removeprefix("torch."), str(p.device)] for p in self.parameters]
        )
        units = job.state(_Units)
        units[key := next(units.keys_to_come)] = self
        with torch.inference_mode(False), torch.enable_grad():
            self._anchor = torch.tensor(key, dtype=torch.float64, device="cpu", requires_grad=True)
            self.accumulator = get_gradient_edge(self._anchor).node
        self.accumulator.metadata[GraphAnchor] = True  # type: ignore[index]

    def unshard(self, module: nn.Module, inputs: Any, begins_pass: bool) -> bool:
        """Returns whether the parameters were resharded, and so have been replaced."""
        after = [each.detach() for each in tree_leaves(inputs) if type(each) is Tensor]
        ticket = _enter_unit(self._anchor.detach(), after, begins_pass)
        if not any(isinstance(parameter, Resharded) for parameter in self.parameters):
            return False
        arguments = ticket, self._anchor, self._signature
        if not torch.is_grad_enabled():
            self._bind(module, _gather_unit(*arguments))
            return True
        with without_subclasses():
            trained = [parameter.requires_grad for parameter in self.parameters]
        copies = checkpoint(_gather_unit, *arguments, use_reentrant=False, preserve_rng_state=False)
        # But for these views, torch would save the copies that a checkpoint in the block uses.
        pairs = zip(copies, trained, strict=True)
        self._bind(module, [w.view_as(w) if is_trained else w.detach() for w, is_trained in pairs])
        return True

    def reshard(self, module: nn.Module) -> None:
        for path, name, _ in self._places:
            _check_unedited(own_parameters(_descend(module, path))[name], name)
        self._bind(module, self.parameters)

    def end_pass(self, outputs: Any) -> None:
        after = [each.detach() for each in tree_leaves(outputs) if type(each) is Tensor]
        _end_pass(self._anchor.detach(), after)

    def _bind(self, module: nn.Module, tensors: Sequence[Tensor]) -> None:
        for path, name, position in self._places:
            own_parameters(_descend(module, path))[name] = tensors[position]


def _descend(module: nn.Module, path: Sequence[str]) -> nn.Module:
    for name in path:
        module = own_children(module)[name]
    return module


def _check_unedited(weight: Tensor, name: str) -> None:
    comptime(_find_edit)  # Dynamo calls it while it traces, with the locals of this function.


def _find_edit(context: Any) -> None:
    """Looks for a write to the gathered copy, or to an alias of it such as `.data`."""
    aliases = [context.get_local("weight").as_proxy().node]
    address = storage_address(aliases[0].meta["example_value"])
    for node in aliases:
        if version(node.meta["example_value"]):
            name = context.get_local("name").as_python_constant()
            raise ShoalError(
                f"Forward edits a block's {name!r}, which in a compiled graph is a copy. Edit it "
                "between passes."
            )
        for user in node.users:
            value = user.meta.get("example_value")
            if (
                isinstance(value, Tensor)
                and has_storage(value)
                and storage_address(value) == address
            ):
                aliases.append(user)


def _find(key: float) -> GraphUnit:
    return job.state(_Units)[int(key)]


@torch.library.custom_op("shoal::enter_unit", mutates_args=())
def _enter_unit(anchor: Tensor, after: list[Tensor], begins_pass: bool) -> Tensor:
    unit = _find(key := anchor.item())
    if begins_pass and not in_backward():
        unit.weights.begin_graph_pass()
    return torch.tensor([int(key), unit.weights.generation_of(unit.parameters)], device="cpu")


@_enter_unit.register_fake
def _(anchor: Tensor, after: list[Tensor], begins_pass: bool) -> Tensor:
    return anchor.new_empty(2, dtype=torch.int64)


@torch.library.custom_op("shoal::gather_unit", mutates_args=())
def _gather_unit(ticket: Tensor, anchor: Tensor, signature: str) -> list[Tensor]:
    key, generation = ticket.tolist()
    unit = _find(key)
    with outside_modes():
        return unit.weights.copy_for_graph(unit.parameters, generation)


@_gather_unit.register_fake
def _(ticket: Tensor, anchor: Tensor, signature: str) -> list[Tensor]:
    return [
        torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        for shape, dtype, device in json.loads(signature)
    ]


@torch.library.custom_op("shoal::reduce_unit", mutates_args=())
def _reduce_unit(ticket: Tensor, positions: list[int], gradients: list[Tensor]) -> Tensor:
    unit = _find(ticket.tolist()[0])
    if will_execute(unit.accumulator):  # It does not if only the inputs' gradients are wanted.
        with without_subclasses():
            torch.autograd.backward([unit.parameters[at] for at in positions], gradients)
    return torch.zeros((), dtype=torch.float64, device="cpu")


@_reduce_unit.register_fake
def _(ticket: Tensor, positions: list[int], gradients: list[Tensor]) -> Tensor:
    return ticket.new_empty((), dtype=torch.float64)


def _save_ticket(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.set_materialize_grads(False)  # An unused parameter has no gradient, which is not zero.


def _reduce(ctx: Any, gradients: list[Tensor | None]) -> tuple[None, Tensor, None]:
    given = {at: gradient for at, gradient in enumerate(gradients) if gradient is not None}
    return None, _reduce_unit(ctx.saved_tensors[0], list(given), list(given.values())), None


_gather_unit.register_autograd(_reduce, setup_context=_save_ticket)


@torch.library.custom_op("shoal::end_pass", mutates_args=())
def _end_pass(anchor: Tensor, after: list[Tensor]) -> None:
    _find(anchor.item()).weights.end_graph_pass()


_end_pass.register_fake(lambda anchor, after: None)
_end_pass.register_effect(ORDERED_EFFECT)
