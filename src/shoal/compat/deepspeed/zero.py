"""`zero.Init`, which builds a model on one rank, and `GatheredParameters`."""

from collections.abc import Iterable, Iterator
from contextlib import ContextDecorator, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook as on_registration

from shoal._utils.tensors import replace_data
from shoal._utils.torch_internals import own_parameters
from shoal.comm.control import bootstrap
from shoal.comm.control.channel import Channel
from shoal.compat.deepspeed import comm
from shoal.compat.deepspeed._meta import drop_values
from shoal.compat.deepspeed.config.settings import SEE_DOCS
from shoal.compat.driver import Driver, drivers_of
from shoal.errors import ConfigError
from shoal.system import devices

_ON_RANK_0 = "_is_only_on_rank_0"


class Init(ContextDecorator):
    """Parameters made inside it have values only on rank 0, until `initialize` shards them.

    The engine's config then decides their device, so the arguments for that are ignored.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        **others: Any,
    ) -> None:
        self._enabled, self._dtype, self._exits = enabled, dtype, list[ExitStack]()
        if not enabled:
            return
        comm.init_distributed()
        subgroup = data_parallel_group and data_parallel_group.size() != dist.get_world_size()
        if asked := [name for name, value in {**others, "mpu": mpu or subgroup}.items() if value]:
            raise ConfigError(f"Shoal's zero.Init does not support {asked[0]}. {SEE_DOCS}")
        for parameter in module.parameters() if module else ():
            _keep_on_rank_0(parameter)

    def __enter__(self) -> "Init":
        self._exits.append(stack := ExitStack())
        if self._enabled and self._dtype:
            stack.enter_context(on_registration(partial(_cast, self._dtype)))
        if self._enabled and dist.get_world_size() > 1:
            stack.enter_context(_sync_rng_state())
            stack.enter_context(on_registration(partial(_register, stack)))
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exits.pop().__exit__(*exception)


class GatheredParameters(ContextDecorator):
    """Inside it the parameters can be read. With `modifier_rank=0`, that rank's edits are kept."""

    def __init__(
        self,
        params: Tensor | Iterable[Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        if enabled and modifier_rank not in (None, 0):
            raise ConfigError("Only rank 0's edits can be kept. Use modifier_rank=0.")
        listed = [params] if isinstance(params, Tensor) else params or ()
        self._parameters: list[Any] = list(dict.fromkeys(listed)) if enabled else []
        self._writes, self._is_in_forward = modifier_rank is not None, fwd_module is not None
        self._exits: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as stack:
            for driver in (drivers := drivers_of(self._parameters)):
                if self._writes:
                    stack.enter_context(driver.editing())
                elif self._is_in_forward or driver.is_gathered:
                    continue
                elif driver.has_slices:
                    stack.enter_context(driver.engine.gathered())
                else:  # A weight is fetched when it is read.
                    stack.enter_context(_synchronize_after(driver))
            for parameter in self._parameters:
                if hasattr(parameter, _ON_RANK_0) and not any(d.holds(parameter) for d in drivers):
                    stack.enter_context(_broadcast_from_rank_0(parameter))
            self._exits.append(stack.pop_all())

    def __exit__(self, *exception: Any) -> None:
        self._exits.pop().__exit__(*exception)


def register_external_parameter(module: nn.Module, parameter: Tensor) -> None:
    """Does nothing, as any module may use any weight."""


def _cast(dtype: torch.dtype, module: nn.Module, name: str, parameter: Any) -> None:
    if parameter is not None and parameter.is_floating_point() and not drivers_of([parameter]):
        parameter.data = parameter.data.to(dtype)


def _register(at_exit: ExitStack, module: nn.Module, name: str, parameter: Any) -> None:
    previous = own_parameters(module).get(name)
    if previous is not None and not hasattr(previous, _ON_RANK_0):
        # It is being loaded, as by from_pretrained, which reads it afterwards.
        at_exit.callback(_keep_on_rank_0, parameter)
    else:
        _keep_on_rank_0(parameter)


def _keep_on_rank_0(parameter: Any) -> None:
    if parameter is None or parameter.is_meta or drivers_of([parameter]):
        return
    setattr(parameter, _ON_RANK_0, True)
    if dist.get_rank() != 0:
        drop_values(parameter)


@contextmanager
def _synchronize_after(driver: Driver) -> Iterator[None]:
    yield
    driver.synchronize()


@contextmanager
def _broadcast_from_rank_0(parameter: nn.Parameter) -> Iterator[None]:
    was_meta = parameter.is_meta
    values = _from_rank_0(parameter.detach(), "zero.GatheredParameters()")
    if was_meta:
        replace_data(parameter, values)
    del values
    yield
    if was_meta:
        _keep_on_rank_0(parameter)


@contextmanager
def _sync_rng_state() -> Iterator[None]:
    """Only rank 0 draws the weights. Ranks that began with its RNG state also end with it."""

    def states() -> dict[str, Tensor]:
        return {each.device.type: each.get_state() for each in devices.generators()}

    theirs = _from_rank_0(ours := states(), "zero.Init()")
    differed = {kind for kind in ours.keys() & theirs if not torch.equal(ours[kind], theirs[kind])}
    yield
    theirs = _from_rank_0(states(), "the end of zero.Init()")
    for generator in devices.generators():
        if (kind := generator.device.type) in theirs.keys() - differed:
            generator.set_state(theirs[kind])


def _from_rank_0(value: Any, call: str) -> Any:
    """Its tensors come back on the CPU, which the default group may not serve, as with NCCL."""
    channel = Channel(bootstrap.join(comm.timeout_seconds()), comm.timeout_seconds())
    with channel.collective(call):
        return channel.broadcast(value)
