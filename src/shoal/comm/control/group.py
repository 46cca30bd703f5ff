"""The *control group*: the channel over which a set of ranks exchange small values.

Its operations are the *control all-gather*, and a sum of integers. Each value is labelled with the
engine call that its rank is in, so ranks in different calls find out at once. A failure breaks the
group permanently, on all ranks, along with the process groups that it has created.
"""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from shoal import _native
from shoal._utils.formatting import describe_by_rank, describe_ranks
from shoal._utils.phases import phase
from shoal.comm.backend import process_group
from shoal.comm.control.rpc import Rpc
from shoal.comm.diagnosis import describe_faults
from shoal.comm.hosts import Host
from shoal.comm.watch import collective_watch
from shoal.errors import MismatchError, RankFailure, RankFault, describe_error

Words = NDArray[np.int64]

_TIMEOUT_SETTING = "Config(timeout=...)"
_GRACE = 60.0  # Seconds by which a library such as NCCL, which names no rank, times out later.
_SITE = "\t"  # In a label, it separates the call's name from its place in the user's code.


class ControlGroup(ABC):
    native: _native.ControlGroup | _native.Communicator  # It detects and reports failures.

    def __init__(self, host: Host) -> None:
        self.host, self.rank, self.size = host, host.rank, len(host.global_ranks)
        self.world: Callable[[], object] = lambda: None  # A weak reference to the default group.
        self.engine_count = 0
        self.in_collective = threading.Lock()
        # The engines' collective call in progress, if any, and how many this rank has finished.
        self.call, self.finished_calls = "", 0
        self.after_call: dict[object, Callable[[], None]] = {}  # They run as each such call ends.
        self.rpc: Rpc | None = None  # `bootstrap.connect_rpc` creates it.
        # Runs at the start of each of the engines' collective calls, with its name, its place and
        # its timeout. It returns whether all ranks are in that call.
        self.on_collective: Callable[[str, str, float], bool] | None = None
        self.before_shutdown: Callable[[], None] = lambda: None  # Of any of `process_groups`.
        # Weak references to methods that run, on any thread, before a failure is raised.
        self.on_failure: list[Callable[[], Callable[[], None] | None]] = []
        self.process_groups: list[process_group.Group] = []
        self.subgroups: dict[tuple[int, ...], ControlGroup] = {}  # This rank's, by their members.
        self.axis_groups: dict[object, Any] = {}  # The process groups of the meshes.
        self.flat_collectives: dict[tuple[int, ...], Any] = {}  # By their members.
        self._pid = os.getpid()
        self._mismatch: str | None = None
        self._failure: RankFailure | None = None
        self._labels = [""] * self.size  # Of each rank's latest call.

    @abstractmethod
    def _all_gather(
        self, label: str, value: Any, timeout: float, grad_sum: _native.GradientSum | None
    ) -> list[tuple[str, Any]]:
        """Every rank's label and value. It raises `_native.Broken` if a rank has failed."""

    @abstractmethod
    def _sum(self, label: str, words: Words, timeout: float) -> Words: ...

    @abstractmethod
    def _diagnose(self) -> RankFailure: ...

    @abstractmethod
    def leave(self) -> None: ...

    def all_gather(
        self,
        call: str,
        site: str,
        value: Any,
        timeout: float,
        grad_sum: _native.GradientSum | None = None,
    ) -> list[Any]:
        """Every rank's value. While it waits, this rank adds its deferred gradients to the sum."""
        self._check_usable()
        with phase("waiting"):
            replies = self._all_gather(f"{call}{_SITE}{site}", value, timeout, grad_sum)
        self._compare_labels([label for label, _ in replies])
        return [theirs for _, theirs in replies]

    def sum(self, call: str, site: str, words: Words, timeout: float) -> Words:
        """Their sum over the ranks, which must already know that they are all in this call."""
        self._check_usable()
        with phase("waiting"):
            return self._sum(f"{call}{_SITE}{site}", words, timeout)

    def new_group(
        self, timeout: float, members: Sequence[int] | None = None
    ) -> process_group.Group:
        """A process group for the engines, of these global ranks or else of all in this group.

        It stages a GPU's tensors through the host, until it is told to use the GPU's library.
        """
        members = members or self.host.global_ranks
        is_subgroup, limit = (
            len(members) < dist.get_world_size(),
            timedelta(seconds=timeout + _GRACE),
        )
        group = dist.new_group(
            members if is_subgroup else None,
            limit,
            process_group.NAME,
            use_local_synchronization=is_subgroup,
        )
        assert isinstance(group, process_group.Group)
        group.before_shutdown = lambda: self.before_shutdown()
        group.endpoint.library_device, group.endpoint.builder.timeout = None, timeout
        group.endpoint.native.make_lazy()
        group.endpoint.serve_engine()
        self.process_groups.append(group)
        return group

    def check(self) -> None:
        """Raises if a rank has failed. It takes well under a microsecond."""
        try:
            if self._failure:
                raise _native.Broken
            self.native.check()
        except _native.Broken:
            raise self.failure() from None

    def is_broken(self) -> bool:
        try:
            self.check()
        except RankFailure:
            return True
        return False

    def abort(self, error: BaseException) -> None:
        """Tells the other ranks that this one cannot continue, and why."""
        # A forked child, such as a data worker, is not the rank.
        if os.getpid() == self._pid and not self._failure:
            self.native.abort(describe_error(error).encode(errors="replace"))
            for group in (*self.process_groups, *self.axis_groups.values()):
                if isinstance(group, process_group.Group):
                    group.endpoint.abort(error)
            for subgroup in self.subgroups.values():
                subgroup.abort(error)
            if self.rpc:
                self.rpc.stop()

    def adopt_failure(self, failure: RankFailure) -> RankFailure:
        """Breaks this group because one of its process groups failed, which the peers also see."""
        if not self._failure:
            # Name the engine's calls, which the user made, and not that group's.
            causes = describe_faults(failure.faults, _TIMEOUT_SETTING) or str(failure)
            if 0 < len(failure.faults) < len(failure.ranks):
                causes += f" In all, {describe_ranks(failure.ranks)} failed."
            labels = dict(zip(self.host.global_ranks, self._labels, strict=True))
            calls = {_describe_last_call(labels[rank]) for rank in failure.ranks if rank in labels}
            last = f" {calls.pop()}" if len(calls) == 1 else ""
            self._failure = RankFailure(causes + last, failure.ranks, failure.faults)
        return self._failure

    def failure(self, waiting_in: str = "") -> RankFailure:
        """The error that says which ranks broke the group, and how."""
        self._failure = self._failure or self._diagnose()
        for reference in self.on_failure:
            if callback := reference():
                callback()
        rank = self.host.global_ranks[self.rank]
        here = f"\nRank {rank} was in {waiting_in}." if waiting_in else ""
        return RankFailure(f"{self._failure}{here}", self._failure.ranks, self._failure.faults)

    def find_dissenters(self) -> list[int]:
        """After a mismatch, the ranks that were in another call than rank 0."""
        calls = [label.partition(_SITE)[0] for label in self._labels]
        return [rank for rank, call in enumerate(calls) if self._mismatch and call != calls[0]]

    def _check_usable(self) -> None:
        if self._mismatch:
            raise MismatchError(self._mismatch)
        if self._failure:
            raise _native.Broken
        collective_watch().notify()

    def _compare_labels(self, labels: list[str]) -> None:
        self._labels = labels
        if len({label.partition(_SITE)[0] for label in set(labels)}) > 1:
            self._mismatch = (
                f"The ranks are in different calls:\n{describe_by_rank(map(_readable, labels))}\n"
                "Every rank must make these calls, in the same order."
            )
            raise MismatchError(self._mismatch)


def describe_fault(fault: RankFault, label: str) -> str:
    return f"{describe_faults([fault], _TIMEOUT_SETTING)} {_describe_last_call(label)}"


def _describe_last_call(label: str) -> str:
    return f"Its last call was {_readable(label)}." if label else "It never joined."


def _readable(label: str) -> str:
    call, _, site = label.partition(_SITE)
    return f"{call} at {site}" if site else call
