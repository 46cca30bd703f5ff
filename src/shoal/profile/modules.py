"""Tells the timeline which module is running, in both passes, and adds nothing to the graph."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import tree_leaves
from shoal.hf.models import bare_name
from shoal.profile.timeline import Timeline

_CLAIMED = "shoal_profile"


class _Hook(partial[None]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, such as a moving average, is not profiled."""
        return partial, (_ignore,)


def _ignore(*_: object) -> None:
    pass


@contextmanager
def following(model: nn.Module, timeline: Timeline) -> Iterator[None]:
    callers: list[tuple[nn.Module, str | None, bool]] = []

    def claim(values: Any) -> None:
        """The autograd nodes behind `values` that no module has yet are the current one's."""
        nodes: list[Any] = [
            each.grad_fn for each in tree_leaves(values) if isinstance(each, Tensor)
        ]
        hook = partial(resume, timeline.module)
        while nodes:
            node = nodes.pop()
            if node and node.next_functions and _CLAIMED not in node.metadata:
                node.metadata[_CLAIMED] = True
                node.register_prehook(hook)
                nodes += [each for each, _ in node.next_functions]

    def resume(name: str | None, _: object) -> None:
        if timeline.phases[-1] == "backward":
            timeline.move_to(name)

    def enter(name: str, module: nn.Module, *inputs: Any) -> None:
        if not torch.compiler.is_compiling() and timeline.is_ours:
            claim(inputs)
            # A recomputation is a part of the backward pass.
            callers.append((module, timeline.module, begins := not timeline.is_computing))
            if begins:
                timeline.enter("forward")
            timeline.move_to(name)

    def leave(module: nn.Module, _: object, output: Any) -> None:
        if (
            not torch.compiler.is_compiling()
            and timeline.is_ours
            and callers
            and callers[-1][0] is module
        ):
            claim(output)
            _, caller, began = callers.pop()
            timeline.move_to(caller)
            if began:
                timeline.leave()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                before = _Hook(enter, bare_name(name))
                hooks.enter_context(
                    module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(_Hook(leave), always_call=True))
        yield
