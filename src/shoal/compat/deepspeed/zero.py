"""Builds a model without a copy on every rank, and gives access to sharded weights."""

from collections.abc import Iterable, Iterator
from contextlib import ContextDecorator, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shoal._utils.tensors import replace_data
from shoal._utils.torch_internals import own_parameters
from shoal.compat.deepspeed import comm
from shoal.compat.deepspeed._missing import explain_others
from shoal.compat.deepspeed.config.settings import GUIDE
from shoal.compat.driver import drivers_of
from shoal.errors import ConfigError

_MARK = "_is_only_on_rank_0"


class Init(ContextDecorator):
    """Parameters made inside it have values only on rank 0, until `initialize` shards them.

    The engine's config then decides where they are, so the arguments for that have no part here.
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
        is_part = data_parallel_group and data_parallel_group.size() != dist.get_world_size()
        if asked := [*(name for name in others if others[name]), *["mpu"] * bool(mpu or is_part)]:
            raise ConfigError(f"Shoal's zero.Init cannot do what {asked[0]} asks for. {GUIDE}")
        for parameter in module.parameters() if module else ():
            _leave_to_rank_0(parameter)

    def __enter__(self) -> "Init":
        self._exits.append(stack := ExitStack())
        if self._enabled and self._dtype:
            casting = register_module_parameter_registration_hook(partial(_cast, self._dtype))
            stack.callback(casting.remove)
        if self._enabled and dist.get_world_size() > 1:
            stack.enter_context(_keeping_generators_alike())
            hook = register_module_parameter_registration_hook(partial(_take_parameter, stack))
            stack.callback(hook.remove)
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
                    stack.push(
                        lambda failed, *_, meet=driver.synchronize: None if failed else meet()
                    )
            for parameter in self._parameters:
                if hasattr(parameter, _MARK) and not any(d.holds(parameter) for d in drivers):
                    stack.enter_context(_shown_by_rank_0(parameter))
            self._exits.append(stack.pop_all())

    def __exit__(self, *exception: Any) -> None:
        self._exits.pop().__exit__(*exception)


def register_external_parameter(module: nn.Module, parameter: Tensor) -> None:
    """There is nothing to do, as any module may use any weight."""


class _Absent(nn.Parameter):
    """While it is on the meta device, moving the model passes it by."""

    def to(self, *args: Any, **options: Any) -> Any:
        if not self.is_meta:
            return super().to(*args, **options)
        return super().to(torch.empty(0, dtype=self.dtype).to(*args, **options).dtype)

    def cuda(self, *args: Any, **options: Any) -> Any:
        return self if self.is_meta else super().cuda(*args, **options)

    def cpu(self, *args: Any, **options: Any) -> Any:
        return self if self.is_meta else super().cpu(*args, **options)


def _cast(dtype: torch.dtype, module: nn.Module, name: str, parameter: Any) -> None:
    if parameter is not None and parameter.is_floating_point() and not drivers_of([parameter]):
        parameter.data = parameter.data.to(dtype)


def _take_parameter(at_exit: ExitStack, module: nn.Module, name: str, parameter: Any) -> None:
    previous = own_parameters(module).get(name)
    if previous is not None and not hasattr(previous, _MARK):
        # It is being loaded, as by from_pretrained, which goes on to look at it.
        at_exit.callback(_leave_to_rank_0, parameter)
    else:
        _leave_to_rank_0(parameter)


def _leave_to_rank_0(parameter: Any) -> None:
    if parameter is None or parameter.is_meta or drivers_of([parameter]):
        return
    setattr(parameter, _MARK, True)
    if dist.get_rank() != 0:
        with suppress(RuntimeError):  # Something else refers to its values, so they must stay.
            replace_data(parameter, torch.empty_like(parameter, device="meta"))
            parameter.__class__ = _Absent if type(parameter) is nn.Parameter else type(parameter)


@contextmanager
def _shown_by_rank_0(parameter: nn.Parameter) -> Iterator[None]:
    was_absent = parameter.is_meta
    if dist.get_rank() == 0:
        values = parameter.detach().cpu().contiguous()
    else:
        values = torch.empty(parameter.shape, dtype=parameter.dtype, device="cpu")
    dist.broadcast(values, 0)
    if was_absent:
        replace_data(parameter, values)
    del values
    yield
    if was_absent:
        _leave_to_rank_0(parameter)


@contextmanager
def _keeping_generators_alike() -> Iterator[None]:
    """Only rank 0 draws the weights. Ranks that began with its random state also end with it."""

    def of_rank_0() -> Tensor:
        dist.broadcast(state := torch.get_rng_state(), 0)
        return state

    were_alike = torch.equal(of_rank_0(), torch.get_rng_state())
    yield
    state = of_rank_0()
    if were_alike:
        torch.set_rng_state(state)


explain_others(globals())
