"""Spends a memory budget: first on activations, and then on gathered weights."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal._utils.formatting import describe_bytes
from shoal.errors import ConfigError
from shoal.sharding.partitioned.schedule import LEAST_AHEAD, Schedule, blocks_ahead, last_that_fit


class Activations(NamedTuple):
    """The bytes that one call of a block saves for backward."""

    full: int
    evicted: int  # What stays on the device even so, such as its input.
    calls: int = 1  # How many calls wait for backward at once, as with pairs of inputs.


class Planner:
    def __init__(
        self, root: int, blocks: Mapping[str, int], offloads: bool, outer: Mapping[str, int] = {}
    ) -> None:
        """It takes the bytes of the units' gathered weights, or none if they are not sharded."""
        self._blocks, self._offloads, self._outer = blocks, offloads, outer
        root += max(outer.values(), default=0)
        self._largest = max(blocks.values(), default=0)
        self._least_gathered = root + min((1 + LEAST_AHEAD) * self._largest, sum(blocks.values()))

    def check(
        self, budget: int, saved: Sequence[Activations], to_come: Sequence[Activations] = ()
    ) -> None:
        """Raises if evicting all activations is not enough. `to_come` are only estimates."""
        if self._least_gathered + self._peak(saved, len(saved)) > budget:
            activations = self._peak([*saved, *to_come], len(saved) + len(to_come))
            least = self._least_gathered + activations
            measured = f" and {describe_bytes(activations)} for activations" if saved else ""
            raise ConfigError(
                f"memory_budget is {describe_bytes(budget)}, and no schedule takes less than "
                f"{describe_bytes(least)}: {describe_bytes(self._least_gathered)} for gathered "
                f"weights{measured}. Raise it to {least} or more, or use smaller micro-batches, "
                "precision='bf16', tensor_parallel or Offload(activations=True)."
            )

    def plan(self, budget: int, saved: Mapping[str, Activations]) -> Schedule:
        """`saved` is in the model's order. The first blocks' activations would live longest."""
        room, sizes = budget - self._least_gathered, list(saved.values())
        count = next((n for n in range(len(saved)) if self._peak(sizes, n) <= room), len(saved))
        room, evicted = max(room - self._peak(sizes, count), 0), frozenset(list(saved)[:count])
        least_ahead, total = LEAST_AHEAD * self._largest, sum(self._blocks.values())
        if (spare := room + self._largest + least_ahead - total) >= 0:
            has_room = sum(sorted(self._outer.values())[:-1]) <= spare
            kept = frozenset([*self._blocks, *(self._outer if has_room else ())])
            return Schedule(max(len(self._blocks), LEAST_AHEAD), kept, evicted)
        # Prefetching only hides a gather, and keeping a block saves one, so that gets more room.
        kept = last_that_fit(self._blocks, room * 3 // 4)
        room -= sum(self._blocks[name] for name in kept)
        return Schedule(blocks_ahead(self._blocks, least_ahead + room), kept, evicted)

    def _peak(self, sizes: Sequence[Activations], count: int) -> int:
        """The most bytes of activations, if the first `count` blocks' are evicted."""
        left = sum(each.evicted * each.calls for each in sizes[:count])
        # Backward restores one block at a time, once it has freed those that were not evicted.
        # An offloaded block is still on the device while the next one runs.
        restored = max((each.full - each.evicted for each in sizes[:count]), default=0)
        rest = sum(each.full * each.calls for each in sizes[count:])
        return left + (max(rest, restored) + restored if self._offloads else max(rest, restored))
