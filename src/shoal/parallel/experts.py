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
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal._utils.formatting import describe_by_rank
from shoal._utils.tensors import training_mode
from shoal.comm.mesh import Axis, Mesh
from shoal.errors import ConfigError, MismatchError
from shoal.hf.models import find_pretrained
from shoal.parallel import collectives
from shoal.parallel.model_patch import ModelPatch
from shoal.system import devices

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]

_ALIGN = 8  # Features. Grouped matrix products need rows that are multiples of 16 bytes.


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
            f"Mixtral's or Qwen's, and {type(patch.model).__name__} has none."
        )
    for name, module in found.items() if mesh.tensor.size * mesh.expert.size > 1 else ():
        _check_supported(name, module)
        if mesh.tensor.size > 1:
            _slice_by_feature(patch, name, module, mesh.tensor)
        if mesh.expert.size > 1:
            _slice_by_expert(patch, name, module, mesh.expert)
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


def _check_supported(name: str, module: Any) -> None:
    inputs = inspect.signature(module.forward).parameters.values()
    positional = [each for each in inputs if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(positional) < 3 or any(True for child in module.children() for _ in child.parameters()):
        raise ConfigError(
            f"The experts of {name!r} cannot be split: unlike Mixtral's, they have modules with "
            "weights inside, or do not take tokens, choices and their weights."
        )


def _slice_by_expert(patch: ModelPatch, name: str, module: Any, axis: Axis) -> None:
    if module.num_experts < axis.size:
        raise ConfigError(
            f"{name!r} has {module.num_experts} experts, so expert_parallel can be that at most, "
            f"and it is {axis.size}."
        )
    if name.endswith("base_layer"):
        raise ConfigError(f"{name!r} has an adapter, which expert_parallel cannot split.")
    ranges = axis.divide(module.num_experts)
    for parameter in module.parameters(recurse=False):
        patch.slice(parameter, "expert", 0, [(span,) for span in ranges])
    patch.set(module, "num_experts", len(ranges[axis.rank]))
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


def _slice_by_feature(patch: ModelPatch, name: str, module: Any, axis: Axis) -> None:
    own = dict(module.named_parameters())
    is_plain = not getattr(module, "is_transposed", False) and not name.endswith("base_layer")
    is_plain = is_plain and getattr(module, "is_concatenated", True)
    if own.keys() != {"gate_up_proj", "down_proj"} or not is_plain:
        raise ConfigError(
            f"tensor_parallel splits experts that are laid out as Mixtral's, and {name!r} is not. "
            "Use expert_parallel."
        )
    width = module.down_proj.shape[2]
    if width % _ALIGN or width < _ALIGN * axis.size:
        raise ConfigError(
            f"The experts of {name!r} are {width} wide, and each of {axis.size} ranks needs a "
            f"multiple of {_ALIGN}. Use expert_parallel."
        )
    ranges = [range(r.start * _ALIGN, r.stop * _ALIGN) for r in axis.divide(width // _ALIGN)]
    both = [(span, range(width + span.start, width + span.stop)) for span in ranges]
    patch.slice(module.gate_up_proj, "tensor", 1, list(both))
    patch.slice(module.down_proj, "tensor", 2, [(span,) for span in ranges])

    def run_part(forward: Forward, hidden: Tensor, top_k: Tensor, weights: Tensor) -> Tensor:
        hidden, weights = (collectives.copy_to_region(each, axis) for each in (hidden, weights))
        return collectives.reduce_from_region(forward(hidden, top_k, weights), axis)

    patch.wrap(module, run_part)
