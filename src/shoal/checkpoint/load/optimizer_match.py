"""Matches a checkpoint's optimizers and schedulers to an engine's.

State is matched by parameter name, and a group takes the settings that its parameters had.
"""

import copy
import itertools
import warnings
from dataclasses import dataclass, replace
from typing import Any

from shoal.checkpoint.engine_state import EngineState, settings_in
from shoal.checkpoint.foreign.deepspeed.positions import Positions
from shoal.checkpoint.foreign.flat import SAMPLE, join_schedules, rounds_to, split_unnamed
from shoal.checkpoint.format.contents import SavedGroup, SavedOptimizer, SavedScheduler
from shoal.checkpoint.format.stored import StoredTensor
from shoal.checkpoint.format.values import State, read_all
from shoal.checkpoint.load.model_match import LoadOptions, ModelMatch
from shoal.hf.models import plain_name
from shoal.optim.fused import FusedWrapper
from shoal.optim.wrapper import Group, OptimizerWrapper
from shoal.sharding.layout.buckets import Role

_LABELS = ("name", "moe")  # What DeepSpeed marks its groups of experts with.
# A saved state fits one of these optimizers only if it has one of that optimizer's own fields.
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
class _SavedParameter:
    """One parameter's optimizer, group and state in the checkpoint."""

    optimizer: SavedOptimizer
    group: SavedGroup
    state: State


class OptimizerMatch:
    def __init__(self, model: ModelMatch, engine: EngineState, options: LoadOptions) -> None:
        """Adds what does not match to `model.missing` and `model.unexpected`."""
        self._checkpoint, self._engine, self._model = model.checkpoint, engine, model
        self.states: list[tuple[OptimizerWrapper, int, State]] = []  # With each parameter's index.
        self.settings: list[tuple[Group, State, SavedGroup]] = []
        self.shared: list[tuple[OptimizerWrapper, SavedOptimizer]] = []
        self.schedulers: list[tuple[Any, State]] = []
        self.initial_states: list[tuple[Any, State | None]] = []  # Theirs in the saved run.
        self._places: list[
            int
        ] = []  # Of each group's saved group, if DeepSpeed's are in another order.
        if not engine.optimizers.wrappers:  # An engine for evaluation loads no optimizer.
            return
        unmatched = self._find_named() | self._find_unnamed() if options.optimizers else {}
        in_order = [
            not options.optimizers or self._match_optimizer(wrapper, unmatched)
            for wrapper in engine.optimizers.wrappers
        ]
        unused = (engine.names[index][0] for index in unmatched if unmatched[index].state)
        model.unexpected += [f"optimizer state of {name}" for name in unused]
        if options.schedulers:
            self._match_schedulers(in_order)

    def _find_named(self) -> dict[int, _SavedParameter]:
        weights, states = self._checkpoint.model, self._checkpoint.optimizer_state
        # By the tensor, as a tied weight's state is under just one of its names.
        by_weight = {
            id(weights[name]): _SavedParameter(optimizer, group, states.get(name, {}))
            for optimizer in self._checkpoint.optimizers
            for group in optimizer.groups
            for name in group.names
            if name in weights
        }
        return {
            index: by_weight[id(weights[name])]
            for index, names in self._model.saved_names.items()
            for name in reversed(names)
            if id(weights[name]) in by_weight
        }

    def _find_unnamed(self) -> dict[int, _SavedParameter]:
        """Matches parameters by their position in the groups, as `load_state_dict` does."""
        saved, engine = {}, self._engine
        names = [plain_name(names[0]) for names in engine.names]
        positions = Positions(names, [s.full_shape for s in engine.model.specs], self._pair_up)
        pairs = zip(engine.optimizers.wrappers, self._checkpoint.optimizers, strict=False)
        for wrapper, optimizer in pairs:
            ours = list(filter(None, map(engine.members, wrapper.optimizer.param_groups)))
            trained = [
                [i for i in each if engine.model.parameters[i].requires_grad] for each in ours
            ]
            theirs = [group for group in optimizer.groups if group.unnamed]
            # A saved group may or may not have listed its frozen parameters.
            with_frozen = positions.match(theirs, ours)
            without = positions.match(theirs, trained) if trained != ours else with_frozen
            for group, first, second in zip(theirs, with_frozen, without, strict=False):
                for index, (master, state) in (first or second).items():
                    saved[index] = _SavedParameter(optimizer, group, state)
                    if master:
                        self._model.weights[index] = master
        return saved

    def _pair_up(self, group: SavedGroup, members: list[int]) -> dict[int, tuple[Any, State]]:
        found = split_unnamed(group, [self._engine.model.specs[i].full_shape for i in members])
        matched = dict(zip(members, found, strict=True)) if found else {}
        for index, (master, _) in matched.items():
            weight = self._model.weights.get(index)
            if not weight or (master and not rounds_to(master, weight, SAMPLE)):
                return {}
        return matched

    def _match_optimizer(
        self, wrapper: OptimizerWrapper, unmatched: dict[int, _SavedParameter]
    ) -> bool:
        """Pops its parameters from `unmatched`. Returns whether its groups kept their order."""
        engine, kind = self._engine, type(wrapper.optimizer).__name__
        groups = [
            (group, {i: unmatched.pop(i) for i in engine.members(group) if i in unmatched})
            for group in wrapper.optimizer.param_groups
        ]
        entries = [(group, i, each) for group, found in groups for i, each in found.items()]
        if not entries or not all(self._fits(wrapper, *entry) for entry in entries):
            self._model.missing.append(f"optimizer {kind}")
            others = {each.optimizer.kind or "of another kind" for _, _, each in entries}
            self._model.unexpected += [f"optimizer {other}" for other in sorted(others)]
            return False
        saved = entries[0][2].optimizer
        self.shared.append((wrapper, saved))
        theirs = iter(group for group in saved.groups if group.names or group.unnamed)
        empty = iter(group for group in saved.groups if not group.names and not group.unnamed)
        in_order, places = True, []
        for number, (group, found) in enumerate(groups):
            sources = list({id(each.group): each.group for each in found.values()}.values())
            if not group["params"]:
                sources = [source] if (source := next(empty, None)) else []
            else:
                expected = next(theirs, None)
                in_order &= expected is not None and all(source is expected for source in sources)
            if len(sources) == 1 and self._lacks_settings(sources[0], list(found)):
                sources = []
                if engine.channel.rank == 0:
                    warnings.warn(
                        "A universal checkpoint has the settings of the first stage's groups "
                        f"alone, so group {number} of {kind} keeps those that the script gave it.",
                        stacklevel=1,
                    )
            settings = [_settings_for(group, source, saved) for source in sources]
            if len({repr(sorted(each.items())) for each in settings}) > 1:
                self._model.missing.append(f"settings of group {number} of {kind}")
            elif settings:
                self.settings.append((group, settings[0], sources[0]))
                places += [at for at, each in enumerate(saved.groups) if each is sources[0]]
            for index in engine.members(group):
                spec = engine.model.specs[index]
                if index in found:
                    self.states.append((wrapper, index, _normalise_state(found[index], wrapper)))
                elif index in self._model.weights and spec.role is Role.TRAINED and spec.size:
                    self._model.missing.append(f"optimizer state of {engine.names[index][0]}")
        if in_order and next(theirs, None) is None:
            return True
        # DeepSpeed moves experts to groups of their own, and a stage may leave groups out.
        if self._checkpoint.origin.startswith("DeepSpeed") and len(places) == len(groups):
            self._places = places
        return bool(self._places)

    def _lacks_settings(self, source: SavedGroup, members: list[int]) -> bool:
        """Whether the script keeps apart what was only assumed to be in one group."""
        names = {name for index in members for name in self._model.saved_names.get(index, ())}
        return bool(names) and names <= source.assumed and not names.issuperset(source.names)

    def _fits(
        self, wrapper: OptimizerWrapper, group: Group, index: int, entry: _SavedParameter
    ) -> bool:
        if entry.optimizer.kind not in (None, wrapper.kind, type(wrapper.optimizer).__name__):
            return False
        settings, shape = entry.group.settings, self._engine.model.specs[index].full_shape
        if entry.optimizer.kind is None and len(settings) > 1:  # Another tool's: infer its kind.
            keys = ("betas", "momentum")
            if any((key in group) != (key in settings) for key in keys):
                return False
            if not settings.get("bias_correction", True) and "bias_correction" not in group:
                return False
        if not isinstance(wrapper, FusedWrapper):
            # Other libraries have optimizers of the same names, with other fields.
            is_known = type(wrapper.optimizer).__module__.startswith(("torch.", "shoal."))
            fields = _OWN_FIELDS.get(wrapper.kind) if is_known else None
            return not (fields and entry.state and fields.isdisjoint(entry.state))
        arrays = {name: value for name, value in entry.state.items() if name != "step" and value}
        wanted = set(wrapper.array_names(group | settings))
        if entry.optimizer.kind is None and arrays and arrays.keys() != wanted:
            return False
        return all(isinstance(a, StoredTensor) and a.shape == shape for a in arrays.values())

    def _match_schedulers(self, in_order: list[bool]) -> None:
        wrappers, saved = self._engine.optimizers.wrappers, list(self._checkpoint.schedulers)
        if self._places:
            count = len(self._checkpoint.groups)
            saved = [
                replace(s, state=join_schedules([(s.state, count, at) for at in self._places]))
                for s in saved
            ]
        matched = [wrapper.optimizer for wrapper in itertools.compress(wrappers, in_order)]
        for scheduler in self._engine.optimizers.schedulers:
            # Its state has lists with a number for each group, so the groups must be in order.
            usable = getattr(scheduler, "optimizer", wrappers[0].optimizer) in matched
            found = next((s for s in saved if usable and _is_same_kind(scheduler, s)), None)
            if not found:
                self._model.missing.append(f"scheduler {type(scheduler).__name__}")
                continue
            saved = [each for each in saved if each is not found]
            own = copy.copy(scheduler.state_dict())
            self.schedulers.append((scheduler, own | read_all(found.state)))
            self.initial_states.append((scheduler, found.initial))
        self._model.unexpected += [f"scheduler {s.kind or 'of another kind'}" for s in saved]


def _settings_for(group: Group, saved: SavedGroup, optimizer: SavedOptimizer) -> dict[str, Any]:
    """Another tool's optimizer may have settings that mean nothing to this one."""
    settings = settings_in(read_all(saved.settings))
    known = group.keys() - _LABELS
    return {key: value for key, value in settings.items() if optimizer.kind or key in known}


def _normalise_state(entry: _SavedParameter, wrapper: OptimizerWrapper) -> State:
    is_ours = entry.optimizer.kind
    state = {name: value for name, value in entry.state.items() if is_ours or value is not None}
    if state and "step" not in state and "step" in entry.group.settings:  # As Apex counts them.
        state["step"] = entry.group.settings["step"]
    if "step" in state and isinstance(wrapper, FusedWrapper):
        state["step"] = int(read_all(state["step"]))
    return state


def _is_same_kind(scheduler: Any, saved: SavedScheduler) -> bool:
    if not hasattr(scheduler, "state_dict"):
        return False
    if saved.kind:
        return saved.kind == type(scheduler).__name__
    own = scheduler.state_dict()
    differing = {key for key in own.keys() ^ saved.state.keys() if not key.startswith("_")}
    # One came and went with torch's versions, and DCP drops the other if it is empty.
    lacks_lambdas = "lr_lambdas" in saved.state and "lr_lambdas" not in own
    same_fields = differing <= {"verbose", "lr_lambdas"} and not lacks_lambdas
    return same_fields and len(own.get("base_lrs", ())) == len(saved.state.get("base_lrs", ()))
