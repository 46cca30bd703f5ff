"""Matches saved optimizers and schedulers to a run's.

State follows a parameter's name, and a group takes the settings that its parameters had.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from shoal.checkpoint.engine_state import EngineState, settings_in
from shoal.checkpoint.foreign.flat import cut_unnamed
from shoal.checkpoint.format.snapshot import (
    SavedGroup,
    SavedOptimizer,
    SavedScheduler,
    Snapshot,
    State,
)
from shoal.checkpoint.format.stored import Stored
from shoal.checkpoint.format.values import read_all
from shoal.checkpoint.load.model_match import Gaps, ModelMatch, Request
from shoal.optim.fused import FusedRule
from shoal.optim.rule import Group, Rule
from shoal.sharding.layout.buckets import Role

_SAMPLE = 64  # The elements by which a master with no name is checked against a weight.
# A state is of one of these, torch's or ours, only if it has one of their own fields.
_OWN_FIELDS = {
    "ASGD": {"ax"},
    "Adadelta": {"acc_delta"},
    "Adafactor": {"row_var", "variance"},
    "Adagrad": {"sum"},
    "Adamax": {"exp_inf"},
    "Lamb": {"exp_avg_sq"},
    "Muon": {"momentum_buffer"},
    "NAdam": {"mu_product"},
    "RAdam": {"exp_avg_sq"},
    "RMSprop": {"square_avg"},
    "Rprop": {"prev"},
}


@dataclass
class _Held:
    """One parameter, as a saved optimizer had it."""

    optimizer: SavedOptimizer
    group: SavedGroup
    state: State


class OptimizerMatch:
    def __init__(
        self, snapshot: Snapshot, run: EngineState, model: ModelMatch, request: Request, gaps: Gaps
    ) -> None:
        self._snapshot, self._run, self._model, self._gaps = snapshot, run, model, gaps
        self.states: list[tuple[Rule, int, State]] = []  # With each parameter's index.
        self.settings: list[tuple[Group, State, SavedGroup]] = []
        self.shared: list[tuple[Rule, SavedOptimizer]] = []
        self.schedulers: list[tuple[Any, State]] = []
        self.initial_states: list[tuple[Any, State | None]] = []  # Of those, in the saved run.
        if not run.optimizers.rules:  # It is for evaluation, and has no use for any of this.
            return
        held = self._find_named() | self._find_unnamed() if request.optimizers else {}
        in_order = [
            not request.optimizers or self._match_optimizer(rule, held)
            for rule in run.optimizers.rules
        ]
        gaps.unexpected += [
            f"optimizer state of {run.names[index][0]}" for index in held if held[index].state
        ]
        if request.schedulers:
            self._match_schedulers(in_order)

    def _find_named(self) -> dict[int, _Held]:
        snapshot = self._snapshot
        # By the tensor, as a tied weight's state is under just one of its names.
        by_weight = {
            id(snapshot.model[name]): _Held(
                optimizer, group, snapshot.optimizer_state.get(name, {})
            )
            for optimizer in snapshot.optimizers
            for group in optimizer.groups
            for name in group.names
            if name in snapshot.model
        }
        return {
            index: by_weight[id(snapshot.model[name])]
            for index, names in self._model.saved_names.items()
            for name in reversed(names)
            if id(snapshot.model[name]) in by_weight
        }

    def _find_unnamed(self) -> dict[int, _Held]:
        """By their places in the groups, as torch itself does."""
        held = {}
        for rule, optimizer in zip(
            self._run.optimizers.rules, self._snapshot.optimizers, strict=False
        ):
            ours = filter(None, map(self._run.members, rule.optimizer.param_groups))
            theirs = (group for group in optimizer.groups if group.unnamed)
            for members, group in zip(ours, theirs, strict=False):
                trained = [i for i in members if self._run.model.parameters[i].requires_grad]
                found = self._place(group, members) or self._place(group, trained)
                for index, (master, state) in found.items():
                    held[index] = _Held(optimizer, group, state)
                    if master:
                        self._model.weights[index] = master
        return held

    def _place(self, group: SavedGroup, members: list[int]) -> dict[int, tuple[Any, State]]:
        found = cut_unnamed(group, [self._run.model.specs[index].full_shape for index in members])
        placed = dict(zip(members, found, strict=True)) if found else {}
        for index, (master, _) in placed.items():
            weight = self._model.weights.get(index)
            if not weight or (master and not _rounds_to(master, weight)):
                return {}
        return placed

    def _match_optimizer(self, rule: Rule, held: dict[int, _Held]) -> bool:
        """Takes its parameters out of `held`. Returns whether its groups are as they were saved."""
        run, kind = self._run, type(rule.optimizer).__name__
        groups = [
            (group, {index: held.pop(index) for index in run.members(group) if index in held})
            for group in rule.optimizer.param_groups
        ]
        everyone = [(group, i, each) for group, found in groups for i, each in found.items()]
        if not everyone or not all(self._fits(rule, *entry) for entry in everyone):
            self._gaps.missing.append(f"optimizer {kind}")
            others = {each.optimizer.kind or "of another kind" for _, _, each in everyone}
            self._gaps.unexpected += [f"optimizer {other}" for other in sorted(others)]
            return False
        saved = everyone[0][2].optimizer
        self.shared.append((rule, saved))
        theirs = iter(group for group in saved.groups if group.names or group.unnamed)
        empty = iter(group for group in saved.groups if not group.names and not group.unnamed)
        in_order = True
        for number, (group, found) in enumerate(groups):
            sources = list({id(each.group): each.group for each in found.values()}.values())
            if not group["params"]:
                sources = [source] if (source := next(empty, None)) else []
            elif (expected := next(theirs, None)) is None or any(
                s is not expected for s in sources
            ):
                in_order = False
            settings = [_settings_for(group, source, saved) for source in sources]
            if len({repr(sorted(each.items())) for each in settings}) > 1:
                self._gaps.missing.append(f"settings of group {number} of {kind}")
            elif settings:
                self.settings.append((group, settings[0], sources[0]))
            for index in run.members(group):
                spec = run.model.specs[index]
                if index in found:
                    self.states.append((rule, index, _complete(found[index], rule)))
                elif index in self._model.weights and spec.role is Role.TRAINED and spec.size:
                    self._gaps.missing.append(f"optimizer state of {run.names[index][0]}")
        return in_order and next(theirs, None) is None

    def _fits(self, rule: Rule, group: Group, index: int, held: _Held) -> bool:
        if held.optimizer.kind not in (None, rule.kind):
            return False
        settings, shape = held.group.settings, self._run.model.specs[index].full_shape
        if held.optimizer.kind is None and len(settings) > 1:  # Another tool's, known by its looks.
            marks = ("betas", "momentum")
            if any((mark in group) != (mark in settings) for mark in marks):
                return False
            if not settings.get("bias_correction", True) and "bias_correction" not in group:
                return False
        if not isinstance(rule, FusedRule):
            # Other libraries have optimizers of the same names, with other fields.
            is_known = type(rule.optimizer).__module__.startswith(("torch.", "shoal."))
            fields = _OWN_FIELDS.get(rule.kind) if is_known else None
            return not (fields and held.state and fields.isdisjoint(held.state))
        arrays = {name: value for name, value in held.state.items() if name != "step" and value}
        wanted = set(rule.array_names(group | settings))
        if held.optimizer.kind is None and arrays and arrays.keys() != wanted:
            return False
        return all(isinstance(array, Stored) and array.shape == shape for array in arrays.values())

    def _match_schedulers(self, in_order: list[bool]) -> None:
        run, saved = self._run, list(self._snapshot.schedulers)
        sound = [
            r.optimizer for r, fits in zip(run.optimizers.rules, in_order, strict=True) if fits
        ]
        for scheduler in run.optimizers.schedulers:
            # Its state has lists with a number for each group.
            usable = getattr(scheduler, "optimizer", run.optimizers.rules[0].optimizer) in sound
            found = next((each for each in saved if usable and _is_like(scheduler, each)), None)
            if not found:
                self._gaps.missing.append(f"scheduler {type(scheduler).__name__}")
                continue
            saved = [each for each in saved if each is not found]
            own = copy.copy(scheduler.state_dict())
            self.schedulers.append((scheduler, own | read_all(found.state)))
            self.initial_states.append((scheduler, found.initial))
        self._gaps.unexpected += [f"scheduler {each.kind or 'of another kind'}" for each in saved]


def _rounds_to(master: Stored, weight: Stored) -> bool:
    span = range(min(weight.size, _SAMPLE))
    samples = torch.empty(2, len(span), dtype=weight.dtype, device="cpu")
    if master.shape != weight.shape:
        return False
    master.read_into(span, samples[0])
    weight.read_into(span, samples[1])
    return torch.equal(*samples)


def _settings_for(group: Group, saved: SavedGroup, optimizer: SavedOptimizer) -> dict[str, Any]:
    """Another tool's optimizer may have settings that mean nothing to this one."""
    settings = settings_in(read_all(saved.settings))
    return {key: value for key, value in settings.items() if optimizer.kind or key in group}


def _complete(held: _Held, rule: Rule) -> State:
    state = {
        name: value
        for name, value in held.state.items()
        if held.optimizer.kind or value is not None
    }
    if state and "step" not in state and "step" in held.group.settings:  # As Apex counts them.
        state["step"] = held.group.settings["step"]
    if "step" in state and isinstance(rule, FusedRule):
        state["step"] = int(read_all(state["step"]))
    return state


def _is_like(scheduler: Any, saved: SavedScheduler) -> bool:
    if not hasattr(scheduler, "state_dict"):
        return False
    if saved.kind:
        return saved.kind == type(scheduler).__name__
    own = scheduler.state_dict()
    differing = {key for key in own.keys() ^ saved.state.keys() if not key.startswith("_")}
    # One came and went with torch's versions, and DCP drops the other if it is empty.
    same_fields = (
        differing <= {"verbose", "lr_lambdas"} and "lr_lambdas" not in saved.state.keys() - own
    )
    return same_fields and len(own.get("base_lrs", ())) == len(saved.state.get("base_lrs", ()))
