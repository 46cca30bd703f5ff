"""Converts between an engine's tensors and the `DTensor`s that a script for FSDP expects."""

import gc
import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from shoal._utils.torch_internals import (
    ASSIGNS,
    own_buffers,
    own_parameters,
    post_accumulate_hooks,
    storage_address,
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
        # By parameter, its tensor in the latest state dict, with the version of the local shard.
        self.handed_out: dict[nn.Parameter, tuple[Any, int]] = {}


class _Connections(weakref.WeakKeyDictionary[Any, _Connection]):
    """By module, and by driver."""


class _WholeBesideDTensors(ExitStack):
    """The script may have kept `DTensor`s, as for an average, which now meet whole parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.enter_context(implicit_replication())


def distribute(whole: Tensor, mesh: DeviceMesh) -> Any:
    """This rank's rows, as FSDP divides them. It needs no other rank."""
    if not whole.ndim:
        return DTensor.from_local(whole.clone(), mesh, [Replicate()] * mesh.ndim)
    local = _own_rows(mesh, whole).clone(memory_format=torch.contiguous_format)
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    strides = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=strides)


def _own_rows(mesh: DeviceMesh, whole: Tensor) -> Tensor:
    if not whole.ndim:
        return whole
    rows = -(-len(whole) // mesh.size(-1))
    return whole[mesh.get_local_rank(mesh.ndim - 1) * rows :][:rows]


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
    replaced, aliases = dict[Tensor, nn.Parameter](), _find_aliases()
    for module in (each for root in modules for each in root.modules()):
        for name, old in own_parameters(module).items():
            if isinstance(old, DTensor):
                if old not in replaced:
                    replaced[old] = _gather(old, aliases)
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
    for root in driver.model if type(driver.model) is nn.ModuleList else [driver.model]:
        connections[root] = connection
        root.register_state_dict_pre_hook(_before_state_dict)
    methods: Any = {"full_tensor": lambda whole: whole, "to_local": partial(_own_rows, mesh)}
    driver.give_gradients(methods)
    for parameter in driver.model.parameters():
        vars(parameter).update({name: partial(each, parameter) for name, each in methods.items()})
    job.state(_WholeBesideDTensors)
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


def apply_loads_in_place(driver: ScriptDriver) -> None:
    """Under FSDP, a state dict's tensors are the parameters, so `dcp.load` writes to those."""
    connection = job.state(_Connections)[driver]
    entries, connection.handed_out = connection.handed_out, {}
    changed = [_local_version(values) != before for values, before in entries.values()]
    if any(changed):  # A rank has not written to a shard that is empty.
        flags = torch.tensor(changed, dtype=torch.uint8, device=connection.mesh.device_type)
        dist.all_reduce(flags, dist.ReduceOp.MAX)
        for parameter, (values, _) in itertools.compress(entries.items(), flags.tolist()):
            driver.set_weight(parameter, values.full_tensor())


@torch.no_grad()
def _local_version(values: DTensor) -> int:
    return version(values) + version(values.to_local())


def _before_state_dict(module: nn.Module, *_: object) -> None:
    if driver := job.state(_Connections)[module].driver():
        apply_loads_in_place(driver)


def _find_aliases() -> dict[int, list[Any]]:
    """By the storage of their shards, the `DTensor`s that the script holds, as in a state dict."""
    aliases = defaultdict(list)
    with torch.no_grad():
        for each in (each for each in gc.get_objects() if type(each) is DTensor):
            aliases[storage_address(each.to_local())].append(each)
    return aliases


def _gather(old: Any, aliases: dict[int, list[Any]]) -> nn.Parameter:
    if old.is_meta:
        raise ShoalError("The model is still on `meta`. Initialize or load it before you call it.")
    whole = old.detach().full_tensor()
    # The backend may still hold its output, which `find_views` would take for the script's tensor.
    new = nn.Parameter(whole.to("meta" if dist.get_rank() else "cpu", copy=True), old.requires_grad)
    vars(new).update({k: v for k, v in vars(old).items() if not k.startswith("_")})
    for hook in (post_accumulate_hooks(old) or {}).values():
        new.register_post_accumulate_grad_hook(hook)
    with torch.no_grad():
        held = aliases.get(storage_address(old.to_local()), []) if old.to_local().numel() else []
        held = [each for each in held if each is not old and each.shape == old.shape]
        for each in (old, *held):
            each.to_local().data = whole.new_empty(0)
            each.__class__, each.successor = _Replaced, new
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
            entry = state[prefix + name]
            connection.handed_out[parameter] = entry, _local_version(entry)


def _before_load(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: object
) -> None:
    metadata[ASSIGNS] = False  # The engine's parameters cannot be replaced.
    job.state(_Connections)[module].handed_out.clear()
    for key in (prefix + name for name in own_parameters(module) if prefix + name in state):
        state[key] = _whole(state[key])
