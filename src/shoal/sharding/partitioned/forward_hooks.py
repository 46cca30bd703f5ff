"""Forward hooks that tell listeners when each unit's forward begins and ends.

They are on each block and, for the root unit, on the modules above the blocks. In a copy or a
pickle of the model they do nothing, so it does not include the placement.

A hook that Python calls always runs uncompiled. Where Dynamo meets one inside the code that it is
tracing, it traces a substitute, which puts the gathers into the graph (`graph_ops.py`).
"""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from shoal._utils.torch_internals import allowing_side_effects
from shoal.sharding.layout.blocks import ROOT_UNIT, find_blocks
from shoal.sharding.params import saved_tensors
from shoal.sharding.partitioned.graph_ops import GraphUnit
from shoal.sharding.partitioned.sharded_weights import ShardedWeights


class UnitListener(Protocol):
    def enter(self, unit: str) -> None: ...
    def leave(self, unit: str, completed: bool) -> None: ...


class ForwardHooks:
    def __init__(
        self, model: nn.Module, listeners: Sequence[UnitListener], weights: ShardedWeights | None
    ) -> None:
        """`weights` is the last listener, in stage 3."""
        self._listeners = listeners
        # For each running module: its id, its unit, the exception that was being handled when it
        # began, and the saved-tensor hooks that it installed.
        self._entered: list[tuple[int, str, BaseException | None, ExitStack]] = []
        self.is_running = False
        self.traced: tuple[bool, ...] = ()  # For each module being traced, whether it gathered.
        self._hooks = []
        for module, unit in _find_hooked(model).items():
            in_graph = GraphUnit(module, unit, weights) if weights and len(listeners) == 1 else None
            site = _Site(self, unit, in_graph)
            enter, leave = partial(_enter, site), partial(_leave, site)
            self._hooks += [
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
                module.register_forward_hook(leave, always_call=True),
            ]

    def enter(self, module: nn.Module, unit: str) -> None:
        self._entered.append((id(module), unit, sys.exception(), saved_tensors.install_hooks()))
        self.is_running = True
        for listener in self._listeners:
            listener.enter(unit)

    def leave(self, module: nn.Module) -> None:
        # Torch calls this even if a hook before `enter` raised.
        if self._entered and self._entered[-1][0] == id(module):
            self._pop(completed=sys.exception() is self._entered[-1][2])

    def unwind(self) -> None:
        """Leaves the running modules, because torch calls no hook when Ctrl-C ends a pass."""
        while self._entered:
            self._pop(completed=False)

    def remove(self) -> None:
        self.unwind()
        for hook in self._hooks:
            hook.remove()

    def _pop(self, completed: bool) -> None:
        _, unit, _, installed = self._entered.pop()
        self.is_running = bool(self._entered)
        installed.close()
        for listener in reversed(self._listeners):
            listener.leave(unit, completed)


@dataclass(eq=False)
class _Site:
    """What the hooks of one module know."""

    hooks: ForwardHooks
    unit: str
    in_graph: GraphUnit | None  # None if the listeners cannot work inside a graph.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter(site: _Site | None, module: nn.Module, args: Any, kwargs: Any) -> None:
    if site:
        site.hooks.enter(module, site.unit)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave(site: _Site | None, module: nn.Module, args: Any, outputs: Any) -> None:
    if site:
        site.hooks.leave(module)


@torch.compiler.substitute_in_graph(_enter)
def _trace_enter(site: _Site | None, module: nn.Module, args: Any, kwargs: Any) -> None:
    if site is not None:
        # Activation checkpointing refuses side effects, and `_trace_leave` undoes these.
        allowing_side_effects(_unshard_in_graph, site, module, (args, kwargs))


@torch.compiler.substitute_in_graph(_leave)
def _trace_leave(site: _Site | None, module: nn.Module, args: Any, outputs: Any) -> None:
    if site is not None:
        allowing_side_effects(_reshard_in_graph, site, module, outputs)


def _unshard_in_graph(site: _Site, module: nn.Module, inputs: Any) -> None:
    if site.in_graph is None:
        _break_graph()
    else:
        hooks = site.hooks
        hooks.traced += (site.in_graph.unshard(module, inputs, not hooks.is_running),)


def _reshard_in_graph(site: _Site, module: nn.Module, outputs: Any) -> None:
    hooks = site.hooks
    if site.in_graph is not None and hooks.traced:
        if hooks.traced[-1]:
            site.in_graph.reshard(module)
        hooks.traced = hooks.traced[:-1]
        if not hooks.traced and not hooks.is_running:
            site.in_graph.end_pass(outputs)


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="Shoal offloads or recomputes activations between blocks, and one graph would hold them "
    "all. Drop torch.compile, and let Config(compile=True) compile the blocks"
)
def _break_graph() -> None:
    """Dynamo then leaves the module's call to Python, which runs the real hooks."""


def find_outer_modules(model: nn.Module) -> list[nn.Module]:
    """Those above the blocks, one of which a script calls to run the model."""
    blocks = find_blocks(model)
    paths = {name.rsplit(".", up)[0] for name in blocks for up in range(1, name.count(".") + 1)}
    above = [model, *(model.get_submodule(path) for path in sorted(paths))]
    if type(model).forward is nn.Module.forward:  # It is only a container of other models.
        above += model.children()
    return list(dict.fromkeys(above))


def _find_hooked(model: nn.Module) -> dict[nn.Module, str]:
    blocks = {block: name for name, block in find_blocks(model).items()}
    return dict.fromkeys(find_outer_modules(model), ROOT_UNIT) | blocks
