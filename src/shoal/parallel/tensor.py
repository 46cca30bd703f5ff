"""Tensor parallelism, after Megatron-LM (Shoeybi et al., 2019): ranks divide a layer's features.

A *region* is some column-parallel layers, whose outputs are sliced, and the row-parallel layer that
takes those as its inputs. Between the two, each rank has only its own heads or features.

Forward: an all-reduce of the region's output. Backward: an all-reduce of its input's gradient.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from shoal._utils.autograd_graph import walk
from shoal._utils.torch_internals import allowing_side_effects
from shoal.comm.mesh import Axis
from shoal.errors import ConfigError
from shoal.parallel import collectives
from shoal.parallel.advice import OTHER_SPLITS
from shoal.parallel.model_patch import ModelPatch
from shoal.parallel.rng import RngTracker
from shoal.parallel.tp_plan import (
    COLUMN_STYLES,
    LATENT,
    PARTIAL_GRAD,
    REPLICATED_STYLES,
    Entry,
    copies_of,
    match_plan,
)

Forward = Callable[..., Tensor]
Ranges = list[tuple[range, ...]]  # By rank.

_HEADS = ("num_heads", "num_attention_heads", "n_head", "n_heads", "heads")
_KEY_HEADS = ("num_key_value_heads", "n_kv_heads", "num_kv_heads")
_WIDTHS = ("split_size", "all_head_size", "inner_dim", "embed_dim")
_COMPRESSORS = ("q_a_", "kv_a_", "indexer.")  # Of latent attention.
_REGION_INPUT = "shoal_region"  # Marks the autograd node that all-reduces a region's gradient.
_WHY_NOT_COMPILED = (
    "Under tensor parallelism each rank draws its own dropout for its slice, and one graph has one "
    "seed. Set this layer's dropout to 0, or drop fullgraph=True"
)
_UNCHECKED = (
    "A compiled graph hides whether a weight beside a region's layers acts on the sliced features. "
    f'Give its module the style "{PARTIAL_GRAD}" in tp_plan if it does, and "replicate" if not'
)


class _Linear:
    """A `Linear`, or GPT-2's transposed `Conv1D`, with any LoRA adapters or PEFT's copies of it."""

    def __init__(self, entry: Entry) -> None:
        self.name, self.outer, self.style = entry
        if isinstance(self.outer, nn.Parameter):
            raise ConfigError(
                f"{self.name!r} is a parameter, and the style {self.style!r} is for linear layers."
            )
        self.bases = copies_of(getattr(self.outer, "base_layer", self.outer))
        self.is_transposed = type(self.bases[0]).__name__ == "Conv1D"
        lora_as, lora_bs = (getattr(self.outer, name, {}) for name in ("lora_A", "lora_B"))
        self.adapters = [(lora_as[name], lora_bs[name]) for name in lora_as]
        factors = [factor for pair in self.adapters for factor in pair]
        known = {id(p) for each in self.bases + factors for p in each.parameters(recurse=False)}
        linears = factors if self.is_transposed else self.bases + factors
        is_linear = all(type(each).forward is nn.Linear.forward for each in linears)
        if not is_linear or not known.issuperset(map(id, self.outer.parameters())):
            raise ConfigError(
                f"{self.name!r} is a {type(self.outer).__name__}, and the style {self.style!r} is "
                'for linear layers, with plain LoRA at most. "replicate" keeps it in full.'
            )
        self.outputs, self.inputs = self.bases[0].weight.shape[:: -1 if self.is_transposed else 1]

    def separate(self) -> list["_Linear"]:
        """PEFT's copies, one by one. The original may be tied where they are not."""
        return [_Linear(Entry(self.name, each, self.style)) for each in copies_of(self.outer)]

    def make_column_parallel(self, patch: ModelPatch, ranges: Ranges, rank: int) -> None:
        for base in self.bases:
            patch.slice(base.weight, "tensor", int(self.is_transposed), ranges)
            # A model may read the size of its vocabulary from a head whose output is gathered.
            if self.is_transposed or self.style in COLUMN_STYLES:
                width = "nf" if self.is_transposed else "out_features"
                patch.set(base, width, sum(map(len, ranges[rank])))
        lora_weights = [p for _, lora_b in self.adapters for p in lora_b.parameters()]
        for parameter in (*(base.bias for base in self.bases), *lora_weights):
            if parameter is not None:
                patch.slice(parameter, "tensor", 0, ranges)
        for lora_a, _ in self.adapters:
            patch.mark_partial_grad(lora_a.weight)

    def make_row_parallel(self, patch: ModelPatch, ranges: Ranges, rank: int) -> None:
        for base in self.bases:
            patch.slice(base.weight, "tensor", int(not self.is_transposed), ranges)
            width = "nx" if self.is_transposed else "in_features"
            patch.set(base, width, sum(map(len, ranges[rank])))
        for lora_a, lora_b in self.adapters:
            patch.slice(lora_a.weight, "tensor", 1, ranges)
            patch.mark_partial_grad(lora_b.weight)
        for each in (*self.bases, *(lora_b for _, lora_b in self.adapters)):
            if each.bias is not None:
                patch.mark_partial_grad(each.bias)
                patch.wrap(each, partial(_with_bias_once, each, rank == 0))


class _Region:
    def __init__(
        self,
        axis: Axis,
        check: Callable[[Tensor], None] | None = None,
        has_dropout: bool = False,
        unlisted: str = "",
    ) -> None:
        """`unlisted` names a trained parameter beside the layers that the plan does not have."""
        self._axis, self._rng, self._check = axis, RngTracker(axis.rank), check
        self._has_dropout, self._unlisted = has_dropout, unlisted
        self._entered: set[nn.Module] = set()
        self._input: tuple[Tensor, Tensor] | None = None

    def column(
        self, layer: nn.Module, forward: Forward, values: Tensor, *rest: Any, **kwargs: Any
    ) -> Tensor:
        if not torch.compiler.is_compiling():
            self._fork_rng(layer)
        elif self._has_dropout and layer.training:
            return _outside_graph(self.column, layer, forward, values, *rest, **kwargs)
        elif self._unlisted and torch.is_grad_enabled():
            _refuse_unchecked(self._unlisted)
        if values.requires_grad and torch.is_grad_enabled():
            # Under torch.compile, activation checkpointing refuses side effects. `row` undoes this.
            values = allowing_side_effects(self._share_input, values)
        return forward(values, *rest, **kwargs)

    def row(self, forward: Forward, values: Tensor, *rest: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            if self._entered:
                return _outside_graph(self.row, forward, values, *rest, **kwargs)
            allowing_side_effects(self._forget_input)
            return collectives.reduce_from_region(forward(values, *rest, **kwargs), self._axis)
        try:
            if self._check and values.requires_grad:
                self._check(values)
                self._check, self._unlisted = None, ""
            return collectives.reduce_from_region(forward(values, *rest, **kwargs), self._axis)
        finally:
            self._rng.restore()
            self._entered.clear()
            self._forget_input()

    def latent(self, width: int, forward: Forward, values: Tensor) -> Tensor:
        """Latent attention's replicated layer. Its last `width` outputs are a key for all heads."""
        is_forked = not torch.compiler.is_compiling() and self._rng.restore()
        output = forward(values)  # Its adapter's dropout must be the same on all ranks.
        if is_forked:
            self._rng.fork()
        key = collectives.copy_to_region(output[..., -width:], self._axis)
        return _mark_region_input(torch.cat([output[..., :-width], key], -1))

    def _share_input(self, values: Tensor) -> Tensor:
        """The layers that share an input then share the all-reduce of its gradient."""
        if self._input is None or self._input[0] is not values:
            self._input = values, _mark_region_input(collectives.copy_to_region(values, self._axis))
        return self._input[1]

    def _forget_input(self) -> None:
        self._input = None

    def _fork_rng(self, layer: nn.Module) -> None:
        if layer in self._entered:  # The last pass ended early, as a recomputation does.
            self._entered.clear()
        if layer.training and not self._entered:
            self._rng.fork()
        self._entered.add(layer)


def _mark_region_input(values: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and (node := values.grad_fn):
        node.metadata[_REGION_INPUT] = True  # type: ignore[index]
    return values


def _call(function: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
    return function(*args, **kwargs)


_outside_graph: Forward = torch.compiler.disable(_call, reason=_WHY_NOT_COMPILED)


def parallelise_layers(patch: ModelPatch, plan: Mapping[str, str] | None, axis: Axis) -> None:
    entries = match_plan(patch.model, plan)
    try:
        _follow_plan(patch, entries, axis)
    except ConfigError as error:
        if plan is not None:
            raise
        raise ConfigError(
            f"The model's own plan for tensor parallelism does not work here. {error} "
            f"Or leave tensor_parallel out. {OTHER_SPLITS}"
        ) from None


def _follow_plan(patch: ModelPatch, entries: list[Entry], axis: Axis) -> None:
    listed = {p for entry in entries for p in _parameters_of(entry)}
    opened: list[Entry] = []
    for entry in entries:
        if entry.style == PARTIAL_GRAD:
            for parameter in _parameters_of(entry):
                patch.mark_partial_grad(parameter)
        elif entry.style in (*COLUMN_STYLES, LATENT):
            opened.append(entry)
        elif entry.style == "rowwise":
            _parallelise_region(patch, opened, _Linear(entry), listed, axis)
            opened = []
        elif entry.style not in REPLICATED_STYLES:
            for layer in _Linear(entry).separate():
                _parallelise_layer(patch, layer, axis)
    if opened:
        raise ConfigError(
            f'{opened[0].name!r} is column-parallel, and no "rowwise" layer follows it in the '
            'plan. Add that, or give it the style "colwise_gather_output".'
        )


def _parameters_of(entry: Entry) -> list[nn.Parameter]:
    part = entry.module
    return [part] if isinstance(part, nn.Parameter) else list(part.parameters())


def _parallelise_layer(patch: ModelPatch, layer: _Linear, axis: Axis) -> None:
    region, gathers = _Region(axis), layer.style == "colwise_gather_output"
    ranges = _divide(layer.name, layer.outputs if gathers else layer.inputs, "features", axis)
    (base,) = layer.bases

    def gather_output(forward: Forward, values: Tensor) -> Tensor:
        part = forward(collectives.copy_to_region(values, axis))
        return collectives.gather_from_region(part, -1, ranges, axis)

    def tied(forward: Forward, values: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return forward(values)
        ours, bias = slice(ranges[axis.rank].start, ranges[axis.rank].stop), base.bias
        part = linear(values, base.weight[ours], None if bias is None else bias[ours])
        return collectives.gather_from_region(part, -1, ranges, axis)

    def split_input(forward: Forward, values: Tensor) -> Tensor:
        return region.row(forward, collectives.scatter_to_region(values, -1, ranges, axis))

    if gathers and patch.is_tied(base.weight):
        if not layer.is_transposed:  # It is replicated, but inference can divide its work.
            patch.wrap(base, tied)
        return
    parallelise = layer.make_column_parallel if gathers else layer.make_row_parallel
    parallelise(patch, [(span,) for span in ranges], axis.rank)
    patch.wrap(layer.outer, gather_output if gathers else split_input)


def _parallelise_region(
    patch: ModelPatch, opened: list[Entry], row: _Linear, listed: set[nn.Parameter], axis: Axis
) -> None:
    """`opened` has the region's other entries."""
    latents = [entry.module for entry in opened if entry.style == LATENT]
    sliced = [entry for entry in opened if entry.style != LATENT]
    by_head = [entry.module for entry in sliced if isinstance(entry.module, nn.Parameter)]
    columns = [_Linear(entry) for entry in sliced if isinstance(entry.module, nn.Module)]
    if not columns:
        raise ConfigError(
            f'{row.name!r} is "rowwise", and no layer before it in the plan is column-parallel. '
            'Give it the style "rowwise_split_input" or, if it is a head, "colwise_gather_output".'
        )
    name = columns[0].name.rpartition(".")[0]
    while name and not all(layer.name.startswith(f"{name}.") for layer in columns):
        name = name.rpartition(".")[0]
    owner: Any = patch.model.get_submodule(name)
    parts = [_find_parts(layer, row.inputs) for layer in columns]
    widths = [row.inputs, *(width for each in parts for width in each)]
    is_attention = len(columns) >= 3 or columns[0].style == "packed_qkv"
    is_attention |= "num_key_value_groups" in vars(owner) or bool(latents)
    head_width = _find_head_width(name, owner, row.inputs, is_attention)
    count = min(widths) // head_width if head_width else math.gcd(*widths)
    if head_width and (group := 1 if latents else vars(owner).get("num_key_value_groups")):
        count = row.inputs // head_width // group  # Keys may be wider than values, or shared.
    if not count or any(width % count for width in widths + [p.shape[-1] for p in by_head]):
        raise ConfigError(
            f"The layers of {name!r} have the widths {widths}, which do not divide by head."
        )
    groups = _divide(name, count, "key-value heads" if head_width else "features", axis)
    if isinstance(activation := getattr(owner, "act_fn", None), nn.Module):
        for parameter in set(activation.parameters()) - listed:
            patch.mark_partial_grad(parameter)
    if latents:  # These compress the input, before any heads.
        listed = listed | {p for n, p in owner.named_parameters() if n.startswith(_COMPRESSORS)}
    others = (p for p in owner.parameters() if p not in listed and not patch.is_in_tensor_plan(p))
    unlisted = next((patch.name_of(p) for p in others if p.requires_grad), "")
    check = partial(_refuse_replicated_weights, patch, row.name)
    region = _Region(axis, check, _has_dropout(owner), unlisted)
    for layer, own in zip(columns, parts, strict=True):
        layer.make_column_parallel(patch, _ranges_of(own, groups), axis.rank)
        patch.wrap(layer.outer, partial(region.column, layer.outer))
    for each in by_head:
        patch.slice(each, "tensor", each.ndim - 1, _ranges_of([each.shape[-1]], groups))
    for each in latents:
        if not (key_width := vars(owner).get("qk_rope_head_dim")):
            raise ConfigError(f'{name!r} has a "{LATENT}" layer, so it needs qk_rope_head_dim.')
        patch.wrap(each, partial(region.latent, key_width))
    row.make_row_parallel(patch, _ranges_of([row.inputs], groups), axis.rank)
    patch.wrap(row.outer, region.row)
    if head_width and is_attention:
        _refuse_unlisted(name, owner, listed, {head_width, row.inputs // head_width, count})
        share = len(groups[axis.rank])
        _scale_counts(patch, owner, row.inputs, share, count)
        if columns[0].style == "packed_qkv" and "config" in vars(owner):
            own_heads = row.inputs // head_width * share // count
            patch.override_config(owner, num_attention_heads=own_heads, num_key_value_heads=share)


def _find_head_width(name: str, owner: nn.Module, width: int, is_attention: bool) -> int | None:
    """How many of the row-parallel layer's `width` inputs come from one head, if it has heads."""
    heads = next((n for key in _HEADS if isinstance(n := vars(owner).get(key), int)), None)
    if not is_attention:
        if "Attention" not in type(owner).__name__:
            return None
        return width // heads if heads else getattr(owner, "head_size", None)  # Fused by head.
    stated = getattr(owner, "v_head_dim", None) or getattr(owner, "head_dim", None)
    if not (head_width := stated or (heads and width // heads)):
        raise ConfigError(f"{name!r} must be split between heads. Give it head_dim or num_heads.")
    return int(head_width)


def _has_dropout(owner: nn.Module) -> bool:
    rates = [
        value
        for module in owner.modules()
        for name, value in vars(module).items()
        if "drop" in name or (name == "p" and "Dropout" in type(module).__name__)
    ]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _find_parts(layer: _Linear, row_width: int) -> list[int]:
    """The output widths of the layers that are fused in `layer`."""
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
            f"{axis.size}. The other ranks can go to pipeline_parallel, or to more replicas."
        )
    return axis.divide(count)


def _ranges_of(widths: Sequence[int], groups: list[range]) -> Ranges:
    places = [(sum(widths[:at]), width // groups[-1].stop) for at, width in enumerate(widths)]
    return [
        tuple(range(start + span.start * size, start + span.stop * size) for start, size in places)
        for span in groups
    ]


def _scale_counts(patch: ModelPatch, owner: nn.Module, width: int, share: int, count: int) -> None:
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
                f'module the style "{PARTIAL_GRAD}" if all heads share it, or "replicate" if it '
                "acts before or after them."
            )


def _refuse_replicated_weights(patch: ModelPatch, row: str, values: Tensor) -> None:
    """Only a real pass shows which weights act inside a region, where gradients are partial."""
    for node in walk(values.grad_fn, lambda each: _REGION_INPUT not in each.metadata):
        weight = getattr(node, "variable", None)
        if (name := patch.name_of(weight)) and not patch.is_in_tensor_plan(weight):
            raise ConfigError(
                f"{name!r} reaches {row!r} without passing a column-parallel layer, so "
                "each rank would get only a part of its gradient. If it acts on the sliced "
                f'features, give its module the style "{PARTIAL_GRAD}" in tp_plan. Or leave '
                f"tensor_parallel out. {OTHER_SPLITS}"
            )


@torch.compiler.disable(reason=_UNCHECKED)  # type: ignore[untyped-decorator]
def _refuse_unchecked(name: str) -> None:
    raise ConfigError(f"tp_plan lacks {name!r}. {_UNCHECKED}.")


def _with_bias_once(layer: Any, adds: bool, forward: Forward, values: Tensor) -> Tensor:
    if adds:
        return forward(values)
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
    # The bias gets a zero gradient here, so that all ranks reduce the same parameters.
    return linear(values, weight, layer.bias * 0 if torch.is_grad_enabled() else None)
