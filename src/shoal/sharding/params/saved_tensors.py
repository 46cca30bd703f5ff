"""Saved-tensor hooks, which decide what autograd keeps for backward.

A gathered weight is saved as a reference, so that its buffer can be freed and backward all-gathers
it again. An activation may be offloaded to the host. No storage is ever freed under a live tensor,
so a tensor that bypasses these hooks costs memory, but cannot cause a crash.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import (
    has_storage,
    never_compiled,
    pop_saved_hooks,
    push_saved_hooks,
    saved_hooks_are_enabled,
    storage_address,
    top_saved_hooks,
    version,
    view_base,
    without_subclasses,
)
from shoal.job import job
from shoal.sharding.layout.blocks import ROOT_UNIT
from shoal.system.transfers import HostCopy

SMALLEST_OFFLOADED = 64 << 10  # Bytes.


class WeightGatherer(Protocol):
    generations: list[int]  # How often each parameter has changed.

    def gather_for_backward(self, index: int, generation: int) -> Tensor: ...


class WatchedTensor(Tensor):
    """A subclass that only watches the model's code, and so must not see these hooks."""


class _GatheredWeights(dict[int, tuple[WeightGatherer, int]]):
    """The gathered parameters, by the addresses of their storages."""


class _Offloaders(list["ActivationOffloader"]):
    """The offloaders of the modules that are running forward, innermost last."""


def register_weight(tensor: Tensor, gatherer: WeightGatherer, index: int) -> None:
    """Marks a storage as a parameter's. The caller keeps it alive until `unregister_weight`."""
    job.state(_GatheredWeights)[storage_address(tensor)] = gatherer, index


def unregister_weight(tensor: Tensor) -> None:
    job.state(_GatheredWeights).pop(storage_address(tensor), None)


def install_hooks() -> ExitStack:
    """Installs the hooks if they are needed. Closing the result removes them again."""
    installed = ExitStack()
    if torch.is_grad_enabled() and saved_hooks_are_enabled():
        theirs = top_saved_hooks(True)
        if theirs is None or theirs[1] is not unpack:
            hooks = (partial(_pack_with, theirs[0]), theirs[1]) if theirs else (_pack, unpack)
            push_saved_hooks(*hooks)
            installed.callback(pop_saved_hooks)
    return installed


def peek(packed: Any) -> Tensor | None:
    """The tensor in a result of `saved_packed`, or None if unpacking it would take any work."""
    content = packed.data
    if packed.unpack_hook is unpack and isinstance(content, _Activation):
        content = content._content
    return content if isinstance(content, Tensor) else None


def modified_error(what: str) -> RuntimeError:
    return RuntimeError(
        "One of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}."
    )


class _Geometry(NamedTuple):
    """How a tensor lies in its storage. Kernels and compiled graphs need the exact strides."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "_Geometry":
        return _Geometry(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def over(self, memory: Tensor) -> Tensor:
        if memory.dtype != self.dtype:
            memory = memory.view(-1).view(self.dtype)
        return memory.as_strided(self.shape, self.strides, memory.storage_offset() + self.offset)


class _WeightReference(NamedTuple):
    gatherer: WeightGatherer
    parameter: int
    generation: int
    view: _Geometry

    def load(self) -> Tensor:
        return self.view.over(self.gatherer.gather_for_backward(self.parameter, self.generation))


class _Activation:
    """A saved activation. It checks for in-place edits, which autograd skips under hooks."""

    __slots__ = ("__weakref__", "_content", "_copy", "_version", "group")

    def __init__(self, tensor: Tensor) -> None:
        self._content: Tensor | tuple[HostCopy, _Geometry] = tensor.detach()
        self._version = version(tensor)
        self._copy: HostCopy | None = None
        self.group: _Group | None = None

    def start_offload(self, copies: dict[int, HostCopy]) -> None:
        """`copies` is by the address of the storage, which several activations may share."""
        tensor = self._content
        assert isinstance(tensor, Tensor)
        if storage_address(tensor) not in copies:
            copies[storage_address(tensor)] = HostCopy(tensor)
        self._copy = copies[storage_address(tensor)]

    def finish_offload(self) -> None:
        """An edit since the copy began may be in a part of it, so that tensor stays, and raises."""
        tensor, copy, self._copy = self._content, self._copy, None
        if copy and isinstance(tensor, Tensor):
            copy.wait()
            if version(tensor) == self._version:
                self._content = copy, _Geometry.of(tensor)

    def load(self) -> Tensor:
        if self.group:
            self.group.note_use()
        tensor = self._content
        if not isinstance(tensor, Tensor):
            copy, view = tensor
            return view.over(copy.fetch(view.dtype))
        if version(tensor) != self._version:
            raise modified_error(f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}")
        return tensor

    @property
    def host_copy(self) -> HostCopy | None:
        return None if isinstance(self._content, Tensor) else self._content[0]


class _Group:
    """The activations that were saved from the end of one block to the end of the next."""

    def __init__(self, fetched: list["_Group"], previous: "_Group | None") -> None:
        """`fetched` is shared by all groups, and has those that are back on the device."""
        self._fetched, self._previous = fetched, previous
        self.saved: list[weakref.ref[_Activation]] = []

    def activations(self) -> list[_Activation]:
        return [activation for each in self.saved if (activation := each())]

    def note_use(self) -> None:
        """Backward has reached this group. Prefetches the one that it will need next."""
        if self._fetched[:1] == [self]:
            return
        wanted = [self, *filter(None, [self._previous])]
        for group in self._fetched:  # Autograd has freed these, unless it retains the graph.
            for copy in group._host_copies() if group not in wanted else ():
                copy.evict()
        self._fetched[:] = wanted
        for group in wanted:
            for copy in group._host_copies():
                copy.prefetch()

    def _host_copies(self) -> list[HostCopy]:
        """In the order of backward."""
        return [copy for each in reversed(self.activations()) if (copy := each.host_copy)]


@never_compiled
def _pack(tensor: Tensor) -> _WeightReference | _Activation:
    if isinstance(tensor, WatchedTensor):
        with without_subclasses():
            tensor = tensor.detach()
    plain = has_storage(tensor) and not tensor.is_conj() and not tensor.is_neg()
    if plain and (place := job.state(_GatheredWeights).get(storage_address(tensor))):
        gatherer, index = place
        return _WeightReference(gatherer, index, gatherer.generations[index], _Geometry.of(tensor))
    activation = _Activation(tensor)
    if plain and (offloaders := job.state(_Offloaders)):
        offloaders[-1].consider(tensor, activation)
    return activation


@never_compiled
def unpack(packed: _WeightReference | _Activation) -> Tensor:
    return packed.load()


@never_compiled
def _pack_with(pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """Calls another pack hook, detaching a parameter because resharding replaces its data."""
    return pack(tensor.detach() if isinstance(tensor, nn.Parameter) else tensor)


class ActivationOffloader:
    """When a block begins, offloads what was saved up to the end of the previous block.

    The copies run beside the block, and their memory is freed when the next one begins. The last
    block's activations, which backward needs first, stay on the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._fetched: list[_Group] = []
        self._open = _Group(self._fetched, None)  # It gets what is saved now.
        self._due: list[_Group] = []  # Those whose blocks have ended.
        self._leaving: list[_Activation] = []  # Those whose copies have begun.
        self._is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What is saved meanwhile stays on the device."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def takes(self, tensor: Tensor) -> bool:
        is_activation = type(tensor) is Tensor and not isinstance(view_base(tensor), nn.Parameter)
        size = tensor.untyped_storage().nbytes() if is_activation else 0
        # Offloading a small view of a large tensor, such as the dataset, would free nothing.
        return tensor.device == self._device and SMALLEST_OFFLOADED <= size <= 8 * tensor.nbytes

    def consider(self, tensor: Tensor, activation: _Activation) -> None:
        if not self._is_paused and self.takes(tensor):
            self._open.saved.append(weakref.ref(activation))
            activation.group = self._open

    def enter(self, unit: str) -> None:
        job.state(_Offloaders).append(self)
        if unit != ROOT_UNIT:
            self._finish_offloads()
            self._leaving = [each for group in self._due for each in group.activations()]
            self._due, copies = [], dict[int, HostCopy]()
            for activation in self._leaving:
                activation.start_offload(copies)

    def leave(self, unit: str, completed: bool) -> None:
        job.state(_Offloaders).pop()
        if self not in job.state(_Offloaders):
            self._finish_offloads()
            self._open, self._due = _Group(self._fetched, None), []
        elif unit != ROOT_UNIT and self._open.saved:
            self._due.append(self._open)
            self._open = _Group(self._fetched, self._open)

    def _finish_offloads(self) -> None:
        while self._leaving:
            self._leaving.pop().finish_offload()
