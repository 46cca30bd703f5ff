"""ZenFlow (Lan et al., 2025): a matrix's important columns are updated at once, and the rest later.

The *chosen* columns have packed master weights, and state of their own that starts afresh with each
choice. A pass over scattered columns costs as much as one over all, so most steps make none. A
thread picks their gradients out as those arrive, and the device gets only their new values.

For all other columns, a thread adds up the gradients of a *window* of steps. Another works out the
optimizer's change from their mean, beside the next forward and backward. The next step applies it.

Each matrix counts its own steps, so all ranks know where it stands from the gradients that it got.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shoal import config
from shoal._native import StateFormat
from shoal._utils.background import Background
from shoal._utils.torch_internals import version
from shoal.optim import flat_ops
from shoal.optim.fused import ARRAY_NAMES, FusedState, FusedWrapper
from shoal.optim.state_formats import StoredArray
from shoal.optim.wrapper import Group, OptimizerWrapper, Shard
from shoal.sharding.layout.buckets import Bucket
from shoal.sharding.method_state import ArrayPart, Method, SavedState
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.bucket_reducer import SumListener
from shoal.sharding.partitioned.placement import PartitionedPlacement
from shoal.system import transfers

_CPU = torch.device("cpu")


class _Chosen:
    """The chosen elements of this rank's shard of a matrix."""

    def __init__(self, columns: Tensor, width: int, span: range, device: torch.device) -> None:
        rows = torch.arange(span.start // width, -(-span.stop // width), device=_CPU)
        places = (rows[:, None] * width + columns).flatten()
        # How many of the matrix's come before these.
        self.start = span.start // width * len(columns) + int((places < span.start).sum())
        self.places = places[(span.start <= places) & (places < span.stop)] - span.start
        self.on_device, self.state = transfers.upload(self.places, device), FusedState()
        self.master: Tensor | None = None
        self._gradient: tuple[int, Tensor] | None = None  # With the version of the sums.

    def pick_gradient(self, sums: Tensor) -> Tensor:
        if not self._gradient or self._gradient[0] != version(sums):
            self._gradient = version(sums), sums.index_select(0, self.places)
        return self._gradient[1]

    def add_array(self, name: str, dtype: torch.dtype) -> Tensor:
        zeros = torch.zeros_like(self.places, dtype=dtype)
        self.state.arrays[name] = StoredArray(zeros, StateFormat.PLAIN, True)
        return zeros

    def update(self, shard: Shard, wrapper: FusedWrapper, group: Group, scale: float) -> Tensor:
        """Returns their new weights, and leaves the shard as it is."""
        for name in set(wrapper.array_names(group)) - self.state.arrays.keys():
            self.add_array(name, shard.master.dtype)
        if self.master is None:
            self.master = shard.master.index_select(0, self.places)
        gradient, self._gradient = self.pick_gradient(shard.gradient), None
        wrapper.run([(group, Shard(0, self.master, self.master, gradient), self.state)], scale)
        return self.master.to(shard.weight.dtype)

    def write_to(self, shard: Shard, weights: Tensor) -> None:
        shard.weight.index_copy_(0, self.places, weights)
        if shard.master is not shard.weight and self.master is not None:
            shard.master.index_copy_(0, self.places, self.master)


@dataclass
class _Matrix:
    """What all ranks know of one."""

    steps: int = 0
    chosen_at: int = 0  # Its steps before the latest choice.
    columns: Tensor | None = None

    def is_at_start(self, interval: int) -> bool:
        return not (self.steps - self.chosen_at) % interval


@dataclass
class _Own:
    """What this rank has for its shard of one."""

    chosen: _Chosen
    gradient: Tensor  # The window's so far.
    change: Tensor


class _Later(NamedTuple):
    """What a step leaves to the threads, for one shard."""

    own: _Own
    shard: Shard
    unwritten: Tensor | None  # The chosen weights, unless the shard has them already.
    begins_window: bool
    ends_window: tuple[FusedWrapper, Group, FusedState] | None


class ZenFlow(Method, SumListener):
    name = "zenflow"

    def __init__(
        self,
        settings: config.ZenFlow,
        placement: PartitionedPlacement,
        parameters: Sequence[nn.Parameter],
        may_patch: bool,
    ) -> None:
        """Unless it `may_patch`, forward reads the weights in host memory."""
        self._settings, self._placement, self._parameters = settings, placement, parameters
        self._window, self._specs = settings.update_interval, placement.layout.specs
        self._select_interval = math.ceil(settings.select_interval / self._window) * self._window
        self._matrices, self._own = dict[int, _Matrix](), dict[int, _Own]()
        self._thread, self._may_patch = Background("shoal-zenflow"), may_patch
        self._pending: Future[object] | None = None
        placement.reducer.listener, placement.before_read = self, self.join
        placement.before_overwrite.append(self._forget_masters)

    def on_sum(self, bucket: Bucket) -> None:
        ours = [slot.index for slot in bucket.slots if slot.index in self._own]
        for index, shard in self._placement.shards_to_write(ours).items():
            pick = partial(self._own[index].chosen.pick_gradient, shard.gradient)
            self._placement.reducer.downloads.then(pick)

    def update(
        self,
        shards: Mapping[int, Shard],
        indices: Collection[int],
        holders: Mapping[int, OptimizerWrapper],
        scale: float,
    ) -> dict[int, Shard]:
        """Returns the shards that need the usual update. All ranks call it."""
        self.join()
        matrices = {
            i: self._matrices.setdefault(i, _Matrix())
            for i in indices
            if len(self._specs[i].shape) > 1
        }
        warmup = self._settings.warmup_steps
        active = {i: m for i, m in matrices.items() if m.steps >= warmup or m.columns is not None}
        changed = {i for i, m in active.items() if i in self._own and m.is_at_start(self._window)}
        for index in changed:
            shards[index].weight.copy_(shards[index].master.add_(self._own[index].change))
        interval = self._select_interval
        self._choose(
            [i for i, m in active.items() if m.columns is None or m.is_at_start(interval)], shards
        )
        groups = {p: group for each in set(holders.values()) for group, p in each.parameters()}
        later = [
            self._update_chosen(
                i, shards[i], holders[i], groups[self._parameters[i]], scale, i in changed
            )
            for i in active
            if i in shards
        ]
        for matrix in matrices.values():
            matrix.steps += 1
        added = self._placement.reducer.downloads.then(partial(_accumulate, later, scale))
        self._pending = self._thread.submit(self._finish, added, later)
        return {index: shard for index, shard in shards.items() if index not in active}

    def join(self) -> None:
        """Waits for the threads' work. Any other thread may."""
        if pending := self._pending:
            pending.result()

    def parts(self) -> Iterator[ArrayPart]:
        self.join()
        for index, matrix in self._matrices.items():
            span, columns = self._placement.updated_spans.get(index), matrix.columns
            if span and span.start == 0:
                counts = torch.tensor([matrix.steps, matrix.chosen_at], device=_CPU)
                yield ArrayPart("steps", index, 2, 0, counts)
            if not span or columns is None:
                continue
            if span.start == 0:
                yield ArrayPart("columns", index, len(columns), 0, columns)
            own, spec = self._own[index], self._specs[index]
            for name, array in own.chosen.state.arrays.items():
                yield ArrayPart(
                    name, index, spec.shape[0] * len(columns), own.chosen.start, array.codes
                )
            name = "change" if matrix.is_at_start(self._window) else "gradient"
            yield ArrayPart(name, index, spec.size, span.start, getattr(own, name))

    def restore(self, saved: SavedState) -> None:
        self.join()
        self._matrices, self._own = {}, {}
        for index in (each for each in range(len(self._specs)) if saved.size("steps", each)):
            saved.read("steps", index, 0, counts := torch.empty(2, dtype=torch.int64, device=_CPU))
            matrix = self._matrices[index] = _Matrix(*counts.tolist())
            if count := saved.size("columns", index):
                saved.read("columns", index, 0, columns := counts.new_empty(count))
                self._set_columns(index, columns)
            if not (own := self._own.get(index)):
                continue
            own.chosen.state.steps = matrix.steps - matrix.chosen_at
            for name in (name for name in ARRAY_NAMES if saved.size(name, index)):
                saved.read(
                    name, index, own.chosen.start, own.chosen.add_array(name, own.change.dtype)
                )
            for name in ("change", "gradient"):
                values = getattr(own, name).zero_()
                if saved.size(name, index):
                    saved.read(name, index, self._placement.updated_spans[index].start, values)

    def drop_pending(self) -> None:
        self.join()
        for own in self._own.values():
            own.change.zero_()
            own.gradient.zero_()

    def _choose(self, indices: Sequence[int], shards: Mapping[int, Shard]) -> None:
        """By the norms of the columns' gradients. In fp64, the order of the sums does not tell."""
        if not indices:
            return
        widths = [math.prod(self._specs[index].shape[1:]) for index in indices]
        squares = torch.zeros(sum(widths), dtype=torch.float64, device=_CPU)
        for index, own in zip(indices, squares.split(widths), strict=True):
            if shard := shards.get(index):
                before = shard.start % len(own)
                padding = before, -(before + len(shard.gradient)) % len(own)
                rows = torch.constant_pad_nd(shard.gradient, padding).view(-1, len(own))
                own.add_(torch.linalg.vector_norm(rows, dim=0, dtype=torch.float64).square_())
        self._placement.all_reduce(squares).wait()
        for index, own in zip(indices, squares.split(widths), strict=True):
            count = max(int(len(own) * self._settings.topk_ratio), 1)
            self._matrices[index].chosen_at = self._matrices[index].steps
            self._set_columns(
                index, own.float().argsort(descending=True, stable=True)[:count].sort()[0]
            )

    def _set_columns(self, index: int, columns: Tensor) -> None:
        self._matrices[index].columns, spec = columns, self._specs[index]
        if span := self._placement.updated_spans.get(index):
            chosen = _Chosen(columns, math.prod(spec.shape[1:]), span, self._placement.device)
            if index not in self._own:
                buffers = (
                    buffer_pool.allocate(len(span), spec.precise_dtype, _CPU) for _ in range(2)
                )
                self._own[index] = _Own(chosen, *buffers)
            self._own[index].chosen = chosen

    def _update_chosen(
        self,
        index: int,
        shard: Shard,
        wrapper: OptimizerWrapper,
        group: Group,
        scale: float,
        has_changed: bool,
    ) -> _Later:
        assert isinstance(wrapper, FusedWrapper)
        own, matrix, wrapper.join = self._own[index], self._matrices[index], self.join
        weights = own.chosen.update(shard, wrapper, group, scale)
        if is_patched := self._may_patch and not has_changed:
            self._placement.patch(index, own.chosen.on_device, weights)
        else:
            own.chosen.write_to(shard, weights)
        place = (matrix.steps - matrix.chosen_at) % self._window
        slow = group | {"lr": float(group["lr"]) * self._settings.lr_factor}
        update = wrapper, slow, wrapper.fused_state(self._parameters[index])
        return _Later(
            own,
            shard,
            weights if is_patched else None,
            place == 0,
            update if place == self._window - 1 else None,
        )

    def _finish(self, added: Future[object] | None, work: Sequence[_Later]) -> None:
        assert added
        added.result()
        for own, shard, unwritten, _, ends_window in work:
            if unwritten is not None:
                own.chosen.write_to(shard, unwritten)
            if ends_window:
                (wrapper, group, state), change = ends_window, own.change.copy_(shard.master)
                wrapper.run(
                    [(group, Shard(shard.start, change, change, own.gradient), state)],
                    1 / self._window,
                )
                change.sub_(shard.master).index_fill_(0, own.chosen.places, 0)

    def _forget_masters(self, indices: Collection[int]) -> None:
        self.join()
        for index in self._own.keys() & indices:
            self._own[index].chosen.master = None


def _accumulate(work: Sequence[_Later], scale: float) -> None:
    """It runs on the thread of the downloads, and so before the next can overwrite the sums."""
    for each in work:
        flat_ops.accumulate(each.own.gradient, each.shard.gradient, scale, each.begins_window)
