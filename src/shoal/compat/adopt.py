"""`shoal run --adopt`: puts Shoal's classes where a script will look for those of other libraries.

Apart from torch, it changes a library only once the script imports it.
"""

import atexit
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from shoal._utils.logs import log
from shoal.comm.backend.process_group import NAME, Group
from shoal.compat import own_ranks
from shoal.compat.torch import DistributedDataParallel
from shoal.compat.torch._ddp import release
from shoal.errors import ConfigError
from shoal.job import job

_GLOO = "the Gloo backend"
_PLUGINS = (
    *("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin"),
    "parallelism_config",
)


class _Adopted(set[str]):
    """What has been reported."""


def install() -> None:
    own_ranks.leave_launcher()
    _patch_all()
    atexit.register(_report_if_unused, os.getpid())


def _patch_all() -> None:
    _patch_ddp()
    _patch_backend()
    own_ranks.install_in_spawned(_patch_all)
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])
    sys.meta_path[:0] = [_DeepSpeedFinder(), _PatchingFinder()]


def _report(what: str) -> None:
    if what not in (adopted := job.state(_Adopted)):
        adopted.add(what)
        if not (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))):
            log.warning("shoal: --adopt has taken over %s.", what)


def _report_if_unused(pid: int) -> None:
    is_first = os.getpid() == pid and os.environ.get("RANK", "0") == "0"
    is_unused = job.state(_Adopted) <= {_GLOO} and not own_ranks.has_own_ranks()
    if is_first and is_unused and not hasattr(sys, "last_value"):
        log.warning(
            "shoal: --adopt found no DDP, fully_shard, DeepSpeed, Trainer or Accelerator to take "
            "over."
        )


def _reporting(what: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        _report(what)
        return function(*args, **kwargs)

    return call


def _patch_ddp() -> None:
    ours: Any = DistributedDataParallel
    ours.__init__ = _reporting("DistributedDataParallel", ours.__init__)
    for module in (torch.nn.parallel, torch.nn.parallel.distributed):
        vars(module)["DistributedDataParallel"] = ours


def _patch_backend() -> None:
    def on_shoal(create: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(create)
        def creating(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(create).bind(*args, **kwargs)
            backend, timeout = map(call.arguments.get, ("backend", "timeout"))
            if not dist.is_initialized() and "store" in call.signature.parameters:
                own_ranks.add_store(call.arguments)
            is_default = not (backend or dist.is_initialized() or torch.accelerator.is_available())
            if not (is_default or "gloo" in str(backend).lower()) or kwargs.get("pg_options"):
                return create(**call.arguments)
            # Given a copy of Gloo's default, the backend does not use its own.
            call.arguments.update(backend=NAME, timeout=timeout or dist.default_pg_timeout * 1)
            group = create(**call.arguments)
            _report(_GLOO)
            return group

        return creating

    def monitored_barrier(group: Any = None, *args: Any, **kwargs: Any) -> None:
        if isinstance(ours := group or dist.group.WORLD, Group):
            ours.monitored_barrier(*args, **kwargs)
        else:
            stock_barrier(group, *args, **kwargs)

    stock_barrier = dist.monitored_barrier
    creators = {name: on_shoal(getattr(dist, name)) for name in ("init_process_group", "new_group")}
    for module in (dist, dist.distributed_c10d):
        vars(module).update(creators, monitored_barrier=monitored_barrier)


def _patch_fsdp(fsdp: Any) -> None:
    def call_ours(name: str, *args: Any, **kwargs: Any) -> Any:
        _report("fully_shard")
        return getattr(importlib.import_module("shoal.compat.torch._fsdp"), name)(*args, **kwargs)

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "--adopt cannot reproduce FullyShardedDataParallel, the first FSDP. Use fully_shard, "
            "or run the script without --adopt."
        )

    for name in ("fully_shard", "register_fsdp_forward_method"):
        setattr(fsdp, name, functools.partial(call_ours, name))
    if first := getattr(fsdp, "FullyShardedDataParallel", None):
        first.__init__ = refuse


def _patch_accelerate(module: Any) -> None:
    def ours(options: dict[str, Any]) -> type:
        from shoal.compat.hf._accelerator import Accelerator
        from shoal.compat.hf._ddp_accelerator import DdpAccelerator

        plugins = (f"ACCELERATE_USE_{name}" for name in ("DEEPSPEED", "FSDP", "MEGATRON_LM"))
        has_plugin = any(os.environ.get(name, "").lower() == "true" for name in plugins)
        return Accelerator if has_plugin or any(map(options.get, _PLUGINS)) else DdpAccelerator

    _redirect(module.Accelerator, ours, "the Accelerator", goes_last=True)


def _patch_trainer(module: Any) -> None:
    def ours(_: object) -> type:
        from shoal.compat.hf import TrainerMixin

        job.state(_Adopted).add("the Accelerator")  # The Trainer's own is not worth a line.
        return TrainerMixin

    _redirect(module.Trainer, ours, "the Trainer", goes_last=False)


def _patch_arguments(module: Any) -> None:
    stock = module.TrainingArguments.__post_init__

    @functools.wraps(stock)
    def post_init(arguments: Any) -> None:
        from shoal.compat.hf._arguments import finish_arguments

        finish_arguments(arguments, stock)

    module.TrainingArguments.__post_init__ = post_init


def _patch_lightning(module: Any) -> None:
    stock = module.DDPStrategy.teardown

    @functools.wraps(stock)
    def teardown(strategy: Any) -> None:
        release(strategy.model)
        stock(strategy)

    module.DDPStrategy.teardown = teardown


def _redirect(stock: Any, find_ours: Callable[[Any], type], what: str, goes_last: bool) -> None:
    """Makes an instance of `stock`, or of a subclass, one of Shoal's class too.

    `find_ours` gets the constructor's keyword arguments. If that class `goes_last`, a subclass
    overrides its methods. Otherwise it overrides the subclass's.
    """

    @functools.cache
    def combine(kind: Any, ours: Any) -> Any:
        if issubclass(ours, kind):
            return ours
        bases = (kind, ours) if goes_last else (ours, kind)
        return type(kind.__name__, bases, {"__module__": kind.__module__})

    def new(kind: Any, *_: Any, **options: Any) -> Any:
        ours: Any = find_ours(options)
        _report(what)
        return object.__new__(kind if issubclass(kind, ours) else combine(kind, ours))

    stock.__new__ = staticmethod(new)


_PATCHES: dict[str, Callable[[Any], None]] = {
    "torch.distributed.fsdp": _patch_fsdp,
    "torch.distributed._composable.fsdp": _patch_fsdp,
    "accelerate.accelerator": _patch_accelerate,
    "transformers.trainer": _patch_trainer,
    "transformers.training_args": _patch_arguments,
    "lightning.pytorch.strategies.ddp": _patch_lightning,
    "pytorch_lightning.strategies.ddp": _patch_lightning,
}


class _PatchingFinder(MetaPathFinder):
    def find_spec(self, fullname: str, *args: Any, **kwargs: Any) -> ModuleSpec | None:
        if fullname not in _PATCHES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(
            filter(None, (each.find_spec(fullname, *args, **kwargs) for each in others)), None
        )
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _PATCHES[fullname](module)

            vars(loader)["exec_module"] = exec_module
        return spec


class _DeepSpeedFinder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        is_ours = fullname.partition(".")[0] == "deepspeed"
        return importlib.util.spec_from_loader(fullname, self) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        """The import then returns what this has put in its place."""
        ours: Any = importlib.import_module(f"shoal.compat.{module.__name__}")
        sys.modules[module.__name__] = ours
        if module.__name__ == "deepspeed":
            ours.initialize = _reporting("DeepSpeed", ours.initialize)
