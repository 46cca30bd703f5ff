"""Takes the ranks through a save, at once or in the background."""

import atexit
import mmap
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from shoal._utils.logs import log
from shoal._utils.torch_internals import outside_modes
from shoal.checkpoint.engine_state import EngineState
from shoal.checkpoint.format import commit
from shoal.checkpoint.format.commit import Draft, Failure, explaining
from shoal.checkpoint.format.manifest import Json
from shoal.checkpoint.format.tensor_files import Part
from shoal.checkpoint.load.model_match import Request
from shoal.checkpoint.readers import as_folder
from shoal.checkpoint.save.capture import Capture
from shoal.checkpoint.save.ownership import Ownership, real
from shoal.config import require_integer
from shoal.errors import CheckpointError, RankFailure, describe_error
from shoal.optim.stores import private_pages
from shoal.system.limits import explain_file_limit
from shoal.system.memory import available_memory

_POLL_SECONDS = 0.01
_ALIGNMENT = 64

# The last background save of this process to each folder.
_background: weakref.WeakValueDictionary[Path, "_Writing"] = weakref.WeakValueDictionary()
_unraised: dict["_Writing", int] = {}  # Background saves that failed, and in which process.


class _Writing:
    """One rank's share of a save that has begun."""

    def __init__(self, draft: Draft, parts: Sequence[Part], state: Json, owner: Ownership) -> None:
        self.draft = draft
        self.thread: threading.Thread | None = None
        self._contents = parts, state, owner  # The claim must last, even if the engine does not.
        self._failure: Failure | None = None
        self._cause: Exception | None = None

    def run(self) -> None:
        try:
            self.draft.write(*self._contents[:2])
            self.draft.commit_if_complete()
        except Exception as error:
            self._failure, self._cause = _give_up(self.draft, error), error
        finally:
            del self._contents

    def start(self, staging: mmap.mmap) -> None:
        def run() -> None:
            self.run()
            # The next save finds the pages ready, unless the kernel has had a better use for them.
            with suppress(OSError):
                staging.madvise(mmap.MADV_FREE)
            if self._failure:  # The script may never make the call that raises it.
                _unraised[self] = os.getpid()
                log.error(_as_error(self.draft, self._failure))

        self.thread = threading.Thread(target=run, name="shoal-save", daemon=False)
        self.thread.start()
        _background[real(self.draft.path.parent)] = self

    def join(self) -> None:
        """The caller then calls `raise_failure`."""
        if self.thread:
            self.thread.join()
        _unraised.pop(self, None)

    def raise_failure(self, have_all_stopped: bool) -> None:
        if failure := self._failure:
            is_final = failure.is_final or have_all_stopped
            raise _as_error(self.draft, Failure(failure.reason, is_final)) from self._cause


@atexit.register
def _fail_if_a_save_is_lost() -> None:
    """Python has joined the writers by now, and has no other way to change the exit code."""
    if os.getpid() in _unraised.values():
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)


class Saver:
    def __init__(self, run: EngineState) -> None:
        self._run, self._channel = run, run.channel
        self._writing: _Writing | None = None
        self._staging: mmap.mmap | None = None
        self._ownership = Ownership(run)

    def save(
        self, folder: Any, step: int, extra: Any, wait: bool, keep: int | None, with_frozen: bool
    ) -> None:
        """All ranks call it."""
        self.await_saves(folder)
        channel, name = self._channel, None
        with channel.sync_errors(), outside_modes():
            root = as_folder(folder)
            if commit.SAVE.fullmatch(root.name):
                raise CheckpointError(f"{root} is itself a save. Save in {root.parent} instead.")
            if keep is not None:
                require_integer("keep", keep, least=1)
            self._run.model.check_intact()
            self._run.optimizers.check_unchanged()
            self._ownership.refuse_other_engine(root)
            capture = Capture(self._run, step, extra, with_frozen)
            with explaining(root):
                commit.make_root(root)
        self._ownership.claim(root)
        with channel.sync_errors(), outside_modes():
            staged = None if wait else self._stage(capture.parts)
            with explaining(root):
                name = commit.begin_draft(root, step) if channel.rank == 0 else None
        wishes = channel.all_gather([name, keep and int(keep), staged is not None])
        names, keeps, are_staged = zip(*wishes, strict=True)
        draft = Draft(root / names[0], channel.rank, channel.size, keeps[0])
        with self._discarding(draft), channel.sync_errors(), explaining(root):
            try:
                draft.join()
            except FileNotFoundError:
                raise CheckpointError(
                    f"{root} is not the folder that rank 0 saves in. Give every rank the same "
                    "one, on a file system that all hosts share."
                ) from None
        self._ownership.note_save(root)
        self._writing = _Writing(draft, staged or capture.parts, capture.state, self._ownership)
        if all(are_staged):
            assert self._staging
            self._writing.start(self._staging)
        else:
            self._writing.run()
            self._finish_reduction()
        if not wait and not all(are_staged) and channel.rank == 0:
            warnings.warn(
                "Training waited for this save, as a host lacks the memory for the copy that a "
                "save in the background needs.",
                stacklevel=4,
            )

    def await_saves(self, folder: Any) -> None:
        """This engine's, and any other engine's to `folder`. All ranks call it."""
        self._finish_reduction()
        with self._channel.sync_errors():
            if (anothers := _background.get(real(as_folder(folder)))) and anothers.thread:
                anothers.thread.join()
        if anothers:
            with suppress(OSError):  # Its engine must know that even after this one's pruning.
                anothers.draft.is_committed()

    def lease_to_resume(self, folder: Any, request: Request) -> None:
        """Refuses a load from another running job's folder, if this one trains. All call it."""
        if self._run.optimizers.rules and request.optimizers and not request.weights_only:
            with self._channel.sync_errors():
                root = as_folder(folder)
                if request.step is not None:
                    require_integer("step", request.step, least=0)
            self._ownership.lease_to_resume(root, request.step)

    def lease_tree(self, folder: Any) -> None:
        """For an adapter that makes a folder in this one for each save. All ranks call it."""
        with self._channel.sync_errors():
            root = as_folder(folder)
        self._ownership.claim(root, with_subfolders=True)

    def take_over(self, folder: Any) -> None:
        """After a load, from any other engine of this process that has saved there."""
        self._ownership.note_load(as_folder(folder))

    def close(self) -> None:
        """Like `_finish_reduction`, for one rank alone."""
        writing, self._writing, self._staging = self._writing, None, None
        with closing(self._ownership):
            if not writing:
                return
            writing.join()
            writing.raise_failure(have_all_stopped=False)
            try:
                self._await_commit(writing.draft)
            except RankFailure as failure:
                raise _as_error(writing.draft, Failure(str(failure), is_final=False)) from None

    def _finish_reduction(self) -> None:
        """Returns once the latest save is committed, or raises on all ranks. All call it."""
        if not (writing := self._writing):
            return
        writing.join()
        self._writing, channel = None, self._channel
        with self._discarding(writing.draft):
            channel.barrier()
            with channel.sync_errors():
                writing.raise_failure(have_all_stopped=True)
            with channel.sync_errors():
                if channel.rank == 0:
                    self._await_commit(writing.draft)

    def _await_commit(self, draft: Draft) -> None:
        deadline, lost = time.monotonic() + self._channel.timeout, None
        with explaining(draft.final.parent):
            while not draft.is_committed():
                # On a file system that is slow to show new files, each rank may miss another's.
                try:
                    draft.commit_if_complete()
                except Exception as error:
                    raise _as_error(draft, _give_up(draft, error)) from error
                failure = draft.find_failure()
                if draft.is_committed():
                    return
                if not failure and time.monotonic() > deadline:
                    reason = "the other ranks did not finish within Config(timeout=...)"
                    failure = Failure(reason, is_final=False)
                if failure:
                    if failure.is_final:
                        draft.free_share()
                    raise _as_error(draft, failure)
                if lost:
                    raise lost
                try:
                    self._channel.control.check()
                except RankFailure as error:
                    lost = error  # One more look: the rank may have finished before it left.
                time.sleep(_POLL_SECONDS)

    def _stage(self, parts: Sequence[Part]) -> list[Part] | None:
        """Copies them to host memory, so that training can go on. None if there is no room."""
        size = sum(part.nbytes + _ALIGNMENT for part in parts)
        if not self._staging or len(self._staging) < size:
            self._staging = None
            # The host's other ranks are doing the same.
            if size * len(self._channel.control.host.ranks) > available_memory():
                return None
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

    @contextmanager
    def _discarding(self, draft: Draft) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            if self._channel.rank == 0:
                draft.discard()
            raise


def _give_up(draft: Draft, error: Exception) -> Failure:
    reason = explain_file_limit(error) or getattr(error, "strerror", None) or describe_error(error)
    return draft.give_up(reason)


def _as_error(draft: Draft, failure: Failure) -> CheckpointError:
    reason = failure.reason.rstrip(".")
    with suppress(OSError):
        if draft.is_committed():
            trouble = "may not outlast a crash" if draft.is_unsynced else "tidying up failed"
            return CheckpointError(f"{draft.final} is saved, but {trouble}: {reason}.")
    if failure.is_final:
        return CheckpointError(
            f"Saving {draft.final} failed: {reason}. Earlier saves are as they were."
        )
    return CheckpointError(
        f"Saving {draft.final} may have failed: {reason}. Unless another rank still completes it, "
        "earlier saves are as they were."
    )
