"""The gradient as the script sees it in `.grad`, and what the script has done to it.

The ranks' sums are constant from the end of a reduction to the update. A rank only notes what the
script does meanwhile, and the step applies that once it has found all ranks' changes to be alike.
See the note in `sharding/remote_shards.py`.
"""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shoal._utils.tensors import digest
from shoal._utils.torch_internals import foreach_mul_, outside_modes, without_subclasses
from shoal.comm.control.totals import as_float, fixed_sum_of_array
from shoal.engine.final_gradient import FinalGradient, ServedGradient
from shoal.engine.sharded_grad import Operation, Scale, ShardedGrad, Zero
from shoal.errors import ShoalError
from shoal.optim import flat_ops
from shoal.optim.wrapper import Shard
from shoal.sharding.layout.buckets import count_norm_blocks
from shoal.sharding.sharded_model import ShardedModel

# What has become of a gradient: None, whole values, or the engine's after these operations.
Change = Tensor | tuple[Operation, ...] | None
_ZEROED = (Zero(),)


class Gradients:
    def __init__(self, model: ShardedModel, finish: Callable[[], FinalGradient]) -> None:
        """`finish` finishes the reduction, for a script that wants to see the result."""
        self._model, self._parameters, self._finish = model, model.parameters, finish
        self._final: FinalGradient | None = None
        self._served = ServedGradient(model)
        self._handles: dict[int, ShardedGrad] = {}
        self.methods: dict[str, Callable[[Tensor], Tensor]] = {}  # Those that an adapter adds.
        self._shown = 0  # A bit for each parameter whose `.grad` the engine has set.
        self._operations: dict[int, tuple[Operation, ...]] = {}
        self._wholes: dict[int, tuple[Tensor, str]] = {}  # Each with its digest before any edit.
        # As in torch, unless the engine has cast the parameter, or fp16 would underflow.
        self._dtypes = [
            s.dtype if s.dtype == torch.bfloat16 else s.precise_dtype for s in model.specs
        ]
        for index in model.downcast:
            self._dtypes[index] = model.specs[index].precise_dtype
        self._untyped: set[int] = set()  # The 16-bit parameters whose fp32 `.grad` was ever read.
        self._squares: dict[int, int] | None = None  # Each parameter's, as a `fixed_sum`.
        model.remote.readers.update(gradient=self._served.piece, squares=self._served.squares)

    # Called by the step

    @property
    def final(self) -> FinalGradient | None:
        return self._final

    @final.setter
    def final(self, final: FinalGradient | None) -> None:
        """Slower ranks may read the last one until there is another."""
        self._final, self._served.final = final, final or self._served.final

    def stop_serving(self) -> None:
        self._served.final = None

    @property
    def reduced(self) -> FinalGradient:
        assert self.final
        return self.final

    def show(self, mask: int) -> None:
        """Gives these parameters a `.grad`, unless the script has given them its own."""
        with without_subclasses():
            for index in _members(mask & ~self._shown):
                if (parameter := self._parameters[index]).grad is None:
                    if index not in self._handles:
                        form = self._model.specs[index].like, self._dtypes[index], parameter.device
                        self._handles[index] = ShardedGrad(*form, self, index)
                    parameter.grad = self._handles[index]
        self._shown |= mask

    def show_only(self, indices: list[int]) -> None:
        """A call whose weight turned out to be 0 has given its parameters no gradient."""
        mask = sum(1 << index for index in indices)
        for index in _members(self._shown & ~mask):
            if self._parameters[index].grad is self._handles.get(index):
                self._parameters[index].grad = None
                self._operations.pop(index, None)
        self._shown &= mask
        self.show(mask)

    @property
    def is_shown(self) -> bool:
        return bool(self._shown)

    def hide(self) -> None:
        """Sets every `.grad` to None, and keeps the sums."""
        with without_subclasses():
            for parameter in self._parameters:
                parameter.grad = None
        self._shown = 0
        self._operations.clear()
        self._wholes.clear()

    def accept_fp32(self, accepts: bool) -> None:
        """Lets the script assign what it makes of an fp32 `.grad`. Backward must still round."""
        with without_subclasses():
            for parameter in (self._parameters[index] for index in self._untyped):
                parameter.grad_dtype = None if accepts else parameter.dtype

    def forget(self, kept: Iterable[int] = ()) -> None:
        """The sums are about to be overwritten. The `kept` parameters' `.grad` stays."""
        self.hide()
        self.final, self._squares, mask = None, None, sum(1 << index for index in kept)
        # A new handle takes longer than a small parameter's update, so only a held one is replaced.
        counts = {i: sys.getrefcount(each) for i, each in (self._handles | {-1: object()}).items()}
        for index, count in counts.items():
            if count > counts[-1] + 1 and not mask >> index & 1:
                self._handles.pop(index).owner = None
        self.show(mask)

    def changes(self) -> dict[int, Change]:
        """What this rank's script has done, for the parameters where it has done anything."""
        changes: dict[int, Change] = dict(self._operations)
        with without_subclasses():
            shown = [parameter.grad for parameter in self._parameters]
        for index, grad in enumerate(shown):
            if grad is None:
                changes |= {index: None} if self._shown >> index & 1 else {}
            elif grad is not self._handles.get(index):
                changes[index] = grad.values_here() if isinstance(grad, ShardedGrad) else grad
            elif self._is_edited(index):
                changes[index] = self._wholes[index][0]
        return changes

    def has_values(self, changes: dict[int, Change]) -> bool:
        """Whether anything is left but None and zeros."""
        is_gone = (_is_empty(changes.get(index, ())) for index in _members(self._shown))
        return not all(is_gone) or any(isinstance(each, Tensor) for each in changes.values())

    def is_cleared(self) -> bool:
        return bool(self._shown) and not self.has_values(self.changes())

    def describe(self, changes: dict[int, Change]) -> dict[str, str]:
        """In a form that is equal on ranks that have done the same."""
        return {
            f"the `.grad` of {self._model.specs[index].name!r}": _describe(changes[index])
            for index in sorted(changes)
        }

    def remaining(self, changes: dict[int, Change]) -> list[int]:
        """The parameters whose `.grad` is not None."""
        candidates = {*_members(self._shown), *changes}
        return sorted(index for index in candidates if changes.get(index, ()) is not None)

    def take_shards(self, changes: dict[int, Change]) -> dict[int, Tensor | None]:
        """Copies of this rank's shards of the `remaining` gradients, or None for zeros."""
        spans, shards = self._model.placement.updated_spans, self.final.shards if self.final else {}
        taken: dict[int, Tensor | None] = dict.fromkeys(self.remaining(changes))
        with outside_modes():
            for index in taken.keys() & spans.keys():
                if isinstance(change := changes.get(index, ()), Tensor):
                    taken[index] = self._shard_of(index, change)
                elif self.final and index in shards and not _is_empty(change):
                    taken[index] = _apply(shards[index].gradient / self.final.divisor, change or ())
        return taken

    def common_factor(self, changes: dict[int, Change]) -> float | None:
        """The factor, if the script has done nothing but scale all gradients by it."""
        assert self.final
        if not changes:
            return 1.0
        factors = {repr(_factor_of(changes.get(index, ()))) for index in self.final.indices}
        is_common = len(factors) == 1 and len(changes) == len(self.final.indices)
        return _factor_of(next(iter(changes.values()))) if is_common else None

    def note_factor(self, factor: float) -> None:
        """The update has applied this in place of the `common_factor`."""
        assert self.final
        self._operations = dict.fromkeys(
            self.final.indices if factor != 1 else (), (Scale(factor),)
        )
        self._wholes.clear()

    def apply_in_place(self, changes: dict[int, Change]) -> tuple[dict[int, Shard], list[int]]:
        """Divides the sums, and writes the changes to them. Returns those that remain."""
        final = self.reduced
        indices = self.remaining(changes)
        shards = {index: final.shards[index] for index in indices if index in final.shards}
        with outside_modes():
            for index, shard in shards.items():
                if isinstance(change := changes.get(index, ()), Tensor):
                    shard.gradient.copy_(self._shard_of(index, change))
                else:
                    _apply(shard.gradient.div_(final.divisor), change or ())
        self.hide()
        self.show(sum(1 << index for index in indices))
        self._squares = None
        return shards, indices

    def scale_in_place(self, factor: float) -> None:
        """Divides the sums, and applies the `common_factor`."""
        final = self.reduced
        if (scale := factor / final.divisor) != 1 and final.shards:
            foreach_mul_([shard.gradient for shard in final.shards.values()], scale)
        norm, block_scale = final.norm * abs(factor), final.block_scale * abs(factor)
        self.final = replace(final, divisor=1.0, norm=norm, block_scale=block_scale)
        self._operations.clear()
        self._wholes.clear()

    def divide(self, divisor: float) -> None:
        final = self.reduced
        self.final = replace(
            final,
            divisor=final.divisor * divisor,
            norm=final.norm / divisor,
            loss=final.loss / divisor,
            block_scale=final.block_scale / divisor,
        )

    def close(self) -> None:
        """The sums stay readable until the other ranks have closed too."""
        self._served.detach()
        self._served = ServedGradient(self._model)
        self.forget()
        self.accept_fp32(False)
        for handle in self._handles.values():
            handle.owner = None

    # Called by `.grad`

    def read(self, index: int, keeps: bool = True) -> Tensor:
        """The whole gradient. If the rank `keeps` it, edits count."""
        if (spec := self._model.specs[index]).is_sliced and keeps:
            raise ShoalError(
                f"This rank has only a slice of {spec.name!r}, so its `.grad` can only be scaled, "
                "clamped or zeroed, and give its norm. Use parameter.register_hook() for the slice."
            )
        if index in self._wholes:
            return self._wholes[index][0]
        values = self._fetch(index)
        if keeps:
            self._wholes[index] = values, digest(values)
        if keeps and values.dtype != spec.dtype:
            with without_subclasses():
                self._parameters[index].grad_dtype = None
            self._untyped.add(index)
        return values

    def apply(self, index: int, operation: Operation) -> None:
        if is_zero := isinstance(operation, Zero):
            self._operations.pop(index, None)
        elif not self.final:
            self._finish()
        earlier = self._operations.get(index, ())
        if isinstance(operation, Scale) and earlier and isinstance(earlier[-1], Scale):
            self._operations[index] = *earlier[:-1], Scale(earlier[-1].factor * operation.factor)
        else:
            self._operations[index] = *earlier, operation
        if index not in self._wholes:
            return
        values, _ = self._wholes[index]
        with outside_modes():
            if not is_zero and self._is_edited(index):
                operation.apply(values)
                self._wholes[index] = values, ""
            else:  # It must round as on a rank that reads it only later.
                self._wholes[index] = values, digest(values.copy_(self._fetch(index)))

    def norm(self, indices: Sequence[int]) -> float:
        """The L2 norm. It has the same bits on all ranks, whatever each has read."""
        final = self.final or self._finish()
        factors = {
            index: None if self._is_edited(index) else _factor_of(self._operations.get(index, ()))
            for index in indices
        }
        factor = factors[indices[0]]
        is_all = len(factors) == len(indices) and factors.keys() == set(final.indices)
        if is_all and factor is not None and all(each == factor for each in factors.values()):
            return final.norm * abs(factor)
        return math.hypot(*(self._norm_of(index, factors[index], final) for index in indices))

    def _norm_of(self, index: int, factor: float | None, final: FinalGradient) -> float:
        if factor is None:
            spec = self._model.specs[index]
            flat = self.read(index, keeps=False).to("cpu", spec.precise_dtype).reshape(-1)
            squares = flat.new_empty(count_norm_blocks(len(flat)), dtype=torch.float64)
            flat_ops.square_blocks([(flat.contiguous(), squares)])
            return math.sqrt(as_float(fixed_sum_of_array(squares.numpy())))
        if self._squares is None:
            squares_by_index: dict[int, int] = {}
            for theirs in self._model.remote.ask("squares"):
                for each, total in theirs:
                    squares_by_index[each] = squares_by_index.get(each, 0) + int(total, 16)
            self._squares = squares_by_index
        return math.sqrt(as_float(self._squares.get(index, 0))) * final.block_scale * abs(factor)

    def _fetch(self, index: int) -> Tensor:
        precise = self._fetch_precise(index)
        with outside_modes():
            return precise.to(self._dtypes[index])

    def _fetch_precise(self, index: int) -> Tensor:
        model, spec = self._model, self._model.specs[index]
        operations, device = self._operations.get(index, ()), model.placement.device
        final = None if operations[:1] == _ZEROED else self.final or self._finish()
        with outside_modes():
            if not final or index not in final.indices or not spec.size:
                like = spec.like.new_empty(spec.full_shape) if spec.is_sliced else spec.like
                return _apply(
                    torch.zeros_like(like, dtype=spec.precise_dtype, device=device), operations
                )
            visible = None if spec.is_sliced else model.placement.whole_gradient(index)
            if visible is None:
                sums = model.remote.read_whole("gradient", index)["values"].to(device)
                return _apply(sums.div_(final.divisor), operations)
            return _apply(spec.shaped(visible) / final.divisor, operations)

    def _is_edited(self, index: int) -> bool:
        return index in self._wholes and digest(self._wholes[index][0]) != self._wholes[index][1]

    def _shard_of(self, index: int, whole: Tensor) -> Tensor:
        spec, span = self._model.specs[index], self._model.placement.updated_spans[index]
        flat = spec.flatten(whole.detach().to_dense())[span.start : span.stop]
        return flat.to(self._model.optimizer_device, spec.precise_dtype, copy=True)


def _members(mask: int) -> list[int]:
    return [index for index, bit in enumerate(bin(mask)[:1:-1]) if bit == "1"]


def _is_empty(change: Change) -> bool:
    return change is None or (isinstance(change, tuple) and change == _ZEROED)


def _factor_of(change: Change) -> float | None:
    if not isinstance(change, tuple) or len(change) > 1:
        return None
    return 1.0 if not change else change[0].factor if isinstance(change[0], Scale) else None


def _describe(change: Change) -> str:
    if isinstance(change, Tensor):
        return f"edited, with digest {digest(change)}"
    return "None" if change is None else " and ".join(map(repr, change))


def _apply(values: Tensor, operations: Iterable[Operation]) -> Tensor:
    for operation in operations:
        operation.apply(values)
    return values
