"""Compiles a block's forward, and runs its graphs with or without recomputation.

Recomputation reruns a graph, and not the block's Python. So it takes the same kernels, and repeats
no side effect, such as a write to a key-value cache.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from shoal._utils.torch_internals import (
    aot_autograd_settings,
    dynamo_settings,
    find_backend,
    has_storage,
    inductor_settings,
    never_compiled,
    shape_settings,
    storage_address,
    top_saved_hooks,
    version,
)
from shoal.sharding.params import saved_tensors

BACKEND = "inductor"
_GRAPHS_PER_BLOCK = 64  # Past its limit, Dynamo runs a function uncompiled.
# Inductor tunes a dynamic graph for the sizes that it sees first, which differ between ranks and
# after a resume. These settings keep its choices out of the results.
_REPRODUCIBLE = {
    "emulate_precision_casts": True,  # Or the fusions decide which 16-bit values are rounded.
    "cpp.enable_loop_tail_vec": False,  # A vectorised tail sums in another order.
    "cpp.threads": 1,  # Threads split sums, and scatter with atomics. Products keep their threads.
}


class SavedBytes:
    """Adds up the storages that autograd saves."""

    def __init__(self, is_offloaded: Callable[[Tensor], bool] = lambda _: False) -> None:
        self._is_offloaded, self.total, self.offloaded = is_offloaded, 0, 0

    @contextmanager
    def counting(self, excluded: Iterable[object]) -> Iterator[None]:
        seen = {storage_address(x) for x in excluded if isinstance(x, Tensor) and has_storage(x)}

        @never_compiled
        def count(tensor: Tensor) -> Any:
            if has_storage(tensor) and storage_address(tensor) not in seen:
                seen.add(storage_address(tensor))
                self.total += (size := tensor.untyped_storage().nbytes())
                self.offloaded += size * self._is_offloaded(tensor)
            return pack(tensor)

        with saved_tensors.install_hooks():
            pack, unpack = top_saved_hooks(True)
            with torch.autograd.graph.saved_tensors_hooks(count, unpack):
                yield


class BlockCompiler:
    def __init__(self, blocks: int, reproducible: bool) -> None:
        self._options = _REPRODUCIBLE if reproducible else {}
        self.recomputed: SavedBytes | None = None  # If set, graphs are recomputed and counted here.
        self.graphs_run = 0
        # With static shapes, the kernels would depend on the lengths that a rank has seen before.
        self._compiled = torch.compile(_call, backend=self._compile_graph, dynamic=True)
        self._settings = {
            # Blocks that index a cache by their number each need a graph.
            "recompile_limit": _GRAPHS_PER_BLOCK * blocks,
            "accumulated_recompile_limit": _GRAPHS_PER_BLOCK * blocks,
            "skip_nnmodule_hook_guards": False,  # Or a hook in just one block would never run.
            "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # For Transformers' layers.
            "specialize_float": True,
        }

    @never_compiled
    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Duck shaping would tie together sizes that are equal only in the first batch.
        with dynamo_settings(self._settings), shape_settings({"use_duck_shape": False}):
            return self._compiled(forward, *args, **kwargs)

    def _compile_graph(self, graph: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        is_repeatable = not _changes_state(graph)
        both_passes_now = aot_autograd_settings({"force_non_lazy_backward_lowering": True})
        with inductor_settings(self._options), both_passes_now:
            compiled = find_backend(BACKEND)(graph, examples)

        def run_graph(*inputs: Any) -> Any:
            self.graphs_run += 1
            if not (self.recomputed and is_repeatable):
                return compiled(*inputs)
            counts = [self.recomputed]

            def run_and_count(*inputs: Any) -> Any:
                if not counts:  # This is the recomputation.
                    return compiled(*inputs)
                with counts.pop().counting(excluded=inputs):
                    return compiled(*inputs)

            return checkpoint(run_and_count, *inputs, use_reentrant=False)

        return run_graph


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo skips a forward of torch's own layers, unless it is called from other code."""
    return forward(*args, **kwargs)


def _changes_state(graph: fx.GraphModule) -> bool:
    """Whether it writes to an input, or has a norm that may update its statistics."""
    inputs = {_storage_of(node) for node in graph.graph.find_nodes(op="placeholder")} - {None}
    parts = [part for part in graph.modules() if isinstance(part, fx.GraphModule)]
    for node in (node for part in parts for node in part.graph.nodes):
        # An alias such as `.data` has a version of its own.
        if _storage_of(node) in inputs and version(node.meta["example_value"]):
            return True
        name = getattr(node.target, "__name__", "")
        if name in ("batch_norm", "instance_norm") and len(node.all_input_nodes) > 3:
            return True
        # These leave the version as it is. The first is an assignment to `.data`.
        if name == "set_" or (name.startswith("_foreach_") and name.endswith("_")):
            return True
    return False


def _storage_of(node: fx.Node) -> int | None:
    value = node.meta.get("example_value")
    return storage_address(value) if isinstance(value, Tensor) and has_storage(value) else None
