"""Records the operators of a function once, to replay them without the Python around them.

On a GPU that is a CUDA graph. On the CPU, each run of Shoal's kernels becomes one native call, and
torch's operators are called one by one. Either way a replay reads and writes the tensors that the
recorded call did, so the caller puts new inputs into the old ones. Parameters must not change.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal import _native
from shoal._utils.dispatch import DecomposingMode
from shoal._utils.torch_internals import (
    is_mutating,
    storage_address,
    tree_leaves,
    without_torch_functions,
)
from shoal.kernels import cpu, ops

T = TypeVar("T")
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_aten = torch.ops.aten


class Graph(Generic[T]):
    """Calls `function`, whose `result` each replay then refills. It may call it more than once."""

    def __init__(self, function: Callable[[], T], device: torch.device) -> None:
        watcher, recorder = _HostReads(), _Recorder(records=device.type == "cpu")
        with watcher, recorder:
            self.result = function()
        # Python may have branched on a value that it read, which a replay would not do again.
        self.obstacle = watcher.found or recorder.obstacle
        if device.type not in ("cpu", "cuda"):
            self.obstacle = f"{device.type}, which has no graphs"
        self._steps, self._tensors = recorder.steps, recorder.tensors
        if device.type == "cuda" and not self.obstacle:
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as NCCL's watchdog, go on using the GPU.
            with (
                torch.cuda.device(device),
                torch.cuda.graph(graph, capture_error_mode="thread_local"),
            ):
                self.result = function()
            self._steps = [graph.replay]
            graph.replay()

    def replay(self) -> None:
        assert not self.obstacle
        with torch.autocast("cpu", enabled=False):  # Its casts are among the steps.
            for step in self._steps:
                step()


class _HostReads(TorchFunctionMode):
    """Sees the reads that bypass the dispatcher."""

    found: str | None = None

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _HOST_READS:
            self.found = function.__name__
        return function(*args, **kwargs or {})


class _Recorder(DecomposingMode):
    def __init__(self, records: bool) -> None:
        super().__init__()
        self.steps: list[Callable[[], Any]] = []
        self.tensors: list[Any] = []  # Native calls know only their addresses.
        self.obstacle: str | None = None
        self._records, self._native = records, _native.Graph()

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with without_torch_functions():
            if op.is_view and op is not _aten.lift_fresh.default:
                return op(*args, **kwargs)
            if _depends_on_values(op, args):
                self.obstacle = str(op)
            if not self._records:
                return op(*args, **kwargs)
            self.tensors.append(args)
            self.tensors.append(result := self._record(op, args, kwargs))
        return result

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is _aten._to_copy.default and isinstance(args[0], nn.Parameter):  # Autocast's.
            return op(*args, **kwargs)
        if op is _aten.add.Tensor and not kwargs and _are_alike(*args):
            total = torch.empty_like(args[0])
            self._run_native(partial(cpu.add, *(each.view(1, -1) for each in (total, *args))))
            return total
        if op.namespace == "shoal" and ops.takes_as_they_are(op, args):
            result, is_recorded = self._run_native(partial(op, *args))
            if is_recorded:
                return result
        else:
            result = op(*args, **kwargs)
        if op is _aten.lift_fresh.default:  # A constant from Python, which may be edited later.
            self._add_step(partial(result.copy_, result.clone()))
        elif is_mutating(op) or not _is_alias(result, args):
            self._add_step(partial(_refill, op, args, kwargs, result))
        return result

    def _run_native(self, call: Callable[[], Any]) -> tuple[Any, bool]:
        before = len(self._native)
        self._native.record(True)
        try:
            result = call()
        finally:
            self._native.record(False)
        if not before and len(self._native):
            self.steps.append(self._native.replay)
        return result, len(self._native) > before

    def _add_step(self, step: Callable[[], Any]) -> None:
        self.steps.append(step)
        self._native = _native.Graph()


def _depends_on_values(op: Any, args: Any) -> bool:
    if op is _aten.index.Tensor:  # Its shape does only if it selects by a mask.
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in args[1])
    return not _DATA_DEPENDENT.isdisjoint(op.tags)


def _are_alike(x: Tensor, y: Any) -> bool:
    return (
        isinstance(y, Tensor)
        and (x.shape, x.dtype) == (y.shape, y.dtype)
        and x.dtype in ops.DTYPES
        and x.is_contiguous()
        and y.is_contiguous()
    )


def _is_alias(result: Any, args: Any) -> bool:
    if not isinstance(result, Tensor):
        return False
    inputs = (each for each in tree_leaves(args) if isinstance(each, Tensor))
    return storage_address(result) in map(storage_address, inputs)


def _refill(op: Any, args: Any, kwargs: dict[str, Any], recorded: Any) -> None:
    fresh = op(*args, **kwargs)
    for old, new in zip(*map(ops.as_tuple, (recorded, fresh)), strict=True):
        if old is not new:
            old.copy_(new)
