"""What a rank posts in a negotiation round. See the note in `coordinator.py`."""

import enum
from collections.abc import Iterable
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
    IN_COLLECTIVE = 5  # The rank is in an engine call that all ranks make.


AFTER = {RankState.FORWARD: RankState.AFTER_FORWARD, RankState.BACKWARD: RankState.AFTER_BACKWARD}


class ReadyBucket(NamedTuple):
    engine_id: int
    bucket_id: int
    late: bool  # Whether it goes to the late sums. See `grads/order.py`.
    micro_step: int
    filled: int  # A bit for each slot of the bucket that has a gradient.


class Request(NamedTuple):
    state: int
    wanted: list[tuple[int, int]]  # Pairs of an engine and a unit.
    ready: list[ReadyBucket]
    watermarks: dict[int, int]  # By engine, the lowest micro-step that the rank may still send.
    retired: list[int]  # The engines whose weights the rank will never request again.

    def encode(self) -> list[Any]:
        # The mask is hexadecimal, because Python limits the digits of a decimal integer.
        ready = [[*each[:-1], hex(each.filled)] for each in self.ready]
        return [self.state, self.wanted, ready, self.watermarks, self.retired]

    @staticmethod
    def decode(state: int, wanted: Any, ready: Any, watermarks: Any, retired: Any) -> "Request":
        return Request(
            state,
            [(engine_id, unit) for engine_id, unit in wanted],
            [ReadyBucket._make([*each[:-1], int(each[-1], 16)]) for each in ready],
            {int(engine_id): micro_step for engine_id, micro_step in watermarks.items()},
            retired,
        )


def request_bytes(units: int, max_slots: int) -> int:
    """What one engine may add to the length of a request."""
    return 48 + 12 * units + BATCH_BUCKETS * (40 + max_slots // 4)


def batch(
    queue: Iterable[tuple[ReadyBucket, Tensor]], singly: bool
) -> tuple[list[list[ReadyBucket]], bool]:
    """Divides ready buckets among requests. Also says whether the last request has room left."""
    batches: list[list[ReadyBucket]] = []
    room = 0
    for ready, buffer in queue:
        first = batches[-1][0] if batches else ready
        is_alike = (first.engine_id, first.micro_step) == (ready.engine_id, ready.micro_step)
        if not batches or not is_alike or buffer.nbytes > room:
            batches.append([])
            room = -1 if singly else BATCH_BYTES
        batches[-1].append(ready)
        room = room - buffer.nbytes if len(batches[-1]) < BATCH_BUCKETS else -1
    return batches, bool(batches) and room >= buffer.nbytes
