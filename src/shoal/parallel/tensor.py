"""Tensor parallelism: each rank computes some of a layer's features.

A *region* is some column layers, which split their outputs, and the row layer that takes those and
adds up the ranks' results. Between the two, each rank has only its own heads or features.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from shoal._utils.autograd_graph import walk
from shoal.comm.mesh import Axis
from shoal.errors import ConfigError
from shoal.parallel import collectives
from shoal.parallel.model_patch import ModelPatch
from shoal.parallel.rng import Fork
from shoal.parallel.tp_plan import COLUMNS, PARTIAL, WHOLE, Entry, match_plan

Forward = Callable[..., Tensor]
Runs = list[tuple[range, ...]]  # By rank.

_HEADS = ("num_heads", "num_attention_heads", "n_head", "n_heads", "heads")
_KEY_HEADS = ("num_key_value_heads", "n_kv_heads", "num_kv_heads")
_WIDTHS = ("split_size", "all_head_size", "inner_dim", "embed_dim")
_ENTRANCE = "shoal_region"  # Marks the autograd node at which a region's gradients are added up.


class _Layer:
    """A `Linear`, or GPT-2's transposed `Conv1D`, with any LoRA adapters on it."""

    def __init__(self, entry: Entry) -> None:
        self.name, self.outer, self.style = entry
        self.base = getattr(self.outer, "base_layer", self.outer)
        self.is_transposed = type(self.base).__name__ == "Conv1D"
        downs, ups = (getattr(self.outer, name, {}) for name in ("lora_A", "lora_B"))
        self.adapters = [(downs[name], ups[name]) for name in downs]
        plain = (self.base, *(factor for pair in self.adapters for factor in pair))
        known = {id(p) for each in plain for p in each.parameters(recurse=False)}
        is_linear = all(
            type(each).forward is nn.Linear.forward for each in plain[self.is_transposed :]
        )
        if not is_linear or not known.issuperset(map(id, self.outer.parameters())):
            raise ConfigError(
                f"{self.name!r} is a {type(self.outer).__name__}, and the style {self.style!r} is "
                'for linear layers, with plain LoRA at most. "replicate" leaves it whole.'
            )
        self.outputs, self.inputs = self.base.weight.shape[:: -1 if self.is_transposed else 1]

    def cut_outputs(self, patch: ModelPatch, runs: Runs, rank: int) -> None:
        patch.cut(self.base.weight, "tensor", int(self.is_transposed), runs)
        for parameter in (self.base.bias, *(p for _, up in self.adapters for p in up.parameters())):
            if parameter is not None:
                patch.cut(parameter, "tensor", 0, runs)
        for down, _ in self.adapters:
            patch.mark_partial(down.weight)
        width = "nf" if self.is_transposed else "out_features"
        patch.set(self.base, width, sum(map(len, runs[rank])))

    def cut_inputs(self, patch: ModelPatch, runs: Runs, rank: int) -> None:
        patch.cut(self.base.weight, "tensor", int(not self.is_transposed), runs)
        for down, up in self.adapters:
            patch.cut(down.weight, "tensor", 1, runs)
            patch.mark_partial(up.weight)
        for each in (self.base, *(up for _, up in self.adapters)):
            if each.bias is not None:
                patch.mark_partial(each.bias)
                patch.wrap(each, partial(_with_bias_once, each, rank == 0))
        width = "nx" if self.is_transposed else "in_features"
        patch.set(self.base, width, sum(map(len, runs[rank])))


class _Region:
    def __init__(self, axis: Axis, check: Callable[[Tensor], None] | None = None) -> None:
        self._axis, self._fork, self._check = axis, Fork(axis.rank), check
        self._entered: set[nn.Module] = set()
        self._input: tuple[Tensor, Tensor] | None = None

    def column(
        self, layer: nn.Module, forward: Forward, values: Tensor, *rest: Any, **named: Any
    ) -> Tensor:
        if layer in self._entered:  # The last visit ended early, as a recomputation does.
            self._entered.clear()
        if layer.training and not self._entered:
            self._fork.enter()
        self._entered.add(layer)
        if values.requires_grad and torch.is_grad_enabled():
            # The layers that share an input then share the all-reduce of its gradient.
            if not self._input or self._input[0] is not values:
                self._input = values, collectives.fan_out(values, self._axis)
                if not torch.compiler.is_compiling() and (node := self._input[1].grad_fn):
                    node.metadata[_ENTRANCE] = True  # type: ignore[index]
            values = self._input[1]
        return forward(values, *rest, **named)

    def row(self, forward: Forward, values: Tensor, *rest: Any, **named: Any) -> Tensor:
        try:
            if self._check and values.requires_grad and not torch.compiler.is_compiling():
                self._check(values)
                self._check = None
            return collectives.add_up(forward(values, *rest, **named), self._axis)
        finally:
            self._fork.leave()
            self._entered.clear()
            self._input = None


def split_layers(patch: ModelPatch, plan: Mapping[str, str] | None, axis: Axis) -> None:
    entries, columns = match_plan(patch.model, plan), list[_Layer]()
    listed = {p for entry in entries for p in entry.module.parameters()}
    for entry in entries:
        if entry.style == PARTIAL:
            for parameter in entry.module.parameters():
                patch.mark_partial(parameter)
        elif entry.style in COLUMNS:
            columns.append(_Layer(entry))
        elif entry.style == "rowwise":
            _split_region(patch, columns, _Layer(entry), listed, axis)
            columns = []
        elif entry.style not in WHOLE:
            _split_alone(patch, _Layer(entry), axis)
    if columns:
        raise ConfigError(
            f'{columns[0].name!r} is split by columns, and no "rowwise" layer follows it in the '
            'plan. Add that, or give it the style "colwise_gather_output".'
        )


def _split_alone(patch: ModelPatch, layer: _Layer, axis: Axis) -> None:
    region, gathers = _Region(axis), layer.style == "colwise_gather_output"
    runs = _divide(layer.name, layer.outputs if gathers else layer.inputs, "features", axis)

    def gathering(forward: Forward, values: Tensor) -> Tensor:
        return collectives.join(forward(collectives.fan_out(values, axis)), -1, runs, axis)

    def tied(forward: Forward, values: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return forward(values)
        ours, bias = slice(runs[axis.rank].start, runs[axis.rank].stop), layer.base.bias
        part = linear(values, layer.base.weight[ours], None if bias is None else bias[ours])
        return collectives.join(part, -1, runs, axis)

    def splitting(forward: Forward, values: Tensor) -> Tensor:
        return region.row(forward, collectives.keep_own(values, -1, runs, axis))

    if gathers and patch.is_tied(layer.base.weight):
        if not layer.is_transposed:  # It stays whole, but without gradients its work can be shared.
            patch.wrap(layer.base, tied)
        return
    cut = layer.cut_outputs if gathers else layer.cut_inputs
    cut(patch, [(run,) for run in runs], axis.rank)
    patch.wrap(layer.outer, gathering if gathers else splitting)


def _split_region(
    patch: ModelPatch, columns: list[_Layer], row: _Layer, listed: set[nn.Parameter], axis: Axis
) -> None:
    if not columns:
        raise ConfigError(
            f'{row.name!r} is "rowwise", and no layer before it in the plan is split by columns. '
            'Give it the style "rowwise_split_input" or, if it is a head, "colwise_gather_output".'
        )
    name = columns[0].name.rpartition(".")[0]
    owner = patch.model.get_submodule(name)
    segments = [_find_segments(layer, row.inputs) for layer in columns]
    widths = [row.inputs, *(width for each in segments for width in each)]
    heads = next((n for key in _HEADS if isinstance(n := vars(owner).get(key), int)), None)
    is_attention = len(columns) >= 3 or columns[0].style == "packed_qkv"
    head_width = getattr(owner, "head_dim", heads and row.inputs // heads) if is_attention else None
    if not is_attention and "Attention" in type(owner).__name__:  # Fused by head, or low-rank.
        head_width = row.inputs // heads if heads else getattr(owner, "head_size", None)
    count = min(widths) // head_width if head_width else math.gcd(*widths)
    if is_attention and not head_width:
        raise ConfigError(f"{name!r} must be split between heads. Give it head_dim or num_heads.")
    if not count or any(width % count for width in widths):
        raise ConfigError(
            f"The layers of {name!r} have the widths {widths}, which heads do not fill."
        )
    units = _divide(name, count, "key-value heads" if head_width else "features", axis)
    region = _Region(axis, partial(_refuse_whole_weights, patch, row.name))
    if isinstance(activation := getattr(owner, "act_fn", None), nn.Module):
        for parameter in set(activation.parameters()) - listed:
            patch.mark_partial(parameter)
    for layer, own in zip(columns, segments, strict=True):
        layer.cut_outputs(patch, _runs_of(own, units), axis.rank)
        patch.wrap(layer.outer, partial(region.column, layer.outer))
    row.cut_inputs(patch, _runs_of([row.inputs], units), axis.rank)
    patch.wrap(row.outer, region.row)
    if head_width and is_attention:
        _refuse_unlisted(name, owner, listed, {head_width, row.inputs // head_width, count})
        share = len(units[axis.rank])
        _shrink_counts(patch, owner, row.inputs, share, count)
        if columns[0].style == "packed_qkv" and "config" in vars(owner):
            own_heads = row.inputs // head_width * share // count
            patch.overlay_config(owner, num_attention_heads=own_heads, num_key_value_heads=share)


def _find_segments(layer: _Layer, row_width: int) -> list[int]:
    """The widths of the layers that are fused in it."""
    if layer.style == "colwise":
        return [layer.outputs]
    queries = [row_width] * (layer.style == "packed_qkv")
    half, odd = divmod(layer.outputs - sum(queries), 2)
    if odd or half <= 0:
        raise ConfigError(
            f"{layer.name!r} has {layer.outputs} outputs, which is not {layer.style}."
        )
    return [*queries, half, half]


def _divide(name: str, count: int, what: str, axis: Axis) -> list[range]:
    if count < axis.size:
        raise ConfigError(
            f"{name!r} has {count} {what}, so tensor_parallel can be {count} at most, and it is "
            f"{axis.size}. The other ranks can go to sequence_parallel, or to more replicas."
        )
    return axis.divide(count)


def _runs_of(widths: Sequence[int], units: list[range]) -> Runs:
    places = [(sum(widths[:at]), width // units[-1].stop) for at, width in enumerate(widths)]
    return [
        tuple(range(start + run.start * size, start + run.stop * size) for start, size in places)
        for run in units
    ]


def _shrink_counts(patch: ModelPatch, owner: nn.Module, width: int, share: int, count: int) -> None:
    for key in (*_HEADS, *_KEY_HEADS, *_WIDTHS):
        value = vars(owner).get(key)
        if isinstance(value, int) and (key not in _WIDTHS or value == width):
            patch.set(owner, key, value * share // count)


def _refuse_unlisted(
    name: str, owner: nn.Module, listed: set[nn.Parameter], sizes: set[int]
) -> None:
    """A weight that acts on each head would get only a part of its gradient."""
    for own_name, parameter in owner.named_parameters():
        if parameter not in listed and parameter.ndim and parameter.shape[0] in sizes:
            raise ConfigError(
                f"{name}.{own_name} seems to act on heads, and the plan does not have it. Give its "
                f'module the style "{PARTIAL}" if all heads share it, or "replicate" if it acts '
                "before or after them."
            )


def _refuse_whole_weights(patch: ModelPatch, row: str, values: Tensor) -> None:
    """Only a real pass shows what acts inside a region, where gradients are partial."""
    for node in walk(values.grad_fn, lambda each: _ENTRANCE not in each.metadata):
        weight = getattr(node, "variable", None)
        if (name := patch.name_of(weight)) and not patch.is_in_tensor_plan(weight):
            raise ConfigError(
                f"{name!r} reaches {row!r} without passing a layer that is split by columns, so "
                "each rank would get only a part of its gradient. If it acts on the split "
                f'features, give its module the style "{PARTIAL}" in tp_plan.'
            )


def _with_bias_once(layer: Any, adds: bool, forward: Forward, values: Tensor) -> Tensor:
    if adds:
        return forward(values)
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
    # Its gradient of zeros keeps the ranks' reductions in step.
    return linear(values, weight, layer.bias * 0 if torch.is_grad_enabled() else None)
