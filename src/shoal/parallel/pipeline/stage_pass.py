"""One stage's forward pass of one micro-batch, and the two ends of its autograd graph."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch import Tensor

from shoal.parallel.pipeline.escapes import check_nothing_escapes
from shoal.parallel.pipeline.pipeline import Pipeline
from shoal.parallel.pipeline.tape import Tape

ALWAYS_SENT = 16 << 10  # Bytes. A tensor no larger than this costs less than the risk of its lack.

Gradients = dict[int, Tensor]  # By the numbers of tracked tensors.


@dataclass
class Usage:
    """Which tensors later stages have needed, by the digest of the tape at a cut.

    Outer code holds on to more than it will use, such as the embeddings. So all is sent across a
    new cut, and from then on only the next module's arguments and what has been needed before.
    """

    needed: dict[str, set[int]] = field(default_factory=dict)
    _news: dict[str, set[int]] = field(default_factory=dict)

    def note(self, cuts: list[str], numbers: set[int]) -> None:
        for cut in cuts:
            if cut not in self.needed or not numbers <= self.needed[cut]:
                self._news.setdefault(cut, set()).update(numbers)

    def take_news(self) -> dict[str, list[int]]:
        news, self._news = self._news, {}
        return {cut: sorted(numbers) for cut, numbers in news.items()}

    def learn(self, news: dict[str, list[int]]) -> None:
        for cut, numbers in news.items():
            self.needed.setdefault(cut, set()).update(numbers)


class _Cut(BaseException):
    """It leaves the outer code, which must not catch it as it may an `Exception`."""


class StagePass:
    """After `run`, it has either a `message` for the next stage, or the function's `result`."""

    def __init__(self, pipeline: Pipeline, stage: int, usage: Usage) -> None:
        self._pipeline, self._stage, self._usage = pipeline, stage, usage
        self.message: dict[str, Any] | None = None
        self.result: Any = None
        self.input_gradients: Gradients = {}  # Backward leaves them here.
        self._output_gradients: Gradients = {}
        self._ends: dict[int, Tensor] = {}

    def run(
        self,
        function: Callable[[], Any],
        received: dict[str, Any] | None,
        is_last: bool,
        checks: bool,
    ) -> bool:
        """False if it `is_last` and has come to a cut. It must then be run again."""
        received = received or {"events": [], "tensors": [], "cuts": []}
        sent: dict[int, Tensor] = {}
        cuts = list(received["cuts"])

        def at_cut(arguments: list[int]) -> None:
            if not is_last:
                if checks:
                    check_nothing_escapes(tape, StagePass.run.__code__)
                names = [name for name, *_ in tape.events]
                cuts.append(xxhash.xxh3_64_hexdigest(str([tape.count, names]).encode()))
                sent.update(self._choose(tape, cuts[-1], arguments))
                self.message = {"events": tape.events, "cuts": cuts}
            raise _Cut

        tape = Tape(self._pipeline.stages, self._stage, self._pipeline.device, at_cut, not is_last)
        tape.extend(list(received["events"]), self._attach(received["tensors"], copies=is_last))
        has_returned = False
        with suppress(_Cut), self._pipeline.following(tape):
            self.result = function()
            tape.check_replayed()
            has_returned = True
        self._usage.note(received["cuts"], tape.used)
        if self.message:
            self.message["tensors"] = [[n, t.detach(), t.requires_grad] for n, t in sent.items()]
            self._ends = {
                number: _Send.apply(tensor, self._output_gradients, number)  # type: ignore[no-untyped-call]
                for number, tensor in sent.items()
                if tensor.requires_grad
            }
        return has_returned or not is_last

    def root(self, gradients: Gradients) -> Tensor | None:
        """A scalar whose backward pass gives these gradients to the tensors that were sent."""
        self._output_gradients.update(gradients)
        ends, self._ends = [self._ends[number] for number in gradients], {}
        return torch.stack(ends).sum() if len(ends) > 1 else next(iter(ends), None)

    def _choose(self, tape: Tape, cut: str, arguments: list[int]) -> dict[int, Tensor]:
        needed = self._usage.needed.get(cut)
        return {
            number: tensor
            for number, tensor in tape.live_tensors().items()
            if needed is None
            or number in needed
            or number in arguments
            or tensor.numel() * tensor.element_size() <= ALWAYS_SENT
        }

    def _attach(self, tensors: list[Any], copies: bool) -> dict[int, Tensor]:
        anchor, attached = torch.empty(0, device="cpu", requires_grad=True), {}
        for number, tensor, requires_grad in tensors:
            attached[number] = tensor = tensor.clone() if copies else tensor
            if requires_grad:
                attached[number] = Receive.apply(anchor, [tensor], self.input_gradients, number)  # type: ignore[no-untyped-call]
        return attached


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradients: Gradients, number: int) -> Tensor:
        ctx.gradients, ctx.number = gradients, number
        return torch.zeros((), device=tensor.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return ctx.gradients.pop(ctx.number), None, None


class Receive(torch.autograd.Function):
    """Unlike a leaf, its result may be edited in place."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, tensor: list[Tensor], gradients: Gradients, at: int) -> Tensor:
        ctx.gradients, ctx.number = gradients, at
        ctx.set_materialize_grads(False)
        return tensor[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is not None:
            ctx.gradients[ctx.number] = gradient
        return None, None, None, None
