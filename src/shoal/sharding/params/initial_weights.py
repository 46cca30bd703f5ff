"""A model's initial weights, from rank 0's copy, safetensors files or a function."""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

from shoal._utils.formatting import describe_names
from shoal._utils.tensors import has_sentinel
from shoal._utils.torch_internals import drop_weak_references
from shoal.comm.control.channel import Channel
from shoal.errors import ConfigError
from shoal.hf.stored_weights import StoredWeights
from shoal.hf.weight_files import LazyTensor
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.params.meta_tensors import materialize, reinitialize, set_buffer
from shoal.sharding.params.sharded_init import INIT_ADVICE, ShardedInit
from shoal.system import devices

Init = str | os.PathLike[str] | Callable[[nn.Module], object] | None


class WeightSource(Protocol):
    """What a placement needs of `InitialWeights`."""

    def is_from_rank_zero(self, index: int) -> bool: ...
    def read(self, index: int, span: range) -> Tensor: ...


FindSource = Callable[[Mapping[int, range] | None], WeightSource]  # From the spans to be read.


class InitialWeights:
    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[nn.Parameter],
        specs: Sequence[ParameterSpec],
        init: Init,
        seed: int,
        channel: Channel,
        parts: Mapping[int, range] | None,
        built_elsewhere: Container[nn.Parameter] = (),
    ) -> None:
        """All ranks call it. With `parts`, this rank will read only those spans.

        `specs` describe `parameters`: the model's, then any others, which keep rank 0's values.
        Rank 0 needs none for those that are `built_elsewhere`.
        """
        self._model, self._parameters, self._seed = model, parameters, seed
        own = list(model.parameters())
        self._specs = specs[: len(own)]
        self._stored: dict[int, LazyTensor] = {}
        self._shards: dict[Tensor, Tensor] = {}
        self._parts = parts if callable(init) else None
        on_meta = [index for index, parameter in enumerate(own) if parameter.is_meta]
        # Every rank runs `init` itself for the parameters that rank 0 has on the meta device.
        self._sharded = set(channel.broadcast(on_meta) if self._parts is not None else [])
        with channel.sync_errors():
            others = zip(specs[len(own) :], parameters[len(own) :], strict=True)
            if channel.rank == 0 and (empty := [spec.name for spec, p in others if p.is_meta]):
                raise ConfigError(
                    f"{describe_names(empty)} are on the meta device and outside the model, so "
                    "init cannot give them values. Build them on the CPU."
                )
            _check_no_stray_meta_tensors(model)
            has_plugin = devices.is_plugin(devices.accelerator())  # Then all are swapped.
            for module in model.modules():
                if isinstance(module, nn.RNNBase) and (
                    has_plugin or any(p.is_meta for p in module.parameters())
                ):
                    drop_weak_references(module)
            if isinstance(init, str | os.PathLike):
                files = StoredWeights(init, model)
                self._stored = {i: files.found[p] for i, p in enumerate(own) if p in files.found}
                if channel.rank == 0:
                    self._complete_from(files)
            elif callable(init):
                if channel.rank == 0 or self._sharded:
                    self._run(init, channel.rank)
            elif init is not None:
                raise ConfigError(
                    "init must be a safetensors file or folder, or a function that initializes a "
                    f"module, not a {type(init).__name__}."
                )
            elif channel.rank == 0:
                self._complete_as_built(built_elsewhere)

    def is_from_rank_zero(self, index: int) -> bool:
        """Whether only rank 0 can read the parameter."""
        return index not in self._stored and index not in self._sharded

    def take_built(self, index: int) -> Tensor | None:
        """The span that `init` has built on this rank. From then on it counts as rank 0's."""
        if index not in self._sharded:
            return None
        self._sharded.remove(index)
        return self._shards.pop(self._parameters[index])

    def read(self, index: int, span: range) -> Tensor:
        """A span of a parameter. No more is read from a file, unless it is converted or sliced."""
        if index < len(self._specs) and (spec := self._specs[index]).is_permuted and span:
            return spec.flatten(self._read(index, span).view(spec.shape))
        return self._read(index, span)

    def _read(self, index: int, span: range) -> Tensor:
        parameter = self._parameters[index]
        if parameter in self._shards:
            return self._shards.pop(parameter)
        if not span:
            return torch.empty(0, dtype=parameter.dtype, device="cpu")
        values = self._stored[index].read() if index in self._stored else parameter.detach()
        if index in self._stored and (spec := self._specs[index]).is_sliced:
            values = spec.slicing.take(values.reshape(spec.full_shape))
        return values.reshape(-1)[span.start : span.stop]

    def _complete_as_built(self, built_elsewhere: Container[nn.Parameter]) -> None:
        named = self._model.named_parameters()
        on_meta = {name: p for name, p in named if p.is_meta and p not in built_elsewhere}
        if missing := [name for name, parameter in on_meta.items() if parameter.numel()]:
            raise ConfigError(
                f"{describe_names(missing)} of rank 0's model are on the meta device and have no "
                "values. Pass init: a safetensors file or folder, or a function of a module."
            )
        self._require_values(self._reinitialize(on_meta))

    def _complete_from(self, files: StoredWeights) -> None:
        """Gives values to the buffers, and to the parameters that the files lack."""
        files.require_complete()
        files.require_equal_ties()
        model = self._model
        buffers = dict(model.named_buffers(remove_duplicate=False))
        stored = {name: files.found[each] for name, each in buffers.items() if each in files.found}
        materialize(model, [name for name in stored if buffers[name].is_meta])
        for name, values in stored.items():
            model.get_buffer(name).detach().copy_(values.read())
        left = [name for name, p in model.named_parameters() if p.is_meta and p not in files.found]
        self._require_values(self._reinitialize(left))

    def _run(self, init: Callable[[nn.Module], object], rank: int) -> None:
        model, own = self._model, self._parameters[: len(self._specs)]
        buffers = self._reinitialize([])
        on_meta = {i: spec.name for i, spec in enumerate(self._specs) if own[i].is_meta}
        spans = {}
        if self._parts is None:
            materialize(model, on_meta.values())
        else:
            spans = {i: self._parts[i] if i in self._sharded else range(0) for i in on_meta}
        sharded = ShardedInit(own, self._specs, spans)
        self._shards = sharded.shards
        with torch.no_grad(), sharded.active(), _seeded(self._seed):
            model.apply(init)  # type: ignore[arg-type]
        if list(map(id, model.parameters())) != list(map(id, own)):
            raise ConfigError("init replaced a parameter. It must fill them in place.")
        self._require_values([*(buffers if rank == 0 else ()), *on_meta.values()])

    def _reinitialize(self, parameters: Iterable[str]) -> list[str]:
        """Reinitializes these parameters and all meta buffers, and returns their names."""
        buffers = self._model.named_buffers(remove_duplicate=False)
        names = [*parameters, *(name for name, buffer in buffers if buffer.is_meta)]
        with _seeded(self._seed):
            reinitialize(self._model, names)
        return names

    def _require_values(self, names: Sequence[str]) -> None:
        model = self._model
        tensors = dict([*model.named_parameters(), *model.named_buffers(remove_duplicate=False)])
        tensors = {name: self._shards.get(tensor, tensor) for name, tensor in tensors.items()}
        if unset := [name for name in names if name in tensors and has_sentinel(tensors[name])]:
            advice = f" {INIT_ADVICE}" if self._sharded else ""
            raise ConfigError(
                f"{describe_names(unset)} came from the meta device and got no values. Set them "
                "in init or in the module's reset_parameters(), or build them on the CPU." + advice
            )


def broadcast_buffers(model: nn.Module, device: torch.device, channel: Channel) -> None:
    """Gives every rank the values of rank 0's buffers, on `device`. All ranks call it."""
    buffers = list(model.named_buffers(remove_duplicate=False))
    values = channel.broadcast_tensors([buffer for _, buffer in buffers])
    replaced: dict[Tensor, Tensor] = {}
    for (name, buffer), value in zip(buffers, values, strict=True):
        is_sparse = buffer.layout != torch.strided
        # Rank 0's is replaced too, because a sum over it would round differently with its strides.
        differs = is_sparse or buffer.shape != value.shape or not buffer.is_contiguous()
        if buffer.device != device or differs:
            value = value.to_sparse(layout=buffer.layout) if is_sparse else value
            set_buffer(model, name, replaced.setdefault(buffer, value.to(device)))
        elif channel.rank:
            buffer.detach().copy_(value)


def _check_no_stray_meta_tensors(model: nn.Module) -> None:
    for path, module in model.named_modules():
        for attribute, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise ConfigError(
                    f"{f'{path}.{attribute}'.lstrip('.')!r} is a tensor on the meta device, but "
                    "neither a parameter nor a buffer. Register it, or build it on the CPU."
                )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed) % (1 << 64))
        yield
