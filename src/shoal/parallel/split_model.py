"""A split model as the engine sees it: how it is cut, made whole, and given its gradient.

Each team trains its slice as if that were the model. So a parameter that an axis does not cut has a
copy in every team along that axis, and the copies' gradients are combined before each update.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from shoal import _native
from shoal._utils.tensors import have_same_bits, replace_data
from shoal.comm.control.channel import Channel
from shoal.comm.control.values import exact_sum
from shoal.config import Config
from shoal.errors import ConfigError, MismatchError, ShoalError
from shoal.hf.models import find_pretrained
from shoal.optim import kernels
from shoal.optim.rule import Rule, Shard
from shoal.parallel.experts import split_experts
from shoal.parallel.model_patch import Division, ModelPatch
from shoal.parallel.sequence import split_sequences
from shoal.parallel.slice_guard import Slices
from shoal.parallel.tensor import split_layers
from shoal.sharding.context import EngineContext
from shoal.sharding.grads.capture import LossSharing
from shoal.sharding.layout.buckets import Spec
from shoal.sharding.layout.slices import Slicing
from shoal.sharding.params.edits import check_shapes, undone_edit
from shoal.sharding.params.initial_weights import Init, InitialWeights, share_buffers

MARK = "_shoal_split"  # The attribute by which a split model leads to its `SplitModel`.
_SAMPLE = 4096  # About how many elements of each input the ranks of a replica compare.
_AXES = ("tensor", "expert")
_ELEMENTWISE = {"ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Lion", "NAdam", "RAdam"}
_ELEMENTWISE |= {"RMSprop", "Rprop", "SGD"}
_DUMMY_ADVICE = (
    " A rank with fewer micro-batches stands in with the Hugging Face model's own output, so if "
    "your loss has another head, choose a batch size that gives every rank as many."
)


class SplitModel:
    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[nn.Parameter],
        specs: Sequence[Spec],
        rules: Sequence[Rule],
        config: Config,
        context: EngineContext,
        channel: Channel,
    ) -> None:
        """All ranks call it. It changes nothing yet."""
        self.mesh = mesh = context.mesh
        self.device_mesh = mesh.connect(context.device, channel)
        self._model, self._channel, self._device = model, channel, context.device
        self._whole_specs, self._rules, self._seed = specs, rules, config.seed
        self._parameters, self._patch = parameters, ModelPatch(model)
        self._ranks = {"tensor": mesh.tensor.rank, "expert": mesh.expert.rank}
        with channel.sync_errors():
            if mesh.tensor.size > 1:
                split_layers(self._patch, config.tp_plan, mesh.tensor)
            if mesh.sequence.size > 1:
                split_sequences(self._patch, mesh.sequence, mesh.tensor.size)
            self.expert_server = split_experts(self._patch, mesh)
            self._refuse_optimizers()
        pretrained = find_pretrained(model)
        self._slices = Slices(self._patch)
        self._is_taken_apart = False
        if mesh.replica.size > 1:
            self._patch.wrap(pretrained[1].base_model if pretrained else model, self._check_inputs)
        self._divisions = [self._patch.divisions.get(p, Division()) for p in self._parameters]
        self.specs = list(map(self._localise, self._whole_specs, self._divisions))

    @property
    def sharing(self) -> LossSharing:
        announce = self.expert_server.announce_backward if self.expert_server else None
        return LossSharing(
            self.mesh.data.size, self.mesh.sequence.size, announce, self._slices.check_loss
        )

    def cut(self, init: Init) -> "_SlicedWeights":
        """Leaves each rank its slices. All ranks call it."""
        whole = InitialWeights(
            self._model, self._whole_specs, init, self._seed, self._channel, None, self._parameters
        )
        share_buffers(self._model, self._device, self._channel)
        leads = self.mesh.shard.rank == 0
        for index, (parameter, spec) in enumerate(zip(self._parameters, self.specs, strict=True)):
            local = torch.empty(spec.shape, dtype=parameter.dtype, device="meta")
            if whole.is_from_rank_zero(index) and self._channel.shard_channel:
                values = torch.empty_like(
                    parameter, device="cpu", memory_format=torch.contiguous_format
                )
                if self._channel.rank == 0:
                    values.copy_(parameter.detach())
                self._send_to_leads(values)
                local = (
                    spec.slicing.take(values).clone(memory_format=torch.contiguous_format)
                    if leads
                    else local
                )
            elif not spec.is_split:
                continue
            for state in (rule.optimizer.state.get(parameter, {}) for rule in self._rules):
                for name, value in state.items():
                    if spec.is_split and getattr(value, "shape", None) == spec.full_shape:
                        state[name] = spec.slicing.take(value).clone()
            parameter.grad = None
            replace_data(parameter, local)
        self._patch.apply()
        vars(self._model)[MARK] = self
        return _SlicedWeights(whole, self.specs)

    def join(self, index: int, local: Tensor) -> Tensor:
        """The full tensor, on the CPU, from each rank's slice. All ranks call it."""
        division, spec = self._divisions[index], self.specs[index]
        local = local.detach().cpu()
        for name, (dimension, runs) in division.cuts.items():
            shape = (
                *local.shape[:dimension],
                spec.full_shape[dimension],
                *local.shape[dimension + 1 :],
            )
            slicings = [Slicing.whole(shape).cut(dimension, theirs) for theirs in runs]
            parts = [local.new_empty(slicing.shape) for slicing in slicings]
            axis = getattr(self.mesh, name)
            parts[axis.rank].copy_(local)
            local = local.new_empty(shape)
            for rank, (slicing, part) in enumerate(zip(slicings, parts, strict=True)):
                dist.broadcast(part, group=axis.group, group_src=rank)
                slicing.put(part, local)
        return local

    @contextmanager
    def gathered(self, writable: bool) -> Iterator[None]:
        """Makes the model an ordinary one for a while, once its slices are no longer sharded."""
        name = f"gathered(writable={writable})"
        parameters, channel = self._parameters, self._channel
        slices = {i: parameters[i].data for i, spec in enumerate(self.specs) if spec.is_split}
        members = list(map(id, self._model.parameters()))
        try:
            with channel.collective(name):
                for index, local in slices.items():
                    parameters[index].data = self.join(index, local).to(local.device)
            self._patch.revert()
            yield
            with channel.collective(f"the end of {name}"):
                with channel.sync_errors():
                    check_shapes(parameters, self._whole_specs)
                    if not writable and (edited := list(self._find_edited(slices))):
                        raise undone_edit(edited)
                if writable:
                    self._keep_edits(slices)
        finally:
            self._is_taken_apart |= members != list(map(id, self._model.parameters()))
            for index, local in slices.items():
                parameters[index].data = local
            self._patch.revert()
            self._patch.apply()

    def make_whole(self) -> None:
        """All ranks call it, once their slices are no longer sharded."""
        for index, (parameter, spec) in enumerate(zip(self._parameters, self.specs, strict=True)):
            if spec.is_split:
                replace_data(parameter, self.join(index, parameter).to(parameter.device))
        self._patch.revert()
        vars(self._model).pop(MARK, None)

    def combine(
        self, shards: Mapping[int, Shard], parts: Mapping[int, range], exact: bool
    ) -> float:
        """Makes the copies' gradients whole and equal, and returns the norm. All ranks call it."""
        common = [index for index in shards if self._copied_along(index)]
        for name in _AXES:
            axis = getattr(self.mesh, name)
            ours = [index for index in common if name in self._copied_along(index)]
            marks = axis.all_gather(hash(tuple(ours)))
            with self._channel.sync_errors():
                if any(mark != marks[0] for mark in marks):
                    raise MismatchError(
                        f"The ranks of one {name} group got gradients for different parameters. "
                        "They must take the same path through the model."
                        + _DUMMY_ADVICE
                        * (name == "expert")
                    )
            # Each tensor rank has all of the gradient, but a GPU need not give each the same bits.
            works = [
                dist.all_reduce(shards[index].gradient, group=axis.group, async_op=True)
                if name == "expert" or self._divisions[index].is_partial
                else dist.broadcast(
                    shards[index].gradient, group=axis.group, async_op=True, group_src=0
                )
                for index in ours
            ]
            for work in works:
                work.wait()
        squares = [
            each for index in shards for each in self._squares(index, shards[index], parts[index])
        ]
        if exact:  # With what rounding left over, the total does not depend on how ranks divide it.
            terms = torch.cat(squares).tolist() if squares else []
            sums = [
                total := exact_sum(terms),
                exact_sum([*terms, -total]) if math.isfinite(total) else 0,
            ]
        else:
            sums = [float(sum(each.sum() for each in squares))]
        return math.sqrt(
            exact_sum(each for theirs in self._channel.all_gather(sums) for each in theirs)
        )

    def check_replicas(self, terms: Sequence[Sequence[tuple[float, float]]]) -> None:
        """`terms` are each rank's weights and losses."""
        size = self.mesh.replica.size
        for rank, theirs in enumerate(terms):
            first = terms[rank - rank % size]
            pairs = zip(
                (x for term in theirs for x in term),
                (x for term in first for x in term),
                strict=False,
            )
            if len(theirs) != len(first) or any(abs(a - b) > 1e-4 * abs(b) for a, b in pairs):
                raise MismatchError(
                    f"Ranks {rank - rank % size} and {rank} hold parts of one model, and got "
                    "different losses or weights. They need the same samples and the same seed, "
                    "which engine.batches gives them. Your own loader must go by "
                    'engine.mesh["data"].'
                )

    def dummy_loss(self) -> Tensor:
        """Of one token."""
        pretrained = find_pretrained(self._model)
        assert pretrained
        model = self._model if hasattr(type(self._model), "get_base_model") else pretrained[1]
        length = self.mesh.sequence.size
        tokens = torch.zeros(1, length, dtype=torch.int64, device=self._device)
        output = model(input_ids=tokens, use_cache=False, return_dict=True)
        loss: Tensor = output.get("logits", output[0]).float().sum()
        return loss

    def _send_to_leads(self, values: Tensor) -> None:
        """From rank 0 to the first rank of each team."""
        for axis in (self.mesh.tensor, self.mesh.expert) if self.mesh.shard.rank == 0 else ():
            dist.broadcast(values, group=axis.group, group_src=0)

    def _find_edited(self, slices: Mapping[int, Tensor]) -> Iterator[str]:
        for index, local in slices.items():
            spec = self.specs[index]
            if not have_same_bits(spec.slicing.take(self._parameters[index].data), local):
                yield spec.name

    def _keep_edits(self, slices: Mapping[int, Tensor]) -> None:
        """Each team keeps its first rank's edits, so those get rank 0's."""
        for index, spec in enumerate(self.specs) if self.mesh.shard.rank == 0 else ():
            parameter = self._parameters[index]
            values = torch.empty(spec.full_shape, dtype=spec.precise_dtype, device="cpu")
            values.copy_(parameter.data)
            self._send_to_leads(values)
            slices.get(index, parameter.data).copy_(spec.slicing.take(values))

    def _squares(self, index: int, shard: Shard, part: range) -> Iterator[Tensor]:
        if self.specs[index].is_first_copy and part:
            values = shard.gradient[part.start - shard.start :][: len(part)]
            squares = values.new_empty(-(-len(part) // _native.BLOCK), dtype=torch.float64)
            kernels.square_blocks(values, squares)
            yield squares

    def _copied_along(self, index: int) -> list[str]:
        cuts = self._divisions[index].cuts
        return [name for name in _AXES if getattr(self.mesh, name).size > 1 and name not in cuts]

    def _localise(self, spec: Spec, division: Division) -> Spec:
        slicing = division.slicing(spec.shape, **self._ranks)
        is_first = not any(self._ranks[name] for name in _AXES if name not in division.cuts)
        return replace(
            spec,
            shape=slicing.shape,
            slicing=slicing,
            axes=tuple(sorted(division.cuts)),
            is_first_copy=is_first,
        )

    def _refuse_optimizers(self) -> None:
        for rule in self._rules if self._channel.shard_channel else ():
            if rule.kind not in _ELEMENTWISE:
                raise ConfigError(
                    f"{rule.kind} may look at whole matrices, and no rank of a split model has "
                    "those. Use Adam, SGD or another that treats each element alone."
                )

    def _check_inputs(self, forward: Callable[..., Any], *args: Any, **named: Any) -> Any:
        if self._is_taken_apart:
            raise ShoalError(
                "The model's layers were changed inside gathered(), so it cannot run split any "
                "more. Call engine.close() on all ranks to make it whole."
            )
        config = getattr(self._model, "config", None)
        wants_heads = named.get("output_attentions", getattr(config, "output_attentions", False))
        if wants_heads and self.mesh.tensor.size > 1:
            raise ShoalError(
                "output_attentions would give only this rank's heads. Make this call inside "
                "`with engine.gathered():`."
            )
        digest = xxhash.xxh3_64()
        for value in (*args, *named.values()):
            # What has a gradient was computed, and so may differ by rounding.
            if isinstance(value, Tensor) and value.ndim and not value.requires_grad:
                sample = value.flatten()[:: value.numel() // _SAMPLE | 1]
                digest.update(sample.cpu().double().contiguous().numpy().tobytes())
        marks = self.mesh.replica.all_gather(digest.intdigest())
        if any(mark != marks[0] for mark in marks):
            raise MismatchError(
                "The ranks that hold parts of one model were given different inputs. Use "
                'engine.batches and engine.generate, or deal out data by engine.mesh["data"].'
            )
        return forward(*args, **named)


class _SlicedWeights:
    """The first weights of a team. What rank 0 had, its first rank now has."""

    def __init__(self, whole: InitialWeights, specs: Sequence[Spec]) -> None:
        self._whole, self._specs = whole, specs

    def is_from_rank_zero(self, index: int) -> bool:
        return self._whole.is_from_rank_zero(index)

    def read(self, index: int, span: range) -> Tensor:
        spec = self._specs[index]
        if self.is_from_rank_zero(index) or not spec.is_split:
            return self._whole.read(index, span)
        full = self._whole.read(index, range(math.prod(spec.full_shape))).view(spec.full_shape)
        return spec.slicing.take(full).reshape(-1)[span.start : span.stop]
