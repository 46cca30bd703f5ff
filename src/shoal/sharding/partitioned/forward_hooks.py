"""Forward hooks that tell listeners when each unit's forward begins and ends.

They are on each block and, for the root unit, on the modules above the blocks. The hooks are plain
functions, so a copy or a pickle of the model does not include the placement.
"""

import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import nn

from shoal.job import job
from shoal.sharding.layout.blocks import ROOT_UNIT, find_blocks
from shoal.sharding.params import saved_tensors

_WHY_NOT_COMPILED = (
    "Shoal gathers weights or offloads activations between blocks. Drop fullgraph=True, or compile "
    "each block by itself"
)


class UnitListener(Protocol):
    def enter(self, unit: str) -> None: ...
    def leave(self, unit: str, completed: bool) -> None: ...


class ForwardHooks:
    def __init__(self, model: nn.Module, listeners: Sequence[UnitListener]) -> None:
        self._listeners = listeners
        # For each running module: its id, its unit, the exception that was being handled when it
        # began, and the saved-tensor hooks that it installed.
        self._entered: list[tuple[int, str, BaseException | None, ExitStack]] = []
        self._hooks = []
        for module, unit in _find_hooked(model).items():
            job.state(_Hooked)[module] = self, unit
            self._hooks.append(module.register_forward_pre_hook(_enter, prepend=True))
            self._hooks.append(module.register_forward_hook(_leave, always_call=True))

    def enter(self, module: nn.Module, unit: str) -> None:
        self._entered.append((id(module), unit, sys.exception(), saved_tensors.install_hooks()))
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
        hooked = job.state(_Hooked)
        for module in [module for module, (hooks, _) in hooked.items() if hooks is self]:
            del hooked[module]

    def _pop(self, completed: bool) -> None:
        _, unit, _, installed = self._entered.pop()
        installed.close()
        for listener in reversed(self._listeners):
            listener.leave(unit, completed)


class _Hooked(weakref.WeakKeyDictionary[nn.Module, tuple[ForwardHooks, str]]):
    """For each module, its hooks and the name of its unit."""


@torch.compiler.disable(reason=_WHY_NOT_COMPILED)  # type: ignore[untyped-decorator]
def _enter(module: nn.Module, inputs: Any) -> None:
    if hooked := job.state(_Hooked).get(module):
        hooked[0].enter(module, hooked[1])


@torch.compiler.disable(reason=_WHY_NOT_COMPILED)  # type: ignore[untyped-decorator]
def _leave(module: nn.Module, inputs: Any, outputs: Any) -> None:
    if hooked := job.state(_Hooked).get(module):
        hooked[0].leave(module)


def _find_hooked(model: nn.Module) -> dict[nn.Module, str]:
    blocks = find_blocks(model)
    paths = {name.rsplit(".", up)[0] for name in blocks for up in range(1, name.count(".") + 1)}
    above = [model, *(model.get_submodule(path) for path in sorted(paths))]
    if type(model).forward is nn.Module.forward:  # It is only a container of other models.
        above += model.children()
    return dict.fromkeys(above, ROOT_UNIT) | {block: name for name, block in blocks.items()}
