"""Puts a model under a placement, having split it first if the config says so."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from shoal.comm.control.channel import Channel
from shoal.config import Config
from shoal.optim.rule import Rule
from shoal.parallel.split_model import MARK, SplitModel
from shoal.sharding import sharded_model
from shoal.sharding.context import EngineContext
from shoal.sharding.grads.capture import LossSharing
from shoal.sharding.model_scan import name_parameters
from shoal.sharding.params.initial_weights import Init, InitialWeights
from shoal.sharding.sharded_model import ShardedModel, examine, is_claimed


def place(
    model: nn.Module,
    rules: Sequence[Rule],
    config: Config,
    context: EngineContext,
    init: Init,
    channel: Channel,
) -> tuple[SplitModel | None, ShardedModel]:
    specs = examine(model, rules, config, context, channel)
    parameters = list(name_parameters(model, rules))
    shard = partial(ShardedModel, model, parameters, config, context, channel)
    if not context.mesh.is_split:
        weights = partial(InitialWeights, model, specs, init, config.seed, channel)
        return None, shard(specs, lambda parts: weights(parts, parameters), LossSharing())
    split = SplitModel(model, parameters, specs, rules, config, context, channel)
    slices = split.cut(init)
    return split, shard(split.specs, lambda _: slices, split.sharing)


def reclaim(model: nn.Module) -> None:
    """Makes whole a model whose engine was dropped. All ranks call it."""
    sharded_model.reclaim(model)
    if (split := vars(model).get(MARK)) and not is_claimed(model.parameters()):
        split.make_whole()
