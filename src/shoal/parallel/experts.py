"""Expert parallelism, after GShard (Lepikhin et al., 2020): each rank holds some of the experts.

Forward: an all-to-all dispatches each token to the ranks of its experts, and another brings the
results back to be combined. Backward: the reverse of both. No token is dropped.

The ranks of an expert group have different samples, so some may run more passes than others. Each
pass is announced first. A rank that is waiting in a collective call of the engine then runs a dummy
forward or backward, on a token of weight 0, so that its experts serve the other ranks.
"""

import enum
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal._utils.formatting import describe_by_rank
from shoal._utils.patching import patched
from shoal._utils.tensors import training_mode
from shoal.comm.mesh import Axis, Mesh
from shoal.errors import ConfigError, MismatchError
from shoal.hf.models import find_pretrained
from shoal.parallel import collectives
from shoal.parallel.advice import OTHER_SPLITS
from shoal.parallel.model_patch import ModelPatch
from shoal.system import devices

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]

_ALIGN = 8  # Features. Grouped matrix products need rows that are multiples of 16 bytes.
_OUTPUT_BIAS = "down_proj_bias"  # Under tensor parallelism, only the first rank adds it.


class _Pass(enum.IntEnum):
    WAITING = 0
    FORWARD = 1
    BACKWARD = 2


class ExpertServer:
    """Makes all ranks of an expert group run each forward and backward pass together."""

    def __init__(self, model: Any, base: Any, mesh: Mesh, device: torch.device) -> None:
        self._model, self._base, self._mesh, self._device = model, base, mesh, device
        self._in_dummy_pass = False

    def run_base(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._in_dummy_pass:
            self._announce(_Pass.FORWARD, torch.is_grad_enabled(), self._base.training)
        return forward(*args, **kwargs)

    def unannounced(self) -> AbstractContextManager[None]:
        return patched(self, _in_dummy_pass=True)

    def announce_backward(self) -> None:
        if not self._in_dummy_pass:
            self._announce(_Pass.BACKWARD)

    def serve(self, backward: Callable[[Tensor], None]) -> None:
        """Runs dummy passes until all ranks of the group are waiting."""
        losses: list[Tensor] = []
        while request := self._announce(_Pass.WAITING):
            kind, with_grad, training = request
            self._in_dummy_pass = True
            try:
                if kind == _Pass.BACKWARD:
                    backward(torch.stack(losses).sum())
                    losses = []
                else:
                    losses += [self._dummy_forward(with_grad, training)] * with_grad
            finally:
                self._in_dummy_pass = False

    def _dummy_forward(self, with_grad: bool, training: bool) -> Tensor:
        tokens = torch.zeros(1, self._mesh.sequence.size, dtype=torch.int64, device=self._device)
        mode = (
            nullcontext()
            if self._base.training == training
            else training_mode(self._base, training)
        )
        with torch.set_grad_enabled(with_grad), devices.preserving_generators(), mode:
            output = self._model(input_ids=tokens, use_cache=False, return_dict=True)
            loss: Tensor = output.get("logits", output[0]).float().sum()
        return loss

    def _announce(self, kind: _Pass, with_grad: bool = False, training: bool = False) -> Any:
        """Returns the announcement of the ranks that are running a pass, or None if all wait."""
        announced = self._mesh.expert.all_gather([int(kind), with_grad, bool(training)])
        busy = [theirs for theirs in announced if theirs[0]]
        if any(theirs != busy[0] for theirs in busy):
            rows = (f"{_Pass(k).name.lower()}{' with gradients' * g}" for k, g, _ in announced)
            raise MismatchError(
                "The ranks of an expert group, numbered within it, are in different passes or "
                f"modes:\n{describe_by_rank(rows)}\nThey may differ only in how many they make "
                "before the next call to the engine. Put engine.barrier() after uneven work."
            )
        return busy[0] if busy else None


def parallelise_experts(patch: ModelPatch, mesh: Mesh, device: torch.device) -> ExpertServer | None:
    """Slices the experts by expert, and under tensor parallelism by feature."""
    found = {name: module for name, module in patch.model.named_modules() if _is_experts(module)}
    pretrained = find_pretrained(patch.model)
    if mesh.expert.size > 1 and not (found and pretrained):
        raise ConfigError(
            f"expert_parallel needs the mixture-of-experts blocks of Transformers 5, such as "
            f"Mixtral's or Qwen's, and {type(patch.model).__name__} has none. {OTHER_SPLITS}"
        )
    for name, module in found.items() if mesh.tensor.size * mesh.expert.size > 1 else ():
        if any(True for child in module.children() for _ in child.parameters()):
            raise _refusal(name, "have modules with weights inside")
        adapters = _find_adapters(patch, name)
        if mesh.tensor.size > 1:
            _slice_by_feature(patch, name, module, adapters, mesh.tensor)
        if mesh.expert.size > 1:
            _slice_by_expert(patch, name, module, adapters, mesh.expert)
    if mesh.expert.size == 1 or not pretrained:
        return None
    is_peft = hasattr(type(patch.model), "get_base_model")
    base = pretrained[1].base_model
    server = ExpertServer(patch.model if is_peft else pretrained[1], base, mesh, device)
    patch.wrap(base, server.run_base)
    return server


def _is_experts(module: Any) -> bool:
    own = list(module.parameters(recurse=False))
    count = vars(module).get("num_experts")
    return any(p.ndim == 3 for p in own) and all(p.shape[:1] == (count,) for p in own)


def _refusal(name: str, cause: str) -> ConfigError:
    return ConfigError(
        f"The experts of {name!r} cannot be split this way: unlike Mixtral's, they {cause}. "
        + OTHER_SPLITS
    )


def _find_adapters(patch: ModelPatch, name: str) -> list[Any]:
    """PEFT wraps the experts once for each weight that it adapts."""
    adapters = []
    while name.endswith(".base_layer"):
        adapters.append(patch.model.get_submodule(name := name.removesuffix(".base_layer")))
        if not hasattr(adapters[-1], "parameter_name") or not hasattr(adapters[-1], "lora_A"):
            raise _refusal(name, "have an adapter other than LoRA")
    return adapters


def _is_delta_transposed(adapter: Any) -> bool:
    """Whether it adds to each expert's weight the transpose of B·A."""
    return not getattr(adapter, "_did_swap_in_out_features", False)


def _slice_by_expert(
    patch: ModelPatch, name: str, module: Any, adapters: list[Any], axis: Axis
) -> None:
    inputs = inspect.signature(module.forward).parameters.values()
    if sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in inputs) < 3:
        raise _refusal(name, "do not take tokens, choices and their weights")
    if module.num_experts < axis.size:
        raise ConfigError(
            f"{name!r} has {module.num_experts} experts, so expert_parallel can be that at most, "
            f"and it is {axis.size}."
        )
    ranges = axis.divide(module.num_experts)
    for parameter in module.parameters(recurse=False):
        patch.slice(parameter, "expert", 0, [(span,) for span in ranges])
    for adapter in adapters:
        for key, rank in adapter.r.items():
            # A has a run of rows for each expert. B has a run of experts for each of those rows.
            rows = [(range(span.start * rank, span.stop * rank),) for span in ranges]
            starts = range(0, rank * module.num_experts, module.num_experts)
            columns = [tuple(range(at + r.start, at + r.stop) for at in starts) for r in ranges]
            patch.slice(adapter.lora_A[key].weight, "expert", 0, list(rows))
            patch.slice(adapter.lora_B[key].weight, "expert", 1, columns)
        # PEFT takes a single expert for a linear layer, whose layout this tells it.
        patch.set(adapter, "fan_in_fan_out", _is_delta_transposed(adapter))
    for each in (module, *adapters):
        patch.set(each, "num_experts", len(ranges[axis.rank]))
    patch.wrap(module, partial(_dispatch_and_combine, ranges, axis))


def _dispatch_and_combine(
    ranges: list[range], axis: Axis, experts: Forward, hidden: Tensor, top_k: Tensor, gates: Tensor
) -> Tensor:
    """`top_k` and `gates` are the experts that the router chose, and their scores: tokens × k."""
    order, ours = top_k.flatten().argsort(stable=True), ranges[axis.rank]
    own_counts = top_k.flatten().bincount(minlength=ranges[-1].stop).tolist()
    all_counts = axis.all_gather(own_counts, width=16 + 10 * len(own_counts))
    counts = [theirs[ours.start : ours.stop] for theirs in all_counts]
    sends, receives = [sum(own_counts[r.start : r.stop]) for r in ranges], list(map(sum, counts))
    dispatched = collectives.all_to_all(hidden[order // top_k.shape[1]], sends, receives, axis)
    # With a row of zeros for each expert, a rank that gets no token still has a backward pass.
    repeats = top_k.new_tensor([*counts, [1] * len(ours)]).flatten()
    local_ids = torch.arange(len(ours), device=top_k.device)
    expert_ids = local_ids.repeat(axis.size + 1).repeat_interleave(repeats)
    rows = torch.cat([dispatched, dispatched.new_zeros(len(ours), dispatched.shape[1])])
    results = experts(rows, expert_ids[:, None], gates.new_ones(len(rows), 1))[: len(dispatched)]
    returned = collectives.all_to_all(results, receives, sends, axis)[order.argsort()]
    return (returned.view(*top_k.shape, -1) * gates[..., None]).sum(1).to(hidden.dtype)


def _slice_by_feature(
    patch: ModelPatch, name: str, module: Any, adapters: list[Any], axis: Axis
) -> None:
    own = dict(module.named_parameters())
    up = "gate_up_proj" if "gate_up_proj" in own else "up_proj"
    weights = own.keys() - {f"{up}_bias", _OUTPUT_BIAS}
    if weights != {up, "down_proj"} or getattr(module, "has_post_expert_norm", False):
        raise _refusal(name, "are not one layer up and one down")
    is_transposed = getattr(module, "is_transposed", own[up].shape[2] != module.down_proj.shape[1])
    up_dim, down_dim = (2, 1) if is_transposed else (1, 2)
    width = module.down_proj.shape[down_dim]
    if width % _ALIGN or width < _ALIGN * axis.size:
        raise ConfigError(
            f"The experts of {name!r} are {width} wide, and each of {axis.size} ranks needs a "
            f"multiple of {_ALIGN}. {OTHER_SPLITS}"
        )
    ranges = [range(r.start * _ALIGN, r.stop * _ALIGN) for r in axis.divide(width // _ALIGN)]
    downs: list[tuple[range, ...]] = [(span,) for span in ranges]
    if up == "up_proj":
        ups = downs
    elif getattr(module, "is_concatenated", True):
        ups = [(span, range(width + span.start, width + span.stop)) for span in ranges]
    else:  # Gates and values alternate.
        ups = [(range(2 * span.start, 2 * span.stop),) for span in ranges]
    cuts = {up: (up_dim, ups), f"{up}_bias": (1, ups), "down_proj": (down_dim, downs)}
    for key, parameter in own.items():
        if key == _OUTPUT_BIAS:
            patch.mark_partial_grad(parameter)
        else:
            patch.slice(parameter, "tensor", *cuts[key])
    for adapter in adapters:
        dim, runs = cuts[adapter.parameter_name]
        cuts_a = (dim == 1) == _is_delta_transposed(adapter)
        for key in adapter.lora_A:
            a, b = adapter.lora_A[key].weight, adapter.lora_B[key].weight
            patch.slice(a if cuts_a else b, "tensor", int(cuts_a), runs)
            patch.mark_partial_grad(b if cuts_a else a)
    patch.wrap(module, partial(_run_features, module, _OUTPUT_BIAS in own and axis.rank > 0, axis))


def _run_features(
    module: Any, omits_bias: bool, axis: Axis, forward: Callable[..., Tensor], *inputs: Tensor
) -> Tensor:
    shared = [collectives.copy_to_region(x, axis) if x.requires_grad else x for x in inputs]
    if omits_bias:  # It gets a zero gradient, so that all ranks reduce the same parameters.
        vars(module)[_OUTPUT_BIAS] = getattr(module, _OUTPUT_BIAS) * 0
    try:
        return collectives.reduce_from_region(forward(*shared), axis)
    finally:
        if omits_bias:
            del vars(module)[_OUTPUT_BIAS]
