"""Updates each bucket as soon as its sum has arrived, after SuperOffload (Lian et al., 2025).

The update needs what only the step will know, so it guesses: that this backward call is the last,
as it was in the previous step, that the norm needs no clipping, and that the ranks' weights so far
give the divisor. It writes to spare buffers. The step then checks each guess, and swaps the buffers
of the buckets for which all held. The others get the usual update, so the bits are always the same.

The paper undoes a wrong update by arithmetic instead, which saves the spares but is not exact.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import version
from shoal.optim.fused import FusedState, FusedWrapper
from shoal.optim.wrapper import Group, OptimizerWrapper, Shard
from shoal.sharding.layout.buckets import Bucket
from shoal.sharding.partitioned.bucket_reducer import SumListener
from shoal.sharding.partitioned.placement import PartitionedPlacement
from shoal.system import devices
from shoal.system.transfers import Download

_PATIENCE = 50  # Steps, after which it warns if most of their updates were done again.


@dataclass
class _Guess:
    """One bucket's update. The thread fills in the last two."""

    # By index: its group's settings, its steps, and the edits of its state.
    settings: dict[int, tuple[Group, int, int]]
    scale: float = math.nan
    version: int = -1  # Of the sums that it read.


class Speculation(SumListener):
    def __init__(
        self,
        placement: PartitionedPlacement,
        parameters: Sequence[nn.Parameter],
        find_holders: Callable[[], Mapping[int, OptimizerWrapper]],
        copies: int,
    ) -> None:
        """`copies` ranks have each loss."""
        self._placement, self._parameters, self._copies = placement, parameters, copies
        self._find_holders, self._spares = find_holders, dict[int, FusedState]()
        self._divisor: float | None = None  # If it seems a constant, not the sum of the weights.
        self._last_divisor = math.nan
        self.outcomes = Counter[str]()  # The elements that were updated early, or why not.
        self._steps = 0
        placement.reducer.listener, placement.on_backward = self, self._add_weight
        placement.before_overwrite.append(lambda _: self._guesses.clear())
        self.reset()

    def reset(self) -> None:
        self._guesses: dict[int, _Guess] = {}  # By bucket id.
        self._weights: list[tuple[float, Tensor | None]] = []  # Of this rank's backward calls.
        self._reduction: tuple[Any, Tensor] | None = None
        self._total: Download | None = None
        self._groups: dict[int, Group] = {}  # By index.

    def on_last_reduction(self) -> None:
        if not self._reduction:
            device = self._placement.device
            total = torch.zeros(1, dtype=devices.widest_float(device), device=device)
            for weight, factor in self._weights:
                total += weight if factor is None else factor.to(total.dtype) * weight
            self._reduction = self._placement.all_reduce(total), total

    def on_sum(self, bucket: Bucket) -> None:
        assert self._reduction
        if not self._total:
            self._reduction[0].wait()
            self._total, self._groups = Download(self._reduction[1]), self._find_groups()
        shards = self._placement.shards_to_write([slot.index for slot in bucket.slots])
        if not shards or not shards.keys() <= self._groups.keys():
            return
        guess = self._guesses[bucket.id] = _Guess(self._describe(shards, self._groups))
        work = partial(self._run, guess, self._total, shards, self._placement.spare_shards(bucket))
        self._placement.reducer.downloads.then(work)

    def update(self, shards: Mapping[int, Shard], scale: float, divisor: float) -> dict[int, Shard]:
        """Keeps the updates that were guessed rightly, and returns the other shards."""
        left, groups = dict(shards), self._find_groups()
        for bucket in self._placement.layout.buckets_of(shards):
            ours = {slot.index: shards[slot.index] for slot in bucket.slots if slot.index in shards}
            guess = self._guesses.pop(bucket.id, None)
            if not guess or guess.settings.keys() != ours.keys():
                outcome = "their gradients came in other backward calls than in the step before"
            elif guess.version != version(next(iter(ours.values())).gradient):
                outcome = "their gradients changed after they seemed complete"
            elif guess.settings != self._describe(ours, groups):
                outcome = "the optimizer was changed after backward. Set its rate before that"
            elif guess.scale != scale:
                outcome = "the gradient was clipped, or a rank's last loss came late"
            else:
                outcome = ""
                self._placement.swap_spares(bucket)
                for index in ours:
                    state = self._wrapper(index).fused_state(self._parameters[index])
                    spare = self._spares[index]
                    state.steps = spare.steps
                    state.arrays, spare.arrays = spare.arrays, state.arrays
                    del left[index]
            self.outcomes[outcome] += sum(len(shard.master) for shard in ours.values())
        if self._total:
            is_sum = divisor == self._sum_of_weights(self._total)
            self._divisor = divisor if divisor == self._last_divisor and not is_sum else None
        self._last_divisor = divisor
        self._steps += 1
        self._warn_if_futile()
        return left

    def _run(
        self, guess: _Guess, total: Download, shards: dict[int, Shard], spares: dict[int, Shard]
    ) -> None:
        guess.version = version(next(iter(shards.values())).gradient)
        guess.scale = 1.0 / (self._divisor or self._sum_of_weights(total) or 1.0)
        for index, shard in shards.items():
            wrapper, (group, steps, _) = self._wrapper(index), guess.settings[index]
            spare = self._spares.setdefault(index, FusedState())
            source = shard.master, wrapper.fused_state(self._parameters[index])
            spare.steps = steps
            wrapper.run([(group, spares[index], spare)], guess.scale, [source])

    def _add_weight(self, weight: float, factor: Tensor | None) -> None:
        self._weights.append((weight, factor))

    def _sum_of_weights(self, total: Download) -> float:
        return float(total.get()) / self._copies

    def _wrapper(self, index: int) -> FusedWrapper:
        wrapper = self._holders[index]
        assert isinstance(wrapper, FusedWrapper)
        return wrapper

    def _find_groups(self) -> dict[int, Group]:
        """A copy of each parameter's settings."""
        self._holders = self._find_holders()
        indices = {id(self._parameters[index]): index for index in self._holders}
        groups: dict[int, Group] = {}
        for wrapper in set(self._holders.values()):
            for group in wrapper.optimizer.param_groups:
                settings = {
                    k: _copy(v) for k, v in group.items() if k not in ("params", "param_names")
                }
                groups |= {indices[id(parameter)]: settings for parameter in group["params"]}
        return groups

    def _describe(
        self, indices: Collection[int], groups: Mapping[int, Group]
    ) -> dict[int, tuple[Group, int, int]]:
        wrappers = {index: self._wrapper(index) for index in indices}
        return {
            index: (groups[index], each.fused_state(self._parameters[index]).steps, each.edits)
            for index, each in wrappers.items()
        }

    def _warn_if_futile(self) -> None:
        if self._steps == _PATIENCE and 2 * self.outcomes[""] < self.outcomes.total():
            cause = next(cause for cause, _ in self.outcomes.most_common() if cause)
            warnings.warn(
                f"Most updates of Offload(overlap=True) had to be done again, as {cause}.",
                stacklevel=1,
            )


def _copy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_copy, value))
    return value.tolist() if isinstance(value, Tensor) else value
