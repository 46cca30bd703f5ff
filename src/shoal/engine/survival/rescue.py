"""Saves a checkpoint from holdings, when the ranks that are left cannot go on."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal import _native
from shoal._utils.logs import log, log_to_stderr
from shoal._utils.torch_internals import outside_modes
from shoal.checkpoint.engine_state import EngineState
from shoal.checkpoint.format import commit, values
from shoal.checkpoint.format.commit import StagingDirectory, translate_os_errors
from shoal.checkpoint.format.lease import Lease, LeaseHeld
from shoal.checkpoint.format.tensor_files import WriteItem
from shoal.checkpoint.save.holding import Holding
from shoal.checkpoint.save.plan import SavePlan
from shoal.comm.control.channel import Channel
from shoal.engine.survival.destination import Destination
from shoal.errors import CheckpointError
from shoal.sharding.layout.slices import Box

# It waits for the end of its input, and only then spends the time to import torch.
_KEEPER = f"import sys; plan = sys.stdin.read(); import {__name__} as m; m.write_kept(plan)"
_ALIGNMENT = 64


def rescue(
    state: EngineState | None,
    channel: Channel,
    own: Sequence[Holding],
    step: int,
    root: Path,
    extra: Any,
) -> None:
    """All ranks call it. Together they must give each holding once. It removes no older save."""
    name, lease = None, None
    with channel.sync_errors(), outside_modes():
        plans = [SavePlan(state, step, extra, True, holding) for holding in own if state]
        if channel.rank == 0:
            lease, name = _begin(root, step)
    path = root / channel.broadcast(name)
    with channel.sync_errors(), translate_os_errors(root), outside_modes():
        for holding, plan in zip(own, plans, strict=True):
            staging = StagingDirectory(path, holding.rank, holding.ranks, None)
            staging.write(plan.items, plan.state)
    ranks = max(channel.all_gather(own[0].ranks if own else 0))
    with channel.sync_errors(), translate_os_errors(root):
        if lease:
            _finish(StagingDirectory(path, 0, ranks, None), lease)


class Keeper:
    """A process that saves the state of the job's last rank, if that dies before `dismiss`.

    It maps the rank's shared memory, so only the rest of the state is copied.
    """

    def __init__(self, state: EngineState, holding: Holding, step: int, to: Destination) -> None:
        with outside_modes():
            plan = SavePlan(state, step, to.extra, True, holding)
            size = sum(item.nbytes + _ALIGNMENT for item in plan.items) * 2
            self._spare, self._used = _native.Segment(_native.Segment.create(size)), 0
            self._segments = [*holding.segments.values(), self._spare]
            items = [self._describe(item) for item in plan.items]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _KEEPER],
            stdin=subprocess.PIPE,
            pass_fds=[segment.fd for segment in self._segments],
            start_new_session=True,
        )
        self.pid = self._process.pid
        assert self._process.stdin
        self._process.stdin.write(
            json.dumps([to.find(), to.describe(step), step, plan.state, items]).encode()
        )
        self._process.stdin.flush()
        del self._spare, self._segments

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _describe(self, item: WriteItem) -> list[Any]:
        box = item.box and [item.box.offset, item.box.shape]
        chunks = [self._locate(chunk) for chunk in item.chunks() if len(chunk)]
        return [item.key, values.name_dtype(item.dtype), item.shape, item.run.start, box, chunks]

    def _locate(self, chunk: Tensor) -> list[int]:
        for segment in self._segments if chunk.is_cpu else ():
            if 0 <= (offset := chunk.data_ptr() - _map(segment).data_ptr()) < segment.size:
                return [segment.fd, offset, len(chunk)]
        offset, self._used = self._used, self._used + chunk.nbytes + -chunk.nbytes % _ALIGNMENT
        self._spare.commit(offset, chunk.nbytes)
        _map(self._spare)[offset:][: chunk.nbytes].view(chunk.dtype).copy_(chunk)
        return [self._spare.fd, offset, len(chunk)]


def write_kept(plan: str) -> None:
    log_to_stderr()
    with suppress(json.JSONDecodeError):  # The rank has died while it was writing that.
        root, outcome, step, state, described = json.loads(plan)
        try:
            lease, name = _begin(Path(root), step)
            with translate_os_errors(Path(root)):
                staging = StagingDirectory(Path(root, name), 0, 1, None)
                staging.write(list(_map_items(described)), state)
                _finish(staging, lease)
        except CheckpointError as error:
            log.error(error)
        else:
            log.warning(f"The last rank is lost. {outcome}")


def _map_items(described: Sequence[Any]) -> Iterator[WriteItem]:
    descriptors = {chunk[0] for *_, chunks in described for chunk in chunks}
    memory = {fd: _map(_native.Segment(os.dup(fd))) for fd in descriptors}
    for key, name, shape, start, box, chunks in described:
        dtype = values.find_dtype(name)
        parts = [memory[fd][at:][: count * dtype.itemsize].view(dtype) for fd, at, count in chunks]
        run = range(start, start + sum(map(len, parts)))
        yield WriteItem(key, dtype, tuple(shape), run, parts.copy, box and Box(*map(tuple, box)))


def _map(segment: Any) -> Tensor:
    return torch.frombuffer(segment, dtype=torch.uint8)


def _begin(root: Path, step: int) -> tuple[Lease, str]:
    with translate_os_errors(root):
        try:
            lease = Lease(root, commit.make_root(root)).take()
        except LeaseHeld as holder:
            raise CheckpointError(
                f"Another running job ({holder}) has a lease on {root}."
            ) from None
        return lease, commit.create_staging_directory(root, step)


def _finish(staging: StagingDirectory, lease: Lease) -> None:
    staging.commit_if_complete()
    lease.release()
    if not staging.is_committed():
        raise CheckpointError(f"{staging.final} lacks the files of some ranks.")
