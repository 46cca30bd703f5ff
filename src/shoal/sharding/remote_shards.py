"""Lets one rank read the whole of something that is sharded, while the others do anything else.

Note [Reading alone]
--------------------
A rank changes its shards only inside a collective call of the engine, once all ranks have arrived
there. So a rank that is outside such a call sees constant shards on the others, as soon as they
have finished the last one. Whatever the script edits in between stays on its rank, beside the
shards, until the next call has checked that all ranks made that edit.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._utils.torch_internals import outside_modes, tree_map_only
from shoal.comm.control import bootstrap
from shoal.comm.control.channel import Channel
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.layout.slices import Slicing
from shoal.system.transfers import SideReader

Reader = Callable[..., Any]


class _Server:
    """It outlives its engine, until all ranks have closed theirs."""

    def __init__(self, device: torch.device, worker: int) -> None:
        self.worker = worker
        self.readers: dict[str, Reader] = {}
        self.side, self._lock = SideReader(device), threading.Lock()

    def __call__(self, worker: int, kind: str, *arguments: Any) -> list[Any]:
        """One result, or none for a rank of another worker, which has its own copy of all."""
        if worker != self.worker:
            return []
        with self._lock, outside_modes():
            return [tree_map_only(Tensor, self.side.read, self.readers[kind](*arguments))]


class RemoteShards:
    def __init__(
        self,
        channel: Channel,
        specs: Sequence[ParameterSpec],
        owned_spans: dict[int, range],
        device: torch.device,
        worker: int,
    ) -> None:
        """All ranks call it. `channel` is the job's."""
        self._channel, self._specs, self._spans = channel, specs, owned_spans
        self._server = _Server(device, worker)
        self.side = self._server.side
        self.readers = self._server.readers  # By the kind of thing that each reads on this rank.
        self._rpc = bootstrap.connect_rpc(channel.control, channel.timeout)
        self._service = self._rpc.register(self._server) if self._rpc else 0
        channel.control.after_call[id(self)] = self._server.side.mark

    def piece(self, index: int, arrays: dict[str, Any], others: Any = None) -> Any:
        """What a reader returns for `read_whole`.

        `arrays` are flat, with this rank's owned span. Each is a tensor, or a list of its chunks.
        """
        spec, span = self._specs[index], self._spans[index]
        if not (arrays and span and spec.is_first_copy):
            return [None, 0, {}, others]
        runs = [[[run.start, run.stop] for run in each] for each in spec.slicing.runs]
        return [runs, span.start, arrays, others]

    def ask(self, kind: str, *arguments: Any) -> list[Any]:
        """The results of all ranks' readers of that kind, in no particular order."""
        request: list[Any] = [self._server.worker, kind, *arguments]
        theirs, channel = [], self._channel
        if self._rpc:
            channel.control.check()
            theirs = self._rpc.call(self._service, request, channel.timeout)
        return [result for results in (self._server(*request), *theirs) for result in results]

    def read_whole(self, kind: str, index: int, *arguments: Any) -> dict[str, Any]:
        """Joins the ranks' pieces. Arrays come on the CPU, in the shape of the full parameter."""
        spec, joined = self._specs[index], dict[str, Any]()
        slices: dict[tuple[str, Slicing], Tensor] = {}
        for runs, start, arrays, others in self.ask(kind, index, *arguments):
            joined = (others or {}) | joined
            for name, chunks in arrays.items():
                ranges = tuple(tuple(range(*run) for run in each) for each in runs)
                key, at = (name, Slicing(spec.full_shape, ranges)), start
                for chunk in [chunks] if isinstance(chunks, Tensor) else chunks:
                    if key not in slices:
                        slices[key] = chunk.new_empty(key[1].shape).view(-1)
                    slices[key][at : (at := at + len(chunk))] = chunk
        for (name, slicing), flat in slices.items():
            if not spec.is_sliced:
                joined[name] = spec.shaped(flat)
                continue
            if name not in joined:
                joined[name] = flat.new_empty(spec.full_shape)
            slicing.put(flat.view(slicing.shape), joined[name])
        return joined

    def close(self, *when_unused: Callable[[], None]) -> None:
        """The readers must keep working, until the other ranks have closed too."""
        del self._channel.control.after_call[id(self)]
        for callback in when_unused:
            weakref.finalize(self._server, callback).atexit = False
        if self._rpc:
            self._rpc.release(self._service)
        del self._server, self.readers
