"""Converts between an engine's tensors and the `DTensor`s that a script for FSDP expects."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from shoal._utils.torch_internals import (
    ASSIGNS,
    own_buffers,
    own_parameters,
    post_accumulate_hooks,
    tree_map_only,
    version,
)
from shoal.compat.torch._driver import ScriptDriver
from shoal.errors import ShoalError
from shoal.job import job

States = dict[nn.Parameter, dict[str, Any]]


class _Distributed(WeakIdKeyDictionary):
    """What each original parameter has become, so that ties between modules last."""


class _Connection:
    def __init__(self, driver: ScriptDriver, mesh: DeviceMesh) -> None:
        self.driver, self.mesh = weakref.ref(driver), mesh
        self.handed_out: list[tuple[Tensor, int]] = []  # Local shards, with their versions.


class _Connections(weakref.WeakKeyDictionary[Any, _Connection]):
    """By module, and by driver."""


def distribute(whole: Tensor, mesh: DeviceMesh) -> Any:
    """This rank's rows, as FSDP divides them. It needs no other rank."""
    if not whole.ndim:
        return DTensor.from_local(whole.clone(), mesh, [Replicate()] * mesh.ndim)
    ranks, rank = mesh.size(-1), mesh.get_local_rank(mesh.ndim - 1)
    rows = -(-len(whole) // ranks)
    local = whole[rank * rows :][:rows].clone(memory_format=torch.contiguous_format)
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    strides = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=strides)


def distribute_parameters(mesh: DeviceMesh, modules: list[nn.Module]) -> None:
    done: Any = job.state(_Distributed)
    for module in modules:
        for name, parameter in own_parameters(module).items():
            if parameter is not None and parameter not in done:
                done[parameter] = nn.Parameter(
                    distribute(parameter.data, mesh), parameter.requires_grad
                )
            setattr(module, name, done.get(parameter) if parameter is not None else None)
        for buffer in own_buffers(module).values():
            if buffer is not None and not buffer.is_meta:
                buffer.data = buffer.to(mesh.device_type)


def gather_parameters(modules: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> States:
    """Makes them ordinary: whole on rank 0's CPU, and on `meta` elsewhere. All ranks call it.

    Returns the optimizers' state, which it takes from them.
    """
    replaced: dict[Tensor, nn.Parameter] = {}
    for module in (each for root in modules for each in root.modules()):
        for name, old in own_parameters(module).items():
            if isinstance(old, DTensor):
                if old not in replaced:
                    replaced[old] = _gather(old)
                setattr(module, name, replaced[old])
    states = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for at, old in enumerate(group["params"]):
                group["params"][at] = replaced.get(old, old)
                states[group["params"][at]] = optimizer.state.pop(old, {})
    return states


def connect(driver: ScriptDriver, mesh: DeviceMesh, states: States) -> None:
    """Gives the new engine the optimizers' state, and makes its state dicts hold DTensors."""
    while states:
        parameter, state = states.popitem()
        driver.take_state(parameter, _whole(state))
    connections, connection = job.state(_Connections), _Connection(driver, mesh)
    connections[driver] = connection
    for module in (each for each in driver.model.modules() if own_parameters(each)):
        connections[module] = connection
        module.register_state_dict_post_hook(_after_state_dict)
    for optimizer in driver.optimizers:
        accept_in_state_dicts(optimizer)
    replicated = partial(DTensor.from_local, device_mesh=mesh, placements=[Replicate()] * mesh.ndim)
    driver.show_as(replicated, partial(_distribute_state, mesh))


def accept_in_loads(modules: Sequence[nn.Module]) -> None:
    """Call it before the engine is made, so that the engine's own hooks see whole tensors."""
    for module in (each for root in modules for each in root.modules() if own_parameters(each)):
        module.register_load_state_dict_pre_hook(_before_load)


def accept_in_state_dicts(optimizer: Optimizer) -> None:
    optimizer.register_load_state_dict_pre_hook(lambda _, entries: _whole(entries))


def check_no_load_in_place(driver: ScriptDriver) -> None:
    """Under FSDP, a state dict's tensors are the parameters. Here they are copies."""
    connection = job.state(_Connections)[driver]
    shards, connection.handed_out = connection.handed_out, []
    if any(version(shard) != before for shard, before in shards):
        raise ShoalError(
            "The script has written to the tensors of model.state_dict(), as dcp.load() does, and "
            "they are copies. Pass that dict to model.load_state_dict() afterwards."
        )


def _gather(old: Any) -> nn.Parameter:
    if old.is_meta:
        raise ShoalError("The model is still on `meta`. Initialize or load it before you call it.")
    whole = old.detach().full_tensor()
    new = nn.Parameter(whole.to("meta" if dist.get_rank() else "cpu"), old.requires_grad)
    vars(new).update({k: v for k, v in vars(old).items() if not k.startswith("_")})
    for hook in (post_accumulate_hooks(old) or {}).values():
        new.register_post_accumulate_grad_hook(hook)
    with torch.no_grad():
        old.to_local().data = whole.new_empty(0)
    old.__class__, old.successor = _Replaced, new
    return new


class _Replaced(DTensor):
    """A parameter from before the first pass, which the script may still hold, as in a list."""

    __slots__ = ()
    successor: nn.Parameter

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(_Replaced, lambda old: old.successor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _whole(values: Any) -> Any:
    return tree_map_only(DTensor, lambda each: each.detach().full_tensor().cpu(), values)


def _distribute_state(mesh: DeviceMesh, parameter: nn.Parameter, state: Any) -> Any:
    """None for master weights, which are in the model's state dict."""
    if isinstance(state, Tensor):
        return None
    return {
        name: distribute(value, mesh) if _is_like(value, parameter) and name != "step" else value
        for name, value in state.items()
    }


def _is_like(value: object, parameter: Tensor) -> bool:
    return type(value) is Tensor and value.shape == parameter.shape


def _after_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    connection = job.state(_Connections)[module]
    if not (driver := connection.driver()):
        return
    for name, parameter in own_parameters(module).items():
        if (
            parameter is not None
            and (values := state.get(prefix + name, parameter)) is not parameter
        ):
            state[prefix + name] = distribute(
                driver.most_precise(parameter, values), connection.mesh
            )
            with torch.no_grad():
                shard = state[prefix + name].to_local()
            connection.handed_out.append((shard, version(shard)))


def _before_load(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: object
) -> None:
    metadata[ASSIGNS] = False  # The engine's parameters cannot be replaced.
    job.state(_Connections)[module].handed_out.clear()
    for key in (prefix + name for name in own_parameters(module) if prefix + name in state):
        state[key] = _whole(state[key])
