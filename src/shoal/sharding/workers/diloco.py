"""DiLoCo's outer step (Douillard et al., 2023), with its exchange in the background.

A worker's *change* is the outer weights less its own. Every `interval` steps a thread starts to
average those. `delay` steps later, SGD with Nesterov momentum takes the mean as the gradient of the
outer weights. Each worker then moves to them, and adds what it has learnt in the meantime. With no
delay, that is the paper's algorithm. All of this is in host memory.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal import config
from shoal._native import NORM_BLOCK
from shoal._utils.background import Background
from shoal.comm import compression
from shoal.optim.wrapper import Shard
from shoal.sharding.method_state import ArrayPart, Method, SavedState
from shoal.sharding.placement import Placement
from shoal.sharding.workers.group import WorkerGroup

_OF_EACH_WORKER = ("change", "weights")
_WINDOW = 1 << 15  # Elements. Those of an outer step's five arrays stay in the cache.


@dataclass
class _Outer:
    """The state of this rank's shard of one parameter."""

    outer: Tensor
    momentum: Tensor
    change: Tensor | None = None  # These two exist while an exchange is under way.
    mean_change: Tensor | None = None
    weights: Tensor | None = None  # The worker's own, while the model shows the workers' mean.


class DiLoCo(Method):
    name = "diloco"

    def __init__(
        self,
        settings: config.DiLoCo,
        group: WorkerGroup,
        placement: Placement,
        parameters: Sequence[Tensor],
    ) -> None:
        self._parameters = parameters
        self._settings, self._group, self._placement = settings, group, placement
        self._delay = settings.interval // 5 if settings.delay is None else settings.delay
        self._trained: set[int] = set()  # It is the same on all ranks.
        self._states: dict[int, _Outer] = {}  # Of those that this rank has a shard of.
        self._thread = Background("shoal-diloco")
        self._exchange: Future[object] | None = None
        self._overwritten: set[int] = set()  # Those whose outer weights are out of date.
        # They are kept, as faulting their pages in would take longer than the outer step.
        self._changes: Tensor | None = None
        self._means: Tensor | None = None
        placement.before_overwrite.append(self._note_overwrite)

    def average_gradients(self, shards: Mapping[int, Shard]) -> None:
        """Only in the warm-up. All ranks call it."""
        if self.count < self._settings.warmup_steps:
            self._wait()
            self._group.average([shard.gradient for shard in shards.values()])

    def before_update(self, shards: Mapping[int, Shard], indices: Collection[int]) -> None:
        """A parameter's outer weights are those that it has before its first local step."""
        self._follow_overwrites()
        is_local = self.count >= self._settings.warmup_steps
        for index in set(indices) - self._trained if is_local else ():
            self._trained.add(index)
            if shard := shards.get(index):
                outer = shard.master.to("cpu", copy=True)
                self._states[index] = _Outer(outer, torch.zeros_like(outer))

    def after_update(self) -> set[int]:
        """Returns the parameters that it has changed."""
        self._follow_overwrites()
        self.count += 1
        rounds, steps = divmod(self.count - self._settings.warmup_steps, self._settings.interval)
        if rounds > 0 and not steps:
            self._start_exchange()
        if rounds <= 0 or steps != self._delay:
            return set()
        self._wait()
        shards = self._placement.shards_to_write(self._trained)
        frozen = {index for index in self._trained if not self._parameters[index].requires_grad}
        for index, state in self._states.items():
            if state.change is None or (gradient := state.mean_change) is None:
                continue
            if index in frozen:  # It stays at the workers' mean from now on.
                _write(shards[index], state.outer - gradient)
                continue
            shard = shards[index]
            arrays = state.outer, state.momentum, state.change, gradient, shard.master.cpu()
            for window in zip(*(each.split(_WINDOW) for each in arrays), strict=True):
                self._take_outer_step(*window)
            _write(shard, arrays[-1])
            state.change = state.mean_change = None
        changed, self._trained = self._trained, self._trained - frozen
        self._states = {i: state for i, state in self._states.items() if i not in frozen}
        return changed

    def show_mean(self) -> None:
        """Gives the workers the mean of their weights until `finish_restore`. All ranks call it."""
        self._wait()
        self._follow_overwrites()
        shards = self._placement.shards_to_write(self._trained)
        own = {i: shards[i].master.to("cpu", copy=True) for i in sorted(self._states)}
        flat, means = _lay_out(own, None)
        for index, mean in means.items():
            mean.copy_(own[index])
        with self._group.guard():
            self._average(flat, "fp32")
        for index, mean in means.items():
            self._states[index].weights = own[index]
            _write(shards[index], mean)
        self._placement.publish(self._trained)

    def finish_restore(self) -> None:
        """Gives each worker its own weights back."""
        shards = self._placement.shards_to_write(self._trained)
        for index, state in self._states.items():
            if state.weights is not None:
                _write(shards[index], state.weights)
                state.weights = None
        self._placement.publish(self._trained)

    def parts(self) -> Iterator[ArrayPart]:
        group, specs = self._group, self._placement.layout.specs
        for index, state in self._states.items():
            place = index, specs[index].size, self._placement.updated_spans[index].start
            for name, values in vars(state).items():
                if values is not None and name in _OF_EACH_WORKER:
                    yield ArrayPart(name, *place, values, group.rank, group.size)
                elif values is not None and group.rank == 0:
                    yield ArrayPart(name, *place, values)

    def restore(self, saved: SavedState) -> None:
        self._wait()
        self.count, self._states, self._overwritten = saved.count, {}, set()
        specs = self._placement.layout.specs
        updatable = (index for index, spec in enumerate(specs) if spec.role.is_updatable)
        self._trained = {index for index in updatable if saved.size("outer", index)}
        for index in self._trained & self._placement.updated_spans.keys():
            span, arrays = self._placement.updated_spans[index], {}
            for name in (name for name in _Outer.__annotations__ if saved.size(name, index)):
                arrays[name] = out = torch.empty(
                    len(span), dtype=specs[index].precise_dtype, device="cpu"
                )
                copy = (self._group.rank, self._group.size) if name in _OF_EACH_WORKER else ()
                saved.read(name, index, span.start, out, *copy)
            self._states[index] = _Outer(**arrays)

    def _start_exchange(self) -> None:
        self._wait()
        shards = self._placement.shards_to_write(self._trained)
        states = sorted(self._states.items())
        outers = {index: state.outer for index, state in states}
        self._changes, changes = _lay_out(outers, self._changes)
        self._means, means = _lay_out(outers, self._means)
        for index, state in states:
            state.change = torch.sub(state.outer, shards[index].master.cpu(), out=changes[index])
            state.mean_change = means[index].copy_(state.change)
        self._exchange = self._thread.submit(self._average, self._means, self._settings.dtype)

    def _take_outer_step(
        self, outer: Tensor, momentum: Tensor, change: Tensor, gradient: Tensor, own: Tensor
    ) -> None:
        settings = self._settings
        sent = torch.sub(outer, change, out=change)  # The weights that this worker had then.
        momentum.mul_(settings.momentum).add_(gradient)
        outer.sub_(gradient.add_(momentum, alpha=settings.momentum), alpha=settings.lr)
        own.sub_(sent).add_(outer) if self._delay else own.copy_(outer)

    def _average(self, flat: Tensor, dtype: str) -> None:
        if len(flat):
            compression.all_reduce(self._group.collectives, flat, dtype)
            flat.div_(self._group.size)

    def _wait(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange:
            with self._group.guard():
                exchange.result()

    def _note_overwrite(self, indices: Collection[int]) -> None:
        """All workers are to get the same weights, which no outer step may undo or amplify."""
        for index in self._states.keys() & indices:
            state = self._states[index]
            state.change = state.mean_change = state.weights = None
            self._overwritten.add(index)

    def _follow_overwrites(self) -> None:
        for index, shard in self._placement.shards_to_write(self._overwritten).items():
            self._states[index].outer.copy_(shard.master)
        self._overwritten.clear()


def _write(shard: Shard, values: Tensor) -> None:
    shard.weight.copy_(shard.master.copy_(values))


def _lay_out(likes: Mapping[int, Tensor], old: Tensor | None) -> tuple[Tensor, dict[int, Tensor]]:
    """A flat tensor, which is `old` if that fits, and a view for each, which begins a row."""
    sizes = [len(each) + -len(each) % NORM_BLOCK for each in likes.values()]
    is_wide = any(each.dtype == torch.float64 for each in likes.values())
    dtype, flat = torch.float64 if is_wide else torch.float32, old
    if flat is None or (len(flat), flat.dtype) != (sum(sizes), dtype):
        flat = torch.empty(sum(sizes), dtype=dtype, device="cpu")
    views = {}
    for (index, like), part in zip(likes.items(), flat.split(sizes) if sizes else (), strict=True):
        views[index], part[len(like) :] = part[: len(like)], 0
    return flat, views
