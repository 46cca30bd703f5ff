"""Saves a checkpoint from all ranks, synchronously or on a background thread."""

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
from dataclasses import replace
from typing import Any

import torch

from shoal._utils.logs import log, script_level
from shoal._utils.torch_internals import outside_modes
from shoal._validation import require_integer
from shoal.checkpoint.engine_state import EngineState
from shoal.checkpoint.format import commit
from shoal.checkpoint.format.commit import Failure, StagingDirectory, translate_os_errors
from shoal.checkpoint.format.manifest import Json
from shoal.checkpoint.format.tensor_files import WriteItem
from shoal.checkpoint.load.model_match import LoadOptions
from shoal.checkpoint.readers import as_folder
from shoal.checkpoint.save.ownership import Ownership
from shoal.checkpoint.save.plan import SavePlan
from shoal.errors import CheckpointError, RankFailure, describe_error
from shoal.job import job
from shoal.optim.stores import private_pages
from shoal.system.limits import explain_file_limit
from shoal.system.memory import available_memory

_POLL_SECONDS = 0.01
_ALIGNMENT = 64


class _BackgroundSaves:
    def __init__(self) -> None:
        # To each folder. A `Path` as the key could not be compared while Python shuts down.
        self.latest = weakref.WeakValueDictionary[str, _Writer]()
        self.unraised: dict[_Writer, int] = {}  # Failed saves, with the pid of their process.


class _Writer:
    """Writes one rank's part of a checkpoint, and keeps any failure for later."""

    def __init__(
        self, staging: StagingDirectory, items: Sequence[WriteItem], state: Json, owner: Ownership
    ) -> None:
        self.staging = staging
        self.thread: threading.Thread | None = None
        self._contents = items, state, owner  # `owner` keeps the lease if the engine is dropped.
        self._failure: Failure | None = None
        self._cause: Exception | None = None

    def run(self) -> None:
        try:
            self.staging.write(*self._contents[:2])
            self.staging.commit_if_complete()
        except Exception as error:
            self._failure, self._cause = _abort(self.staging, error), error
        finally:
            del self._contents

    def start(self, host_buffer: mmap.mmap) -> None:
        def run() -> None:
            self.run()
            # The next save reuses the pages, unless the kernel has reclaimed them.
            with suppress(OSError):
                host_buffer.madvise(mmap.MADV_FREE)
            if self._failure:  # The script may never make the call that raises it.
                job.state(_BackgroundSaves).unraised[self] = os.getpid()
                log.error(_as_error(self.staging, self._failure))

        self.thread = threading.Thread(target=run, name="shoal-save", daemon=False)
        self.thread.start()
        job.state(_BackgroundSaves).latest[os.path.realpath(self.staging.path.parent)] = self

    def join(self) -> None:
        """The caller then calls `raise_failure`."""
        if self.thread:
            self.thread.join()
        job.state(_BackgroundSaves).unraised.pop(self, None)

    def raise_failure(self, have_all_stopped: bool) -> None:
        if failure := self._failure:
            is_final = failure.is_final or have_all_stopped
            raise _as_error(self.staging, Failure(failure.reason, is_final)) from self._cause


@atexit.register
def _fail_if_a_save_is_lost() -> None:
    """Python has joined the writers by now, and has no other way to change the exit code."""
    if os.getpid() in job.state(_BackgroundSaves).unraised.values():
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        with suppress(OSError, ValueError):  # Not by the log, which a script may have turned off.
            print("shoal: Exiting with 1: a background save failed.", file=sys.stderr, flush=True)
        os._exit(1)


class Saver:
    def __init__(self, engine: EngineState) -> None:
        self._engine, self._channel = engine, engine.channel
        self._writer: _Writer | None = None
        self._host_buffer: mmap.mmap | None = None
        self._ownership = Ownership(engine)
        self._in_background: StagingDirectory | None = None

    def save(
        self, folder: Any, step: int, extra: Any, wait: bool, keep: int | None, with_frozen: bool
    ) -> None:
        """All ranks call it."""
        self.wait_for_saves(folder)
        channel, name = self._channel, None
        with channel.sync_errors(), outside_modes():
            root = as_folder(folder)
            if commit.FOLDER_NAME.fullmatch(root.name):
                raise CheckpointError(f"{root} is itself a checkpoint. Save in {root.parent}.")
            if keep is not None:
                require_integer("keep", keep, least=1)
            self._ownership.refuse_other_engine(root)
            plan = SavePlan(self._engine, step, extra, with_frozen)
            with translate_os_errors(root):
                commit.make_root(root)
        self._ownership.lease_to_save(root)
        with channel.sync_errors(), outside_modes():
            copied = None if wait else self._copy_to_host(plan.items)
            with translate_os_errors(root):
                name = commit.create_staging_directory(root, step) if channel.rank == 0 else None
        gathered = channel.all_gather([name, keep and int(keep), copied is not None])
        names, keeps, have_copied = zip(*gathered, strict=True)
        staging = StagingDirectory(root / names[0], channel.rank, channel.size, keeps[0])
        with self._discard_on_error(staging), channel.sync_errors(), translate_os_errors(root):
            try:
                staging.join()
            except FileNotFoundError:
                raise CheckpointError(
                    f"{root} is not the folder that rank 0 saves in. Give every rank the same "
                    "one, on a file system that all hosts share."
                ) from None
        self._ownership.record_save(root)
        self._writer = _Writer(staging, copied or plan.items, plan.state, self._ownership)
        self._in_background = staging if all(have_copied) else None
        if all(have_copied):
            assert self._host_buffer
            self._writer.start(self._host_buffer)
        else:
            self._writer.run()
            self._finish_save()
        if not wait and not all(have_copied) and channel.rank == 0:
            warnings.warn(
                "Training waited for this save, as a host lacks the memory for the copy that a "
                "save in the background needs.",
                stacklevel=script_level(),
            )

    def wait_for_saves(self, folder: Any) -> None:
        """Waits for this engine's save, and for any other engine's to `folder`. All call it."""
        self._finish_save()
        with self._channel.sync_errors():
            other = job.state(_BackgroundSaves).latest.get(os.path.realpath(as_folder(folder)))
            if other and other.thread:
                other.thread.join()
        if other:
            with suppress(OSError):  # Cache the answer, before this engine prunes that checkpoint.
                other.staging.is_committed()

    def lease_to_resume(self, folder: Any, options: LoadOptions) -> None:
        """Refuses a load from another running job's folder, if this one trains. All call it."""
        if self._engine.optimizers.wrappers and options.optimizers and not options.weights_only:
            with self._channel.sync_errors():
                root = as_folder(folder)
                if options.step is not None:
                    require_integer("step", options.step, least=0)
            self._ownership.lease_to_resume(root, options.step)

    def lease_with_subfolders(self, folder: Any) -> None:
        """For an adapter that makes a subfolder for each checkpoint. All ranks call it."""
        with self._channel.sync_errors():
            root = as_folder(folder)
        self._ownership.lease_to_save(root, with_subfolders=True)

    def record_load(self, folder: Any) -> None:
        """After a load, lets this engine save where another engine of this process has saved."""
        self._ownership.record_load(as_folder(folder))

    def close(self) -> None:
        """Like `_finish_save`, but without collectives, so one rank may call it alone."""
        writer, self._writer, self._host_buffer = self._writer, None, None
        with closing(self._ownership):
            if not writer:
                return
            writer.join()
            writer.raise_failure(have_all_stopped=False)
            try:
                self._await_commit(writer.staging)
            except RankFailure as failure:
                raise _as_error(writer.staging, Failure(str(failure), is_final=False)) from None

    def abandon(self) -> StagingDirectory | None:
        """After a rank failure. Returns the directory of the latest save, if in the background."""
        if self._writer:
            self._writer.join()
        self._writer = self._host_buffer = None
        self._ownership.close()
        return self._in_background

    def _finish_save(self) -> None:
        """Returns once the latest checkpoint is committed, or raises on all ranks. All call it."""
        if not (writer := self._writer):
            return
        writer.join()
        self._writer, channel = None, self._channel
        with self._discard_on_error(writer.staging):
            channel.barrier()
            with channel.sync_errors():
                writer.raise_failure(have_all_stopped=True)
            with channel.sync_errors():
                if channel.rank == 0:
                    self._await_commit(writer.staging)

    def _await_commit(self, staging: StagingDirectory) -> None:
        deadline, rank_failure = time.monotonic() + self._channel.timeout, None
        with translate_os_errors(staging.final.parent):
            while not staging.is_committed():
                # On a file system that is slow to show new files, each rank may miss another's.
                try:
                    staging.commit_if_complete()
                except Exception as error:
                    raise _as_error(staging, _abort(staging, error)) from error
                failure = staging.find_failure()
                if staging.is_committed():
                    return
                if not failure and time.monotonic() > deadline:
                    reason = "the other ranks did not finish within Config(timeout=...)"
                    failure = Failure(reason, is_final=False)
                if failure:
                    if failure.is_final:
                        staging.remove_own_file()
                    raise _as_error(staging, failure)
                if rank_failure:
                    raise rank_failure
                try:
                    self._channel.control.check()
                except RankFailure as error:
                    rank_failure = error  # Look once more: it may have finished before it exited.
                time.sleep(_POLL_SECONDS)

    def _copy_to_host(self, items: Sequence[WriteItem]) -> list[WriteItem] | None:
        """Copies the items to host memory, so training can continue. None if they do not fit."""
        size = sum(item.nbytes + _ALIGNMENT for item in items)
        if not self._host_buffer or len(self._host_buffer) < size:
            self._host_buffer = None
            # The host's other ranks are doing the same.
            if size * len(self._channel.control.host.ranks) > available_memory():
                return None
            self._host_buffer = private_pages((size + size // 100) // _ALIGNMENT * _ALIGNMENT)
        buffer, copied = torch.frombuffer(self._host_buffer, dtype=torch.uint8), []
        views, at = {dtype: buffer.view(dtype) for dtype in {item.dtype for item in items}}, 0
        for item in items:
            copies, done = [], at // item.dtype.itemsize
            for chunk in item.chunks():
                copies.append(views[item.dtype][done : (done := done + chunk.numel())].copy_(chunk))
            copied.append(replace(item, chunks=copies.copy))
            at += item.nbytes + -item.nbytes % _ALIGNMENT
        return copied

    @contextmanager
    def _discard_on_error(self, staging: StagingDirectory) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            if self._channel.rank == 0:
                staging.discard()
            raise


def _abort(staging: StagingDirectory, error: Exception) -> Failure:
    reason = explain_file_limit(error) or getattr(error, "strerror", None) or describe_error(error)
    return staging.abort(reason)


def _as_error(staging: StagingDirectory, failure: Failure) -> CheckpointError:
    reason = failure.reason.rstrip(".")
    with suppress(OSError):
        if staging.is_committed():
            problem = "may not survive a crash" if staging.is_unsynced else "cleaning up failed"
            return CheckpointError(f"{staging.final} is saved, but {problem}: {reason}.")
    if failure.is_final:
        return CheckpointError(
            f"Saving {staging.final} failed: {reason}. Earlier checkpoints are unchanged."
        )
    return CheckpointError(
        f"Saving {staging.final} may have failed: {reason}. Unless another rank still completes "
        "it, earlier checkpoints are unchanged."
    )
