"""DeepSpeed's elasticity: chooses a batch size that is valid for many world sizes."""

import os
from typing import Any

from shoal.compat.deepspeed.config.batch import (
    ElasticityConfigError,
    ElasticityError,
    ElasticityIncompatibleWorldSize,
    choose_elastic_batch,
    fit_elastic_batch,
)
from shoal.compat.deepspeed.config.settings import Settings
from shoal.errors import ConfigError

__all__ = [
    "ElasticityConfigError",
    "ElasticityError",
    "ElasticityIncompatibleWorldSize",
    "compute_elastic_config",
    "elasticity_enabled",
]


def elasticity_enabled(ds_config: dict[str, Any]) -> bool:
    return bool(_read(ds_config)["elasticity.enabled"])


def compute_elastic_config(
    ds_config: dict[str, Any],
    target_deepspeed_version: str | None = None,
    world_size: int = 0,
    return_microbatch: bool = False,
) -> tuple[Any, ...]:
    """Returns the batch size and its valid world sizes.

    With `world_size` or `return_microbatch`, the micro-batch size comes third.
    """
    settings, variable = _read(ds_config), os.environ.get("WORLD_SIZE", "")
    if not settings["elasticity.enabled"]:
        raise ElasticityConfigError('The config needs an elasticity section, with "enabled": true.')
    ranks = world_size or (int(variable) if variable.isdecimal() else 0)
    size, counts = choose_elastic_batch(settings, ranks)
    if not world_size and not return_microbatch:
        return size, counts
    if not ranks:
        raise ElasticityConfigError("A micro-batch size needs world_size=, or else WORLD_SIZE.")
    return size, counts, fit_elastic_batch(settings, size, counts, ranks).micro


def _read(config: dict[str, Any]) -> Settings:
    try:
        settings = Settings({"elasticity": config.get("elasticity")})
        settings.check(on_gpu=False)
    except ConfigError as error:
        raise ElasticityConfigError(str(error)) from None
    return settings
