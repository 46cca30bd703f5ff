"""Decides what in a snapshot goes where in a run, and finds what does not fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from shoal.checkpoint.engine_state import EngineState
from shoal.checkpoint.format.snapshot import Snapshot
from shoal.checkpoint.format.stored import Stored
from shoal.errors import CheckpointError
from shoal.hf.models import plain_name

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


@dataclass(frozen=True)
class Request:
    """What a load is to take. The last four are for the adapters."""

    step: int | None = None
    strict: bool = True
    rename: Rename = None
    weights_only: bool = False
    optimizers: bool = True
    schedulers: bool = True
    may_lack_frozen: bool = False
    follows_script: bool = True  # Whether its changes to hyperparameters take effect.


@dataclass
class Gaps:
    missing: list[str] = field(default_factory=list)  # What the run has, and the snapshot lacks.
    unexpected: list[str] = field(default_factory=list)


class ModelMatch:
    def __init__(self, snapshot: Snapshot, run: EngineState, request: Request, gaps: Gaps) -> None:
        self._snapshot = snapshot
        self.saved_names: dict[int, list[str]] = {}  # By the index of each parameter that is there.
        self.weights: dict[int, Stored] = {}
        self.others: dict[str, Any] = {}  # Under the names in the model's state dict.
        sources, left_out = self._rename_all(request.rename), set(snapshot.left_out)
        for index, (spec, names) in enumerate(zip(run.model.specs, run.names, strict=True)):
            if found := [sources.pop(name) for name in names if name in sources]:
                self.saved_names[index] = found
                self.weights[index] = snapshot.model[found[0]]
                for source in found:
                    self._check_shape(source, names[0], spec.full_shape)
            elif spec.is_outside and request.weights_only:
                continue
            elif run.model.parameters[index].requires_grad or not (
                request.may_lack_frozen or names[0] in left_out
            ):
                gaps.missing.append(names[0])
        buffers = set(map(id, run.model.module.buffers()))
        for name, value in run.other_state().items():
            if plain_name(name) not in sources:
                gaps.missing.append(plain_name(name))
                continue
            source = sources.pop(plain_name(name))
            self.others[name] = snapshot.model[source]
            if isinstance(value, Tensor) and id(value) in buffers:
                self._check_shape(source, name, tuple(value.shape))
        trains = run.optimizers.rules and not request.weights_only
        gaps.unexpected += [name for name in sources if trains or name not in snapshot.outside]
        self.mastered = {i for i, names in self.saved_names.items() if names[0] in snapshot.masters}

    def _rename_all(self, rename: Rename) -> dict[str, str]:
        """The saved names, by the model's."""
        renamed, sources = _as_function(rename), dict[str, str]()
        for saved in self._snapshot.model:
            name = renamed(plain_name(saved))
            if not isinstance(name, str | None):
                raise CheckpointError(
                    f"rename must give a name or None, not {name!r} for {saved!r}."
                )
            if name is not None and sources.setdefault(plain_name(name), saved) != saved:
                first = sources[plain_name(name)]
                raise CheckpointError(f"rename makes {name!r} of both {first!r} and {saved!r}.")
        return sources

    def _check_shape(self, source: str, name: str, shape: tuple[int, ...]) -> None:
        saved = self._snapshot.model[source]
        if not isinstance(saved, Stored) or saved.shape != shape:
            found = f"shape {saved.shape}" if isinstance(saved, Stored) else "no tensor"
            raise CheckpointError(
                f"{name!r} has shape {shape} in the model, and {found} in "
                f"{self._snapshot.files.folder}. Build the model as it was saved, or leave that "
                f"out with rename={{{plain_name(source)!r}: None}} and strict=False."
            )


def _as_function(rename: Rename) -> Callable[[str], str | None]:
    if callable(rename):
        return rename
    table = {} if rename is None else rename
    if not isinstance(table, Mapping) or not all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in table.items()
    ):
        raise CheckpointError(
            "rename must be a function of a saved name, or a dict such as {'old.': 'new.'}."
        )
    # By whole parts of a name, so that "fc1" leaves "fc10" alone.
    stems = {old.strip("."): new and new.strip(".") for old, new in table.items()}

    def renamed(name: str) -> str | None:
        parts = name.split(".")
        for count in range(len(parts), -1, -1):
            if (stem := ".".join(parts[:count])) in stems:
                new = stems[stem]
                return None if new is None else ".".join(filter(None, [new, *parts[count:]]))
        return name

    return renamed
