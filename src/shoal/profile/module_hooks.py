"""Hooks that tell the timeline which module is running. They add no nodes to the autograd graph."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import tree_leaves
from shoal.hf.models import bare_name
from shoal.profile.timeline import Timeline

_TAGGED = "shoal_profile"


class _Hook(partial[None]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, such as a moving average, gets a hook that does nothing."""
        return partial, (_ignore,)


def _ignore(*_: object) -> None:
    pass


@contextmanager
def track_modules(model: nn.Module, timeline: Timeline) -> Iterator[None]:
    # Each running module, its caller's name, and whether it began the forward phase.
    stack: list[tuple[nn.Module, str | None, bool]] = []

    def is_active() -> bool:
        return not torch.compiler.is_compiling() and timeline.is_training_thread

    def tag_nodes(values: Any) -> None:
        """Attributes the untagged autograd nodes behind `values` to the current module."""
        # A model's output would compute its logits if they were read through its own methods.
        values = list(dict.values(values)) if isinstance(values, dict) else values
        nodes: list[Any] = [x.grad_fn for x in tree_leaves(values) if isinstance(x, Tensor)]
        hook = partial(before_node, timeline.module)
        while nodes:
            node = nodes.pop()
            if node and node.next_functions and _TAGGED not in node.metadata:
                node.metadata[_TAGGED] = True
                node.register_prehook(hook)
                nodes += [each for each, _ in node.next_functions]

    def before_node(name: str | None, _: object) -> None:
        if timeline.phases[-1] == "backward":
            timeline.set_module(name)

    def enter(name: str, module: nn.Module, *inputs: Any) -> None:
        if is_active():
            tag_nodes(inputs)
            # Activation checkpointing's recomputation stays in the backward phase.
            stack.append((module, timeline.module, begins := not timeline.is_computing))
            if begins:
                timeline.push("forward")
            timeline.set_module(name)

    def leave(module: nn.Module, _: object, output: Any) -> None:
        if is_active() and stack and stack[-1][0] is module:
            tag_nodes(output)
            _, caller, began = stack.pop()
            timeline.set_module(caller)
            if began:
                timeline.pop()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # It does not support hooks.
                before = _Hook(enter, bare_name(name))
                hooks.push(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                hooks.push(module.register_forward_hook(_Hook(leave), always_call=True))
        yield
