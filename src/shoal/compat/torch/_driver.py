"""The driver of a wrapped model. Its script never names the optimizers, so the driver finds them.

It starts with the first forward pass, when the script has built, moved and loaded everything.
"""

import gc
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal._utils.torch_internals import group_timeout
from shoal.comm.backend.process_group import Group
from shoal.compat.driver import Driver
from shoal.compat.torch._views import find_views, follow
from shoal.config import Config
from shoal.engine.optimizer_state import GatheredState
from shoal.engine.ordinary_loop import is_taken_over
from shoal.errors import ConfigError
from shoal.job import job
from shoal.optim import registry
from shoal.optim.optimizers import parameters_of, wrap
from shoal.optim.wrapper import Needs
from shoal.sharding.sharded_model import is_in_engine


class ScriptDriver(Driver):
    def __init__(
        self, modules: Sequence[nn.Module], optimizers: list[Optimizer], config: Config
    ) -> None:
        """The buffers are left to the caller, as DDP and FSDP each have their own rule for them."""
        model = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
        held = set(map(id, parameters_of(optimizers)))
        # It never steps. What it holds gets gradients and master weights from the start.
        others = [p for p in model.parameters() if p.requires_grad and id(p) not in held]
        self._others = torch.optim.SGD([{"params": others}])
        buffers = {name: each.clone() for name, each in model.named_buffers()}
        holders = [(each, _find_holders(each)) for each in optimizers]
        views = find_views(model)
        given = [(each, each.grad) for each in model.parameters() if each.grad is not None]
        super().__init__(model, [*optimizers, self._others], config)
        for parameter, gradient in given:  # As torch's wrappers do, backward adds to it.
            parameter.grad = gradient.to(parameter)
        self._state.model.leave_buffers()
        for name, values in buffers.items():
            model.get_buffer(name).data = values.to(self.engine.device)
        for optimizer, places in holders:
            for attributes, name in places:
                attributes[name] = optimizer.state
        follow(views, model)
        self.optimizers, self._loop.is_driven = optimizers, False
        job.state(_Unsharded)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """All ranks call it. The optimizer's state must be whole."""
        held, group = set(map(id, parameters_of([optimizer]))), self._others.param_groups[0]
        group["params"] = [parameter for parameter in group["params"] if id(parameter) not in held]
        self._state.shards.refresh()
        self._state.shards.add_optimizer(
            wrapper := wrap(optimizer, self._state.optimizers.state_format)
        )
        self._loop.take_over(wrapper)
        self.optimizers.append(optimizer)

    def close_with_state(self, on_all_ranks: bool) -> None:
        """Leaves rank 0's optimizers their whole state, unless an exception is under way."""
        has_state = (on_all_ranks or self.engine.rank == 0) and not sys.exception()
        states = [each.state for each in self.optimizers if has_state]
        wholes = [state.read_all() for state in states if isinstance(state, GatheredState)]
        self.close()
        for optimizer, whole in zip(self.optimizers, wholes, strict=False):
            optimizer.state.update(whole)
            optimizer.load_state_dict(optimizer.state_dict())  # It moves that to the device.

    # For DDP

    def copy_gradients(self, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """All ranks call it. A sum that is to be added to may come from under `no_sync`."""
        reduction = self._loop.reduction
        reduction.refusal = reduction.read_refusal = ""
        if parameters and not reduction.gradients.final:
            reduction.finish("to keep the gradient for a new wrapper")
        return {each: each.grad.clone() for each in parameters if each.grad is not None}

    def sync_after_backward(self, find_pass: Callable[[], bool | None]) -> None:
        """Makes the gradient readable by any one rank.

        `find_pass` says whether the latest forward pass was outside `no_sync`. It returns None if
        there has been none through the wrapper since its last call.
        """
        reduction = self._loop.reduction

        def after_backward() -> None:
            syncs = find_pass()
            reduction.refusal = _UNSYNCED if syncs is False else ""
            reduction.read_refusal = _UNWRAPPED if syncs is None else ""
            if syncs:
                reduction.finish("the end of a backward pass")

        self._loop.after_backward = after_backward

    # For FSDP

    def show_as(self, norm: Callable[[Tensor], Tensor], state: Callable[[Any, Any], Any]) -> None:
        """Sets what the script gets for a gradient's norm, and for a parameter's state."""
        self._loop.wrap_norm, self._loop.convert_state = norm, state

    def give_gradients(self, methods: dict[str, Callable[[Tensor], Tensor]]) -> None:
        self._gradients.methods = methods

    def take_state(self, parameter: nn.Parameter, whole: dict[str, Any]) -> None:
        self._state.shards.take_state(self._state.indices[id(parameter)], whole)

    def most_precise(self, parameter: nn.Parameter, values: Tensor) -> Tensor:
        """The master weights, wherever they round to the parameter's current `values`."""
        model, index = self._state.model, self._state.indices[id(parameter)]
        if not model.edits.has_masters(index):
            return values
        masters = model.read_weight(index).to(values.device)
        return masters.where(masters.to(values.dtype) == values, values)

    def commit_edits(self, call: str) -> None:
        """It comes at each forward pass, so edits in a row may not be in consecutive calls."""
        self._state.model.edits.stalling_edits = 1
        super().commit_edits(call)


_UNSYNCED = (
    "The last backward pass was under no_sync(), where DDP gives each rank its own gradient. Shoal "
    "keeps only their sum. Read it, clip or step after a pass outside no_sync(), which with "
    "Accelerate means `if accelerator.sync_gradients:`."
)
_SHARDED = (
    "Shoal shards an optimizer that exists before the first forward pass, has only wrapped "
    "parameters and shares none, and whose class it knows or that has "
    f"{registry.ATTRIBUTE} = 'per_parameter'."
)
_UNWRAPPED = (
    "The last backward pass followed no call of the wrapper, so DDP would give each rank its own "
    "gradient. Shoal keeps only their sum. For a rank's own, use torch.autograd.grad()."
)


def _find_holders(optimizer: Optimizer) -> list[tuple[dict[str, Any], str]]:
    """The attributes that share its `state`, as in a wrapper such as Lookahead."""
    state = optimizer.state
    found = (e if type(e) is dict else getattr(e, "__dict__", {}) for e in gc.get_referrers(state))
    return [(each, name) for each in found for name, value in each.items() if value is state]


class _Unsharded(weakref.WeakSet[Optimizer]):
    """The optimizers that step on whole gradients, and have been warned of."""

    def __init__(self) -> None:
        super().__init__()
        register_optimizer_step_pre_hook(self._warn)

    def _warn(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer in self or not _is_candidate(optimizer):
            return
        kind = type(optimizer).__name__
        ours = [each for each in parameters_of([optimizer]) if is_in_engine(each)]
        if any(each.grad is not None and each.grad.dtype != each.dtype for each in ours):
            raise ConfigError(
                f"This {kind} is not sharded, so it has no master weights. {_SHARDED}"
            )
        self.add(optimizer)
        if ours and dist.get_rank() == 0:
            warnings.warn(
                f"This {kind} is not sharded: every rank runs its whole step, which is slower and "
                f"takes more memory. {_SHARDED}",
                stacklevel=3,
            )


def find_optimizers(modules: Sequence[nn.Module]) -> tuple[list[nn.Module], list[Optimizer]]:
    """Those that train the first module, and all the modules that they train. Ranks find the same.

    One optimizer can belong to only one engine, which therefore takes all those modules.
    """
    gc.collect()
    # `isinstance` would ask each object for its `__class__`, which wakes lazy modules and proxies.
    found = [e for e in gc.get_objects() if issubclass(type(e), Optimizer) and _is_candidate(e)]
    places = {id(p): (at, i) for at, m in enumerate(modules) for i, p in enumerate(m.parameters())}
    held = [{places[id(p)] for p in parameters_of([each]) if id(p) in places} for each in found]
    chosen = {0}
    for _ in modules:
        trained = ({at for at, _ in each} for each in held)
        chosen = chosen.union(*(each for each in trained if each & chosen))
    ours = [(min(h), e) for h, e in zip(held, found, strict=True) if h and min(h)[0] in chosen]
    return [modules[at] for at in sorted(chosen)], [e for _, e in sorted(ours, key=lambda p: p[0])]


def find_shardable(optimizers: list[Optimizer], modules: Sequence[nn.Module]) -> list[Optimizer]:
    """The others run as they do under DDP."""
    if any(isinstance(each, torch.optim.SparseAdam) for each in optimizers):
        raise ConfigError(
            f"Shoal cannot run SparseAdam: {registry.REFUSED[torch.optim.SparseAdam]}."
        )
    wrapped = {id(parameter) for module in modules for parameter in module.parameters()}
    uses = Counter(map(id, parameters_of(optimizers)))
    return [
        each
        for each in optimizers
        if all(id(p) in wrapped and uses[id(p)] == 1 for p in parameters_of([each]))
        if not isinstance(each, tuple(registry.REFUSED))
        if registry.traits_of(each).needs is not Needs.EVERYTHING
    ]


def _is_candidate(optimizer: Optimizer) -> bool:
    """An optimizer that wraps another, as Lightning's does, calls that one's `step`."""
    attributes = vars(optimizer)
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        raise ConfigError(
            "Shoal shards the optimizer itself. Replace ZeroRedundancyOptimizer by the class that "
            "it wraps."
        )
    is_wrapper = any(issubclass(type(each), Optimizer) for each in attributes.values())
    return "param_groups" in attributes and not (is_wrapper or is_taken_over(optimizer))


def complete(config: Config | None, device: torch.device, **defaults: Any) -> Config:
    """The script's own `config`, or else one with `defaults` and the default group's timeout."""
    if not isinstance(config, Config | None):
        raise ConfigError(f"config must be a shoal.Config, not a {type(config).__name__}.")
    if config and max(*config.degrees, config.pipeline_parallel) > 1:
        raise ConfigError("Tensor, sequence, expert and pipeline parallelism need a shoal.Engine.")
    if not config:
        world: Any = dist.group.WORLD
        is_ours = isinstance(world, Group)
        timeout = world.endpoint.builder.timeout if is_ours else group_timeout(world, device)
        config = Config(timeout=timeout, **defaults)
    return replace(config, device=device) if config.device == "auto" else config
