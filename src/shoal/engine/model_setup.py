"""Sets up an engine's model: fuses its layers, slices it for model parallelism, and shards it."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, cast

from torch import nn

from shoal._utils.tensors import replace_data
from shoal.errors import ShoalError
from shoal.hf import quantized
from shoal.hf.fusion.fusion import Fusion, check_kernels
from shoal.kernels import self_check
from shoal.kernels.ops import DTYPES
from shoal.optim import flat_ops
from shoal.parallel.chunks.blocks import find_chunking
from shoal.parallel.model_patch import ModelPatch
from shoal.parallel.parallel_model import MODEL_ATTRIBUTE, ParallelModel
from shoal.parallel.sequence import split_sequences
from shoal.sharding import sharded_model
from shoal.sharding.context import EngineContext
from shoal.sharding.grads.capture import LossSharing
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.model_scan import name_parameters
from shoal.sharding.params.initial_weights import FindSource, Init, InitialWeights, WeightSource
from shoal.sharding.params.quantized_weights import Quantizer
from shoal.sharding.sharded_model import ShardedModel, any_in_engine, check_model


class ModelSetup(NamedTuple):
    fusion: Fusion
    chunks: ModelPatch  # Empty unless sequences are chunked without model parallelism.
    parallel: ParallelModel | None
    sharded: ShardedModel
    specs: list[ParameterSpec]  # Of the whole model, before it was sliced or quantised.
    quantizer: Quantizer

    def restore_forwards(self) -> None:
        self.chunks.revert()
        self.fusion.revert()


class Handover(NamedTuple):
    """A model that has been set up before, and whose weights the ranks' old shards have."""

    specs: list[ParameterSpec]
    parameters: list[nn.Parameter]
    find_source: Callable[[Sequence[ParameterSpec]], WeightSource]  # From this rank's specs.


def set_up_model(model: nn.Module, context: EngineContext, init: Init | Handover) -> ModelSetup:
    if isinstance(init, Handover):
        specs, parameters = init.specs, init.parameters
    else:
        specs = check_model(model, context)
        parameters = list(name_parameters(model, context.wrappers))
    fusion = Fusion(model)
    obstacle = _agree_on_obstacle(model, context, specs)
    _choose_step_kernels(context)
    with context.channel.sync_errors():
        quantizer = Quantizer(model, parameters, specs, context.config.quantize)
    with ExitStack() as undo:
        quantizer.mark_layers()
        undo.callback(quantizer.unmark_layers)
        undo.callback(fusion.revert)
        with context.channel.sync_errors():
            fusion.apply(context.device, obstacle)
            chunks = ModelPatch(model)
            if context.config.sequence_chunk and not context.mesh.is_model_parallel:
                split_sequences(chunks, context.mesh.sequence, 1, find_chunking(context))
        chunks.apply()
        undo.callback(chunks.revert)
        if isinstance(init, Handover):
            parallel, sharded = _shard_again(model, context, init, quantizer, undo)
        else:
            parallel, sharded = _slice_and_shard(model, parameters, context, specs, init, quantizer)
        undo.pop_all()
    return ModelSetup(fusion, chunks, parallel, sharded, specs, quantizer)


def _agree_on_obstacle(
    model: nn.Module, context: EngineContext, specs: list[ParameterSpec]
) -> str | None:
    """Why no rank fuses any layer, if that is so."""
    if context.config.kernels == "torch":
        return "kernels is set to 'torch'"
    if not (dtypes := {spec.dtype for spec in specs}.intersection(DTYPES)):
        return "it has no floats of 16 or 32 bits"
    if context.device.type == "cpu":
        return None
    faults = context.channel.all_gather(check_kernels(model, context.device, dtypes))
    if (fault := next(filter(None, faults), None)) and context.channel.rank == 0:
        warnings.warn(
            f"No layer is fused, as {fault}. Config(kernels='torch') skips this check.",
            stacklevel=1,
        )
    return fault


def _choose_step_kernels(context: EngineContext) -> None:
    device = context.device
    if device.type != "cuda" or context.config.kernels == "torch" or not context.wrappers:
        return
    faults = context.channel.all_gather(
        self_check.check_step(device) if self_check.is_recent_nvidia(device) else ""
    )
    if all(fault is None for fault in faults):
        flat_ops.use_gpu_kernels()
    elif (fault := next(filter(None, faults), None)) and context.channel.rank == 0:
        warnings.warn(
            f"The step runs in torch's slower kernels, as {fault}. Config(kernels='torch') skips "
            "this check.",
            stacklevel=1,
        )


def _slice_and_shard(
    model: nn.Module,
    parameters: list[nn.Parameter],
    context: EngineContext,
    specs: list[ParameterSpec],
    init: Init,
    quantizer: Quantizer,
) -> tuple[ParallelModel | None, ShardedModel]:
    def shard(specs: list[ParameterSpec], find: FindSource, sharing: LossSharing) -> ShardedModel:
        packed, find = quantizer.packed_specs(specs), quantizer.packing(find)
        return ShardedModel(model, parameters, context, packed, find, sharing)

    if not context.mesh.is_model_parallel:
        seed, channel = context.config.seed, context.channel
        weights = partial(InitialWeights, model, parameters, specs, init, seed, channel)
        return None, shard(specs, weights, LossSharing())
    parallel = ParallelModel(model, parameters, specs, context)
    slices = parallel.slice_weights(init)
    sharded = shard(parallel.specs, lambda _: slices, parallel.loss_sharing)
    _connect(parallel, sharded)
    return parallel, sharded


def _shard_again(
    model: nn.Module, context: EngineContext, old: Handover, quantizer: Quantizer, undo: ExitStack
) -> tuple[ParallelModel | None, ShardedModel]:
    parallel, specs, sharing = None, quantizer.packed_specs(old.specs), LossSharing()
    if context.mesh.is_model_parallel:
        parallel = ParallelModel(model, old.parameters, old.specs, context)
        parallel.slice_placeholders()
        undo.callback(parallel.revert)
        specs, sharing = parallel.specs, parallel.loss_sharing
    source = old.find_source(specs)
    sharded = ShardedModel(model, old.parameters, context, specs, lambda _: source, sharing)
    if parallel:
        _connect(parallel, sharded)
    return parallel, sharded


def _connect(parallel: ParallelModel, sharded: ShardedModel) -> None:
    indices = {id(parameter): index for index, parameter in enumerate(sharded.parameters)}
    parallel.guard.read_full = lambda identity: sharded.read_weight(indices[identity])
    if parallel.pipeline:
        parallel.pipeline.inference.attach(sharded)


def dequantize(model: nn.Module) -> None:
    """Gives the layers that `Config.quantize` has quantised ordinary weights again.

    They have the values that the layers computed with, so PEFT can then merge an adapter.

    Args:
        model: One whose engine has been closed.
    """
    if any_in_engine(model.parameters()):
        raise ShoalError("This model belongs to an Engine. Call its close() first.")
    restore_model(model)
    for layer in model.modules():
        if isinstance(layer, quantized.QuantizedLayer):
            weight = layer.quantization.unpack(layer.weight.detach())
            quantized.mark_dense(layer)
            replace_data(cast(nn.Parameter, layer.weight), weight)


def restore_model(model: nn.Module) -> None:
    """Restores the full weights of a model whose engine was dropped. All ranks call it."""
    sharded_model.unshard_abandoned(model)
    if (parallel := vars(model).get(MODEL_ATTRIBUTE)) and not any_in_engine(model.parameters()):
        parallel.restore_full_model()
