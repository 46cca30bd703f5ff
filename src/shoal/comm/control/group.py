"""The team: all ranks of the job, as the engines see them.

At a *meeting* every rank gives one message and gets everyone's. Each message names the call that
its rank is in, so ranks that have drifted apart find out at once. A failure breaks the team for
good, on all ranks, and with it the process groups that it has made.
"""

import itertools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal import _native
from shoal._utils.formatting import describe_by_rank
from shoal._utils.phases import phase
from shoal.comm import diagnosis
from shoal.comm.backend import process_group
from shoal.comm.hosts import Host
from shoal.errors import MismatchError, RankFailure, describe_error
from shoal.system.limits import check_segment_size

_TIMEOUT_SETTING = "Config(timeout=...)"
_SIZE_BYTES = 8
_SITE = "\t"  # Parts a call's name, which ranks must share, from its place in their code.


class ControlGroup(ABC):
    def __init__(self, host: Host) -> None:
        self.host, self.rank, self.size = host, host.rank, len(host.names)
        self.engines_made = 0
        self.in_call = threading.Lock()
        # Runs as a call that all ranks make begins. It gets the call's name and timeout.
        self.on_arrival: Callable[[str, float], None] | None = None
        self.groups: list[process_group.Group] = []
        self.subgroups: dict[tuple[int, ...], ControlGroup] = {}  # This rank's, by their members.
        self.axes: dict[object, Any] = {}  # The process groups that split models compute over.
        self._pid = os.getpid()
        self._mismatch: str | None = None
        self._lost: RankFailure | None = None
        self._last_labels = [b""] * self.size

    @abstractmethod
    def _exchange(
        self, label: bytes, payload: bytes, timeout: float, draining: _native.GradientSum | None
    ) -> list[tuple[bytes, bytes]]: ...

    @abstractmethod
    def _check(self) -> None: ...

    @abstractmethod
    def _abort(self, error: BaseException) -> None: ...

    @abstractmethod
    def _diagnose(self) -> RankFailure: ...

    @abstractmethod
    def leave(self) -> None: ...

    def all_gather_bytes(
        self,
        call: str,
        site: str,
        payload: bytes,
        timeout: float,
        draining: _native.GradientSum | None = None,
    ) -> list[bytes]:
        """Every rank's payload. While it waits, this rank adds what is parked in `draining`."""
        if self._mismatch:
            raise MismatchError(self._mismatch)
        if self._lost:
            raise _native.Broken
        label = f"{call}{_SITE}{site}".encode(errors="replace")
        with phase("waiting"):
            replies = self._exchange(label, payload, timeout, draining)
        self._last_labels = labels = [their_label for their_label, _ in replies]
        if len({label.partition(_SITE.encode())[0] for label in labels}) > 1:
            self._mismatch = (
                f"The ranks are in different calls:\n{describe_by_rank(map(_readable, labels))}\n"
                "Every rank must make these calls, in the same order."
            )
            raise MismatchError(self._mismatch)
        return [reply for _, reply in replies]

    def new_group(self, timeout: float) -> process_group.Group:
        """A process group of all ranks. It stages CUDA tensors, and leaves NCCL out."""
        group = self.group_over(process_group.NAME, timeout)
        assert isinstance(group, process_group.Group)
        group.endpoint.nccl = False
        self.groups.append(group)
        return group

    def group_over(self, backend_name: str, timeout: float) -> Any:
        is_part = self.size < dist.get_world_size()
        members, limit = self.host.names if is_part else None, timedelta(seconds=timeout)
        return dist.new_group(members, limit, backend_name, use_local_synchronization=is_part)

    def check(self) -> None:
        """Raises if a rank has failed. It takes well under a microsecond."""
        try:
            if self._lost:
                raise _native.Broken
            self._check()
        except _native.Broken:
            raise self.failure() from None

    def abort(self, error: BaseException) -> None:
        """Tells the other ranks that this one cannot go on, and why."""
        # A forked child, such as a data worker, is not the rank.
        if os.getpid() == self._pid and not self._lost:
            self._abort(error)
            for group in (*self.groups, *self.axes.values()):
                if isinstance(group, process_group.Group):
                    group.endpoint.abort(error)
            for control in self.subgroups.values():
                control.abort(error)

    def lose(self, failure: RankFailure) -> None:
        """Takes as its own the failure of one of its groups. The peers find that themselves."""
        if not self._lost:
            # The group's own calls mean nothing to the user, who made those of the engine.
            causes = diagnosis.describe_faults(failure.faults, _TIMEOUT_SETTING) or str(failure)
            lasts = {
                self._last_call(rank)
                for rank, name in enumerate(self.host.names)
                if name in failure.ranks
            }
            last = f" {lasts.pop()}" if len(lasts) == 1 else ""
            self._lost = RankFailure(causes + last, failure.ranks, failure.faults)

    def failure(self, waiting_in: str = "") -> RankFailure:
        """Says which ranks broke the team, and how."""
        self._lost = self._lost or self._diagnose()
        here = f"\nRank {self.host.names[self.rank]} was in {waiting_in}." if waiting_in else ""
        return RankFailure(f"{self._lost}{here}", self._lost.ranks, self._lost.faults)

    def _last_call(self, rank: int) -> str:
        return _describe_last(self._last_labels[rank])


class ShmControlGroup(ControlGroup):
    """It meets in shared memory."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        check_segment_size(size := _native.ControlGroup.segment_size(self.size))
        self.native = _native.ControlGroup(host.new_segment(size), self.rank, self.size)

    def leave(self) -> None:
        if os.getpid() == self._pid:
            self.native.leave()

    def _exchange(
        self, label: bytes, payload: bytes, timeout: float, draining: _native.GradientSum | None
    ) -> list[tuple[bytes, bytes]]:
        message = len(payload).to_bytes(_SIZE_BYTES, "little") + payload
        rounds: list[list[tuple[bytes, bytes]]] = []
        longest = 1
        for start in itertools.count(0, _native.MESSAGE_BYTES):
            if start >= longest:
                break
            part = message[start : start + _native.MESSAGE_BYTES]
            threads = torch.get_num_threads()
            rounds.append(self.native.exchange(label, part, timeout, draining, threads))
            sizes = (int.from_bytes(reply[:_SIZE_BYTES], "little") for _, reply in rounds[0])
            longest = _SIZE_BYTES + max(sizes)
        return [
            (replies[0][0], b"".join(part for _, part in replies)[_SIZE_BYTES:])
            for replies in zip(*rounds, strict=True)
        ]

    def _check(self) -> None:
        self.native.check()

    def _abort(self, error: BaseException) -> None:
        self.native.abort(describe_error(error).encode(errors="replace"))

    def _diagnose(self) -> RankFailure:
        lines, faults = [], []
        for peer, name in enumerate(self.host.names):
            status = diagnosis.Status(name, **self.native.status(peer))
            if status.fault is not _native.Fault.NONE:
                faults.append(status.as_fault())
                what = diagnosis.describe_faults(faults[-1:], _TIMEOUT_SETTING)
                lines.append(f"{what} {_describe_last(self.native.last_call(peer))}")
        return RankFailure("\n".join(lines), [fault.rank for fault in faults], faults)


def _describe_last(label: bytes) -> str:
    return f"Its last call was {_readable(label)}." if label else "It never joined."


def _readable(label: bytes) -> str:
    call, _, site = label.decode(errors="replace").partition(_SITE)
    return f"{call} at {site}" if site else call
