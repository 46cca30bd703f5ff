"""Matches a checkpoint's tensors to a model's by name, and finds those that do not fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shoal._utils.formatting import describe_names
from shoal.checkpoint.engine_state import EngineState
from shoal.checkpoint.format.contents import Checkpoint
from shoal.checkpoint.format.quantized import as_packed
from shoal.checkpoint.format.stored import StoredTensor
from shoal.errors import CheckpointError
from shoal.hf.models import plain_name

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


@dataclass(frozen=True)
class LoadOptions:
    """The options of `Engine.load`. Only the adapters in `compat` set the last five."""

    step: int | None = None
    strict: bool = True
    rename: Rename = None
    weights_only: bool = False
    optimizers: bool = True
    schedulers: bool = True
    may_lack_frozen: bool = False
    follows_script: bool = True  # Whether the script's changes to hyperparameters take effect.
    advice: str = (  # If the checkpoint does not fit.
        "Pass rename= if names have changed, strict=False to leave these alone, or "
        "weights_only=True to start the optimizer afresh."
    )


class ModelMatch:
    def __init__(self, checkpoint: Checkpoint, engine: EngineState, options: LoadOptions) -> None:
        self.checkpoint, self._advice = checkpoint, options.advice
        self.missing: list[str] = []  # In the engine, and not in the checkpoint.
        self.saved_names: dict[int, list[str]] = {}  # By the index of each matched parameter.
        self.weights: dict[int, StoredTensor] = {}
        self.others: dict[str, Any] = {}  # Buffers and extra state, by the model's names.
        sources, left_out = self._rename_all(options.rename), set(checkpoint.left_out)
        for index, (spec, names) in enumerate(zip(engine.model.specs, engine.names, strict=True)):
            if found := [sources.pop(name) for name in names if name in sources]:
                self.saved_names[index] = found
                weight, form = checkpoint.model[found[0]], engine.quantized.get(index)
                for source in found:
                    self._check_shape(source, names[0], form.shape if form else spec.full_shape)
                self.weights[index] = as_packed(weight, form) if form else weight
            elif spec.is_outside and options.weights_only:
                continue
            elif engine.model.parameters[index].requires_grad or not (
                options.may_lack_frozen or names[0] in left_out
            ):
                self.missing.append(names[0])
        buffers = engine.buffer_ids()
        for name, value in engine.other_state().items():
            if plain_name(name) not in sources:
                self.missing.append(plain_name(name))
                continue
            source = sources.pop(plain_name(name))
            self.others[name] = checkpoint.model[source]
            if isinstance(value, Tensor) and id(value) in buffers:
                self._check_shape(source, name, tuple(value.shape))
        trains = engine.optimizers.wrappers and not options.weights_only
        self.unexpected = [name for name in sources if trains or name not in checkpoint.outside]
        self.has_master = {
            i for i, n in self.saved_names.items() if n[0] in checkpoint.compute_dtypes
        }

    def require_complete(self) -> None:
        sides = {"It lacks": self.missing, "The engine lacks": self.unexpected}
        if found := [f"{side} {describe_names(n, most=5)}." for side, n in sides.items() if n]:
            if any(name.startswith("optimizer state of") for name in self.unexpected):
                found.append("If the saved run had called add_param_group, do so before the load.")
            raise CheckpointError(
                f"{self.checkpoint.files.folder} does not fit this engine. {' '.join(found)} "
                f"{self._advice}"
            )

    def _rename_all(self, rename: Rename) -> dict[str, str]:
        """Maps the names in the model to the names in the checkpoint."""
        renamed, sources = _as_function(rename), dict[str, str]()
        for saved in self.checkpoint.model:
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
        saved = self.checkpoint.model[source]
        if not isinstance(saved, StoredTensor) or saved.shape != shape:
            found = f"shape {saved.shape}" if isinstance(saved, StoredTensor) else "no tensor"
            raise CheckpointError(
                f"{name!r} has shape {shape} in the model, and {found} in "
                f"{self.checkpoint.files.folder}. Build the model as it was saved, or leave that "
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
    # Prefixes match whole components of a name, so that "fc1" does not match "fc10".
    stems = {old.strip("."): new and new.strip(".") for old, new in table.items()}

    def renamed(name: str) -> str | None:
        parts = name.split(".")
        for count in range(len(parts), -1, -1):
            if (stem := ".".join(parts[:count])) in stems:
                new = stems[stem]
                return None if new is None else ".".join(filter(None, [new, *parts[count:]]))
        return name

    return renamed
