"""Ends the job if one rank is in an engine's call, and another in a collective of the script's.

Each then waits for the other, and neither channel can tell. A rank that has been in an engine's
call for a while keeps telling the next rank so, which looks at what its main thread is doing. If
only some ranks have made the call, one of them has a next rank that has not.
"""

import os
import sys
import threading
import time
from types import FrameType

import torch.distributed as dist
from torch import Tensor

from shoal._utils.torch_internals import tree_leaves
from shoal.comm.control.group import ControlGroup
from shoal.comm.control.rpc import Rpc
from shoal.comm.network.wire import spawn
from shoal.errors import MismatchError

NOTICE_SECONDS = 1.5
_NOTICES = 3  # So many must find the main thread in the very same call.
_C10D = dist.distributed_c10d.__file__
_TORCH = os.path.dirname(os.path.dirname(_C10D)) + os.sep
_SYMMETRIC = ("all_", "barrier")  # These end on all ranks at about the same time.
_ROOTED = ("broadcast", "reduce", "gather", "scatter")  # These do too, if their tensors are small.
_SMALL_BYTES = 1 << 20


class DeadlockDetector:
    def __init__(self, control: ControlGroup, rpc: Rpc) -> None:
        self._control, self._rpc = control, rpc
        self._blocked_in: FrameType | None = None
        self._notices = 0
        self._service = rpc.register(self._on_notice)
        spawn("deadlocks", self._watch)

    def _watch(self) -> None:
        control = self._control
        while not self._rpc.is_stopped:
            before = control.finished_calls, control.call
            time.sleep(NOTICE_SECONDS)
            if control.call and before == (control.finished_calls, control.call):
                self._rpc.notify_next(self._service, [control.rank, *before])

    def _on_notice(self, rank: int, finished_calls: int, call: str) -> None:
        control = self._control
        is_behind = control.finished_calls <= finished_calls and not control.call
        frame = _find_collective() if is_behind else None
        self._notices = self._notices + 1 if frame and frame is self._blocked_in else 1
        self._blocked_in = frame
        if frame and self._notices == _NOTICES:
            control.abort(
                MismatchError(
                    f"Rank {rank} is in {call}, which all ranks must make, and rank {control.rank} "
                    f"is in {_describe(frame)}. Make the same calls on every rank."
                )
            )


def _find_collective() -> FrameType | None:
    """The main thread's call of `torch.distributed`, if it is one that needs every rank now."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_code.co_filename != _C10D:
        frame = frame.f_back
    if not frame or frame.f_locals.get("group") not in (None, dist.group.WORLD):
        return None
    name, values = frame.f_code.co_name, tree_leaves(list(frame.f_locals.values()))
    is_small = sum(each.nbytes for each in values if type(each) is Tensor) < _SMALL_BYTES
    return frame if name.startswith(_SYMMETRIC) or (name.startswith(_ROOTED) and is_small) else None


def _describe(frame: FrameType) -> str:
    name = frame.f_code.co_name
    while frame.f_back and frame.f_code.co_filename.startswith(_TORCH):
        frame = frame.f_back
    site = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return f"torch.distributed.{name}() at {site}"
