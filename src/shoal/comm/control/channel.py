"""The *channel*: one engine's handle on a control group.

It labels each all-gather with the engine call in progress, and propagates errors to all ranks.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import torch
import xxhash
from torch import Tensor

from shoal import _native, errors
from shoal._utils.formatting import describe_by_rank, describe_ranks
from shoal.comm.control import exchange
from shoal.comm.control.group import ControlGroup, Words
from shoal.errors import MismatchError, RankFailure, ShoalError, pack_error, unpack_error
from shoal.system.limits import check_segment_size

_BATCH_BYTES = 1 << 20
_LIBRARIES = (
    *(os.path.dirname(path) + os.sep for path in (errors.__file__, torch.__file__)),
    contextlib.__file__,
)


class Channel:
    def __init__(self, control: ControlGroup, timeout: float) -> None:
        self.control, self.timeout = control, float(timeout)
        self.rank, self.size = control.rank, control.size
        self.shard_channel: Channel | None = None  # The shard group's, under model parallelism.
        self._subchannels: list[Channel] = []
        self._parent: Channel | None = None
        self._engine_suffix = ""
        self._call = self._site = ""
        self._raised_by_all: BaseException | None = None

    @property
    def current_call(self) -> str:
        """The engine call in progress, and its file and line in the user's code."""
        return f"{self._call} at {self._site}"

    @property
    def root(self) -> "Channel":
        """The channel of the whole job."""
        return self._parent or self

    def register_engine(self) -> None:
        """Numbers this engine, so that its calls differ from other engines'. All ranks call it."""
        self.control.engine_count += 1
        if self.control.engine_count > 1:
            self._engine_suffix = f" of engine {self.control.engine_count}"

    @contextmanager
    def collective(self, name: str, purpose: str = "", has_arrived: bool = False) -> Iterator[None]:
        """Wraps a call that all ranks make. If only this rank raises, it aborts the group.

        Errors show the `purpose`, in which the ranks may differ. If all `has_arrived`, they have
        just been in another such call, and done nothing since.
        """
        if not self.control.in_collective.acquire(blocking=False):
            raise ShoalError(
                f"{name} was called while this rank was in another call to an engine. Make the "
                "calls that all ranks share from one thread, and not from hooks."
            )
        try:
            self._call = name + self._engine_suffix
            self._site = _find_user_code() + f" ({purpose})" * bool(purpose)
            self.control.call = self.current_call
            for channel in self._subchannels:
                channel._call, channel._site = self._call, self._site
            if not has_arrived:
                self.arrive()
            yield
        except _native.Broken:
            raise self.failure(self.current_call) from None
        except BaseException as error:
            is_local = error is not self._raised_by_all
            if is_local and self._subchannels and isinstance(error, RankFailure):
                self.control.check()  # The peer may have exited only because another rank failed.
            if is_local and not isinstance(error, MismatchError):
                self.control.abort(error)
            raise
        finally:
            self._raised_by_all = None
            for callback in list(self.control.after_call.values()):
                callback()
            self.control.finished_calls += 1
            self.control.call = ""
            self.control.in_collective.release()

    def arrive(self) -> None:
        """Ranks that are in different calls must find out before any collective."""
        for channel in filter(None, (self.shard_channel, self)):
            if arrive := channel.control.on_collective:
                if not arrive(self._call, self._site, self.timeout):
                    channel.barrier()
            elif self.shard_channel:
                channel.barrier()

    def subchannel(self, subgroup: ControlGroup) -> "Channel":
        """A channel of some of the ranks, for use inside this one's calls."""
        channel, root = Channel(subgroup, self.timeout), self.root
        channel._call, channel._site, channel._parent = self._call, self._site, root
        root._subchannels.append(channel)
        return channel

    def failure(self, waiting_in: str) -> RankFailure:
        """The cause of `_native.Broken`. A subgroup may have broken only because the job has."""
        root = self.root
        if not root.control.is_broken():
            for channel in root._subchannels:
                if channel.control.is_broken():
                    root.control.abort(failure := channel.control.failure(waiting_in))
                    return failure
        return root.control.failure(waiting_in)

    def barrier(self) -> None:
        self.all_gather(None)

    def all_gather(self, value: Any, grad_sum: _native.GradientSum | None = None) -> list[Any]:
        """Every rank's value. `exchange.py` says what that may be."""
        return self.control.all_gather(self._call, self._site, value, self.timeout, grad_sum)

    def sum(self, words: Words) -> Words:
        """The sum over the ranks. An all-gather or a negotiation in this call must come first."""
        return self.control.sum(self._call, self._site, words, self.timeout)

    def broadcast(self, value: Any, source: int = 0) -> Any:
        return self.all_gather(value if self.rank == source else None)[source]

    def broadcast_tensors(self, tensors: Sequence[Tensor], source: int = 0) -> list[Tensor]:
        """CPU copies of `source`'s tensors. They are sent in batches, as they may be large."""
        received: list[Tensor] = []
        has_more = True
        while has_more:
            left = tensors[len(received) :] if self.rank == source else []
            sizes = itertools.accumulate(each.numel() * each.itemsize for each in left)
            count = max(sum(size <= _BATCH_BYTES for size in sizes), 1)
            batch, has_more = self.broadcast([list(left[:count]), count < len(left)], source)
            received += batch
        return received

    def new_segment(self, size: int, old: _native.Segment | None = None) -> _native.Segment:
        """`size` bytes of zeros that every rank maps, or else rank 0's `old` segment.

        They take no memory until committed.
        """
        # The others receive it after an all-gather, which unlike a socket can name a missing rank.
        segment = None
        with self.sync_errors():
            if self.rank == 0:
                check_segment_size(size)
                segment = self.control.host.new_segment(size, old)
        return segment or self.control.host.new_segment(size)

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """If the block raises on any rank, all raise and may continue. It must not communicate."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        self.raise_any(self.all_gather(None if failure is None else pack_error(failure)), failure)

    def raise_any(self, packed_errors: Sequence[Any], own: Exception | None) -> None:
        """Raises if any rank has an error: `own` if there is one, or else a copy of the first."""
        if own is not None:
            self.raise_on_all(own)
        for packed in filter(None, packed_errors):
            kind, message, failed, faults = packed
            ranks = [rank for rank, theirs in enumerate(packed_errors) if theirs == packed]
            message = f"On {describe_ranks(ranks)}: {message}"
            error = unpack_error(kind, message, failed or ranks, faults)
            error.is_from_peer = True
            self.raise_on_all(error)

    def raise_on_all(self, error: Exception) -> NoReturn:
        """Raises an error that every rank raises here, and so does not abort the group."""
        self._raised_by_all = error
        raise error

    def require_same(
        self, facts: dict[str, str], subject: str, advice: str, absent: str = "absent"
    ) -> None:
        """Raises `MismatchError`, with the first entry that differs, unless all ranks agree."""
        if len(set(self.all_gather(xxhash.xxh3_128_hexdigest(exchange.encode(facts))))) == 1:
            return
        by_rank = self.all_gather(facts)
        for key in (key for theirs in by_rank for key in theirs):
            values = [theirs.get(key, absent) for theirs in by_rank]
            if len(set(values)) > 1:
                detail = f"{key} is\n{describe_by_rank(values)}"
                break
        else:
            detail = "the same things come in different orders."
        raise MismatchError(f"The ranks have different {subject}: {detail}\n{advice}")


def _find_user_code() -> str:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
