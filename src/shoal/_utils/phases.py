"""Marks what a rank is doing, for a profile to time. With none running, a mark does nothing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, get_args

Phase = Literal["forward", "backward", "communication", "waiting", "update", "other"]
PHASES: tuple[Phase, ...] = get_args(Phase)

listener: Callable[[Phase], AbstractContextManager[None]] | None = None
_UNHEARD = nullcontext()


def phase(name: Phase) -> AbstractContextManager[None]:
    return listener(name) if listener else _UNHEARD
