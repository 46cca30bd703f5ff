"""A call of the model outside `forward_backward`, as for evaluation and generation.

The stages take turns, and pass the tape around in a ring. A stage stays in its call at a cut, and
replays what the others have computed since. So each gets the whole result, and keeps its own cache.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor

from shoal._utils.torch_internals import tree_map_only, without_subclasses
from shoal.errors import MismatchError, RankFailure, ShoalError, pack_error, unpack_error
from shoal.parallel.input_check import different_inputs_error, digest_inputs
from shoal.parallel.pipeline.escapes import EscapeSearch
from shoal.parallel.pipeline.links import Links
from shoal.parallel.pipeline.stages import Stages
from shoal.parallel.pipeline.structure import flatten
from shoal.parallel.pipeline.tape import Tape
from shoal.sharding.context import EngineContext
from shoal.sharding.sharded_model import ShardedModel

_KEY = "inference"


class Inference:
    def __init__(self, stages: Stages, links: Links, context: EngineContext) -> None:
        self._stages, self._links, self._device = stages, links, context.device
        self._axis, self._channel = context.mesh.pipeline, context.channel
        self._is_over = False  # Whether the call's last message has passed this rank.
        self._escapes = EscapeSearch(Inference.run.__code__)
        self._calls = [0]  # How many this rank has begun.

    def attach(self, model: ShardedModel) -> None:
        self._placement, self._remote = model.placement, model.remote
        control, calls = self._channel.control, self._calls
        model.remote.readers[_KEY] = lambda: [control.rank, *calls, control.call]

    def run(
        self,
        call: Callable[[], Any],
        inputs: Any,
        following: Callable[[Tape], AbstractContextManager[None]],
    ) -> Any:
        digest, wants_gradients = digest_inputs(flatten(inputs)), torch.is_grad_enabled()

        def at_cut(_: list[str]) -> None:
            if self._is_over:
                raise different_inputs_error()
            self._send(tape, digest, is_last=False)
            self._placement.pause_forward()
            self._receive(tape, digest)
            tape.stage += self._axis.size

        tape, self._is_over = Tape(self._stages, self._axis.rank, self._device, at_cut), False
        self._calls[0] += 1
        self._escapes.begin(tape)
        # Tensors of inference mode would not show edits in place.
        with following(tape), torch.inference_mode(False), torch.no_grad():
            try:
                if self._axis.rank:
                    self._receive(tape, digest)
                result = call()
                tape.check_replayed()
                if not self._is_over:
                    self._send(tape, digest, is_last=True)
            except BaseException as error:
                self._tell_others(error)
                raise
            self._links.flush()
        return tree_map_only(Tensor, _without_backward, result) if wants_gradients else result

    def _send(self, tape: Tape, digest: int, is_last: bool) -> None:
        tensors = tape.live_tensors()
        with without_subclasses():
            message = {"events": tape.events, "tensors": list(tensors.items()), "inputs": digest}
            self._links.send(self._links.next, _KEY, message | self._ending(is_last))

    def _ending(self, is_last: bool) -> dict[str, Any]:
        return {"ended_by": self._axis.rank} if is_last else {}

    def _receive(self, tape: Tape, digest: int) -> None:
        message = self._links.receive(self._links.previous, _KEY, self._require_all_stages)
        self._is_over = "ended_by" in message
        if self._is_over and message["ended_by"] != self._links.next:
            self._links.send(self._links.next, _KEY, message)
        if packed := message.get("error"):
            kind, text, failed, faults = packed
            rank = self._axis.ranks[message["ended_by"]]
            self._links.flush()
            raise unpack_error(kind, f"On rank {rank}: {text}", failed or [rank], faults)
        if message["inputs"] != digest:
            raise different_inputs_error()
        tape.extend(message["events"], dict(message["tensors"]))

    def _require_all_stages(self) -> None:
        for rank, calls, engine_call in self._remote.ask(_KEY):
            if rank in self._axis.ranks and calls < self._calls[0] and engine_call:
                self._is_over = True
                error = MismatchError(
                    f"Rank {self._channel.rank} has called the model, which takes all stages of "
                    f"its pipeline, and rank {rank} is in {engine_call}. Call it on every rank."
                )
                self._channel.control.abort(error)
                raise error

    def _tell_others(self, error: BaseException) -> None:
        if self._is_over:
            return
        if isinstance(error, RankFailure) or not isinstance(error, Exception):
            self._channel.control.abort(error)
            return
        self._links.send(self._links.next, _KEY, {"error": pack_error(error)} | self._ending(True))
        self._links.flush()


def _without_backward(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    result: Tensor = _NoBackward.apply(anchor, [tensor.detach()])  # type: ignore[no-untyped-call]
    return result


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, tensor: list[Tensor]) -> Tensor:
        return tensor[0]

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        refuse_plain_loop()


def refuse_plain_loop() -> NoReturn:
    raise ShoalError(
        "With pipeline_parallel, a loop of forward and backward calls would leave all stages but "
        "one idle, so it has no gradients. Put the forward pass in a function that returns the "
        "loss, and call engine.forward_backward(micro_batches, loss_fn) before the step."
    )
