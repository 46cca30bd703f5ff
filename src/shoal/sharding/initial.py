"""Where a model's first weights come from: rank 0's copy, safetensors files or a function."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

from shoal.comm.channel import Channel
from shoal.comm.values import copy_from_rank_zero
from shoal.errors import ConfigError, describe_names
from shoal.sharding.layout import Spec
from shoal.sharding.piecewise_init import FINISHED, Pieces
from shoal.sharding.tensors import blank, is_blank, replace_data
from shoal.sharding.weight_files import WeightFiles

Init = str | os.PathLike[str] | Callable[[nn.Module], object] | None


class Source(Protocol):
    def is_rank_zeros(self, index: int) -> bool: ...
    def read(self, index: int, span: range) -> Tensor: ...


class InitialWeights:
    def __init__(
        self,
        model: nn.Module,
        specs: Sequence[Spec],
        init: Init,
        seed: int,
        channel: Channel,
        parts: Mapping[int, range] | None,
        parameters: Sequence[nn.Parameter] | None = None,
    ) -> None:
        """All ranks call it. With `parts`, this rank will read only those of the parameters.

        `parameters` are what `specs` describe: the model's, then any others, which keep rank 0's
        values.
        """
        self._model, self._seed = model, seed
        own = list(model.parameters())
        self._parameters = own if parameters is None else list(parameters)
        self._specs = specs[: len(own)]
        self._files: WeightFiles | None = None
        self._keys: dict[int, str] = {}
        self._kept: dict[Tensor, Tensor] = {}
        self._parts = parts if callable(init) else None
        on_meta = [index for index, parameter in enumerate(own) if parameter.is_meta]
        # What the function makes from nothing, every rank makes for itself.
        self._piecewise = set(channel.gather(on_meta)[0] if self._parts is not None else [])
        with channel.together():
            others = zip(specs[len(own) :], self._parameters[len(own) :], strict=True)
            if channel.rank == 0 and (empty := [spec.name for spec, p in others if p.is_meta]):
                raise ConfigError(
                    f"{describe_names(empty)} are on the meta device and outside the model, so "
                    "init cannot give them values. Build them on the CPU."
                )
            self._open(init)
            if channel.rank == 0 or self._piecewise:
                with _seeded(seed):
                    self._complete(init, channel.rank)

    def is_rank_zeros(self, index: int) -> bool:
        """Whether only rank 0 can read the parameter."""
        return index not in self._keys and index not in self._piecewise

    def read(self, index: int, span: range) -> Tensor:
        """Some elements of a flattened parameter. Of a file, no others are touched."""
        parameter = self._parameters[index]
        if parameter in self._kept:
            return self._kept.pop(parameter)
        whole = self._files.read(self._keys[index]) if self._files and index in self._keys else None
        return (parameter.detach() if whole is None else whole).reshape(-1)[span.start : span.stop]

    def _open(self, init: Init) -> None:
        model, specs = self._model, self._specs
        _refuse_stray_meta_tensors(model)
        if isinstance(init, str | os.PathLike):
            self._files = WeightFiles(init, getattr(model, "base_model_prefix", ""))
            found = {i: self._files.find(spec.names, spec.shape) for i, spec in enumerate(specs)}
            self._keys = {index: key for index, key in found.items() if key}
        elif init is not None and not callable(init):
            raise ConfigError(
                "init must be a safetensors file or folder, or a function that initialises a "
                f"module, not a {type(init).__name__}."
            )

    def _complete(self, init: Init, rank: int) -> None:
        model, files = self._model, self._files
        left = [(i, spec) for i, spec in enumerate(self._specs) if i not in self._keys]
        missing = [spec.name for i, spec in left if self._parameters[i].is_meta and spec.size]
        if missing and init is None:
            raise ConfigError(
                f"{describe_names(missing)} of rank 0's model are on the meta device and have no "
                "values. Pass init: a safetensors file or folder, or a function of a module."
            )
        if files and (missing or not self._keys):
            absent = describe_names(missing or [spec.name for _, spec in left])
            raise ConfigError(
                f"{files.path} has no tensor for {absent}. Its unused tensors are "
                f"{describe_names(sorted(files.unused)) or 'none'}. Check that it holds this "
                "model, and build off the meta device what it lacks."
            )
        blanks = _rebuild_meta_buffers(model)
        blanks, spans = blanks if rank == 0 else [], {}
        for index, spec in left:
            if (parameter := self._parameters[index]).is_meta and self._parts is not None:
                spans[parameter] = self._parts[index] if index in self._piecewise else range(0)
            elif parameter.is_meta:
                replace_data(parameter, blank(spec.shape, parameter.dtype))
            else:
                continue
            blanks.append(spec.name)
        if files:
            _load_buffers(model, files)
            if left and files.unused:
                warnings.warn(
                    f"{files.path} has no tensor for {describe_names(s.name for _, s in left)}, "
                    f"and {describe_names(sorted(files.unused))} in it went unused.",
                    stacklevel=5,
                )
        elif callable(init):
            pieces = Pieces(model, spans, {self._parameters[i]: spec.unit for i, spec in left})
            self._kept = pieces.kept
            with torch.no_grad(), pieces.standing_in(), _seeded(self._seed):
                model.apply(init)  # type: ignore[arg-type]
            own = self._parameters[: len(self._specs)]
            if list(map(id, model.parameters())) != list(map(id, own)):
                raise ConfigError("init replaced a parameter. It must fill them in place.")
        tensors = dict([*model.named_parameters(), *model.named_buffers(remove_duplicate=False)])
        tensors = {name: self._kept.get(tensor, tensor) for name, tensor in tensors.items()}
        if unset := [name for name in blanks if name in tensors and is_blank(tensors[name])]:
            raise ConfigError(
                f"{describe_names(unset)} came from the meta device and got no values. Set them "
                "in init or in the module's reset_parameters(), or build them on the CPU."
                + f" {FINISHED}"
                * bool(self._piecewise)
            )


def share_buffers(model: nn.Module, device: torch.device, channel: Channel) -> None:
    """Gives every rank the values of rank 0's buffers, on `device`. All ranks call it."""
    buffers = list(model.named_buffers(remove_duplicate=False))
    values = copy_from_rank_zero(channel, [buffer for _, buffer in buffers])
    fresh: dict[Tensor, Tensor] = {}
    for (name, buffer), value in zip(buffers, values, strict=True):
        is_sparse = buffer.layout != torch.strided
        # Rank 0's is replaced too, as a sum's bits depend on the order of its terms in memory.
        is_unfit = is_sparse or buffer.shape != value.shape or not buffer.is_contiguous()
        if buffer.device != device or is_unfit:
            value = value.to_sparse(layout=buffer.layout) if is_sparse else value
            _set_buffer(model, name, fresh.setdefault(buffer, value.to(device)))
        elif channel.rank:
            buffer.detach().copy_(value)


def _rebuild_meta_buffers(model: nn.Module) -> list[str]:
    """Buffers such as rotary frequencies are in no file, so their modules are asked for them."""
    fresh: dict[Tensor, Tensor] = {}
    names = [name for name, buffer in model.named_buffers(remove_duplicate=False) if buffer.is_meta]
    for name in names:
        buffer = model.get_buffer(name)
        _set_buffer(model, name, fresh.setdefault(buffer, blank(tuple(buffer.shape), buffer.dtype)))
    for path in dict.fromkeys(name.rpartition(".")[0] for name in names):
        module = model.get_submodule(path)
        if not all(parameter.is_meta for parameter in module.parameters()):
            continue  # Initialising it again would overwrite real weights.
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]
            continue
        parts = path.split(".")
        ancestors = (model.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1))
        # The nearest Hugging Face model knows how to initialise each of its modules.
        if owner := next((a for a in ancestors if hasattr(type(a), "_init_weights")), None):
            owner._init_weights(module)  # type: ignore[operator]
    return names


def _load_buffers(model: nn.Module, files: WeightFiles) -> None:
    absent = []
    for name, buffer in model.named_buffers(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        persistent = attribute not in model.get_submodule(path)._non_persistent_buffers_set
        if persistent and (key := files.find([name], tuple(buffer.shape))):
            buffer.detach().copy_(files.read(key))
        elif persistent:
            absent.append(name)
    if absent:
        warnings.warn(f"{files.path} has no tensor for {describe_names(absent)}.", stacklevel=6)


def _refuse_stray_meta_tensors(model: nn.Module) -> None:
    for path, module in model.named_modules():
        for attribute, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise ConfigError(
                    f"{f'{path}.{attribute}'.lstrip('.')!r} is a tensor on the meta device, but "
                    "neither a parameter nor a buffer. Register it, or build it on the CPU."
                )


def _set_buffer(model: nn.Module, name: str, value: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, value)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed) % (1 << 64))
        yield
