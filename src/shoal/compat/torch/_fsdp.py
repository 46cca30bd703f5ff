"""`fully_shard`, whose model gets an engine at its first forward pass.

Until then its parameters are `DTensor`s, as under FSDP, so the script initializes and loads them as
it always has. Afterwards its state dicts still are (`_dtensors.py`).
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shoal._utils.torch_internals import tree_map_only
from shoal.comm.control import bootstrap
from shoal.compat.torch import _dtensors
from shoal.compat.torch._driver import ScriptDriver, complete, find_optimizers
from shoal.config import Config, Offload
from shoal.errors import ConfigError
from shoal.job import job
from shoal.optim.optimizers import parameters_of
from shoal.sharding.params.precision import DTYPES
from shoal.system import devices

_REFUSED_METHODS = (
    *("set_custom_all_gather", "set_custom_reduce_scatter", "set_all_reduce_hook"),
    *("set_gradient_divide_factor", "set_reduce_scatter_divide_factor"),
)
_STATE = "_shoal_fsdp"  # The attribute of a module that `fully_shard` has been applied to.


@dataclass
class _State:
    mesh: DeviceMesh
    policy: fsdp.MixedPrecisionPolicy
    offloads: bool
    config: Config | None
    is_root: bool = True
    driver: ScriptDriver | None = None  # A root's.
    has_started: bool = False
    has_searched: bool = False  # For optimizers, in a forward pass with gradients.

    def __reduce__(self) -> NoReturn:
        raise ConfigError("A fully_shard model cannot be copied or pickled. Use its state_dict().")


class _Sharded(weakref.WeakValueDictionary[int, nn.Module]):
    """Those modules by `id`, oldest first."""


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    mp_policy: fsdp.MixedPrecisionPolicy | None = None,
    offload_policy: fsdp.OffloadPolicy | None = None,
    config: Config | None = None,
    **options: Any,
) -> Any:
    """Torch's function, with the same arguments. Apply it to the whole model last.

    Shoal chooses itself what is gathered together, and when it is resharded and prefetched.

    Args:
        config: On the whole model, replaces the `Config` that the other arguments come to.

    Raises:
        ConfigError: An argument asks for something that Shoal cannot reproduce.
    """
    for name in (name for name, value in options.items() if value):
        _refuse(f"the argument {name}", "Leave it out")
    if not dist.is_initialized():
        bootstrap.join((config or Config()).timeout)
    mesh = mesh or _default_mesh()
    if mesh.ndim > 2 or mesh.mesh.flatten().tolist() != list(range(dist.get_world_size())):
        _refuse("a mesh of only some ranks", "Use a shoal.Engine for tensor parallelism")
    offloads = isinstance(offload_policy, fsdp.CPUOffloadPolicy)
    modules: list[Any] = module if isinstance(module, list) else [module]
    for each in modules:
        if hasattr(type(each), "reshard") or any(map(_is_ddp, each.modules())):
            _refuse("a second wrapper around the same parameters", "Wrap them once")
        _dtensors.distribute_parameters(mesh, _owned_modules(each))
        for inner in each.modules():
            if state := vars(inner).get(_STATE):
                state.is_root = False
        vars(each)[_STATE] = _State(
            mesh, mp_policy or fsdp.MixedPrecisionPolicy(), offloads, config
        )
        each.__class__ = _sharded_class(each.__class__)
        job.state(_Sharded)[id(each)] = each
    return module


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Once the engine has started, any method may use the parameters."""
    if _STATE in vars(module):
        setattr(module, method_name, functools.partial(_call, module, getattr(module, method_name)))


class _ShardedModule(fsdp.FSDPModule):
    """Its methods that tune FSDP's schedule do nothing, as the engine makes its own."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A container's slice, for one, is an ordinary module."""
        return cls.__bases__[1](*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self, super().__call__, *args, **kwargs)  # type: ignore[arg-type, misc]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        return super(fsdp.FSDPModule, self)._apply(*args, **kwargs)  # type: ignore[misc]

    def unshard(self, async_op: bool = False) -> Any:
        return SimpleNamespace(wait=lambda: None) if async_op else None


def _ignore(*_: Any, **__: Any) -> None:
    pass


def _refuse_method(name: str) -> Callable[..., None]:
    return lambda *_, **__: _refuse(f"{name}()", "Remove that call")


for _name in vars(fsdp.FSDPModule):
    if _name.startswith(("set_", "_set_", "reshard", "reset_")):
        setattr(
            _ShardedModule, _name, _refuse_method(_name) if _name in _REFUSED_METHODS else _ignore
        )


@functools.cache
def _sharded_class(kind: Any) -> type:
    """One for each class, so that the engine finds the repeated blocks."""
    return type(f"FSDP{kind.__name__}", (_ShardedModule, kind), {})


def _call(module: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state: _State = getattr(module, _STATE)
    if not state.is_root and state.has_started:
        return function(*args, **kwargs)
    _before_forward(module)
    if state.policy.param_dtype and state.policy.cast_forward_inputs:
        args, kwargs = _cast((args, kwargs), state.policy.param_dtype)
    output = function(*args, **kwargs)
    return _cast(output, state.policy.output_dtype) if state.policy.output_dtype else output


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, values)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(module: nn.Module) -> None:
    roots = [each for each in job.state(_Sharded).values() if _state(each).is_root]
    # The others start too, as a moving average of DTensors could not follow an engine's model.
    for root in roots if not _state(module).has_started else ():
        is_ready = module in root.modules() or not any(p.is_meta for p in root.parameters())
        if is_ready and not _state(root).has_started:
            _start([root, *(r for r in roots if r is not root and not _state(r).has_started)])
    state = _state(module)
    if state.driver and torch.is_grad_enabled() and not state.has_searched:
        state.has_searched = True
        for optimizer in [] if state.driver.optimizers else find_optimizers([module])[1]:
            state.driver.add_optimizer(optimizer)
            _dtensors.accept_in_state_dicts(optimizer)
    for root in roots:
        if (driver := _state(root).driver) and not any(p.requires_grad for p in root.parameters()):
            driver.commit_edits("a forward pass")
    if state.driver:
        _dtensors.apply_loads_in_place(state.driver)


def _start(roots: list[nn.Module]) -> None:
    """For the first of them, and any others that its optimizers train."""
    modules, optimizers = find_optimizers(roots)
    states = [vars(each)[_STATE] for m in modules for each in m.modules() if _STATE in vars(each)]
    _check_optimizers(optimizers, modules)
    mesh, config = states[0].mesh, _make_config(states)
    shards = _dtensors.gather_parameters(modules, optimizers)
    _dtensors.accept_in_loads(modules)
    driver = ScriptDriver(modules, optimizers, config)
    _dtensors.connect(driver, mesh, shards)
    for state in states:
        state.has_started, state.driver = True, driver if state.is_root else None
        state.has_searched = bool(optimizers)


def _check_optimizers(optimizers: list[Optimizer], modules: list[nn.Module]) -> None:
    sharded = {id(parameter) for module in modules for parameter in module.parameters()}
    if any(id(each) not in sharded and each.requires_grad for each in parameters_of(optimizers)):
        _refuse(
            "an optimizer that also trains parameters which are not sharded",
            "Apply fully_shard to the whole model, and make the optimizer after that",
        )


def _make_config(states: list[_State]) -> Config:
    first = states[0]
    kinds = {
        (s.policy.param_dtype, s.policy.reduce_dtype, s.offloads, s.mesh.shape) for s in states
    }
    if len(kinds) > 1 or any(each.policy.output_dtype for each in states if not each.is_root):
        _refuse("modules with different meshes or policies", "Give all the same ones")
    precisions = {dtype: name for name, dtype in DTYPES.items()} | {None: "auto"}
    if first.policy.param_dtype not in precisions:
        _refuse(f"the param_dtype {first.policy.param_dtype}", "Use floats of 16 or 32 bits")
    on_cpu = first.mesh.device_type == "cpu"
    return complete(
        first.config,
        torch.device("cpu") if on_cpu else devices.current(),
        precision=precisions[first.policy.param_dtype],
        reduce_dtype="bf16" if first.policy.reduce_dtype == torch.bfloat16 else "fp32",
        replicas=first.mesh.size(0) if first.mesh.ndim == 2 else 1,
        offload=Offload(optimizer="host", weights=True) if first.offloads and not on_cpu else None,
    )


def _owned_modules(module: nn.Module) -> list[nn.Module]:
    """Those under it that no earlier call has sharded."""
    children = (child for child in module.children() if _STATE not in vars(child))
    owned = [module, *(each for child in children for each in _owned_modules(child))]
    if any(isinstance(p, DTensor) for each in owned for p in each.parameters(recurse=False)):
        _refuse("parameters that are DTensors already", "Use a shoal.Engine for tensor parallelism")
    return owned


def _default_mesh() -> DeviceMesh:
    known = (_state(each).mesh for each in job.state(_Sharded).values())
    mesh = next((each for each in known if each.ndim == 1), None)
    return mesh or init_device_mesh(devices.accelerator() or "cpu", (dist.get_world_size(),))


def _state(module: nn.Module) -> _State:
    state: _State = vars(module)[_STATE]
    return state


def _is_ddp(module: nn.Module) -> bool:
    return hasattr(type(module), "register_comm_hook")


def _refuse(what: str, remedy: str) -> NoReturn:
    raise ConfigError(f"Shoal's fully_shard cannot reproduce {what}. {remedy}.")
