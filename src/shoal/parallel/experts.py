"""Expert parallelism: each rank has some experts, and every token travels to those that it chose.

The ranks of a group have different samples, and so may have more or fewer passes to make. Before
each they say what they intend. One that is waiting in a call to the engine then makes a *shadow*
pass, with a token that counts for nothing, so that its experts serve the others.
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
from shoal._utils.tensors import in_mode
from shoal.comm.mesh import Axis, Mesh
from shoal.errors import ConfigError, MismatchError
from shoal.hf.models import find_pretrained
from shoal.parallel import collectives
from shoal.parallel.model_patch import ModelPatch

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]

_GRAIN = 8  # Features. Grouped matrix products need rows that are multiples of 16 bytes.


class _Intent(enum.IntEnum):
    WAITING = 0
    FORWARD = 1
    BACKWARD = 2


class ExpertServer:
    """Keeps the passes of an expert group in step."""

    def __init__(self, base: Any, axis: Axis) -> None:
        self._base, self._axis = base, axis
        self._is_shadowing = False
        self._losses: list[Tensor] = []

    def run_base(self, forward: Callable[..., Any], *args: Any, **named: Any) -> Any:
        if not self._is_shadowing:
            self._announce(_Intent.FORWARD)
        return forward(*args, **named)

    def announce_backward(self) -> None:
        if not self._is_shadowing:
            self._announce(_Intent.BACKWARD)

    def serve(self, run_model: Callable[[], Tensor], backward: Callable[[Tensor], None]) -> None:
        """Returns once all of the group are waiting."""
        while intent := self._announce(_Intent.WAITING):
            self._is_shadowing = True
            try:
                if intent[0] == _Intent.BACKWARD:
                    losses, self._losses = self._losses, []
                    backward(torch.stack(losses).sum())
                    continue
                with torch.set_grad_enabled(bool(intent[1])), torch.random.fork_rng(devices=[]):
                    differs = self._base.training != intent[2]
                    with in_mode(self._base, bool(intent[2])) if differs else nullcontext():
                        loss = run_model()
                self._losses += [loss] * bool(intent[1])
            finally:
                self._is_shadowing = False
        self._losses = []

    def _announce(self, intent: _Intent) -> list[int] | None:
        modes = (
            [torch.is_grad_enabled(), self._base.training] if intent is _Intent.FORWARD else [0, 0]
        )
        everyones = self._axis.all_gather([intent, *modes])
        busy = [theirs for theirs in everyones if theirs[0]]
        if any(theirs != busy[0] for theirs in busy):
            rows = (
                f"{_Intent(what).name.lower()}{' with gradients' * g}" for what, g, _ in everyones
            )
            raise MismatchError(
                "The ranks of an expert group, numbered within it, are in different passes or "
                f"modes:\n{describe_by_rank(rows)}\nThey may differ only in how many they make "
                "before the next call to the engine. Put engine.barrier() after uneven work."
            )
        return busy[0] if busy else None


def split_experts(patch: ModelPatch, mesh: Mesh) -> ExpertServer | None:
    found = {name: module for name, module in patch.model.named_modules() if _is_experts(module)}
    pretrained = find_pretrained(patch.model)
    if mesh.expert.size > 1 and not (found and pretrained):
        raise ConfigError(
            f"expert_parallel needs the mixture-of-experts blocks of Transformers 5, such as "
            f"Mixtral's or Qwen's, and {type(patch.model).__name__} has none."
        )
    for name, module in found.items() if mesh.tensor.size * mesh.expert.size > 1 else ():
        _refuse_unusual(name, module)
        if mesh.tensor.size > 1:
            _split_features(patch, name, module, mesh.tensor)
        if mesh.expert.size > 1:
            _share_out(patch, name, module, mesh.expert)
    if mesh.expert.size == 1 or not pretrained:
        return None
    expert_server = ExpertServer(pretrained[1].base_model, mesh.expert)
    patch.wrap(pretrained[1].base_model, expert_server.run_base)
    return expert_server


def _is_experts(module: Any) -> bool:
    own = list(module.parameters(recurse=False))
    count = vars(module).get("num_experts")
    return any(p.ndim == 3 for p in own) and all(p.shape[:1] == (count,) for p in own)


def _refuse_unusual(name: str, module: Any) -> None:
    inputs = inspect.signature(module.forward).parameters.values()
    positional = [each for each in inputs if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(positional) < 3 or any(True for child in module.children() for _ in child.parameters()):
        raise ConfigError(
            f"The experts of {name!r} cannot be split: unlike Mixtral's, they have modules with "
            "weights inside, or do not take tokens, choices and their weights."
        )


def _share_out(patch: ModelPatch, name: str, module: Any, axis: Axis) -> None:
    if module.num_experts < axis.size:
        raise ConfigError(
            f"{name!r} has {module.num_experts} experts, so expert_parallel can be that at most, "
            f"and it is {axis.size}."
        )
    if name.endswith("base_layer"):
        raise ConfigError(f"{name!r} has an adapter, which expert_parallel cannot split.")
    runs = axis.divide(module.num_experts)
    for parameter in module.parameters(recurse=False):
        patch.cut(parameter, "expert", 0, [(run,) for run in runs])
    patch.set(module, "num_experts", len(runs[axis.rank]))
    patch.wrap(module, partial(_route, runs, axis))


def _route(
    runs: list[range], axis: Axis, forward: Forward, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """`chosen` and `weights` are tokens × choices. No token is dropped."""
    order, ours = chosen.flatten().argsort(stable=True), runs[axis.rank]
    own_counts = chosen.flatten().bincount(minlength=runs[-1].stop).tolist()
    counts = [theirs[ours.start : ours.stop] for theirs in axis.all_gather(own_counts)]
    sends, receives = [sum(own_counts[r.start : r.stop]) for r in runs], list(map(sum, counts))
    arrived = collectives.exchange(hidden[order // chosen.shape[1]], sends, receives, axis)
    # With a row of zeros for each expert, a rank that gets no token still has a backward pass.
    repeats = chosen.new_tensor([*counts, [1] * len(ours)]).flatten()
    experts = (
        torch.arange(len(ours), device=chosen.device)
        .repeat(axis.size + 1)
        .repeat_interleave(repeats)
    )
    rows = torch.cat([arrived, arrived.new_zeros(len(ours), arrived.shape[1])])
    results = forward(rows, experts[:, None], weights.new_ones(len(rows), 1))[: len(arrived)]
    back = collectives.exchange(results, receives, sends, axis)[order.argsort()]
    return (back.view(*chosen.shape, -1) * weights[..., None]).sum(1).to(hidden.dtype)


def _split_features(patch: ModelPatch, name: str, module: Any, axis: Axis) -> None:
    own = dict(module.named_parameters())
    is_odd = getattr(module, "is_transposed", False) or not getattr(module, "is_concatenated", True)
    if own.keys() != {"gate_up_proj", "down_proj"} or is_odd or name.endswith("base_layer"):
        raise ConfigError(
            f"tensor_parallel splits experts that are laid out as Mixtral's, and {name!r} is not. "
            "Use expert_parallel."
        )
    width = module.down_proj.shape[2]
    if width % _GRAIN or width < _GRAIN * axis.size:
        raise ConfigError(
            f"The experts of {name!r} are {width} wide, and each of {axis.size} ranks needs a "
            f"multiple of {_GRAIN}. Use expert_parallel."
        )
    runs = [range(r.start * _GRAIN, r.stop * _GRAIN) for r in axis.divide(width // _GRAIN)]
    both = [(run, range(width + run.start, width + run.stop)) for run in runs]
    patch.cut(module.gate_up_proj, "tensor", 1, list(both))
    patch.cut(module.down_proj, "tensor", 2, [(run,) for run in runs])

    def run_part(forward: Forward, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        hidden, weights = (collectives.fan_out(each, axis) for each in (hidden, weights))
        return collectives.add_up(forward(hidden, chosen, weights), axis)

    patch.wrap(module, run_part)
