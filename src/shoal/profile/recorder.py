"""Runs a profile on every rank, and joins what they found."""

import json
import math
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch

from shoal import _native
from shoal._utils import phases
from shoal.comm.control.channel import Channel
from shoal.errors import ConfigError, ShoalError
from shoal.hf.models import bare_name
from shoal.job import job
from shoal.profile.modules import following
from shoal.profile.operations import Operations
from shoal.profile.page import render_page
from shoal.profile.results import ModuleProfile, Profile, RankProfile
from shoal.profile.timeline import Timeline
from shoal.profile.trace import Lane, make_trace
from shoal.sharding.sharded_model import ShardedModel

SEGMENTS = 400_000  # What the trace keeps, of all ranks together.


@contextmanager
def record(
    model: ShardedModel,
    device: torch.device,
    channel: Channel,
    call: Callable[[str], AbstractContextManager[None]],
    count_steps: Callable[[], int],
    folder: str | os.PathLike[str] | None,
) -> Iterator[Profile]:
    """`call` wraps a call that all ranks make."""
    profile = Profile()
    with call("profile()"), channel.sync_errors():
        if job.state(phases.Profiling).listener:
            raise ShoalError("A profile is running already. End its block first.")
        if folder is not None and channel.rank == 0:
            _write(Path(folder), {})
        with Operations(Timeline(device, count_steps, 0)):
            torch.zeros(0)  # A mode's first use imports torch's compiler, which takes seconds.
    with call("profile()"):
        channel.barrier()  # The ranks' clocks start together.
    timeline = Timeline(device, count_steps, SEGMENTS // channel.size)
    operations = Operations(timeline)
    try:
        job.state(phases.Profiling).listener = timeline.during
        _native.time_waits(True)
        # Or torch would give up compiling the model for good, on seeing it under a dispatch mode.
        eager = torch.compiler.set_stance("force_eager")
        with eager, following(model.module, timeline), operations:
            yield profile
        with call("the end of profile()"):
            channel.barrier()
        timeline.cut()
    finally:
        job.state(phases.Profiling).listener = None
        _native.time_waits(False)
    with call("the end of profile()"):
        memory = model.placement.memory_held() | {"activations": operations.peak_bytes}
        records = channel.all_gather(_describe(timeline, operations, memory))
        _fill(profile, records, model)
        with channel.sync_errors():
            if folder is not None and channel.rank == 0:
                lanes = [Lane(each["segments"], each["steps"]) for each in records]
                trace = json.dumps(make_trace(profile, lanes), separators=(",", ":"))
                _write(
                    Path(folder), {"trace.json": trace, "profile.html": render_page(profile, lanes)}
                )


def _describe(timeline: Timeline, operations: Operations, memory: dict[str, int]) -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "memory": memory,
        "times": [(*place, total / 1e9) for place, total in timeline.totals.items()],
        "flops": [
            ("backward" if back else "forward", name, count)
            for (back, name), count in operations.flops.items()
        ],
        "segments": timeline.segments,
        "steps": timeline.step_ends,
    }


def _fill(profile: Profile, records: list[dict[str, Any]], model: ShardedModel) -> None:
    totals: dict[str, Counter[tuple[str, str]]] = {"times": Counter(), "flops": Counter()}
    # By the names as written, since a bare one may have lost the wrappers around it.
    outers: dict[str | None, set[str]] = {
        bare_name(name): set(map(bare_name, _with_outer(name)))
        for name, _ in model.module.named_modules()
    }
    for each in records:
        seconds = dict.fromkeys(map(str, phases.PHASES), 0.0)
        for phase, _, total in each["times"]:
            seconds[phase] += total
        profile.ranks.append(RankProfile(host=each["host"], seconds=seconds, memory=each["memory"]))
        profile.flops += sum(count for *_, count in each["flops"])
        for kind, counter in totals.items():
            for phase, name, amount in each[kind]:
                counter.update({(phase, outer): amount for outer in outers.get(name, ())})
    profile.steps = len(records[0]["steps"])
    sizes = {
        id(p): math.prod(spec.full_shape)
        for p, spec in zip(model.parameters, model.specs, strict=True)
    }
    for written, module in model.module.named_modules():
        name = bare_name(written)
        profile.modules[name] = ModuleProfile(
            kind=type(module).__name__,
            parameters=sum(sizes.get(id(each), 0) for each in module.parameters()),
            forward_flops=totals["flops"]["forward", name],
            backward_flops=totals["flops"]["backward", name],
            forward_seconds=totals["times"]["forward", name] / len(records),
            backward_seconds=totals["times"]["backward", name] / len(records),
        )


def _with_outer(name: str) -> set[str]:
    parts = name.split(".")
    return {".".join(parts[:count]) for count in range(len(parts) + 1)}


def _write(folder: Path, files: dict[str, str]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, "utf-8", "backslashreplace")
    except OSError as error:
        raise ConfigError(f"Cannot write the profile to {folder}: {error.strerror}.") from None
