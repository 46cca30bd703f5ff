"""Activation checkpointing, which is torch's."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from shoal.compat.deepspeed._missing import explain_others


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


non_reentrant_checkpoint = checkpoint

explain_others(globals())
