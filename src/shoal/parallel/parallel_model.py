"""`ParallelModel`: slices a model's weights, gathers them again, and synchronises gradients.

Each shard group trains its slice as if that were the model. So a parameter that tensor
parallelism does not slice is replicated along that axis, and the copies' gradients are synchronised
before each update. The placements share out the work on those that expert parallelism replicates.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal._utils.tensors import bitwise_equal, replace_data
from shoal.errors import MismatchError, ShoalError
from shoal.hf.models import find_pretrained
from shoal.optim.wrapper import Needs, Shard
from shoal.parallel.chunks.blocks import find_chunking
from shoal.parallel.expert_list import parallelise_expert_lists
from shoal.parallel.experts import ExpertServer, parallelise_experts
from shoal.parallel.input_check import require_same_inputs
from shoal.parallel.model_patch import ModelPatch, SliceSpec
from shoal.parallel.origins import Origin, Origins
from shoal.parallel.pipeline.pipeline import Pipeline
from shoal.parallel.sequence import split_sequences
from shoal.parallel.slice_guard import SliceGuard
from shoal.parallel.tensor import parallelise_layers
from shoal.sharding.context import EngineContext
from shoal.sharding.grads.capture import LossSharing
from shoal.sharding.layout.blocks import ABSENT_UNIT
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.layout.slices import Slicing
from shoal.sharding.params.edits import check_shapes, sliced_edit_error
from shoal.sharding.params.initial_weights import Init, InitialWeights, broadcast_buffers
from shoal.sharding.params.resharded import placeholder

MODEL_ATTRIBUTE = "_shoal_parallel"  # The attribute of a model that holds its `ParallelModel`.


class ParallelModel:
    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[nn.Parameter],
        specs: Sequence[ParameterSpec],
        context: EngineContext,
    ) -> None:
        """All ranks call it. It changes nothing yet."""
        self.mesh = mesh = context.mesh
        channel, config, wrappers = context.channel, context.config, context.wrappers
        self.device_mesh = mesh.connect(context.device, channel)
        self._model, self._channel, self._device = model, channel, context.device
        self._full_specs, self._wrappers, self._seed = specs, wrappers, config.seed
        self._parameters, is_pipelined = parameters, mesh.pipeline.size > 1
        self._patch = ModelPatch(model, wrappers, is_pipelined)
        self._origins = Origins(self._patch, mesh, channel)
        with channel.sync_errors():
            if mesh.tensor.size > 1:
                parallelise_layers(self._patch, config.tp_plan, mesh.tensor)
            if mesh.sequence.size > 1 or config.sequence_chunk:
                split_sequences(
                    self._patch, mesh.sequence, mesh.tensor.size, find_chunking(context)
                )
            lockstep = parallelise_expert_lists(self._patch, mesh)
            self.expert_server = lockstep or parallelise_experts(self._patch, mesh, context.device)
            self.pipeline = Pipeline(self._patch, context) if is_pipelined else None
        if self.pipeline:
            self.pipeline.connect()
        pretrained = find_pretrained(model)
        self.guard = SliceGuard(self._patch)
        check_loss = self.guard.check_loss
        self._was_restructured = False
        if mesh.replica_stage.size > 1:
            self._patch.wrap(
                _called_base(pretrained[1]) if pretrained else model, self._check_inputs
            )
        self._slice_specs = [self._patch.slice_specs.get(p, SliceSpec()) for p in self._parameters]
        self.specs = list(map(self._local_spec, self._full_specs, self._slice_specs))
        announce = self.expert_server.announce_backward if self.expert_server else None
        self.loss_sharing = LossSharing(mesh.data.size, mesh.sequence.size, announce, check_loss)

    def slice_weights(self, init: Init) -> InitialWeights:
        """Replaces parameters by this rank's slices, and applies the patch. All ranks call it."""
        is_first = self.mesh.shard.rank == 0
        sizes = (
            math.prod(spec.full_shape) * (is_first and not spec.is_absent) for spec in self.specs
        )
        parts = dict(enumerate(map(range, sizes))) if self.pipeline else None
        origins = self._origins.find() if init is None else {}
        weights = InitialWeights(
            self._model,
            self._parameters,
            self.specs,
            init,
            self._seed,
            self._channel,
            parts,
            origins,
        )
        if origins:
            self._origins.fetch_buffers()
        broadcast_buffers(self._model, self._device, self._channel)
        for index, (parameter, spec) in enumerate(zip(self._parameters, self.specs, strict=True)):
            local = torch.empty(spec.shape, dtype=parameter.dtype, device="meta")
            values = weights.take_built(index)
            if values is None and weights.is_from_rank_zero(index) and self._channel.shard_channel:
                origin = origins.get(parameter, {})
                values = self._send_to_shard_groups(index, parameter.dtype, origin)
            if values is not None:
                if is_first:
                    values = spec.slicing.take(values.view(spec.full_shape if spec.size else -1))
                    local = values.clone(memory_format=torch.contiguous_format)
            elif not spec.is_sliced:
                continue
            elementwise = (each.optimizer for each in self._wrappers if each.needs.is_elementwise)
            for state in (optimizer.state.get(parameter, {}) for optimizer in elementwise):
                for name, value in state.items():
                    if spec.is_sliced and getattr(value, "shape", None) == spec.full_shape:
                        state[name] = spec.slicing.take(value).clone()
            parameter.grad = None
            replace_data(parameter, local)
        self._apply()
        return weights  # A shard group's first rank now holds its slices of those from rank 0.

    def slice_placeholders(self) -> None:
        """Like `slice_weights`, for a model whose slices will come from other ranks."""
        for parameter, spec in zip(self._parameters, self.specs, strict=True):
            replace_data(parameter, placeholder(spec.shape, parameter.dtype, parameter.device))
        self._apply()

    def revert(self) -> None:
        """Undoes the patch, and leaves the parameters as they are."""
        self._patch.revert()
        vars(self._model).pop(MODEL_ATTRIBUTE, None)

    def gather_full(self, index: int, local: Tensor) -> Tensor:
        """The full tensor, on the CPU, from each rank's slice. All ranks call it."""
        slice_spec, spec = self._slice_specs[index], self.specs[index]
        local = local.detach().cpu()
        for name, (dim, ranges) in slice_spec.by_axis.items() if not spec.is_absent else ():
            shape = (*local.shape[:dim], spec.full_shape[dim], *local.shape[dim + 1 :])
            slicings = [Slicing.whole(shape).narrow(dim, theirs) for theirs in ranges]
            parts = [local.new_empty(slicing.shape) for slicing in slicings]
            axis = getattr(self.mesh, name)
            parts[axis.rank].copy_(local)
            local = local.new_empty(shape)
            for rank, (slicing, part) in enumerate(zip(slicings, parts, strict=True)):
                dist.broadcast(part, group=axis.group, group_src=rank)
                slicing.put(part, local)
        if slice_spec.holders:
            local = local.new_empty(spec.full_shape) if spec.is_absent else local.clone()
        for name, holders in slice_spec.holders.items():
            dist.broadcast(local, group=getattr(self.mesh, name).group, group_src=holders[0])
        return local

    @contextmanager
    def gathered(self, writable: bool) -> Iterator[None]:
        """Shows the full, unpatched model during the block. The slices must be unsharded first."""
        name = f"gathered(writable={writable})"
        parameters, channel = self._parameters, self._channel
        slices = {i: parameters[i].data for i, spec in enumerate(self.specs) if spec.is_sliced}
        parameter_ids = list(map(id, self._model.parameters()))
        try:
            with channel.collective(name):
                for index, local in slices.items():
                    parameters[index].data = self.gather_full(index, local).to(local.device)
            self._patch.revert()
            yield
            with channel.collective(f"the end of {name}"):
                with channel.sync_errors():
                    check_shapes(parameters, self._full_specs)
                    if not writable:
                        self._refuse_edits(slices)
                if writable:
                    self._keep_edits(slices)
        finally:
            self._was_restructured |= parameter_ids != list(map(id, self._model.parameters()))
            for index, local in slices.items():
                parameters[index].data = local
            self._patch.revert()
            self._patch.apply()

    def restore_full_model(self) -> None:
        """Undoes `slice_weights`. All ranks call it, once their slices are unsharded."""
        for index, (parameter, spec) in enumerate(zip(self._parameters, self.specs, strict=True)):
            if spec.is_sliced:
                replace_data(parameter, self.gather_full(index, parameter).to(parameter.device))
        self.revert()

    def sync_gradients(self, shards: Mapping[int, Shard]) -> MismatchError | None:
        """Gives all copies of a parameter in a replica the same, full gradient.

        All ranks call it. It returns the error if they have gradients for different parameters.
        """
        if self.pipeline:
            self.pipeline.sum_tied({self._parameters[i]: shard for i, shard in shards.items()})
        axis = self.mesh.tensor
        if axis.size == 1:
            return None
        replicated = [i for i in shards if "tensor" not in self._slice_specs[i].by_axis]
        if len(set(axis.all_gather(hash(tuple(replicated)), width=32))) > 1:
            return MismatchError(
                "The ranks of one tensor group got gradients for different parameters. They must "
                "take the same path through the model."
            )
        works = []
        for index in replicated:
            gradient, group = shards[index].gradient, axis.group
            if self._slice_specs[index].has_partial_grad:
                works.append(dist.all_reduce(gradient, group=group, async_op=True))
            else:  # Each rank has the full gradient, but GPUs may round it differently.
                works.append(dist.broadcast(gradient, group=group, async_op=True, group_src=0))
        for work in works:
            work.wait()
        return None

    def check_replicas(self, terms: Sequence[Sequence[tuple[float, float]]]) -> None:
        """Raises unless a replica's ranks agree in `terms`, their (weight, loss) pairs."""
        for first, rank in ((ranks[0], each) for ranks in self.mesh.replicas for each in ranks):
            pairs = zip(chain(*terms[rank]), chain(*terms[first]), strict=False)
            differ = any(abs(a - b) > 1e-4 * abs(b) for a, b in pairs)
            if differ or len(terms[rank]) != len(terms[first]):
                raise MismatchError(
                    f"Ranks {first} and {rank} hold parts of one model, and got "
                    "different losses or weights. They need the same samples and the same seed, "
                    "which engine.batches gives them. Your own loader must shard by "
                    'engine.mesh["data"].'
                )

    def in_lockstep(self) -> AbstractContextManager[None]:
        """In the block, all ranks run the same passes, so experts need no announcements."""
        server = self.expert_server
        return server.unannounced() if isinstance(server, ExpertServer) else nullcontext()

    def _apply(self) -> None:
        self._patch.apply()
        vars(self._model)[MODEL_ATTRIBUTE] = self

    def _send_to_shard_groups(self, index: int, dtype: torch.dtype, origin: Origin) -> Tensor:
        stages = self._slice_specs[index].holders.get("pipeline", [0])
        return self._origins.send(self._parameters[index], dtype, stages, origin)

    def _refuse_edits(self, slices: Mapping[int, Tensor]) -> None:
        edited = [
            self.specs[i].name
            for i, local in slices.items()
            if not bitwise_equal(self.specs[i].slicing.take(self._parameters[i].data), local)
        ]
        if edited:
            raise sliced_edit_error(edited)

    def _keep_edits(self, slices: Mapping[int, Tensor]) -> None:
        """Sends rank 0's edits to each shard group's first rank, whose edits the group keeps."""
        for index, spec in enumerate(self.specs) if self.mesh.shard.rank == 0 else ():
            parameter = self._parameters[index]
            values = self._send_to_shard_groups(index, spec.precise_dtype, {})
            slices.get(index, parameter.data).copy_(spec.slicing.take(values))

    def _local_spec(self, spec: ParameterSpec, slice_spec: SliceSpec) -> ParameterSpec:
        slicing = Slicing.whole(spec.shape)
        for name, (dim, ranges) in slice_spec.by_axis.items():
            slicing = slicing.narrow(dim, ranges[getattr(self.mesh, name).rank])
        axes = tuple(sorted(slice_spec.by_axis))
        first = "tensor" in axes or self.mesh.tensor.rank == 0
        needs_others = spec.needs is Needs.EVERYTHING or (axes and not spec.needs.is_elementwise)
        for name, holders in slice_spec.holders.items():
            rank = getattr(self.mesh, name).rank
            axes += (f"stages {holders}" if name == "pipeline" else name,)
            first &= rank == holders[0]
            if rank not in holders:
                slicing = Slicing.nothing(spec.shape)
                spec = replace(spec, unit=ABSENT_UNIT, ends=None)
        spec = replace(spec, shape=slicing.shape, slicing=slicing, axes=axes, is_first_copy=first)
        spec = replace(spec, memory_format=torch.contiguous_format) if axes else spec
        if needs_others and self._channel.shard_channel:  # See `sharding/redistribution.py`.
            return replace(spec, needs=Needs.WHOLE_SLICES if spec.is_permuted else Needs.ELEMENTS)
        return spec

    def _check_inputs(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._was_restructured:
            raise ShoalError(
                "The model's layers were changed inside gathered(), so it cannot run in parallel "
                "any more. Call engine.close() on all ranks to get the full model."
            )
        config = getattr(self._model, "config", None)
        wants_heads = kwargs.get("output_attentions", getattr(config, "output_attentions", False))
        if wants_heads and self.mesh.tensor.size > 1:
            raise ShoalError(
                "output_attentions would give only this rank's heads. Make this call inside "
                "`with engine.gathered():`."
            )
        require_same_inputs([*args, *kwargs.values()], self.mesh.replica_stage)
        return forward(*args, **kwargs)


def _called_base(pretrained: Any) -> Any:
    """The base model, or its decoder if that is all it has, as OPT's head calls that directly."""
    children = dict(pretrained.base_model.named_children())
    return children["decoder"] if children.keys() == {"decoder"} else pretrained.base_model
