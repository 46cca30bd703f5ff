"""`DistributedDataParallel`, whose model gets an engine at its first pass with gradients."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal._utils.torch_internals import DDP_IGNORED, foreach_copy_
from shoal.comm.control import bootstrap
from shoal.comm.control.channel import Channel
from shoal.compat.torch._driver import ScriptDriver, complete, find_optimizers, find_shardable
from shoal.config import Config
from shoal.data.batches import to_device
from shoal.errors import ConfigError
from shoal.job import job

# These tune torch's buckets and its search for unused parameters. Shoal needs neither.
_HINTS = {
    *("bucket_cap_mb", "bucket_cap_mb_list", "check_reduction", "gradient_as_bucket_view"),
    *("static_graph", "skip_all_reduce_unused_params", "batched_grad_copy"),
}
_BROADCAST_BYTES = 64 << 20


class _Wrappers(weakref.WeakValueDictionary[int, "DistributedDataParallel"]):
    """By `id`, oldest first."""


class _Started(dict[ScriptDriver, list[weakref.ref["DistributedDataParallel"]]]):
    """With their wrappers. A driver outlives those, as the script may still use its optimizers."""


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Torch's class, with the same arguments. Gradients and optimizer state are sharded.

    Args:
        config: Replaces the default `Config`, which has stage 1.

    Raises:
        ConfigError: An argument asks for something that Shoal cannot reproduce.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: Any = None,
        find_unused_parameters: bool = False,
        *,
        forward_sync_buffers: bool | None = None,
        config: Config | None = None,
        **options: Any,
    ) -> None:
        nn.Module.__init__(self)
        _check_arguments(module, process_group, options)
        _replace_earlier_wrappers(module)
        if not dist.is_initialized():
            bootstrap.join((config or Config()).timeout)
        self.module, self.device_ids, self.output_device = module, device_ids, output_device
        self.device = next(module.parameters()).device
        self.device_type, self.dim = self.device.type, dim
        self.process_group: Any = dist.group.WORLD
        self.find_unused_parameters = find_unused_parameters
        self.static_graph = bool(options.get("static_graph"))
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        has_buffers = broadcast_buffers is not False
        self._syncs_buffers = has_buffers if forward_sync_buffers is None else forward_sync_buffers
        self._config = config
        self._driver: ScriptDriver | None = None
        self.broadcast_buffers, self.parameters_to_ignore = has_buffers, set()
        # Whether the forward pass since the last backward one, if any, was outside `no_sync`.
        self._was_synced: bool | None = None
        timeout = complete(config, self.device).timeout
        # From here on, a rank that starts the engine alone is found.
        bootstrap.connect_rpc(control := bootstrap.join(timeout), timeout)
        if init_sync:
            _require_same_shapes(module, Channel(control, timeout))
            _broadcast([*module.parameters(), *(module.buffers() if has_buffers else ())])
        job.state(_Wrappers)[id(self)] = self

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or self.require_forward_param_sync:
            self._before_forward()
        if self.device_ids:
            inputs, kwargs = to_device((inputs, kwargs), self.device)
        return self.module(*inputs, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def register_comm_hook(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "Shoal cannot run a communication hook, as it has none of DDP's buckets. Remove "
            "register_comm_hook(). To send gradients in bf16, use Config(reduce_dtype='bf16')."
        )

    _register_builtin_comm_hook = _register_buffer_comm_hook = register_comm_hook

    def join(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "Shoal cannot reproduce join(). Give every rank as many batches, or use a "
            "shoal.Engine, whose ranks may make different numbers of backward calls."
        )

    join_hook = join

    # Lightning calls these.

    @property
    def reducer(self) -> Any:  # type: ignore[override]
        return SimpleNamespace(_rebuild_buckets=lambda: None, prepare_for_backward=lambda _: None)

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets an engine of its own, if it is ever trained."""
        return vars(self) | {"_driver": None, "process_group": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state | {"process_group": dist.group.WORLD})
        job.state(_Wrappers)[id(self)] = self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self) -> None:
        if trains := torch.is_grad_enabled():
            self._was_synced = self.require_backward_grad_sync
        if trains and id(self) not in job.state(_Wrappers):
            _refuse("a second wrapper around the same parameters", "Use only the latest")
        if trains and not self._driver:
            _start(self)
        if self._syncs_buffers and self.require_forward_param_sync:
            _broadcast(self.module.buffers())
        self.require_forward_param_sync = trains and self.require_backward_grad_sync


def release(wrapper: object) -> None:
    """Leaves an ordinary model, and rank 0's optimizers with their state. All ranks call it."""
    if isinstance(wrapper, DistributedDataParallel) and wrapper._driver:
        _close(wrapper._driver, on_all_ranks=False)


def _close(driver: ScriptDriver, on_all_ranks: bool) -> None:
    for wrapper in _alive(job.state(_Started).pop(driver)):
        wrapper._driver = None
    driver.close_with_state(on_all_ranks)


def _start(first: DistributedDataParallel) -> None:
    if (started := job.state(_Started)) or len(job.state(_Wrappers)) > 1:
        gc.collect()  # So that all ranks find the same wrappers gone.
    for driver, references in list(started.items()):
        if (ours := list(filter(driver.holds, first.parameters()))) or not _alive(references):
            gradients = driver.copy_gradients(ours)
            _close(driver, on_all_ranks=True)
            for parameter, gradient in gradients.items():
                parameter.grad = gradient.to(parameter)
    waiting = [w for w in job.state(_Wrappers).values() if w is not first and not w._driver]
    modules, optimizers = find_optimizers([each.module for each in (first, *waiting)])
    wrappers = [each for each in (first, *waiting) if each.module in modules]
    config = complete(first._config, first.device, **_default_settings(first.device))
    driver = ScriptDriver(modules, find_shardable(optimizers, modules), config)
    started[driver] = list(map(weakref.ref, wrappers))
    driver.sync_after_backward(partial(_find_pass, started[driver]))
    for wrapper in wrappers:
        wrapper._driver = driver


def _default_settings(device: torch.device) -> dict[str, Any]:
    """As under DDP, every rank has all weights, and gradients cross hosts once a step."""
    hosts = bootstrap.join(complete(None, device).timeout).host.hosts
    if len(hosts) == 1:
        return {"stage": 1}
    width = len(hosts[0])
    are_even = hosts == [list(range(at * width, (at + 1) * width)) for at in range(len(hosts))]
    shares = device.type == "cpu" and are_even and width > 1
    return {"stage": 1, "reproducible": False, "replicas": len(hosts) if shares else 1}


def _alive(references: list[weakref.ref[DistributedDataParallel]]) -> list[DistributedDataParallel]:
    return [wrapper for each in references if (wrapper := each())]


def _find_pass(references: list[weakref.ref[DistributedDataParallel]]) -> bool | None:
    called = [each for each in _alive(references) if each._was_synced is not None]
    syncs = all(each._was_synced for each in called) if called else None
    for each in called:
        each._was_synced = None
    return syncs


def _broadcast(tensors: Iterable[Tensor]) -> None:
    """From rank 0, in a few calls."""
    batches: dict[object, list[list[Tensor]]] = {}
    sizes: dict[object, int] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        if sizes.get(kind, _BROADCAST_BYTES) + tensor.nbytes > _BROADCAST_BYTES:
            batches.setdefault(kind, []).append([])
            sizes[kind] = 0
        batches.setdefault(kind, [[]])[-1].append(tensor.data)
        sizes[kind] = sizes.get(kind, 0) + tensor.nbytes
    for batch in (batch for each in batches.values() for batch in each):
        dist.broadcast(flat := torch.cat([each.flatten() for each in batch]), 0)
        if dist.get_rank():
            parts = flat.split([each.numel() for each in batch])
            foreach_copy_(batch, [p.view(each.shape) for p, each in zip(parts, batch, strict=True)])


def _require_same_shapes(module: nn.Module, channel: Channel) -> None:
    tensors = [*module.named_parameters(), *module.named_buffers()]
    facts = {repr(name): f"{each.dtype} of shape {tuple(each.shape)}" for name, each in tensors}
    with channel.collective("DistributedDataParallel()"):
        channel.require_same(facts, "models", "Build the same model on every rank.")


def _check_arguments(module: nn.Module, group: Any, options: dict[str, Any]) -> None:
    for name in (name for name in options.keys() - _HINTS if options[name] is not None):
        _refuse(f"the argument {name}", "Leave it out")
    if group is not None and dist.get_world_size(group) != dist.get_world_size():
        _refuse("a process_group of only some ranks", "Train on all of them")
    if getattr(module, DDP_IGNORED, None):
        _refuse("parameters that DDP is told to ignore", "Keep them in a module of their own")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise ConfigError("This model has no parameter to train. Call it without a wrapper.")
    kinds = map(type, module.modules())
    if any(hasattr(k, "reshard") or issubclass(k, DistributedDataParallel) for k in kinds):
        _refuse("a second wrapper around the same parameters", "Wrap them once")


def _replace_earlier_wrappers(module: nn.Module) -> None:
    """In `model = DDP(model.module)`, the earlier one is still alive. It may train no more."""
    ours, wrappers = set(map(id, module.parameters())), job.state(_Wrappers)
    for key, wrapper in list(wrappers.items()):
        if not ours.isdisjoint(map(id, wrapper.parameters())):
            del wrappers[key]


def _refuse(what: str, remedy: str) -> NoReturn:
    raise ConfigError(f"Shoal's DistributedDataParallel cannot reproduce {what}. {remedy}.")
