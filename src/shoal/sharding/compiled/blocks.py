"""Runs a model's blocks compiled, measures their activations, and keeps the schedule up to date."""

import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import (
    COMPILED_CALL,
    COMPILED_CHILD,
    call_with_hooks,
    in_backward,
    never_compiled,
    saved_hooks_are_enabled,
    tree_leaves,
)
from shoal.errors import ConfigError
from shoal.sharding.compiled.graphs import BlockCompiler, SavedBytes
from shoal.sharding.compiled.planner import Activations, Planner
from shoal.sharding.context import EngineContext
from shoal.sharding.layout.blocks import ROOT_UNIT, find_blocks
from shoal.sharding.partitioned.placement import PartitionedPlacement
from shoal.sharding.partitioned.schedule import Schedule, block_bytes, outer_bytes
from shoal.sharding.partitioned.stage_plan import StagePlan
from shoal.sharding.placement import Placement
from shoal.system import devices
from shoal.system.memory import available_memory

_COMPILED_TWICE = "Config(compile=True) compiles the model itself. Drop either it or torch.compile"
_NOT_CALLED = (
    "Config(compile=True) has compiled nothing, as no block was called, nor the model if it has no "
    "blocks. Call them as module(x), and not through forward or another method."
)


def make_planner(model: nn.Module, plan: StagePlan, context: EngineContext) -> Planner:
    """Raises if the model cannot be compiled within the budget. It changes nothing."""
    for module in model.modules():
        if vars(module).get(COMPILED_CALL) or COMPILED_CHILD in dict(module.named_children()):
            raise ConfigError(f"{_COMPILED_TWICE}.")
    is_sharded = plan.shards_weights and not context.is_shared
    blocks = block_bytes(plan.layout) if is_sharded else {}
    root = sum(u.gathered_bytes for u in plan.layout.units if is_sharded and u.name == ROOT_UNIT)
    outer = outer_bytes(plan.layout) if is_sharded else {}
    planner = Planner(root, blocks, plan.offload.activations and not context.is_shared, outer)
    if context.config.memory_budget is not None:
        planner.check(context.config.memory_budget, [])
    return planner


class CompiledBlocks:
    def __init__(
        self, model: nn.Module, placement: Placement, planner: Planner, context: EngineContext
    ) -> None:
        self._blocks = find_blocks(model) or {ROOT_UNIT: model}
        self._planner, self._channel, self._device = planner, context.channel, context.device
        self._partitioned = placement if isinstance(placement, PartitionedPlacement) else None
        self._offloader = self._partitioned.offloader if self._partitioned else None
        self._given_budget = context.config.memory_budget
        self._compiler = BlockCompiler(len(self._blocks), context.ordered)
        # By block: the largest sizes of its calls on this rank, and the most that it saved.
        self._measured: dict[str, list[int]] = {}
        self._saved: dict[str, Activations] = {}
        self._planned: dict[str, list[int]] = {}  # The largest sizes that the schedule allows for.
        # By block, its measured calls. Autograd keeps each alive until its backward.
        self._waiting = {name: weakref.WeakSet[SavedBytes]() for name in self._blocks}
        self._has_grown = self._was_called = self._has_compared = self._has_warned = False
        self._follow(Schedule())
        self._hooks = [b.register_forward_pre_hook(_stop_tracing) for b in self._blocks.values()]
        self._calls = {name: partial(self._call, name) for name in self._blocks}
        for name, block in self._blocks.items():  # A copy of a module lacks this attribute.
            vars(block)[COMPILED_CALL] = self._calls[name]

    @property
    def has_news(self) -> bool:
        return self._has_grown or not self._has_compared

    def replan(self, any_has_news: bool) -> None:
        """Makes a new schedule if any rank has seen a larger input. All ranks call it alike."""
        ours = [self._has_grown, self._was_called]
        by_rank = self._channel.all_gather(ours) if any_has_news else [[False, True]]
        grown, called = zip(*by_rank, strict=True)
        self._has_compared = True
        self._has_grown = False
        self._warn_if_bypassed(any(called))
        if not any(grown):
            return
        measured = {name: [*self._saved[name], *sizes] for name, sizes in self._measured.items()}
        budget = self._given_budget or self._free_memory()
        reports = self._channel.all_gather([budget, measured])
        saved = {}
        for name in self._blocks:
            if rows := [theirs[name] for _, theirs in reports if name in theirs]:
                most = _largest(*rows)
                saved[name], self._planned[name] = Activations(*most[:3]), most[3:]
        schedule = self._planner.plan(min(budget for budget, _ in reports), saved)
        # Ranks with uneven slices have different room, so all take the most careful choices.
        choices = [schedule.ahead, sorted(schedule.kept), sorted(schedule.evicted)]
        ahead, kept, evicted = zip(*self._channel.all_gather(choices), strict=True)
        self._follow(
            Schedule(
                min(ahead), schedule.kept.intersection(*kept), schedule.evicted.union(*evicted)
            )
        )

    def remove(self) -> None:
        for hook, block in zip(self._hooks, self._blocks.values(), strict=True):
            hook.remove()
            vars(block).pop(COMPILED_CALL, None)

    def _warn_if_bypassed(self, was_called: bool) -> None:
        calls = {name: vars(block).get(COMPILED_CALL) for name, block in self._blocks.items()}
        if replaced := [name for name, call in calls.items() if call is not self._calls[name]]:
            problem = f"{replaced[0] or 'The model'} has been compiled again. {_COMPILED_TWICE}."
        elif not was_called:
            problem = _NOT_CALLED
        else:
            return
        if not self._has_warned and self._channel.rank == 0:
            warnings.warn(problem, stacklevel=6)
        self._has_warned = True

    def _follow(self, schedule: Schedule) -> None:
        self.schedule = schedule
        if self._partitioned:
            self._partitioned.follow(schedule)

    @never_compiled
    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Only forward is compiled. The block's hooks, which gather its weights, run around it."""
        block, self._was_called = self._blocks[name], True
        if torch.compiler.is_compiling() or not (block.training or torch.is_grad_enabled()):
            return call_with_hooks(block, *args, **kwargs)
        own = vars(block).get("forward")
        vars(block)["forward"] = partial(self._forward, name, block.forward)
        try:
            return call_with_hooks(block, *args, **kwargs)
        finally:
            del vars(block)["forward"]
            vars(block).update({"forward": own} if own else {})

    @never_compiled
    def _forward(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() and saved_hooks_are_enabled()):
            return self._compiler.run(forward, *args, **kwargs)
        sizes = _describe_call(self._blocks[name], args, kwargs)
        evicts = _exceeds(sizes, self._planned.get(name)) or name in self.schedule.evicted
        keeping = self._offloader.paused if self._offloader else nullcontext
        with self._evicting(name, sizes) if evicts else keeping():
            return self._compiler.run(forward, *args, **kwargs)

    @contextmanager
    def _evicting(self, name: str, sizes: list[int]) -> Iterator[None]:
        compiler, dropped = self._compiler, SavedBytes()
        held = SavedBytes(self._offloader.takes) if self._offloader else SavedBytes()
        compiler.recomputed, graphs_run = None if self._offloader else dropped, compiler.graphs_run
        try:
            with held.counting(excluded=self._blocks[name].parameters()):
                yield
        finally:
            compiler.recomputed = None
        # The profiler runs no graph, and an uncompiled block saves more.
        if compiler.graphs_run > graphs_run:
            full, left = held.total + dropped.total, held.total - held.offloaded
            self._record(name, sizes, Activations(full, left, len(self._waiting[name]) + 1))
            self._waiting[name].add(held)

    def _record(self, name: str, sizes: list[int], latest: Activations) -> None:
        most = Activations(*_largest(latest, self._saved.get(name, latest)))
        if most == self._saved.get(name) and not _exceeds(sizes, self._measured.get(name)):
            return
        saved = self._saved | {name: most}
        if self._given_budget is not None and not in_backward():
            names = list(self._blocks)
            split = names.index(name) + 1
            # The later blocks have not seen this input yet.
            later = [Activations(*_largest(most, saved.get(each, most))) for each in names[split:]]
            so_far = [saved[each] for each in names[:split] if each in saved]
            self._planner.check(self._given_budget, so_far, later)
        self._saved, self._has_grown = saved, True
        self._measured[name] = _largest(sizes, self._measured.get(name, sizes))

    def _free_memory(self) -> int:
        """Half of what is free, as the head, the loss and gradient buffers need room too."""
        if self._device.type == "cpu":
            return available_memory() // (2 * len(self._channel.control.host.ranks))
        if (free := devices.free_memory(self._device)) is None:
            raise ConfigError(
                f"Torch cannot tell what is free on {self._device}. Set memory_budget."
            )
        return free // 2


def _describe_call(block: nn.Module, args: Any, kwargs: Any) -> list[int]:
    """The sizes that its activations grow with. Attention's grow with the square of an axis."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    squares = [sum(x.numel() * x.shape[axis] for x in tensors if x.ndim > axis) for axis in (0, 1)]
    trained = sum(parameter.requires_grad for parameter in block.parameters())
    return [sum(x.numel() for x in tensors), *squares, trained]


def _exceeds(sizes: list[int], limits: list[int] | None) -> bool:
    return limits is None or _largest(sizes, limits) != limits


def _largest(*rows: Sequence[int]) -> list[int]:
    return list(map(max, zip(*rows, strict=True)))


@never_compiled
def _stop_tracing(module: nn.Module, inputs: object) -> None:
    """An outer `torch.compile` would trace through the block, and so skip its schedule."""
    # A copy of the block has this hook too, and is free to be compiled.
    if torch.compiler.is_compiling() and getattr(module, COMPILED_CALL) is not None:
        _break_graph()


@torch.compiler.disable(reason=_COMPILED_TWICE)  # type: ignore[untyped-decorator]
def _break_graph() -> None:
    """Dynamo then leaves the block's call to Python."""
