"""Takes the ranks through a load. Each checks all that it will read, and only then do any copy."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal._utils.formatting import describe_names
from shoal._utils.logs import log
from shoal._utils.tensors import have_same_bits
from shoal._utils.torch_internals import outside_modes
from shoal.checkpoint.engine_state import SEED, EngineState, shared_state, without_code
from shoal.checkpoint.format.generators import unpack_generators
from shoal.checkpoint.format.slices import local_part
from shoal.checkpoint.format.snapshot import Snapshot, State
from shoal.checkpoint.format.stored import WINDOW, Stored, allocate, as_count
from shoal.checkpoint.format.values import find_stored, read_all, replace_stored
from shoal.checkpoint.load.hyperparameters import follow_script
from shoal.checkpoint.load.model_match import Gaps, ModelMatch, Request
from shoal.checkpoint.load.optimizer_match import OptimizerMatch
from shoal.checkpoint.readers import as_folder, find_save, open_save
from shoal.config import require_integer
from shoal.data import seeds
from shoal.data.position import Call, Place
from shoal.errors import CheckpointError, describe_error
from shoal.optim.fused import FusedRule
from shoal.optim.rule import master_dtype


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """What a load found. It is the same on every rank."""

    step: int
    extra: Any
    missing: list[str]  # What the engine has and the checkpoint lacks. It was left alone.
    unexpected: list[str]  # What the checkpoint has and the engine lacks.
    path: Path  # The folder of the save.


class Loader:
    def __init__(self, run: EngineState) -> None:
        self._run = run
        self.is_torn = False  # Whether the state is a mix of two.
        self._changes: list[str] = []

    def load(self, folder: Any, request: Request) -> Loaded | None:
        """All ranks call it."""
        step, weights_only = request.step, request.weights_only
        run, channel, place = self._run, self._run.channel, None
        with channel.sync_errors():
            root = as_folder(folder)
            if step is not None:
                require_integer("step", step, least=0)
            run.model.check_intact()
            run.optimizers.check_unchanged()
            # One rank looks, so that all take the same save while another job adds to them.
            if channel.rank == 0 and (path := find_save(root, step)):
                place = str(path.relative_to(root))
        if (place := channel.broadcast(place)) is None:
            return None
        with ExitStack() as stack, outside_modes():
            with channel.sync_errors():
                snapshot = stack.enter_context(open_save(root / place, step))
                plan = _Plan(snapshot, run, request)
                if request.strict:
                    _refuse_gaps(plan.gaps, snapshot)
                with snapshot.files.parsing(""):
                    plan.verify()
            channel.require_same(plan.describe(), "checkpoints", "Call load() alike on every rank.")
            with plan.giving_to_users_objects(), channel.sync_errors():
                plan.give_to_users_objects()
            was_torn, self.is_torn = self.is_torn, True
            run.model.drop_gradients()
            with channel.sync_errors(), _explaining_tear():
                plan.copy()
            self.is_torn = was_torn and weights_only
        self._changes = [] if weights_only else _find_changes(snapshot, run)
        for note in plan.notes if channel.rank == 0 else ():
            log.warning(note)
        gaps, path = plan.gaps, snapshot.files.folder
        return Loaded(
            step=snapshot.step,
            extra=plan.extra,
            missing=gaps.missing,
            unexpected=gaps.unexpected,
            path=path,
        )

    def warn_of_changes(self) -> None:
        if self._changes and self._run.channel.rank == 0:
            is_reordered = any(change.startswith(SEED) for change in self._changes)
            warnings.warn(
                f"Since the checkpoint was saved, {', and '.join(self._changes)}. So the run goes "
                "on with other bits than if it had never stopped"
                f"{', and with the samples in another order' * is_reordered}.",
                stacklevel=4,
            )


class _Plan:
    """All that one rank is to load."""

    def __init__(self, snapshot: Snapshot, run: EngineState, request: Request) -> None:
        weights_only, self._follows_script = request.weights_only, request.follows_script
        snapshot = replace(snapshot, model=snapshot.model | snapshot.outside)
        self._snapshot, self._run, self._weights_only = snapshot, run, weights_only
        self.gaps, self.notes = Gaps(), list[str]()
        steps = snapshot.schedule_steps
        self._schedule_steps = snapshot.step if steps is None else steps
        self._model = ModelMatch(snapshot, run, request, self.gaps)
        with snapshot.files.parsing(""):
            snapshot.check_files(run.channel.rank, run.channel.size)
            self._optimizers = (
                None
                if weights_only
                else OptimizerMatch(snapshot, run, self._model, request, self.gaps)
            )
        spans = run.model.placement.spans
        states = self._optimizers.states if self._optimizers else []
        as_local = [partial(local_part, slicing=spec.slicing) for spec in run.model.specs]
        self._weights = {i: as_local[i](weight) for i, weight in self._model.weights.items()}
        self._states = [
            (rule, index, replace_stored(state, as_local[index]))
            for rule, index, state in states
            if index in spans
        ]

    def describe(self) -> dict[str, str]:
        snapshot = self._snapshot
        return {
            "the save": f"of step {snapshot.step}, by {snapshot.origin}",
            "weights_only": str(self._weights_only),
            "what is missing": describe_names(self.gaps.missing, most=10) or "nothing",
        }

    def verify(self) -> None:
        """Reads the small things, and checks the large."""
        snapshot, placement = self._snapshot, self._run.model.placement
        with snapshot.files.checking():
            for index, weight in self._weights.items():
                weight.verify(placement.kept[index])
            for rule, index, state in self._states:
                for array in find_stored(state):
                    array.verify(placement.spans[index] if isinstance(rule, FusedRule) else None)
        for index in self._weights:
            self._check_tie(index, placement.parts[index])
        self.extra, self._others = read_all(snapshot.extra), read_all(self._model.others)
        self._other_buffers = read_all(snapshot.other_buffers)
        if self._optimizers:
            self._shared = [
                (rule, read_all(saved.shared), read_all(saved.own))
                for rule, saved in self._optimizers.shared
            ]
            self._generators = self._choose_generators()
            self._place = _read_place(snapshot.position) if snapshot.position else None
            self._loss_scale = copy.copy(self._run.loss_scale)
            if scale := snapshot.loss_scale:
                counts = (as_count(scale.get(name, 0)) for name in ("good_steps", "overflows"))
                self._loss_scale.restore(float(scale["value"]), *counts)

    @contextmanager
    def giving_to_users_objects(self) -> Iterator[None]:
        """Their own code takes this state, and may refuse it. Then all go back to what they had."""
        schedulers = [each for each, _ in self._optimizers.schedulers] if self._optimizers else []
        before = [(each, copy.deepcopy(without_code(each.state_dict()))) for each in schedulers]
        own = self._run.other_state()
        special = copy.deepcopy({name: own[name] for name in self._find_special()})
        try:
            yield
        except CheckpointError:
            self._give(before, special)
            raise

    def give_to_users_objects(self) -> None:
        schedulers = self._optimizers.schedulers if self._optimizers else []
        try:
            self._give(schedulers, {name: self._others[name] for name in self._find_special()})
            if (match := self._optimizers) and self._follows_script:
                found = match.settings, match.initial_states, self._schedule_steps
                self.notes = follow_script(self._run, *found)
        except Exception as error:
            raise CheckpointError(
                f"A scheduler or module refused its state from {self._snapshot.files.folder}: "
                f"{describe_error(error)}"
            ) from error

    def copy(self) -> None:
        run, weights = self._run, self._weights
        run.model.placement.overwrite(
            weights,
            self._model.mastered,
            lambda index, span, out: weights[index].read_into(span, out),
        )
        own = run.other_state()
        for name in self._others.keys() - self._find_special():
            value, layout = self._others[name], own[name].layout
            own[name].copy_(value if layout == torch.strided else value.to_sparse(layout=layout))
        run.model.restore_buffers(self._other_buffers)
        if not self._optimizers:
            return
        for rule, shared, entries in self._shared:
            rule.load_own_entries(entries)
            for key in shared_state(rule):
                del rule.optimizer.state[key]
            rule.optimizer.state.update(shared)
            states = {run.model.parameters[i]: (i, s) for r, i, s in self._states if r is rule}
            if isinstance(rule, FusedRule):
                rule.replace_state({parameter: state for parameter, (_, state) in states.items()})
                continue
            for parameter, (index, state) in states.items():
                rule.replace_state({parameter: self._read_whole_state(index, state)})
        for group, settings, _ in self._optimizers.settings:
            group.update(settings)
        run.optimizers.schedule_steps = self._schedule_steps
        vars(run.loss_scale).update(vars(self._loss_scale))
        if self._generators:
            seeds.set_generator_states(self._generators)
        if self._place:
            run.position.restore(self._place)

    def _find_special(self) -> list[str]:
        """What a module adds to its state dict besides buffers."""
        own, buffers = self._run.other_state(), set(map(id, self._run.model.module.buffers()))
        return [name for name in self._others if id(own[name]) not in buffers]

    def _give(self, schedulers: list[tuple[Any, State]], special: State) -> None:
        for scheduler, state in schedulers:
            scheduler.load_state_dict(state)
        if special:
            self._run.model.module.load_state_dict(special, strict=False)

    def _check_tie(self, index: int, span: range) -> None:
        first, *others = self._model.saved_names[index]
        saved = self._snapshot.model
        for other in (name for name in others if saved[name] is not saved[first]):
            for part in (span[at : at + WINDOW] for at in range(0, len(span), WINDOW)):
                pair = allocate(2 * len(part), saved[first].dtype).view(2, -1)
                saved[first].read_into(part, pair[0])
                saved[other].read_into(part, pair[1])
                if not have_same_bits(*pair):
                    raise CheckpointError(
                        f"{first!r} and {other!r} are one weight in the model, and differ in "
                        f"{self._snapshot.files.folder}. Untie them, or choose one with "
                        f"rename={{{other!r}: None}}."
                    )

    def _read_whole_state(self, index: int, state: State) -> State:
        weight, model = self._model.weights[index], self._run.model

        def place(stored: Stored) -> Tensor:
            # State follows the dtype of the master, if it did so before.
            follows = stored.dtype == master_dtype(weight.dtype)
            dtype = master_dtype(model.specs[index].dtype) if follows else stored.dtype
            return stored.read().to(model.optimizer_device, dtype)

        # Torch counts steps on the host.
        return {
            k: read_all(v) if k == "step" else replace_stored(v, place) for k, v in state.items()
        }

    def _choose_generators(self) -> State:
        """A new rank has what the others had if they agreed, and else numbers of its own."""
        saved, rank = self._snapshot.generators, self._run.channel.rank
        if not saved:
            return {}
        rank = self._run.mesh.replica.ranks[0]  # The ranks of a replica must draw alike.
        if rank < len(saved):
            chosen = unpack_generators(read_all(saved[rank]))
        else:
            first, last = (unpack_generators(read_all(saved[at])) for at in (0, -1))
            with seeds.seeded(seeds.derive_seed(self._snapshot.step, "new rank", rank)):
                fresh = seeds.read_generators()
            chosen = fresh | {k: v for k, v in first.items() if _are_equal(v, last.get(k))}
        with seeds.seeded(0):  # A trial, while nothing has changed yet.
            seeds.write_generators(chosen)
        return chosen


def _are_equal(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if isinstance(first, Tensor) else bool(first == second)


def _read_place(saved: State) -> Place:
    counts = dict(saved)
    source, split, first = (
        counts.pop("source"),
        counts.pop("split", None),
        counts.pop("first_call", None),
    )
    place = Place(**{name: as_count(value) for name, value in counts.items()})  # type: ignore[arg-type]
    call = first and Call(list(first["location"]), str(first["source"]), str(first["fingerprint"]))
    return replace(place, source=str(source), split=split and str(split), first_call=call)


def _refuse_gaps(gaps: Gaps, snapshot: Snapshot) -> None:
    findings = [
        f"{lead} {describe_names(names, most=5)}."
        for lead, names in (("It lacks", gaps.missing), ("The engine lacks", gaps.unexpected))
        if names
    ]
    if findings:
        raise CheckpointError(
            f"{snapshot.files.folder} does not fit this engine. {' '.join(findings)} Pass rename= "
            "if names have changed, strict=False to leave these alone, or weights_only=True to "
            "start the optimizer afresh."
        )


def _find_changes(snapshot: Snapshot, run: EngineState) -> list[str]:
    if not run.optimizers.rules:
        return []
    return [
        f"{name} has gone from {was} to {run.conditions[name]}"
        for name, was in snapshot.conditions.items()
        if run.conditions.get(name, was) != was
    ]


@contextmanager
def _explaining_tear() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, CheckpointError) else describe_error(error)
        raise CheckpointError(
            f"{cause}\nThat was after the checks, so the engine has only a part of the checkpoint, "
            "and cannot train until a load succeeds."
        ) from error
