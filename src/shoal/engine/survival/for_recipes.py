"""What `shoal train` does beyond a script, as its loop is Shoal's own. All of it also serves a job
without `--survive`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from shoal.engine.engine import Engine
from shoal.engine.survival.engine import SurvivingEngine

T = TypeVar("T")


def survives(engine: Engine) -> bool:
    return isinstance(engine, SurvivingEngine)


def repeat_until_whole(engine: Engine, work: Callable[[], T]) -> T:
    """Runs a step's passes, or an evaluation, again from its start if a rank is lost in it."""
    return engine._repeat(work) if isinstance(engine, SurvivingEngine) else work()


def share(engine: Engine, name: str, find: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """State that all ranks keep alike. On a rank that joins, it is empty until that is admitted."""
    if not isinstance(engine, SurvivingEngine):
        return find()
    state = engine._survivor.shared[name] = {} if engine._is_joining else find()
    return state


def rescue_to(engine: Engine, folder: Path, extra: dict[str, Any]) -> None:
    """Where the state is saved if the job cannot go on. The caller keeps `extra` current."""
    if isinstance(engine, SurvivingEngine):
        engine._destination.resumed_from, engine._destination.extra = str(folder.absolute()), extra


def begin_output(engine: Engine) -> None:
    """Rank 0 now writes all of the result, whatever an earlier one has left undone."""
    if isinstance(engine, SurvivingEngine):
        engine._survivor.membership.lacks_output = False
