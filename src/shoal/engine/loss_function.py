"""What the loss function of `Engine.forward_backward` returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal._utils.torch_internals import tree_map_only
from shoal.engine.backward_pass import check_loss
from shoal.errors import ShoalError

LossFunction = Callable[[Any], Any]


class Returned(NamedTuple):
    loss: Any  # None without gradients, where the function may return anything.
    weight: Any
    detached: Any  # All of it, for the script.


def call_loss_function(loss_fn: LossFunction, batch: Any) -> Returned:
    result = loss_fn(batch)
    loss, weight = result, None
    if not torch.is_grad_enabled():
        loss = None
    elif type(result) is dict and "loss" in result:
        loss, weight = result["loss"], result.get("weight")
        check_loss(loss)
    elif isinstance(result, Tensor):
        check_loss(loss)
    else:
        raise ShoalError(
            f'loss_fn must return the loss, or a dict with it as "loss", not a '
            f"{type(result).__name__}. For a Transformers model, return model(**batch).loss."
        )
    return Returned(loss, weight, tree_map_only(Tensor, lambda each: each.detach(), result))
