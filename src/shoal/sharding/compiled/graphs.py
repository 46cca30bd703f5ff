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
    dynamo_settings,
    find_backend,
    has_storage,
    never_compiled,
    storage_address,
    top_saved_hooks,
    version,
)
from shoal.sharding.params import saved_tensors

BACKEND = "inductor"
_GRAPHS_PER_BLOCK = 64  # Past its limit, Dynamo runs a function uncompiled.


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
    def __init__(self, blocks: int) -> None:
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
        with dynamo_settings(self._settings):
            return self._compiled(forward, *args, **kwargs)

    def _compile_graph(self, graph: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        is_repeatable = not any(map(_changes_state, graph.graph.nodes))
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


def _changes_state(node: fx.Node) -> bool:
    """Whether it is an input that the graph writes to, or a norm that may update statistics."""
    if node.op == "placeholder":
        example = node.meta.get("example_value")
        return isinstance(example, Tensor) and version(example) > 0
    is_norm = getattr(node.target, "__name__", "") in ("batch_norm", "instance_norm")
    return is_norm and len(node.all_input_nodes) > 3
