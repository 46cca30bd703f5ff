"""Markers for the phases that the profiler times. They do nothing while no profile runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, get_args

from shoal.job import job

Phase = Literal["forward", "backward", "communication", "waiting", "update", "other"]
PHASES: tuple[Phase, ...] = get_args(Phase)

_UNTIMED = nullcontext()


class Profiling:
    listener: Callable[[Phase], AbstractContextManager[None]] | None = None


def phase(name: Phase) -> AbstractContextManager[None]:
    listener = job.state(Profiling).listener
    return listener(name) if listener else _UNTIMED
