"""Parameters whose values are on other ranks, until `initialize` has placed them."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from shoal._utils.tensors import replace_data


class _MetaParameter(nn.Parameter):
    """A parameter that stays on the meta device when the model is moved."""

    def to(self, *args: Any, **options: Any) -> Any:
        if not self.is_meta:
            return super().to(*args, **options)
        return super().to(torch.empty(0, dtype=self.dtype).to(*args, **options).dtype)

    def cuda(self, *args: Any, **options: Any) -> Any:
        return self if self.is_meta else super().cuda(*args, **options)

    def xpu(self, *args: Any, **options: Any) -> Any:
        return self if self.is_meta else super().xpu(*args, **options)

    def cpu(self, *args: Any, **options: Any) -> Any:
        return self if self.is_meta else super().cpu(*args, **options)


def drop_values(parameter: nn.Parameter) -> None:
    with suppress(RuntimeError):  # Something else refers to its values, so they must stay.
        replace_data(parameter, torch.empty_like(parameter, device="meta"))
        if type(parameter) is nn.Parameter:
            parameter.__class__ = _MetaParameter
