"""Applies the hyperparameters that the script has changed since the checkpoint was saved.

Training changes hyperparameters too, as a scheduler does. So a checkpoint stores their initial
values, and a load compares those with the initial values in the loading script.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from shoal.checkpoint.engine_state import EngineState
from shoal.checkpoint.format.contents import SavedGroup
from shoal.checkpoint.format.values import State, read_all
from shoal.optim.wrapper import Group

_RATES = ("lr", "initial_lr")


def apply_script_changes(
    engine: EngineState,
    groups: Sequence[tuple[Group, State, SavedGroup]],
    schedulers: Sequence[tuple[Any, State | None]],
    steps: int,
) -> list[str]:
    """Edits the settings that each group is about to get, and returns a message for each change.

    Each scheduler has loaded its saved state by now, and is paired with its initial state in the
    saved run. `steps` is how often the schedulers had been stepped.
    """
    messages, rescheduled = [], False
    for scheduler, saved in schedulers:
        initial = engine.initial.of(scheduler)
        if changed := _find_changes(read_all(saved or {}), initial):
            rescheduled = True
            names = [name for name in changed if "lr" not in name.removesuffix("s").split("_")]
            messages += [_describe(f"{type(scheduler).__name__}'s {n}", *changed[n]) for n in names]
        elif saved is not None and _has_other_function(scheduler):
            rescheduled = True
            messages.append(_describe("its schedule", "one function", "another"))
    for group, settings, source in groups:
        known = {"initial_lr": settings["initial_lr"]} if "initial_lr" in settings else {}
        saved, initial = read_all(source.initial or known), engine.initial.of(group)
        for name, (old, new) in (changed := _find_changes(saved, initial)).items():
            messages += [_describe(name, old, new)] * (name != "initial_lr" or "lr" not in changed)
            settings[name] = settings[name] * (new / old) if name == "lr" and old else new
            if name == "lr" and are_same(old, read_all(source.settings)["lr"]):
                settings[name] = copy.deepcopy(new)  # Avoids the rounding error of the ratio.
        rescheduled |= bool(schedulers) and not changed.keys().isdisjoint(_RATES)
        if source.initial is None and not known:
            messages += [
                f"{name} is {new} in the script, and stays at the checkpoint's {old}, as that does "
                "not say whether its run had changed it. To change it, set it after load()."
                for name, (old, new) in _find_changes(settings, initial).items()
            ]
    if rescheduled:
        _reschedule(engine, groups, steps)
    return list(dict.fromkeys(messages))


def _has_other_function(scheduler: Any) -> bool:
    """A `LambdaLR`'s function is not saved, but its last learning rates are."""
    if type(scheduler) is not LambdaLR:
        return False
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    rates = [base * function(scheduler.last_epoch) for base, function in pairs]
    return not are_same(rates, scheduler.get_last_lr())


def _reschedule(
    engine: EngineState, groups: Sequence[tuple[Group, State, SavedGroup]], steps: int
) -> None:
    """Steps the script's own schedulers from their initial state to the saved step."""
    before = [(group, dict(group)) for group in engine.optimizers.groups]
    try:
        for group, settings, _ in groups:
            rates = {k: v for k, v in engine.initial.of(group).items() if k in _RATES}
            group.update(copy.deepcopy(settings | rates))
        for scheduler in engine.optimizers.schedulers:
            scheduler.load_state_dict(copy.deepcopy(engine.initial.of(scheduler)))
        for _ in range(steps):
            engine.optimizers.advance_schedules({})
        for group, settings, _ in groups:
            settings.update({name: group[name] for name in settings})
    finally:  # The groups change only once all ranks know that the load will succeed.
        for group, was in before:
            group.update(was)


def _describe(name: str, old: Any, new: Any) -> str:
    return f"The script has changed {name} from {old} to {new}. The new value takes effect."


def _find_changes(saved: State, own: State) -> dict[str, tuple[Any, Any]]:
    common = (name for name in own if name in saved)
    return {n: (saved[n], own[n]) for n in common if not are_same(saved[n], own[n])}


def are_same(first: Any, second: Any) -> bool:
    first, second = (
        x.tolist() if isinstance(x, Tensor | np.ndarray) else x for x in (first, second)
    )
    if type(first) is dict and type(second) is dict:
        return not _find_changes(first, second)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_same, first, second))
    return bool(first == second or (first != first and second != second))
