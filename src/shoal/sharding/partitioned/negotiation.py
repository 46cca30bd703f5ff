"""The exchange of requests. Ranks that agree send only a digest."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shoal.comm.control import exchange
from shoal.sharding.partitioned import requests
from shoal.sharding.partitioned.requests import AFTER, Progress, RankState, Request

# After a mismatch, so many rounds send the requests at once. One that is sent only when the
# digests have differed takes a second collective, which no computation hides.
ROUNDS_IN_FULL = 8

_PASS_BEFORE = {after: kind for kind, after in AFTER.items()}


@dataclass
class Round:
    """Both lists are by rank, or have one entry if all ranks have posted the same."""

    requests: list[Request]
    progress: list[Progress]  # A round that is replayed has none.
    passes_due: int = 0  # Until a rank has finished so many, those that are ahead wait for it.

    def __post_init__(self) -> None:
        self._states = {request.state for request in self.requests}
        pairs = zip(self.requests, self.progress, strict=False)
        working = (each.passes for r, each in pairs if r.state != RankState.IN_COLLECTIVE)
        self._least_passes = min(working, default=self.passes_due)
        # Ranks before their own calls leave together, once no other is still on its way there.
        self.holds_own_calls = False
        if RankState.BEFORE_OWN_CALL in self._states:
            ranks = [(r.state, p.passes) for r, p in zip(self.requests, self.progress, strict=True)]
            most = max(passes for state, passes in ranks if state == RankState.BEFORE_OWN_CALL)
            self.holds_own_calls = any(
                state < RankState.BEFORE_OWN_CALL and passes <= most for state, passes in ranks
            )

    @property
    def is_aligned(self) -> bool:
        """Whether the ranks leave this round together, with none behind the others."""
        if RankState.BEFORE_OWN_CALL in self._states:
            return not self.holds_own_calls
        has_one_count = len({each.passes for each in self.progress}) == 1
        return has_one_count and len(self._states) == 1 and self._states <= _PASS_BEFORE.keys()

    def is_serving(self, rank: int) -> bool:
        """Whether the rank has nothing to request, and must stay for the sake of the others."""
        at = rank % len(self.requests)
        state = RankState(self.requests[at].state)
        if state is RankState.IN_COLLECTIVE:
            return len(self._states) > 1
        if state is RankState.BEFORE_OWN_CALL:
            return self.holds_own_calls
        if state < RankState.AFTER_FORWARD or not self.progress:
            return False
        is_ahead = self._least_passes < min(self.progress[at].passes, self.passes_due)
        return is_ahead or _PASS_BEFORE.get(state) in self._states


class Negotiation:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._rounds_in_full = group, 0
        self.width = 256  # A longer request takes a second collective.

    def post(self, request: Request, progress: Progress) -> None:
        self._ours, self._message = (request, progress), _encode(request, progress)
        self._started = (
            self._start_gather(self.width)
            if self._rounds_in_full
            else exchange.Comparison(self._start_maximum, self._message)
        )

    def wait(self) -> Round:
        if isinstance(started := self._started, exchange.Comparison):
            (width,) = started.wait()
            values = [] if width is None else self._start_gather(width).wait()
        else:
            values = started.wait()
        if all(value == values[0] for value in values):
            self._rounds_in_full = max(self._rounds_in_full - 1, 0)
            return Round([self._ours[0]], [self._ours[1]])
        self._rounds_in_full = ROUNDS_IN_FULL
        posted = list(map(requests.decode, values))
        return Round([request for request, _ in posted], [progress for _, progress in posted])

    def wait_for_all(self, seconds: float) -> None:
        """Starts a round that no rank can serve. It raises `RankFailure` for those that do not."""
        limit = timedelta(seconds=seconds)
        exchange.Comparison(partial(self._start_maximum, limit=limit), b"").wait()

    def _start_maximum(self, words: Tensor, limit: timedelta | None = None) -> Any:
        return self._group.allreduce([words], dist.ReduceOp.MAX, limit)

    def _start_gather(self, width: int) -> exchange.AllGather:
        return exchange.AllGather(self._group.allgather, self._group.size(), self._message, width)


def _encode(request: Request, progress: Progress) -> bytes:
    return exchange.encode(requests.encode(request, progress))
