"""Pipeline schedules: for each rank, a list of what it runs.

- 1F1B (Narayanan et al., 2021a) starts as many micro-batches as there are later stages, and then
  alternates forward and backward. With several stages a rank, it is interleaved (2021b).
- Zero-bubble is ZB-H1 (Qi et al., 2024). Backward computes only the gradient that the earlier stage
  waits for, and the weights' gradients fill the time in which the rank would be idle.
"""

import enum
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple


class Work(enum.Enum):
    FORWARD = "F"
    BACKWARD = "B"
    WEIGHT_GRADIENT = "W"


class Action(NamedTuple):
    work: Work
    stage: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.work.value}{self.micro_batch}"


Schedule = list[list[Action]]  # By rank.


def make_schedule(ranks: int, stages: int, micro_batches: int, zero_bubble: bool) -> Schedule:
    """`stages` is a multiple of `ranks`. Each stage takes the micro-batches in their order."""
    chunks, count = stages // ranks, max(micro_batches // ranks, 1)
    groups = [
        range(*edges) for edges in pairwise(micro_batches * at // count for at in range(count + 1))
    ]
    schedule = []
    for rank in range(ranks):
        ours = range(rank, stages, ranks)
        forwards, backwards = (
            [Action(work, stage, each) for group in groups for stage in order for each in group]
            for work, order in ((Work.FORWARD, ours), (Work.BACKWARD, ours[::-1]))
        )
        later = ranks - 1 - rank
        warmup = later if chunks == 1 else 2 * later + (chunks - 1) * max(map(len, groups))
        actions = forwards[:warmup]
        for at, backward in enumerate(backwards):
            actions += [*forwards[warmup + at : warmup + at + 1], backward]
            if zero_bubble and at >= rank:
                actions.append(backwards[at - rank]._replace(work=Work.WEIGHT_GRADIENT))
        left = backwards[max(len(backwards) - rank, 0) :] if zero_bubble else []
        schedule.append(actions + [each._replace(work=Work.WEIGHT_GRADIENT) for each in left])
    return schedule


def simulate(
    schedule: Schedule, duration: Callable[[Action], float] = lambda _: 1, latency: float = 0
) -> float:
    """The time at which its last action ends. Raises `ValueError` if it would deadlock.

    A rank does not wait for its sends, each of which arrives after `latency`.
    """
    last = max((action.stage for actions in schedule for action in actions), default=0)
    ends: dict[Action, float] = {}
    clocks, positions = [0.0] * len(schedule), [0] * len(schedule)
    waiting: dict[Action, list[int]] = {}
    ready = list(range(len(schedule)))
    while ready:
        actions = schedule[rank := ready.pop()]
        while positions[rank] < len(actions):
            action = actions[positions[rank]]
            needed = _prerequisite(action, last)
            if needed and needed not in ends:
                waiting.setdefault(needed, []).append(rank)
                break
            arrival = ends[needed] + latency * (needed.stage != action.stage) if needed else 0
            ends[action] = clocks[rank] = max(clocks[rank], arrival) + duration(action)
            ready += waiting.pop(action, ())
            positions[rank] += 1
    if waiting:
        waits = sorted((rank, str(action)) for action, ranks in waiting.items() for rank in ranks)
        described = ", ".join(f"rank {rank} waits for {action}" for rank, action in waits)
        raise ValueError(f"The schedule would deadlock: {described}.")
    return max(clocks)


def _prerequisite(action: Action, last_stage: int) -> Action | None:
    work, stage, micro_batch = action
    if work is Work.FORWARD:
        return Action(work, stage - 1, micro_batch) if stage else None
    if work is Work.WEIGHT_GRADIENT:
        return Action(Work.BACKWARD, stage, micro_batch)
    if stage == last_stage:
        return Action(Work.FORWARD, stage, micro_batch)
    return Action(work, stage + 1, micro_batch)
