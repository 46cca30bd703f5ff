"""`initialize`, and the command-line options that go with it."""

import argparse
import warnings
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from shoal.compat.deepspeed import comm
from shoal.compat.deepspeed.config import factories, keys
from shoal.compat.deepspeed.config.batch import resolve_batch, unfilled_error
from shoal.compat.deepspeed.config.settings import SEE_DOCS, Settings, Status
from shoal.compat.deepspeed.config.translation import has_gpu
from shoal.compat.deepspeed.moe.layer import find_degree
from shoal.compat.deepspeed.moe.utils import configure_moe_param_groups, has_moe_layers
from shoal.compat.deepspeed.runtime.engine import DeepSpeedEngine
from shoal.compat.deepspeed.runtime.pipe.engine import PipelineEngine
from shoal.compat.deepspeed.runtime.pipe.module import PipelineModule
from shoal.errors import ConfigError


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """Returns the engine, its optimizer, a loader of `training_data`, and the scheduler."""
    if not isinstance(model, nn.Module):
        raise ConfigError("initialize() needs model=, a torch.nn.Module.")
    settings = Settings(_choose_config(args, config if config is not None else config_params))
    settings.check(has_gpu())
    comm.init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    _reject_mpu(mpu, mesh_param)
    _read_degrees(settings, model)
    batch = resolve_batch(settings, dist.get_world_size())
    if hasattr(args, "local_rank"):
        args.local_rank = comm.get_local_rank()

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    parameters: list[Any] = trained if model_parameters is None else list(model_parameters)
    if optimizer is not None:
        settings.drop("optimizer", "the script gave an optimizer of its own")
        optimizer = _as_optimizer(optimizer, parameters)
    elif settings.has_section("optimizer"):
        if has_moe_layers(model)[0]:
            parameters = configure_moe_param_groups(parameters)
        optimizer = factories.build_optimizer(settings, model, parameters)
    if lr_scheduler is not None:
        settings.drop("scheduler", "the script gave a scheduler of its own")
        lr_scheduler = lr_scheduler(optimizer) if callable(lr_scheduler) else lr_scheduler
    elif optimizer is None:
        settings.drop("scheduler", "there is no optimizer")
    elif settings.has_section("scheduler"):
        lr_scheduler = factories.build_scheduler(settings, optimizer)
    _check_autos(settings)
    if dist.get_rank() == 0:
        settings.warn_of_unused_keys()

    kind: Any = PipelineEngine if isinstance(model, PipelineModule) else DeepSpeedEngine
    engine = kind(model, optimizer, lr_scheduler, settings, batch, collate_fn)
    if training_data is not None:
        engine._set_training_data(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    for name in ("deepspeed", "deepscale"):
        hidden = None if name == "deepspeed" else argparse.SUPPRESS
        group.add_argument(f"--{name}", action="store_true", help=hidden or "For the script's use.")
        group.add_argument(f"--{name}_config", help=hidden or "The config file.")
    return parser


def _choose_config(args: Any, config: Any) -> Any:
    named = getattr(args, "deepspeed_config", None) or getattr(args, "deepscale_config", None)
    if (named is None) == (config is None):
        both = "Both were given." if named else "Neither was given."
        raise ConfigError(f"initialize() needs config=, or else args.deepspeed_config. {both}")
    return config if named is None else named


def _as_optimizer(given: Any, parameters: list[Any]) -> Any:
    if not (isinstance(given, Optimizer) or callable(given)):
        raise ConfigError(
            "optimizer must be a torch.optim.Optimizer, or a function that makes one from the "
            f"parameters, not a {type(given).__name__}."
        )
    return given if isinstance(given, Optimizer) else given(parameters)


def _reject_mpu(mpu: Any, mesh_param: Any) -> None:
    replicas = mpu.get_data_parallel_world_size() if mpu else dist.get_world_size()
    if replicas != dist.get_world_size() or (mesh_param and mesh_param[0] != replicas):
        raise ConfigError(
            f"Shoal supports no mpu or mesh_param. Use tensor_parallel in the config. {SEE_DOCS}"
        )


def _read_degrees(settings: Settings, model: nn.Module) -> None:
    """The model has those of the pipeline and the experts."""
    is_pipeline, ranks = isinstance(model, PipelineModule), dist.get_world_size()
    settings.expert_parallel = experts = find_degree(model)
    if (is_pipeline or experts > 1) and settings.replica_size > 1:
        raise settings.error(
            keys.TENSOR if settings[keys.TENSOR] > 1 else keys.SEQUENCE,
            f"cannot split a PipelineModule, or an MoE with an ep_size above 1. {SEE_DOCS}",
        )
    if isinstance(model, PipelineModule):
        settings.pipeline_parallel, ranks = model.num_stages, ranks // model.num_stages
        if settings.has_value(keys.INTERVAL):
            settings.set(
                keys.INTERVAL,
                settings[keys.INTERVAL],
            )
    if ranks % experts:
        where = " of a pipeline stage" * is_pipeline
        raise ConfigError(f"ep_size is {experts}, which does not divide the {ranks} ranks{where}.")


def _check_autos(settings: Settings) -> None:
    """As in DeepSpeed, an "auto" that nothing has filled in takes the key's default."""
    if settings.is_auto("gradient_clipping"):
        raise unfilled_error(settings, "gradient_clipping")
    for key, entry in settings.entries.items():
        if entry.status is Status.AUTO and settings[key] is not None and dist.get_rank() == 0:
            warnings.warn(
                f'{settings.origin}: {entry.written} is "auto", and nothing fills that in, so it '
                f"is {str(settings[key]).lower()}.",
                stacklevel=3,
            )
