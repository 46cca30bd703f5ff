"""ZenFlow (Lan et al., 2025): a matrix's important columns are updated at once, and the rest later.

The *chosen* columns have state of their own, packed, which starts afresh with each choice. For all
others, a thread adds up the gradients of a *window* of steps. Another works out the optimizer's
change from their mean, while the next forward and backward run, and the next step applies it.

Each matrix counts its own steps, so all ranks know where it stands from the gradients that it got.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from shoal import config
from shoal._native import StateFormat
from shoal.optim import flat_ops
from shoal.optim.fused import ARRAY_NAMES, FusedState, FusedWrapper
from shoal.optim.state_formats import StoredArray
from shoal.optim.wrapper import Group, OptimizerWrapper, Shard
from shoal.sharding.method_state import ArrayPart, Method, SavedState
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.placement import PartitionedPlacement

_CPU = torch.device("cpu")


@dataclass
class _Matrix:
    """Its first three fields are the same on all ranks, and the others are for this one's shard."""

    steps: int = 0
    chosen_at: int = 0
    columns: Tensor | None = None
    places: Tensor | None = None  # Of the chosen elements.
    start: int = 0  # How many of those come before the shard.
    state: FusedState = field(default_factory=FusedState)
    gradient: Tensor | None = None  # The window's so far.
    change: Tensor | None = None


class ZenFlow(Method):
    name = "zenflow"

    def __init__(
        self,
        settings: config.ZenFlow,
        placement: PartitionedPlacement,
        parameters: Sequence[nn.Parameter],
    ) -> None:
        self._settings, self._placement, self._parameters = settings, placement, parameters
        self._window, self._specs = settings.update_interval, placement.layout.specs
        self._select_interval = math.ceil(settings.select_interval / self._window) * self._window
        self._matrices: dict[int, _Matrix] = {}
        self._thread = ThreadPoolExecutor(1, "shoal-zenflow")
        self._pending: list[Future[None]] = []
        placement.before_overwrite.append(lambda _: self.wait())

    def update(
        self,
        shards: Mapping[int, Shard],
        indices: Collection[int],
        holders: Mapping[int, OptimizerWrapper],
        scale: float,
    ) -> dict[int, Shard]:
        """Returns the shards that need the usual update. All ranks call it."""
        self.wait()
        active = {}
        for index in (each for each in indices if len(self._specs[each].shape) > 1):
            matrix = self._matrices.setdefault(index, _Matrix())
            if matrix.steps >= self._settings.warmup_steps or matrix.columns is not None:
                active[index] = matrix
            matrix.steps += 1
        for index in active.keys() & shards.keys():
            if self._begins_window(matrix := active[index]) and matrix.change is not None:
                shards[index].weight.copy_(shards[index].master.add_(matrix.change))
        self._choose({i: m for i, m in active.items() if self._must_choose(m)}, shards)
        groups = {p: group for each in set(holders.values()) for group, p in each.parameters()}
        later = []
        for index in (each for each in active if each in shards):
            wrapper, group = holders[index], dict(groups[self._parameters[index]])
            assert isinstance(wrapper, FusedWrapper)
            group["lr"], wrapper.wait = float(group["lr"]), self.wait
            self._update_chosen(active[index], shards[index], wrapper, group, scale)
            later.append((index, shards[index], wrapper, group))
        added = self._placement.reducer.downloads.then(partial(self._accumulate, later, scale))
        self._pending.append(self._thread.submit(self._end_windows, added, later))
        return {index: shard for index, shard in shards.items() if index not in active}

    def wait(self) -> None:
        """Any thread may."""
        for future in list(self._pending):
            future.result()
        self._pending = [each for each in self._pending if not each.done()]

    def parts(self) -> Iterator[ArrayPart]:
        self.wait()
        for index, matrix in self._matrices.items():
            if not (span := self._placement.updated_spans.get(index)):
                continue
            size, columns = self._specs[index].size, matrix.columns
            if span.start == 0:
                yield ArrayPart(
                    "steps", index, 2, 0, torch.tensor([matrix.steps, matrix.chosen_at])
                )
            if columns is None:
                continue
            if span.start == 0:
                yield ArrayPart("columns", index, len(columns), 0, columns)
            chosen = self._specs[index].shape[0] * len(columns)
            for name, array in matrix.state.arrays.items():
                yield ArrayPart(name, index, chosen, matrix.start, array.codes)
            has_ended = not (matrix.steps - matrix.chosen_at) % self._window
            name, values = ("change", matrix.change) if has_ended else ("gradient", matrix.gradient)
            assert values is not None
            yield ArrayPart(name, index, size, span.start, values)

    def restore(self, saved: SavedState) -> None:
        self.wait()
        self._matrices = {i: _Matrix() for i in range(len(self._specs)) if saved.size("steps", i)}
        for index, matrix in self._matrices.items():
            saved.read("steps", index, 0, counts := torch.empty(2, dtype=torch.int64, device=_CPU))
            matrix.steps, chosen_at = counts.tolist()
            if not (count := saved.size("columns", index)):
                continue
            saved.read("columns", index, 0, columns := counts.new_empty(count))
            self._set_columns(index, matrix, columns, chosen_at)
            if matrix.places is None:
                continue
            matrix.state.steps, span = (
                matrix.steps - chosen_at,
                self._placement.updated_spans[index],
            )
            for name in (name for name in ARRAY_NAMES if saved.size(name, index)):
                values = self._add_array(matrix, name, self._specs[index].precise_dtype)
                saved.read(name, index, matrix.start, values)
            for name in ("change", "gradient"):
                values = getattr(matrix, name).zero_()
                if saved.size(name, index):
                    saved.read(name, index, span.start, values)

    def _must_choose(self, matrix: _Matrix) -> bool:
        return (
            matrix.columns is None
            or not (matrix.steps - 1 - matrix.chosen_at) % self._select_interval
        )

    def _choose(self, matrices: Mapping[int, _Matrix], shards: Mapping[int, Shard]) -> None:
        """By the norms of the columns' gradients. In fp64, the order of the sums does not tell."""
        if not matrices:
            return
        widths = [math.prod(self._specs[index].shape[1:]) for index in matrices]
        squares = torch.zeros(sum(widths), dtype=torch.float64, device=_CPU)
        for index, own in zip(matrices, squares.split(widths), strict=True):
            if shard := shards.get(index):
                before = shard.start % len(own)
                padding = before, -(before + len(shard.gradient)) % len(own)
                rows = torch.constant_pad_nd(shard.gradient, padding).view(-1, len(own))
                own += torch.linalg.vector_norm(rows, dim=0, dtype=torch.float64).square_()
        self._placement.all_reduce(squares).wait()
        for (index, matrix), own in zip(matrices.items(), squares.split(widths), strict=True):
            count = max(int(len(own) * self._settings.topk_ratio), 1)
            columns = own.float().argsort(descending=True, stable=True)[:count].sort().values
            self._set_columns(index, matrix, columns, matrix.steps - 1)

    def _set_columns(self, index: int, matrix: _Matrix, columns: Tensor, step: int) -> None:
        matrix.columns, matrix.chosen_at, matrix.state = columns, step, FusedState()
        if not (span := self._placement.updated_spans.get(index)):
            return
        spec, width = self._specs[index], math.prod(self._specs[index].shape[1:])
        first = span.start // width
        places = (
            torch.arange(first, -(-span.stop // width), device=_CPU)[:, None] * width + columns
        ).flatten()
        matrix.start = first * len(columns) + int((places < span.start).sum())
        matrix.places = places[(span.start <= places) & (places < span.stop)] - span.start
        if matrix.gradient is None:
            matrix.gradient = buffer_pool.allocate(len(span), spec.precise_dtype, _CPU)
            matrix.change = buffer_pool.allocate(len(span), spec.precise_dtype, _CPU)

    def _update_chosen(
        self, matrix: _Matrix, shard: Shard, wrapper: FusedWrapper, group: Group, scale: float
    ) -> None:
        places = matrix.places
        assert places is not None
        for name in set(wrapper.array_names(group)) - matrix.state.arrays.keys():
            self._add_array(matrix, name, shard.master.dtype)
        master, gradient = (each.index_select(0, places) for each in (shard.master, shard.gradient))
        wrapper.run([(group, Shard(0, master, master, gradient), matrix.state)], scale)
        shard.master.index_copy_(0, places, master)
        if shard.weight is not shard.master:
            shard.weight.index_copy_(0, places, master.to(shard.weight.dtype))

    @staticmethod
    def _add_array(matrix: _Matrix, name: str, dtype: torch.dtype) -> Tensor:
        assert matrix.places is not None
        zeros = torch.zeros_like(matrix.places, dtype=dtype)
        matrix.state.arrays[name] = StoredArray(zeros, StateFormat.PLAIN, True)
        return zeros

    def _accumulate(self, work: "_Work", scale: float) -> None:
        """It runs before the next gradient can overwrite the sums."""
        for index, shard, _, _ in work:
            matrix = self._matrices[index]
            assert matrix.gradient is not None
            flat_ops.accumulate(matrix.gradient, shard.gradient, scale, self._begins_window(matrix))

    def _begins_window(self, matrix: _Matrix) -> bool:
        return not (matrix.steps - 1 - matrix.chosen_at) % self._window

    def _end_windows(self, added: Future[None] | None, work: "_Work") -> None:
        assert added
        added.result()
        for index, shard, wrapper, group in work:
            matrix, state = self._matrices[index], wrapper.fused_state(self._parameters[index])
            if (matrix.steps - matrix.chosen_at) % self._window:
                continue
            assert not (matrix.change is None or matrix.gradient is None or matrix.places is None)
            change = matrix.change.copy_(shard.master)
            wrapper.run(
                [(group, Shard(shard.start, change, change, matrix.gradient), state)],
                1 / self._window,
            )
            change.sub_(shard.master).index_fill_(0, matrix.places, 0)


_Work = Sequence[tuple[int, Shard, FusedWrapper, Group]]
