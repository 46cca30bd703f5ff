"""What a rank posts in a negotiation round. See the note in `coordinator.py`.

Nothing in it depends on the rank's number, so ranks that do the same work post the same.
"""

import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

# A request carries several ready buckets only within these limits.
BATCH_BYTES, BATCH_BUCKETS = 4 << 20, 12


class RankState(enum.IntEnum):
    OTHER = 0
    FORWARD = 1
    BACKWARD = 2
    AFTER_FORWARD = 3  # The rank has finished its pass, and only serves the others.
    AFTER_BACKWARD = 4
    BEFORE_OWN_CALL = 5  # It serves them before a collective of the user's.
    IN_COLLECTIVE = 6  # The rank is in an engine call that all ranks make.


AFTER = {RankState.FORWARD: RankState.AFTER_FORWARD, RankState.BACKWARD: RankState.AFTER_BACKWARD}


class ReadyBucket(NamedTuple):
    engine_id: int
    bucket_id: int
    late: bool  # Whether it goes to the late sums. See `grads/order.py`.
    number: int  # Of its micro-step, among those of its rank.
    is_last: bool  # Whether that is likely to be the step's last backward call.
    filled: int  # A bit for each slot of the bucket that has a gradient.


class Request(NamedTuple):
    """It decides which collectives a round starts, and is the same from step to step."""

    state: int
    has_grad: bool  # It tells evaluation from training.
    engines: tuple[int, ...]  # Those that are open.
    wanted: tuple[tuple[int, int], ...]  # Pairs of an engine and a unit.
    ready: tuple[ReadyBucket, ...]


class Progress(NamedTuple):
    """What a rank adds to its request when the round is exchanged, and not replayed."""

    watermarks: list[int]  # For each open engine, the lowest `number` that it may still send.
    summaries: list[Any]  # For each, its reducer's.
    retired: list[int]  # The engines whose weights the rank will never request again.
    call: str  # The engine call that it is in.
    passes: int  # How many it has finished since the last such call.
    has_departed: bool  # From the replay.
    # These are about the script's own calls to `torch.distributed`.
    own_calls: int  # How many it has started since the last exchange.
    sends_messages: bool  # Whether any has ever been a send or a receive.
    before_own_calls: list[int]  # The rounds that have led up to one, if that is news.


def encode(request: Request, progress: Progress) -> list[Any]:
    # The mask is hexadecimal, because Python limits the digits of a decimal integer.
    ready = [[*each[:-1], hex(each.filled)] for each in request.ready]
    return [*request[:-1], ready, progress]


def decode(value: list[Any]) -> tuple[Request, Progress]:
    state, has_grad, engines, wanted, ready, progress = value
    buckets = tuple(ReadyBucket._make([*each[:-1], int(each[-1], 16)]) for each in ready)
    pairs = tuple((engine_id, unit) for engine_id, unit in wanted)
    return Request(state, has_grad, tuple(engines), pairs, buckets), Progress(*progress)


def request_bytes(units: int, parameters: int, max_slots: int) -> int:
    """What one engine may add to the length of a request."""
    return 64 + 12 * units + parameters // 4 + BATCH_BUCKETS * (48 + max_slots // 4)


class AllRanks(Mapping[int, ReadyBucket]):
    """The senders of a bucket, if all ranks send it alike."""

    def __init__(self, ready: ReadyBucket, ranks: int) -> None:
        self._ready, self._ranks = ready, range(ranks)

    def __getitem__(self, rank: int) -> ReadyBucket:
        return self._ready

    def __iter__(self) -> Iterator[int]:
        return iter(self._ranks)

    def __len__(self) -> int:
        return len(self._ranks)


def batch(
    queue: Iterable[tuple[ReadyBucket, Tensor]], singly: bool
) -> tuple[list[list[ReadyBucket]], bool]:
    """Divides ready buckets among requests. Also says whether the last request has room left."""
    batches: list[list[ReadyBucket]] = []
    room = 0
    for ready, buffer in queue:
        first = batches[-1][0] if batches else ready
        is_alike = (first.engine_id, first.number) == (ready.engine_id, ready.number)
        if not batches or not is_alike or buffer.nbytes > room:
            batches.append([])
            room = -1 if singly else BATCH_BYTES
        batches[-1].append(ready)
        room = room - buffer.nbytes if len(batches[-1]) < BATCH_BUCKETS else -1
    return batches, bool(batches) and room >= buffer.nbytes


def distinct(ready: Mapping[int, ReadyBucket]) -> list[ReadyBucket]:
    """The senders' ready buckets, or only one if they are known to be equal."""
    return [ready[0]] if isinstance(ready, AllRanks) else list(ready.values())
