"""Takes the ranks through a save, at once or in the background."""

import atexit
import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from shoal.checkpoint import commit
from shoal.checkpoint.capture import Capture
from shoal.checkpoint.commit import Draft
from shoal.checkpoint.finding import as_folder
from shoal.checkpoint.manifest import Json
from shoal.checkpoint.run import Run
from shoal.checkpoint.tensor_files import Part
from shoal.comm.channel import encode_problem
from shoal.config import require_integer
from shoal.errors import CheckpointError, RankFailure, describe_bytes, describe_error
from shoal.optim.stores import private_pages
from shoal.sharding.tensors import outside_modes
from shoal.stack.memory import available_memory

_POLL_SECONDS = 0.01
_ALIGNMENT = 64

# Which engine of this process last used each folder, and the last background save to it.
_users: weakref.WeakValueDictionary[Path, "Saver"] = weakref.WeakValueDictionary()
_background: weakref.WeakValueDictionary[Path, "_Writing"] = weakref.WeakValueDictionary()
_unraised: dict["_Writing", int] = {}  # Background saves that failed, and in which process.


class _Writing:
    """One rank's share of a save that has begun."""

    def __init__(self, draft: Draft, parts: Sequence[Part], state: Json) -> None:
        self.draft, self._contents = draft, (parts, state)
        self.failure: CheckpointError | None = None
        self.thread: threading.Thread | None = None

    def run(self) -> None:
        try:
            self.draft.write(*self._contents)
            self.draft.commit_if_complete()
        except Exception as error:
            self.failure = _give_up(self.draft, error)
            self.failure.__cause__ = error
        finally:
            del self._contents

    def start(self, staging: mmap.mmap) -> None:
        def run() -> None:
            self.run()
            # The next save finds the pages ready, unless the kernel has had a better use for them.
            with suppress(OSError):
                staging.madvise(mmap.MADV_FREE)
            if self.failure:  # The script may never make the call that raises it.
                _unraised[self] = os.getpid()  # First, as stderr may be on the same full disk.
                print(f"shoal: {self.failure}", file=sys.stderr)

        self.thread = threading.Thread(target=run, name="shoal-save", daemon=False)
        self.thread.start()
        _background[self.draft.path.parent] = self

    def join(self) -> None:
        """The caller then raises any failure."""
        if self.thread:
            self.thread.join()
        _unraised.pop(self, None)


@atexit.register
def _fail_if_a_save_is_lost() -> None:
    """Python has joined the writers by now, and has no other way to change the exit code."""
    if os.getpid() in _unraised.values():
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)


class Saver:
    def __init__(self, run: Run) -> None:
        self._run, self._channel = run, run.channel
        self._writing: _Writing | None = None
        self._staging: mmap.mmap | None = None
        self._is_closed = False

    def save(
        self, folder: Any, step: int, extra: Any, wait: bool, keep: int | None, with_frozen: bool
    ) -> None:
        """All ranks call it."""
        self.await_saves(folder)
        channel, name = self._channel, None
        with channel.together(), outside_modes():
            root = as_folder(folder)
            if commit.SAVE.fullmatch(root.name):
                raise CheckpointError(f"{root} is itself a save. Save in {root.parent} instead.")
            if keep is not None:
                require_integer("keep", keep, least=1)
            self._run.model.check_intact()
            self._run.optimizers.check_unchanged()
            self._refuse_anothers(root)
            capture = Capture(self._run, step, extra, with_frozen)
            parts = capture.parts if wait else self._stage(capture.parts)
            with _explaining(root):
                commit.make_root(root)
                name = commit.begin_draft(root, step) if channel.rank == 0 else None
        names, keeps = zip(*channel.gather([name, keep and int(keep)]), strict=True)
        draft = Draft(root / names[0], channel.rank, channel.size, keeps[0])
        with self._discarding(draft), channel.together(), _explaining(root):
            try:
                draft.join()
            except FileNotFoundError:
                raise CheckpointError(
                    f"{root} is not the folder that rank 0 saves in. Give every rank the same "
                    "one, on a file system that all hosts share."
                ) from None
        self.take_over(root)
        self._writing = _Writing(draft, parts, capture.state)
        if wait:
            self._writing.run()
            self._settle()
        else:
            assert self._staging
            self._writing.start(self._staging)

    def await_saves(self, folder: Any) -> None:
        """This engine's, and any other engine's to `folder`. All ranks call it."""
        self._settle()
        with self._channel.together():
            if (anothers := _background.get(as_folder(folder))) and anothers.thread:
                anothers.thread.join()
        if anothers:
            with suppress(OSError):  # Its engine must know that even after this one's pruning.
                anothers.draft.is_committed()

    def _settle(self) -> None:
        """Returns once the latest save is committed, or raises on all ranks. All call it."""
        if not (writing := self._writing):
            return
        writing.join()
        self._writing, draft, channel = None, writing.draft, self._channel
        with self._discarding(draft):
            channel.raise_any(channel.gather(encode_problem(writing.failure)), writing.failure)
            with channel.together(), _explaining(draft.final.parent):
                if channel.rank == 0:
                    self._await_commit(draft)

    def take_over(self, folder: Any) -> None:
        _users[as_folder(folder)] = self

    def close(self) -> None:
        """Like `_settle`, for one rank alone."""
        writing, self._writing, self._staging, self._is_closed = self._writing, None, None, True
        if not writing:
            return
        writing.join()
        if writing.failure:
            raise writing.failure
        try:
            with _explaining(writing.draft.final.parent):
                self._await_commit(writing.draft)
        except RankFailure as failure:
            raise _failure(writing.draft, str(failure), is_final=False) from None

    def _await_commit(self, draft: Draft) -> None:
        deadline = time.monotonic() + self._channel.timeout
        while not draft.is_committed():
            if reason := draft.find_failure():
                draft.free_share()
                raise _failure(draft, reason)
            if time.monotonic() > deadline:
                reason = "the other ranks did not finish within Config(timeout=...)"
                raise _failure(draft, reason, is_final=False)
            self._channel.team.check()
            # On a file system that is slow to show new files, each rank may have missed another's.
            try:
                draft.commit_if_complete()
            except Exception as error:
                raise _give_up(draft, error) from error
            time.sleep(_POLL_SECONDS)

    def _stage(self, parts: Sequence[Part]) -> list[Part]:
        """Copies them to host memory, so that training can go on."""
        size = sum(part.nbytes + _ALIGNMENT for part in parts)
        if not self._staging or len(self._staging) < size:
            self._staging = None
            # The host's other ranks are doing the same.
            needed, available = size * len(self._channel.team.host.ranks), available_memory()
            if needed > available:
                raise CheckpointError(
                    f"A save in the background needs {describe_bytes(needed)} on this host for a "
                    f"copy of the state, and {describe_bytes(available)} is free. Use wait=True."
                )
            self._staging = private_pages((size + size // 100) // _ALIGNMENT * _ALIGNMENT)
        room, staged = torch.frombuffer(self._staging, dtype=torch.uint8), []
        views, at = {dtype: room.view(dtype) for dtype in {part.dtype for part in parts}}, 0
        for part in parts:
            copies, done = [], at // part.dtype.itemsize
            for chunk in part.chunks():
                copies.append(views[part.dtype][done : (done := done + chunk.numel())].copy_(chunk))
            staged.append(Part(part.key, part.dtype, part.shape, part.run, copies.copy, part.box))
            at += part.nbytes + -part.nbytes % _ALIGNMENT
        return staged

    def _refuse_anothers(self, root: Path) -> None:
        other = _users.get(root, self)
        if not other._is_closed and other._run.names != self._run.names:
            raise CheckpointError(
                f"Another engine, with another model, saves in {root}, and each would replace the "
                "other's saves. Give each engine a folder of its own, or close the other first."
            )

    @contextmanager
    def _discarding(self, draft: Draft) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            if self._channel.rank == 0:
                draft.discard()
            raise


def _give_up(draft: Draft, error: Exception) -> CheckpointError:
    reason = getattr(error, "strerror", None) or describe_error(error)
    return _failure(draft, reason, is_final=draft.give_up(reason))


def _failure(draft: Draft, reason: str, is_final: bool = True) -> CheckpointError:
    reason = reason.rstrip(".")
    with suppress(OSError):
        if draft.is_committed():
            trouble = "may not outlast a crash" if draft.is_unsynced else "tidying up failed"
            return CheckpointError(f"{draft.final} is saved, but {trouble}: {reason}.")
    if is_final:
        return CheckpointError(
            f"Saving {draft.final} failed: {reason}. Earlier saves are as they were."
        )
    return CheckpointError(
        f"Saving {draft.final} may have failed: {reason}. Unless another rank still completes it, "
        "earlier saves are as they were."
    )


@contextmanager
def _explaining(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise CheckpointError(f"Cannot save in {root}: {reason}.") from None
