"""Keeps the buffers that forward updates, such as codebooks and counts, the same on all ranks.

As under DDP, ranks take rank 0's after each step. Edits are found by value, since `.data` and
torch's own kernels bypass the version counter.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shoal._utils import tensors
from shoal._utils.torch_internals import non_persistent_buffers, own_buffers
from shoal.comm.control.channel import Channel
from shoal.sharding.buffers.batch_norms import STATISTICS
from shoal.system.transfers import Download

_MAX_COPIED = 1 << 20  # Bytes. A larger buffer is copied only once it has changed.


@dataclass(frozen=True)
class _BufferRef:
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
class _Snapshot:
    tensor: Tensor
    digest: str
    copy: Tensor | None


class BufferSync:
    def __init__(
        self, model: nn.Module, norms: Collection[nn.Module], channel: Channel, device: torch.device
    ) -> None:
        """The statistics of `norms` are left to `batch_norms.py`."""
        self._channel, self._norms, self._device = channel, set(norms), device
        self._modules = dict(model.named_modules())
        self.updated: set[str] = set()  # The names of the buffers that have ever changed.
        self.refresh()

    def refresh(self) -> None:
        """Records the current values, which must be equal on all ranks."""
        self._snapshots = {name: self._snapshot(name, ref.tensor) for name, ref in self._buffers()}

    def stop(self) -> None:
        self._modules = {}
        self.refresh()

    def start_comparing(self) -> Callable[[], dict[str, str]]:
        """The result gives the digests of the buffers that this rank has changed, by name."""
        started = {
            name: (ref.tensor.shape, list(map(Download, tensors.digest_parts(ref.tensor))))
            for name, ref in self._buffers()
            if not self._is_cache(name, ref)
        }

        def find_changes() -> dict[str, str]:
            digests = (
                (name, tensors.hash_parts(shape, map(Download.get, parts)))
                for name, (shape, parts) in started.items()
            )
            known = {name: snapshot.digest for name, snapshot in self._snapshots.items()}
            return {name: digest for name, digest in digests if known.get(name) != digest}

        return find_changes

    def sync(self) -> None:
        """Broadcasts each buffer from the lowest rank that changed it. All ranks call it."""
        by_rank = self._channel.all_gather(self.start_comparing()())
        sources: dict[str, int] = {}
        for rank, theirs in reversed(list(enumerate(by_rank))):
            sources |= dict.fromkeys(theirs, rank)
        for source in sorted(set(sources.values())):
            refs = [
                self._find(name)
                for name, digest in by_rank[source].items()
                if sources[name] == source and any(each.get(name) != digest for each in by_rank)
            ]
            ours = [ref.tensor for ref in refs if source == self._channel.rank]
            values = self._channel.broadcast_tensors(ours, source) if refs else []
            for ref, value in zip(refs, values, strict=True):
                ref.write(value, self._device)
        self.updated |= sources.keys()
        self._snapshots |= {name: self._snapshot(name, self._find(name).tensor) for name in sources}

    def at_last_step(self) -> dict[int, Tensor]:
        """The buffers' values after the last step, by buffer id."""
        pairs = ((ref, self._snapshots.get(name)) for name, ref in self._buffers())
        return {id(each.tensor): old.copy for each, old in pairs if old and old.copy is not None}

    def updated_outside_state_dict(self) -> dict[str, Tensor]:
        """The non-persistent buffers that have changed, which a run needs in order to resume."""
        return {
            name: ref.tensor
            for name, ref in self._buffers()
            if name in self.updated and not ref.is_persistent
        }

    def restore(self, values: dict[str, Tensor]) -> None:
        """Loads a result of `updated_outside_state_dict`, ignoring buffers that the model lacks."""
        for name, ref in self._buffers():
            if name in values:
                ref.write(values[name], self._device)
                self.updated.add(name)
        self.refresh()

    def _buffers(self) -> Iterator[tuple[str, _BufferRef]]:
        for path, module in self._modules.items():
            for attribute, tensor in own_buffers(module).items():
                if tensor is not None and not (attribute in STATISTICS and module in self._norms):
                    yield f"{path}.{attribute}".removeprefix("."), _BufferRef(module, attribute)

    def _find(self, name: str) -> _BufferRef:
        path, _, attribute = name.rpartition(".")
        return _BufferRef(self._modules[path], attribute)

    def _snapshot(self, name: str, tensor: Tensor) -> _Snapshot:
        is_copied = name in self.updated or tensor.numel() * tensor.itemsize <= _MAX_COPIED
        copy = tensor.detach().clone() if is_copied else None
        return _Snapshot(tensor, tensors.digest(tensor), copy)

    def _is_cache(self, name: str, ref: _BufferRef) -> bool:
        """Whether it is a rank's own cache, such as a rotary table for its longest sequence."""
        old = self._snapshots.get(name)
        if ref.is_persistent or (old and old.tensor is ref.tensor):
            return False
        is_resized = not old or old.tensor.shape != ref.tensor.shape
        return is_resized or "freq" in ref.attribute or "cache" in ref.attribute
