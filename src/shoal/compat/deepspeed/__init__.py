"""DeepSpeed's interface over Shoal's engine: `import shoal.compat.deepspeed as deepspeed`."""

from shoal.compat.deepspeed import (
    accelerator,
    checkpointing,
    comm,
    elasticity,
    moe,
    ops,
    pipe,
    runtime,
    utils,
    zero,
)
from shoal.compat.deepspeed._initialize import add_config_arguments, initialize
from shoal.compat.deepspeed._unsupported import explain_missing_names
from shoal.compat.deepspeed.accelerator import get_accelerator
from shoal.compat.deepspeed.comm import init_distributed
from shoal.compat.deepspeed.runtime.engine import DeepSpeedEngine
from shoal.compat.deepspeed.runtime.pipe.engine import PipelineEngine
from shoal.compat.deepspeed.runtime.pipe.module import PipelineModule

__version__ = "0.19.6"  # The DeepSpeed release whose behaviour this matches.
__all__ = [
    "DeepSpeedEngine",
    "PipelineEngine",
    "PipelineModule",
    "accelerator",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "elasticity",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "moe",
    "ops",
    "pipe",
    "runtime",
    "utils",
    "zero",
]

explain_missing_names()
