"""Sets up an engine's model: fuses its layers, slices it for model parallelism, and shards it."""

import warnings
from contextlib import ExitStack
from functools import partial

from torch import nn

from shoal.hf.fusion.fusion import Fusion, check_kernels
from shoal.kernels import self_check
from shoal.kernels.ops import DTYPES
from shoal.optim import flat_ops
from shoal.parallel.parallel_model import MODEL_ATTRIBUTE, ParallelModel
from shoal.sharding import sharded_model
from shoal.sharding.context import EngineContext
from shoal.sharding.grads.capture import LossSharing
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.model_scan import name_parameters
from shoal.sharding.params.initial_weights import Init, InitialWeights
from shoal.sharding.sharded_model import ShardedModel, any_in_engine, check_model


def set_up_model(
    model: nn.Module, context: EngineContext, init: Init
) -> tuple[Fusion, ParallelModel | None, ShardedModel]:
    specs, fusion = check_model(model, context), Fusion(model)
    obstacle = _agree_on_obstacle(model, context, specs)
    _choose_step_kernels(context)
    with ExitStack() as undo:
        undo.callback(fusion.revert)
        with context.channel.sync_errors():
            fusion.apply(context.device, obstacle)
        parallel, sharded = _slice_and_shard(model, context, specs, init)
        undo.pop_all()
    return fusion, parallel, sharded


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
    model: nn.Module, context: EngineContext, specs: list[ParameterSpec], init: Init
) -> tuple[ParallelModel | None, ShardedModel]:
    parameters = list(name_parameters(model, context.wrappers))
    shard = partial(ShardedModel, model, parameters, context)
    if not context.mesh.is_model_parallel:
        seed, channel = context.config.seed, context.channel
        weights = partial(InitialWeights, model, parameters, specs, init, seed, channel)
        return None, shard(specs, weights, LossSharing())
    parallel = ParallelModel(model, parameters, specs, context)
    slices = parallel.slice_weights(init)
    sharded = shard(parallel.specs, lambda _: slices, parallel.loss_sharing)
    indices = {id(parameter): index for index, parameter in enumerate(parameters)}
    parallel.guard.read_full = lambda identity: sharded.read_weight(indices[identity])
    if parallel.pipeline:
        parallel.pipeline.inference.attach(sharded)
    return parallel, sharded


def restore_model(model: nn.Module) -> None:
    """Restores the full weights of a model whose engine was dropped. All ranks call it."""
    sharded_model.unshard_abandoned(model)
    if (parallel := vars(model).get(MODEL_ATTRIBUTE)) and not any_in_engine(model.parameters()):
        parallel.restore_full_model()
