"""Records a profile on every rank, and merges the ranks' measurements."""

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
from shoal.hf.fusion.fusion import Fusion
from shoal.hf.models import bare_name
from shoal.job import job
from shoal.profile.module_hooks import track_modules
from shoal.profile.op_counter import OpCounter
from shoal.profile.page import render_page
from shoal.profile.results import ModuleProfile, Profile, RankProfile
from shoal.profile.timeline import Timeline
from shoal.profile.trace import Lane, make_trace
from shoal.sharding.sharded_model import ShardedModel

MAX_INTERVALS = 400_000  # In the trace, over all ranks.


@contextmanager
def record(
    model: ShardedModel,
    fusion: Fusion,
    device: torch.device,
    channel: Channel,
    call: Callable[[str], AbstractContextManager[None]],
    count_steps: Callable[[], int],
    folder: str | os.PathLike[str] | None,
) -> Iterator[Profile]:
    """`call` is the engine's context for a collective call, given that call's name."""
    profile = Profile()
    with call("profile()"), channel.sync_errors():
        if job.state(phases.Profiling).listener:
            raise ShoalError("A profile is running already. End its block first.")
        if folder is not None and channel.rank == 0:
            _write(folder, {})
        with OpCounter(Timeline(device, count_steps, 0)):
            torch.zeros(0)  # A mode's first use imports torch's compiler, which takes seconds.
    with call("profile()"):
        channel.barrier()  # So that the ranks' clocks start together.
    timeline = Timeline(device, count_steps, MAX_INTERVALS // channel.size)
    ops = OpCounter(timeline)
    fusion.forget_calls()
    try:
        job.state(phases.Profiling).listener = timeline.during
        _native.time_waits(True)
        # Torch would never again compile a model that it has seen under a dispatch mode.
        eager = torch.compiler.set_stance("force_eager")
        with eager, track_modules(model.module, timeline), ops:
            yield profile
        with call("the end of profile()"):
            channel.barrier()
        timeline.end_interval()
    finally:
        job.state(phases.Profiling).listener = None
        _native.time_waits(False)
    with call("the end of profile()"):
        own = {
            "host": socket.gethostname(),
            "memory": model.placement.memory_held() | {"activations": ops.peak_bytes},
            "times": [(*key, total / 1e9) for key, total in timeline.totals.items()],
            "flops": [(*key, count) for key, count in ops.flops.items()],
            "intervals": timeline.intervals,
            "steps": timeline.step_ends,
            "fusion": fusion.report(),
        }
        records = channel.all_gather(own)
        _fill(profile, records, model)
        with channel.sync_errors():
            if folder is not None and channel.rank == 0:
                lanes = [Lane(each["intervals"], each["steps"]) for each in records]
                trace = json.dumps(make_trace(profile, lanes), separators=(",", ":"))
                _write(folder, {"trace.json": trace, "profile.html": render_page(profile, lanes)})


def _fill(profile: Profile, records: list[dict[str, Any]], model: ShardedModel) -> None:
    """Merges the ranks' records into `profile`. A module's totals include its submodules'."""
    totals: dict[str, Counter[tuple[str, str]]] = {"times": Counter(), "flops": Counter()}
    # Ancestors come from the full names, since a bare name may lack the wrappers around it.
    ancestors: dict[str | None, set[str]] = {
        bare_name(name): set(map(bare_name, _with_ancestors(name)))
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
                counter.update({(phase, outer): amount for outer in ancestors.get(name, ())})
    reasons: dict[str, set[str]] = {}
    for fused, unfused in (each["fusion"] for each in records):
        profile.fused |= fused
        for name, found in unfused.items():
            reasons.setdefault(name, set()).update(found)
    profile.unfused = {name: "; ".join(sorted(found)) for name, found in reasons.items()}
    profile.steps = len(records[0]["steps"])
    sizes = {
        id(p): math.prod(spec.full_shape)
        for p, spec in zip(model.parameters, model.specs, strict=True)
    }
    for full_name, module in model.module.named_modules():
        name = bare_name(full_name)
        profile.modules[name] = ModuleProfile(
            kind=type(module).__name__,
            parameters=sum(sizes.get(id(each), 0) for each in module.parameters()),
            forward_flops=totals["flops"]["forward", name],
            backward_flops=totals["flops"]["backward", name],
            forward_seconds=totals["times"]["forward", name] / len(records),
            backward_seconds=totals["times"]["backward", name] / len(records),
        )


def _with_ancestors(name: str) -> set[str]:
    parts = name.split(".")
    return {".".join(parts[:count]) for count in range(len(parts) + 1)}


def _write(folder: str | os.PathLike[str], files: dict[str, str]) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            Path(folder, name).write_text(text, "utf-8", "backslashreplace")
    except OSError as error:
        raise ConfigError(f"Cannot write the profile to {folder}: {error.strerror}.") from None
