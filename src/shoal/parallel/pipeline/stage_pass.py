"""One stage's forward pass of one micro-batch, and the two ends of its autograd graph."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from shoal.parallel.pipeline.escapes import EscapeSearch
from shoal.parallel.pipeline.pipeline import Pipeline
from shoal.parallel.pipeline.tape import Tape

ALWAYS_SENT = 16 << 10  # Bytes. A tensor no larger than this costs less than the risk of its lack.

Gradients = dict[str, Tensor]  # By the names of tracked tensors.


class Usage:
    """The last stage that has needed each tracked tensor of a loss function.

    Outer code holds on to more than it will use, such as the embeddings. So a new tensor is sent to
    all later stages, and from the next call on only as far as it was needed.
    """

    def __init__(self) -> None:
        self.escapes = EscapeSearch(StagePass.run.__code__)
        self._last_stages: dict[str, int] = {}
        self._news: dict[str, int] = {}

    def may_need(self, name: str, after: int) -> bool:
        return self._last_stages.get(name, math.inf) > after

    def note(self, names: Iterable[str], stage: int) -> None:
        for name in names:
            if stage > max(self._last_stages.get(name, -1), self._news.get(name, -1)):
                self._news[name] = stage

    def take_news(self) -> dict[str, int]:
        news, self._news = self._news, {}
        return news

    def learn(self, news: dict[str, int]) -> None:
        self._last_stages |= {n: max(s, self._last_stages.get(n, s)) for n, s in news.items()}


class _Cut(BaseException):
    """It leaves the outer code, which must not catch it as it may an `Exception`."""


class StagePass:
    """After `run`, it has either a `message` for the next stage, or the function's `result`."""

    def __init__(
        self, pipeline: Pipeline, stage: int, usage: Usage, describe: Callable[[Tensor], Any]
    ) -> None:
        """`describe` gives the terms of a scalar, by which the last stage can weigh its loss."""
        self._pipeline, self._stage, self._usage, self._describe = pipeline, stage, usage, describe
        self.message: dict[str, Any] | None = None
        self.result: Any = None
        self.input_gradients: Gradients = {}  # Backward leaves them here.
        self._output_gradients: Gradients = {}
        self._ends: dict[str, Tensor] = {}

    def run(
        self, function: Callable[[], Any], received: dict[str, Any] | None, is_last: bool
    ) -> bool:
        """False if it `is_last` and has come to a cut. It must then be run again."""
        received, sent = received or {"events": [], "tensors": []}, dict[str, Tensor]()

        def at_cut(arguments: list[str]) -> None:
            if not is_last:
                self._usage.escapes.check_cut(tape)
                sent.update(self._choose(tape, arguments))
                self.message = {"events": tape.events}
            raise _Cut

        tape = Tape(self._pipeline.stages, self._stage, self._pipeline.device, at_cut, not is_last)
        tape.extend(list(received["events"]), self._attach(received["tensors"], copies=is_last))
        if not is_last:
            self._usage.escapes.begin(tape)
        has_returned = False
        with self._pipeline.guarding_buffers(), suppress(_Cut), self._pipeline.following(tape):
            self.result = function()
            tape.check_replayed()
            has_returned = True
        self._usage.note(tape.used, self._stage)
        self._usage.note(sent, 0)  # They are new no more.
        if self.message:
            self.message["tensors"] = [
                [name, t.detach(), t.requires_grad, t.numel() == 1 and self._describe(t)]
                for name, t in sent.items()
            ]
            self._ends = {
                name: _Send.apply(tensor, self._output_gradients, name)  # type: ignore[no-untyped-call]
                for name, tensor in sent.items()
                if tensor.requires_grad
            }
        return has_returned or not is_last

    def root(self, gradients: Gradients) -> Tensor | None:
        """A scalar whose backward pass gives these gradients to the tensors that were sent."""
        self._output_gradients.update(gradients)
        ends, self._ends = [self._ends[name] for name in gradients], {}
        return torch.stack(ends).sum() if len(ends) > 1 else next(iter(ends), None)

    def _choose(self, tape: Tape, arguments: list[str]) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in tape.live_tensors().items()
            if name in arguments
            or self._usage.may_need(name, after=self._stage)
            or tensor.numel() * tensor.element_size() <= ALWAYS_SENT
        }

    def _attach(self, tensors: list[Any], copies: bool) -> dict[str, Tensor]:
        anchor, attached = torch.empty(0, device="cpu", requires_grad=True), {}
        for name, tensor, requires_grad, terms in tensors:
            attached[name] = tensor = tensor.clone() if copies else tensor
            if requires_grad:
                attached[name] = Receive.apply(anchor, [tensor], self.input_gradients, name)  # type: ignore[no-untyped-call]
                attached[name].grad_fn.sent_terms = terms
        return attached


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradients: Gradients, name: str) -> Tensor:
        ctx.gradients, ctx.key = gradients, name
        return torch.zeros((), device=tensor.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return ctx.gradients.pop(ctx.key), None, None


class Receive(torch.autograd.Function):
    """Unlike a leaf, its result may be edited in place."""

    @staticmethod
    def forward(
        ctx: Any, _: Tensor, tensor: list[Tensor], gradients: Gradients, name: str
    ) -> Tensor:
        ctx.gradients, ctx.key = gradients, name
        ctx.set_materialize_grads(False)
        return tensor[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is not None:
            ctx.gradients[ctx.key] = gradient
        return None, None, None, None
