"""Starts the collectives that a round calls for, in the same order on all ranks."""

from collections import defaultdict, deque
from collections.abc import Mapping
from functools import partial

from torch import Tensor

from shoal._utils.formatting import describe_ranks
from shoal.errors import RankFailure
from shoal.sharding.partitioned.negotiation import Round
from shoal.sharding.partitioned.requests import AllRanks, RankState, ReadyBucket, Request
from shoal.sharding.partitioned.servers import GradientServer, PendingWork, WeightServer

Reducers = Mapping[int, GradientServer]


class Dispatcher:
    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self.weight_servers: dict[int, WeightServer] = {}  # By engine.
        self.ready_buckets: deque[tuple[ReadyBucket, Tensor]] = deque()  # With their send buffers.
        self._pending: deque[PendingWork] = deque()
        self.may_be_refused = False  # Whether that is still open for the last round's reductions.
        self._refused: list[tuple[ReadyBucket, Tensor | None]] = []

    def finish_round(self) -> bool:
        """Waits for the last round's collectives. False if its buckets must be sent again."""
        self._finish_pending()
        refused, self._refused, self.may_be_refused = self._refused, [], False
        for ready, buffer in reversed(refused):
            if buffer is not None:
                self.ready_buckets.appendleft((ready, buffer))
        return not refused

    def serve_replayed(self, request: Request, reducers: Reducers, is_ours: bool) -> None:
        """Unless the request `is_ours`, this rank has departed, and only joins the others."""
        self._start_all_gathers([request], request.wanted if is_ours else (), reducers)
        for ready in request.ready:
            reducer = reducers[ready.engine_id]
            ours = self.ready_buckets.popleft()[1] if is_ours else None
            refuse = partial(self._refused.append, (ready, ours))
            self.may_be_refused |= reducer.may_refuse
            work = reducer.replay_reduction(AllRanks(ready, self._ranks), ours, refuse)
            self._track(work, is_ours)

    def serve(self, exchanged: Round, reducers: Reducers) -> None:
        requests = exchanged.requests
        self._start_all_gathers(requests, requests[self._rank % len(requests)].wanted, reducers)
        _check_open(requests)
        for engine_id, reducer in reducers.items():
            if all(engine_id in request.engines for request in requests):
                pairs = zip(requests, exchanged.progress, strict=True)
                theirs = [(r.engines.index(engine_id), progress) for r, progress in pairs]
                self._track(reducer.set_watermarks([each.watermarks[at] for at, each in theirs]))
                summaries = [each.summaries[at] for at, each in theirs]
                if all(summaries):
                    reducer.set_summaries(summaries)
        for senders in self._find_senders(exchanged, reducers):
            ours = self.ready_buckets.popleft()[1] if self._rank in senders else None
            reducer = reducers[next(iter(senders.values())).engine_id]
            self._track(reducer.start_reduction(senders, ours), ours is not None)

    def _start_all_gathers(
        self, requests: list[Request], ours: tuple[tuple[int, int], ...], reducers: Reducers
    ) -> None:
        for reducer in reducers.values():
            reducer.begin_round()
        for pair in dict.fromkeys(pair for request in requests for pair in request.wanted):
            (engine_id, unit), wanted = pair, pair in ours
            self._track(self.weight_servers[engine_id].start_all_gather(unit, wanted), wanted)

    def _find_senders(
        self, exchanged: Round, reducers: Reducers
    ) -> list[Mapping[int, ReadyBucket]]:
        """For each reduction that starts now, in order, its ready buckets by rank."""
        requests = exchanged.requests
        if all(request.ready == requests[0].ready for request in requests):
            return [AllRanks(ready, self._ranks) for ready in requests[0].ready]
        by_rank = {rank: request.ready[0] for rank, request in enumerate(requests) if request.ready}
        held = {r for r, each in by_rank.items() if reducers[each.engine_id].should_wait(each, r)}
        if all(
            rank in held or request.state == RankState.IN_COLLECTIVE or exchanged.is_serving(rank)
            for rank, request in enumerate(requests)
        ):
            held.clear()  # No rank could send the earlier micro-steps, so waiting would deadlock.
        # By the place in the request, which keeps each rank's order, and the bucket.
        by_bucket: dict[tuple[int, int, int, bool], dict[int, ReadyBucket]] = defaultdict(dict)
        for rank in sorted(by_rank.keys() - held):
            for place, ready in enumerate(requests[rank].ready):
                by_bucket[place, *ready[:3]][rank] = ready
        return [senders for _, senders in sorted(by_bucket.items())]

    def _track(self, work: PendingWork | None, is_ours: bool = True) -> None:
        if work:
            self._pending.append(work)
        if not is_ours:  # Every rank may request a different unit, and they would not all fit.
            self._finish_pending()

    def _finish_pending(self) -> None:
        while self._pending:
            self._pending.popleft().wait()


def _check_open(requests: list[Request]) -> None:
    for engine_id in {request.ready[0].engine_id for request in requests if request.ready}:
        if gone := [rank for rank, each in enumerate(requests) if engine_id not in each.engines]:
            raise RankFailure(
                f"{describe_ranks(gone).capitalize()} closed an engine, or exited while others "
                "waited in it. Every rank must make the same calls.",
                gone,
            )
