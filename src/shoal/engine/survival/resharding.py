"""An engine that can be taken apart, and sharded anew from the holdings of other ranks."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from shoal._utils.tensors import replace_data
from shoal.checkpoint.engine_state import EngineState
from shoal.checkpoint.format.commit import StagingDirectory
from shoal.checkpoint.save.holding import Holding
from shoal.comm.control.channel import Channel
from shoal.comm.control.group import ControlGroup
from shoal.engine.engine import Engine
from shoal.engine.final_gradient import FinalGradient
from shoal.engine.model_setup import Handover, ModelSetup, set_up_model
from shoal.engine.survival import transfer
from shoal.engine.survival.destination import Destination
from shoal.engine.survival.loops import Loops
from shoal.engine.survival.mirrors import Mirrors
from shoal.engine.survival.reconfiguration import CALL, Obstacle
from shoal.engine.survival.redundancy import Redundancy
from shoal.engine.survival.run_state import read_run_state, write_run_state
from shoal.engine.survival.shared_state import SharedState, can_share_state
from shoal.engine.survival.survivor import Survivor
from shoal.engine.survival.transfer import Offer, Reader
from shoal.errors import ShoalError
from shoal.job import job
from shoal.optim.fused import FusedWrapper
from shoal.optim.optimizers import Optimizers
from shoal.sharding.context import EngineContext, make_context
from shoal.sharding.layout.buckets import Role
from shoal.sharding.optimizer_shards import OptimizerShards
from shoal.sharding.params.meta_tensors import set_buffer
from shoal.sharding.params.resharded import Resharded, placeholder


@dataclass
class Remains:
    """What a rank keeps of an engine that it has taken apart, until all have made it anew."""

    state: EngineState
    run: dict[str, Any]
    redundancy: Redundancy
    factor: float  # By which the script has scaled the committed gradient.
    staging: StagingDirectory | None  # Of a save in the background.
    holdings: list[Holding] = field(default_factory=list)
    generations: list[int] = field(default_factory=list)  # The view in which each was sharded.

    def add(self, generation: int, holdings: Sequence[Holding]) -> None:
        self.holdings += holdings
        self.generations += [generation] * len(holdings)


class ReshardingEngine(Engine):
    _is_joining = False
    _ranks_per_copy: int  # Under hybrid sharding.
    _redundancy: Redundancy

    def _prepare(self, model: nn.Module, optimizer: Any, scheduler: Any) -> Optimizers:
        self._survivor, self._loops = job.state(Survivor), job.state(Loops)
        self._module, self._given = model, (optimizer, scheduler, self._config.optimizer_state)
        self._remains: Remains | None = None
        self._destination = Destination()
        self._buffers: dict[str, Tensor] = {}  # As they were before the step's micro-batches.
        self._is_committed = self._is_whole = False
        self._watching = ExitStack()  # It ends with these shards.
        return Optimizers(*self._given)

    def _assemble(
        self,
        context: EngineContext,
        optimizers: Optimizers,
        setup: ModelSetup,
        shards: OptimizerShards,
    ) -> None:
        super()._assemble(context, optimizers, setup, shards)
        self._context, self._setup = context, setup
        self._specs, self._own_parameters = setup.specs, list(self._model.parameters)
        self._generation = cast(Any, self._survivor.membership.view).number
        vars(self).pop("mesh", None)

    def _keep_buffers(self) -> None:
        if not self._is_committed:
            known, named = self._model.buffers_at_last_step(), self._module.named_buffers()
            self._buffers = {name: each.clone() for name, each in named if id(each) in known}

    def _undo_commit(self) -> None:
        """Gives the buffers the values that they had before the step's micro-batches."""
        for name, old in self._buffers.items():
            if (new := self._module.get_buffer(name)).shape == old.shape and not new.is_sparse:
                new.detach().copy_(old)
            else:
                set_buffer(self._module, name, old.clone())
        if self._is_whole and self._buffers:
            self._model.restore_buffers({})

    def _refresh(self) -> None:
        self._redundancy.refresh()
        if self._is_committed and (final := self._reduction.gradients.final):
            self._redundancy.commit(final)

    def _has_unknown_update(self) -> bool:
        return self._is_whole and self._redundancy.has_unknown_update()

    def _finish_update(self) -> None:
        if self._remains:
            self._remains.redundancy.finish_update()

    def _describe_holdings(self) -> list[dict[str, Any]]:
        pairs = (
            zip(self._remains.holdings, self._remains.generations, strict=True)
            if self._remains
            else ()
        )
        return [transfer.describe(holding) | {"generation": number} for holding, number in pairs]

    def _take_apart(self) -> Obstacle | None:
        """Leaves the model without weights. It needs no other rank."""
        obstacle = self._keep_remains() if self._is_whole else None
        self._is_whole = False
        if (release := vars(self).get("_release")) and release.alive:
            self._watching.close()
            self._model.placement.abandon()
            self._calls.is_closed = True
            if self._parallel:
                self._parallel.revert()
            release()
        for parameter, spec in zip(self._own_parameters, self._specs, strict=True):
            kind = type(parameter)
            parameter.__class__ = kind._ordinary if issubclass(kind, Resharded) else kind
            parameter.grad = None
            device = torch.device("cpu") if parameter.is_meta else parameter.device
            replace_data(parameter, placeholder(spec.shape, spec.dtype, device))
        if setup := vars(self).pop("_setup", None):
            setup.quantizer.unmark_layers()
        return obstacle

    def _keep_remains(self) -> Obstacle | None:
        gradients, edits = self._reduction.gradients, self._reduction.edits
        final = gradients.final if self._is_committed else None
        factor = gradients.common_factor(gradients.changes()) if final else 1.0
        obstacle = None
        if self._redundancy.is_stale or self._has_edits() or edits.averages.describe():
            obstacle = Obstacle("the script has changed what the lost rank had a part of", False)
        elif factor is None:
            obstacle = Obstacle("the script has edited the gradient", not self._loops.has_stepped)
        progress = self._redundancy.progress
        finished = progress.read() if progress and not final and self._loops.may_resume else None
        if not final:
            self._undo_commit()
        self._model.gradients.has_loss = False
        state = replace(self._state, optimizers=copy.copy(self._optimizers))
        _ = state.names, state.quantized  # These are cached while the model is as it was.
        if not self._remains:
            run = read_run_state(state, self.step_count, final) | {
                "copy": self._ranks_per_copy,
                "destination": asdict(self._destination),
            }
            staging = self._saver.abandon()
            self._remains = Remains(state, run, self._redundancy, factor or 1.0, staging)
        self._remains.run["finished"] = finished  # Other ranks may have added to the latest sums.
        self._remains.add(self._generation, self._redundancy.list_holdings(final))
        return obstacle

    def _has_edits(self) -> bool:
        edits = self._reduction.edits
        try:
            return not self._model.partial_update and bool(
                edits.start_finding()() or edits.describe()
            )
        except ShoalError:
            return True

    def _rebuild(self, control: ControlGroup, offers: Sequence[Offer]) -> None:
        """All ranks call it."""
        channel, remains = Channel(control, self._config.timeout), self._remains
        own = remains.holdings if remains else []
        with channel.collective(CALL):
            run = transfer.unpack(
                channel.broadcast(channel.rank == 0 and remains and transfer.pack(remains.run))
            )
            self._ranks_per_copy, final = run["copy"], run["final"]
            vars(self._destination).update(run["destination"])
            context, optimizers = self._make_context(channel, offers, bool(final))
            find_reader = partial(Reader, channel, own, offers)
            with transfer.serving(channel, own):
                setup = set_up_model(
                    self._module, context, Handover(self._specs, self._own_parameters, find_reader)
                )
                shards = OptimizerShards(optimizers, setup.sharded, context)
                self._assemble(context, optimizers, setup, shards)
                self._redundancy, self._stepper.count = self._choose_redundancy(), run["steps"]
                self._read_shards(reader := find_reader(self._model.specs))
                write_run_state(self._state, run, self._is_joining)
                if final:
                    fill = partial(_read_gradient, reader)
                    self._reduction.restore(FinalGradient({}, **final), fill)
                    self._reduction.gradients.note_factor(remains.factor if remains else 1.0)
            self._refresh()
            if run["finished"] and context.inherited is not None and self._redundancy.progress:
                first, counts = run["finished"]
                self._redundancy.progress.resume(first, counts, self._reduction.losses)
        self._is_whole = True

    def _make_context(
        self, channel: Channel, offers: Sequence[Offer], has_gradient: bool
    ) -> tuple[EngineContext, Optimizers]:
        copies, rest = divmod(channel.size, self._ranks_per_copy)
        config = replace(self._config, replicas=1 if rest or self._config.replicas == 1 else copies)
        with channel.sync_errors():
            optimizers = Optimizers(*self._given)
            context = make_context(config, channel, optimizers.wrappers)
        held = [
            self._remains.holdings[o.position]
            for o in offers
            if self._remains and o.holder == channel.rank
        ]
        segments = dict(held[0].segments) if held else {}
        if channel.broadcast(bool(segments)) and can_share_state(context):
            if has_gradient:  # The new sums begin with zeros.
                segments.pop("sums", None)
            context = replace(context, inherited=segments)
        return context, optimizers

    def _read_shards(self, reader: Reader) -> None:
        model, shards = self._model, self._state.shards
        frozen = (index for index, spec in enumerate(model.specs) if spec.role is Role.FROZEN)
        mastered = [index for index in frozen if reader.dtype(index) != model.specs[index].dtype]
        model.placement.overwrite(
            mastered, mastered, lambda i, *rest: reader.read_into(i, transfer.WEIGHTS, *rest)
        )
        for wrapper in self._optimizers.wrappers:
            ours = (
                i
                for i, holder in shards.holders.items()
                if holder is wrapper and shards.has_state(i)
            )
            states = {
                model.parameters[i]: reader.read_state(i, model.optimizer_device) for i in ours
            }
            if self._context.inherited is not None and isinstance(wrapper, FusedWrapper):
                wrapper.resume_shared_state(states)
            else:
                wrapper.replace_state(states)

    def _choose_redundancy(self) -> Redundancy:
        context, kind = self._context, Redundancy
        if can_share_state(context):
            kind = SharedState
        elif self.world_size > 1 and not (context.is_shared and context.mesh.replicate.size > 1):
            kind = Mirrors
        redundancy = kind(self._state, context)
        self._stepper.before_update, self._is_whole = (
            redundancy.before_update,
            not self._remains and not self._is_joining,
        )
        return redundancy


def _read_gradient(reader: Reader, index: int, span: range, out: Tensor) -> None:
    reader.read_into(index, transfer.GRADIENT, span, out)
