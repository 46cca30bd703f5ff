"""Every private name of torch that Shoal uses, except the methods that its subclasses override.

tests/_utils/test_torch_internals.py checks each name, and that no other module uses any. So a torch
release that changes one fails that test, and only this file needs a fix.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C import _distributed_c10d as c10d
from torch._C._profiler import _RecordFunctionFast as RecordFunction
from torch._dynamo import config as _dynamo_config
from torch._dynamo import lookup_backend as find_backend
from torch._dynamo.comptime import comptime
from torch._dynamo.utils import (
    _disable_side_effect_safety_checks_for_current_subtracer as allowing_side_effects,
)
from torch._functorch import config as _autograd_config
from torch._guards import CompileContext
from torch._inductor import config as _inductor_config
from torch._library.effects import EffectType
from torch._ops import OpOverload
from torch.fx.experimental import _config as _shape_config
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["BatchNorm", "NormBase", "OpOverload", "RecordFunction", "TorchDispatchMode", "c10d"]
__all__ += [
    "allowing_side_effects",
    "comptime",
    "find_backend",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Tensors
version: Callable[[Tensor], int] = attrgetter("_version")  # In-place operations increment it.
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
has_storage: Callable[[Tensor], bool] = _C._has_storage
storage_address: Callable[[Tensor], int] = _C._storage_address
uncoalesced_indices, uncoalesced_values = Tensor._indices, Tensor._values
make_wrapper_subclass = Tensor._make_wrapper_subclass
disabled_torch_function: Any = _C._disabled_torch_function_impl
without_subclasses = _C.DisableTorchFunctionSubclass
without_torch_functions = _C.DisableTorchFunction
is_batched: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor
foreach_copy_, foreach_mul_ = torch._foreach_copy_, torch._foreach_mul_
UNSCALE_GRADIENTS = torch._amp_foreach_non_finite_check_and_unscale_  # What a GradScaler runs.
SHALLOW_COPY_CHECK = "_has_compatible_shallow_copy_type"  # Assigning to `.data` calls it.
# It is false between the CPU and a PrivateUse1 device.
can_assign_data: Callable[[Tensor, Tensor], bool] = torch._has_compatible_shallow_copy_type

# Modules and optimizers
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
non_persistent_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
STATE_DICT_HOOKS = (
    *("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks"),
    *("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks"),
)
UNSCALES_ITSELF = "_step_supports_amp_scaling"  # If so, a GradScaler leaves that to `step`.
TRACKED_STEP = "_wrapped_by_lr_sched"  # Schedulers want it on `step`, and wrap one that lacks it.
SAVE_TO_STATE_DICT = "_save_to_state_dict"  # The method by which a module adds its own tensors.
ASSIGNS = "assign_to_params_buffers"  # The key of `assign=True` in a load hook's metadata.
DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"
STEPPED_FLAG = "_opt_called"  # Schedulers warn unless `optimizer.step` has set it.
COMPILED_CHILD, CHECKPOINTED_CHILD = "_orig_mod", "_checkpoint_wrapped_module"  # Of wrappers.
COMPILED_CALL = "_compiled_call_impl"  # If a module has it, calling the module calls that.
CALL_WITH_HOOKS = "_call_impl"  # The method that it calls otherwise.
dynamo_settings: Callable[[dict[str, Any]], Any] = _dynamo_config.patch
shape_settings: Callable[[dict[str, Any]], Any] = _shape_config.patch  # type: ignore[attr-defined]
aot_autograd_settings: Callable[[dict[str, Any]], Any] = _autograd_config.patch
inductor_settings: Callable[[dict[str, Any]], Any] = _inductor_config.patch

# Autograd
EMBEDDING_NODE = "EmbeddingBackward0"
gradient_hooks: Callable[[Tensor], Any] = attrgetter("_backward_hooks")
post_accumulate_hooks: Callable[[Tensor], Any] = attrgetter("_post_accumulate_grad_hooks")
gradient_metadata: Callable[[Any], Any] = attrgetter("_input_metadata")  # Of a node's input.
saved_hooks_are_enabled: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled
top_saved_hooks = _C._autograd._top_saved_tensors_default_hooks
push_saved_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks = _C._autograd._pop_saved_tensors_default_hooks
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr  # Nodes are numbered.
sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")
will_execute: Callable[[Any], bool] = _C._will_engine_execute_node  # In this backward call.

# Operators
ORDERED_EFFECT = EffectType.ORDERED  # Compilers neither drop, repeat nor reorder such operators.
is_mutating: Callable[[OpOverload], bool] = attrgetter("_schema.is_mutable")
schema_arguments: Callable[[OpOverload], list[Any]] = attrgetter("_schema.arguments")
without_dispatch_modes: Callable[[], Any] = _disable_current_modes  # New ones may begin in it.
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
GROUPED_MM = torch.ops.aten._grouped_mm
PROFILER_FLAG = "_is_profiler_enabled"  # A global of torch.autograd.profiler.


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What calling a module does if it has no `COMPILED_CALL`."""
    return module._call_impl(*args, **kwargs)


def step_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[dict[int, Any]], ...]:
    """The tables of the hooks before its step, and of those after, in the order that they run."""
    shared = sys.modules[torch.optim.Optimizer.__module__]
    return (
        [shared._global_optimizer_pre_hooks, optimizer._optimizer_step_pre_hooks],
        [optimizer._optimizer_step_post_hooks, shared._global_optimizer_post_hooks],
    )


def intercept_backward(intercept: Callable[..., Any]) -> None:
    """Runs `intercept(run, roots, gradients, inputs)` for each call of autograd's `backward`.

    `run(gradients)` makes the call. Unlike a wrapper of the public function, it is also seen by
    code that has imported that function already.
    """
    autograd: Any = torch.autograd
    run_engine = autograd._engine_run_backward

    def run_backward(roots: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad"):
            return run_engine(roots, gradients, *args, **kwargs)
        _retain_graph, _create_graph, inputs = args
        return intercept(
            lambda given: run_engine(roots, given, *args, **kwargs), roots, gradients, inputs
        )

    autograd._engine_run_backward = run_backward


def intercept_clipping(function: Any, intercept: Callable[..., Any]) -> None:
    """Makes `clip_grad_norm_` or its like call `intercept(original, *args, **kwargs)`.

    Scripts import these by name, so this replaces the function that their `no_grad` wraps.
    """
    (cell,) = function.__closure__
    cell.cell_contents = partial(intercept, cell.cell_contents)


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable` for a function that Dynamo never inlines, and free to call."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP  # For its own frame, and for those that it calls.
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_dynamo_at_work() -> bool:
    """Whether the caller is the compiler itself, and not code that it traces or has compiled."""
    return CompileContext.try_get() is not None


def is_profiling() -> bool:
    return bool(getattr(torch.autograd.profiler, PROFILER_FLAG))


def is_dispatch_observed() -> bool:
    """Whether a dispatch mode or a profiler must see each operator."""
    return bool(_C._len_torch_dispatch_stack()) or is_profiling()


def is_transforming() -> bool:
    """Whether vmap, forward-mode autograd or an export is running, which need torch's operators."""
    return (
        _C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.compiler.is_exporting()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    )


def module_hooks(module: nn.Module) -> list[Any]:
    """The hooks that a call of the module runs, with those that are registered for all modules."""
    shared = torch.nn.modules.module
    return [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
        *shared._global_forward_pre_hooks.values(),
        *shared._global_forward_hooks.values(),
        *shared._global_backward_pre_hooks.values(),
        *shared._global_backward_hooks.values(),
    ]


@contextmanager
def outside_modes() -> Iterator[None]:
    """Hides the block from the user's dispatch modes, transforms and grad mode."""
    with _C._InferenceMode(False), _C._DisableTorchDispatch(), _C._DisableFuncTorch():
        _C._set_grad_enabled(False)  # Leaving the first of these restores it.
        yield


def has_plain_values(tensor: Tensor) -> bool:
    """Whether its values are in its storage as they are, and not implied by a flag."""
    return has_storage(tensor) and not tensor.is_neg() and not tensor._is_zerotensor()


def has_other_references(tensor: Tensor) -> bool:
    """Whether any other tensor uses its storage."""
    # Two references always exist: the tensor's, and that of the storage's Python object.
    return bool(_C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)


def swap_keeping_hooks(parameter: nn.Parameter, replacement: nn.Parameter) -> None:
    hooks = parameter._backward_hooks
    torch.utils.swap_tensors(parameter, replacement)
    if hooks:
        parameter._backward_hooks = hooks


def drop_weak_references(rnn: nn.RNNBase) -> None:
    """An RNN has weak references to its weights, which keep torch from swapping them."""
    held: list[Any] = [lambda weight=weight: weight for weight in rnn._flat_weights]
    rnn._flat_weight_refs = held


def in_backward() -> bool:
    """Whether this thread is running an autograd graph."""
    return bool(_C._current_graph_task_id() != -1)


def is_checkpointing() -> bool:
    """Whether activation checkpointing, of either kind, gets what is saved for backward now."""
    _, unpack = top_saved_hooks(True) or (None, None)
    return in_backward() or getattr(unpack, "__module__", None) == "torch.utils.checkpoint"


def saved(node: Any, name: str, *default: Any) -> Any:
    """What an autograd node has saved for backward, by the name of the operator's argument."""
    return getattr(node, f"_saved_{name}", *default)


def saved_packed(node: Any, name: str) -> Any:
    """The saved value before any unpack hook has run, or None."""
    return getattr(node, f"_raw_saved_{name}", None)


def custom_function(node: Any) -> type | None:
    """The `autograd.Function` that made the node, if one did."""
    return getattr(node, "_forward_cls", None)


def wait_if_async(tensor: Tensor) -> Tensor:
    """Waits for the result of a functional collective. Other tensors are returned as they are."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    is_async = module and isinstance(tensor, module.AsyncCollectiveTensor)
    return tensor.trigger_wait() if is_async else tensor  # type: ignore[attr-defined]


def register_backend(group: dist.ProcessGroup, device: str, kind: Any, backend: Any) -> None:
    """The CPU's backend also becomes the group's default."""
    group._register_backend(torch.device(device), kind, backend)
    if device == "cpu":
        group._set_default_backend(kind)


def backend_plugin(name: str) -> tuple[Callable[..., Any], bool]:
    """The function that a backend was registered with, and whether it has the extended API."""
    plugin = dist.Backend._plugins[name.upper()]
    return plugin.creator_fn, plugin.extended_api


def enclosing_message_batch() -> list[Any] | None:
    """The operations of the `batch_isend_irecv` that is sending or receiving through the caller."""
    frame: Any = sys._getframe(1)
    for _ in range(6):  # The group's methods, torch's `isend`, and what decorates it.
        if frame and frame.f_code.co_name == "batch_isend_irecv":
            return frame.f_locals.get("p2p_op_list")  # type: ignore[no-any-return]
        frame = frame and frame.f_back
    return None


def is_saving_state_dict() -> bool:
    """Whether the caller, a `__torch_function__`, is reading a parameter for `state_dict()`."""
    frame: Any = sys._getframe(2)
    names = (each.f_code.co_name for each in (frame, frame.f_back) if each)  # One may decorate it.
    return SAVE_TO_STATE_DICT in names


def before_c10d_operators(callback: Callable[[bool], None]) -> object:
    """Runs it before each call to a backend of C++, such as NCCL, while the result lives.

    Its argument says whether the call is a send or a receive.
    """
    library = torch.library.Library("c10d", "IMPL")
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

    def kernel(operator: Any, is_message: bool, keys: Any, *args: Any, **kwargs: Any) -> Any:
        callback(is_message)
        return operator.redispatch(keys & below, *args, **kwargs)

    for namespace, _, name in (each.partition("::") for each in _C._dispatch_get_all_op_names()):
        if namespace == "c10d":
            run = partial(
                kernel, getattr(torch.ops.c10d, name).default, name[:4] in ("send", "recv")
            )
            library.impl(name, run, "BackendSelect", with_keyset=True)
    return library


def set_backend_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def group_timeout(group: Any, device: torch.device) -> float:
    """In seconds, for a group of Gloo, NCCL or their like."""
    kinds = [each.type for each in group._device_types]
    options = getattr(
        group._get_backend(torch.device(device.type if device.type in kinds else kinds[0])),
        "options",
        None,
    )
    return float(getattr(options, "_timeout", dist.default_pg_timeout).total_seconds())


def loopback_gloo_options(timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout, options._threads = timeout, 2
    return options


def register_group(name: Any, group: dist.ProcessGroup) -> str:
    """Lets torch's C++ find the group by this name, for as long as it lives."""
    c10d._unregister_process_group(name)
    c10d._register_process_group(name, group)
    return str(name)


def forget_group_names() -> None:
    """Torch numbers its groups, and counts one whose creation has failed too."""
    dist.distributed_c10d._world.group_count = 0


def cuda_symmetric_memory() -> Any:
    from torch.distributed import _symmetric_memory

    return _symmetric_memory
