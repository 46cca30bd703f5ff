"""The model's parameters in stage 3. They are released, except while their unit runs forward.

At other times an operation on one gets a loan. The next forward pass or step reports any edit.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shoal._utils.tensors import have_same_bits, place_of, replace_data
from shoal._utils.torch_internals import in_backward, outside_modes, saved_hooks_are_enabled
from shoal.errors import RankFailure, ShoalError
from shoal.sharding.params import saved_tensors
from shoal.sharding.params.edits import resized_error, undone_edit
from shoal.sharding.params.resharded import placeholder, resharded_classes
from shoal.sharding.partitioned.coordinator import Activity, Coordinator
from shoal.sharding.partitioned.gathered_copies import Edits, GatheredCopies, Watched, link
from shoal.sharding.partitioned.plan import Plan
from shoal.sharding.partitioned.unit_cache import Gathered, UnitCache


@dataclass
class _Bound:
    gathered: Gathered
    watched: list[Watched]


class ShardedWeights:
    def __init__(
        self,
        plan: Plan,
        cache: UnitCache,
        parameters: Sequence[nn.Parameter],
        coordinator: Coordinator,
        engine: int,
        timeout: float,
    ) -> None:
        self._plan, self._cache, self._parameters = plan, cache, parameters
        self._coordinator, self._timeout = coordinator, timeout
        self._specs = specs = plan.layout.specs
        self._indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._members = [[s.index for b in u.buckets for s in b.slots] for u in plan.layout.units]
        self._unit_of = {index: u for u, members in enumerate(self._members) for index in members}
        self._classes = resharded_classes(self, parameters)
        self._placeholders = [placeholder(s.shape, s.dtype, plan.device) for s in specs]
        self.generations = [0] * len(specs)
        self._bound: dict[int, _Bound] = {}
        self._checksums: dict[int, Tensor] = {}  # Of the weights since their last update.
        self._edits = Edits()
        self._copies = GatheredCopies(self._edits)
        self._all_bound = False
        self.on_whole: Callable[[], None] = lambda: None
        coordinator.weights[engine] = cache
        self._give_up = weakref.finalize(self, coordinator.unneeded.add, engine)
        self._give_up.atexit = False

    def adopt(self, number: int) -> None:
        for slot in self._plan.buckets[number].slots:
            replace_data(self._parameters[slot.index], self._placeholders[slot.index])
            self._parameters[slot.index].__class__ = self._classes[slot.index]

    # Passes

    def enter(self, unit: str) -> None:
        if self._all_bound:
            return
        is_outermost = not self._coordinator.in_pass
        self._coordinator.begin_pass(Activity.FORWARD, talks=True)
        if is_outermost and (self._copies or self._edits.known):
            self._copies.free_unused()
            self._report_edits()
        number = self._cache.numbers.get(unit)
        if torch.is_grad_enabled():
            self._check_modes(number)
        if number is not None:
            self._pin(number, watch=True)  # Only checksums find edits through `.data`.

    def leave(self, unit: str, completed: bool) -> None:
        if self._all_bound:
            return
        if (number := self._cache.numbers.get(unit)) is not None:
            with outside_modes():
                self._unpin(number)
        self._coordinator.end_pass(self._timeout, completed and not in_backward())

    def gather_for_backward(self, index: int, generation: int) -> Tensor:
        if generation != self.generations[index]:
            raise saved_tensors.modified_error(f"parameter {self._specs[index].name!r}")
        if not self._give_up.alive:
            return self._parameters[index].detach()
        number, _, slot = self._plan.places[index]
        return slot.of(self._cache.get(self._unit_of[index], backward=True).buffers[number])

    # Released parameters

    def name_of(self, parameter: nn.Parameter) -> str:
        return self._specs[self._indices[id(parameter)]].name

    def unshard(self, parameter: nn.Parameter) -> Tensor:
        index = self._indices[id(parameter)]
        with outside_modes():
            self._copies.free_unused(only_recent=True)
            if index in self._edits.known:
                self._report_edits()
            number, _, slot = self._plan.places[index]
            gathered = self._cache.get(self._unit_of[index], in_backward())
            copy = self._copies.unshard(slot, gathered.buffers[number], self)
        return link(parameter, copy)

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        installed = saved_tensors.begin()
        try:
            yield
        finally:
            if installed:
                saved_tensors.end()

    def assign(self, parameter: nn.Parameter, values: Tensor) -> None:
        if values.shape != parameter.shape:
            raise resized_error([self.name_of(parameter)])
        if not have_same_bits(values.detach(), parameter.detach()):
            self._edits.known.add(self._indices[id(parameter)])

    # The engine's calls

    def note_update(self, indices: Iterable[int]) -> None:
        for index in indices:
            self.generations[index] += 1
            self._checksums.pop(index, None)
        self._copies.outdate()
        self._cache.forget()

    def expect(self, indices: Sequence[int], checksums: Tensor) -> None:
        """Spares the next forward pass the checksum of each whole weight before its block."""
        self._checksums.update(zip(indices, checksums.unbind(), strict=True))

    def check_intact(self) -> None:
        self._copies.judge_all()
        self._report_edits()

    @contextmanager
    def gathered(self, writable: bool) -> Iterator[None]:
        units = range(len(self._members))
        with self._pass():
            for unit in units:
                self._pin(unit, watch=not writable)
        self._all_bound = True
        try:
            yield
        finally:
            self._all_bound = False
            for unit in units:
                self._unpin(unit, edits_expected=writable)
            self._edits.await_device()
            self._cache.forget()
            # A graph from in there holds the parameters themselves, which now have no values.
            torch.autograd.graph.increment_version(list(self._parameters))

    @contextmanager
    def updating(self) -> Iterator[None]:
        """An optimizer's own step puts its shards in the parameters for a moment."""
        for parameter, kind in zip(self._parameters, self._classes, strict=True):
            parameter.__class__ = kind._ordinary
        try:
            yield
        finally:
            for parameter, kind in zip(self._parameters, self._classes, strict=True):
                parameter.__class__ = kind

    def make_whole(self) -> None:
        """Gathers the weights for good. After a failure they stay released, and say why if used."""
        with suppress(RankFailure), self._pass():
            for unit in range(len(self._members)):
                self._pin(unit, watch=False)
            self._all_bound = True
            for bound in self._bound.values():
                for weight in bound.gathered.weights.values():
                    saved_tensors.forget_weight(weight)
            self._copies.outdate()
            self._copies = GatheredCopies(self._edits)
            self._bound.clear()
            self._cache.pins.clear()
            self._cache.forget()
            self._give_up()
            self.on_whole()

    @contextmanager
    def _pass(self) -> Iterator[None]:
        self._coordinator.begin_pass(Activity.FORWARD, talks=True)
        completed = False
        try:
            yield
            completed = True
        finally:
            self._coordinator.end_pass(self._timeout, completed)

    def _pin(self, unit: int, watch: bool) -> None:
        self._cache.pins[unit] += 1
        if unit in self._bound:
            return
        gathered = self._cache.get(unit, in_backward())
        bound = self._bound[unit] = _Bound(gathered, [])
        with outside_modes():
            for index in self._members[unit]:
                parameter, weight = self._parameters[index], self._cache.weight(gathered, index)
                parameter.__class__ = self._classes[index]._ordinary
                parameter.data = weight
                saved_tensors.note_weight(weight, self, index)
                if watch:
                    number, _, slot = self._plan.places[index]
                    blocks = slot.blocks_of(gathered.buffers[number])
                    bound.watched.append(Watched(index, blocks, self._checksums.get(index)))
                    self._checksums[index] = bound.watched[-1].checksum

    def _unpin(self, unit: int, edits_expected: bool = False) -> None:
        self._cache.pins[unit] = max(self._cache.pins[unit] - 1, 0)  # `enter` may have raised.
        if self._cache.pins[unit] or not (bound := self._bound.pop(unit, None)):
            return
        for watched in bound.watched:
            self._edits.judge(watched)
        for index in self._members[unit]:
            parameter, weight = self._parameters[index], bound.gathered.weights[index]
            moved = place_of(parameter) != place_of(weight)
            if moved and not edits_expected and not have_same_bits(parameter, weight):
                self._edits.known.add(index)
            saved_tensors.forget_weight(weight)
            parameter.data = self._placeholders[index]
            parameter.__class__ = self._classes[index]

    def _check_modes(self, unit: int | None) -> None:
        if not saved_hooks_are_enabled():
            raise ShoalError(
                "Stage 3 needs saved-tensor hooks, which torch.func turns off. Make this call "
                "inside `with engine.gathered():`, or use stage 2."
            )
        kind = self._plan.device.type
        if unit is not None and torch.is_autocast_enabled(kind):
            dtypes = {bucket.dtype for bucket in self._plan.layout.units[unit].buckets}
            if dtypes == {torch.float32}:
                warnings.warn(
                    "Under autocast, every rank keeps a cast of all the weights for backward, "
                    "which undoes stage 3. Use Config(precision=...) instead.",
                    stacklevel=1,
                )

    def _report_edits(self) -> None:
        if edited := self._edits.take():
            self._copies.outdate()
            self._cache.forget()
            raise undone_edit(self._specs[index].name for index in edited)
