"""Runs the prefill once per prompt, when `generate` gets each prompt in several consecutive rows.

The model's own `generate` prepares the inputs. Its first forward pass then runs on one row for each
prompt, and the logits and the cache are repeated, as beam search repeats a cache.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import tree_leaves, tree_map_only

Inputs = dict[str, Any]


@contextmanager
def sharing_prefill(
    model: nn.Module, rows: int, samples: int, timed: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Hooks the first forward pass of a Transformers `model`, whose batch has `rows` rows."""
    order = torch.arange(rows) // samples
    with ExitStack() as pending:

        def deduplicate(_: nn.Module, args: tuple[Any, ...], inputs: Inputs) -> Any:
            pending.close()  # Only the first pass is the prefill.
            if args or not inputs.get("use_cache") or not _are_repeats(inputs, order, samples):
                return None
            given = _find_cache(inputs)
            empty, attributes = copy.deepcopy(given), _tensor_attributes(model)

            def repeat(_: nn.Module, __: Any, output: Any) -> Any:
                pending.close()
                cache = _find_cache(output)
                if cache is None or _tensor_attributes(model).keys() != attributes.keys():
                    # State in a list, as RWKV's, or in the modules cannot be repeated.
                    if given is not None:
                        vars(given).update(vars(empty))
                    return model.forward(**inputs)
                cache.reorder_cache(order)
                output["logits"] = output.logits[order]
                return output

            pending.enter_context(model.register_forward_hook(repeat))
            pending.enter_context(timed())
            return args, {name: _first_rows(name, value, samples) for name, value in inputs.items()}

        hook = model.register_forward_pre_hook(deduplicate, with_kwargs=True, prepend=True)
        pending.enter_context(hook)
        yield


def _is_plain_cache(value: object) -> bool:
    """Other kinds, subclasses included, may hold state that `reorder_cache` misses."""
    return type(value) is sys.modules["transformers.cache_utils"].DynamicCache


def _find_cache(values: Mapping[str, Any]) -> Any:
    return next(filter(_is_plain_cache, values.values()), None)


def _are_repeats(inputs: Inputs, order: Tensor, samples: int) -> bool:
    """Whether every input is the same for the samples of a prompt."""

    def is_repeated(name: str, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return isinstance(value, int | float | str | None) or _is_plain_cache(value)
        if (axis := _row_axis(name, value)) is None:
            return True
        rows = value.movedim(axis, 0)
        return len(rows) == len(order) and torch.equal(rows[::samples][order], rows)

    has_more_outputs = any(value for name, value in inputs.items() if name.startswith("output_"))
    return not has_more_outputs and all(
        is_repeated(name, each) for name, value in inputs.items() for each in tree_leaves(value)
    )


def _first_rows(name: str, value: Any, samples: int) -> Any:
    def take(tensor: Tensor) -> Tensor:
        if (axis := _row_axis(name, tensor)) is None:
            return tensor
        return tensor.movedim(axis, 0)[::samples].movedim(0, axis).contiguous()

    return tree_map_only(Tensor, take, value)


def _row_axis(name: str, tensor: Tensor) -> int | None:
    if name == "cache_position" or not tensor.ndim:
        return None
    return int(name == "position_ids" and tensor.ndim == 3)  # A multimodal model has several sets.


def _tensor_attributes(model: nn.Module) -> dict[int, Tensor]:
    values = (value for module in model.modules() for value in vars(module).values())
    return {id(value): value for value in values if isinstance(value, Tensor)}
