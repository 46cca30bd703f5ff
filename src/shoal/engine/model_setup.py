"""Sets up an engine's model: slices it for model parallelism, if any, and then shards it."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from shoal.comm.control.channel import Channel
from shoal.config import Config
from shoal.optim.wrapper import OptimizerWrapper
from shoal.parallel.parallel_model import MODEL_ATTRIBUTE, ParallelModel
from shoal.sharding import sharded_model
from shoal.sharding.context import EngineContext
from shoal.sharding.grads.capture import LossSharing
from shoal.sharding.model_scan import name_parameters
from shoal.sharding.params.initial_weights import Init, InitialWeights
from shoal.sharding.sharded_model import ShardedModel, any_managed, check_model


def set_up_model(
    model: nn.Module,
    wrappers: Sequence[OptimizerWrapper],
    config: Config,
    context: EngineContext,
    init: Init,
    channel: Channel,
) -> tuple[ParallelModel | None, ShardedModel]:
    specs = check_model(model, wrappers, config, context, channel)
    parameters = list(name_parameters(model, wrappers))
    shard = partial(ShardedModel, model, parameters, config, context, channel)
    if not context.mesh.is_model_parallel:
        weights = partial(InitialWeights, model, parameters, specs, init, config.seed, channel)
        return None, shard(specs, weights, LossSharing())
    parallel = ParallelModel(model, parameters, specs, wrappers, config, context, channel)
    slices = parallel.slice_weights(init)
    return parallel, shard(parallel.specs, lambda _: slices, parallel.loss_sharing)


def restore_model(model: nn.Module) -> None:
    """Restores the full weights of a model whose engine was dropped. All ranks call it."""
    sharded_model.unshard_abandoned(model)
    if (parallel := vars(model).get(MODEL_ATTRIBUTE)) and not any_managed(model.parameters()):
        parallel.restore_full_model()
