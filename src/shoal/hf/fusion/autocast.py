"""Accelerate's mixed precision, in a form that fusion can see through."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shoal.hf.fusion.forward import ForwardWrapper
from shoal.hf.fusion.logits import hide_lazy_logits, show_lazy_logits


class AutocastForward(ForwardWrapper):
    """Runs `forward` in a context, and converts its output without computing unread logits."""

    def __init__(
        self, forward: Callable[..., Any], context: Any, convert: Callable[[Any], Any]
    ) -> None:
        functools.update_wrapper(self, forward, updated=())
        self.forward, self._context, self._convert = forward, context, convert

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._context:
            output = self.forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return self._convert(output)
        return hide_lazy_logits(self._convert(show_lazy_logits(output)))
