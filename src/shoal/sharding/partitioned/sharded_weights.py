"""The model's parameters in stage 3. They are resharded, except while their unit runs forward.

An operation on a resharded parameter gets a gathered copy of it (`gathered_copies.py`).
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import cast

import torch
from torch import Tensor, nn

from shoal._utils.patching import patched
from shoal._utils.tensors import bitwise_equal
from shoal._utils.torch_internals import (
    in_backward,
    outside_modes,
    saved_hooks_are_enabled,
    version,
)
from shoal.errors import RankFailure, ShoalError
from shoal.sharding.layout.blocks import ROOT_UNIT, Ends
from shoal.sharding.layout.buckets import Bucket
from shoal.sharding.params import saved_tensors
from shoal.sharding.params.edits import lost_edit_error, resized_error
from shoal.sharding.params.resharded import ValueSource, link_to_parameter, placeholder
from shoal.sharding.partitioned.gathered_copies import (
    Checksummed,
    Edits,
    GatheredCopies,
    slot_ends,
)
from shoal.sharding.partitioned.requests import RankState
from shoal.sharding.partitioned.stage_plan import StagePlan
from shoal.sharding.partitioned.unit_cache import GatheredUnit, UnitCache


class ShardedWeights(ValueSource):
    def __init__(
        self, plan: StagePlan, cache: UnitCache, parameters: Sequence[nn.Parameter]
    ) -> None:
        super().__init__(parameters, specs := plan.layout.specs)
        self._layout, self._device, self._cache = plan.layout, plan.device, cache
        self._coordinator, self._timeout = cache.coordinator, cache.timeout
        self._placeholders = [placeholder(s.shape, s.dtype, plan.device) for s in specs]
        self.generations = [0] * len(specs)
        self._unsharded: dict[int, tuple[GatheredUnit, list[Checksummed]]] = {}  # By unit.
        self._checksums: dict[int, Tensor] = {}  # By bucket id, of the weights as last updated.
        self._ends = [slot_ends(b, range(b.size), plan.device) for b in plan.layout.buckets]
        self._edits = Edits()
        self._versions: dict[int, int] = {}  # On a device, those of the unsharded parameters.
        self.read_remote: Callable[[int], Tensor] | None = None
        self._copies = GatheredCopies(self._edits)
        self._addressed: list[Tensor] = []  # Copies that must stay until the weights change.
        self._all_unsharded = self._in_graph_pass = False
        # Only forward and backward may get rounded weights. The script's reads are exact.
        self._rounds = plan.gather_dtype != "auto"
        self._is_unsharding_all = self._copies_are_rounded = False
        self._depth = 0  # How many modules above the blocks are running forward.
        self._outer: list[int] = []  # The outer units that are unsharded.
        self.remove_hooks: Callable[[], None] = lambda: None
        self._retire = weakref.finalize(self, self._coordinator.retired.add, cache.engine_id)
        self._retire.atexit = False

    # Called by the forward hooks and by autograd

    def enter(self, unit: str) -> None:
        if self._all_unsharded:
            return
        self._begin_forward()
        unit_id = self._cache.unit_ids.get(unit)
        if torch.is_grad_enabled():
            self._check_modes(unit_id)
        self._depth += unit == ROOT_UNIT
        if unit != ROOT_UNIT:
            self._switch_outer(None)
        if unit_id is not None:
            self._unshard_unit(unit_id, detect_edits=True)
        if unit == ROOT_UNIT and self._depth == 1 and not in_backward():
            self._switch_outer(Ends.BEFORE)

    def leave(self, unit: str, completed: bool) -> None:
        if self._all_unsharded:
            return
        if (unit_id := self._cache.unit_ids.get(unit)) is not None:
            with outside_modes():
                self._reshard_unit(unit_id)
        is_forward = completed and not in_backward()
        self._depth = max(self._depth - (unit == ROOT_UNIT), 0)  # `enter` may have raised.
        try:
            if not self._depth:
                self._switch_outer(None)
            elif is_forward and [unit_id] == self._cache.blocks[-1:]:
                self._switch_outer(Ends.AFTER)
        finally:
            self._coordinator.end_pass(self._timeout, is_forward)

    def gather_for_backward(self, index: int, generation: int) -> Tensor:
        if generation != self.generations[index]:
            raise saved_tensors.modified_error(f"parameter {self._specs[index].name!r}")
        if not self._retire.alive:  # The model was unsharded permanently after the forward pass.
            return self._parameters[index].detach()
        return self._gather_unit_of(index, backward=True).weights[index]

    # Called by compiled graphs

    def begin_graph_pass(self) -> None:
        if not self._coordinator.in_pass and not self._all_unsharded:
            self._in_graph_pass = True
            self._begin_forward()

    def end_graph_pass(self) -> None:
        if self._in_graph_pass:
            self._in_graph_pass = False
            self._coordinator.end_pass(self._timeout, completed=True)

    def generation_of(self, parameters: Sequence[nn.Parameter]) -> int:
        return sum(self.generations[self._indices[id(parameter)]] for parameter in parameters)

    def copy_for_graph(self, parameters: Sequence[nn.Parameter], generation: int) -> list[Tensor]:
        """The values of some parameters, which `generation_of` must still give."""
        slots = [self._layout.slots[self._indices[id(parameter)]] for parameter in parameters]
        if generation != self.generation_of(parameters):
            raise saved_tensors.modified_error(f"a parameter beside {slots[0].spec.name!r}")
        if not self._retire.alive:
            return [p.detach().clone(memory_format=torch.contiguous_format) for p in parameters]
        buffers: dict[int, Tensor] = {}
        for slot in slots:
            if slot.bucket_id not in buffers:
                buffers |= self._gather_unit_of(slot.index, in_backward()).buffers
        return [
            slot.shaped(buffers[slot.bucket_id]).clone(memory_format=torch.contiguous_format)
            for slot in slots
        ]

    # Called by resharded parameters

    def unshard(self, parameter: nn.Parameter) -> Tensor:
        if self._unshard_in_place(parameter):
            return parameter
        return link_to_parameter(parameter, self._copy_of(self._indices[id(parameter)], None))

    def unshard_alone(self, parameter: nn.Parameter) -> Tensor:
        read = None if self._coordinator.in_pass else self.read_remote
        return self._copy_of(self._indices[id(parameter)], read)

    def address_of(self, parameter: nn.Parameter) -> int:
        """Between passes, scripts compare addresses to find tied weights."""
        if self._unshard_in_place(parameter):
            return parameter.data_ptr()
        if self._coordinator.in_pass:  # To keep the copies that kernels ask for would undo stage 3.
            return super().address_of(parameter)
        self._addressed.append(self.unshard_alone(parameter))
        return self._addressed[-1].data_ptr()

    def _unshard_in_place(self, parameter: nn.Parameter) -> bool:
        """An embedding or a head that forward uses out of order stays until the next block."""
        spec = self.spec_of(parameter)
        if not (spec.ends and self._depth) or in_backward():
            return False
        self._outer.append(unit := self._cache.unit_ids[spec.unit])
        self._unshard_unit(unit, detect_edits=True)
        return True

    def operation(self) -> AbstractContextManager[object]:
        return saved_tensors.install_hooks()

    def assign(self, parameter: nn.Parameter, values: Tensor) -> None:
        if values.shape != parameter.shape:
            raise resized_error([self.spec_of(parameter).name])
        index, values = self._indices[id(parameter)], values.detach()
        old = self._copy_of(index, None)
        if (values.dtype, values.device) != (old.dtype, old.device):
            self._edits.lost.add(index)
        elif not values.is_set_to(old):
            with outside_modes():
                self._copies.replace(self._layout.slots[index], values, self._device, self)

    # Called by the placement

    def adopt(self, bucket: Bucket) -> None:
        """Reshards the parameters of a bucket whose initial weights have been loaded."""
        for slot in bucket.slots:
            self._reshard(slot.index, self._placeholders[slot.index])

    def note_update(self, indices: Iterable[int]) -> None:
        for index in indices:
            self.generations[index] += 1
            self._checksums.pop(self._layout.slots[index].bucket_id, None)
        for index in [i for i, edit in self._edits.by_index.items() if edit.is_undone]:
            del self._edits.by_index[index]
        self._drop_gathered()

    def set_checksums(self, buckets: Sequence[Bucket], checksums: Tensor) -> None:
        """Saves the next forward pass from taking each full weight's checksum before its block."""
        parts = checksums.split([len(bucket.slots) for bucket in buckets])
        self._checksums.update(zip((bucket.id for bucket in buckets), parts, strict=True))

    def find_edits(self) -> Callable[[], dict[int, bool]]:
        self._copies.check_all()
        self._edits.start_reading()

        def finish() -> dict[int, bool]:
            self._edits.sync_device()
            self._report_lost_edits()
            return {index: True for index, e in self._edits.by_index.items() if not e.is_undone}

        return finish

    def edited_values(self, index: int) -> Tensor:
        return self._edits.by_index[index].values

    def end_edits(self) -> None:
        self._edits.clear()
        self._drop_gathered()

    @contextmanager
    def gathered(self, writable: bool) -> Iterator[None]:
        self._unshard_all(detect_edits=not writable)
        try:
            yield
        finally:
            self._all_unsharded = False
            for unit in range(len(self._layout.units)):
                self._reshard_unit(unit, edits_expected=writable, may_wait=True)
            self._edits.sync_device()
            self._cache.clear()
            # A graph built in the block holds the parameters themselves, which now have no values.
            torch.autograd.graph.increment_version(list(self._parameters))

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Makes the parameters ordinary, as an unfused optimizer's step binds them to shards."""
        for parameter, kind in zip(self._parameters, self._classes, strict=True):
            parameter.__class__ = kind._ordinary
        try:
            yield
        finally:
            for parameter, kind in zip(self._parameters, self._classes, strict=True):
                parameter.__class__ = kind

    def unshard_permanently(self) -> None:
        """After a rank failure, parameters stay resharded and raise it."""
        with suppress(RankFailure), self._coordinator.run_pass(RankState.FORWARD, self._timeout):
            self._unshard_all(detect_edits=False)
            for gathered, _ in self._unsharded.values():
                for weight in gathered.weights.values():
                    saved_tensors.unregister_weight(weight)
            self._unsharded.clear()
            self._cache.users.clear()
            self._drop_gathered()
            self._edits.clear()
            self._copies = GatheredCopies(self._edits)
            self._retire()
            self.remove_hooks()

    def _begin_forward(self) -> None:
        is_outermost = not self._coordinator.in_pass
        self._coordinator.begin_pass(RankState.FORWARD)
        if is_outermost and self._copies:
            self._copies.check_all()

    def _copy_of(self, index: int, read: Callable[[int], Tensor] | None) -> Tensor:
        """It comes from `read` if that is given, and otherwise from an all-gather."""
        with outside_modes():
            self._copies.free_unused(only_recent=True)
            in_pass = self._coordinator.in_pass
            if self._rounds and self._copies_are_rounded != in_pass:
                self._copies.check_all()
                self._copies.invalidate()
                self._copies_are_rounded = in_pass
            if (copy := self._copies.get(index, in_pass)) is not None:
                return copy
            if edit := self._edits.by_index.get(index):
                source = edit.values
            elif read:
                source = self._specs[index].slicing.take(read(index))
            else:
                slot = self._layout.slots[index]
                source = slot.shaped(
                    self._gather_unit_of(index, in_backward()).buffers[slot.bucket_id]
                )
            self._copies.add(self._layout.slots[index], source, self._device, self)
            return cast(Tensor, self._copies.get(index, in_pass))

    def _gather_unit_of(self, index: int, backward: bool) -> GatheredUnit:
        return self._gather(self._cache.unit_ids[self._specs[index].unit], backward)

    def _gather(self, unit: int, backward: bool, end: Ends | None = None) -> GatheredUnit:
        is_exact, edits = self._needs_exact(), self._edits.by_index
        gathered = self._cache.get_exact(unit) if is_exact else self._cache.get(unit, backward, end)
        for slot in gathered.unit.slots if edits else ():
            if (edit := edits.get(slot.index)) and gathered.edits.get(slot.index) is not edit:
                with outside_modes():
                    slot.shaped(gathered.buffers[slot.bucket_id]).copy_(edit.values)
                gathered.edits[slot.index] = edit
        return gathered

    def _needs_exact(self) -> bool:
        is_for_script = self._is_unsharding_all or self._all_unsharded
        return self._rounds and (is_for_script or not self._coordinator.in_pass)

    def _switch_outer(self, end: Ends | None) -> None:
        """Embeddings are unsharded until the first block begins, and heads once the last has ended.

        They get no hooks, as a fused loss uses a head's weight without calling it.
        """
        while self._outer:
            with outside_modes():
                self._reshard_unit(self._outer.pop())
        for unit in {Ends.BEFORE: self._cache.before, Ends.AFTER: self._cache.after, None: []}[end]:
            self._outer.append(unit)
            self._unshard_unit(unit, detect_edits=True, end=end)

    def _unshard_all(self, detect_edits: bool) -> None:
        self._copies.check_all()
        with (
            self._coordinator.run_pass(RankState.FORWARD, self._timeout),
            patched(self, _is_unsharding_all=True),
        ):
            for unit in range(len(self._layout.units)):
                self._unshard_unit(unit, detect_edits)
        self._all_unsharded = True

    def _unshard_unit(self, unit: int, detect_edits: bool, end: Ends | None = None) -> None:
        """Points the unit's parameters into its gathered buffers. Calls may nest."""
        self._cache.users[unit] += 1
        if unit in self._unsharded:
            return
        gathered = self._gather(unit, in_backward(), end)
        checksummed: list[Checksummed] = []
        self._unsharded[unit] = gathered, checksummed
        with outside_modes():
            for index, weight in gathered.weights.items():
                parameter = self._parameters[index]
                parameter.__class__ = self._classes[index]._ordinary
                parameter.data = weight
                saved_tensors.register_weight(weight, self, index)
                if not weight.is_cpu:
                    self._versions[index] = version(parameter)
            # Only a checksum finds an edit through `.data`.
            for bucket in self._layout.units[unit].buckets if detect_edits else ():
                indices, known = [s.index for s in bucket.slots], self._checksums.get(bucket.id)
                buffer, ends = gathered.buffers[bucket.id], self._ends[bucket.id]
                is_usual = not (gathered.edits or self._needs_exact())
                checksummed.append(Checksummed(indices, buffer, ends, known if is_usual else None))
                if is_usual:
                    self._checksums[bucket.id] = checksummed[-1].checksums

    def _reshard_unit(
        self, unit: int, edits_expected: bool = False, may_wait: bool = False
    ) -> None:
        self._cache.users[unit] = max(self._cache.users[unit] - 1, 0)  # `enter` may have raised.
        if self._cache.users[unit] or unit not in self._unsharded:
            return
        gathered, checksummed = self._unsharded.pop(unit)
        parameters, versions = self._parameters, self._versions
        may_wait = may_wait or (
            bool(versions) and any(version(parameters[i]) != versions[i] for i in gathered.weights)
        )
        edited = {index for each in checksummed for index in self._edits.check(each, may_wait)}
        for index, weight in gathered.weights.items():
            parameter = parameters[index]
            moved = not parameter.is_set_to(weight) or parameter.dtype != weight.dtype
            if index in edited or (
                moved and not edits_expected and not bitwise_equal(parameter, weight)
            ):
                self._keep_edit(index, weight)
            saved_tensors.unregister_weight(weight)
            self._reshard(index, self._placeholders[index])

    def _check_modes(self, unit: int | None) -> None:
        if not saved_hooks_are_enabled():
            raise ShoalError(
                "Stage 3 needs saved-tensor hooks, which torch.func turns off. Make this call "
                "inside `with engine.gathered():`, or use stage 2."
            )
        if unit is not None and torch.is_autocast_enabled(self._device.type):
            dtypes = {bucket.dtype for bucket in self._layout.units[unit].buckets}
            if dtypes == {torch.float32}:
                warnings.warn(
                    "Under autocast, every rank keeps a cast of all the weights for backward, "
                    "which undoes stage 3. Use Config(precision=...) instead.",
                    stacklevel=1,
                )

    def _keep_edit(self, index: int, weight: Tensor) -> None:
        """For a parameter that was edited while it was unsharded."""
        values = self._parameters[index].data
        if (values.shape, values.dtype, values.device) == (
            weight.shape,
            weight.dtype,
            weight.device,
        ):
            self._copies.forget(index)
            self._edits.add(index, values, None, None)
        else:
            self._edits.lost.add(index)

    def _report_lost_edits(self) -> None:
        if lost := sorted(self._edits.lost):
            self.end_edits()
            raise lost_edit_error(self._specs[index].name for index in lost)

    def _drop_gathered(self) -> None:
        self._addressed.clear()
        self._copies.invalidate()
        self._cache.clear()
