"""Sets up an engine's model: slices it for model parallelism, if any, and then shards it."""

from functools import partial

from torch import nn

from shoal.parallel.parallel_model import MODEL_ATTRIBUTE, ParallelModel
from shoal.sharding import sharded_model
from shoal.sharding.context import EngineContext
from shoal.sharding.grads.capture import LossSharing
from shoal.sharding.model_scan import name_parameters
from shoal.sharding.params.initial_weights import Init, InitialWeights
from shoal.sharding.sharded_model import ShardedModel, any_in_engine, check_model


def set_up_model(
    model: nn.Module, context: EngineContext, init: Init
) -> tuple[ParallelModel | None, ShardedModel]:
    specs = check_model(model, context)
    parameters = list(name_parameters(model, context.wrappers))
    shard = partial(ShardedModel, model, parameters, context)
    if not context.mesh.is_model_parallel:
        seed, channel = context.config.seed, context.channel
        weights = partial(InitialWeights, model, parameters, specs, init, seed, channel)
        return None, shard(specs, weights, LossSharing())
    parallel = ParallelModel(model, parameters, specs, context)
    slices = parallel.slice_weights(init)
    return parallel, shard(parallel.specs, lambda _: slices, parallel.loss_sharing)


def restore_model(model: nn.Module) -> None:
    """Restores the full weights of a model whose engine was dropped. All ranks call it."""
    sharded_model.unshard_abandoned(model)
    if (parallel := vars(model).get(MODEL_ATTRIBUTE)) and not any_in_engine(model.parameters()):
        parallel.restore_full_model()
