"""Shards torch's `AveragedModel`, and has it average the master weights.

An average is sharded from the step after its first update, if all ranks have made that update. A
rank then only notes further updates, and applies them to its shard in the next step. Any use of the
averaged weights makes them whole on that rank, until the next step.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from shoal._utils.patching import patched
from shoal._utils.tensors import replace_data
from shoal._utils.torch_internals import outside_modes
from shoal.errors import ShoalError
from shoal.job import job
from shoal.sharding.params.precision import cast_layer_inputs
from shoal.sharding.params.resharded import ValueSource, placeholder
from shoal.sharding.params.weight_averages import upcast
from shoal.sharding.sharded_model import ShardedModel, is_in_engine

_torch_update = AveragedModel.update_parameters


class _Update(NamedTuple):
    settings: dict[str, Any]  # The average's count and functions.
    edited: dict[int, Tensor]  # The weights that had been edited since they were stored.


class _ShardedAverage(ValueSource):
    def __init__(self, averaged: AveragedModel, model: ShardedModel, indices: list[int]) -> None:
        """`indices` are the model's parameters that it averages, in its order."""
        super().__init__(list(averaged.module.parameters()), [model.specs[i] for i in indices])
        self.averaged, self._model, self._sources = weakref.ref(averaged), model, indices
        self._shards: list[Tensor] = []
        self._updates: list[_Update] = []
        self._is_whole, self.count, self.kind = True, 0, ""

    def update(self, averaged: AveragedModel) -> None:
        """Of the parameters alone."""
        found, placement = self._model.edits.start_finding()(), self._model.placement
        edited = {i: placement.edited_values(i).clone() for i in found if found[i]}
        settings = {name: getattr(averaged, name) for name in ("avg_fn", "multi_avg_fn")}
        self._updates.append(
            _Update(settings | {"n_averaged": averaged.n_averaged.clone()}, edited)
        )
        self.count += 1
        if self._is_whole:
            self._update_whole()

    def catch_up(self) -> None:
        """Call it in a collective call, before the weights change."""
        spans, read_shard = self._model.placement.owned_spans, self._model.placement.read_shard
        parts = [slice(spans[index].start, spans[index].stop) for index in self._sources]
        with outside_modes():
            if self._is_whole:
                rows = zip(self._parameters, self._specs, parts, strict=True)
                self._shards = [spec.flatten(p.data)[part].clone() for p, spec, part in rows]
            for update in self._updates:
                weights = [
                    spec.flatten(update.edited[i])[part] if i in update.edited else read_shard(i)
                    for i, spec, part in zip(self._sources, self._specs, parts, strict=True)
                ]
                _average(update, self._shards, weights)
            self._updates.clear()
            if self._is_whole and not any(map(is_in_engine, self._parameters)):
                for at, each in enumerate(self._parameters):
                    self._reshard(at, placeholder(each.shape, each.dtype, each.device))
                self._is_whole = False

    def piece(self, index: int, at: int) -> Any:
        return self._model.remote.piece(index, {"values": self._shards[at]})

    def make_whole(self) -> None:
        if self._is_whole:
            return
        with outside_modes():
            read = functools.partial(self._model.remote.read_whole, self.kind)
            wholes = [read(index, at).get("values") for at, index in enumerate(self._sources)]
            for parameter, kind, values in zip(
                self._parameters, self._classes, wholes, strict=True
            ):
                parameter.__class__ = kind._ordinary
                if values is not None:
                    replace_data(parameter, values.to(parameter.device))
        self._is_whole = True
        self._update_whole()

    def unshard(self, parameter: nn.Parameter) -> Tensor:
        self.make_whole()
        return parameter

    def assign(self, parameter: nn.Parameter, values: Tensor) -> None:
        self.make_whole()
        parameter.data = values

    def _update_whole(self) -> None:
        with outside_modes():
            for parameter, index in zip(self._parameters, self._sources, strict=True):
                stored = self._model.read_weight(index) if self._updates else parameter
                for update in self._updates:
                    _average(update, [parameter.data], [update.edited.get(index, stored)])
        self._updates.clear()


class Averages:
    """Those of one engine's model."""

    def __init__(self, model: ShardedModel) -> None:
        self._model = model
        self.indices = {id(parameter): index for index, parameter in enumerate(model.parameters)}
        self._numbers = itertools.count(1)
        self._new: list[_ShardedAverage] = []
        self._sharded: list[_ShardedAverage] = []
        self._whole = weakref.WeakSet[AveragedModel]()  # Those that only some ranks update.
        job.state(_Registry)[id(self)] = self

    def news(self) -> tuple[int, list[str]]:
        """How many averages are new on this rank, and which have been dropped."""
        return len(self._new), [each.kind for each in self._sharded if not each.averaged()]

    def describe(self) -> dict[str, str]:
        return {f"the count of updates of {each.kind}": str(each.count) for each in self._sharded}

    def find(self, averaged: AveragedModel, indices: list[int]) -> _ShardedAverage | None:
        """None if it stays whole."""
        for each in (*self._sharded, *self._new):
            if each.averaged() is averaged:
                return each
        functions = filter(None, (averaged.avg_fn, averaged.multi_avg_fn))
        is_elementwise = all(
            getattr(f, "__module__", "") == AveragedModel.__module__ for f in functions
        )
        ours, specs = list(averaged.module.parameters()), self._model.specs
        is_copy = [p.shape for p in ours] == [specs[index].full_shape for index in indices]
        if (
            averaged in self._whole
            or not (is_elementwise and is_copy)
            or any(map(is_in_engine, ours))
        ):
            return None
        self._new.append(_ShardedAverage(averaged, self._model, indices))
        return self._new[-1]

    def agree(self, news: Sequence[tuple[int, list[str]]]) -> None:
        """Takes all ranks' `news`."""
        counts, dropped = zip(*news, strict=True)
        for each in [each for each in self._sharded if all(each.kind in d for d in dropped)]:
            self._sharded.remove(each)
            del self._model.remote.readers[each.kind]
        for each in self._new:
            if len(set(counts)) == 1:
                each.kind = f"AveragedModel {next(self._numbers)}"
                self._model.remote.readers[each.kind] = each.piece
                self._sharded.append(each)
            elif averaged := each.averaged():
                self._whole.add(averaged)
        self._new.clear()

    def catch_up(self) -> None:
        for each in self._sharded:
            each.catch_up()

    def close(self) -> None:
        job.state(_Registry).pop(id(self))
        for each in self._sharded:
            with suppress(ShoalError):  # After a rank failure, its weights raise that.
                if each.averaged():
                    each.make_whole()


class _Registry(dict[int, Averages]):
    def __init__(self) -> None:
        AveragedModel.update_parameters = _update_parameters  # type: ignore[method-assign]


@functools.wraps(_torch_update)
def _update_parameters(self: AveragedModel, model: nn.Module) -> None:
    identities = list(map(id, model.parameters()))
    owners = [
        each for each in job.state(_Registry).values() if each.indices.keys() & set(identities)
    ]
    if not owners:
        return _torch_update(self, model)
    if halves := [
        each for each in self.parameters() if each.dtype.itemsize == 2 and each.is_floating_point()
    ]:
        for parameter in halves:  # Small updates would be rounded away.
            parameter.data = upcast(parameter)
        list(cast_layer_inputs(self.module))  # It must still accept 16-bit inputs.
    indices = [owners[0].indices[each] for each in identities if each in owners[0].indices]
    if len(indices) < len(identities) or not (sharded := owners[0].find(self, indices)):
        return _torch_update(
            self, _as_module(lambda: map(upcast, model.parameters()), model.buffers)
        )
    sharded.update(self)
    # Torch does the rest, for which it needs some parameter.
    dummy = [torch.zeros((), device=self.n_averaged.device)].copy
    with patched(self, parameters=dummy), patched(self.module, parameters=dummy):
        return _torch_update(self, _as_module(dummy, model.buffers))


def _average(update: _Update, averages: list[Tensor], weights: list[Tensor]) -> None:
    """Runs torch's own update on these tensors."""
    sources = [weight.to(average) for weight, average in zip(weights, averages, strict=True)]
    module = _as_module(lambda: averages, tuple)
    settings = update.settings | {"n_averaged": update.settings["n_averaged"].clone()}
    shim: Any = SimpleNamespace(module=module, use_buffers=False, **vars(module), **settings)
    _torch_update(shim, _as_module(lambda: sources, tuple))


def _as_module(parameters: Callable[[], Any], buffers: Callable[[], Any]) -> Any:
    return SimpleNamespace(parameters=parameters, buffers=buffers)
