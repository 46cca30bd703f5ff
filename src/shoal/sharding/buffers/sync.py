"""Keeps the buffers that forward updates, such as codebooks and counts, the same on all ranks.

As under DDP, ranks take rank 0's after each step. Edits are found by value, since `.data` and
torch's own kernels bypass the version counter.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shoal._utils import tensors
from shoal._utils.torch_internals import non_persistent_buffers, own_buffers
from shoal.comm.control.channel import Channel
from shoal.sharding.buffers.batch_norms import STATISTICS

_SMALL = 1 << 20  # Bytes. A larger buffer is copied only once it has changed.


@dataclass(frozen=True)
class _Slot:
    module: nn.Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = own_buffers(self.module)[self.attribute]
        return tensor

    @property
    def is_persistent(self) -> bool:
        return self.attribute not in non_persistent_buffers(self.module)

    def write(self, value: Tensor, device: torch.device) -> None:
        old = own_buffers(self.module).get(self.attribute)
        if old is not None and (old.shape, old.dtype) == (value.shape, value.dtype):
            old.data.copy_(value.to_sparse(layout=old.layout) if old.is_sparse else value)
        else:
            value = value.to(device if old is None else old.device)
            self.module.register_buffer(self.attribute, value, self.is_persistent)


@dataclass(frozen=True)
class _Seen:
    tensor: Tensor
    digest: str
    copy: Tensor | None


class Buffers:
    def __init__(
        self, model: nn.Module, norms: Collection[nn.Module], channel: Channel, device: torch.device
    ) -> None:
        """The statistics of `norms` are combined elsewhere."""
        self._channel, self._norms, self._device = channel, set(norms), device
        self._modules = dict(model.named_modules())
        self._updated: set[str] = set()  # Those that have ever changed.
        self.refresh()

    def refresh(self) -> None:
        """Takes the values as they are for the ones that all ranks have."""
        self._seen = {name: self._see(name, slot.tensor) for name, slot in self._slots()}

    def agree(self) -> None:
        """Each takes the value of the lowest rank that has changed it. All ranks call it."""
        changes = {
            name: digest
            for name, slot in self._slots()
            if not self._is_cache(name, slot) and (digest := self._digest_if_changed(name, slot))
        }
        everyones = self._channel.all_gather(changes)
        sources: dict[str, int] = {}
        for rank, theirs in reversed(list(enumerate(everyones))):
            sources |= dict.fromkeys(theirs, rank)
        for source in sorted(set(sources.values())):
            slots = [
                self._find(name)
                for name, digest in everyones[source].items()
                if sources[name] == source and any(each.get(name) != digest for each in everyones)
            ]
            ours = [slot.tensor for slot in slots if source == self._channel.rank]
            values = self._channel.broadcast_tensors(ours, source) if slots else []
            for slot, value in zip(slots, values, strict=True):
                slot.write(value, self._device)
        self._updated |= sources.keys()
        self._seen |= {name: self._see(name, self._find(name).tensor) for name in sources}

    def at_last_step(self) -> dict[int, Tensor]:
        """The values that buffers had then, by the ids of the buffers."""
        seen = ((slot, self._seen.get(name)) for name, slot in self._slots())
        return {id(slot.tensor): each.copy for slot, each in seen if each and each.copy is not None}

    def updated_outside_state_dict(self) -> dict[str, Tensor]:
        """The buffers that are not persistent, but that a run needs in order to go on."""
        return {
            name: slot.tensor
            for name, slot in self._slots()
            if name in self._updated and not slot.is_persistent
        }

    def restore(self, values: dict[str, Tensor]) -> None:
        """Takes what `updated_outside_state_dict` gave, as far as the model has such buffers."""
        for name, slot in self._slots():
            if name in values:
                slot.write(values[name], self._device)
                self._updated.add(name)
        self.refresh()

    def _slots(self) -> Iterator[tuple[str, _Slot]]:
        for path, module in self._modules.items():
            for attribute, tensor in own_buffers(module).items():
                if tensor is not None and not (attribute in STATISTICS and module in self._norms):
                    yield f"{path}.{attribute}".removeprefix("."), _Slot(module, attribute)

    def _find(self, name: str) -> _Slot:
        path, _, attribute = name.rpartition(".")
        return _Slot(self._modules[path], attribute)

    def _see(self, name: str, tensor: Tensor) -> _Seen:
        is_copied = name in self._updated or tensor.numel() * tensor.itemsize <= _SMALL
        return _Seen(tensor, tensors.digest(tensor), tensor.detach().clone() if is_copied else None)

    def _digest_if_changed(self, name: str, slot: _Slot) -> str:
        digest, seen = tensors.digest(slot.tensor), self._seen.get(name)
        return "" if seen and seen.digest == digest else digest

    def _is_cache(self, name: str, slot: _Slot) -> bool:
        """As rotary tables are rebuilt for a rank's own longest sequence."""
        seen = self._seen.get(name)
        if slot.is_persistent or (seen and seen.tensor is slot.tensor):
            return False
        is_resized = not seen or seen.tensor.shape != slot.tensor.shape
        return is_resized or "freq" in slot.attribute or "cache" in slot.attribute
