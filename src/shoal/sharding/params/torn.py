"""A model is *torn* if a step or a load has replaced only some of its weights."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

from torch import Tensor, nn

from shoal.errors import ShoalError
from shoal.sharding.params.resharded import Resharded, placeholder, resharded_classes


class Torn:
    """Takes the values from such a model, so that nothing can save or use them as if whole."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], names: Sequence[str], cause: str
    ) -> None:
        self._names, self._cause = dict(zip(map(id, parameters), names, strict=True)), cause
        for parameter in parameters:
            if isinstance(parameter, Resharded):
                parameter.__class__ = parameter._ordinary  # type: ignore[assignment]
        for parameter, kind in zip(parameters, resharded_classes(self, parameters), strict=True):
            parameter.data = placeholder(tuple(parameter.shape), parameter.dtype, parameter.device)
            parameter.__class__ = kind

    def refuse(self) -> NoReturn:
        raise ShoalError(
            f"The model is half updated, since {self._cause}. Build it again, and load the latest "
            "checkpoint."
        )

    def name_of(self, parameter: nn.Parameter) -> str:
        return self._names[id(parameter)]

    def unshard(self, parameter: nn.Parameter) -> Tensor:
        self.refuse()

    def unsharded(self) -> AbstractContextManager[None]:
        return nullcontext()

    def assign(self, parameter: nn.Parameter, values: Tensor) -> None:
        self.refuse()


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """The first Ctrl-C takes effect after the block, and a second one at once."""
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
