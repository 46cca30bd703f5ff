"""Converts the ranks' timelines to Chrome's trace format, which Perfetto opens."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.profile.results import Profile
from shoal.profile.timeline import Interval


@dataclass(frozen=True)
class Lane:
    """The timeline of one rank."""

    intervals: Sequence[Interval]
    step_ends: Sequence[tuple[int, int]]

    def spans(self) -> Iterator[tuple[int, int, str, str | None]]:
        """Each interval, with its start."""
        start = 0
        for end, phase, module in self.intervals:
            yield start, end, phase, module
            start = end


def make_trace(profile: Profile, lanes: Sequence[Lane]) -> dict[str, Any]:
    """A process for each rank, with one row of steps, one of phases and one of modules."""
    events: list[dict[str, Any]] = []
    for rank, lane in enumerate(lanes):
        name, pid = f"rank {rank} on {profile.ranks[rank].host}", rank + 1
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        for start, end, label in _nested_spans(lane, profile.modules[""].kind):
            # Viewers add `ts` and `dur` in floating point, so only whole microseconds nest safely.
            if (duration := end // 1000 - start // 1000) > 0:
                times = {"ts": start // 1000, "dur": duration}
                events.append({"ph": "X", "name": label, "pid": pid, "tid": pid, **times})
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _nested_spans(lane: Lane, model: str) -> Iterator[tuple[int, int, str]]:
    """The spans of steps, phases and modules. Each comes before those inside it."""
    ends = [end for _, end in lane.step_ends]
    pieces = []
    for start, end, phase, module in lane.spans():
        first, last = bisect.bisect_right(ends, start), bisect.bisect_left(ends, end)
        for step, edges in enumerate(itertools.pairwise([start, *ends[first:last], end]), first):
            pieces.append((step, phase, *edges, module))
    for step, of_step in itertools.groupby(pieces, key=lambda piece: piece[0]):
        inside = list(of_step)
        label = f"step {lane.step_ends[step][0]}" if step < len(ends) else "after the last step"
        yield inside[0][2], inside[-1][3], label if ends else "profile"
        for phase, of_phase in itertools.groupby(inside, key=lambda piece: piece[1]):
            run = list(of_phase)
            yield run[0][2], run[-1][3], phase
            yield from ((a, b, name or model) for _, _, a, b, name in run if name is not None)
