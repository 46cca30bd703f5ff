"""The few units whose weights a rank has gathered in stage 3, and the prefetch of the next."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from shoal.sharding.layout.blocks import REST
from shoal.sharding.partitioned.coordinator import Coordinator, Transfer
from shoal.sharding.partitioned.plan import Plan
from shoal.sharding.partitioned.shards import Shards


@dataclass
class Gathered:
    buffers: dict[int, Tensor]  # By bucket.
    transfer: Transfer
    weights: dict[int, Tensor] = field(default_factory=dict)  # Those cut out so far, by index.


class UnitCache:
    """It knows no parameter, so it can outlive the model for as long as other ranks need it."""

    def __init__(
        self, plan: Plan, shards: Shards, coordinator: Coordinator, engine: int, timeout: float
    ) -> None:
        self._plan, self._shards, self._coordinator = plan, shards, coordinator
        self._engine, self._timeout = engine, timeout
        self._units: dict[int, Gathered] = {}
        self._latest: tuple[int, bool] | None = None
        self.pins: Counter[int] = Counter()
        names = [unit.name for unit in plan.layout.units]
        self.numbers = {name: number for number, name in enumerate(names)}
        self._blocks = [number for number, name in enumerate(names) if name != REST]
        self._positions = {number: position for position, number in enumerate(self._blocks)}

    def serve(self, unit: int, wanted: bool) -> Transfer:
        gathers = {n: self._shards.gather(n) for n in self._plan.buckets_by_unit[unit]}
        transfer = Transfer([work for _, work in gathers.values()])
        if wanted:
            buffers = {number: buffer for number, (buffer, _) in gathers.items()}
            self._units.setdefault(unit, Gathered(buffers, transfer))
        return transfer

    def forget(self) -> None:
        self._keep_only(set())
        self._latest = None

    def get(self, unit: int, backward: bool) -> Gathered:
        """Waits for the unit's weights. In a pass, it asks for those that should follow."""
        if self._latest == (unit, backward):
            return self._units[unit]
        coordinator, name = self._coordinator, self._plan.layout.units[unit].name
        ahead = self._following(unit, backward) if coordinator.in_pass else []
        self._keep_only({unit, *ahead, self.numbers.get(REST, unit)})
        self._latest = None
        activity = f"a wait for the weights of {repr(name) if name else 'the model'}"
        with coordinator.guard(activity, self._timeout):
            coordinator.collect()
            if unit not in self._units:
                coordinator.ask(self._engine, self._missing([unit, *ahead[:1]]))
                coordinator.collect()
            if missing := self._missing(ahead):
                coordinator.ask(self._engine, missing)
            self._units[unit].transfer.wait()
        self._latest = unit, backward
        return self._units[unit]

    def weight(self, gathered: Gathered, index: int) -> Tensor:
        if index not in gathered.weights:
            number, _, slot = self._plan.places[index]
            gathered.weights[index] = slot.alone(gathered.buffers[number])
        return gathered.weights[index]

    def _following(self, unit: int, backward: bool) -> list[int]:
        """The next two blocks in the model's order. One is gathered, and the other asked for."""
        count, step = len(self._blocks), -1 if backward else 1
        here = self._positions.get(unit, count if backward else -1)
        return [self._blocks[at] for at in (here + step, here + 2 * step) if 0 <= at < count]

    def _missing(self, units: list[int]) -> list[int]:
        return [unit for unit in units if unit not in self._units]

    def _keep_only(self, units: set[int]) -> None:
        self._units = {u: each for u, each in self._units.items() if u in units or self.pins[u]}
