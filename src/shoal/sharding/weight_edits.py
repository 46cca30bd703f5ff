"""Keeps the edits that every rank has made alike to the weights, and undoes any others.

An edit is a rank's own until the engine's next collective call. See the note in `remote_shards.py`.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from shoal._utils.formatting import describe_names
from shoal._utils.tensors import bitwise_equal, digest
from shoal._utils.torch_internals import outside_modes, own_parameters
from shoal.comm.control.channel import Channel
from shoal.errors import ShoalError
from shoal.job import job
from shoal.sharding.params.edits import lost_edit_error, sliced_edit_error, undone_edit_error
from shoal.sharding.placement import Placement


class _Owners(weakref.WeakKeyDictionary[nn.Module, weakref.ref["WeightEdits"]]):
    """The hooks are plain functions, so that a copy of the model does not include the engine."""


class WeightEdits:
    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[nn.Parameter],
        placement: Placement,
        channel: Channel,
        downcast: Sequence[int],
        copies: int,
    ) -> None:
        """`channel` is the job's. `downcast` are the parameters that the engine cast to 16 bits.

        Under DiLoCo, `copies` groups of consecutive ranks each have weights of their own.
        """
        self._ranks_per_copy = channel.size // copies
        self._placement, self._channel, self._specs = placement, channel, placement.layout.specs
        self._places = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._exact: dict[int, Tensor] = {}  # Loaded values, before they were sliced or rounded.
        self._in_a_row, self._was_edited = dict.fromkeys(downcast, 0), False
        special = {
            id(parameter)
            for parameter, spec in zip(parameters, self._specs, strict=True)
            if spec.is_sliced or spec.precise_dtype != spec.dtype
        }
        modules = [m for m in model.modules() if special & set(map(id, m.parameters(False)))]
        self.hooks = [module.register_load_state_dict_pre_hook(_before_load) for module in modules]
        job.state(_Owners).update(dict.fromkeys(modules, weakref.ref(self)))
        self.stalling_edits = 3  # So many in a row of a 16-bit weight are taken for an average.
        self.is_paused = False  # While the model has its full weights.

    def start_finding(self) -> Callable[[], dict[int, bool]]:
        """Like `Placement.find_edits`, with the parameters that were loaded."""
        finish = self._placement.find_edits()
        return lambda: dict.fromkeys(self._exact, False) | finish()

    def note_exact(self, index: int, values: Tensor) -> None:
        """Gives these values to the master weights, wherever they round to the weights."""
        self._exact[index] = values.detach()

    def note_step(self) -> None:
        """Only edits in consecutive steps count as in a row."""
        if not self._was_edited and any(self._in_a_row.values()):
            self._in_a_row = dict.fromkeys(self._in_a_row, 0)
        self._was_edited = False

    def commit(self, found: dict[int, bool]) -> None:
        """All ranks call it, with the result of `start_finding`."""
        channel, exact = self._channel, self._exact
        self._exact, self._was_edited = {}, True
        with outside_modes():
            values = {
                i: self._placement.edited_values(i) for i in found if found[i] or i not in exact
            }
            try:
                with channel.sync_errors():
                    digests = self._take_digests(found, values, exact)
                kept, local = self._agree(digests, found)
                with channel.sync_errors():
                    self._check_precision(kept, exact)
            except ShoalError as error:
                del values
                with channel.sync_errors():
                    self._placement.end_edits()
                channel.raise_on_all(error)
            stored = sorted({*kept, *exact})
            values = {index: values[index] for index in kept if index in values}
            self._placement.overwrite(
                stored, [], lambda *args: self._fill(values, exact, *args), local
            )
            channel.barrier()
            self._placement.end_edits()

    def _take_digests(
        self, found: dict[int, bool], values: dict[int, Tensor], exact: dict[int, Tensor]
    ) -> dict[str, str]:
        """A slice can be edited only by a load, since the script takes it for the whole."""
        digests, device = dict[str, str](), self._placement.device
        for index, spec in ((index, self._specs[index]) for index in found):
            if index in values and (values[index].dtype, values[index].device) != (
                spec.dtype,
                device,
            ):
                raise lost_edit_error([spec.name])
            if not spec.is_sliced:
                digests |= {str(index): digest(values[index])} if index in values else {}
            elif index in exact and not (found[index] and self._was_changed(index, values, exact)):
                digests[str(index)] = digest(exact[index])
            elif found[index]:
                raise sliced_edit_error([spec.name])
        return digests

    def _was_changed(self, index: int, values: dict[int, Tensor], exact: dict[int, Tensor]) -> bool:
        loaded = self._specs[index].slicing.take(exact[index])
        return not bitwise_equal(values[index], loaded.to(values[index]))

    def _agree(self, digests: dict[str, str], found: dict[int, bool]) -> tuple[list[int], set[int]]:
        """The parameters that this copy's ranks have edited alike, and of those the ones that the
        other copies have not. Raises if any other has changed.
        """
        by_rank, width = self._channel.all_gather(digests), self._ranks_per_copy
        peers = by_rank[self._channel.rank // width * width :][:width]
        alike = [int(k) for k, ours in digests.items() if all(r.get(k) == ours for r in peers)]
        local = {i for i in alike if any(r.get(str(i)) != digests[str(i)] for r in by_rank)}
        changed = (i for i in map(int, digests) if found[i] or self._specs[i].is_sliced)
        with self._channel.sync_errors():
            if others := sorted(set(changed) - set(alike)):
                raise undone_edit_error(self._specs[index].name for index in others)
        return alike, local

    def _check_precision(self, kept: list[int], exact: dict[int, Tensor]) -> None:
        """With no master weights, the small steps of a moving average would be rounded away."""
        for index in self._in_a_row:
            is_at_risk = index in kept and index not in exact and not self.has_masters(index)
            self._in_a_row[index] = self._in_a_row[index] + 1 if is_at_risk else 0
        if stalled := [i for i, count in self._in_a_row.items() if count >= self.stalling_edits]:
            raise ShoalError(
                f"{describe_names(self._specs[index].name for index in stalled)} is edited in "
                "every step, as a moving average is, but `precision` has cast it to 16 bits, where "
                "small changes are lost. Use torch's AveragedModel, or autocast in place of "
                "`precision`."
            )

    def has_masters(self, index: int) -> bool:
        return self._placement.read_shard(index).dtype != self._specs[index].dtype

    def _fill(
        self,
        values: dict[int, Tensor],
        exact: dict[int, Tensor],
        index: int,
        span: range,
        out: Tensor,
    ) -> None:
        """Master weights keep their precision wherever they still round to the weights."""
        spec, part = self._specs[index], slice(span.start, span.stop)
        new = spec.flatten(values[index])[part].to(out.device) if index in values else out
        new = new.to(spec.dtype)
        if out.dtype != spec.dtype:
            loaded = [spec.flatten(spec.slicing.take(exact[index]))[part]] if index in exact else []
            rounded = new
            for precise in (each.to(out) for each in (out, *loaded)):
                new = precise.where(precise.to(spec.dtype) == rounded, new.to(out.dtype))
        out.copy_(new)


def _before_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    reference = job.state(_Owners).get(module)
    if not (owner := reference and reference()) or owner.is_paused:
        return
    for name, parameter in own_parameters(module).items():
        index, values = owner._places.get(id(parameter)), state.get(prefix + name)
        if index is not None and isinstance(values, Tensor):
            spec = owner._specs[index]
            if values.shape == spec.full_shape and (spec.is_sliced or values.dtype != spec.dtype):
                owner.note_exact(index, values)
                state[prefix + name] = spec.slicing.take(values)
