"""A base for dispatch modes that must see the same operators in every grad mode."""

from typing import Any

import torch

from shoal._utils.torch_internals import OpOverload, TorchDispatchMode


class DecomposingMode(TorchDispatchMode):
    """It takes apart composites, such as `linear` and `to`, that arrive whole in inference mode."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):  # Such as torch.cond.
            return op(*args, **kwargs)
        if torch.is_inference_mode_enabled():
            with self:
                if (parts := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
        return self.run(op, args, kwargs)
