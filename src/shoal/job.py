"""The job: all that Shoal keeps for a process, outside any one engine.

No other module has mutable state of its own. One that needs some defines a class for it, and gets
the job's instance from `job.state`. So the class stays beside the code that uses it, and imports
still point down.
"""

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from shoal.comm.control.group import ControlGroup

T = TypeVar("T")


class Job:
    def __init__(self) -> None:
        # `bootstrap.join` forms it, and forms another if the process group has been made anew.
        self.control: ControlGroup | None = None
        self._states: dict[type, Any] = {}

    def state(self, kind: type[T]) -> T:
        """This process's instance of `kind`, which is made when it is first asked for."""
        if kind not in self._states:
            self._states.setdefault(kind, kind())
        instance: T = self._states[kind]
        return instance


job = Job()
