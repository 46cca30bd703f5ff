"""What happens to a model when a step or a load fails after replacing some of its weights."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn

from shoal.errors import ShoalError
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.params.resharded import ValueSource, placeholder


class PartialUpdate(ValueSource):
    """Replaces a partially updated model's values, so that using or saving them raises."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], specs: Sequence[ParameterSpec], cause: str
    ) -> None:
        super().__init__(parameters, specs)
        self._cause = cause
        for index, each in enumerate(parameters):
            if each.is_cpu:
                self._reshard(index, placeholder(each.shape, each.dtype, each.device))
            else:  # The device may be stuck in a collective.
                each.__class__ = self._classes[index]

    def raise_error(self) -> NoReturn:
        raise ShoalError(
            f"The model is partially updated, because {self._cause}. Build it again, and load the "
            "latest checkpoint."
        )

    def unshard(self, parameter: nn.Parameter) -> Tensor:
        self.raise_error()

    def assign(self, parameter: nn.Parameter, values: Tensor) -> None:
        self.raise_error()


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Delays the first Ctrl-C until the context ends. A second one takes effect at once."""
    handler: Any = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[Any] = []

    def defer(*arguments: Any) -> None:
        pending.append(arguments)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    for arguments in pending:
        handler(*arguments)
