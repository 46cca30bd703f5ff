"""The job object: all of Shoal's per-process state that belongs to no single engine.

No other module has mutable globals. A module that needs state defines a class for it, and gets the
instance from `job.state`. So the class stays beside its users, and imports still point down.
"""

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from shoal.comm.control.group import ControlGroup

T = TypeVar("T")


class Job:
    def __init__(self) -> None:
        # `bootstrap.join` creates it, and replaces it if the default process group is recreated.
        self.control: ControlGroup | None = None
        self._states: dict[type, Any] = {}

    def state(self, kind: type[T]) -> T:
        """This process's instance of `kind`, created on first use."""
        if kind not in self._states:
            self._states.setdefault(kind, kind())
        instance: T = self._states[kind]
        return instance


job = Job()
