"""Loads a checkpoint. Every rank verifies all that it will read before any rank copies data."""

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
from shoal._utils.logs import log, script_level
from shoal._utils.tensors import bitwise_equal
from shoal._utils.torch_internals import outside_modes
from shoal._validation import require_integer
from shoal.checkpoint.engine_state import SEED, EngineState, without_code
from shoal.checkpoint.format.contents import Checkpoint
from shoal.checkpoint.format.generators import unpack_generators
from shoal.checkpoint.format.slices import in_memory_order, local_slice
from shoal.checkpoint.format.stored import StoredTensor, allocate, as_count, windows
from shoal.checkpoint.format.values import State, find_stored, map_stored, read_all
from shoal.checkpoint.load.hyperparameters import apply_script_changes, are_same
from shoal.checkpoint.load.method_match import MethodMatch
from shoal.checkpoint.load.model_match import LoadOptions, ModelMatch
from shoal.checkpoint.load.optimizer_match import OptimizerMatch
from shoal.checkpoint.readers import as_folder, find_checkpoint, open_checkpoint
from shoal.data import seeds
from shoal.data.position import CallKey, PositionState
from shoal.errors import CheckpointError, describe_error
from shoal.optim.fused import FusedWrapper
from shoal.optim.wrapper import OptimizerWrapper, master_dtype
from shoal.sharding.layout.buckets import ParameterSpec


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """The result of `Engine.load`. It is the same on every rank.

    Example:
        ```python
        loaded = engine.load("checkpoints")  # None if nothing has been saved there yet.
        best_loss = loaded.extra["best_loss"] if loaded else float("inf")
        ```

    Attributes:
        step: The number of optimizer steps that had been taken when the checkpoint was saved.
        extra: The `extra` that rank 0 passed to `Engine.save`, with its tensors on the CPU. For
            another tool's checkpoint, the entries that are no model, optimizer or scheduler.
        missing: What the engine has and the checkpoint lacks: names from the state dict, or
            phrases such as `"optimizer AdamW"`. These keep their values. Empty if `strict`.
        unexpected: What the checkpoint has and the engine lacks, likewise. Empty if `strict`.
        path: The folder of the checkpoint that was loaded.
    """

    step: int
    extra: Any
    missing: list[str]
    unexpected: list[str]
    path: Path


class Loader:
    def __init__(self, engine: EngineState) -> None:
        self._engine = engine
        self.is_partially_updated = False  # Whether a load failed while it was copying.
        self._changes: list[str] = []

    def load(self, folder: Any, options: LoadOptions) -> Loaded | None:
        """All ranks call it."""
        step, weights_only = options.step, options.weights_only
        engine, channel, relative = self._engine, self._engine.channel, None
        with channel.sync_errors():
            root = as_folder(folder)
            if step is not None:
                require_integer("step", step, least=0)
            # Rank 0 chooses, so that all load the same checkpoint even if another job adds one.
            if channel.rank == 0 and (path := find_checkpoint(root, step)):
                relative = str(path.relative_to(root))
        if (relative := channel.broadcast(relative)) is None:
            return None
        with ExitStack() as stack, outside_modes():
            with channel.sync_errors():
                checkpoint = stack.enter_context(open_checkpoint(root / relative, step))
                plan = _LoadPlan(checkpoint, engine, options)
                if options.strict:
                    plan.match.require_complete()
                with checkpoint.files.parsing(""):
                    plan.verify()
            channel.require_same(plan.describe(), "checkpoints", "Call load() alike on every rank.")
            with plan.rollback_on_error(), channel.sync_errors():
                plan.load_user_objects()
            was_partial, self.is_partially_updated = self.is_partially_updated, True
            engine.model.drop_gradients()
            with channel.sync_errors():
                try:
                    plan.copy()
                except Exception as error:
                    cause = error if isinstance(error, CheckpointError) else describe_error(error)
                    raise CheckpointError(
                        f"{cause}\nThat was after the checks, so the engine has only a part of "
                        "the checkpoint, and cannot train until a load succeeds."
                    ) from error
            for method, _ in plan.methods:
                method.finish_restore()
            self.is_partially_updated = was_partial and weights_only
        self._changes = [] if weights_only else _find_changes(checkpoint, engine)
        for message in plan.messages if channel.rank == 0 else ():
            log.warning(message)
        return Loaded(
            step=checkpoint.step,
            extra=plan.extra,
            missing=plan.match.missing,
            unexpected=plan.match.unexpected,
            path=checkpoint.files.folder,
        )

    def warn_of_changes(self) -> None:
        if self._changes and self._engine.channel.rank == 0:
            is_reordered = any(change.startswith(SEED) for change in self._changes)
            warnings.warn(
                f"Since the checkpoint was saved, {', and '.join(self._changes)}. So the results "
                "will not be bit-identical to those of an uninterrupted run"
                f"{', and the samples come in another order' * is_reordered}.",
                stacklevel=script_level(),
            )


class _LoadPlan:
    """Everything that one rank will load."""

    def __init__(self, checkpoint: Checkpoint, engine: EngineState, options: LoadOptions) -> None:
        weights_only, self._follows_script = options.weights_only, options.follows_script
        checkpoint = replace(checkpoint, model=checkpoint.model | checkpoint.outside)
        if engine.shards.diloco:
            by_worker = [checkpoint.optimizer_state, *checkpoint.worker_states]
            checkpoint.optimizer_state = by_worker[engine.mesh.workers.rank % len(by_worker)]
        self._checkpoint, self._engine, self._weights_only = checkpoint, engine, weights_only
        self.messages: list[str] = []
        steps = checkpoint.schedule_steps
        self._schedule_steps = checkpoint.step if steps is None else steps
        self.match = ModelMatch(checkpoint, engine, options)
        with checkpoint.files.parsing(""):
            checkpoint.check_files(engine.channel.rank, engine.channel.size)
            self._optimizers = None if weights_only else OptimizerMatch(self.match, engine, options)
        methods = [] if weights_only else engine.shards.methods
        self.methods = [(method, MethodMatch(method.name, self.match)) for method in methods]
        states = self._optimizers.states if self._optimizers else []
        self._schedulers = self._optimizers.schedulers if self._optimizers else []
        as_stored = [partial(_as_stored, spec) for spec in engine.model.specs]
        self._weights = {
            index: as_stored[index](weight)
            for index, weight in self.match.weights.items()
            if not engine.model.specs[index].is_absent
        }
        self._states: list[tuple[OptimizerWrapper, int, State]] = []
        for wrapper, index, state in (each for each in states if engine.shards.has_state(each[1])):
            if isinstance(wrapper, FusedWrapper):
                state = map_stored(state, as_stored[index])
            elif index not in engine.shards.owners:
                state = map_stored(
                    state, partial(local_slice, slicing=engine.model.specs[index].slicing)
                )
            self._states.append((wrapper, index, state))

    def describe(self) -> dict[str, str]:
        checkpoint = self._checkpoint
        return {
            "the checkpoint": f"of step {checkpoint.step}, by {checkpoint.origin}",
            "weights_only": str(self._weights_only),
            "what is missing": describe_names(self.match.missing, most=10) or "nothing",
        }

    def verify(self) -> None:
        """Reads the small values into memory, and verifies the checksums of the large tensors."""
        checkpoint, placement = self._checkpoint, self._engine.model.placement
        with checkpoint.files.deferred_checks():
            for index, weight in self._weights.items():
                weight.verify(placement.stored_spans[index])
            for wrapper, index, state in self._states:
                span = placement.updated_spans[index] if isinstance(wrapper, FusedWrapper) else None
                for array in find_stored(state):
                    array.verify(span)
            for _, arrays in self.methods:
                arrays.verify(self._engine.channel.rank, self._engine.channel.size)
        for index in self._weights:
            self._check_tie(index, placement.owned_spans[index])
        self.extra, self._others = read_all(checkpoint.extra), read_all(self.match.others)
        self._other_buffers = read_all(checkpoint.other_buffers)
        if self._optimizers:
            self._shared = [
                (wrapper, read_all(saved.shared), read_all(saved.own))
                for wrapper, saved in self._optimizers.shared
            ]
            self._generators = self._choose_generators()
            self._position = read_position(checkpoint.position) if checkpoint.position else None
            self._loss_scale = copy.copy(self._engine.loss_scale)
            if scale := checkpoint.loss_scale:
                counts = (as_count(scale.get(name, 0)) for name in ("good_steps", "overflows"))
                self._loss_scale.restore(float(scale["value"]), *counts)

    @contextmanager
    def rollback_on_error(self) -> Iterator[None]:
        """Restores the schedulers and the modules' extra state if any rank rejects the new one."""
        before = [(s, copy.deepcopy(without_code(s.state_dict()))) for s, _ in self._schedulers]
        own = self._engine.other_state()
        extra_state = copy.deepcopy({name: own[name] for name in self._extra_state_names()})
        try:
            yield
        except CheckpointError:
            self._load_state_dicts(before, extra_state)
            raise

    def load_user_objects(self) -> None:
        extra_state = {name: self._others[name] for name in self._extra_state_names()}
        try:
            self._load_state_dicts(self._schedulers, extra_state)
            if (optimizers := self._optimizers) and self._follows_script:
                found = optimizers.settings, optimizers.initial_states, self._schedule_steps
                self.messages = apply_script_changes(self._engine, *found)
        except Exception as error:
            raise CheckpointError(
                f"A scheduler or module refused its state from {self._checkpoint.files.folder}: "
                f"{describe_error(error)}"
            ) from error

    def copy(self) -> None:
        engine, weights, parameters = self._engine, self._weights, self._engine.model.parameters
        engine.model.placement.overwrite(
            weights,
            self.match.has_master,
            lambda index, span, out: weights[index].read_into(span, out),
        )
        own = engine.other_state()
        for name in self._others.keys() - self._extra_state_names():
            value, layout = self._others[name], own[name].layout
            own[name].copy_(value if layout == torch.strided else value.to_sparse(layout=layout))
        engine.model.restore_buffers(self._other_buffers)
        if not self._optimizers:
            for method in engine.shards.methods:
                method.drop_pending()
            return
        for wrapper, shared, entries in self._shared:
            wrapper.load_extra_state(entries)
            wrapper.replace_shared_state(shared)
            states = {index: state for owner, index, state in self._states if owner is wrapper}
            if isinstance(wrapper, FusedWrapper):
                wrapper.replace_state({parameters[index]: states[index] for index in states})
                continue
            for index, state in states.items():
                wrapper.replace_state({parameters[index]: self._read_unsharded_state(index, state)})
        for method, arrays in self.methods:
            method.restore(arrays)
        for group, settings, _ in self._optimizers.settings:
            group.update(settings)
        engine.optimizers.schedule_steps = self._schedule_steps
        vars(engine.loss_scale).update(vars(self._loss_scale))
        if self._generators:
            seeds.set_generator_states(self._generators)
        if self._position:
            engine.position.restore(self._position)

    def _extra_state_names(self) -> list[str]:
        """The state dict's entries that are not buffers, such as those of `get_extra_state`."""
        own, buffers = self._engine.other_state(), self._engine.buffer_ids()
        return [name for name in self._others if id(own[name]) not in buffers]

    def _load_state_dicts(self, schedulers: list[tuple[Any, State]], extra_state: State) -> None:
        for scheduler, state in schedulers:
            scheduler.load_state_dict(state)
        if extra_state:
            self._engine.model.module.load_state_dict(extra_state, strict=False)

    def _check_tie(self, index: int, span: range) -> None:
        first, *others = self.match.saved_names[index]
        saved = self._checkpoint.model
        for other in (name for name in others if saved[name] is not saved[first]):
            for part in windows(span):
                pair = allocate(2 * len(part), saved[first].dtype).view(2, -1)
                saved[first].read_into(part, pair[0])
                saved[other].read_into(part, pair[1])
                if not bitwise_equal(*pair):
                    raise CheckpointError(
                        f"{first!r} and {other!r} are one weight in the model, and differ in "
                        f"{self._checkpoint.files.folder}. Untie them, or choose one with "
                        f"rename={{{other!r}: None}}."
                    )

    def _read_unsharded_state(self, index: int, state: State) -> State:
        weight, model = self.match.weights[index], self._engine.model

        def place(stored: StoredTensor) -> Tensor:
            # State that had its master weight's dtype gets the master weight's new dtype.
            follows = stored.dtype == master_dtype(weight.dtype)
            dtype = master_dtype(model.specs[index].dtype) if follows else stored.dtype
            return stored.read().to(model.optimizer_device, dtype)

        # Torch keeps `step` on the CPU.
        return {k: read_all(v) if k == "step" else map_stored(v, place) for k, v in state.items()}

    def _choose_generators(self) -> State:
        """A new rank takes the states that all saved ranks shared, and fresh ones otherwise."""
        if not (saved := self._checkpoint.generators):
            return {}
        rank = self._engine.mesh.replica.ranks[0]  # A replica's ranks must draw the same numbers.
        if rank < len(saved):
            chosen = unpack_generators(read_all(saved[rank]))
        else:
            first, last = (unpack_generators(read_all(saved[at])) for at in (0, -1))
            with seeds.seeded(seeds.derive_seed(self._checkpoint.step, "new rank", rank)):
                fresh = seeds.read_generators()
            chosen = fresh | {k: v for k, v in first.items() if are_same(v, last.get(k))}
        with seeds.seeded(0):  # A dry run, so that a bad state fails before anything changes.
            seeds.write_generators(chosen)
        return chosen


def _as_stored(spec: ParameterSpec, stored: StoredTensor) -> StoredTensor:
    """With the elements of this rank's parameter, in the order of its memory."""
    return in_memory_order(stored, spec) if spec.is_permuted else local_slice(stored, spec.slicing)


def read_position(saved: State) -> PositionState:
    counts = dict(saved)
    source = counts.pop("source")
    split, first = counts.pop("split", None), counts.pop("first_call", None)
    place = PositionState(**{name: as_count(value) for name, value in counts.items()})  # type: ignore[arg-type]
    call = first and CallKey(
        list(first["location"]), str(first["source"]), str(first["fingerprint"])
    )
    return replace(place, source=str(source), split=split and str(split), first_call=call)


def _find_changes(checkpoint: Checkpoint, engine: EngineState) -> list[str]:
    if not engine.optimizers.wrappers:
        return []
    return [
        f"{name} has gone from {was} to {engine.conditions[name]}"
        for name, was in checkpoint.conditions.items()
        if engine.conditions.get(name, was) != was
    ]
