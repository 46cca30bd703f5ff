"""On one host, the optimizers' state lies in shared memory beside the weights and the gradient.

So every rank holds everything, and no copy is needed. The kernels keep a journal (`Journal` in
csrc/kernels/loops.h), by which any rank can finish the update of one that was killed in it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from shoal import _native
from shoal._native import NORM_BLOCK, STATE_BLOCK, UNDO_SLOT_BYTES, StateFormat
from shoal.checkpoint.engine_state import EngineState
from shoal.checkpoint.save.holding import Holding
from shoal.engine.final_gradient import FinalGradient
from shoal.engine.survival.progress import Progress
from shoal.engine.survival.redundancy import Redundancy
from shoal.optim import state_formats
from shoal.optim.fused import SIGNED, FusedState, FusedWrapper
from shoal.optim.state_formats import StoredArray
from shoal.optim.stores import MAX_ARRAYS
from shoal.optim.wrapper import OptimizerWrapper, Shard, State, StateArray
from shoal.sharding.context import EngineContext
from shoal.sharding.layout.buckets import Bucket, Role
from shoal.sharding.shared.arena import Arena, trained_first
from shoal.sharding.shared.placement import SharedPlacement

_POSITIONS = {"exp_avg": 0, "momentum_buffer": 0, "exp_avg_sq": 1, "max_exp_avg_sq": 2}
_HEADER_BYTES = 128  # It has the number of the latest update that any rank has begun.


def can_share_state(context: EngineContext) -> bool:
    is_one_copy = context.is_shared and context.mesh.partition.size == context.channel.size
    return is_one_copy and all(isinstance(each, FusedWrapper) for each in context.wrappers)


@dataclass(frozen=True)
class _Shard:
    owner: "SharedState"
    index: int
    span: range

    def array(self, name: str, form: StateFormat) -> StoredArray:
        return self.owner.find_array(self.index, self.span, name, form)

    def keep_journal(self, update: _native.Update) -> None:
        self.owner.keep_journal(update, self.index, self.span.start)


class SharedState(Redundancy):
    def __init__(self, state: EngineState, context: EngineContext) -> None:
        super().__init__(state, context)
        channel, layout, old = state.channel, self._placement.layout, context.inherited or {}
        self._form = state_formats.FORMATS[context.config.optimizer_state]
        buckets = trained_first(each for each in layout.buckets if each.role.is_updatable)
        self._arenas = [
            Arena(channel, buckets, self._code_dtype, old.get(f"state {at}"))
            for at in range(MAX_ARRAYS)
        ]
        placement = cast(SharedPlacement, self._placement)  # These two must outlive it.
        self._rounded, self._sums = placement.rounded_weights, placement.reducer.sums
        if context.ordered and context.wrappers:
            self.progress = Progress(state, placement.reducer, old.get("ledger"))
        self._starts, size = dict[int, int](), 0  # Of the parameters, as if all lay in a row.
        for slot in (slot for bucket in buckets for slot in bucket.slots):
            self._starts[slot.index], size = size, size + slot.spec.padded_size
        self._blocks = size // STATE_BLOCK
        self._tops = channel.new_segment(2 * MAX_ARRAYS * self._blocks, old.get("tops"))
        threads = channel.all_gather(torch.get_num_threads())
        self._own_slots = sum(threads[: channel.rank]), threads[channel.rank]
        self._slots_at = _HEADER_BYTES + -(-8 * size // NORM_BLOCK // _HEADER_BYTES) * _HEADER_BYTES
        self._journal = channel.new_segment(self._slots_at + sum(threads) * UNDO_SLOT_BYTES)
        self._begun = _view(self._journal, torch.int64)[:1]
        self._address, self._number = self._begun.data_ptr(), 0
        self._pending: tuple[Sequence[OptimizerWrapper], list[int], float] | None = None
        with channel.sync_errors():
            self._journal.commit(0, self._journal.size)
            groups = ((w, g) for w in context.wrappers for g in w.optimizer.param_groups)
            count = max((wrapper.state_arrays(group) for wrapper, group in groups), default=0)
            for arena in self._arenas[:count]:
                arena.commit_through(each for each in buckets if each.role is Role.TRAINED)
        spans, parameters = self._placement.updated_spans, state.model.parameters
        shards = {parameters[index]: _Shard(self, index, span) for index, span in spans.items()}
        for wrapper in context.wrappers:
            cast(FusedWrapper, wrapper).share_state(shards)

    def find_array(self, index: int, span: range, name: str, form: StateFormat) -> StoredArray:
        arena, tops = self._arenas[at := _POSITIONS[name]], None
        arena.commit(index)
        if form is StateFormat.BYTES:
            first = at * self._blocks + (self._starts[index] + span.start) // STATE_BLOCK
            tops = _view(self._tops, torch.int16)[first:][: -(-len(span) // STATE_BLOCK)]
        return StoredArray(arena.array(index)[span.start : span.stop], form, name in SIGNED, tops)

    def keep_journal(self, update: _native.Update, index: int, start: int) -> None:
        stamps = self._address + _HEADER_BYTES + 8 * ((self._starts[index] + start) // NORM_BLOCK)
        update.keep_journal(stamps, self._number, self._address + self._slots_at, *self._own_slots)

    def refresh(self) -> None:
        ours = [
            [index, state["step"], [name for name in state if name != "step"]]
            for index, wrapper in self._state.shards.holders.items()
            if (state := wrapper.state_of(self._state.model.parameters[index]))
        ]
        self._steps: dict[int, tuple[int, list[str]]] = {  # The steps and the arrays so far.
            index: (steps, names)
            for theirs in self._state.channel.all_gather(ours)
            for index, steps, names in theirs
        }
        # A parameter's new master weights count only once all ranks have filled their parts.
        self._weights = {i: self._whole(i) for i in range(len(self._state.model.specs))}
        self._pending = None
        super().refresh()

    def commit(self, final: FinalGradient) -> None:
        self._pending = None

    def before_update(
        self, wrappers: Sequence[OptimizerWrapper], indices: list[int], scale: float
    ) -> None:
        self._number, self._pending = self._number + 1, (wrappers, indices, scale)
        self._begun.fill_(self._number)
        known, wanted = self._state.indices, set(indices)
        for wrapper in map(_as_fused, wrappers):
            for group in wrapper.optimizer.param_groups:
                names = wrapper.array_names(group)
                for index in wanted.intersection(known[id(each)] for each in group["params"]):
                    steps, earlier = self._steps.get(index, (0, names))
                    names_now = earlier if earlier == names else list({*earlier, *names})
                    self._steps[index] = steps + bool(names), names_now
                    self._weights[index] = self._whole(index)

    def has_unknown_update(self) -> bool:
        return int(self._begun) > self._number

    def finish_update(self) -> None:
        if not self._pending:
            return
        (wrappers, indices, scale), model = self._pending, self._state.model
        wanted = set(indices)
        for wrapper in map(_as_fused, wrappers):
            work = []
            for group, parameter in wrapper.parameters():
                if (index := self._state.indices[id(parameter)]) in wanted:
                    shared = _Shard(self, index, range(model.specs[index].size))
                    steps = self._steps[index][0] - bool(wrapper.array_names(group))
                    shard = Shard(0, self._rounded[index], self._weights[index], self._sums[index])
                    work.append((group, shard, FusedState(steps, shared=shared)))
            wrapper.run(work, scale)

    def list_holdings(self, final: FinalGradient | None) -> list[Holding]:
        model, placement = self._state.model, cast(SharedPlacement, self._placement)
        spans = {index: range(spec.size) for index, spec in enumerate(model.specs)}
        states = dict[int, State]()
        for index, (steps, names) in self._steps.items():
            form = (
                self._form
                if model.specs[index].precise_dtype == torch.float32
                else StateFormat.PLAIN
            )
            arrays = {name: self.find_array(index, spans[index], name, form) for name in names}
            wrapped = {n: StateArray(model.store, a, spans[index]) for n, a in arrays.items()}
            states[index] = {"step": steps, **wrapped} if steps else {}
        gradients = {i: self._sums[i] for i in (final.indices if final else ())}
        segments = {f"state {at}": arena.segment for at, arena in enumerate(self._arenas)}
        segments |= placement.segments | {"tops": self._tops}
        segments |= {"ledger": self.progress.segment} if self.progress else {}
        weights = dict(self._weights)
        return [Holding(0, 1, model.specs, spans, weights, states, gradients, segments)]

    def _whole(self, index: int) -> Tensor:
        return cast(Tensor, self._placement.whole_weight(index))

    def _code_dtype(self, bucket: Bucket) -> torch.dtype:
        wide = bucket.master_dtype
        return state_formats.CODE_DTYPES.get(self._form, wide) if wide == torch.float32 else wide


def _as_fused(wrapper: OptimizerWrapper) -> FusedWrapper:
    assert isinstance(wrapper, FusedWrapper)
    return wrapper


def _view(segment: _native.Segment, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(segment, dtype=dtype, count=segment.size // dtype.itemsize)
