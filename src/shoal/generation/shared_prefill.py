"""Reads each prompt once, when `generate` is given it several times in a row.

The model's own `generate` prepares the inputs. Its first forward pass then runs on one row for each
prompt, and the logits and the cache are repeated, as beam search repeats a cache.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Inputs = dict[str, Any]


@contextmanager
def sharing_prefill(
    model: nn.Module, rows: int, samples: int, timed: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """`model` is one of Transformers', which is about to get `rows` rows."""
    with ExitStack() as pending:

        def narrow(_: nn.Module, args: tuple[Any, ...], inputs: Inputs) -> Any:
            pending.close()  # Only the first pass reads the prompts.
            cache, once = _find_cache(inputs), _without_repeats(inputs, rows, samples)
            if args or cache is None or once is None:
                return None
            empty, attributes = copy.deepcopy(cache), _tensor_attributes(model)

            def widen(_: nn.Module, __: Any, output: Any) -> Any:
                pending.close()
                if _tensor_attributes(model).keys() != attributes.keys():
                    # It keeps a state in its modules, as RecurrentGemma does, for too few rows.
                    vars(cache).update(vars(empty))
                    return model.forward(**inputs)
                order = torch.arange(rows, device=output.logits.device) // samples
                cache.reorder_cache(order)
                output["logits"] = output.logits[order]
                return output

            pending.enter_context(model.register_forward_hook(widen))
            pending.enter_context(timed())
            return args, once

        hook = model.register_forward_pre_hook(narrow, with_kwargs=True, prepend=True)
        pending.enter_context(hook)
        yield


def _find_cache(inputs: Inputs) -> Any:
    """Other kinds, subclasses included, may hold more than `reorder_cache` reaches."""
    kind = sys.modules["transformers.cache_utils"].DynamicCache
    return next((value for value in inputs.values() if type(value) is kind), None)


def _without_repeats(inputs: Inputs, rows: int, samples: int) -> Inputs | None:
    """None if an input differs between the samples of a prompt, or does not go by rows."""
    order, once = torch.arange(rows) // samples, {}
    for name, value in inputs.items():
        if name.startswith("output_") and value:
            return None  # There would be more outputs to repeat.
        for tensor in (each for each in tree_leaves(value) if isinstance(each, Tensor)):
            # A multimodal model has positions for each of several axes.
            axis = int(name == "position_ids" and tensor.ndim == 3)
            if name == "cache_position":
                once[tensor] = tensor
                continue
            if not tensor.ndim or tensor.shape[axis] != rows:
                return None
            once[tensor] = tensor.movedim(axis, 0)[::samples].movedim(0, axis).contiguous()
            if not torch.equal(once[tensor].index_select(axis, order.to(tensor.device)), tensor):
                return None
    narrowed: Inputs = tree_map_only(Tensor, once.__getitem__, inputs)
    return narrowed


def _tensor_attributes(model: nn.Module) -> dict[int, Tensor]:
    values = (value for module in model.modules() for value in vars(module).values())
    return {id(value): value for value in values if isinstance(value, Tensor)}
