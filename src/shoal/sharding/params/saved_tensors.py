"""Decides what becomes of the tensors that autograd saves for backward.

A gathered weight is saved as a reference, so that its buffer can go and backward gathers it anew.
An activation may move to the host. No memory is ever freed under a tensor that someone still has,
so whatever escapes these hooks costs memory and cannot crash.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import (
    has_storage,
    pop_saved_hooks,
    push_saved_hooks,
    saved_hooks_are_enabled,
    storage_address,
    top_saved_hooks,
    version,
    view_base,
)
from shoal.job import job
from shoal.sharding.layout.blocks import REST
from shoal.system.devices import HostCopy, new_stream

SMALLEST_OFFLOADED = 64 << 10  # Bytes.


class Gatherer(Protocol):
    generations: list[int]  # How often each parameter has changed.

    def gather_for_backward(self, index: int, generation: int) -> Tensor: ...


class _Weights(dict[int, tuple[Gatherer, int]]):
    """The gathered parameters, by the addresses of their storages."""


class _Offloaders(list["Offloader"]):
    """Those of the forward passes under way."""


def note_weight(tensor: Tensor, gatherer: Gatherer, index: int) -> None:
    """Its storage, which the caller keeps alive until `forget_weight`, holds that parameter."""
    job.state(_Weights)[storage_address(tensor)] = gatherer, index


def forget_weight(tensor: Tensor) -> None:
    job.state(_Weights).pop(storage_address(tensor), None)


def begin() -> bool:
    """Installs the hooks, if they are needed. Then `end` must follow."""
    if not torch.is_grad_enabled() or not saved_hooks_are_enabled():
        return False
    theirs = top_saved_hooks(True)
    if theirs is None:
        push_saved_hooks(_pack, unpack)
    elif theirs[1] is not unpack:
        push_saved_hooks(partial(_pass_on, theirs[0]), theirs[1])
    return theirs is None or theirs[1] is not unpack


def end() -> None:
    pop_saved_hooks()


def peek(packed: Any) -> Tensor | None:
    """The tensor of what `saved_packed` gave, unless getting it would take any work."""
    content = packed.data
    if packed.unpack_hook is unpack and isinstance(content, _Activation):
        content = content._content
    return content if isinstance(content, Tensor) else None


def modified_error(what: str) -> RuntimeError:
    return RuntimeError(
        "One of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}."
    )


class _View(NamedTuple):
    """How a tensor lies in its storage. Kernels and compiled graphs rely on the very strides."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "_View":
        return _View(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def over(self, memory: Tensor) -> Tensor:
        if memory.dtype != self.dtype:
            memory = memory.view(-1).view(self.dtype)
        return memory.as_strided(self.shape, self.strides, memory.storage_offset() + self.offset)


class _Weight(NamedTuple):
    gatherer: Gatherer
    parameter: int
    generation: int
    view: _View

    def load(self) -> Tensor:
        return self.view.over(self.gatherer.gather_for_backward(self.parameter, self.generation))


class _Activation:
    """With hooks installed, autograd no longer looks for edits in place, so this does."""

    __slots__ = ("__weakref__", "_content", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self._content: Tensor | tuple[HostCopy, _View] = tensor.detach()
        self._version = version(tensor)

    def move_to_host(self, stream: torch.cuda.Stream | None, moved: dict[int, HostCopy]) -> None:
        tensor = self._content
        if isinstance(tensor, Tensor) and version(tensor) == self._version:
            if storage_address(tensor) not in moved:
                moved[storage_address(tensor)] = HostCopy(tensor, stream)
            self._content = moved[storage_address(tensor)], _View.of(tensor)

    def load(self) -> Tensor:
        tensor = self._content
        if not isinstance(tensor, Tensor):
            copy, view = tensor
            return view.over(copy.fetch(view.dtype))
        if version(tensor) != self._version:
            raise modified_error(f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}")
        return tensor


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _pack(tensor: Tensor) -> _Weight | _Activation:
    plain = has_storage(tensor) and not tensor.is_conj() and not tensor.is_neg()
    if plain and (place := job.state(_Weights).get(storage_address(tensor))):
        gatherer, index = place
        return _Weight(gatherer, index, gatherer.generations[index], _View.of(tensor))
    activation = _Activation(tensor)
    if plain and (offloaders := job.state(_Offloaders)):
        offloaders[-1].consider(tensor, activation)
    return activation


@torch.compiler.disable  # type: ignore[untyped-decorator]
def unpack(packed: _Weight | _Activation) -> Tensor:
    return packed.load()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _pass_on(pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """To the hook of activation checkpointing, say. That may keep a parameter, whose data go."""
    return pack(tensor.detach() if isinstance(tensor, nn.Parameter) else tensor)


class Offloader:
    """As a block begins, it moves to the host all that was saved up to the end of the one before.

    So the last block's activations, which backward needs first, stay on the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = new_stream(device)
        self._saved: list[weakref.ref[_Activation]] = []
        self._ripe = 0

    def consider(self, tensor: Tensor, activation: _Activation) -> None:
        is_activation = type(tensor) is Tensor and not isinstance(view_base(tensor), nn.Parameter)
        size = tensor.untyped_storage().nbytes() if is_activation else 0
        # A small part of a large tensor, such as the data set, would move it all and free nothing.
        if tensor.device == self._device and SMALLEST_OFFLOADED <= size <= 8 * tensor.nbytes:
            self._saved.append(weakref.ref(activation))

    def enter(self, unit: str) -> None:
        job.state(_Offloaders).append(self)
        if unit != REST:
            ripe, self._saved, self._ripe = self._saved[: self._ripe], self._saved[self._ripe :], 0
            activations = [activation for each in ripe if (activation := each())]
            moved: dict[int, HostCopy] = {}
            for activation in activations:
                activation.move_to_host(self._stream, moved)

    def leave(self, unit: str, completed: bool) -> None:
        job.state(_Offloaders).pop()
        if self not in job.state(_Offloaders):
            self._saved.clear()
        if unit != REST or not self._saved:
            self._ripe = len(self._saved)
